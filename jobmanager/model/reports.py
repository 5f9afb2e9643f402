"""A manager's report, and how it changes a job. `apply` is where a job's state changes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from adapters.base import Phase, Sighting
from gram.attempts import MAX_ATTEMPTS, Attempt
from gram.errors import MAX_MESSAGE, Code, FailedTransfer
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.tasks import TaskCounts
from gram.usage import Usage
from jobmanager.model.job import Job, Order
from jobmanager.model.lifecycle import IMPLIED, Event, advance
from jobmanager.model.record import NO_RESULTS, NO_USAGE, Files, RuleState
from rsl.errors import printable

PROGRESS_NAME = r"[A-Za-z_][A-Za-z0-9_.-]{0,63}"
MAX_PROGRESS_NAMES, MAX_PROGRESS_LENGTH = 32, 200

DIED_AT_BARRIER = "one of its processes was killed at the barrier, before the program started"

# A manager reports these together with the event before them, if it sees no work in between.
_CONDITIONAL_EVENTS = (Event.QUEUED, Event.DELIVERED)


@dataclass(frozen=True, kw_only=True)
class Report:
    """A step that a manager has taken or is about to take. A default value changes nothing."""

    events: tuple[Event, ...] = ()
    scheduler_id: str | None = None
    exit_code: int | None = None
    stream_sizes: tuple[int, int] | None = None
    failure_code: int = 0
    reason: str = ""
    reason_suffix: str = ""  # a text to add to the reason that the job has already
    detail: FailedTransfer | None = None
    amendments_applied: int = 0
    files: Files | None = None
    results: Results = NO_RESULTS  # It counts only together with `files`, as does the next.
    keeps_directory: bool = False
    usage: Usage = NO_USAGE
    progress: Mapping[str, str] = field(default_factory=dict)
    tasks: TaskCounts | None = None
    hosts: str = ""  # It is set when all of the job's processes are at the barrier.
    is_released: bool = False
    moved: Moved | None = None
    transfer_error: str = ""  # why a transfer is being retried

    attempts: tuple[Attempt, ...] | None = None  # those since the site last restarted the job
    interruption: str = ""  # why the current attempt has ended, or must be stopped
    submissions: int = 0  # how many there have been, when the job is restarted
    rule_state: RuleState | None = None
    wants_hold: bool | None = None  # whether one of the job's rules holds it, or releases it

    sighting: Sighting | None = None
    order: Order | None = None  # an order that has been sent to the scheduler
    priority: int = (
        0  # the priority in that order, or the one with which a restarted job is submitted
    )
    order_error: str = ""  # why the scheduler refused that order
    is_withdrawn: bool = False  # No scheduler has the job, and it needs a new approval.
    wants_poll: bool = False
    keeps_delay: bool = False  # Without this, a report ends the delay that the status shows.


def apply(job: Job, report: Report, now: float) -> tuple[Job, list[State]]:
    """Return the job after a report, and the states through which it has passed."""
    job, events = _with_observations(job, report), report.events
    if job.state is State.FAILED and not job.was_approved and Event.RETRIED not in events:
        return job, []  # The gatekeeper has ended the job while its manager was preparing it.
    if report.order and job.is_with_adapter:
        job = _after_order(job, report.order, report, now)
    # The sighting of an array is that of one of its pieces, so it says nothing of the job's state.
    if report.sighting and job.is_with_adapter and job.status.scheduler_id and not job.is_array:
        events += IMPLIED.get((job.state, report.sighting.phase), ())
    passed: list[State] = []
    for event in events:
        if event is Event.STARTED and job.is_batch and job.state is State.ACTIVE:
            continue  # A poll has seen the start first.
        if passed and event in _CONDITIONAL_EVENTS and (job.held_before or job.has_amendments):
            break  # The manager did not know of the hold or amendment, and must look again.
        job = _after_event(job, event, now)
        if event is Event.RESTARTED:
            job = _restarted(job, report.submissions, report.priority)
        passed.append(job.state)
    if report.wants_hold is not None and job.state is State.PENDING:
        holds = job.control.holds
        job = job.with_control(
            holds=holds | Hold.START if report.wants_hold else holds & ~Hold.START
        )
    if report.sighting and job.is_with_adapter and job.status.scheduler_id:
        job = _after_sighting(job, report.sighting, now)
    return (_ended(job, now) if passed and job.state.is_final else job), passed


def valid_progress(values: Mapping[str, str]) -> dict[str, str]:
    """Return the values that have valid names, as short and printable texts."""
    limit, names = MAX_PROGRESS_LENGTH, filter(re.compile(PROGRESS_NAME).fullmatch, values)
    return {name: printable(values[name][:limit])[:limit] for name in names}


def merged_progress(stored: Mapping[str, str], new: Mapping[str, str]) -> Mapping[str, str]:
    """Return the stored values with the new ones. Beyond the limit, new names are dropped."""
    return dict(list({**stored, **new}.items())[:MAX_PROGRESS_NAMES]) if new else stored


def _after_event(job: Job, event: Event, now: float) -> Job:
    if event is Event.RETRIED:
        job = _reopened(job)
    if event is Event.FAILED:
        job = job.with_failure(Code.SITE_FAULT, "its manager gave no reason; tell the site's admin")
    if job.state is State.PENDING and not job.may_submit and event is not Event.FAILED:
        raise ValueError("a job cannot start before its submission has been approved")
    # A cancel that was stored first wins over an end that was reported later.
    is_overruled = event is Event.DELIVERED and job.is_failing
    job = job.with_status(state=advance(job.state, Event.FAILED if is_overruled else event))
    status = job.status
    match event:
        case Event.STARTED if status.interruption:  # A hold then applies to the next attempt.
            return job.with_status(started_at=now)
        case Event.STARTED:  # A hold that came too late has no effect.
            job = job.with_control(holds=job.control.holds & ~Hold.START)
            return job.with_status(started_at=now)
        case Event.SUSPENDED if not job.is_batch:
            return job.with_status(phase_since=now)
        case Event.RESUMED if status.started_at and status.phase_since:
            return job.with_status(started_at=status.started_at + now - status.phase_since)
        case Event.EXITED if job.spec.has_barrier and not (job.control.world and status.hosts):
            return job.with_failure(Code.SYSTEM_CANCELLED, DIED_AT_BARRIER)
        case Event.EXITED if status.interruption:  # It has ended before it could be stopped.
            return job.with_status(interruption="")
        case Event.REQUEUED:
            hosts = status.hosts if status.is_released else ""
            job = job.with_control(wants_suspension=False)
            return job.with_status(sent_suspend=False, hosts=hosts)
    return job


def _restarted(job: Job, submissions: int, priority: int) -> Job:
    """Return a job that waits for a new approval, without all that is about its last submission."""
    status = job.status
    if not job.spec.may_restart or len(status.attempts) <= status.earlier_attempts:
        raise ValueError("the job cannot be started again")
    return job.with_control(approved_at=None, wants_suspension=False).with_status(
        earlier_attempts=len(status.attempts),
        earlier_submissions=submissions,
        earlier_usage=status.usage.after(status.earlier_usage),
        usage=NO_USAGE,
        interruption="",
        started_at=None,
        scheduler_id=None,
        phase=Phase.UNCHANGED,
        phase_since=None,
        phase_reason="",
        sent_hold=False,
        sent_suspend=False,
        sent_priority=priority,
        sent_cancel_at=None,
    )


def _reopened(job: Job) -> Job:
    """Undo a job's failed stage-out, so that the stage-out can be retried."""
    if not job.has_unsent_results or job.control.discard or job.needs_manager:
        raise ValueError("the job has no results that could be sent now")
    # The client that was to commit the job's end has already been notified of it.
    job = job.with_control(commit_deadline=None, final_commit_seconds=0, is_detached=False)
    job = job.with_status(failure_code=0, reason="", failure_detail=None, ended_at=None)
    return job.with_status(is_restored=False, files=Files.IN_USE, results=NO_RESULTS)


