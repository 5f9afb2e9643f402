"""Seeing a job through from its start to its exit, as a process of this host."""

import os
import time

from adapters.base import OVER_WALL_TIME
from adapters.fork import Fork, ForkJob, RunningScript
from common.linux import boot_time
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import Shift
from jobmanager.script import job_script
from jobmanager.workspace import checks
from jobmanager.workspace.exit_record import ExitRecord, unknown_outcome
from jobmanager.workspace.failures import failing_as

_LINGER_SECONDS = 0.05  # many jobs end this soon, which saves a second turn


class OnFork:
    def __init__(self, shift: Shift) -> None:
        self._shift, self._space, self._fork = shift, shift.space, Fork()
        space, marker = shift.space, shift.space.folder / "started"
        self._job = ForkJob(space.job_id, space.folder, space.script, space.script_log, marker)

    def check(self) -> None:
        """The gatekeeper has."""

    def step(self) -> None:
        if self._shift.job.state is State.PENDING:
            self._start()
        elif seen := self._fork.observe(self._job):
            try:
                self._watch(seen)
            finally:
                os.close(seen.ended)
        else:
            self._conclude()

    def end(self) -> bool:
        job = self._shift.job
        if scheduler_id := job.status.scheduler_id or self._fork.find(self._job):
            grace_seconds = 0 if job.status.flooded_stream else self._space.assignment.grace_seconds
            self._fork.cancel(self._job, scheduler_id, grace_seconds)
        return True

    def _start(self) -> None:
        with failing_as(Code.COULD_NOT_RUN, "the job could not be started"):
            if not (scheduler_id := self._fork.find(self._job)):
                if self._shift.job.status.is_restored:
                    raise unknown_outcome(self._space)
                _check_no_reboot_since(self._shift.job.control.approved_at or 0)
                checks.check_before_start(self._space)
                launcher = job_script.spread_by(self._space)
                job_script.write_script(self._space, job_script.Spread(launcher=launcher))
                job_script.make_pipes(self._space)
                scheduler_id = self._fork.submit(self._job)
        self._shift.report(Report(events=(Event.STARTED,), scheduler_id=scheduler_id))

    def _conclude(self) -> None:
        if not (record := ExitRecord.find(self._space)):
            raise unknown_outcome(self._space)
        self._shift.report(
            Report(
                events=self._shift.on_exit,
                exit_code=record.exit_code(),
                stream_sizes=self._space.stream_sizes(),
                progress=self._shift.progress(),
                usage=record.usage(self._job.start_marker),
            )
        )

    def _watch(self, seen: RunningScript) -> None:
        if (deadline := self._shift.deadline) and time.time() >= deadline:
            raise GramError(Code.SYSTEM_CANCELLED, OVER_WALL_TIME)
        if not self._follow_wish_to_suspend(seen):
            self._wait_while_running(seen)

    def _follow_wish_to_suspend(self, seen: RunningScript) -> bool:
        """Returns whether anything changed. A manager may have died halfway through either."""
        job = self._shift.job
        if job.control.wants_suspension:
            self._fork.suspend(self._job)
        elif seen.is_suspended:
            self._fork.resume(self._job)
        if job.control.wants_suspension == (job.state is State.SUSPENDED):
            return job.control.wants_suspension != seen.is_suspended
        event = Event.SUSPENDED if job.control.wants_suspension else Event.RESUMED
        self._shift.report(Report(events=(event,)))
        return True

    def _wait_while_running(self, seen: RunningScript) -> None:
        """Returns when there is news. With nothing to stream, the gatekeeper does the waiting."""
        shift, revision = self._shift, self._shift.job.revision
        if shift.can_stream:
            for _ in shift.streaming([seen.ended], shift.deadline):
                pass
            return
        ended = shift.link.wait([seen.ended], time.time() + _LINGER_SECONDS)
        if not ended and shift.job.revision == revision:
            shift.rest(shift.deadline, seen.ended)


def _check_no_reboot_since(moment: float) -> None:
    """A job's folder is not synced, so after a power cut it cannot show that the job never ran."""
    if moment < boot_time():
        raise GramError(
            Code.MAYBE_SUBMITTED,
            "the host restarted just as it was starting, so it may have run; "
            "look for its effects before you submit it again",
        )
