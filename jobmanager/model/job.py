"""A job as it is stored, and how a manager's report changes it."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from adapters.base import Phase, Sighting
from adapters.service import FORK
from common.linux import boot_id, boot_time
from gram.errors import MAX_MESSAGE, Code, Detail
from gram.job_json import moment
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.usage import Usage
from jobmanager.model.copying import replace
from jobmanager.model.lifecycle import IMPLIED, INITIAL, Event, advance

PROGRESS_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"
MAX_PROGRESS_NAMES, MAX_PROGRESS_LENGTH = 32, 200

DIED_AT_BARRIER = "a process of it was killed at its barrier, before its program had started"
NEVER = 1e11  # as a time
ID_DIGITS = 15  # JavaScript can count this far
LOST_ID = "?"  # of a job that has started, though no answer to its submission came


class Files(enum.StrEnum):
    """What a job has on the site's disks."""

    IN_USE = "in use"
    KEPT = "kept"  # cleaned up, but for results that the owner may still want
    GONE = "gone"


class Order(enum.StrEnum):
    """What a scheduler can be told. Each is the name of an adapter's method."""

    CANCEL = "cancel"
    HOLD = "hold"
    RELEASE = "release"
    SUSPEND = "suspend"
    RESUME = "resume"
    PRIORITIZE = "prioritize"


@dataclass(frozen=True, kw_only=True)
class Report:
    """A step that a manager has taken or is about to take. Defaults mean "no news"."""

    events: tuple[Event, ...] = ()
    scheduler_id: str | None = None
    exit_code: int | None = None
    stream_sizes: tuple[int, int] | None = None
    failure_code: int = 0
    reason: str = ""
    caveat: str = ""  # to add to the reason that it has
    detail: Detail | None = None
    amendments_applied: int = 0
    files: Files | None = None
    results: Results = Results(0)  # noqa: RUF009 - this and the next come with `files`
    keeps_directory: bool = False
    usage: Usage = Usage()  # noqa: RUF009 - it is immutable
    progress: Mapping[str, str] = field(default_factory=dict)
    hosts: str = ""  # all its processes are at its barrier
    is_let_go: bool = False
    moved: Moved | None = None
    trouble: str = ""  # with that: why a transfer is being tried again

    sighting: Sighting | None = None
    order: Order | None = None  # it has been passed on, and carried out unless there is a refusal
    priority: int = 0  # in that order
    refusal: str = ""
    is_withdrawn: bool = False  # no scheduler has it, and it is to wait for clearance again
    wants_poll: bool = False
    keeps_delay: bool = False  # other reports take back what was said to be in the job's way


