"""Having each scheduler asked about its jobs: one child for each account and service."""

import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from twisted.internet.defer import Deferred, DeferredList

from gatekeeper.config.settings import Settings
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from jobmanager.model.job import Job
from jobmanager.model.protocol import Seen, Task
from jobmanager.model.reports import Report

_FIRST_SECONDS = 0.2  # a job needs this long to start, at the very least
_QUICKEST_SECONDS = 1.0
_MOST_OF_THE_TIME = 0.25  # that polls may take, and that a poll may be late for a young job
_LONGEST_BACK_OFF = 4  # times poll_seconds


class _Known(NamedTuple):
    scheduler_id: str
    folder: str
    phase: str
    reason: str


@dataclass
class _Lane:
    """The jobs that one poll covers."""

    longest_gap: float
    jobs: dict[int, _Known] = field(default_factory=dict)
    told: dict[int, object] = field(default_factory=dict)
    stirred_at: float = 0  # when we last told the scheduler something, or expected news
    polled_at: float = 0
    took: float = 0
    failures: int = 0
    trouble: str = ""
    is_polling: bool = False
    timer: Timer | None = None

    def due(self, now: float) -> float:
        """Quick while there is likely to be news, and ever slower after that."""
        quiet = max(0, self.polled_at - self.stirred_at) * _MOST_OF_THE_TIME
        gap = min(max(_QUICKEST_SECONDS, quiet, self.took / _MOST_OF_THE_TIME), self.longest_gap)
        gap = min(gap * 2 ** min(self.failures, 16), self.longest_gap * _LONGEST_BACK_OFF)
        return max(self.polled_at + gap, now + min(_FIRST_SECONDS, self.longest_gap))


class Polls:
    def __init__(self, reactor: Reactor, site: Settings, store: Store, managers: Managers) -> None:
        self._reactor, self._site, self._store, self._managers = reactor, site, store, managers
        self._lanes: dict[tuple[str, str, str], _Lane] = {}

    def observe(self, job: Job) -> None:
        lane = self._lanes.get(_key(job))
        if job.is_polled:
            if not lane:
                service = self._site.service_of(job)
                lane = self._lanes[_key(job)] = _Lane(service.poll_seconds if service else 60)
            folder = job.spec.remote_folder or job.spec.folder
            lane.jobs[job.id] = _Known(
                job.status.scheduler_id or "", folder, job.status.phase, job.status.phase_reason
            )
            told = job.status.sent_hold, job.status.sent_suspend, job.status.sent_cancel_at
            if lane.told.get(job.id) != told:
                lane.told[job.id] = told
                self.hurry(job)
        elif lane:
            lane.jobs.pop(job.id, None)
            lane.told.pop(job.id, None)

    def hurry(self, job: Job) -> None:
        if lane := self._lanes.get(_key(job)):
            lane.stirred_at = self._reactor.seconds()
            self._plan(_key(job), lane)

    def trouble(self, job: Job) -> str:
        """Why the last poll failed, if it did."""
        return lane.trouble if job.is_polled and (lane := self._lanes.get(_key(job))) else ""

    def has_others_like(self, job: Job) -> bool:
        """Return True if the job's account has jobs at the job's scheduler."""
        return _key(job) in self._lanes and bool(self._lanes[_key(job)].jobs)

    def trouble_of(self, service: str) -> str:
        return next(
            (
                lane.trouble
                for key, lane in self._lanes.items()
                if key[1] == service and lane.trouble
            ),
            "",
        )

    def _plan(self, key: tuple[str, str, str], lane: _Lane) -> None:
        now = self._reactor.seconds()
        if lane.is_polling or (lane.timer and lane.timer.getTime() <= lane.due(now)):
            return
        cancel(lane.timer)
        lane.timer = self._reactor.callLater(
            lane.due(now) - now, lambda: spawn(self._turn(key, lane))
        )

    async def _turn(self, key: tuple[str, str, str], lane: _Lane) -> None:
        if not lane.jobs:
            del self._lanes[key]
            return
        lane.timer, lane.is_polling, lane.polled_at = None, True, self._reactor.seconds()
        try:
            news, lane.trouble = await self._managers.survey(Task.POLL, dict(lane.jobs))
            lane.took = self._reactor.seconds() - lane.polled_at
            lane.failures = lane.failures + 1 if lane.trouble else 0
            # Side by side, so that they are committed together.
            await DeferredList([Deferred.fromCoroutine(self._note(*each)) for each in news.items()])
        finally:
            lane.is_polling = False
            self._plan(key, lane)

    async def _note(self, job_id: int, seen: Seen) -> None:
        with suppress(sqlite3.Error, NoSuchJob):  # the next poll will see the same
            await self._store.apply(job_id, Report(sighting=seen.sighting))


def _key(job: Job) -> tuple[str, str, str]:
    return job.spec.account, job.spec.service, job.spec.adapter
