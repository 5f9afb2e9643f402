"""A service's scheduler, as a manager sees it: an adapter that cannot hang or crash its caller.

Every call returns, or raises `Refused` or `Unavailable`.
"""

import logging
import re
import signal
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import TypeVar

from adapters import registry
from adapters.base import Adapter, BatchJob, Phase, Sighting
from adapters.commands import Command, Reply, Shell
from adapters.directives import PLACEHOLDER, batch_job, check_job
from adapters.errors import Refused, Unavailable
from adapters.service import Service
from adapters.tags import SubmittedJob
from adapters.units import batches
from gram.description import JobDescription
from gram.queues import MAX_QUEUES, Queue, read_queue
from gram.resources import JobType
from gram.usage import Usage
from gsi.masking import masked_end
from rsl.errors import quoted

log = logging.getLogger(__name__)

T = TypeVar("T")

_ID = re.compile(r"\w[!-~]{0,1499}", re.ASCII)  # never an option, and never two words
_MOST_COMMANDS = 5  # a call may take as long as this many commands that each take their longest
_LIBRARY = str(Path(traceback.__file__).parent)
_OWN_CODE_SECONDS = 5.0  # beyond the time of its last command
_ALARM_INTERVAL_SECONDS = 1.0


class _Hung(BaseException):
    """Not an `Exception`, which an adapter might catch."""


