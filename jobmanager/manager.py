"""The job manager's main loop, which takes a job's steps until the job ends or must wait.

The next step follows from the stored job alone, and every step is stored before its effect. So a
manager that takes over after a crash needs no special code.
"""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from adapters.errors import Misconfigured, Unavailable
from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from gram.locations import is_console
from gram.states import Hold, State
from gram.usage import Usage
from jobmanager.actions import kept_output
from jobmanager.link import Link, StartWaiting
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Wait
from jobmanager.model.record import Files
from jobmanager.model.reports import Report
from jobmanager.runners.cleanup import clean_up
from jobmanager.runners.fork import ForkRunner
from jobmanager.runners.fork_array import ForkArrayRunner
from jobmanager.runners.manager_run import ManagerRun
from jobmanager.runners.preparation import prepare, stays_in_folder, update_folder
from jobmanager.runners.restarts import Restarts
from jobmanager.runners.scheduler import SchedulerRunner
from jobmanager.runners.scheduler_array import SchedulerArrayRunner
from jobmanager.staging.stage_out import stage_out
from jobmanager.workspace import barrier
from jobmanager.workspace.checks import STREAM_CODES
from jobmanager.workspace.exit_record import Interrupted, unknown_outcome
from jobmanager.workspace.failures import cause, failing_as
from jobmanager.workspace.layout import Workspace

_FLUSH_SECONDS = 5.0  # for the last output of a job that has failed
_LAST_PLAIN_STATUS = 128  # A higher exit code means a signal.
_RETRY_SECONDS = 1.0  # the first pause; the gatekeeper adds a back-off if there is no progress

# The runner for a job that has a scheduler or not, and that is an array or not.
_RUNNERS: dict[tuple[bool, bool], type[ForkRunner | SchedulerRunner]] = {
    (False, False): ForkRunner,
    (False, True): ForkArrayRunner,
    (True, False): SchedulerRunner,
    (True, True): SchedulerArrayRunner,
}


