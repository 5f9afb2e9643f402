"""The steps of a job from its submission to its exit, under a scheduler.

A manager does not poll for its own job. The gatekeeper polls for all jobs at once, stores the
changes, and starts a manager when there is something to do.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from adapters.base import KILLED, LIMIT, OVER_WALL_TIME, Adapter, Phase, Sighting
from adapters.errors import Refused, Unavailable, Unsupported
from adapters.scheduler import Scheduler
from adapters.tags import SubmittedJob
from gram.attributes import ATTRIBUTES
from gram.errors import Code, GramError
from gram.states import State
from gram.usage import Usage
from jobmanager.actions.scheduler_queries import with_readable_reason
from jobmanager.model.job import LOST_ID, Order
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import ManagerRun, is_past
from jobmanager.runners.restarts import Restarts
from jobmanager.runners.submissions import Submissions
from jobmanager.script import job_script
from jobmanager.workspace import heartbeat
from jobmanager.workspace.exit_record import (
    ExitRecord,
    Interrupted,
    last_script_error,
    unknown_outcome,
)
from jobmanager.workspace.failures import failing_as

ORDER_REFUSED = " would not "  # `gramway adapter check` looks for this text

CANCEL_AGAIN_SECONDS = 30.0
_USAGE_SECONDS = 5.0  # the time-out for accounting data that would only add usage figures
_RECHECK_SECONDS = 0.5


@contextmanager
def refusal_as_failure(scheduler: Scheduler) -> Iterator[None]:
    """Turn a scheduler's refusal into a `GramError`."""
    try:
        yield
    except Unsupported as error:
        raise GramError(code_for(error), str(error)) from None
    except Refused as error:
        message = f"{scheduler.adapter.title} refused the job: {error}"
        raise GramError(Code.COULD_NOT_RUN, message) from None


def code_for(error: Unsupported) -> Code:
    if error.attribute == "job_type":
        return Code.UNSUPPORTED_JOB_TYPE
    return ATTRIBUTES.get(error.attribute, Code.BAD_OTHER_ATTRIBUTE)


def _kill_reason(record: ExitRecord, adapter: Adapter, was_not_killed: bool) -> str | None:
    """Return how the job was killed, if its record shows that.

    To the scheduler, a job that ends at a warning signal has ended normally.
    """
    was_warned = adapter._signal_before_kill and record.received(adapter._signal_before_kill)
    if was_warned or (record.was_signalled and not was_not_killed):
        return (
            f"the job was {KILLED}, by someone or at a {LIMIT}; {adapter.title} does not say which"
        )
    if name := next(filter(record.died_of, adapter._warning_signals()), None):
        return (
            f"the job was {KILLED} by SIG{name}, with which {adapter.title} warns of a {LIMIT}; "
            "raise that limit, or have the program catch the signal and save its work"
        )
    return None


