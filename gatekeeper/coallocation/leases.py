"""Ending a subjob whose co-allocator has fallen silent before its release.

Renewals are not stored. Nobody can renew while the site is down, so a start gives a whole lease.
"""

import sqlite3
from contextlib import suppress

from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.job_rows import NoSuchJob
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
                job.lease_seconds, lambda: spawn(self._lapse(job))
            )

    async def _lapse(self, seen: Job) -> None:
        def lapse(job: Job) -> Job:
            reason = f"its co-allocator was silent for {job.lease_seconds} s, before the release"
            return job.doomed(Code.COMMIT_OVERDUE, reason) if job.is_leased else job

        try:
            with suppress(NoSuchJob):
                await self._store.change(seen.id, lapse)
        except sqlite3.OperationalError:  # the disk is full
            self.renew(seen)
