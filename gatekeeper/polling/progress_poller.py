"""Having the progress of running jobs read, but only while someone is asking for it.

One child reads for all of an identity's jobs at a service, so a job that floods its progress
file costs the gatekeeper no more than one that writes a line.
"""

import sqlite3
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.config.settings import Settings
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.states import State
from jobmanager.model.job import Job
from jobmanager.model.protocol import Task

FRESH_SECONDS = 0.25

_MOST_OF_THE_TIME = 0.1  # that sweeps may take
_PATIENCE_SECONDS = 2.0  # then the stored values will do


class _Known(NamedTuple):
    folder: str
    patterns: tuple[str, ...]
    progress: Mapping[str, str]


@dataclass
class _Lane:
    jobs: dict[int, _Known] = field(default_factory=dict)
    fresh_until: float = 0
    read_at: dict[int, float] = field(default_factory=dict)  # by the last sweep that succeeded
    waiters: list[Deferred[None]] | None = None  # while a sweep is under way


class ProgressPoller:
    def __init__(self, reactor: Reactor, site: Settings, store: Store, managers: Managers) -> None:
        self._reactor, self._site, self._store, self._managers = reactor, site, store, managers
        self._lanes: dict[str, dict[tuple[str, str, str], _Lane]] = {}

    def observe(self, job: Job) -> None:
        key = job.spec.account, job.spec.service, job.spec.adapter
        if job.state in (State.ACTIVE, State.SUSPENDED) and not job.is_group:
            application = self._site.applications.get(job.spec.application)
            patterns = application.progress if application else ()
            lane = self._lanes.setdefault(job.spec.identity, {}).setdefault(key, _Lane())
            lane.jobs[job.id] = _Known(
                job.spec.remote_folder or job.spec.folder, patterns, job.status.progress
            )
        elif known := self._lanes.get(job.spec.identity, {}).get(key):
            known.jobs.pop(job.id, None)

    def has_running(self, identity: str, only: int | None = None) -> bool:
        return bool(self._lanes_of(identity, only))

    async def refresh(self, identity: str, only: int | None = None) -> None:
        """Returns once what is stored is fresh, or we have waited long enough."""
        waiters = []
        for lane in self._lanes_of(identity, only):
            if lane.waiters is not None or self._reactor.seconds() >= lane.fresh_until:
                waiters.append(
                    waiter := Deferred[None]().addTimeout(_PATIENCE_SECONDS, self._reactor)
                )
                if lane.waiters is None:
                    lane.waiters = [waiter]
                    spawn(self._sweep(lane))
                else:
                    lane.waiters = [each for each in lane.waiters if not each.called] + [waiter]
        for waiter in waiters:
            with suppress(TimedOut):
                await waiter

    async def refresh_jobs(self, jobs: Sequence[Job]) -> dict[int, float]:
        """Refresh jobs of any owners at once. Return when each running one was last read."""
        lanes = {
            id(lane): job for job in jobs for lane in self._lanes_of(job.spec.identity, job.id)
        }
        await DeferredList(
            [
                Deferred.fromCoroutine(self.refresh(job.spec.identity, job.id))
                for job in lanes.values()
            ]
        )
        return {
            job.id: lane.read_at[job.id]
            for job in jobs
            for lane in self._lanes_of(job.spec.identity, job.id)
            if job.id in lane.read_at
        }

    def _lanes_of(self, identity: str, only: int | None) -> list[_Lane]:
        lanes = self._lanes.get(identity, {}).values()
        return [lane for lane in lanes if (only in lane.jobs if only else lane.jobs)]

    async def _sweep(self, lane: _Lane) -> None:
        start, read_at = self._reactor.seconds(), time.time()
        try:
            jobs = dict(lane.jobs)
            news, trouble = await self._managers.survey(Task.PROGRESS, jobs)
            took = self._reactor.seconds() - start
            lane.fresh_until = start + max(FRESH_SECONDS, took / _MOST_OF_THE_TIME)
            notes = (self._note(job_id, seen.progress) for job_id, seen in news.items())
            await DeferredList(list(map(Deferred.fromCoroutine, notes)))
            if not trouble:
                lane.read_at = dict.fromkeys(jobs, read_at)
        finally:
            waiters, lane.waiters = lane.waiters or [], None
            for waiter in waiters:
                if not waiter.called:
                    waiter.callback(None)

    async def _note(self, job_id: int, progress: dict[str, str]) -> None:
        with suppress(sqlite3.Error, NoSuchJob):  # the next sweep will see the same
            await self._store.note_progress(job_id, progress)
