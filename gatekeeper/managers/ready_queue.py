"""Which job is the next to get a manager, when more want one than the processors can serve.

Starting them all would finish none sooner, and would crowd out everybody else's. So a few are
under way for each owner, and the rest wait here as ids. A manager counts only for its first
moments: one that lasts longer is waiting for something, and costs no processor.
"""

import os
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from gatekeeper.managers.backoff import Streak
from gatekeeper.net.reactor import Reactor, Timer, cancel
from gatekeeper.scheduling.quotas import ManagerQuota, holder_of
from gram.states import State
from jobmanager.model.job import Job

_EACH = max(4, 2 * (os.cpu_count() or 1))
_ALL = 4 * _EACH
_MOMENT_SECONDS = 0.1


class _Line(NamedTuple):
    """An owner's waiting jobs, the most pressing first, each with its streak."""

    doomed: OrderedDict[int, Streak]
    begun: OrderedDict[int, Streak]
    new: OrderedDict[int, Streak]


class Pacing:
    def __init__(
        self, reactor: Reactor, quota: ManagerQuota, start: Callable[[int, Streak], None]
    ) -> None:
        """`start` must take the job's place in the quota at once."""
        self._reactor, self._quota, self._start = reactor, quota, start
        self._lines: dict[str, _Line] = {}  # the one that was served longest ago first
        self._under_way: dict[int, tuple[str, Timer]] = {}
        self._counts: Counter[str] = Counter()
        self._is_filling = False

    def add(self, job: Job, streak: Streak) -> None:
        if not (line := self._lines.get(holder := holder_of(job))):
            line = self._lines[holder] = _Line(OrderedDict(), OrderedDict(), OrderedDict())
        is_new = job.state is State.UNSUBMITTED
        place = line.doomed if job.is_failing else line.new if is_new else line.begun
        if job.id not in place:
            self.remove(job)
        place[job.id] = streak
        self.fill()

    def remove(self, job: Job) -> None:
        for place in self._lines.get(holder_of(job), ()):
            place.pop(job.id, None)

    def make_way(self, job_id: int) -> None:
        """Its manager no longer counts."""
        if entry := self._under_way.pop(job_id, None):
            self._counts[entry[0]] -= 1
            cancel(entry[1])
        self.fill()

    def fill(self) -> None:
        if self._is_filling:
            return
        self._is_filling = True
        try:
            while len(self._under_way) < _ALL and (holder := self._next_holder()):
                line = self._lines[holder] = self._lines.pop(holder)
                job_id, streak = next(filter(None, line)).popitem(last=False)
                timer = self._reactor.callLater(_MOMENT_SECONDS, self.make_way, job_id)
                self._under_way[job_id] = holder, timer
                self._counts[holder] += 1
                self._start(job_id, streak)
        finally:
            self._is_filling = False

    def _next_holder(self) -> str | None:
        for holder, line in list(self._lines.items()):
            if not any(line):
                del self._lines[holder]
            elif self._counts[holder] < _EACH and self._quota.has_place(holder, bool(line.doomed)):
                return holder
        return None
