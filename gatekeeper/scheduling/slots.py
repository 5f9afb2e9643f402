"""The site's slots. A job needs a slot in order to be approved for submission.

On fork a job keeps its slot while it runs. At a scheduler it keeps it only until it has been
submitted, so that a flood of jobs reaches the scheduler a few at a time, and waits here if the
scheduler is down.

A free slot goes to the identity that has the fewest slots. If two have the same number, it goes
to the one that was served longer ago. Among one identity's jobs, the higher priority goes first,
and then the older job.
"""

import heapq
import itertools
import logging
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

from adapters.service import FORK, Service
from gatekeeper.net.reactor import Reactor, pause, spawn
from gatekeeper.scheduling.withheld_jobs import WithheldJobs
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code
from jobmanager.model.job import Job

log = logging.getLogger(__name__)

_SUBMISSIONS_AT_ONCE = 4  # for each account and service

_Rank = tuple[int, int, float, int]  # the last turn, negated priority, time of acceptance and id


class _WaitingJobs:
    """One identity's waiting jobs. An entry of the heap is valid only while `_ranks` has it."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._heap: list[_Rank] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def put(self, job: Job, turn: int) -> None:
        rank = turn, -job.control.priority, job.status.accepted_at, job.id
        if self._ranks.get(job.id) != rank:
            self._ranks[job.id] = rank
            heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self._ranks) + 16:
            self._heap = sorted(self._ranks.values())

    def remove(self, job_id: int) -> None:
        self._ranks.pop(job_id, None)

    def pop(self) -> int:
        while True:
            *_, job_id = rank = heapq.heappop(self._heap)
            if self._ranks.get(job_id) == rank:
                del self._ranks[job_id]
                return job_id


class Slots:
    """All pools of slots. They are rebuilt from the store at each start."""

    def __init__(
        self, reactor: Reactor, store: Store, fork_slots: int, withheld: WithheldJobs
    ) -> None:
        self._reactor, self._store, self._fork_slots = reactor, store, fork_slots
        self._withheld = withheld
        withheld.on_release = self._observe_again
        self._pools: dict[tuple[str, str, str], SlotPool] = {}  # by adapter, service and account
        self._is_open = False

    def open(self) -> None:
        """Start to give out slots. Call this once every stored job has been observed."""
        self._is_open = True
        for pool in self._pools.values():
            pool.open()

    def observe(self, job: Job) -> None:
        self.pool_of(job).observe(job)

    async def reserve(self, job: Job) -> bool:
        """Reserve a slot, as `SlotPool.reserve` does, unless the job is withheld."""
        return not await self._withheld.withholds(job) and self.pool_of(job).reserve(job)

    def _observe_again(self, job_id: int) -> None:
        with suppress(NoSuchJob):
            self.observe(self._store.job(job_id))

    def usage_of(self, service: Service) -> tuple[int, int]:
        """Return how many of a service's jobs hold a slot, and how many wait for one."""
        key = service.signature, "" if service.adapter == FORK else service.name
        pools = [pool for pool_key, pool in self._pools.items() if pool_key[:2] == key]
        return sum(len(pool.holders) for pool in pools), sum(pool.waiting for pool in pools)

    def pool_of(self, job: Job) -> "SlotPool":
        spec = job.spec
        if spec.is_helper:
            key, total = ("", "", ""), sys.maxsize
        elif _is_forked(job):
            key, total = (spec.adapter, "", ""), self._fork_slots
        else:
            key, total = (spec.adapter, spec.service, spec.account), _SUBMISSIONS_AT_ONCE
        if key not in self._pools:
            self._pools[key] = SlotPool(
                self._reactor, self._store, self._withheld, total, self._is_open
            )
        return self._pools[key]


def _is_forked(job: Job) -> bool:
    return job.spec.adapter.partition("@")[0] == FORK


