"""Waiting for a stored order to take effect, so that an answer can tell of the result."""

from collections.abc import Callable
from functools import partial

from twisted.internet.defer import Deferred
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.net.reactor import Reactor
from gatekeeper.store.store import Store
from jobmanager.model.job import Job

_PATIENCE_SECONDS = 15.0


class Effects:
    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._waiters: dict[int, list[Deferred[Job]]] = {}

    def observe(self, job: Job) -> None:
        for waiter in self._waiters.pop(job.id, []):
            waiter.callback(job)

    async def until(self, job_id: int, is_seen: Callable[[Job], bool], extra: float = 0) -> bool:
        """Returns whether it was seen in time. The order stands in any case."""
        deadline = self._reactor.seconds() + _PATIENCE_SECONDS + extra
        job = self._store.job(job_id)
        while not is_seen(job):
            changed: Deferred[Job] = Deferred(partial(self._stop_waiting, job_id))
            self._waiters.setdefault(job_id, []).append(changed)
            changed.addTimeout(max(0, deadline - self._reactor.seconds()), self._reactor)
            try:
                job = await changed
            except TimedOut:
                return False
        return True

    def _stop_waiting(self, job_id: int, waiter: Deferred[Job]) -> None:
        self._waiters[job_id].remove(waiter)
        if not self._waiters[job_id]:
            del self._waiters[job_id]