class Scheduler:
    def __init__(self, service: Service, shell: Shell, account: str, grace_seconds: float) -> None:
        self._service, self._shell, self._grace_seconds = service, shell, grace_seconds
        self._user = service.ssh.user_for(account) if service.ssh else account
        self._seconds, self._deadline = service.command_seconds, 0.0

    @cached_property
    def adapter(self) -> Adapter:
        return self._guarded("load", self._load)

    def _load(self) -> Adapter:
        adapter = self._furnished(registry.load(self._service))
        dialect = adapter._dialect()
        return adapter if dialect is type(adapter) else self._furnished(dialect())

    def _furnished(self, adapter: Adapter) -> Adapter:
        def run(command: Command) -> Reply:
            self._set_alarm()
            variables = {**self._service.command_environment, **command.environment}
            command = replace(command, environment=variables)
            return self._shell.run(command, self._seconds, adapter._unwanted_variables)

        adapter.user, adapter._run, adapter._grace_seconds = self._user, run, self._grace_seconds
        adapter.options = {**adapter.default_options, **self._service.options}
        adapter._jobs_in_call, adapter._site_directives = {}, self._service.directives
        return adapter

    def job(self, description: JobDescription, folder: Path, tag: str) -> BatchJob:
        """Checked, so that the adapter never sees what it must not pass on."""
        job = batch_job(description, self._service, self.adapter.directive_prefix, folder, tag)
        self._call("check", check_job, self.adapter, job, self._service)
        return job

    def launcher(self, job: BatchJob) -> str | None:
        """For a job of several plain processes."""
        if job.processes == 1 or job.job_type is JobType.MPI:
            return None
        return self._call("launcher", self.adapter.launcher, job)

    def batch_script(self, job: BatchJob, job_script: Path, script_log: Path) -> str:
        """All that the scheduler reads. It holds none of a user's text but checked words."""
        adapter = self.adapter
        start = f"/bin/sh {quote(str(job_script))} {job.tag} {adapter._shell_word_for_id(job)}"
        logged = f">>{quote(str(script_log))} 2>&1"
        body = self._call("submit", adapter._script_body, job, start, logged)
        directives = adapter._directives_in_file(job) if adapter.directive_prefix else ()
        return "\n".join(["#!/bin/sh", *directives, body, ""])

    def submit_command(self, job: BatchJob) -> Command:
        return self._call("submit", self.adapter.submit_command, job)

    def submit(self, job: BatchJob) -> str:
        reply = self._call("submit", self.adapter._submit, job)
        job_id = self._call("submit", self.adapter.submitted_id, reply)
        if not is_id(job_id):
            log.warning("%s: submit gave no id: %r", self._service.name, reply)
            said = quoted(masked_end(reply.stdout.strip(), 200))
            raise Refused(f"it printed {said} in place of a job's id; tell the site's admin")
        submitted, is_ambiguous = (
            SubmittedJob(str(job_id), job.folder),
            "\n" in reply.stdout.strip(),
        )
        if type(self.adapter) in registry.BUILT_IN.values():
            return self._confirmed_id(job, submitted)
        with suppress(Unavailable):  # a site's own adapter may have no other way to learn the id
            return (is_ambiguous and self.find(job)) or submitted.id
        return submitted.id

    def _confirmed_id(self, job: BatchJob, submitted: SubmittedJob) -> str:
        """A site's wrapper of the submit command may print a number of its own."""
        listed = self.look_up(submitted)
        if listed and not _is_another_job(listed, submitted):
            return submitted.id
        if found := self.find(job):
            return found
        if listed:
            raise Refused(f"it gave the id {submitted.id} of another job; tell the site's admin")
        return submitted.id  # the job has ended already, or is not listed yet

    def dry_run(self, job: BatchJob) -> None:
        self._call("dry run", self.adapter.dry_run, job)

    def find(self, job: BatchJob) -> str | None:
        job_id = self._query("find", self.adapter.find, job)
        return job_id if is_id(job_id) else None

    def poll(self, jobs: Collection[SubmittedJob]) -> dict[SubmittedJob, Sighting]:
        """Return a sighting for each job. Two of them can have the same id."""

        def ask() -> dict[SubmittedJob, Sighting]:
            ids = self._select(jobs)
            seen = dict(self.adapter.poll(ids))
            for missing in batches([each for each in ids if each not in seen]):
                seen |= self.adapter._look_up_by_id(missing) or {}
            return {job: _sighting_of(job, seen.get(job.id)) for job in jobs}

        return self._query("poll", ask)

    def look_up(self, job: SubmittedJob) -> Sighting | None:
        """Return what the scheduler has under the job's id, which may be another job."""

        def ask() -> Sighting | None:
            seen = self.adapter._look_up_by_id(ids := self._select([job]))
            return (self.adapter.poll(ids) if seen is None else seen).get(job.id)

        return self._query("poll", ask)

    def _select(self, jobs: Collection[SubmittedJob]) -> Collection[str]:
        """Tell the adapter which jobs the next call is about, and return their ids."""
        self.adapter._jobs_in_call = {job.id: job for job in jobs}
        return self.adapter._jobs_in_call.keys()

    def history(self, job: SubmittedJob, seconds: float) -> Sighting | None:
        def ask() -> Sighting | None:
            self._select([job])
            seen = self.adapter.history(job.id)
            return _sound(seen) if seen and not _is_another_job(seen, job) else None

        self._seconds = min(seconds, self._service.command_seconds)
        try:
            return self._query("history", ask)
        finally:
            self._seconds = self._service.command_seconds

    def queues(self) -> list[Queue]:
        """At least one. What the adapter leaves out, the host of its commands may tell."""

        def ask() -> list[Queue]:
            queues = [read_queue(vars(each)) for each in self.adapter.describe()][:MAX_QUEUES]
            host = vars(_describe_host(self.adapter))
            return [
                Queue(
                    **{
                        name: host[name] if value in (None, "") else value
                        for name, value in vars(each).items()
                    }
                )
                for each in queues or [Queue()]
            ]

        return self._query("describe", ask)

    def honoured(self) -> list[str]:
        in_directives = PLACEHOLDER.findall("\n".join(self._service.directives))
        return [*map(str, self._query("honours", self.adapter._honoured)), *in_directives]

    def order(self, verb: str, job: SubmittedJob, *arguments: int) -> None:
        """`verb` is cancel, hold, release, suspend, resume or prioritize."""
        if (listed := self.look_up(job)) and _is_another_job(listed, job):
            raise Refused(_id_is_taken(job))
        self._call(verb, getattr(self.adapter, verb), job.id, *arguments)

    def _query(self, verb: str, method: Callable[..., T], *arguments: object) -> T:
        """A query that fails says nothing about a job, whatever the reason."""
        try:
            return self._call(verb, method, *arguments)
        except Refused as error:
            raise Unavailable(str(error)) from None

    def _call(self, verb: str, method: Callable[..., T], *arguments: object) -> T:
        self.adapter  # noqa: B018 - loading it during the call would clear the call's alarm
        return self._guarded(verb, method, *arguments)

    def _guarded(self, verb: str, method: Callable[..., T], *arguments: object) -> T:
        name = self._service.name
        try:
            return self._timed(method, *arguments)
        except (Refused, Unavailable) as error:
            if verb != "check":
                log.warning("%s: %s for %s failed: %s", name, verb, self._user, error)
            raise
        except (Exception, SystemExit, _Hung) as error:  # noqa: BLE001 - it may be a site's code
            frames = traceback.extract_tb(error.__traceback__)
            others = str(Path(__file__).parent), _LIBRARY, "<frozen "
            theirs = [each for each in frames if not each.filename.startswith(others)]
            frame = (theirs or frames)[-1]
            what = (
                "hung" if isinstance(error, _Hung) else f"raised {type(error).__name__} ({error})"
            )
            log.error("%s: %s %s at %s:%s", name, verb, what, frame.filename, frame.lineno)
            raise Unavailable(f"its adapter {what}; tell the site's admin") from None

    def _timed(self, method: Callable[..., T], *arguments: object) -> T:
        signal.signal(signal.SIGALRM, self._on_alarm)
        self._deadline = time.monotonic() + _MOST_COMMANDS * self._seconds + _OWN_CODE_SECONDS
        try:
            self._set_alarm()
            return method(*arguments)
        finally:
            self._deadline = 0
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _set_alarm(self) -> None:
        if not self._deadline:  # nothing would catch it
            return
        if (left := self._deadline - time.monotonic()) <= 0:
            raise _Hung
        # It rings a little after the deadline, so that a call which keeps running commands is
        # ended above, between two commands.
        seconds = min(left + _ALARM_INTERVAL_SECONDS, self._seconds + _OWN_CODE_SECONDS)
        # The alarm repeats, because Python ignores an exception that is raised in a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds, _ALARM_INTERVAL_SECONDS)

    def _on_alarm(self, *_: object) -> None:
        if self._deadline:  # otherwise the call has just ended
            raise _Hung


