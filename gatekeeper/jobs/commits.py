"""Two-phase commit: a job waits for its client's commit before it starts, and before clean-up."""

import time

from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from jobmanager.model.job import Job


def commit_start(job: Job) -> Job:
    """Let a job start. A repeat is harmless, since the first reply may have been lost."""
    _check_two_phase(job)
    if job.status.failure_code == Code.COMMIT_OVERDUE:
        raise GramError(job.status.failure_code, job.status.reason)
    return job if job.state.is_final else job.with_control(commit_deadline=None)


def commit_end(job: Job) -> Job:
    _check_two_phase(job)
    if not job.state.is_final:
        raise GramError(Code.NOT_NOW, "the job has not ended; commit its end when it has")
    return job.with_control(commit_deadline=None)


def extend(seconds: int, job: Job) -> Job:
    _check_two_phase(job)
    deadline = job.control.commit_deadline
    return job if deadline is None else job.with_control(commit_deadline=deadline + abs(seconds))


def _check_two_phase(job: Job) -> None:
    if not job.control.final_commit_seconds:
        raise GramError(Code.NO_COMMIT_EXPECTED, "the job was not submitted with two_phase")


class CommitDeadlines:
    """The timers that fail a job whose commit does not arrive in time."""

    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._timers: dict[int, Timer] = {}

    def observe(self, job: Job) -> None:
        cancel(self._timers.pop(job.id, None))
        job = job.on_current_clock()
        if job.control.commit_deadline is not None:
            delay = max(0, job.control.commit_deadline - time.time())
            self._timers[job.id] = self._reactor.callLater(delay, lambda: spawn(self._expire(job)))

    async def _expire(self, seen: Job) -> None:
        def fail(job: Job) -> Job:
            if job.control.commit_deadline != seen.control.commit_deadline:
                return job  # The client's commit arrived just in time.
            reason = "the wait for the job's commit timed out; submit it with a longer two_phase"
            return job.with_failure(Code.COMMIT_OVERDUE, reason).with_control(commit_deadline=None)

        self._timers.pop(seen.id, None)
        await retry_until_stored(self._reactor, seen.id, lambda: self._store.change(seen.id, fail))