@dataclass(frozen=True, kw_only=True)
class Job:
    # Fixed when it is accepted, so that a change of settings does not lose it its files.
    id: int
    contact: str
    identity: str
    account: str
    service: str
    adapter: str  # its service's signature
    home: str
    folder: str
    remote_folder: str = ""  # on the host where it runs, if that is reached by SSH
    cache: str
    accepted_at: float
    submission_id: str | None = None
    title: str = ""
    command: str = ""  # its program and arguments, shortened for lists
    directory: str = ""  # the fresh or scratch directory that the site makes for it, if any
    application: str = ""
    project: str = ""
    count: int = 1
    is_confined: bool = False
    is_interactive: bool = False
    stages_in: bool = False
    stages_out: bool = False
    streams_out: bool = False
    is_stand_in: bool = False  # for a stock command that reads output or cleans up
    final_commit_seconds: int = 0  # how long clean-up waits for the client's second commit
    has_barrier: bool = False
    lease_seconds: int = 0
    parent: int = 0  # the job that stands for it and others, if the site co-allocates them
    plan: str = ""  # of such a job: its subjobs and their timing, as JSON

    # What its owner and the gatekeeper have decided.
    credential: str
    priority: int = 0
    holds: Hold = Hold(0)  # noqa: RUF009 - flags are immutable
    depends_on: str = ""  # this and the next are ids of jobs, until all of those have ended
    runs_after: str = ""
    wants_suspension: bool = False
    is_detached: bool = False  # its client has said that it is leaving, and will restart it
    redirections: int = 0  # how often its streams have been given new destinations
    amendments: int = 0  # those, and renewals of its proxy
    commit_by: float | None = None  # set while a commit is awaited, at the start or the end
    cleared_at: float | None = None  # set before its submission, so: it may have been submitted
    world: str = ""  # a `World`, as JSON, once it is to be released
    discard: bool = False  # nothing of it is to be kept
    expects_fetch: bool = False  # `gramway wait` brings its files; otherwise only `fetch` does
    collected: Results = Results(0)  # noqa: RUF009 - those that its owner has fetched or read
    collected_at: float | None = None
    passes_over_files: bool = False  # its owner has left some of the files that it made
    removed: Results = Results(0)  # noqa: RUF009 - uncollected results that the site has deleted
    removed_at: float | None = None
    flooded_stream: str = ""  # its stdout or stderr, if it was stopped for flooding the disk
    is_restored: bool = False  # it comes from a backup, so it may have done more than is stored
    boot_id: str = ""  # this and the next tell how the clock stood when its times were stored
    boot_time: float = 0
    revision: int = 0  # counts the changes that can matter to a manager
    sequence: int = 0  # orders all changes of all jobs

    # What its managers have reported.
    state: State = INITIAL
    scheduler_id: str | None = None
    exit_code: int | None = None
    stdout_size: int = 0
    stderr_size: int = 0
    amendments_applied: int = 0
    files: Files = Files.IN_USE
    results: Results = Results(0)  # noqa: RUF009 - those that its clean-up has kept for its owner
    keeps_directory: bool = False
    started_at: float | None = None  # moved on by the length of each suspension
    ended_at: float | None = None
    usage: str = ""
    progress: str = "{}"
    moved_in: str = "null"  # this and the next are a `Moved`, as JSON
    moved_out: str = "null"
    trouble: str = ""
    hosts: str = ""
    is_let_go: bool = False

    # What its scheduler has said, and been told.
    phase: Phase = Phase.UNCHANGED
    phase_since: float | None = None
    phase_reason: str = ""
    told_held: bool = False
    told_suspended: bool = False
    told_priority: int = 0
    told_to_end_at: float | None = None
    refusal: str = ""  # of the last order

    # On a job that has not ended, a failure is an order to end it.
    failure_code: int = 0
    reason: str = ""
    failed_kind: str = ""
    failed_source: str = ""
    failed_destination: str = ""

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        """From a row of the store, or from JSON. It must have every field."""
        return object.__new__(cls).with_plain(plain)

    def with_plain(self, plain: Mapping[str, Any]) -> Self:
        typed = {name: kind(plain[name]) for name, kind in _CONVERTED.items() if name in plain}
        return replace(self, **{**plain, **typed})

    def differences(self, before: "Job") -> dict[str, Any]:
        old = vars(before)
        return {name: value for name, value in vars(self).items() if value != old[name]}

    @property
    def is_doomed(self) -> bool:
        return bool(self.failure_code) and not self.state.is_final

    @property
    def is_cleared(self) -> bool:
        return self.cleared_at is not None

    @property
    def is_with_adapter(self) -> bool:
        is_due = self.is_cleared and not self.is_group
        return is_due and self.state in (State.PENDING, State.ACTIVE, State.SUSPENDED)

    @property
    def is_group(self) -> bool:
        """It has no program, folder or manager of its own."""
        return bool(self.plan)

    @property
    def is_leased(self) -> bool:
        return bool(self.lease_seconds) and not (
            self.world or self.failure_code or self.state.is_final
        )

    @property
    def is_at_barrier(self) -> bool:
        """Or its processes are about to be."""
        is_running = self.state is State.ACTIVE and not self.is_doomed
        return self.has_barrier and is_running and not self.is_let_go

    @property
    def has_checked_in(self) -> bool:
        return bool(self.hosts) and (self.is_at_barrier or self.is_let_go)

    @property
    def is_batch(self) -> bool:
        return self.adapter != FORK

    @property
    def is_polled(self) -> bool:
        """Also once it is gone, since some schedulers are slow to list a new job."""
        is_known = self.is_batch and self.scheduler_id not in (None, LOST_ID)
        return is_known and self.is_with_adapter and self.phase not in (Phase.ENDED, Phase.FAILED)

    @property
    def has_left_scheduler(self) -> bool:
        return self.phase._is_over

    @property
    def next_order(self) -> Order | None:
        """What its scheduler has yet to be told, a cancel aside."""
        if not (self.is_batch and self.scheduler_id and self.is_with_adapter):
            return None
        if self.has_left_scheduler:
            return None
        if (Hold.START in self.holds) != self.told_held:
            return Order.RELEASE if self.told_held else Order.HOLD
        if self.state is State.PENDING:
            return Order.PRIORITIZE if self.priority != self.told_priority else None
        if self.wants_suspension != self.told_suspended:
            return Order.RESUME if self.told_suspended else Order.SUSPEND
        return None

    @property
    def awaits_other_jobs(self) -> bool:
        return bool(self.depends_on or self.runs_after) and not self.state.is_final

    @property
    def awaits_clearance(self) -> bool:
        is_queued = self.state is State.PENDING and not self.is_cleared
        return is_queued and not (self.is_doomed or self.held_before or self.awaits_other_jobs)

    @property
    def has_amendments(self) -> bool:
        has_folder = self.state is not State.UNSUBMITTED and self.files is not Files.GONE
        return has_folder and not self.is_group and self.amendments > self.amendments_applied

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
    def has_unsent_results(self) -> bool:
        """Its program ran to its end, and only the sending failed."""
        codes = Code.STAGING_OUT, Code.OPENING_STDOUT, Code.OPENING_STDERR
        has_run = self.exit_code is not None
        return self.state is State.FAILED and has_run and self.failure_code in codes

    @property
    def has_run(self) -> bool:
        return self.started_at is not None or self.exit_code is not None

    @property
    def has_unsent_files(self) -> bool:
        """True if it was to stage files out, and has failed for any reason."""
        return self.state is State.FAILED and self.is_cleared and self.stages_out

    @property
    def may_have_files(self) -> bool:
        """True if a job that has ended may have files to fetch. Its clean-up finds out."""
        is_spared = self.has_unsent_files or self.held_before is Hold.CLEAN_UP
        has_files = self.expects_fetch or (is_spared and bool(self.directory))
        return self.is_cleared and has_files and not self.has_its_files

    @property
    def has_its_files(self) -> bool:
        return Results.FILES in self.collected

    @property
    def uncollected(self) -> Results:
        """The results of a job that has ended which wait for its owner to fetch or read them."""
        if self.discard or not self.state.is_final:
            return Results(0)
        if self.files is Files.IN_USE:
            return Results.FILES if self.may_have_files else Results(0)
        return self.results & ~self.collected

    @property
    def has_files_to_remove(self) -> bool:
        """True if its files have been fetched since its last clean-up."""
        return Results.FILES in self.results & self.collected

    @property
    def _has_other_files(self) -> bool:
        is_kept = self.keeps_directory and bool(self.directory) and not self.discard
        return is_kept and Results.FILES not in self.results

    @property
    def why_nothing_is_kept(self) -> str:
        if not self.removed_at:
            return "the job has been cleaned, and its output and files are gone"
        return (
            f"the site deleted its unfetched {' and '.join(self.removed.words)} at "
            f"{moment(self.removed_at)}, as the site's keep_results_days says"
        )

    @property
    def is_newsworthy(self) -> bool:
        """A callback costs a handshake, so a state with no work or waiting in it gets none."""
        idle = {
            State.UNSUBMITTED: True,  # stock `globusrun` takes it for the end
            State.STAGE_IN: not self.stages_in,
            State.PENDING: self.is_cleared and not self.is_batch,
            State.STAGE_OUT: not self.stages_out,
        }
        return bool(self.held_before) or not idle.get(self.state)

    @property
    def needs_manager(self) -> bool:
        if self.is_group:
            return False
        if self.state.is_final and self.discard:
            return self.files is not Files.GONE
        if self.is_doomed or self.has_amendments or self.next_order:
            return True
        if self.state is State.PENDING:
            return self.is_cleared and (not self.is_polled or self.has_left_scheduler)
        if self.commit_by is not None or self.held_before or self.awaits_restart:
            return False
        return self.files is Files.IN_USE or self.has_files_to_remove or not self.state.is_final

    def reported_json(self) -> dict[str, Any]:
        """Return the keys of its status that only the HTTPS API and the admin's tools have."""
        texts = {
            "progress": self.progress,
            "staged_in": self.moved_in,
            "staged_out": self.moved_out,
        }
        return {
            **{name: json.loads(text) for name, text in texts.items()},
            "command": self.command or self.title,
            "account": self.account,
            "results": self._results_json(),
        }

    def _results_json(self) -> dict[str, Any]:
        has_directory = self.keeps_directory or self.files is Files.IN_USE
        return {
            "waiting": self.uncollected.words,
            "directory": self.directory if self.directory and has_directory else None,
            "passed_over": self._has_other_files,
            "expects_fetch": self.expects_fetch,
            "unsent": self.has_unsent_files,
            "cleaned": self.discard,
            "removed": self.removed.words,
            "removed_at": moment(self.removed_at) if self.removed_at else None,
        }

    def on_current_clock(self) -> Self:
        """Return the job with its times moved as far as the system clock has been set since.

        Otherwise a step of the clock would count towards its time limits.
        """
        if self.state.is_final and self.commit_by is None:
            return self
        booted_at = boot_time()
        if self.boot_id != boot_id():
            return replace(self, boot_id=boot_id(), boot_time=booted_at)
        if abs(step := booted_at - self.boot_time) < _LEAST_CLOCK_STEP:
            return self
        moved = {name: getattr(self, name) + step for name in _TIMES if getattr(self, name)}
        return replace(self, boot_time=booted_at, **moved)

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
        job, events = self._with_facts(report), report.events
        if report.order and job.is_with_adapter:
            job = job._told(report.order, report, now)
        if report.sighting and job.is_with_adapter and job.scheduler_id:
            events += IMPLIED.get((job.state, report.sighting.phase), ())
        passed: list[State] = []
        for event in events:
            if event is Event.STARTED and job.is_batch and job.state is State.ACTIVE:
                continue  # a poll saw it first
            if passed and event in _ON_CONDITION and (job.held_before or job.has_amendments):
                break  # its manager had not heard of that, and must look again
            if event is Event.RETRIED:
                job = job._reopened()
            if event is Event.FAILED:
                job = job.doomed(Code.SITE_FAULT, "its manager gave no reason; tell the admin")
            if job.state is State.PENDING and not job.is_cleared and event is not Event.FAILED:
                raise ValueError("a job cannot start before it has been cleared")
            # A cancel that was stored first wins over an end that was reported later.
            overruled = event is Event.DELIVERED and job.is_doomed
            job = replace(job, state=advance(job.state, Event.FAILED if overruled else event))
            job = job._following(event, now)
            passed.append(job.state)
        if report.sighting and job.is_with_adapter and job.scheduler_id:
            job = job._sighted(report.sighting, now)
        return (job._ended(now) if passed and job.state.is_final else job), passed

    def _reopened(self) -> Self:
        if not self.has_unsent_results or self.discard or self.needs_manager:
            raise ValueError("it has no results that could be sent now")
        return replace(
            self,
            failure_code=0,
            reason="",
            failed_kind="",
            failed_source="",
            failed_destination="",
            ended_at=None,
            commit_by=None,
            final_commit_seconds=0,  # whoever was to commit has heard of its end
            is_detached=False,
            is_restored=False,
            files=Files.IN_USE,
            results=Results(0),
        )

    def _following(self, event: Event, now: float) -> Self:
        if event is Event.STARTED:  # a hold that came too late is moot
            return replace(self, started_at=now, holds=self.holds & ~Hold.START)
        if event is Event.SUSPENDED and not self.is_batch:
            return replace(self, phase_since=now)
        if event is Event.RESUMED and self.started_at and self.phase_since:
            return replace(self, started_at=self.started_at + now - self.phase_since)
        if event is Event.EXITED and self.has_barrier and not (self.world and self.hosts):
            return self.doomed(Code.SYSTEM_CANCELLED, DIED_AT_BARRIER)
        if event is Event.REQUEUED:
            hosts = self.hosts if self.is_let_go else ""
            return replace(self, wants_suspension=False, told_suspended=False, hosts=hosts)
        return self

    def _sighted(self, seen: Sighting, now: float) -> Self:
        job = replace(
            self,
            phase=seen.phase,
            phase_since=self.phase_since if seen.phase is self.phase else now,
            phase_reason=seen.reason,
            usage=str(Usage.parse(self.usage).updated(seen.usage)),
        )
        if seen.phase in (Phase.FAILED, Phase.STUCK):
            return job.doomed(Code.SYSTEM_CANCELLED, seen.reason)
        return job

    def _told(self, order: Order, report: Report, now: float) -> Self:
        """An order that was refused is no longer wished for."""
        job, is_refused = replace(self, refusal=report.refusal), bool(report.refusal)
        match order:
            case Order.CANCEL:
                return replace(job, told_to_end_at=now)
            case Order.PRIORITIZE if is_refused:
                return replace(job, priority=job.told_priority)
            case Order.PRIORITIZE:
                return replace(job, told_priority=report.priority)
            case Order.SUSPEND | Order.RESUME if is_refused:
                return replace(job, wants_suspension=job.told_suspended)
            case Order.SUSPEND | Order.RESUME:
                return replace(job, told_suspended=order is Order.SUSPEND)
            case Order.HOLD if is_refused:
                return replace(job, holds=job.holds & ~Hold.START)
            case Order.RELEASE if is_refused and job.state is State.PENDING:
                return replace(job, holds=job.holds | Hold.START)
        return replace(job, told_held=order is Order.HOLD, phase_reason="")

    def _with_facts(self, report: Report) -> Self:
        applied = min(max(self.amendments_applied, report.amendments_applied), self.amendments)
        job = replace(self, amendments_applied=applied)
        if job.state.is_final:
            kept = {name: getattr(report, name) for name in ("files", "results", "keeps_directory")}
            return replace(job, **kept) if report.files else job
        if report.moved and job.state in (State.STAGE_IN, State.STAGE_OUT):
            figures = json.dumps(vars(report.moved))
            is_in = job.state is State.STAGE_IN
            job = replace(job, moved_in=figures) if is_in else replace(job, moved_out=figures)
        if report.moved or report.events:
            job = replace(job, trouble=report.trouble)
        if report.failure_code:
            job = job.doomed(report.failure_code, report.reason, report.detail)
        if report.caveat and not job.reason.endswith(report.caveat):
            job = replace(job, reason=f"{job.reason}; {report.caveat}"[:MAX_MESSAGE])
        if report.is_withdrawn and job.state is State.PENDING and not job.scheduler_id:
            job = replace(job, cleared_at=None)
        usage = report.usage.updated(Usage.parse(job.usage))  # the scheduler's figures come first
        stdout_size, stderr_size = report.stream_sizes or (job.stdout_size, job.stderr_size)
        return replace(
            job,
            scheduler_id=job.scheduler_id or report.scheduler_id,
            exit_code=report.exit_code if job.exit_code is None else job.exit_code,
            stdout_size=stdout_size,
            stderr_size=stderr_size,
            reason=job.reason or report.reason,
            usage=str(usage),
            hosts=job.hosts or report.hosts,
            is_let_go=job.is_let_go or report.is_let_go,
            progress=merged_progress(job.progress, report.progress),
        )

    def _ended(self, now: float) -> Self:
        is_abandoned = self.discard or self.failure_code == Code.COMMIT_OVERDUE
        awaited = self.final_commit_seconds and not is_abandoned
        commit_by = now + self.final_commit_seconds if awaited else None
        return replace(self, ended_at=now, commit_by=commit_by)


def merged_progress(stored: str, values: Mapping[str, str]) -> str:
    """The first names keep their places."""
    if not values:
        return stored
    return json.dumps(dict(list((json.loads(stored) | dict(values)).items())[:MAX_PROGRESS_NAMES]))


# A manager reports these along with the event before them, if it sees no work in between.
_ON_CONDITION = (Event.QUEUED, Event.DELIVERED)

_TIMES = ("accepted_at", "cleared_at", "started_at", "phase_since", "told_to_end_at", "commit_by")
_LEAST_CLOCK_STEP = 5.0  # seconds; a smaller difference may come from a process that was paused

_NEXT_STEP = {
    State.STAGE_IN: Hold.STAGE_IN,
    State.PENDING: Hold.START,
    State.STAGE_OUT: Hold.STAGE_OUT,
    State.DONE: Hold.CLEAN_UP,
    State.FAILED: Hold.CLEAN_UP,
}

_CONVERTED: dict[str, Any] = {
    each.name: each.type
    for each in fields(Job)
    if each.type in (bool, State, Files, Hold, Phase, Results)
}
