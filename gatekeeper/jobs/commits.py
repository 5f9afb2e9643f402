"""Two-phase commit: a job waits for its client's word before it begins, and before clean-up."""

import sqlite3
import time
from contextlib import suppress

from gatekeeper.net.reactor import Reactor, Timer, cancel, pause, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from jobmanager.model.copying import replace
from jobmanager.model.job import Job

_RETRY_SECONDS = 5.0


def commit_start(job: Job) -> Job:
    """Saying it again is harmless, since the first reply may have been lost."""
    _check_two_phase(job)
    if job.failure_code == Code.COMMIT_OVERDUE:
        raise GramError(job.failure_code, job.reason)
    return job if job.state.is_final else replace(job, commit_by=None)


def commit_end(job: Job) -> Job:
    _check_two_phase(job)
    if not job.state.is_final:
        raise GramError(Code.NOT_NOW, "the job has not ended; commit its end when it has")
    return replace(job, commit_by=None)


def extend(seconds: int, job: Job) -> Job:
    _check_two_phase(job)
    return job if job.commit_by is None else replace(job, commit_by=job.commit_by + abs(seconds))


def _check_two_phase(job: Job) -> None:
    if not job.final_commit_seconds:
        raise GramError(Code.NO_COMMIT_EXPECTED, "the job was not submitted with two_phase")


class CommitDeadlines:
    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._timers: dict[int, Timer] = {}

    def observe(self, job: Job) -> None:
        cancel(self._timers.pop(job.id, None))
        job = job.on_current_clock()
        if job.commit_by is not None:
            delay = max(0, job.commit_by - time.time())
            self._timers[job.id] = self._reactor.callLater(delay, lambda: spawn(self._lapse(job)))

    async def _lapse(self, seen: Job) -> None:
        def lapse(job: Job) -> Job:
            if job.commit_by != seen.commit_by:  # the client was just in time
                return job
            reason = "its commit did not come in time; submit it again, with a longer two_phase"
            return replace(job.doomed(Code.COMMIT_OVERDUE, reason), commit_by=None)

        self._timers.pop(seen.id, None)
        try:
            with suppress(NoSuchJob):
                await self._store.change(seen.id, lapse)
        except sqlite3.OperationalError:  # the disk is full
            await pause(self._reactor, _RETRY_SECONDS)
            self.observe(self._store.job(seen.id))
