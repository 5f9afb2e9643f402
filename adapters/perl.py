"""A Globus Perl module, run by Globus's own driver, with our script as the job's program.

A module's word on how a job ended is not used: one calls an exit status of 1 FAILED, and another
calls a kill at a limit DONE. The exit record decides.
"""

import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import ClassVar

from adapters import base
from adapters.base import Adapter, BatchJob, Phase, Sighting, rubbish
from adapters.commands import Command, Reply, Unwanted
from adapters.errors import Refused, Unavailable
from adapters.units import batches
from gram.errors import Code, meaning
from gram.resources import JobType
from gram.states import Signal, State
from rsl.tree import canonical

log = logging.getLogger(__name__)

_PHASES = {
    **{str(state.value): Phase.UNCHANGED for state in State},
    str(State.PENDING.value): Phase.PENDING,
    str(State.ACTIVE.value): Phase.RUNNING,
    str(State.SUSPENDED.value): Phase.SUSPENDED,
    str(State.DONE.value): Phase.GONE,
    str(State.FAILED.value): Phase.GONE,
}
_POLLS_IN_ONE_PROCESS = 100  # each runs a command of its own, and they share one time limit

# The description is kept, since a module may look at any of it when it polls.
_KEEP = "open(my $f, '>', {file}); print $f {text}; close $f; do {file}"
_RECALL = "my $d = do {file} || {{}}; $d->{{jobid}} = [{job_id}]; {more} $d"
# The driver keeps quiet about a module that it cannot load until it has to use it.
_LOAD = "eval {{require Globus::GRAM::JobManager::{}}} and exit 0; print STDERR $@; exit 1"


class Perl(Adapter):
    default_options: ClassVar[Mapping[str, str]] = {
        "driver": "/usr/share/globus/globus-job-manager-script.pl"
    }
    honours = frozenset({*base.CLASSIC, *base.MAIL, "name", JobType.CONDOR})
    _wants_plain_words = True  # modules write them into directives as they are
    _unwanted_variables = Unwanted(("GLOBUS_LOCATION",))  # the driver would look for itself there

    def __init__(self, module: str) -> None:
        self._module = module

    def _starts_each_process(self, job: BatchJob) -> bool:
        return job.processes > 1  # the module knows how, on its own scheduler

    def submit_command(self, job: BatchJob) -> Command:
        given = {canonical(name): [value] for name, value in job.asked().items()}
        given |= {canonical(name): list(texts) for name, texts in job.attributes.items()}
        given |= {
            "executable": ["/bin/sh"],  # modules put this, unquoted, into commands of their own
            "arguments": [str(job.script)],
            "directory": ["/"],
            "jobtype": [job.job_type if job.processes > 1 else JobType.SINGLE],
            "uniqid": [job.tag],
            "jobdir": [str(job.folder / "perl")],
            **{stream: [os.devnull] for stream in ("stdin", "stdout", "stderr")},
        }
        pairs = (f"{name} => [{', '.join(map(_quoted, texts))}]" for name, texts in given.items())
        environment = "environment => [['PATH', '/usr/local/bin:/usr/bin:/bin']]"
        text = _quoted(f"+{{{', '.join([*pairs, environment])}}}")
        return self._command([("submit", _KEEP.format(file=_file(job.folder), text=text))])

    def _submit(self, job: BatchJob) -> Reply:
        reply = self._run(self.submit_command(job))
        self._check(self._answers(reply, 1)[0])
        return reply

    def submitted_id(self, reply: Reply) -> str | None:
        return self._answers(reply, 1)[0].get("JOB_ID")

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        seen = {}
        if not ids:  # a site is being checked
            self._answers(self._run(self._command([("poll", _LOAD.format(self._module))])), 0)
        for some in batches(list(ids), _POLLS_IN_ONE_PROCESS):
            reply = self._run(self._command([("poll", self._recalled(each)) for each in some]))
            for job_id, answer in zip(some, self._answers(reply, len(some)), strict=True):
                if "ERROR" in answer:
                    log.warning("%s could not poll %s: %s", self._module, job_id, _words(answer))
                state = answer.get("JOB_STATE", str(State.UNSUBMITTED.value))  # "no news"
                seen[job_id] = self._sighting(_PHASES, state)
        return seen

    def cancel(self, job_id: str) -> None:
        self._order("cancel", self._recalled(job_id))

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, Signal.SUSPEND)

    def resume(self, job_id: str) -> None:
        self._signal(job_id, Signal.RESUME)

    def prioritize(self, job_id: str, priority: int) -> None:
        self._signal(job_id, Signal.PRIORITY, priority)

    def _signal(self, job_id: str, signal: Signal, argument: int = 0) -> None:
        more = f"$d->{{signal}} = [{signal:d}]; $d->{{signalarg}} = [{argument}];"
        self._order("signal", self._recalled(job_id, more))

    def _order(self, method: str, description: str) -> None:
        self._check(self._answers(self._run(self._command([(method, description)])), 1)[0])

    def _recalled(self, job_id: str, more: str = "") -> str:
        return _RECALL.format(
            file=_file(self._jobs_in_call[job_id].folder), job_id=_quoted(job_id), more=more
        )

    def _command(self, calls: list[tuple[str, str]]) -> Command:
        words = ["perl", self.options["driver"], "-m", self._module, "-c", "interactive"]
        return Command(words, "".join(f"{method}\n{text}\n\n" for method, text in calls) + "quit\n")

    def _answers(self, reply: Reply, count: int) -> list[dict[str, str]]:
        """Each ends with an empty line."""
        answers: list[dict[str, str]] = [{}]
        for line in reply.stdout.splitlines():
            if found := re.fullmatch(r"GRAM_SCRIPT_(\w+):(.*)", line):
                answers[-1][found[1]] = found[2].replace("\\n", "\n").strip()
            elif not line:
                answers.append({})
        if reply.status:
            raise Unavailable(f"the Perl module {self._module} died: {reply.complaint}")
        if len(answers) != count + 1:
            raise rubbish(f"the Perl module {self._module}", reply.stdout)
        return answers[:-1]

    def _check(self, answer: Mapping[str, str]) -> None:
        if answer.get("ERROR") == str(Code.NOT_IMPLEMENTED.value):
            raise Refused(base.NO_SUCH_ORDER)
        if "ERROR" in answer:
            self._fail(Reply(1, "", _words(answer)), self._module)


def _words(answer: Mapping[str, str]) -> str:
    code = int(answer["ERROR"]) if answer["ERROR"].isdigit() else 0
    return answer.get("GT3_FAILURE_MESSAGE") or f"{meaning(code)} (error {code})"


def _file(folder: Path) -> str:
    return _quoted(str(folder / "description.pl"))


def _quoted(text: str) -> str:
    """On one line, because an empty one would end the description."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "'.\"\\n\".'")
    return f"'{escaped}'"
