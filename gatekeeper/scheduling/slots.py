"""The site's slots, which limit its active jobs. A job needs one to be approved for submission.

On fork a job keeps its slot while it runs. At a scheduler it keeps it only until it has been
submitted, so that a flood of jobs reaches the scheduler a few at a time, and waits here if the
scheduler is down.

A free slot goes to the identity that has the fewest slots. If two have the same number, it goes
to the one that was served longer ago. Among one identity's jobs, the higher priority goes first,
and then the older job.
"""

import heapq
import itertools
import sqlite3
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

_SUBMISSIONS_AT_ONCE = 4  # for each account and service

_turns = itertools.count(1)  # It orders the times at which jobs and identities were served.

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


class _SlotPool:
    """A fixed number of slots, and the jobs that hold them or wait for them."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.queues: defaultdict[str, _WaitingJobs] = defaultdict(_WaitingJobs)  # by identity
        self.holders: dict[int, str] = {}  # the identity of each job that has a slot
        self._held_by: Counter[str] = Counter()
        self._last_served: dict[str, int] = {}

    def take(self, job_id: int, identity: str) -> None:
        if job_id not in self.holders:
            self.holders[job_id] = identity
            self._held_by[identity] += 1
            self._last_served[identity] = next(_turns)

    def free(self, job_id: int) -> None:
        if job_id in self.holders:
            self._held_by[self.holders.pop(job_id)] -= 1

    def take_for_next_job(self) -> int | None:
        """Give a free slot to the job whose turn it is, and return that job's id, or None."""
        while len(self.holders) < self.total and self.queues:
            identity = min(self.queues, key=self._rank_of)
            if self.queues[identity]:
                job_id = self.queues[identity].pop()
                self.take(job_id, identity)
                return job_id
            del self.queues[identity]
        return None

    def _rank_of(self, identity: str) -> tuple[int, int]:
        return self._held_by[identity], self._last_served.get(identity, 0)


class Slots:
    """The part that gives out slots and stores approvals. It is rebuilt at each start."""

    def __init__(
        self, reactor: Reactor, store: Store, fork_slots: int, withheld: WithheldJobs
    ) -> None:
        self._reactor, self._store, self._fork_slots = reactor, store, fork_slots
        self._withheld = withheld
        withheld.on_release = self._observe_again
        self._pools: dict[tuple[str, str, str], _SlotPool] = {}  # by adapter, service and account
        self._reserved: set[int] = set()  # jobs with a slot whose approval is still being stored
        self._last_turn: dict[int, int] = {}  # of each job that had a slot and gave it back
        self._is_open = False

    def open(self) -> None:
        """Start to give out slots. Call this once every stored job has been observed."""
        self._is_open = True
        for pool in self._pools.values():
            self._fill(pool)

    def observe(self, job: Job) -> None:
        if job.id in self._reserved:
            return
        pool, identity = self._pool_of(job), job.spec.identity
        if job.id in pool.holders and job.awaits_approval:
            self._last_turn[job.id] = next(_turns)
        elif job.status.scheduler_id or job.state.is_final:
            self._last_turn.pop(job.id, None)
        if job.is_with_adapter and (job.is_forked or not job.status.scheduler_id):
            pool.take(job.id, identity)
        else:
            pool.free(job.id)
        if job.awaits_approval:
            pool.queues[identity].put(job, self._last_turn.get(job.id, 0))
        elif identity in pool.queues:
            pool.queues[identity].remove(job.id)
        self._fill(pool)

    async def reserve(self, job: Job) -> bool:
        """Reserve a slot if the job may have one now, so that it is queued and approved at once.

        That saves a commit. If this returns True, the caller must call `end_reservation` later.
        """
        pool = self._pool_of(job)
        if await self._withheld.withholds(job) or len(pool.holders) >= pool.total:
            return False
        pool.take(job.id, job.spec.identity)
        self._reserved.add(job.id)
        return True

    def end_reservation(self, job_id: int) -> None:
        self._reserved.discard(job_id)
        self.observe(self._store.job(job_id))

    def take_back(self, job: Job) -> None:
        """Give the job's slot to another job, unless the job's approval is being stored."""
        if job.id not in self._reserved:
            self._pool_of(job).free(job.id)
            self._fill(self._pool_of(job))

    def usage_of(self, service: Service) -> tuple[int, int]:
        """Return how many of a service's jobs hold a slot, and how many wait for one."""
        key = service.signature, "" if service.adapter == FORK else service.name
        pools = [pool for pool_key, pool in self._pools.items() if pool_key[:2] == key]
        waiting = sum(len(queue) for pool in pools for queue in pool.queues.values())
        return sum(len(pool.holders) for pool in pools), waiting

    def _observe_again(self, job_id: int) -> None:
        with suppress(NoSuchJob):
            self.observe(self._store.job(job_id))

    def _pool_of(self, job: Job) -> _SlotPool:
        spec = job.spec
        if spec.is_helper:
            key, total = ("", "", ""), sys.maxsize
        elif job.is_forked:
            key, total = (spec.adapter, "", ""), self._fork_slots
        else:
            key, total = (spec.adapter, spec.service, spec.account), _SUBMISSIONS_AT_ONCE
        return self._pools.get(key) or self._pools.setdefault(key, _SlotPool(total))

    def _fill(self, pool: _SlotPool) -> None:
        """Give the pool's free slots to waiting jobs, and store their approvals."""
        while self._is_open and (job_id := pool.take_for_next_job()) is not None:
            self._reserved.add(job_id)
            approve = partial(self._approve, job_id)  # To give up would lose the slot for ever.
            spawn(retry_until_stored(self._reactor, job_id, approve, sqlite3.Error))

    async def _approve(self, job_id: int) -> None:
        job = self._store.job(job_id)
        if not await self._withheld.withholds(job):
            await self._store.change(job_id, lambda job: job.with_approval(time.time()))
        elif job.spec.parent:  # The other subjobs would hold their slots at the barrier for ever.
            failure = Code.NOT_AUTHORIZED, self._withheld.reason_for(job)
            await self._store.change(job_id, lambda job: job.with_failure(*failure))
        else:
            await pause(self._reactor, 0)  # Otherwise a long queue would be emptied by recursion.
            self._reserved.discard(job_id)
            self.take_back(job)
            if self._withheld.reason_for(job):
                return  # The job is queued again when it is released.
        self.end_reservation(job_id)
