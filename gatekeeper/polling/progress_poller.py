"""The polls of running jobs' progress, which are made only while a client asks for it.

One manager reads for all of an identity's jobs at a service, so a job that floods its progress
file costs the gatekeeper no more than one that writes a line.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from twisted.internet.defer import Deferred
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.net.reactor import spawn
from gatekeeper.polling.polls import Poller, PollKey, poll_key
from gatekeeper.store.errors import try_to_store
from gram.states import State
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action

FRESH_SECONDS = 0.25

_MAX_ARRAYS = 16  # Each needs a manager of its own. The others are read at their own intervals.
_MAX_TIME_SHARE = 0.1  # the share of the time that these polls may take
_TIMEOUT_SECONDS = 2.0  # After this, the client gets the stored values.


@dataclass(eq=False)
class _ProgressGroup:
    """The running jobs whose progress one poll reads."""

    # The manager is given each job's folder, its application's patterns and its stored progress.
    jobs: dict[int, tuple[str, Sequence[str], object]] = field(default_factory=dict)
    fresh_until: float = 0
    read_at: dict[int, float] = field(default_factory=dict)  # by the last poll that succeeded
    is_polling: bool = False
    waiters: list[Deferred[None]] = field(default_factory=list)


@dataclass
class ProgressPoller(Poller):
    """The part that brings the stored progress of jobs up to date on request."""

    _groups: dict[str, dict[PollKey, _ProgressGroup]] = field(default_factory=dict)  # by identity
    _arrays: dict[str, set[int]] = field(default_factory=dict)  # Their managers count their tasks.

    def observe(self, job: Job) -> None:
        spec = job.spec
        if job.is_array:
            arrays = self._arrays.setdefault(spec.identity, set())
            arrays.add(job.id) if job.is_with_adapter else arrays.discard(job.id)
        elif job.state in (State.ACTIVE, State.SUSPENDED) and not job.is_group:
            application = self.settings.applications.get(spec.application)
            patterns = application.progress if application else ()
            groups = self._groups.setdefault(spec.identity, {})
            jobs = groups.setdefault(poll_key(job), _ProgressGroup()).jobs
            jobs[job.id] = spec.remote_folder or spec.folder, patterns, job.status.progress
        elif group := self._groups.get(spec.identity, {}).get(poll_key(job)):
            group.jobs.pop(job.id, None)

    def has_running(self, identity: str, job_id: int | None = None) -> bool:
        return bool(self._groups_of(identity, job_id) or self._arrays_of(identity, job_id))

    def _arrays_of(self, identity: str, job_id: int | None) -> set[int]:
        arrays = self._arrays.get(identity, set())
        return arrays & {job_id} if job_id else arrays

    async def refresh(self, identity: str, job_id: int | None = None) -> None:
        """Wait until the stored progress of one job, or of all the identity's jobs, is fresh."""
        refreshes = [
            Deferred.fromCoroutine(self.managers.refresh_array(array, _TIMEOUT_SECONDS))
            for array in list(islice(self._arrays_of(identity, job_id), _MAX_ARRAYS))
        ]
        await self._refresh(self._groups_of(identity, job_id))
        for refresh in refreshes:
            await refresh

    async def refresh_jobs(self, jobs: Sequence[Job]) -> dict[int, float]:
        """Refresh jobs of any owners at once. Return when each running job was last read."""
        await self._refresh({group for _, group in self._running(jobs)})
        running = self._running(jobs)
        return {job.id: group.read_at[job.id] for job, group in running if job.id in group.read_at}

    def _running(self, jobs: Sequence[Job]) -> list[tuple[Job, _ProgressGroup]]:
        """Return each of the jobs that is running, with its group."""
        return [
            (job, group) for job in jobs for group in self._groups_of(job.spec.identity, job.id)
        ]

    def _groups_of(self, identity: str, job_id: int | None) -> list[_ProgressGroup]:
        groups = self._groups.get(identity, {}).values()
        return [group for group in groups if (job_id in group.jobs if job_id else group.jobs)]

    async def _refresh(self, groups: Iterable[_ProgressGroup]) -> None:
        """Poll the groups that are not fresh, and wait for the polls or for a time-out."""
        waiters = []
        for group in groups:
            if group.is_polling or self.reactor.seconds() >= group.fresh_until:
                waiter = Deferred[None]().addTimeout(_TIMEOUT_SECONDS, self.reactor)
                waiters.append(waiter)
                group.waiters = [other for other in group.waiters if not other.called] + [waiter]
                if not group.is_polling:
                    spawn(self._poll(group))
        for waiter in waiters:
            with suppress(TimedOut):
                await waiter

    async def _poll(self, group: _ProgressGroup) -> None:
        start, read_at, jobs = self.reactor.seconds(), time.time(), dict(group.jobs)
        group.is_polling = True
        try:
            updates, error = await self.managers.poll(Action.PROGRESS, jobs)
            duration = self.reactor.seconds() - start
            group.fresh_until = start + max(FRESH_SECONDS, duration / _MAX_TIME_SHARE)
            store = self.store.update_progress
            await try_to_store(store(job_id, seen.progress) for job_id, seen in updates.items())
            if not error:
                group.read_at = dict.fromkeys(jobs, read_at)
        finally:
            waiters, group.waiters, group.is_polling = group.waiters, [], False
            for waiter in waiters:
                if not waiter.called:
                    waiter.callback(None)
