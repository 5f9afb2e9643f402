"""Slots, of which a job needs one to be cleared.

On fork a job keeps its slot while it runs. At a scheduler it keeps it only until it has been
submitted, so that a flood of jobs reaches the scheduler a few at a time, and waits here if that
is down.

A free slot goes to the identity that has fewest, and of two such to the one that was served
longer ago. Among one identity's jobs, the higher priority goes first, and then the older.
"""

import heapq
import itertools
import logging
import sys
import time
from collections import Counter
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

_Rank = tuple[int, int, float, int]


class _Queue:
    """One identity's waiting jobs. An entry of the heap counts only while `_ranks` agrees."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._heap: list[_Rank] = []

    def __len__(self) -> int:
        return len(self._ranks)

    def put(self, job: Job, turn: int) -> None:
        if self._ranks.get(job.id) != (
            rank := (turn, -job.control.priority, job.status.accepted_at, job.id)
        ):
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
    """All of this is rebuilt from the store at a start."""

    def __init__(
        self, reactor: Reactor, store: Store, fork_slots: int, withheld: WithheldJobs
    ) -> None:
        self._reactor, self._store, self._fork_slots = reactor, store, fork_slots
        self._withheld = withheld
        withheld.on_release = self._observe_again
        self._pools: dict[tuple[str, ...], Pool] = {}
        self._is_open = False

    def open(self) -> None:
        """To be called once every stored job has been observed."""
        self._is_open = True
        for pool in self._pools.values():
            pool.open()

    def observe(self, job: Job) -> None:
        self.pool_of(job).observe(job)

    async def promise(self, job: Job) -> bool:
        """Set a slot aside for a job that may start, as `Pool.promise` does."""
        return not await self._withheld.withholds(job) and self.pool_of(job).promise(job)

    def _observe_again(self, job_id: int) -> None:
        with suppress(NoSuchJob):
            self.observe(self._store.job(job_id))

    def use_of(self, service: Service) -> tuple[int, int]:
        """How many of its jobs hold a slot, and how many wait for one."""
        start = (
            (service.signature,) if service.adapter == FORK else (service.name, service.signature)
        )
        uses = [pool.use for key, pool in self._pools.items() if key[: len(start)] == start]
        return sum(held for held, _ in uses), sum(waiting for _, waiting in uses)

    def pool_of(self, job: Job) -> "Pool":
        key: tuple[str, ...]
        if job.spec.is_helper:
            key, total = (), sys.maxsize
        elif _is_forked(job):
            key, total = (job.spec.adapter,), self._fork_slots
        else:
            key, total = (
                (job.spec.service, job.spec.adapter, job.spec.account),
                _SUBMISSIONS_AT_ONCE,
            )
        if key not in self._pools:
            self._pools[key] = Pool(
                self._reactor, self._store, self._withheld, total, self._is_open
            )
        return self._pools[key]


def _is_forked(job: Job) -> bool:
    return job.spec.adapter.partition("@")[0] == FORK


class Pool:
    def __init__(
        self, reactor: Reactor, store: Store, withheld: WithheldJobs, total: int, is_open: bool
    ) -> None:
        self._reactor, self._store, self._withheld, self._total = reactor, store, withheld, total
        self._queues: dict[str, _Queue] = {}
        self._holders: set[int] = set()
        self._promised: set[int] = set()  # holders whose clearance is on its way to the disk
        self._held_by: Counter[str] = Counter()
        self._last_served: dict[str, int] = {}
        self._last_turn: dict[int, int] = {}  # of jobs that had a slot and gave it back
        self._turns = itertools.count(1)
        self._is_open = is_open

    @property
    def use(self) -> tuple[int, int]:
        return len(self._holders), sum(map(len, self._queues.values()))

    def open(self) -> None:
        self._is_open = True
        self._fill()

    def observe(self, job: Job) -> None:
        if job.id in self._promised:
            return
        if job.id in self._holders and job.awaits_approval:
            self._last_turn[job.id] = next(self._turns)
        elif job.status.scheduler_id or job.state.is_final:
            self._last_turn.pop(job.id, None)
        if job.is_with_adapter and (_is_forked(job) or not job.status.scheduler_id):
            self._take(job.id, job.spec.identity)
        else:
            self._free(job)
        if job.awaits_approval:
            self._queues.setdefault(job.spec.identity, _Queue()).put(
                job, self._last_turn.get(job.id, 0)
            )
        elif job.spec.identity in self._queues:
            self._queues[job.spec.identity].remove(job.id)
        self._fill()

    def promise(self, job: Job) -> bool:
        """Set a slot aside if one is free, so that queueing and clearing take one commit.

        If so, `settle` must follow.
        """
        if len(self._holders) >= self._total:
            return False
        self._take(job.id, job.spec.identity)
        self._promised.add(job.id)
        return True

    def settle(self, job_id: int) -> None:
        self._promised.discard(job_id)
        self.observe(self._store.job(job_id))

    def take_back(self, job: Job) -> None:
        if job.id not in self._promised:
            self._free(job)
            self._fill()

    def _free(self, job: Job) -> None:
        if job.id in self._holders:
            self._holders.remove(job.id)
            self._held_by[job.spec.identity] -= 1

    def _take(self, job_id: int, identity: str) -> None:
        if job_id not in self._holders:
            self._holders.add(job_id)
            self._held_by[identity] += 1
            self._last_served[identity] = next(self._turns)

    def _fill(self) -> None:
        while self._is_open and len(self._holders) < self._total and self._queues:
            identity = min(self._queues, key=self._claim)
            if not self._queues[identity]:
                del self._queues[identity]
                continue
            job_id = self._queues[identity].pop()
            self._take(job_id, identity)
            self._promised.add(job_id)
            spawn(retry_until_stored(self._reactor, job_id, partial(self._clear, job_id)))

    def _claim(self, identity: str) -> tuple[int, int]:
        return self._held_by[identity], self._last_served.get(identity, 0)

    async def _clear(self, job_id: int) -> None:
        is_withheld = await self._withheld.withholds(job := self._store.job(job_id))
        if is_withheld and not job.spec.parent:
            await self._set_aside(job)
            return
        reason = self._withheld.reason_for(job)

        def edit(job: Job) -> Job:
            if is_withheld:  # The other subjobs would hold their slots at the barrier for ever.
                return job.with_failure(Code.NOT_AUTHORIZED, reason)
            return job.with_approval(time.time())

        await self._store.change(job_id, edit)
        self.settle(job_id)

    async def _set_aside(self, job: Job) -> None:
        """Give the slot of a withheld job to the next. It is queued again when it may start."""
        await pause(self._reactor, 0)  # or a long queue would be emptied by recursion
        self._promised.discard(job.id)
        self.take_back(job)
        if not self._withheld.reason_for(job):  # it was released meanwhile
            self.settle(job.id)