class Manager:
    """The driver of one job, which chooses each step and reports its result."""

    def __init__(self, link: Link) -> None:
        self._link, self._workspace = link, Workspace(link.assignment)
        self._run = ManagerRun(link, self._workspace)
        self._report = self._run.report
        self._runner = _RUNNERS[link.job.is_batch, link.job.is_array](self._run)
        self._restarts = Restarts(self._run, self._runner)

    def run(self) -> NoReturn:
        """Lock the job's folder, and take steps until `StartWaiting` or `ExitManager`."""
        lock = None
        try:
            lock = self._workspace.lock()
        except OSError as error:
            self._handle_missing_folder(error)
        try:
            self._take_steps()
        except StartWaiting:
            # If a thread still runs, the lock must last until this process has exited.
            if lock is not None and threading.active_count() == 1:
                os.close(lock)
            raise

    def _take_steps(self) -> NoReturn:
        while self._link.job.needs_manager:
            try:
                self._run.report_arrival()
                if self._run.follows_rules and self._apply_rules():
                    continue
                if not self._link.job.has_step:
                    break
                self._take_step()
            except GramError as error:
                self._report(self._report_of(error))
            except Unavailable as error:
                self._postpone(error)
        job = self._link.job
        if job.held_before is Hold.STAGE_OUT and not job.control.is_detached:
            # The hold applies to files. A client that follows the output still gets all of it.
            self._link.run_cancellable(self._run.stream_copiers.finish)
        raise StartWaiting(Wait(job.revision, self._run.until_next_rule(None)))

    def _apply_rules(self) -> bool:
        """Apply the job's periodic rules. Return True if the job has changed.

        The site may have been stopped, so a rule acts only after a fresh look at the job.
        """
        run, revision = self._run, self._link.job.revision
        if state := (rules := run.rules()).new_state():
            self._report(Report(rule_state=state, keeps_delay=True))
        elif due := rules.due_report():
            if run.job.status.scheduler_id and self._runner.refresh():
                run.revision_without_rules = run.job.revision
            elif run.job.revision == revision:
                self._report(due)
        return run.job.revision != revision

    def _report_of(self, error: GramError) -> Report:
        job = self._link.job
        if isinstance(error, Interrupted) and job.spec.may_restart and job.is_with_adapter:
            return Report(interruption=str(error))
        return Report(failure_code=error.code, reason=str(error), detail=error.detail)

    def _take_step(self) -> None:
        """Take the next step, which follows from the stored job alone."""
        job = self._link.job
        if job.is_failing:
            self._fail()
        elif self._is_lost_in_restore and not job.state.is_final:
            raise unknown_outcome(self._workspace)
        elif job.has_amendments and not job.control.discard:
            self._amend()
        elif job.is_at_barrier and job.status.hosts and job.control.world:
            barrier.release(self._workspace, job)
            self._report(Report(is_released=True))
        elif job.state is State.UNSUBMITTED:
            self._begin()
        elif job.state is State.STAGE_IN:
            self._stage_in()
        elif job.state is State.STAGE_OUT:
            self._stage_out()
        elif job.state.is_final:
            self._report(clean_up(self._run))
        elif job.status.interruption:
            self._restarts.after_interruption()
        else:
            self._runner.step()

    @property
    def _is_lost_in_restore(self) -> bool:
        """True for a job from a backup that never started, or that has ended since."""
        job, workspace = self._link.job, self._workspace
        return job.status.is_restored and (
            job.status.failure_code == Code.MAYBE_SUBMITTED
            or workspace.kept_for_retry.exists()
            or not workspace.disk.entry(workspace.script)
        )

    def _postpone(self, error: Unavailable) -> None:
        """Try again later. An error that needs an admin fails the job only in its stage-in."""
        job = self._link.job
        if isinstance(error, Misconfigured) and job.state is State.STAGE_IN and not job.is_failing:
            self._report(Report(failure_code=Code.COULD_NOT_RUN, reason=str(error)))
        else:
            self._run.return_job(time.time() + _RETRY_SECONDS, delay=f"the job is delayed: {error}")

    def _begin(self) -> None:
        """Report that the job has begun, and prepare it at once if that touches only its folder."""
        events = [Event.BEGUN]
        if stays_in_folder(self._workspace) and Hold.STAGE_IN not in self._link.job.control.holds:
            with suppress(GramError, OSError, Unavailable):  # The stage-in will get the same error.
                self._runner.check()
                prepare(self._run.transfers, ProgressMeter())
                events.append(Event.QUEUED)
        self._report(Report(events=tuple(events)))

    def _stage_in(self) -> None:
        self._runner.check()
        with failing_as(Code.IO, f"cannot prepare the job in {self._workspace.run_folder}"):
            moved = self._run.transfer(partial(prepare, self._run.transfers))
        self._report(Report(events=(Event.QUEUED,), moved=moved))

    def _stage_out(self) -> None:
        undelivered = self._link.run_cancellable(self._run.stream_copiers.finish)
        moved = self._run.transfer(self._send_files) if self._run.has_files_to_send else None
        warning = ""
        for copier in undelivered:
            if isinstance(copier.error, Unavailable):
                raise copier.error
            warning = (
                f"the job's {copier.stream.name} could not be sent to {copier.destination} "
                f"({cause(copier.error)}); fetch it with globus-job-get-output"
            )
            # The job still succeeds if only its client has gone away.
            if not is_console(copier.destination):
                raise GramError(STREAM_CODES[copier.stream.name], warning)
        self._report(Report(events=(Event.DELIVERED,), reason=warning, moved=moved))

    def _send_files(self, meter: ProgressMeter) -> None:
        """Stage the results out. Even if one is missing, send the last synced files too."""
        was_killed = (self._link.job.status.exit_code or 0) > _LAST_PLAIN_STATUS
        try:
            stage_out(self._run.transfers, meter)
        finally:
            self._run.sync.finish(killed_at=time.time() if was_killed else None)

    def _fail(self) -> None:
        """Stop a failing job, send its last output, and report that it has failed."""
        killed_at = self._run.job.status.sent_cancel_at or time.time()
        self._run.sync.stop()
        was_running, progress = self._link.job.is_with_adapter, {}
        if was_running and not self._runner.stop():
            return
        if was_running:
            self._restarts.note_failure()
        job, sizes, usage = self._run.job, None, self._link.job.status.usage
        if job.status.flooded_stream:
            kept_output.trim(self._workspace, job.status.flooded_stream)
        may_have_run = job.was_restarted or (job.may_submit and not job.is_batch)
        if job.status.scheduler_id or job.status.is_restored or may_have_run:
            sizes, progress = self._workspace.stream_sizes(), self._run.progress()
            # After a restore, the files here may be older than those at their destinations.
            may_send = not (job.control.is_detached or self._is_lost_in_restore)
            if may_send:
                self._run.stream_copiers.finish(_FLUSH_SECONDS)
            if was_running and may_send and not job.control.discard:
                owner_waits = job.status.failure_code == Code.USER_CANCELLED
                self._run.sync.finish_after_kill(killed_at, _FLUSH_SECONDS if owner_waits else None)
        if job.status.started_at and usage.wall_seconds is None:
            usage = Usage(wall_seconds=max(0, time.time() - job.status.started_at))
        self._report(
            Report(events=(Event.FAILED,), stream_sizes=sizes, usage=usage, progress=progress)
        )

    def _amend(self) -> None:
        """Put new credentials or new destinations into effect."""
        job = self._link.job
        if job.state.is_final:
            self._link.run_cancellable(self._run.stream_copiers.finish)
        else:
            update_folder(self._workspace, self._link)
        self._report(Report(amendments_applied=job.control.amendments))

    def _handle_missing_folder(self, error: OSError) -> None:
        """Fail a job that has not started. One that may have started must wait for its disk."""
        job = self._link.job
        if job.was_approved:
            raise error
        if not job.state.is_final:
            reason = f"cannot make the job's folder {job.spec.folder}: {cause(error)}"
            self._report(Report(events=(Event.FAILED,), failure_code=Code.IO, reason=reason))
        self._report(Report(files=Files.GONE))
