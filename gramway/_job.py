"""The library's view of one job."""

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
from clients.results import pending
from clients.results.fetch import FetchOptions, fetch_results, was_fetched
from clients.results.plan import OutputPlan
from clients.transport.retry import is_temporary
from gass.relay import format_urls
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.states import Signal, hold_named
from gram.usage import Usage

if TYPE_CHECKING:
    from gramway._site import Site

Stream = Literal["stdout", "stderr"]
AnyPath = str | os.PathLike[str]


class State(enum.StrEnum):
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
    """A job at one moment. A program that exits non-zero is `DONE`, with that `exit_code`."""

    id: str
    name: str
    command: str
    service: str
    state: State
    exit_code: int | None
    error_code: int | None  # GRAM's number, if it has failed
    reason: str | None  # why it has failed, or what it waits for
    held_before: str | None
    scheduler_id: str | None
    progress: Mapping[str, str]
    staged_in: Moved | None
    staged_out: Moved | None
    results_waiting: tuple[str, ...]  # of files, stdout and stderr: what nobody has fetched or read
    results_removed: tuple[str, ...]  # what the site deleted before that, at its admin's limit
    directory: str | None  # the fresh or scratch directory at the site, while that exists
    usage: Usage
    history: tuple[tuple[State, datetime], ...]
    cursor: int  # for `Site.events`

    @property
    def has_ended(self) -> bool:
        return self.state in (State.DONE, State.FAILED)

    @classmethod
    def _of(cls, facts: Json) -> Self:
        steps = (
            (State(each["state"]), datetime.fromisoformat(each["time"]))
            for each in facts["history"]
        )
        results = results_in(facts)
        converted: Json = {
            "command": facts.get("command", ""),
            "reason": facts["reason"] and format_urls(facts["reason"]),
            "results_waiting": results.waiting,
            "results_removed": results.removed,
            "directory": results.directory or None,
            "state": State(facts["state"]),
            "usage": status_in(facts).usage,
            "history": tuple(steps),
            **{name: facts[name] and Moved.of(facts[name]) for name in ("staged_in", "staged_out")},
        }
        return cls(
            **{name: facts[name] for name in cls.__dataclass_fields__.keys() - converted},
            **converted,
        )


@dataclass(frozen=True, kw_only=True)
class FileInfo:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    modified: datetime


