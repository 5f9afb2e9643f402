"""The steps of a job from its start to its exit, as a process of this host."""

import os
import time

from adapters.base import OVER_WALL_TIME
from adapters.fork import Fork, ForkJob, RunningScript
from common.linux import boot_time
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import ManagerRun, is_past
from jobmanager.runners.restarts import Restarts
from jobmanager.script import job_script
from jobmanager.workspace import checks
from jobmanager.workspace.exit_record import ExitRecord, Interrupted, unknown_outcome
from jobmanager.workspace.failures import failing_as

_LINGER_SECONDS = 0.05  # Many jobs end this soon, and then need no second manager.


class ForkRunner:
    """The runner of a job on the fork service. It has the same methods as `SchedulerRunner`."""

    def __init__(self, run: ManagerRun) -> None:
        workspace, folder = run.workspace, run.workspace.folder
        self._run, self._workspace, self._fork = run, workspace, Fork()
        script, log = workspace.script, workspace.script_log
        earlier = workspace.job.status.earlier_submissions
        marker = folder / (f"restart-{earlier}" if earlier else ".") / "started"
        self._job = ForkJob(workspace.job.id, folder, script, log, marker)
        self._restarts, self.submissions = Restarts(run, self), earlier + 1

    def check(self) -> None:
        """Do nothing, since the gatekeeper has checked the request."""

    def step(self) -> None:
        if self._run.job.state is State.PENDING:
            self._start()
        elif script := self._fork.observe(self._job):
            try:
                if is_past(self._run.deadline):
                    raise Interrupted(OVER_WALL_TIME)
                if not self._apply_suspension(script):
                    self._wait_while_running(script)
            finally:
                os.close(script.ended)
        else:
            self._finish_attempt()

    def _finish_attempt(self) -> None:
        job_script.await_relays(self._workspace)
        if not (record := ExitRecord.find(self._workspace)):
            raise unknown_outcome(self._workspace)
        self._restarts.after_exit(record, record.usage(self._job.start_marker))

    def refresh(self) -> bool:
        """Return True if a job that has started has ended by itself."""
        if script := self._fork.observe(self._job):
            os.close(script.ended)
        return not script or self._restarts.has_finished

    def stop(self) -> bool:
        """Stop the job. Return True, since nothing of it runs afterwards."""
        job = self._run.job
        if scheduler_id := job.status.scheduler_id or self._fork.find(self._job):
            seconds = 0 if job.status.flooded_stream else self._workspace.assignment.grace_seconds
            self._fork.cancel(self._job, scheduler_id, seconds)
        return True

    def _start(self) -> None:
        with failing_as(Code.COULD_NOT_RUN, "the job could not be started"):
            if not (scheduler_id := self._fork.find(self._job)):
                if self._run.job.status.is_restored:
                    raise unknown_outcome(self._workspace)
                if self._run.job.held_before:  # One of its rules has held it since its approval.
                    self._run.report(Report(is_withdrawn=True))
                    return
                _check_no_reboot_since(self._run.job.control.approved_at or 0)
                checks.check_before_start(self._workspace)
                if self._run.job.was_restarted:
                    ExitRecord.remove(self._workspace)
                    self._job.start_marker.parent.mkdir(exist_ok=True)
                self._write_scripts()
                scheduler_id = self._fork.submit(self._job)
        self._run.report(Report(events=(Event.STARTED,), scheduler_id=scheduler_id))

    def _write_scripts(self) -> None:
        job_script.write_script(self._workspace)
        job_script.make_pipes(self._workspace)

    def _apply_suspension(self, script: RunningScript) -> bool:
        """Suspend or resume the job as its owner wants. Return True if anything changed.

        An earlier manager may have died halfway through either.
        """
        job = self._run.job
        if job.control.wants_suspension:
            self._fork.suspend(self._job)
        elif script.is_suspended:
            self._fork.resume(self._job)
        if job.control.wants_suspension == (job.state is State.SUSPENDED):
            return job.control.wants_suspension != script.is_suspended
        event = Event.SUSPENDED if job.control.wants_suspension else Event.RESUMED
        self._run.report(Report(events=(event,)))
        return True

    def _wait_while_running(self, script: RunningScript) -> None:
        """Wait for an update. With nothing to stream, let the gatekeeper do the waiting."""
        self._restarts.note_attempts()
        run, revision = self._run, self._run.job.revision
        if run.can_stream:
            for _ in run.stream_output([script.ended], run.deadline):
                pass
            return
        ended = run.link.wait([script.ended], time.time() + _LINGER_SECONDS)
        if not ended and run.job.revision == revision:
            run.return_job(run.deadline, script.ended)


def _check_no_reboot_since(start_time: float) -> None:
    """Raise `GramError` if the host has restarted since that time.

    A job's folder is not synced, so after a power cut it cannot show that the job never ran.
    """
    if start_time < boot_time():
        raise GramError(
            Code.MAYBE_SUBMITTED,
            "the host restarted just as the job was starting, so it may have run; "
            "look for its effects before you submit it again",
        )