def _ended(job: Job, now: float) -> Job:
    is_abandoned = job.control.discard or job.status.failure_code == Code.COMMIT_OVERDUE
    seconds = job.control.final_commit_seconds
    deadline = now + seconds if seconds and not is_abandoned else None
    tasks = job.status.tasks and job.status.tasks.at_end()
    usage = job.status.usage.after(job.status.earlier_usage)
    job = job.with_status(usage=usage, earlier_usage=NO_USAGE, interruption="")
    return job.with_status(ended_at=now, tasks=tasks).with_control(commit_deadline=deadline)


def _after_sighting(job: Job, sighting: Sighting, now: float) -> Job:
    job = job.with_status(
        phase=sighting.phase,
        phase_since=job.status.phase_since if sighting.phase is job.status.phase else now,
        phase_reason=sighting.reason,
        usage=job.status.usage.updated(sighting.usage),
    )
    if sighting.phase in (Phase.FAILED, Phase.STUCK) and not job.is_array:
        if job.spec.may_restart and not sighting.is_cancelled:
            return _interrupted(job, sighting.reason)
        if job.status.interruption:  # The site itself has cancelled the attempt.
            return job
        return job.with_failure(Code.SYSTEM_CANCELLED, sighting.reason)
    return job


def _interrupted(job: Job, reason: str) -> Job:
    """Note why an attempt has ended. A manager then stops it, and may start the job again."""
    return job.with_status(interruption=job.status.interruption or reason or "it was killed")


