"""The queue of jobs that are ready for a manager, when the processors cannot serve them all.

Starting all their managers would finish no job sooner, and would slow down other users' jobs.
So only a few managers are starting for each owner, and the other jobs wait here as ids. A manager
counts as starting only briefly. One that runs longer is waiting, and uses no processor.

An owner with a backlog of new jobs gets fewer managers in two cases. One is during a burst, while
more of its jobs are arriving, so that they are accepted sooner. If the backlog has only just begun,
it then gets none. The other is just after another owner has submitted a job, so that the
processors have time for that job.
"""

import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from gatekeeper.managers.backoff import ManagerBackoff
from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.scheduling.quotas import ManagerQuota, quota_key
from gram.states import State
from jobmanager.model.job import Job

_PER_OWNER = max(4, 2 * (os.cpu_count() or 1))  # the most managers that are starting at once
_PER_CANCELLING_OWNER = 3 * _PER_OWNER  # These mostly wait, and share their scans of processes.
_PER_SLOWED_OWNER = _PER_OWNER // 4
_IN_ALL = 4 * _PER_OWNER
_STARTING_SECONDS, _STOPPING_SECONDS = 0.1, 0.4  # how long a manager counts as starting
_BACKLOG_JOBS = 16  # An owner with this many new jobs waiting can be slowed.
_BURST_SECONDS = 0.05  # for how long each of its own new jobs slows it
_PAUSE_SECONDS = 1.0  # In a backlog younger than this, no job starts during a burst.
_GIVE_WAY_SECONDS = 0.5  # for how long a new job of another owner slows it


# Each owner has three queues, the most urgent first. They hold job ids, each with its back-off.
_FAILING, _BEGUN, _NEW = _URGENCIES = range(3)

_Jobs = OrderedDict[int, ManagerBackoff]
_Manage = Callable[[int, ManagerBackoff], Coroutine[Any, Any, None]]


class _Arrivals(NamedTuple):
    """When an owner's new jobs have arrived, since the last time that none was waiting."""

    first: float
    last: float


class ManagerQueue:
    """The queue that decides which job is the next to get a manager."""

    def __init__(self, reactor: Reactor, quota: ManagerQuota, manage: _Manage) -> None:
        """`manage` must take the job's place in the quota before it first waits."""
        self._reactor, self._quota, self._manage = reactor, quota, manage
        # The owner that was served longest ago comes first.
        self._queues = defaultdict[str, list[_Jobs]](lambda: [OrderedDict() for _ in _URGENCIES])
        self._starting: dict[int, tuple[str, Timer]] = {}  # each job's owner and timer
        self._arrivals: dict[str, _Arrivals] = {}  # for each owner in `_queues`
        self._next_fill: Timer | None = None
        self._last_single = "", -math.inf  # the owner and time of the last new job with none ahead
        self._is_filling = False

    def add(self, job: Job, backoff: ManagerBackoff) -> None:
        urgency = _FAILING if job.is_failing else _NEW if job.state is State.UNSUBMITTED else _BEGUN
        queue = self._queues[quota_key(job)][urgency]
        if job.id not in queue:
            self.remove(job)
        queue[job.id] = backoff
        if urgency == _NEW:
            self._note_new_job(quota_key(job), has_backlog=len(queue) > 1)
        self.fill()

    def _note_new_job(self, owner: str, *, has_backlog: bool) -> None:
        now = self._reactor.seconds()
        self._arrivals[owner] = _Arrivals(self._arrivals[owner].first if has_backlog else now, now)
        if not has_backlog:
            self._last_single = owner, now

    def remove(self, job: Job) -> None:
        for queue in self._queues.get(quota_key(job), ()):
            queue.pop(job.id, None)

    def end_start(self, job_id: int) -> None:
        """Stop counting the job's manager as starting, so that another can start."""
        if job_id in self._starting:
            _, timer = self._starting.pop(job_id)
            cancel(timer)
        self.fill()

    def fill(self) -> None:
        """Start as many managers as the limits allow."""
        if self._is_filling:
            return
        self._is_filling = True
        try:
            while len(self._starting) < _IN_ALL and (owner := self._next_owner()):
                queues = self._queues[owner] = self._queues.pop(owner)  # It goes to the end.
                seconds = _STOPPING_SECONDS if queues[_FAILING] else _STARTING_SECONDS
                job_id, backoff = next(filter(None, queues)).popitem(last=False)
                timer = self._reactor.callLater(seconds, self.end_start, job_id)
                self._starting[job_id] = owner, timer
                spawn(self._manage(job_id, backoff))
        finally:
            self._is_filling = False

    def _next_owner(self) -> str | None:
        starting = [owner for owner, _ in self._starting.values()]
        for owner, queues in list(self._queues.items()):
            is_urgent = bool(queues[_FAILING])
            if not any(queues):
                del self._queues[owner]
                self._arrivals.pop(owner, None)
                continue
            if not (limit := self._limit_of(owner)):
                self._fill_later()
            elif starting.count(owner) < limit and self._quota.has_place(owner, is_urgent):
                return owner
        return None

    def _fill_later(self) -> None:
        """Look at the queues again soon, since no event tells that a burst has ended."""
        if not (self._next_fill and self._next_fill.active()):
            self._next_fill = self._reactor.callLater(_BURST_SECONDS, self.fill)

    def _limit_of(self, owner: str) -> int:
        """Return how many of an owner's managers may be starting now."""
        failing, begun, new = self._queues[owner]
        if failing:
            return _PER_CANCELLING_OWNER
        if begun or len(new) < _BACKLOG_JOBS:
            return _PER_OWNER
        now, arrivals = self._reactor.seconds(), self._arrivals[owner]
        is_in_burst = now < arrivals.last + _BURST_SECONDS
        if is_in_burst and now < arrivals.first + _PAUSE_SECONDS:
            return 0
        other, since = self._last_single
        gives_way = other != owner and now < since + _GIVE_WAY_SECONDS
        return _PER_SLOWED_OWNER if is_in_burst or gives_way else _PER_OWNER
