"""A stored job, and what follows from its record."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec

from adapters.base import Phase
from adapters.service import FORK
from common.linux import boot_id, boot_time
from gram.errors import SENDING_FAILED, FailedTransfer
from gram.job_json import format_iso_time
from gram.results import Results
from gram.states import Hold, State
from jobmanager.model.copying import replace
from jobmanager.model.record import NO_RESULTS, Files, GroupMember, JobControl, JobSpec, JobStatus

P = ParamSpec("P")

NEVER = 1e11  # a time that does not come
ID_DIGITS = 15  # JavaScript's numbers hold this many
PARENT_VARIABLE = "GRAMWAY_PARENT_DIR"
LOST_ID = "?"  # the scheduler id of a job that has started, though its submission got no reply

_LEAST_CLOCK_STEP = 5.0  # seconds; a smaller difference may come from a process that was paused

_NEXT_STEP = {
    State.STAGE_IN: Hold.STAGE_IN,
    State.PENDING: Hold.START,
    State.STAGE_OUT: Hold.STAGE_OUT,
    State.DONE: Hold.CLEAN_UP,
    State.FAILED: Hold.CLEAN_UP,
}


class Order(enum.StrEnum):
    """An order that can be sent to a scheduler. Each is the name of an adapter's method."""

    CANCEL = "cancel"
    HOLD = "hold"
    RELEASE = "release"
    SUSPEND = "suspend"
    RESUME = "resume"
    PRIORITIZE = "prioritize"


def _changer(part: str, _kind: Callable[P, object]) -> Callable[Concatenate["Job", P], "Job"]:
    """Return a method that changes fields of one part of a job. mypy checks them by `_kind`."""

    def change(job: Any, /, *_: P.args, **changes: P.kwargs) -> Any:
        changed = replace(job)
        vars(changed)[part] = replace(vars(job)[part], **changes)
        return changed

    return change


