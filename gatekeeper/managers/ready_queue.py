"""The queue of jobs that are ready for a manager, when the processors cannot serve them all.

Starting all their managers would finish no job sooner, and would slow down other users' jobs.
So only a few managers are starting for each owner, and the other jobs wait here as ids. A manager
counts as starting only briefly. One that runs longer is waiting, and uses no processor.
"""

import os
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gatekeeper.managers.backoff import ManagerBackoff
from gatekeeper.net.reactor import Reactor, Timer, cancel
from gatekeeper.scheduling.quotas import ManagerQuota, quota_key
from gram.states import State
from jobmanager.model.job import Job

_PER_OWNER = max(4, 2 * (os.cpu_count() or 1))  # the most managers that are starting at once
_IN_ALL = 4 * _PER_OWNER
_STARTING_SECONDS = 0.1


class _OwnerQueue(NamedTuple):
    """An owner's waiting jobs, the most urgent first, each with its back-off."""

    failing: OrderedDict[int, ManagerBackoff]
    begun: OrderedDict[int, ManagerBackoff]
    new: OrderedDict[int, ManagerBackoff]


def _empty_queue() -> _OwnerQueue:
    return _OwnerQueue(OrderedDict(), OrderedDict(), OrderedDict())


class ManagerQueue:
    """The queue that decides which job is the next to get a manager."""

    def __init__(
        self, reactor: Reactor, quota: ManagerQuota, start: Callable[[int, ManagerBackoff], None]
    ) -> None:
        """`start` must take the job's place in the quota at once."""
        self._reactor, self._quota, self._start = reactor, quota, start
        # The owner that was served longest ago comes first.
        self._queues: defaultdict[str, _OwnerQueue] = defaultdict(_empty_queue)
        self._starting: dict[int, tuple[str, Timer]] = {}
        self._counts: Counter[str] = Counter()
        self._is_filling = False

    def add(self, job: Job, backoff: ManagerBackoff) -> None:
        queue = self._queues[quota_key(job)]
        is_new = job.state is State.UNSUBMITTED
        jobs = queue.failing if job.is_failing else queue.new if is_new else queue.begun
        if job.id not in jobs:
            self.remove(job)
        jobs[job.id] = backoff
        self.fill()

    def remove(self, job: Job) -> None:
        for jobs in self._queues.get(quota_key(job), ()):
            jobs.pop(job.id, None)

    def end_start(self, job_id: int) -> None:
        """Stop counting the job's manager as starting, so that another can start."""
        if job_id in self._starting:
            owner, timer = self._starting.pop(job_id)
            self._counts[owner] -= 1
            cancel(timer)
        self.fill()

    def fill(self) -> None:
        """Start as many managers as the limits allow."""
        if self._is_filling:
            return
        self._is_filling = True
        try:
            while len(self._starting) < _IN_ALL and (owner := self._next_owner()):
                queue = self._queues[owner] = self._queues.pop(owner)
                job_id, backoff = next(filter(None, queue)).popitem(last=False)
                timer = self._reactor.callLater(_STARTING_SECONDS, self.end_start, job_id)
                self._starting[job_id] = owner, timer
                self._counts[owner] += 1
                self._start(job_id, backoff)
        finally:
            self._is_filling = False

    def _next_owner(self) -> str | None:
        for owner, queue in list(self._queues.items()):
            is_urgent = bool(queue.failing)
            if not any(queue):
                del self._queues[owner]
            elif self._counts[owner] < _PER_OWNER and self._quota.has_place(owner, is_urgent):
                return owner
        return None
