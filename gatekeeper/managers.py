"""Seeing to it that a job has a manager whenever there is something to do, and only then."""

import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gatekeeper.launcher_link import LauncherLink
from gatekeeper.manager_link import ManagerLink
from gatekeeper.reactor import Descriptor, Reactor, Timer, cancel, spawn
from gatekeeper.settings import Settings
from gatekeeper.store import NoSuchJob, Store
from gram.errors import Code
from jobmanager.job import Job, Report
from jobmanager.lifecycle import Event
from jobmanager.protocol import Assignment, Rest, Snapshot, Stored, Task

log = logging.getLogger(__name__)

_PATIENCE = 8  # managers in a row that achieve nothing, before a job that has not begun fails
_LONGEST_PAUSE_SECONDS = 60.0


@dataclass
class _Alarm:
    """What will wake a job that has no manager."""

    timer: Timer | None
    watch: Descriptor | None


class Managers:
    def __init__(
        self, reactor: Reactor, site: Settings, store: Store, launcher: LauncherLink
    ) -> None:
        self._reactor, self._site, self._store, self._launcher = reactor, site, store, launcher
        self._managed: set[int] = set()
        self._links: defaultdict[int, set[ManagerLink]] = defaultdict(set)
        self._alarms: dict[int, _Alarm] = {}

    def observe(self, job: Job) -> None:
        """To be called with each stored change, and at the start with each unsettled job."""
        for link in self._links.get(job.id, ()):
            if job.revision > link.job.revision:
                is_renewed = job.credential != link.job.credential
                link.job = job
                link.tell(
                    Snapshot(job, self._store.proxy_pem(job.credential) if is_renewed else None)
                )
        if job.needs_manager and job.id not in self._managed:
            self._wake(job.id, fruitless=0)

    @asynccontextmanager
    async def errand(
        self, task: Task, job: Job, rsl: str | None, options: dict[str, object]
    ) -> AsyncIterator[ManagerLink]:
        """A manager for one task. A job that is not in the store comes with its `rsl`."""
        connection = await self._launcher.fork_manager(job.account)
        proxy = ""
        if rsl is None:
            job = self._store.job(job.id)  # it may have changed while we waited
            rsl, proxy = self._store.request(job.id), self._store.proxy_pem(job.credential)
        assignment = Assignment(
            task=task,
            job=job,
            rsl=rsl,
            proxy=proxy,
            trust_folder=str(self._site.trust_folder),
            environment=self._site.environment,
            grace_seconds=self._site.cancel_grace_seconds,
            options=options,
        )
        link = ManagerLink.open(self._reactor, connection, assignment)
        self._links[job.id].add(link)
        try:
            yield link
        finally:
            link.close()
            self._links[job.id].remove(link)
            if not self._links[job.id]:
                del self._links[job.id]

    def _wake(self, job_id: int, fruitless: int) -> None:
        self._disarm(job_id)
        self._managed.add(job_id)
        spawn(self._manage(job_id, fruitless))

    async def _manage(self, job_id: int, fruitless: int) -> None:
        with suppress(NoSuchJob):
            try:
                before = self._store.job(job_id)
                rest, watched = await self._run_manager(before)
            finally:
                self._managed.remove(job_id)
            job = self._store.job(job_id)
            fruitless = fruitless + 1 if job.revision == before.revision else 0
            if rest and rest.revision == job.revision and job.needs_manager:
                self._arm(job, rest.until, watched, fruitless)
                return
            if watched is not None:
                os.close(watched)
            if job.needs_manager:
                self._arm(job, self._reactor.seconds(), None, fruitless)
            if fruitless >= _PATIENCE and not job.submitting and not job.state.is_final:
                reason = "the site could not keep a job manager running; tell its admin"
                failure = Report(
                    events=(Event.FAILED,), failure_code=Code.SITE_FAULT, reason=reason
                )
                await self._store.apply(job_id, failure)

    async def _run_manager(self, job: Job) -> tuple[Rest | None, int | None]:
        try:
            async with self.errand(Task.MANAGE, job, None, {}) as link:
                while isinstance(message := await link.message(), Report):
                    await self._store.apply(job.id, message)
                    link.tell(Stored())
                if isinstance(message, Rest):
                    return message, link.take_descriptor()
        except ConnectionError:
            log.debug("job %d: its manager has left", job.id)
        except (OSError, ValueError, sqlite3.Error) as error:
            log.error("job %d: dropping its manager: %s", job.id, error)
        return None, None

    def _arm(self, job: Job, until: float | None, watched: int | None, fruitless: int) -> None:
        """Managers that keep achieving nothing come ever more slowly, whatever they ask for."""
        now = self._reactor.seconds()
        pause = 0 if fruitless < 2 else min(0.05 * 2 ** min(fruitless, 16), _LONGEST_PAUSE_SECONDS)
        alarm = self._alarms[job.id] = _Alarm(None, None)
        if until is not None:
            alarm.timer = self._reactor.callLater(
                max(until - now, pause), self._wake, job.id, fruitless
            )
        if watched is not None:
            alarm.watch = Descriptor(
                watched, partial(self._ring, job, alarm, now + pause, fruitless)
            )
            try:
                self._reactor.addReader(alarm.watch)
            except OSError:  # not a kind of descriptor that can be watched
                self._ring(job, alarm, now + pause, fruitless)

    def _ring(self, job: Job, alarm: _Alarm, not_before: float, fruitless: int) -> None:
        if self._alarms.get(job.id) is alarm:
            self._disarm(job.id)
            delay = max(0, not_before - self._reactor.seconds())
            timer = self._reactor.callLater(delay, self._wake, job.id, fruitless)
            self._alarms[job.id] = _Alarm(timer, None)

    def _disarm(self, job_id: int) -> None:
        if alarm := self._alarms.pop(job_id, None):
            cancel(alarm.timer)
            if alarm.watch:
                self._reactor.removeReader(alarm.watch)
                os.close(alarm.watch.fileno())
