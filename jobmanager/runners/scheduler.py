"""Seeing a job through from its submission to its exit, under a scheduler.

No manager asks the scheduler how its job is doing. The gatekeeper has that asked in bulk, stores
what has changed, and wakes a manager when there is something to do.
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
from jobmanager.model.job import LOST_ID, Order
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.attempts import Attempts
from jobmanager.runners.manager_run import Shift
from jobmanager.script import job_script
from jobmanager.tasks.poll import worded
from jobmanager.workspace import heartbeat
from jobmanager.workspace.exit_record import ExitRecord, last_words, unknown_outcome
from jobmanager.workspace.failures import failing_as

ORDER_REFUSED = " would not "  # `gramway adapter check` looks for this text

_CANCEL_AGAIN_SECONDS = 30.0
_USAGE_SECONDS = 5.0  # for accounts that would add only figures
_LOOK_AGAIN_SECONDS = 0.5


@contextmanager
def refusal_as_failure(scheduler: Scheduler) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise GramError(code_for(error), str(error)) from None
    except Refused as error:
        message = f"{scheduler.adapter.title} refused it: {error}"
        raise GramError(Code.COULD_NOT_RUN, message) from None


def code_for(error: Unsupported) -> Code:
    if error.attribute == "job_type":
        return Code.UNSUPPORTED_JOB_TYPE
    return ATTRIBUTES.get(error.attribute, Code.BAD_OTHER_ATTRIBUTE)


def _kill_reason(record: ExitRecord, adapter: Adapter, was_not_killed: bool) -> str | None:
    """Return how the job was killed, if its record shows that.

    To the scheduler, a job that ends at a warning signal has ended normally.
    """
    had_notice = adapter._signal_before_kill and record.received(adapter._signal_before_kill)
    if had_notice or (record.was_signalled and not was_not_killed):
        return f"it was {KILLED}, by someone or at a {LIMIT}; {adapter.title} does not say which"
    if name := next(filter(record.died_of, adapter._warning_signals()), None):
        return (
            f"it was {KILLED} by SIG{name}, with which {adapter.title} warns of a {LIMIT}; "
            "raise that limit, or have the program catch the signal and save its work"
        )
    return None


class OnScheduler:
    def __init__(self, shift: Shift) -> None:
        self._shift, self._space = shift, shift.space
        self._attempts = Attempts(shift.link, shift.space)

    @property
    def _scheduler(self) -> Scheduler:
        return self._space.host.scheduler

    @property
    def _submitted(self) -> SubmittedJob:
        job, name = self._shift.job, self._space.description.resources.name
        return SubmittedJob(
            job.status.scheduler_id or "", self._space.there, name, job.control.approved_at or 0
        )

    def check(self) -> None:
        """A site's own adapter is asked only here, where it can harm no other service."""
        with refusal_as_failure(self._scheduler):
            self._attempts.checked_job  # noqa: B018

    def step(self) -> None:
        job = self._shift.job
        if not job.status.scheduler_id:
            self._submit()
        elif job.next_order:
            self._pass_on(job.next_order)
        elif job.has_left_scheduler or job.status.scheduler_id == LOST_ID:
            self._conclude()
        else:
            self._watch()

    def _submit(self) -> None:
        attempts, job = self._attempts, self._shift.job
        # One that the scheduler keeps putting off, as at a full queue, gives others their turn.
        has_had_turn = (
            time.time() > (job.control.approved_at or 0) + self._space.host.service.command_seconds
        )
        with (
            failing_as(Code.IO, f"cannot prepare the job in {self._space.there}"),
            refusal_as_failure(self._scheduler),
        ):
            may_submit = not (job.held_before or has_had_turn or job.status.is_restored)
            found = attempts.submit() if may_submit else attempts.recover()
        if job.status.is_restored and not found:
            raise unknown_outcome(self._space)
        self._shift.report(Report(scheduler_id=found, is_withdrawn=not found))

    def _pass_on(self, order: Order) -> None:
        job, refusal = self._shift.job, ""
        try:
            if job.status.scheduler_id == LOST_ID:
                raise Refused("the job's id there was lost")
            self._order(order, *[job.control.priority] * (order is Order.PRIORITIZE))
        except Refused as error:
            refusal = f"{self._scheduler.adapter.title}{ORDER_REFUSED}{order} it: {error}"
        events = self._start_unseen() if order is Order.HOLD else ()
        self._shift.report(
            Report(events=events, order=order, priority=job.control.priority, order_error=refusal)
        )

    def _order(self, order: Order, *arguments: int) -> None:
        self._scheduler.order(order, self._submitted, *arguments)

    def _start_unseen(self) -> tuple[Event, ...]:
        """A job may start, or run to its end, between two polls."""
        job = self._shift.job
        is_unseen = job.state is State.PENDING and job.status.started_at is None
        return (Event.STARTED,) if is_unseen and self._attempts.markers() else ()

    def _watch(self) -> None:
        shift, deadline = self._shift, self._deadline()
        if deadline and time.time() >= deadline:
            if not ExitRecord.find(self._space):
                raise GramError(Code.SYSTEM_CANCELLED, OVER_WALL_TIME)
            deadline = None
        if not shift.can_stream:
            shift.rest(deadline)
        is_ending = False
        for _ in shift.streaming([], deadline):
            if not is_ending and (is_ending := bool(ExitRecord.find(self._space))):
                shift.report(Report(wants_poll=True))

    def _deadline(self) -> float | None:
        deadline = self._shift.deadline
        return (
            None if deadline and "max_wall_time" in self._scheduler.adapter.enforces else deadline
        )

    def _conclude(self) -> None:
        """The scheduler knows best whether it killed the job, and the record how the job exited."""
        shift, job, service = self._shift, self._shift.job, self._space.host.service
        record = ExitRecord.find(self._space)
        if job.status.scheduler_id == LOST_ID and not record:
            self._await_lost()
            return
        is_plain = record is not None and record.is_plain
        history = self._history(is_needed=job.status.phase is Phase.GONE and not is_plain)
        if job.status.phase is Phase.GONE and history.phase is Phase.FAILED:
            shift.report(Report(sighting=worded(history, self._scheduler.adapter)))
            return
        adapter, has_exited = (
            self._scheduler.adapter,
            Phase.ENDED in (job.status.phase, history.phase),
        )
        is_settled = is_plain or has_exited or type(adapter).history is Adapter.history
        is_known = (record and is_settled and record.are_results_visible()) or self._was_rerun
        if not is_known and time.time() < (job.status.phase_since or 0) + service.lag_seconds:
            delay = "it has left the queue, and we are waiting for its results to show"
            shift.rest(time.time() + _LOOK_AGAIN_SECONDS, delay=delay)
        if record or job.status.phase is not Phase.GONE or self._is_really_gone():
            # After a requeue, the record may be that of an earlier run than the one that ended.
            can_tell = adapter._reports_kills and not self._space.description.resources.requeue
            self._report_exit(record, history.usage, has_exited and can_tell)

    @property
    def _was_rerun(self) -> bool:
        return any(marker.name == "again" for marker in self._attempts.markers())

    def _is_really_gone(self) -> bool:
        """A job that has no exit record is given up only if nothing shows that it lives."""
        shift, title = self._shift, self._scheduler.adapter.title
        # The polls since the one that missed it may all have failed.
        seen = self._scheduler.poll([self._submitted])[self._submitted]
        if seen.phase not in (Phase.GONE, Phase.UNCHANGED):
            shift.report(Report(sighting=worded(seen, self._scheduler.adapter)))
            return False
        if seen.phase is Phase.UNCHANGED or heartbeat.is_recent(self._space):
            if events := self._start_unseen():
                shift.report(Report(events=events))
            if (deadline := self._deadline()) and time.time() >= deadline:
                raise GramError(Code.SYSTEM_CANCELLED, OVER_WALL_TIME)
            delay = f"it is missing from the list of {title}, but has not ended"
            shift.rest(time.time() + self._space.host.service.poll_seconds, delay=delay)
        if seen.reason:
            raise GramError(Code.SYSTEM_CANCELLED, f"{title} has lost it, and {seen.reason}")
        return not ExitRecord.find(self._space)  # it may have ended while we asked

    def _await_lost(self) -> None:
        job, service = self._shift.job, self._space.host.service
        limit = self._space.description.resources.wall_seconds
        if job.state is State.PENDING:
            self._shift.report(Report(events=(Event.STARTED,)))
        elif limit and time.time() > (job.status.started_at or 0) + limit + service.lag_seconds:
            raise GramError(Code.SYSTEM_CANCELLED, OVER_WALL_TIME)
        else:
            delay = "its id was lost, so we can only wait for its end"
            self._shift.rest(time.time() + service.poll_seconds, delay=delay)

    def _report_exit(self, record: ExitRecord | None, usage: Usage, was_not_killed: bool) -> None:
        space, title = self._space, self._scheduler.adapter.title
        if not record and self._attempts.forestall() and not self._shift.job.status.is_restored:
            raise GramError(
                Code.COULD_NOT_RUN,
                f"it left {title} without running its script{last_words(space)}; it was removed "
                f"or lost there, or its node cannot see {space.there}",
            )
        markers = self._attempts.markers()
        if not (record and record.is_plain) and self._was_rerun:
            message = f"{title} interrupted it; add (requeue=yes) if it can start again"
            raise GramError(Code.SYSTEM_CANCELLED, message)
        if not record:
            raise unknown_outcome(space)
        if reason := _kill_reason(record, self._scheduler.adapter, was_not_killed):
            raise GramError(Code.SYSTEM_CANCELLED, reason)
        self._shift.report(
            Report(
                events=(Event.STARTED,) * (self._shift.job.state is State.PENDING)
                + self._shift.on_exit,
                exit_code=record.exit_code(),
                stream_sizes=space.stream_sizes(),
                progress=self._shift.progress(),
                usage=record.usage(markers[-1] if markers else None).updated(usage),
            )
        )

    def _history(self, *, is_needed: bool) -> Sighting:
        """Accounts that cannot be read are like accounts that lag: the job is over either way."""
        job, seconds = self._shift.job, float("inf") if is_needed else _USAGE_SECONDS
        with suppress(Unavailable):
            if job.status.scheduler_id not in (None, LOST_ID):
                seen = self._scheduler.history(self._submitted, seconds)
                return seen or Sighting(Phase.UNCHANGED)
        return Sighting(Phase.UNCHANGED)

    def end(self) -> bool:
        """Returns whether nothing of the job is running, or can start."""
        job = self._shift.job
        if not job.status.scheduler_id:
            return self._end_unconfirmed()
        is_forestalled = self._attempts.forestall()
        if job.status.scheduler_id == LOST_ID and not ExitRecord.find(self._space):
            self._shift.report(Report(reason_suffix="its id was lost, so it may still be running"))
        elif job.is_polled and not self._cancel(is_forestalled):
            return False
        events = self._start_unseen()
        if events or job.status.started_at:
            job_script.gather_output(self._space)
            usage = self._history(is_needed=False).usage
            self._shift.report(Report(events=events, usage=usage))
        return True

    def _end_unconfirmed(self) -> bool:
        try:
            found = self._attempts.recover()
        except (Unavailable, Refused):  # what may be left in its queue will do nothing
            found = self._attempts.id_if_started()
        if found:
            self._shift.report(Report(scheduler_id=found))
        return not found

    def _cancel(self, is_forestalled: bool) -> bool:
        """A job that has started is over only when a poll says so."""
        job = self._shift.job
        if job.status.phase is Phase.GONE:
            if job.status.sent_cancel_at is None and not ExitRecord.find(self._space):
                with suppress(Refused):  # it may only be missing from the list
                    self._order(Order.CANCEL)
            return True
        if time.time() < (again := (job.status.sent_cancel_at or 0) + _CANCEL_AGAIN_SECONDS):
            self._shift.rest(again)
        with suppress(Refused):
            self._order(Order.CANCEL)
            if is_forestalled:
                return True
        self._shift.report(Report(order=Order.CANCEL))
        return False
