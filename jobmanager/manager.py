"""Driving one job as far as it can go for now.

What to do next follows from the stored job alone, and every step is stored before its effect.
So a manager that takes over after a crash is just a manager.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from adapters.errors import Misconfigured, Unavailable
from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from gram.locations import is_console
from gram.states import Hold, State
from gram.usage import Usage
from jobmanager.link import Link, Resting
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Rest
from jobmanager.model.record import Files
from jobmanager.model.reports import Report
from jobmanager.runners.cleanup import clean_up
from jobmanager.runners.fork import OnFork
from jobmanager.runners.manager_run import Shift
from jobmanager.runners.preparation import furnish_folder, prepare, stays_in_folder
from jobmanager.runners.scheduler import OnScheduler
from jobmanager.staging.stage_out import send_results
from jobmanager.tasks import kept_output
from jobmanager.workspace.barrier import let_go
from jobmanager.workspace.checks import STREAM_CODES
from jobmanager.workspace.exit_record import unknown_outcome
from jobmanager.workspace.failures import cause, failing_as
from jobmanager.workspace.layout import Workspace

_FLUSH_SECONDS = 5.0  # for the last output of a job that has failed
_LAST_PLAIN_STATUS = 128  # those above stand for signals
_RETRY_SECONDS = 1.0  # at first; the gatekeeper slows a job whose managers achieve nothing


class Manager:
    def __init__(self, link: Link, space: Workspace) -> None:
        self._link, self._space = link, space
        self._shift = Shift(link, space)
        self._report = self._shift.report
        self._run = OnScheduler(self._shift) if link.job.is_batch else OnFork(self._shift)

    def run(self) -> NoReturn:
        """Raises `Resting` or `Leave`."""
        lock = None
        try:
            lock = self._space.lock()
        except OSError as error:
            self._do_without_folder(error)
        try:
            self._take_steps()
        except Resting:
            # A thread that is still at work keeps the job from others until we have exited.
            if lock is not None and threading.active_count() == 1:
                os.close(lock)
            raise

    def _take_steps(self) -> NoReturn:
        while self._link.job.needs_manager:
            try:
                self._shift.check_in()
                self._next_step()()
            except GramError as error:
                self._report(
                    Report(failure_code=error.code, reason=str(error), detail=error.detail)
                )
            except Unavailable as error:
                self._put_off(error)
        revision = self._link.job.revision
        if self._link.job.held_before is Hold.STAGE_OUT and not self._link.job.control.is_detached:
            self._link.attend(self._shift.feeds.finish)  # the hold is for files, not for a watcher
        raise Resting(Rest(revision))

    def _next_step(self) -> Callable[[], None]:
        job = self._link.job
        if job.is_failing:
            return self._fail
        if self._is_lost_in_restore and not job.state.is_final:
            raise unknown_outcome(self._space)
        if job.has_amendments and not job.control.discard:
            return self._amend
        if job.is_at_barrier and job.status.hosts and job.control.world:
            return self._let_go
        return {
            State.UNSUBMITTED: self._begin,
            State.STAGE_IN: self._stage_in,
            State.PENDING: self._run.step,
            State.ACTIVE: self._run.step,
            State.SUSPENDED: self._run.step,
            State.STAGE_OUT: self._stage_out,
            State.DONE: self._clean_up,
            State.FAILED: self._clean_up,
        }[job.state]

    @property
    def _is_lost_in_restore(self) -> bool:
        """True for a job from a backup that never started, or that has ended since."""
        job, space = self._link.job, self._space
        return job.status.is_restored and (
            job.status.failure_code == Code.MAYBE_SUBMITTED
            or space.kept_for_retry.exists()
            or not space.disk.entry(space.script)
        )

    def _put_off(self, error: Unavailable) -> None:
        """Only a job that has not begun is failed by a fault that needs someone's hand."""
        job = self._link.job
        if isinstance(error, Misconfigured) and job.state is State.STAGE_IN and not job.is_failing:
            self._report(Report(failure_code=Code.COULD_NOT_RUN, reason=str(error)))
        else:
            self._shift.rest(time.time() + _RETRY_SECONDS, delay=f"it is delayed: {error}")

    def _begin(self) -> None:
        """What touches only the job's own folder need not wait for a step to be stored."""
        events = [Event.BEGUN]
        if stays_in_folder(self._space) and Hold.STAGE_IN not in self._link.job.control.holds:
            with suppress(GramError, OSError, Unavailable):  # stage-in will meet it again
                self._run.check()
                prepare(self._space, self._link.proxy, self._shift.transfers, ProgressMeter())
                events.append(Event.QUEUED)
        self._report(Report(events=tuple(events)))

    def _stage_in(self) -> None:
        self._run.check()
        with failing_as(Code.IO, f"cannot prepare the job in {self._space.there}"):
            work = partial(prepare, self._space, self._link.proxy, self._shift.transfers)
            moved = self._shift.move(work)
        self._report(Report(events=(Event.QUEUED,), moved=moved))

    def _let_go(self) -> None:
        let_go(self._space, self._link.job)
        self._report(Report(is_released=True))

    def _stage_out(self) -> None:
        undelivered = self._link.attend(self._shift.feeds.finish)
        moved = self._shift.move(self._send_files) if self._shift.has_files_to_send else None
        remark = ""
        for feed in undelivered:
            if isinstance(feed.error, Unavailable):
                raise feed.error
            remark = (
                f"its {feed.stream.name} could not be sent to {feed.destination} "
                f"({cause(feed.error)}); fetch it with globus-job-get-output"
            )
            # A client that has gone away takes nothing from the job's success.
            if not is_console(feed.destination):
                raise GramError(STREAM_CODES[feed.stream.name], remark)
        self._report(Report(events=(Event.DELIVERED,), reason=remark, moved=moved))

    def _send_files(self, meter: ProgressMeter) -> None:
        """A result that is missing must not cost the job its last checkpoint."""
        was_killed = (self._link.job.status.exit_code or 0) > _LAST_PLAIN_STATUS
        try:
            send_results(self._shift.transfers, meter)
        finally:
            self._shift.sync.finish(killed_at=time.time() if was_killed else None)

    def _fail(self) -> None:
        killed_at = self._shift.job.status.sent_cancel_at or time.time()
        self._shift.sync.stop()
        was_running, progress = self._link.job.is_with_adapter, {}
        if was_running and not self._run.end():
            return
        job, sizes, usage = self._shift.job, None, self._link.job.status.usage
        if job.status.flooded_stream:
            reserve_megabytes = self._link.assignment.reserve_megabytes
            kept_output.trim(self._space.folder, job.status.flooded_stream, reserve_megabytes)
        if (
            job.status.scheduler_id
            or job.status.is_restored
            or (job.may_submit and not job.is_batch)
        ):
            sizes, progress = self._space.stream_sizes(), self._shift.progress()
            # What a lost job has here may be older than what its destinations have.
            may_send = not (job.control.is_detached or self._is_lost_in_restore)
            if may_send:
                self._shift.feeds.finish(_FLUSH_SECONDS)
            if was_running and may_send and not job.control.discard:
                is_awaited = job.status.failure_code == Code.USER_CANCELLED
                self._shift.sync.finish_after_kill(
                    killed_at, _FLUSH_SECONDS if is_awaited else None
                )
        if job.status.started_at and usage.wall_seconds is None:
            usage = Usage(wall_seconds=max(0, time.time() - job.status.started_at))
        self._report(
            Report(events=(Event.FAILED,), stream_sizes=sizes, usage=usage, progress=progress)
        )

    def _amend(self) -> None:
        """Put a new proxy or new destinations into effect."""
        job = self._link.job
        if job.state.is_final:
            self._link.attend(self._shift.feeds.finish)
        else:
            furnish_folder(self._space, self._link.proxy)
        self._report(Report(amendments_applied=job.control.amendments))

    def _clean_up(self) -> None:
        self._report(clean_up(self._shift))

    def _do_without_folder(self, error: OSError) -> None:
        """A job that has not started can fail. One that has must wait for its disk to return."""
        job = self._link.job
        if job.may_submit:
            raise error
        if not job.state.is_final:
            reason = f"cannot make the job's folder {job.spec.folder}: {cause(error)}"
            self._report(Report(events=(Event.FAILED,), failure_code=Code.IO, reason=reason))
        self._report(Report(files=Files.GONE))