def _after_order(job: Job, order: Order, report: Report, now: float) -> Job:
    """Note an order that has been sent. If the scheduler refused it, it is no longer wanted."""
    job, is_refused = job.with_status(order_error=report.order_error), bool(report.order_error)
    match order:
        case Order.CANCEL:
            return job.with_status(sent_cancel_at=now)
        case Order.PRIORITIZE if is_refused:
            return job.with_control(priority=job.status.sent_priority)
        case Order.PRIORITIZE:
            return job.with_status(sent_priority=report.priority)
        case Order.SUSPEND | Order.RESUME if is_refused:
            return job.with_control(wants_suspension=job.status.sent_suspend)
        case Order.SUSPEND | Order.RESUME:
            return job.with_status(sent_suspend=order is Order.SUSPEND)
        case Order.HOLD if is_refused:
            return job.with_control(holds=job.control.holds & ~Hold.START)
        case Order.RELEASE if is_refused and job.state is State.PENDING:
            return job.with_control(holds=job.control.holds | Hold.START)
    return job.with_status(sent_hold=order is Order.HOLD, phase_reason="")


def _with_array_observations(job: Job, report: Report) -> Job:
    """Note the counts of an array's tasks, and the piece about which polls are to ask now."""
    if report.scheduler_id not in (None, job.status.scheduler_id):
        job = job.with_status(
            scheduler_id=report.scheduler_id, phase=Phase.UNCHANGED, phase_reason=""
        )
    if report.tasks and job.status.tasks and report.tasks.total != job.status.tasks.total:
        raise ValueError("the number of tasks cannot change")
    return job.with_status(tasks=report.tasks or job.status.tasks)


def _with_restart_observations(job: Job, report: Report) -> Job:
    if report.attempts is not None:
        attempts = job.status.attempts[: job.status.earlier_attempts] + report.attempts
        job = job.with_status(attempts=attempts[:MAX_ATTEMPTS])
    if report.interruption and job.is_with_adapter:
        job = _interrupted(job, report.interruption)
    return job.with_status(rule_state=report.rule_state or job.status.rule_state)


def _with_observations(job: Job, report: Report) -> Job:
    """Return the job with everything in a report that is not an event, an order or a sighting."""
    if report.amendments_applied > job.status.amendments_applied:
        job = job.with_status(
            amendments_applied=min(report.amendments_applied, job.control.amendments)
        )
    if job.state.is_final:
        if not report.files:
            return job
        job = job.with_status(files=report.files, results=report.results)
        return job.with_status(keeps_directory=report.keeps_directory)
    if report.moved and job.state is State.STAGE_IN:
        job = job.with_status(staged_in=report.moved)
    if report.moved and job.state is State.STAGE_OUT:
        job = job.with_status(staged_out=report.moved)
    if (report.moved or report.events) and report.transfer_error != job.status.transfer_error:
        job = job.with_status(transfer_error=report.transfer_error)
    if report.failure_code:
        job = job.with_failure(report.failure_code, report.reason, report.detail)
    if job.is_array:
        job = _with_array_observations(job, report)
    if job.spec.may_restart or job.spec.has_rules:
        job = _with_restart_observations(job, report)
    status, reason = job.status, job.status.reason
    if not reason.endswith(report.reason_suffix):  # A repeated report does not add it twice.
        reason = f"{reason}; {report.reason_suffix}"[:MAX_MESSAGE]
    if report.is_withdrawn and job.state is State.PENDING and not status.scheduler_id:
        job = job.with_control(approved_at=None)
    stdout_size, stderr_size = report.stream_sizes or (status.stdout_size, status.stderr_size)
    return job.with_status(
        scheduler_id=status.scheduler_id or report.scheduler_id,
        exit_code=report.exit_code if status.exit_code is None else status.exit_code,
        stdout_size=stdout_size,
        stderr_size=stderr_size,
        reason=reason or report.reason,
        usage=report.usage.updated(status.usage),  # The scheduler's figures come first.
        hosts=status.hosts or report.hosts,
        is_released=status.is_released or report.is_released,
        progress=merged_progress(status.progress, report.progress),
    )