class SchedulerRunner:
    """The runner of a job under a scheduler."""

    def __init__(self, run: ManagerRun) -> None:
        self._run, self._workspace = run, run.workspace
        earlier = run.workspace.job.status.earlier_submissions
        self._submissions = Submissions(run.link, run.workspace, earlier)
        self._restarts = Restarts(run, self)

    @property
    def submissions(self) -> int:
        return self._submissions.count

    @property
    def _scheduler(self) -> Scheduler:
        return self._workspace.host.scheduler

    @property
    def _submitted(self) -> SubmittedJob:
        workspace, job = self._workspace, self._run.job
        scheduler_id, since = job.status.scheduler_id or "", job.control.approved_at or 0
        return SubmittedJob(scheduler_id, workspace.run_folder, workspace.resources.name, since)

    def check(self) -> None:
        """Check the request with the adapter. In a manager, a bad one harms no other service."""
        with refusal_as_failure(self._scheduler):
            self._workspace.batch_job  # noqa: B018

    def step(self) -> None:
        job = self._run.job
        if not job.status.scheduler_id:
            self._submit()
        elif job.next_order:
            self._send_order(job.next_order)
        elif job.has_left_scheduler or job.status.scheduler_id == LOST_ID:
            with self._workspace.disk.cached():
                self._handle_exit()
        else:
            self._watch()

    def refresh(self) -> bool:
        """Store what is new about a submitted job. Return True if it has ended by itself."""
        self._restarts.note_attempts()
        if (job := self._run.job).is_polled:
            sighting = self._scheduler.poll([self._submitted])[self._submitted]
            if sighting.phase not in (job.status.phase, Phase.UNCHANGED):
                adapter = self._scheduler.adapter
                self._run.report(Report(sighting=with_readable_reason(sighting, adapter)))
        return self._run.job.has_left_scheduler or self._restarts.has_finished

    def _may_submit(self) -> bool:
        """False if the job must give its approval back, unless it has been submitted already."""
        workspace, job = self._workspace, self._run.job
        if job.control.is_chained and not workspace.assignment.job.control.is_chained:
            self._run.return_job(time.time())  # Only a new assignment lists the job's parents.
        # A job that the scheduler keeps postponing, as at a full queue, lets other jobs go first.
        deadline = (job.control.approved_at or 0) + workspace.host.service.command_seconds
        return not (job.held_before or is_past(deadline) or job.status.is_restored)

    def _submit(self) -> None:
        workspace, job, may_submit = self._workspace, self._run.job, self._may_submit()
        with (
            failing_as(Code.IO, f"cannot prepare the job in {workspace.run_folder}"),
            refusal_as_failure(self._scheduler),
        ):
            scheduler_id = self._submissions.submit() if may_submit else self._submissions.recover()
        if job.status.is_restored and not scheduler_id:
            raise unknown_outcome(workspace)
        self._run.report(Report(scheduler_id=scheduler_id, is_withdrawn=not scheduler_id))

    def _send_order(self, order: Order) -> None:
        job, refusal = self._run.job, ""
        try:
            if job.status.scheduler_id == LOST_ID:
                raise Refused("the job's scheduler id was lost")
            arguments = [job.control.priority] if order is Order.PRIORITIZE else []
            self._scheduler.order(order, self._submitted, *arguments)
        except Refused as error:
            refusal = f"{self._scheduler.adapter.title}{ORDER_REFUSED}{order} it: {error}"
        events = self._missed_start_events() if order is Order.HOLD else ()
        self._run.report(
            Report(events=events, order=order, priority=job.control.priority, order_error=refusal)
        )

    def _missed_start_events(self) -> tuple[Event, ...]:
        """Return STARTED if the job has started and no poll has reported that yet."""
        job = self._run.job
        is_unreported = job.state is State.PENDING and job.status.started_at is None
        return (Event.STARTED,) if is_unreported and self._submissions.markers() else ()

    def _watch(self) -> None:
        self._restarts.note_attempts()
        run, deadline = self._run, self._deadline()
        if is_past(deadline):
            if not ExitRecord.find(self._workspace):
                raise Interrupted(OVER_WALL_TIME)
            deadline = None
        if not run.can_stream:
            run.return_job(deadline)
        is_ending = False
        for _ in run.stream_output([], deadline):
            if not is_ending and ExitRecord.find(self._workspace):
                is_ending = True
                run.report(Report(wants_poll=True))

    def _deadline(self) -> float | None:
        """Return the job's deadline, unless the scheduler enforces that itself."""
        if self._run.deadline and "max_wall_time" not in self._scheduler.adapter.enforces:
            return self._run.deadline
        return None

    def _handle_exit(self) -> None:
        """Find out how the job has ended, now that it has left its scheduler.

        The scheduler knows best whether it killed the job, and the record how the job exited.
        """
        run, job, service = self._run, self._run.job, self._workspace.host.service
        record, is_gone = ExitRecord.find(self._workspace), job.status.phase is Phase.GONE
        if job.status.scheduler_id == LOST_ID and not record:
            self._wait_without_id()
            return
        is_normal_exit = record is not None and record.is_normal_exit
        history = self._history(is_needed=is_gone and not is_normal_exit)
        adapter = self._scheduler.adapter
        if is_gone and history.phase is Phase.FAILED:
            run.report(Report(sighting=with_readable_reason(history, adapter)))
            return
        has_exited = Phase.ENDED in (job.status.phase, history.phase)
        is_settled = is_normal_exit or has_exited or type(adapter).history is Adapter.history
        is_known = (record and is_settled and record.are_results_visible()) or self._was_rerun
        if not is_known and time.time() < (job.status.phase_since or 0) + service.lag_seconds:
            delay = "the job has left the queue, and its results are not yet visible on disk"
            run.return_job(time.time() + _RECHECK_SECONDS, delay=delay)
        if record or not is_gone or self._is_really_gone():
            # After a requeue, the record may be that of an earlier run than the one that ended.
            reports_kills = (
                adapter._reports_kills and not self._workspace.description.may_be_requeued
            )
            self._report_exit(record, history.usage, has_exited and reports_kills)

    @property
    def _was_rerun(self) -> bool:
        return any(marker.name == "again" for marker in self._submissions.markers())

    def _is_really_gone(self) -> bool:
        """True if nothing shows that a job without an exit record still runs."""
        run, title = self._run, self._scheduler.adapter.title
        self._workspace.disk.clear_cache()
        # Poll again, since all polls after the one that missed the job may have failed.
        sighting = self._scheduler.poll([self._submitted])[self._submitted]
        if sighting.phase not in (Phase.GONE, Phase.UNCHANGED):
            run.report(Report(sighting=with_readable_reason(sighting, self._scheduler.adapter)))
            return False
        workspace = self._workspace
        if sighting.phase is Phase.UNCHANGED or heartbeat.is_recent(
            workspace, workspace.run_folder
        ):
            if events := self._missed_start_events():
                run.report(Report(events=events))
            if is_past(self._deadline()):
                raise Interrupted(OVER_WALL_TIME)
            delay = f"the job is missing from the list of {title}, but has not ended"
            run.return_job(time.time() + self._workspace.host.service.poll_seconds, delay=delay)
        if sighting.reason:
            raise Interrupted(f"{title} has lost the job, and {sighting.reason}")
        self._workspace.disk.clear_cache()
        return not ExitRecord.find(self._workspace)  # The job may have ended during the poll.

    def _wait_without_id(self) -> None:
        job, service = self._run.job, self._workspace.host.service
        limit = self._workspace.resources.wall_seconds
        if job.state is State.PENDING:
            self._run.report(Report(events=(Event.STARTED,)))
        elif limit and time.time() > (job.status.started_at or 0) + limit + service.lag_seconds:
            raise Interrupted(OVER_WALL_TIME)
        else:
            delay = "the job's scheduler id was lost, so the site can only wait for its end"
            self._run.return_job(time.time() + service.poll_seconds, delay=delay)

    def _report_exit(self, record: ExitRecord | None, usage: Usage, was_not_killed: bool) -> None:
        workspace, title = self._workspace, self._scheduler.adapter.title
        if (
            not record
            and self._submissions.prevent_start()
            and not self._run.job.status.is_restored
        ):
            raise GramError(
                Code.COULD_NOT_RUN,
                f"the job left {title} without running its script{last_script_error(workspace)}; "
                f"it was removed or lost there, or its node cannot see {workspace.run_folder}",
            )
        markers = self._submissions.markers()
        if not (record and record.is_normal_exit) and self._was_rerun:
            message = f"{title} interrupted the job; add (requeue=yes) if it can start again"
            raise Interrupted(message)
        if not record:
            raise unknown_outcome(workspace)
        if reason := _kill_reason(record, self._scheduler.adapter, was_not_killed):
            raise Interrupted(reason)
        own_usage = record.usage(markers[-1] if markers else None)
        self._restarts.after_exit(record, own_usage.updated(usage))

    def _history(self, *, is_needed: bool) -> Sighting:
        """Return the job's accounting data. If it is unavailable, treat it as not yet written."""
        sighting, seconds = None, float("inf") if is_needed else _USAGE_SECONDS
        if self._run.job.status.scheduler_id not in (None, LOST_ID):
            with suppress(Unavailable):
                sighting = self._scheduler.history(self._submitted, seconds)
        return sighting or Sighting(Phase.UNCHANGED)

    def stop(self) -> bool:
        """Stop the job. Return True if nothing of it is running or can start."""
        job = self._run.job
        if not job.status.scheduler_id:
            return self._stop_unconfirmed()
        cannot_start = self._submissions.prevent_start()
        if job.status.scheduler_id == LOST_ID and not ExitRecord.find(self._workspace):
            self._run.report(Report(reason_suffix="its id was lost, so it may still be running"))
        elif job.is_polled and not self._cancel(cannot_start):
            return False
        events = self._missed_start_events()
        if events or job.status.started_at:
            job_script.gather_output(self._workspace)
            usage = self._history(is_needed=False).usage
            self._run.report(Report(events=events, usage=usage))
        return True

    def _stop_unconfirmed(self) -> bool:
        """Stop a job whose submission has got no reply. Return True if it can never run."""
        if scheduler_id := self._submissions.abandon():
            self._run.report(Report(scheduler_id=scheduler_id))
        return not scheduler_id

    def _cancel(self, cannot_start: bool) -> bool:
        """Send a cancel. Return True if the job is over, which needs a poll if it has started."""
        job = self._run.job
        if job.status.phase is Phase.GONE:
            if job.status.sent_cancel_at is None and not ExitRecord.find(self._workspace):
                with suppress(Refused):  # The job may only be missing from the list.
                    self._scheduler.order(Order.CANCEL, self._submitted)
            return True
        next_cancel = (job.status.sent_cancel_at or 0) + CANCEL_AGAIN_SECONDS
        if time.time() < next_cancel:
            self._run.return_job(next_cancel)
        with suppress(Refused):
            self._scheduler.order(Order.CANCEL, self._submitted)
            if cannot_start:
                return True
        self._run.report(Report(order=Order.CANCEL))
        return False
