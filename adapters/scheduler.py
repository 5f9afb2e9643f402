"""The wrapper through which managers call an adapter, so that it cannot hang or crash them.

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
from adapters.commands import Command, Reply, Shell, VariableFilter
from adapters.directives import PLACEHOLDER, batch_job, check_job
from adapters.errors import Refused, Unavailable
from adapters.service import Service
from adapters.tags import SubmittedJob
from adapters.units import batches
from gram.description import JobDescription
from gram.queues import MAX_QUEUES, Queue, read_queue
from gram.resources import JobType
from gram.usage import Usage
from gsi.masking import masked_tail
from rsl.errors import quoted

log = logging.getLogger(__name__)

T = TypeVar("T")

_ID = re.compile(r"\w[!-~]{0,1499}", re.ASCII)  # cannot be read as an option or as two words
_MAX_COMMANDS = 5  # the time-out of a whole call is this many times that of one command
_STANDARD_LIBRARY = str(Path(traceback.__file__).parent)
_OWN_CODE_SECONDS = 5.0  # allowed for the adapter's own code, on top of its commands' time
_ALARM_INTERVAL_SECONDS = 1.0


class _CallTimedOut(BaseException):
    """An adapter's call timed out. This is not an `Exception`, which the adapter might catch."""


class Scheduler:
    """One service's scheduler, as one account uses it through the service's adapter."""

    def __init__(self, service: Service, shell: Shell, account: str, grace_seconds: float) -> None:
        self._service, self._shell, self._grace_seconds = service, shell, grace_seconds
        self._user = service.ssh.user_for(account) if service.ssh else account
        self._seconds, self._deadline = service.command_seconds, 0.0

    @cached_property
    def adapter(self) -> Adapter:
        return self._call("load", self._load)

    def _load(self) -> Adapter:
        adapter = self._configure(registry.load(self._service))
        dialect = adapter._dialect()
        return adapter if dialect is type(adapter) else self._configure(dialect())

    def _configure(self, adapter: Adapter) -> Adapter:
        """Give a new adapter its account, its options and its way to run commands."""
        prefixes, exceptions = adapter._unwanted_variables
        exceptions += adapter._users_defaults if self._service.uses_own_login else ()
        unwanted = VariableFilter(prefixes, exceptions)

        def run(command: Command) -> Reply:
            self._set_alarm()
            variables = {**self._service.command_environment, **command.environment}
            command = replace(command, environment=variables)
            return self._shell.run(command, self._seconds, unwanted)

        adapter.user, adapter._run, adapter._grace_seconds = self._user, run, self._grace_seconds
        adapter.options = {**adapter.default_options, **self._service.options}
        adapter._jobs_in_call, adapter._site_directives = {}, self._service.directives
        return adapter

    def job(self, description: JobDescription, folder: Path, tag: str) -> BatchJob:
        """Build and check a `BatchJob`, so that the adapter never gets an unsafe value."""
        job = self._call("check", batch_job, description, self._service, self.adapter, folder, tag)
        self._call("check", check_job, self.adapter, job, self._service)
        return job

    def launcher(self, job: BatchJob) -> str | None:
        """Return the adapter's launcher code, if the job has several processes and is not MPI."""
        needs_launcher = job.processes > 1 and job.job_type is not JobType.MPI
        return self._call("launcher", self.adapter.launcher, job) if needs_launcher else None

    def batch_script(self, job: BatchJob, job_script: Path, script_log: Path) -> str:
        """Return the script that is submitted. Any text from the user in it has been checked."""
        adapter = self.adapter
        start = f"/bin/sh {quote(str(job_script))} {job.tag} {adapter._shell_word_for_id(job)}"
        if job._packs:
            start += f" {adapter._pack_number if job._is_native_array else 1}"
        redirects = f">>{quote(str(script_log))} 2>&1"
        body = self._call("submit", adapter._script_body, job, start, redirects)
        if job._script and not job._packs:  # Each task has its own directory and files.
            folder = f"export {adapter._submit_folder_variable}={quote(str(job.directory))}"
            body = "\n".join([folder, adapter._open_script_outputs(job, job._script), body])
        directives = adapter._directives_in_file(job) if adapter.directive_prefix else ()
        return "\n".join(["#!/bin/sh", *directives, body, ""])

    def submit_command(self, job: BatchJob) -> Command:
        return self._call("submit", self.adapter.submit_command, job)

    def submit(self, job: BatchJob) -> str:
        """Submit a job, and return its id at the scheduler."""
        reply = self._call("submit", self.adapter._submit, job)
        job_id = self._call("submit", self.adapter.submitted_id, reply)
        if not is_id(job_id):
            log.warning("%s: submit gave no id: %r", self._service.name, reply)
            output = quoted(masked_tail(reply.stdout.strip(), 200))
            raise Refused(f"submit printed {output} in place of a job's id; tell the site's admin")
        submitted = SubmittedJob(str(job_id), job.folder)
        if type(self.adapter) in registry.BUILT_IN.values():
            return self._confirmed_id(job, submitted)
        with suppress(Unavailable):  # a site's own adapter may have no other way to learn the id
            if "\n" in reply.stdout.strip():  # with several lines, the last may not be the id
                return self.find(job) or submitted.id
        return submitted.id

    def _confirmed_id(self, job: BatchJob, submitted: SubmittedJob) -> str:
        """Return the job's true id. A site's wrapper of submit may have printed another number."""
        listed = self.look_up(submitted)
        if listed and not _is_another_job(listed, submitted):
            return submitted.id
        if found_id := self.find(job):
            return found_id
        if listed:
            raise Refused(f"got the id {submitted.id} of another job; tell the site's admin")
        return submitted.id  # the job has ended already, or is not listed yet

    def dry_run(self, job: BatchJob) -> None:
        self._call("dry run", self.adapter.dry_run, job)

    def find(self, job: BatchJob) -> str | None:
        job_id = self._query("find", self.adapter.find, job)
        return job_id if is_id(job_id) else None

    def poll(self, jobs: Collection[SubmittedJob]) -> dict[SubmittedJob, Sighting]:
        """Return a sighting for each job. Two of the jobs can have the same id."""

        def query() -> dict[SubmittedJob, Sighting]:
            ids = self._set_jobs_in_call(jobs)
            sightings = dict(self.adapter.poll(ids))
            for missing in batches([job_id for job_id in ids if job_id not in sightings]):
                sightings |= self.adapter._look_up_by_id(missing) or {}
            return {job: _sighting_of(job, sightings.get(job.id)) for job in jobs}

        return self._query("poll", query)

    def look_up(self, job: SubmittedJob) -> Sighting | None:
        """Return what the scheduler has under the job's id, which may be another job."""

        def query() -> Sighting | None:
            ids = self._set_jobs_in_call([job])
            sightings = self.adapter._look_up_by_id(ids)
            return (self.adapter.poll(ids) if sightings is None else sightings).get(job.id)

        return self._query("poll", query)

    def _set_jobs_in_call(self, jobs: Collection[SubmittedJob]) -> Collection[str]:
        """Tell the adapter which jobs the next call is about, and return their ids."""
        self.adapter._jobs_in_call = {job.id: job for job in jobs}
        return self.adapter._jobs_in_call.keys()

    def history(self, job: SubmittedJob, seconds: float) -> Sighting | None:
        """Return a job's accounting record, allowing at most `seconds` for each command."""

        def query() -> Sighting | None:
            self._set_jobs_in_call([job])
            record = self.adapter.history(job.id)
            return _validated(record) if record and not _is_another_job(record, job) else None

        self._seconds = min(seconds, self._service.command_seconds)
        try:
            return self._query("history", query)
        finally:
            self._seconds = self._service.command_seconds

    def queues(self) -> list[Queue]:
        """Return at least one queue. Details that the adapter omits come from its host."""

        def query() -> list[Queue]:
            queues = [read_queue(vars(queue)) for queue in self.adapter.describe()][:MAX_QUEUES]
            host = _describe_host(self.adapter)
            return [_with_defaults(queue, host) for queue in queues or [Queue()]]

        return self._query("describe", query)

    def room_for_packs(self, queued: int) -> int:
        return self._query("limits", self.adapter._room_for_packs, queued)

    def supported_attributes(self) -> list[str]:
        """Return the attributes that the adapter or the site's directives pass on."""
        in_directives = PLACEHOLDER.findall("\n".join(self._service.directives))
        return [
            *map(str, self._query("honours", self.adapter._supported_attributes)),
            *in_directives,
        ]

    def order(self, verb: str, job: SubmittedJob, *arguments: int) -> None:
        """Tell the scheduler to cancel, hold, release, suspend, resume or prioritize a job."""
        listed = self.look_up(job)
        if listed and _is_another_job(listed, job):
            raise Refused(_reused_id_message(job))
        self._call(verb, getattr(self.adapter, verb), job.id, *arguments)

    def _query(self, verb: str, method: Callable[..., T], *arguments: object) -> T:
        """Make a call that only reads. Any failure is `Unavailable`: it says nothing of a job."""
        try:
            self.adapter  # noqa: B018 - loading it during the call would clear the call's alarm
            return self._call(verb, method, *arguments)
        except Refused as error:
            raise Unavailable(str(error)) from None

    def _call(self, verb: str, method: Callable[..., T], *arguments: object) -> T:
        """Make a call with a time-out, log its errors, and turn a crash into `Unavailable`."""
        name = self._service.name
        try:
            return self._timed(method, *arguments)
        except (Refused, Unavailable) as error:
            if verb != "check":
                log.warning("%s: %s for %s failed: %s", name, verb, self._user, error)
            raise
        except (Exception, SystemExit, _CallTimedOut) as error:  # noqa: BLE001 - a site's code
            frames = traceback.extract_tb(error.__traceback__)
            skipped = str(Path(__file__).parent), _STANDARD_LIBRARY, "<frozen "
            site_frames = [frame for frame in frames if not frame.filename.startswith(skipped)]
            frame = (site_frames or frames)[-1]
            is_timeout = isinstance(error, _CallTimedOut)
            what = "timed out" if is_timeout else f"raised {type(error).__name__} ({error})"
            log.error("%s: %s %s at %s:%s", name, verb, what, frame.filename, frame.lineno)
            raise Unavailable(f"the service's adapter {what}; tell the site's admin") from None

    def _timed(self, method: Callable[..., T], *arguments: object) -> T:
        signal.signal(signal.SIGALRM, self._on_alarm)
        self._deadline = time.monotonic() + _MAX_COMMANDS * self._seconds + _OWN_CODE_SECONDS
        try:
            self._set_alarm()
            return method(*arguments)
        finally:
            self._deadline = 0
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _set_alarm(self) -> None:
        if not self._deadline:  # no call is under way, so nothing would catch the exception
            return
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise _CallTimedOut
        # The alarm is set for a little after the deadline, so that a call which keeps running
        # commands is stopped above, between two commands.
        seconds = min(seconds_left + _ALARM_INTERVAL_SECONDS, self._seconds + _OWN_CODE_SECONDS)
        # The alarm repeats, because Python ignores an exception that is raised in a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds, _ALARM_INTERVAL_SECONDS)

    def _on_alarm(self, *_: object) -> None:
        if self._deadline:  # otherwise the call has just ended
            raise _CallTimedOut


