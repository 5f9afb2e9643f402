"""The leases of subjobs. A subjob fails if its co-allocator stops renewing before the release.

Renewals are not stored. Nobody can renew while the site is down, so each lease starts anew when
the site starts.
"""

from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.store import Store
from gram.errors import Code
from jobmanager.model.job import Job


class Leases:
    """A timer for each leased subjob."""

    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._timers: dict[int, Timer] = {}

    def observe(self, job: Job) -> None:
        if job.is_leased != (job.id in self._timers):
            self.renew(job)

    def renew(self, job: Job) -> None:
        """Start the job's lease anew, or drop its timer if it is no longer leased."""
        cancel(self._timers.pop(job.id, None))
        if job.is_leased:
            seconds = job.spec.lease_seconds
            self._timers[job.id] = self._reactor.callLater(seconds, self._expire, job.id)

    def _expire(self, job_id: int) -> None:
        timer = self._timers.get(job_id)

        def fail(job: Job) -> Job:
            # The lease may have been renewed while the disk was full.
            if self._timers.get(job_id) is not timer or not job.is_leased:
                return job
            cause = f"its co-allocator was silent for {job.spec.lease_seconds} s before the release"
            return job.with_failure(Code.COMMIT_OVERDUE, f"the subjob's lease expired: {cause}")

        spawn(self._store.change_with_retries(job_id, fail))
