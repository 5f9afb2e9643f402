"""The library's `Job` and `Status`, with which a program follows and controls one job."""

import enum
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from clients.jobs import transfers
from clients.jobs.https_job import HttpsJob, results_in, status_in
from clients.jobs.requests import STREAMS, for_rerun
from clients.jobs.storage_token import read_storage_token
from clients.jobs.tasks import request_to_repeat, tasks_of
from clients.results import pending
from clients.results.fetch import FetchOptions, fetch_results, was_fetched
from clients.results.plan import OutputPlan
from clients.transport.retry import is_temporary
from gass.relay import format_urls
from gram.attempts import Attempt, attempts_in
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.states import Signal, hold_named
from gram.tasks import TaskCounts, TaskState, TaskStatus, counts_in
from gram.usage import Usage

if TYPE_CHECKING:
    from gramway._site import Site

Stream = Literal["stdout", "stderr"]
AnyPath = str | os.PathLike[str]


class State(enum.StrEnum):
    """The states that a job can be in."""

    UNSUBMITTED = "UNSUBMITTED"
    STAGE_IN = "STAGE_IN"
    PENDING = "PENDING"
    ACTIVE = "ACTIVE"
    SUSPENDED = "SUSPENDED"
    STAGE_OUT = "STAGE_OUT"
    DONE = "DONE"
    FAILED = "FAILED"


@dataclass(frozen=True, kw_only=True)
class Status:
    """A job's status at one moment.

    A job whose program exits with a non-zero code is `DONE`, and `exit_code` holds that code.
    """

    id: str
    name: str
    command: str
    service: str
    state: State
    exit_code: int | None
    error_code: int | None  # GRAM's error code, if the job has failed
    reason: str | None  # why the job has failed, or what it waits for
    held_before: str | None
    scheduler_id: str | None
    progress: Mapping[str, str]
    tasks: TaskCounts | None  # only for an array
    staged_in: Moved | None
    staged_out: Moved | None
    results_waiting: tuple[str, ...]  # which of files, stdout and stderr are still unfetched
    results_removed: tuple[str, ...]  # unfetched results that the site deleted at its time limit
    directory: str | None  # the fresh or scratch directory at the site, while that exists
    usage: Usage
    history: tuple[tuple[State, datetime], ...]
    attempts: tuple[Attempt, ...]  # only for a job that may be started again
    cursor: int  # the position of this status, for `Site.events`

    @property
    def has_ended(self) -> bool:
        """True if the job is `DONE` or `FAILED`."""
        return self.state in (State.DONE, State.FAILED)

    @classmethod
    def _of(cls, fields: Json) -> Self:
        results = results_in(fields)
        converted: Json = {
            "reason": fields["reason"] and format_urls(fields["reason"]),
            "attempts": tuple(attempts_in(fields)),
            "results_waiting": results.waiting,
            "results_removed": results.removed,
            "directory": results.directory or None,
            "state": State(fields["state"]),
            "tasks": counts_in(fields),
            "usage": status_in(fields).usage,
            "history": tuple(
                (State(step["state"]), datetime.fromisoformat(step["time"]))
                for step in fields["history"]
            ),
            **{
                name: fields[name] and Moved.of(fields[name])
                for name in ("staged_in", "staged_out")
            },
        }
        values = fields | converted
        return cls(**{name: values[name] for name in cls.__dataclass_fields__})


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    """An entry in a job's directory, which `Job.ls` returns."""

    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    modified: datetime