@dataclass(frozen=True, kw_only=True)
class Job:
    """What was requested (`spec`), what is wanted now (`control`) and what happened (`status`)."""

    id: int
    spec: JobSpec
    control: JobControl = field(default_factory=JobControl)
    status: JobStatus = field(default_factory=JobStatus)

    revision: int = 0  # It counts the changes that can matter to a manager.
    sequence: int = 0  # It orders all changes of all jobs.
    boot_id: str = ""  # With `boot_time`, it tells how the clock stood when the times were stored.
    boot_time: float = 0

    with_control = _changer("control", JobControl)
    with_status = _changer("status", JobStatus)

    def with_failure(self, code: int, reason: str, detail: FailedTransfer | None = None) -> "Job":
        """Return the job as failing. A job that is failing or has ended keeps its outcome."""
        if self.status.failure_code or self.state.is_final:
            return self
        job = self.with_status(failure_code=code, reason=reason, failure_detail=detail)
        return job.with_control(commit_deadline=None)

    def with_approval(self, now: float) -> "Job":
        """Allow the job's submission, unless it has been held or cancelled in the meantime."""
        return self.with_control(approved_at=now) if self.awaits_approval else self

    def on_current_clock(self) -> "Job":
        """Return the job with its times moved as far as the system clock has been set since.

        Otherwise a step of the clock would count towards its time limits.
        """
        if self.state.is_final and self.control.commit_deadline is None:
            return self
        booted_at = boot_time()
        if self.boot_id != boot_id():
            return replace(self, boot_id=boot_id(), boot_time=booted_at)
        step = booted_at - self.boot_time
        if abs(step) < _LEAST_CLOCK_STEP:
            return self

        def moved(part: object, *names: str) -> dict[str, Any]:
            return {name: getattr(part, name) + step for name in names if getattr(part, name)}

        times = moved(self.status, "accepted_at", "started_at", "phase_since", "sent_cancel_at")
        job = replace(self, boot_time=booted_at).with_status(**times)
        return job.with_control(**moved(self.control, "approved_at", "commit_deadline"))

    # Where the job stands

    @property
    def state(self) -> State:
        return self.status.state

    @property
    def is_failing(self) -> bool:
        """True if the job has been cancelled or has met an error, and has not ended yet."""
        return bool(self.status.failure_code) and not self.state.is_final

    @property
    def is_array(self) -> bool:
        return self.status.tasks is not None

    @property
    def may_submit(self) -> bool:
        """True if the gatekeeper has approved the job's submission, which may have happened."""
        return self.control.approved_at is not None

    @property
    def has_run(self) -> bool:
        status = self.status
        return status.started_at is not None or status.exit_code is not None or self.was_restarted

    @property
    def was_restarted(self) -> bool:
        return self.status.earlier_attempts > 0

    @property
    def was_approved(self) -> bool:
        """True if the job may have run, in this submission or in one before a restart."""
        return self.may_submit or self.was_restarted

    @property
    def may_have_started(self) -> bool:
        """True if the job was approved, or comes from a backup that may be older than that."""
        return self.was_approved or self.status.is_restored

    @property
    def has_succeeded(self) -> bool:
        return self.state is State.DONE and not self.status.exit_code

    @property
    def is_notable(self) -> bool:
        """True if the job's state deserves a callback, because the job will spend time in it."""
        is_idle = {
            State.UNSUBMITTED: True,  # Stock `globusrun` takes this callback for the job's end.
            State.STAGE_IN: not self.spec.stages_in,
            State.PENDING: self.may_submit and not self.is_batch,
            State.STAGE_OUT: not self.control.stages_out,
        }.get(self.state)
        return bool(self.held_before) or not is_idle

    @property
    def needs_manager(self) -> bool:
        return self.has_step or self.follows_rules

    @property
    def fails_without_manager(self) -> bool:
        """True if the job is failing, and no manager would have anything to stop or to write."""
        is_waiting = self.state in (State.UNSUBMITTED, State.PENDING) and not self.may_have_started
        return self.is_failing and is_waiting and not (self.is_group or self.spec.keeps_log)

    @property
    def leaves_only_folder(self) -> bool:
        """True if the job has ended, and its whole clean-up is to remove its folder."""
        spec = self.spec
        has_other_files = spec.stages_in or spec.directory or spec.remote_folder or spec.keeps_log
        has_work = has_other_files or self.may_have_started or self.has_amendments
        return self.state.is_final and not has_work

    @property
    def follows_rules(self) -> bool:
        """True while the job's periodic rules apply."""
        is_in_queue = self.state in (State.PENDING, State.ACTIVE, State.SUSPENDED)
        is_stopping = self.is_failing or self.status.interruption
        return self.spec.has_rules and is_in_queue and not is_stopping

    @property
    def has_step(self) -> bool:
        """True if a manager has work to do for the job, apart from applying its rules."""
        if self.is_group:
            return False
        if self.state.is_final and self.control.discard:
            return self.status.files is not Files.GONE
        if self.is_failing or self.has_amendments or self.next_order:
            return True
        if self.state is State.PENDING:
            has_work = self.is_array or not self.is_polled or self.has_left_scheduler
            has_work |= bool(self.status.interruption)
            return self.may_submit and has_work
        if self.control.commit_deadline is not None or self.held_before or self.awaits_restart:
            return False
        needs_clean_up = self.status.files is Files.IN_USE or self.has_files_to_remove
        return (needs_clean_up and not self.control.has_dependents) or not self.state.is_final

    @property
    def has_amendments(self) -> bool:
        """True if the job has a new proxy or new destinations that no manager has applied."""
        has_folder = self.state is not State.UNSUBMITTED and self.status.files is not Files.GONE
        is_behind = self.control.amendments > self.status.amendments_applied
        return is_behind and has_folder and not self.is_group

    # What the job waits for

    @property
    def held_before(self) -> Hold | None:
        """The step before which the job is held now, if any."""
        if self.is_failing or self.control.discard or self.status.files is not Files.IN_USE:
            return None
        step = _NEXT_STEP.get(self.state)
        return step if step and step in self.control.holds else None

    @property
    def awaits_other_jobs(self) -> bool:
        return bool(self.control.depends_on or self.control.runs_after) and not self.state.is_final

    @property
    def awaits_approval(self) -> bool:
        is_queued = self.state is State.PENDING and not self.may_submit
        waits_here = self.awaits_other_jobs and not self.control.is_chained
        return is_queued and not (self.is_failing or self.held_before or waits_here)

    @property
    def awaits_restart(self) -> bool:
        has_results = self.control.stages_out or self.spec.streams_out
        return self.control.is_detached and has_results and self.state is State.STAGE_OUT

    # The job and its scheduler

    @property
    def is_batch(self) -> bool:
        """True if the job runs under a scheduler, and not as a process of the site's host."""
        return self.spec.adapter != FORK

    @property
    def is_forked(self) -> bool:
        """True if the job has no scheduler, whether it runs on this host or by SSH."""
        return self.spec.adapter.partition("@")[0] == FORK

    @property
    def is_with_adapter(self) -> bool:
        """True from the approval of the job's submission until its program has exited."""
        is_due = self.may_submit and not self.is_group
        return is_due and self.state in (State.PENDING, State.ACTIVE, State.SUSPENDED)

    @property
    def is_polled(self) -> bool:
        """True if polls ask the scheduler about the job.

        That includes a job that the last poll did not list, since it may only be too new.
        """
        is_known = self.is_batch and self.status.scheduler_id not in (None, LOST_ID)
        has_ended = self.status.phase in (Phase.ENDED, Phase.FAILED)
        return is_known and self.is_with_adapter and not has_ended

    @property
    def has_left_scheduler(self) -> bool:
        return self.status.phase._is_over

    @property
    def next_order(self) -> Order | None:
        """The order, other than a cancel, that has yet to be sent to the job's scheduler."""
        control, status = self.control, self.status
        is_listed = self.is_batch and status.scheduler_id and self.is_with_adapter
        if not is_listed or status.interruption or (self.has_left_scheduler and not self.is_array):
            return None
        if (Hold.START in control.holds) != status.sent_hold:
            return Order.RELEASE if status.sent_hold else Order.HOLD
        if self.state is State.PENDING:
            return Order.PRIORITIZE if control.priority != status.sent_priority else None
        if control.wants_suspension != status.sent_suspend:
            return Order.RESUME if status.sent_suspend else Order.SUSPEND
        return None

    # Co-allocation

    @property
    def is_group(self) -> bool:
        """True if the job only represents its subjobs. It has no program, folder or manager."""
        return self.spec.plan is not None

    @property
    def subjobs(self) -> tuple[GroupMember, ...]:
        return self.spec.plan.members if self.spec.plan else ()

    @property
    def is_leased(self) -> bool:
        """True while the job fails unless its co-allocator keeps renewing its lease."""
        is_decided = self.control.world or self.status.failure_code or self.state.is_final
        return bool(self.spec.lease_seconds) and not is_decided

    @property
    def is_at_barrier(self) -> bool:
        """True while the job's processes wait at the barrier, or are starting and about to."""
        is_running = self.state is State.ACTIVE and not self.is_failing
        return self.spec.has_barrier and is_running and not self.status.is_released

    @property
    def has_checked_in(self) -> bool:
        """True if all of the job's processes have reached the barrier."""
        return bool(self.status.hosts) and (self.is_at_barrier or self.status.is_released)

    # Results

    @property
    def has_unsent_results(self) -> bool:
        """True if the job's program ran to its end, and only the stage-out failed."""
        has_exited = self.status.exit_code is not None
        return (
            self.state is State.FAILED and has_exited and self.status.failure_code in SENDING_FAILED
        )

    @property
    def has_unsent_files(self) -> bool:
        """True if the job was to stage files out, and has failed for any reason."""
        return self.state is State.FAILED and self.was_approved and self.control.stages_out

    @property
    def may_have_files(self) -> bool:
        """True if a job that has ended may have files to fetch. Its clean-up finds out."""
        is_spared = self.has_unsent_files or self.held_before is Hold.CLEAN_UP
        has_files = self.control.expects_fetch or (is_spared and bool(self.spec.directory))
        return self.was_approved and has_files and not self.has_collected_files

    @property
    def has_collected_files(self) -> bool:
        return Results.FILES in self.status.collected

    @property
    def has_lost_directory(self) -> bool:
        """True if the job's fresh or scratch directory has been emptied, or is about to be."""
        is_removed = self.status.files is not Files.IN_USE and not self.status.keeps_directory
        is_fetched = self.has_collected_files or (self.is_array and self.status.has_skipped_files)
        return is_removed or is_fetched or self.control.discard

    @property
    def uncollected(self) -> Results:
        """The results of a job that has ended which wait for its owner to fetch or read them."""
        if self.control.discard or not self.state.is_final:
            return NO_RESULTS
        if self.status.files is Files.IN_USE:
            return Results.FILES if self.may_have_files else NO_RESULTS
        return self.status.results & ~self.status.collected

    @property
    def has_files_to_remove(self) -> bool:
        """True if the job's files have been fetched since its last clean-up."""
        return Results.FILES in self.status.results & self.status.collected

    @property
    def why_nothing_is_kept(self) -> str:
        if not self.status.removed_at:
            return "the job has been cleaned, and its output and files are gone"
        return (
            f"the site deleted its unfetched {' and '.join(self.status.removed.words)} at "
            f"{format_iso_time(self.status.removed_at)}, by keep_results_days or by the admin"
        )