def _with_defaults(queue: Queue, defaults: Queue) -> Queue:
    known = {name: value for name, value in vars(queue).items() if value not in (None, "")}
    return replace(defaults, **known)


def _describe_host(adapter: Adapter) -> Queue:
    """Return the system, architecture and free disk space of the host that runs the commands."""
    script = 'uname -sm; df -Pk "$HOME"; . /etc/os-release && echo "system $ID $VERSION_ID"'
    text = adapter.run("/bin/sh", "-c", script, check=False).stdout
    system = re.match(r"(\S+) (\S+)\n", text)
    disk = re.search(r" (\d+) +\d+% ", text)
    fields = {"opsys": system[1], "arch": system[2]} if system else {}
    if release := re.search(r"^system (\S+) (\S+)$", text, re.MULTILINE):
        fields |= {"os_name": release[1], "os_version": release[2]}
    return read_queue({**fields, "disk": disk and int(disk[1]) >> 10})


def is_id(text: object) -> bool:
    """True if `text` is safe to use as a scheduler's job id."""
    return isinstance(text, str) and bool(_ID.fullmatch(text))


def _is_another_job(sighting: Sighting, job: SubmittedJob) -> bool:
    return sighting.tag is not None and not job.is_tagged_in(str(sighting.tag))


def _reused_id_message(job: SubmittedJob) -> str:
    return f"the id {job.id} now belongs to another job"


def _sighting_of(job: SubmittedJob, listed: Sighting | None) -> Sighting:
    if listed is None:
        return Sighting(Phase.GONE)
    if _is_another_job(listed, job):
        return Sighting(Phase.GONE, _reused_id_message(job))
    return _validated(listed)


def _validated(sighting: Sighting) -> Sighting:
    """Return a copy with the right types, since a site's own adapter may return anything."""
    figures = vars(sighting.usage or Usage())
    usage = Usage(**{name: float(value) for name, value in figures.items() if value is not None})
    phase, reason = Phase(sighting.phase), str(sighting.reason or "")
    return Sighting(
        phase, reason, Usage.parse(str(usage)), is_cancelled=bool(sighting.is_cancelled)
    )
