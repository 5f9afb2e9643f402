"""The adapter for a Globus Perl module, which Globus's own driver runs.

The module gets the job script as the job's program. What a module says about how a job ended is
ignored: one reports an exit status of 1 as FAILED, and another reports a kill at a limit as DONE.
The exit record decides.
"""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import ClassVar

from adapters import base
from adapters.base import Adapter, BatchJob, Phase, Sighting, unparsable
from adapters.commands import Command, Reply, VariableFilter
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
_POLLS_IN_ONE_PROCESS = 100  # each poll runs its own command, and all share one time limit

# The description is saved, since a module may read any of it when it polls.
_SAVE_DESCRIPTION = "open(my $f, '>', {file}); print $f {text}; close $f; do {file}"
_LOAD_DESCRIPTION = "my $d = do {file} || {{}}; $d->{{jobid}} = [{job_id}]; {edits} $d"
# The driver does not report a module that it cannot load until it has to use the module.
_LOAD_MODULE = "eval {{require Globus::GRAM::JobManager::{}}} and exit 0; print STDERR $@; exit 1"


class Perl(Adapter):
    default_options: ClassVar[Mapping[str, str]] = {
        "driver": "/usr/share/globus/globus-job-manager-script.pl"
    }
    honours = frozenset({*base.CLASSIC, *base.MAIL, "name", JobType.CONDOR})
    _needs_plain_words = True  # modules write the values into directives as they are
    # With GLOBUS_LOCATION, the driver would look for its own files there.
    _unwanted_variables = VariableFilter(("GLOBUS_LOCATION",))

    def __init__(self, module: str) -> None:
        self._module = module

    def _starts_each_process(self, job: BatchJob) -> bool:
        return job.processes > 1  # the module starts them in its own scheduler's way

    def submit_command(self, job: BatchJob) -> Command:
        fields = {canonical(name): [value] for name, value in job.requested().items()}
        fields |= {canonical(name): list(texts) for name, texts in job.attributes.items()}
        fields |= {
            "executable": ["/bin/sh"],  # modules put this, unquoted, into commands of their own
            "arguments": [str(job.script)],
            "directory": ["/"],
            "jobtype": [job.job_type if job.processes > 1 else JobType.SINGLE],
            "uniqid": [job.tag],
            "jobdir": [str(job.folder / "perl")],
            **{stream: [os.devnull] for stream in ("stdin", "stdout", "stderr")},
        }
        pairs = (f"{name} => [{', '.join(map(_quoted, texts))}]" for name, texts in fields.items())
        environment = "environment => [['PATH', '/usr/local/bin:/usr/bin:/bin']]"
        text = _quoted(f"+{{{', '.join([*pairs, environment])}}}")
        code = _SAVE_DESCRIPTION.format(file=_file(job.folder), text=text)
        return self._command([("submit", code)])

    def _submit(self, job: BatchJob) -> Reply:
        return self._run_call(self.submit_command(job))

    def submitted_id(self, reply: Reply) -> str | None:
        return self._parse_responses(reply, 1)[0].get("JOB_ID")

    def poll(self, ids: Collection[str]) -> Mapping[str, Sighting]:
        sightings = {}
        if not ids:  # this poll only tests that the module loads
            self._run_polls([_LOAD_MODULE.format(self._module)], 0)
        for batch in batches(list(ids), _POLLS_IN_ONE_PROCESS):
            responses = self._run_polls(map(self._saved_description, batch), len(batch))
            for job_id, response in zip(batch, responses, strict=True):
                if "ERROR" in response:
                    log.warning("%s cannot poll %s: %s", self._module, job_id, _message(response))
                state = response.get("JOB_STATE", str(State.UNSUBMITTED.value))  # unchanged
                sightings[job_id] = self._sighting(_PHASES, state)
        return sightings

    def _run_polls(self, descriptions: Iterable[str], count: int) -> list[dict[str, str]]:
        command = self._command([("poll", description) for description in descriptions])
        return self._parse_responses(self._run(command), count)

    def cancel(self, job_id: str) -> None:
        self._run_call(self._command([("cancel", self._saved_description(job_id))]))

    def suspend(self, job_id: str) -> None:
        self._signal(job_id, Signal.SUSPEND)

    def resume(self, job_id: str) -> None:
        self._signal(job_id, Signal.RESUME)

    def prioritize(self, job_id: str, priority: int) -> None:
        self._signal(job_id, Signal.PRIORITY, priority)

    def _signal(self, job_id: str, signal: Signal, argument: int = 0) -> None:
        edits = f"$d->{{signal}} = [{signal:d}]; $d->{{signalarg}} = [{argument}];"
        self._run_call(self._command([("signal", self._saved_description(job_id, edits))]))

    def _saved_description(self, job_id: str, edits: str = "") -> str:
        file = _file(self._jobs_in_call[job_id].folder)
        return _LOAD_DESCRIPTION.format(file=file, job_id=_quoted(job_id), edits=edits)

    def _command(self, calls: list[tuple[str, str]]) -> Command:
        words = ["perl", self.options["driver"], "-m", self._module, "-c", "interactive"]
        return Command(words, "".join(f"{method}\n{text}\n\n" for method, text in calls) + "quit\n")

    def _parse_responses(self, reply: Reply, count: int) -> list[dict[str, str]]:
        """Parse the driver's `count` responses, each of which ends with an empty line."""
        responses: list[dict[str, str]] = [{}]
        for line in reply.stdout.splitlines():
            if match := re.fullmatch(r"GRAM_SCRIPT_(\w+):(.*)", line):
                responses[-1][match[1]] = match[2].replace("\\n", "\n").strip()
            elif not line:
                responses.append({})
        if reply.status:
            raise Unavailable(f"the Perl module {self._module} died: {reply.complaint}")
        if len(responses) != count + 1:
            raise unparsable(f"the Perl module {self._module}", reply.stdout)
        return responses[:-1]

    def _run_call(self, command: Command) -> Reply:
        """Run one call of the module, and raise the error that the module reports, if any."""
        reply = self._run(command)
        response = self._parse_responses(reply, 1)[0]
        if "ERROR" not in response:
            return reply
        if response["ERROR"] == str(Code.NOT_IMPLEMENTED.value):
            raise Refused(base.NOT_SUPPORTED)
        if response.get("GT3_FAILURE_MESSAGE"):  # only the module's own text can mean "try later"
            self._fail(Reply(1, "", _message(response)), self._module)
        raise Refused(_message(response))


def _message(response: Mapping[str, str]) -> str:
    code = int(response["ERROR"]) if response["ERROR"].isdigit() else 0
    return response.get("GT3_FAILURE_MESSAGE") or f"{meaning(code)} (error {code})"


def _file(folder: Path) -> str:
    return _quoted(str(folder / "description.pl"))


def _quoted(text: str) -> str:
    """Return a Perl string on one line, because an empty line would end the description."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "'.\"\\n\".'")
    return f"'{escaped}'"
