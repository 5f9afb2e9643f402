"""Ending a subjob whose co-allocator has fallen silent before its release.

Renewals are not stored. Nobody can renew while the site is down, so a start gives a whole lease.
"""

from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.store import Store
from gram.errors import Code
from jobmanager.model.job import Job


class Leases:
    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._timers: dict[int, Timer] = {}

    def observe(self, job: Job) -> None:
        if not job.is_leased:
            cancel(self._timers.pop(job.id, None))
        elif job.id not in self._timers:
            self.renew(job)

    def renew(self, job: Job) -> None:
        cancel(self._timers.pop(job.id, None))
        if job.is_leased:
            self._timers[job.id] = self._reactor.callLater(
                job.spec.lease_seconds, lambda: spawn(self._lapse(job))
            )

    async def _lapse(self, seen: Job) -> None:
        timer = self._timers.get(seen.id)

        def lapse(job: Job) -> Job:
            if self._timers.get(job.id) is not timer:  # It was renewed while the disk was full.
                return job
            reason = (
                f"its co-allocator was silent for {job.spec.lease_seconds} s, before the release"
            )
            return job.with_failure(Code.COMMIT_OVERDUE, reason) if job.is_leased else job

        await retry_until_stored(self._reactor, seen.id, lambda: self._store.change(seen.id, lapse))