class Job:
    """A job at a site. The methods of `Site` return these.

    Each method raises `gramway.Error` if it fails. Paths at the site are relative to the job's
    directory, and cannot lead out of it.
    """

    def __init__(self, site: "Site", fields: Json, outputs: OutputPlan | None = None) -> None:
        self._site, self._job, self._outputs = site, HttpsJob.of(site._api, fields), outputs
        self._job.reloads_proxy = False  # The caller may have named a proxy of its own.

    def __reduce__(self) -> tuple[object, ...]:
        return Job, (self._site, self._job.fields, self._outputs)

    def __repr__(self) -> str:
        return f"<Job {self.contact}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.contact == self.contact

    def __hash__(self) -> int:
        return hash(self.contact)

    @property
    def id(self) -> str:
        """The job's id at its site."""
        return self._job.contact.full_id

    @property
    def contact(self) -> str:
        """The job's contact, which every command accepts, including those of stock Globus."""
        return str(self._job.contact)

    @property
    def last_status(self) -> Status:
        """The status that the site sent last. Reading this sends no request."""
        return Status._of(self._job.fields)

    def subjobs(self) -> dict[str, "Job"]:
        """Return the subjobs by label, if the job is a multi-request that its site co-allocates."""
        return {row["label"]: self._site.job(row["job"]) for row in self._job.fields["subjobs"]}

    def task(self, index: int) -> "Job":
        """Return a task of an array as a job, which you can wait for, cancel, read and fetch."""
        task = HttpsJob(self._job.api, self._job.contact.of_task(index))
        task.status()
        return Job(self._site, task.fields, self._outputs)

    def tasks(self, *states: TaskState | str) -> Iterator[TaskStatus]:
        """Yield the tasks of an array by index: all of them, or those in these states."""
        return tasks_of(self._job, [TaskState(state.lower()) for state in states])

    def status(self) -> Status:
        """Ask the site for the job's current status."""
        return self._status_after(self._job.status())

    def wait(self, timeout: float | None = None) -> Status:
        """Wait until the job has ended, even if the site restarts, and return its status.

        This raises `TimeoutError` after `timeout` seconds.
        """
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            for _ in () if self.last_status.has_ended else self._job.follow(deadline=deadline):
                pass
        except GramError as error:
            if not is_temporary(error) or time.monotonic() < deadline:
                raise
            state = self.last_status.state
            raise TimeoutError(f"job {self.id} was last seen as {state}: {error}") from error
        if not self.last_status.has_ended:
            raise TimeoutError(f"job {self.id} is still {self.last_status.state}")
        return self.last_status

    def cancel(self) -> Status:
        """Cancel the job. The site keeps its output."""
        return self._status_after(self._job.cancel())

    def clean(self) -> Status:
        """Cancel the job, and delete the files that the site keeps for it."""
        return self._status_after(self._job.clean())

    def hold(self, before: str = "start") -> Status:
        """Hold the job before a step: stage-in, start, stage-out or clean-up."""
        step = hold_named(before)
        if step is None:
            raise ValueError(f"a job cannot be held before {before!r}")
        return self._status_after(self._job.hold(step))

    def release(self) -> Status:
        """Let a held job continue."""
        return self._status_after(self._job.release())

    def suspend(self) -> Status:
        """Pause the job until `resume` is called."""
        return self._status_after(self._job.signal(Signal.SUSPEND))

    def resume(self) -> Status:
        """Let a suspended job continue."""
        return self._status_after(self._job.signal(Signal.RESUME))

    def set_priority(self, priority: int) -> Status:
        """Change the job's priority."""
        return self._status_after(self._job.signal(Signal.PRIORITY, str(priority)))

    def add_output(self, path: str, url: str) -> Status:
        """Add a file to those that are staged out when the job ends."""
        return self._status_after(self._job.add_output(path, url))

    def retry(self) -> Status:
        """Retry a failed stage-out. Call `wait` to get the result."""
        return self._status_after(self._job.retry())

    def renew(self, *, storage_token: AnyPath | None = None) -> Status:
        """Give the job a new proxy, or else the token in the file `storage_token`.

        A new token also retries a failed stage-out.
        """
        if storage_token is None:
            self._job.renew()
            return self.status()
        token = read_storage_token(Path(storage_token))
        return self._status_after(self._job.renew_storage_token(token))

    def rerun(self, *, failed: bool = False) -> "Job":
        """Submit the same request as a new job. With `failed`, run only an array's failed tasks.

        This fails if the job used your local files, unless it is an array that you sent from here.
        """
        (request, files), contact = for_rerun(self._job.request()), self._job.contact
        plan = self._outputs or pending.last_plan_of(contact)
        if files and not (plan and plan.has_sent_files(request)):
            raise GramError(Code.STAGING_IN, "the job used your local files; submit it again")
        if not (wanted := request_to_repeat(self._job, request, only_failed=failed)):
            raise GramError(Code.NOT_NOW, "nothing in the job has failed, so nothing is run")
        job = self._site._submit_one(wanted, self._job.service)
        if job._outputs and self._job.has_tasks:  # The site has returned the request's names.
            known = plan or OutputPlan.for_unknown_job()
            job._outputs = known.for_rerun(contact, wanted)
        if plan := pending.plan_for_rerun(contact, wanted):
            pending.save(job._job.contact, plan)
        return job

    def fetch(self, to: AnyPath | None = None) -> list[Path]:
        """Fetch the results of an ended job or of an array's ended tasks, and return the paths.

        They go into the folder `to`, by default the one from which the job was submitted. If a file
        there has changed since then, it is kept, and the job's file gets another name, with a
        warning. If some results cannot be fetched, the others are fetched first, and then `Error`
        is raised.
        """
        if not (self.status().has_ended or self.last_status.tasks):
            raise GramError(Code.NOT_NOW, f"the job is still {self.last_status.state}; wait for it")
        is_repeat = was_fetched(self._job)
        plan = self._outputs or pending.last_plan_of(self._job.contact)
        options = FetchOptions(plan=plan, to=os.fspath(to) if to else None, is_explicit=True)
        fetched = fetch_results(self._job, options)
        for notice in fetched.notices:
            warnings.warn(notice, stacklevel=2)
        if fetched.error:
            raise fetched.error
        if is_repeat and not fetched.files:
            message = "the job's results have been fetched before, and the site no longer has them"
            raise GramError(Code.OUTPUT_NOT_KEPT, message)
        return fetched.files

    def output(self, stream: Stream = "stdout", *, offset: int = 0) -> bytes:
        """Return what the job has written to a stream so far."""
        return b"".join(self._job.output(OutputRequest(_valid_stream(stream), offset)))

    def follow(self, stream: Stream = "stdout", *, offset: int = 0) -> Iterator[bytes]:
        """Yield the job's output as it is written, until the job has ended."""
        return self._job.output(OutputRequest(_valid_stream(stream), offset, follow=True))

    def write(self, data: bytes | str, *, end: bool = False) -> None:
        """Write to the stdin of a job that was submitted with `interactive=True`.

        This waits while the job is slow to read. With `end`, it then closes the job's stdin.
        """
        self._job.write_stdin(data.encode() if isinstance(data, str) else data, end=end)

    def ls(self, path: str = ".") -> list[FileInfo]:
        """List a folder in the job's directory."""
        return [
            FileInfo(
                name=entry["name"],
                kind=entry["kind"],
                size=entry["size"],
                modified=datetime.fromisoformat(entry["modified"]),
            )
            for entry in self._job.list_folder(path)
        ]

    def read(self, path: str, *, offset: int = 0, follow: bool = False) -> Iterator[bytes]:
        """Yield a file's contents. With `follow`, also yield what is added until the job ends."""
        return self._job.read_file(path, OutputRequest("", offset, follow=follow))

    def get(self, remote: str, local: AnyPath) -> None:
        """Download a file from the job's directory, or a folder if `remote` ends with a slash."""
        transfers.get(self._job, remote, os.fspath(local))

    def put(self, local: AnyPath, remote: str) -> None:
        """Upload a file to the job's directory."""
        transfers.put(self._job, Path(local), remote)

    def _status_after(self, _: object) -> Status:
        """Return the public form of the status that a request has just stored in the handle."""
        return self.last_status


def _valid_stream(stream: Stream) -> Stream:
    if stream not in STREAMS:
        raise ValueError(f"invalid stream {stream!r}; use stdout or stderr")
    return stream