class Job:
    """Get one from a `Site`. Each method raises `gramway.Error` if the site says no.

    Paths at the site start at the job's directory, and cannot leave it.
    """

    def __init__(self, site: "Site", facts: Json, outputs: OutputPlan | None = None) -> None:
        self._site, self._job, self._outputs = site, HttpsJob.of(site._api, facts), outputs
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
        return str(self._job.contact.job_id)

    @property
    def contact(self) -> str:
        """What every command takes, stock Globus's too."""
        return str(self._job.contact)

    @property
    def last_status(self) -> Status:
        """As the site last gave it. This asks nothing."""
        return Status._of(self._job.fields)

    def subjobs(self) -> dict[str, "Job"]:
        """By label, if it stands for a multi-request that its site co-allocates."""
        return {each["label"]: self._site.job(each["job"]) for each in self._job.fields["subjobs"]}

    def status(self) -> Status:
        return self._after(self._job.status())

    def wait(self, timeout: float | None = None) -> Status:
        """Until it has ended, also through a restart of the site. Raises `TimeoutError`."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            for _ in () if self.last_status.has_ended else self._job.follow(deadline=deadline):
                pass
        except GramError as error:
            if not is_temporary(error) or time.monotonic() < deadline:
                raise
            state = self.last_status.state
            raise TimeoutError(f"job {self.id} was last heard of as {state}: {error}") from error
        if not self.last_status.has_ended:
            raise TimeoutError(f"job {self.id} is still {self.last_status.state}")
        return self.last_status

    def cancel(self) -> Status:
        return self._after(self._job.cancel())

    def clean(self) -> Status:
        """Cancel it, and delete the files that the site keeps for it."""
        return self._after(self._job.clean())

    def hold(self, before: str = "start") -> Status:
        """`before` is stage-in, start, stage-out or clean-up."""
        if (step := hold_named(before)) is None:
            raise ValueError(f"a job cannot be held before {before!r}")
        return self._after(self._job.hold(step))

    def release(self) -> Status:
        return self._after(self._job.release())

    def suspend(self) -> Status:
        return self._after(self._job.signal(Signal.SUSPEND))

    def resume(self) -> Status:
        return self._after(self._job.signal(Signal.RESUME))

    def set_priority(self, priority: int) -> Status:
        return self._after(self._job.signal(Signal.PRIORITY, str(priority)))

    def add_output(self, path: str, url: str) -> Status:
        """Have one more file staged out at the end."""
        return self._after(self._job.add_output(path, url))

    def retry(self) -> Status:
        """Send again the results of a job whose stage-out has failed. `wait` tells how it went."""
        return self._after(self._job.retry())

    def rerun(self) -> "Job":
        """A new job, from the same request. It cannot be one that used files of yours."""
        request, files = for_rerun(self._job.request())
        if files:
            raise GramError(Code.STAGING_IN, "the job used files of yours; submit it anew")
        job = self._site._submit_one(request, self._job.service)
        if plan := pending.plan_for_rerun(self._job.contact):
            pending.save(job._job.contact, plan)
        return job

    def fetch(self, to: AnyPath | None = None) -> list[Path]:
        """Fetch the results of a job that has ended, and return the paths of the files.

        They go into the folder `to`, by default the one from which the job was submitted. A file
        there that has changed since then stays, and the job's gets another name, with a warning.
        If some results cannot be fetched, the others come first, and then `Error` is raised.
        """
        if not self.status().has_ended:
            raise GramError(Code.NOT_NOW, f"the job is still {self.last_status.state}; wait for it")
        is_repeat = was_fetched(self._job)
        plan = self._outputs or pending.last_plan_of(self._job.contact)
        fetched = fetch_results(
            self._job, FetchOptions(plan=plan, to=os.fspath(to) if to else None, is_explicit=True)
        )
        for notice in fetched.notices:
            warnings.warn(notice, stacklevel=2)
        if fetched.error:
            raise fetched.error
        if is_repeat and not fetched.files:
            message = "the job's results have been fetched before, and the site no longer has them"
            raise GramError(Code.OUTPUT_NOT_KEPT, message)
        return fetched.files

    def output(self, stream: Stream = "stdout", *, offset: int = 0) -> bytes:
        """What it has written so far."""
        return b"".join(self._job.output(OutputRequest(_checked(stream), offset)))

    def follow(self, stream: Stream = "stdout", *, offset: int = 0) -> Iterator[bytes]:
        """Its output as it comes, until it has ended."""
        return self._job.output(OutputRequest(_checked(stream), offset, follow=True))

    def write(self, data: bytes | str, *, end: bool = False) -> None:
        """To the stdin of a job with `interactive=True`. It waits while the job is slow to read."""
        self._job.write_stdin(data.encode() if isinstance(data, str) else data, end=end)

    def ls(self, path: str = ".") -> list[FileInfo]:
        return [
            FileInfo(
                name=each["name"],
                kind=each["kind"],
                size=each["size"],
                modified=datetime.fromisoformat(each["modified"]),
            )
            for each in self._job.list_folder(path)
        ]

    def read(self, path: str, *, offset: int = 0, follow: bool = False) -> Iterator[bytes]:
        """A file as it is now, or with `follow` as it grows until the job has ended."""
        return self._job.read_file(path, OutputRequest("", offset, follow=follow))

    def get(self, remote: str, local: AnyPath) -> None:
        transfers.get(self._job, remote, os.fspath(local))

    def put(self, local: AnyPath, remote: str) -> None:
        transfers.put(self._job, Path(local), remote)

    def _after(self, _: object) -> Status:
        return self.last_status


def _checked(stream: Stream) -> Stream:
    if stream not in STREAMS:
        raise ValueError(f"there is no stream {stream!r}; name stdout or stderr")
    return stream