def _describe_host(adapter: Adapter) -> Queue:
    text = adapter.run("/bin/sh", "-c", 'uname -sm; df -Pk "$HOME"', check=False).stdout
    system = re.match(r"(\S+) (\S+)\n", text)
    disk = re.search(r" (\d+) +\d+% ", text)
    facts = {"opsys": system[1], "arch": system[2]} if system else {}
    return read_queue({**facts, "disk": disk and int(disk[1]) >> 10})


def is_id(text: object) -> bool:
    return isinstance(text, str) and bool(_ID.fullmatch(text))


def _is_another_job(seen: Sighting, job: SubmittedJob) -> bool:
    return seen.tag is not None and not job.is_tagged_in(str(seen.tag))


def _id_is_taken(job: SubmittedJob) -> str:
    return f"its id {job.id} now belongs to another job"


def _sighting_of(job: SubmittedJob, listed: Sighting | None) -> Sighting:
    if listed is None:
        return Sighting(Phase.GONE)
    if _is_another_job(listed, job):
        return Sighting(Phase.GONE, _id_is_taken(job))
    return _sound(listed)


def _sound(seen: Sighting) -> Sighting:
    """A site's own adapter may have put anything into it."""
    figures = {
        name: float(each) for name, each in vars(seen.usage or Usage()).items() if each is not None
    }
    usage = Usage.parse(str(Usage(**figures)))
    return Sighting(Phase(seen.phase), str(seen.reason or ""), usage)