class SlotPool:
    """A fixed number of slots, and the jobs that hold them or wait for them."""

    def __init__(
        self, reactor: Reactor, store: Store, withheld: WithheldJobs, total: int, is_open: bool
    ) -> None:
        self._reactor, self._store, self._withheld, self._total = reactor, store, withheld, total
        self._queues: defaultdict[str, _WaitingJobs] = defaultdict(_WaitingJobs)
        self.holders: set[int] = set()
        self._reserved: set[int] = set()  # holders whose approval is still being stored
        self._held_by: Counter[str] = Counter()
        self._last_served: dict[str, int] = {}
        self._last_turn: dict[int, int] = {}  # of each job that had a slot and gave it back
        self._turns = itertools.count(1)
        self._is_open = is_open

    @property
    def waiting(self) -> int:
        return sum(map(len, self._queues.values()))

    def open(self) -> None:
        self._is_open = True
        self._fill()

    def observe(self, job: Job) -> None:
        if job.id in self._reserved:
            return
        if job.id in self.holders and job.awaits_approval:
            self._last_turn[job.id] = next(self._turns)
        elif job.status.scheduler_id or job.state.is_final:
            self._last_turn.pop(job.id, None)
        if job.is_with_adapter and (_is_forked(job) or not job.status.scheduler_id):
            self._take(job.id, job.spec.identity)
        else:
            self._free(job)
        if job.awaits_approval:
            self._queues[job.spec.identity].put(job, self._last_turn.get(job.id, 0))
        elif job.spec.identity in self._queues:
            self._queues[job.spec.identity].remove(job.id)
        self._fill()

    def reserve(self, job: Job) -> bool:
        """Reserve a slot if one is free, so that queueing and approval take one commit.

        If this returns True, the caller must call `end_reservation` afterwards.
        """
        if len(self.holders) >= self._total:
            return False
        self._take(job.id, job.spec.identity)
        self._reserved.add(job.id)
        return True

    def end_reservation(self, job_id: int) -> None:
        self._reserved.discard(job_id)
        self.observe(self._store.job(job_id))

    def take_back(self, job: Job) -> None:
        """Give the job's slot to another job, unless the job's approval is being stored."""
        if job.id not in self._reserved:
            self._free(job)
            self._fill()

    def _free(self, job: Job) -> None:
        if job.id in self.holders:
            self.holders.remove(job.id)
            self._held_by[job.spec.identity] -= 1

    def _take(self, job_id: int, identity: str) -> None:
        if job_id not in self.holders:
            self.holders.add(job_id)
            self._held_by[identity] += 1
            self._last_served[identity] = next(self._turns)

    def _fill(self) -> None:
        """Give the free slots to waiting jobs."""
        while self._is_open and len(self.holders) < self._total and self._queues:
            identity = min(self._queues, key=self._rank_of)
            if not self._queues[identity]:
                del self._queues[identity]
                continue
            job_id = self._queues[identity].pop()
            self._take(job_id, identity)
            self._reserved.add(job_id)
            spawn(retry_until_stored(self._reactor, job_id, partial(self._approve, job_id)))

    def _rank_of(self, identity: str) -> tuple[int, int]:
        return self._held_by[identity], self._last_served.get(identity, 0)

    async def _approve(self, job_id: int) -> None:
        job = self._store.job(job_id)
        is_withheld = await self._withheld.withholds(job)
        if is_withheld and not job.spec.parent:
            await self._skip_withheld(job)
            return
        reason = self._withheld.reason_for(job)

        def edit(job: Job) -> Job:
            if is_withheld:  # The other subjobs would hold their slots at the barrier for ever.
                return job.with_failure(Code.NOT_AUTHORIZED, reason)
            return job.with_approval(time.time())

        await self._store.change(job_id, edit)
        self.end_reservation(job_id)

    async def _skip_withheld(self, job: Job) -> None:
        """Give a withheld job's slot to the next job. It is queued again once it may start."""
        await pause(self._reactor, 0)  # Otherwise a long queue would be emptied by recursion.
        self._reserved.discard(job.id)
        self.take_back(job)
        if not self._withheld.reason_for(job):  # It was released in the meantime.
            self.end_reservation(job.id)
