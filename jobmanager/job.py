"""A job as it is stored, and how a manager's report changes it."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from gram.errors import Code
from gram.states import State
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
    submitting: bool = False
    scheduler_id: str | None = None
    exit_code: int | None = None
    failure_code: int = 0
    reason: str = ""
    renewals_installed: int = 0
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
    stages_in: bool
    stages_out: bool
    final_commit_seconds: int  # how long clean-up waits for the client's second commit

    # What the gatekeeper has decided.
    credential: str
    renewals: int = 0
    commit_by: float | None = None  # set while a commit is awaited, at the start or the end
    discard: bool = False  # nothing of it is to be kept
    revision: int = 0

    # What its managers have reported.
    state: State = INITIAL
    submitting: bool = False  # set before the submission, so: it may have been submitted
    scheduler_id: str | None = None
    exit_code: int | None = None
    renewals_installed: int = 0
    files: Files = Files.IN_USE
    ended_at: float | None = None

    # On a job that has not ended, a failure is an order to end it.
    failure_code: int = 0
    reason: str = ""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        """From a row of the store, or from JSON."""
        flags = ("stages_in", "stages_out", "discard", "submitting")
        typed = {"state": State(plain["state"]), "files": Files(plain["files"])}
        return cls(**{**plain, **typed, **{flag: bool(plain[flag]) for flag in flags}})

    @property
    def is_doomed(self) -> bool:
        return bool(self.failure_code) and not self.state.is_final

    @property
    def is_newsworthy(self) -> bool:
        """A callback costs a handshake, so a state with no work in it gets none."""
        idle = {
            State.UNSUBMITTED: True,  # stock `globusrun` takes it for the end
            State.STAGE_IN: not self.stages_in,
            State.STAGE_OUT: not self.stages_out,
        }
        return not idle.get(self.state)

    @property
    def needs_manager(self) -> bool:
        if self.state.is_final and self.discard:
            return self.files is not Files.GONE
        if self.state.is_final:
            return self.files is Files.IN_USE and self.commit_by is None
        return self.is_doomed or self.commit_by is None

    def doomed(self, code: int, reason: str) -> Self:
        """The first cause stands, and a job that has ended keeps its outcome."""
        if self.failure_code or self.state.is_final:
            return self
        return replace(self, failure_code=code, reason=reason, commit_by=None)

    def after(self, report: Report, now: float) -> tuple[Self, list[State]]:
        """The job once a report is applied, and the states that it passed through."""
        job = self._with_facts(report)
        passed = []
        for event in report.events:
            if event is Event.FAILED:
                job = job.doomed(Code.SITE_FAULT, "its manager gave no reason; tell the admin")
            # A cancel that was stored first wins over an end that was reported later.
            overruled = event is Event.DELIVERED and job.is_doomed
            job = replace(job, state=advance(job.state, Event.FAILED if overruled else event))
            passed.append(job.state)
        return (job._ended(now) if passed and job.state.is_final else job), passed

    def _with_facts(self, report: Report) -> Self:
        if self.state.is_final:
            return replace(self, files=report.files or self.files)
        job = self.doomed(report.failure_code, report.reason) if report.failure_code else self
        return replace(
            job,
            submitting=job.submitting or report.submitting,
            scheduler_id=job.scheduler_id or report.scheduler_id,
            exit_code=report.exit_code if job.exit_code is None else job.exit_code,
            reason=job.reason or report.reason,
            renewals_installed=max(job.renewals_installed, report.renewals_installed),
        )

    def _ended(self, now: float) -> Self:
        is_abandoned = self.discard or self.failure_code == Code.COMMIT_OVERDUE
        awaited = self.final_commit_seconds and not is_abandoned
        commit_by = now + self.final_commit_seconds if awaited else None
        return replace(self, ended_at=now, commit_by=commit_by)
