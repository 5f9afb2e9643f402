"""A job as it is stored, and how a manager's report changes it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from gram.errors import Code, Detail
from gram.states import Hold, State
from jobmanager.lifecycle import INITIAL, Event, advance


class Files(enum.StrEnum):
    """What a job has on the site's disks."""

    IN_USE = "in use"
    KEPT = "kept"  # cleaned up, but for output that the owner may still want
    GONE = "gone"


@dataclass(frozen=True, kw_only=True)
class Report:
    """A step that a manager has taken or is about to take. Defaults mean "no news"."""

    events: tuple[Event, ...] = ()
    scheduler_id: str | None = None
    exit_code: int | None = None
    stream_sizes: tuple[int, int] | None = None
    failure_code: int = 0
    reason: str = ""
    detail: Detail | None = None
    amendments_applied: int = 0
    files: Files | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    # Fixed when it is accepted, so that a change of settings does not lose it its files.
    id: int
    contact: str
    identity: str
    account: str
    service: str
    adapter: str
    home: str
    folder: str
    cache: str
    accepted_at: float
    submission_id: str | None = None
    stages_in: bool = False
    stages_out: bool = False
    streams_out: bool = False
    needs_slot: bool = True
    final_commit_seconds: int = 0  # how long clean-up waits for the client's second commit

    # What its owner and the gatekeeper have decided.
    credential: str
    priority: int = 0
    holds: Hold = Hold(0)  # noqa: RUF009 - flags are immutable
    wants_suspension: bool = False
    is_detached: bool = False  # its client has said that it is leaving, and will restart it
    redirections: int = 0  # how often its streams have been given new destinations
    amendments: int = 0  # those, and renewals of its proxy
    commit_by: float | None = None  # set while a commit is awaited, at the start or the end
    cleared_at: float | None = None  # set before its submission, so: it may have been submitted
    discard: bool = False  # nothing of it is to be kept
    revision: int = 0

    # What its managers have reported.
    state: State = INITIAL
    scheduler_id: str | None = None
    exit_code: int | None = None
    stdout_size: int = 0
    stderr_size: int = 0
    amendments_applied: int = 0
    files: Files = Files.IN_USE
    ended_at: float | None = None

    # On a job that has not ended, a failure is an order to end it.
    failure_code: int = 0
    reason: str = ""
    failed_kind: str = ""
    failed_source: str = ""
    failed_destination: str = ""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        """From a row of the store, or from JSON."""
        return cls(**{**plain, **{name: kind(plain[name]) for name, kind in _CONVERTED.items()}})

    @property
    def is_doomed(self) -> bool:
        return bool(self.failure_code) and not self.state.is_final

    @property
    def is_cleared(self) -> bool:
        return self.cleared_at is not None

    @property
    def is_with_adapter(self) -> bool:
        return self.is_cleared and self.state in (State.PENDING, State.ACTIVE, State.SUSPENDED)

    @property
    def awaits_clearance(self) -> bool:
        is_queued = self.state is State.PENDING and not self.is_cleared
        return is_queued and not self.is_doomed and not self.held_before

    @property
    def has_amendments(self) -> bool:
        has_folder = self.state is not State.UNSUBMITTED and self.files is not Files.GONE
        return has_folder and self.amendments > self.amendments_applied

    @property
    def held_before(self) -> Hold | None:
        """The step before which it is waiting for its owner now."""
        if self.is_doomed or self.discard or self.files is not Files.IN_USE:
            return None
        step = _NEXT_STEP.get(self.state)
        return step if step and step in self.holds else None

    @property
    def awaits_restart(self) -> bool:
        has_results = self.stages_out or self.streams_out
        return self.is_detached and has_results and self.state is State.STAGE_OUT

    @property
    def is_newsworthy(self) -> bool:
        """A callback costs a handshake, so a state with no work or waiting in it gets none."""
        idle = {
            State.UNSUBMITTED: True,  # stock `globusrun` takes it for the end
            State.STAGE_IN: not self.stages_in,
            State.PENDING: self.is_cleared,
            State.STAGE_OUT: not self.stages_out,
        }
        return bool(self.held_before) or not idle.get(self.state)

    @property
    def needs_manager(self) -> bool:
        if self.state.is_final and self.discard:
            return self.files is not Files.GONE
        if self.is_doomed or self.has_amendments:
            return True
        if self.commit_by is not None or self.held_before or self.awaits_restart:
            return False
        return self.files is Files.IN_USE if self.state.is_final else not self.awaits_clearance

    def doomed(self, code: int, reason: str, detail: Detail | None = None) -> Self:
        """The first cause stands, and a job that has ended keeps its outcome."""
        if self.failure_code or self.state.is_final:
            return self
        kind, source, destination = detail or ("", "", "")
        return replace(
            self,
            failure_code=code,
            reason=reason,
            failed_kind=kind,
            failed_source=source,
            failed_destination=destination,
            commit_by=None,
        )

    def cleared(self, now: float) -> Self:
        """Let it be submitted, unless it has been held or cancelled in the meantime."""
        return replace(self, cleared_at=now) if self.awaits_clearance else self

    def after(self, report: Report, now: float) -> tuple[Self, list[State]]:
        """The job once a report is applied, and the states that it passed through."""
        job = self._with_facts(report)
        passed = []
        for event in report.events:
            if event is Event.FAILED:
                job = job.doomed(Code.SITE_FAULT, "its manager gave no reason; tell the admin")
            if job.state is State.PENDING and not job.is_cleared and event is not Event.FAILED:
                raise ValueError("a job cannot start before it has been cleared")
            # A cancel that was stored first wins over an end that was reported later.
            overruled = event is Event.DELIVERED and job.is_doomed
            job = replace(job, state=advance(job.state, Event.FAILED if overruled else event))
            passed.append(job.state)
        return (job._ended(now) if passed and job.state.is_final else job), passed

    def _with_facts(self, report: Report) -> Self:
        applied = min(max(self.amendments_applied, report.amendments_applied), self.amendments)
        job = replace(self, amendments_applied=applied)
        if job.state.is_final:
            return replace(job, files=report.files or job.files)
        if report.failure_code:
            job = job.doomed(report.failure_code, report.reason, report.detail)
        stdout_size, stderr_size = report.stream_sizes or (job.stdout_size, job.stderr_size)
        return replace(
            job,
            scheduler_id=job.scheduler_id or report.scheduler_id,
            exit_code=report.exit_code if job.exit_code is None else job.exit_code,
            stdout_size=stdout_size,
            stderr_size=stderr_size,
            reason=job.reason or report.reason,
        )

    def _ended(self, now: float) -> Self:
        is_abandoned = self.discard or self.failure_code == Code.COMMIT_OVERDUE
        awaited = self.final_commit_seconds and not is_abandoned
        commit_by = now + self.final_commit_seconds if awaited else None
        return replace(self, ended_at=now, commit_by=commit_by)


_NEXT_STEP = {
    State.STAGE_IN: Hold.STAGE_IN,
    State.PENDING: Hold.START,
    State.STAGE_OUT: Hold.STAGE_OUT,
    State.DONE: Hold.CLEAN_UP,
    State.FAILED: Hold.CLEAN_UP,
}

_CONVERTED: dict[str, Any] = {
    field.name: field.type for field in fields(Job) if field.type in (bool, State, Files, Hold)
}
