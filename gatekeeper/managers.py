"""Seeing to it that a job has a manager whenever there is something to do, and only then."""

import itertools
import logging
import os
import sqlite3
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from gatekeeper.alarms import Alarm
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.manager_link import ManagerLink
from gatekeeper.quotas import ManagerQuota
from gatekeeper.reactor import Reactor, pause, spawn
from gatekeeper.settings import Settings
from gatekeeper.slots import Slots
from gatekeeper.store import NoSuchJob, Store
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.job import Job, Report
from jobmanager.lifecycle import Event
from jobmanager.protocol import Assignment, Outcome, Rest, Snapshot, Stored, Task

log = logging.getLogger(__name__)

_PATIENCE = 8  # managers in a row that achieve nothing, before a job that has not begun fails
_OUT_OF_REACH = 5  # and before one that has begun is said to be out of our reach
_STORE_RETRY_SECONDS = 1.0


class Managers:
    def __init__(
        self, reactor: Reactor, site: Settings, store: Store, launcher: LauncherLink, slots: Slots
    ) -> None:
        self._reactor, self._site, self._store = reactor, site, store
        self._launcher, self._slots = launcher, slots
        self._quota = ManagerQuota(site.max_managers)
        self.out_of_reach: set[int] = set()
        self._managed: set[int] = set()
        self._links: defaultdict[int, set[ManagerLink]] = defaultdict(set)
        self._alarms: dict[int, Alarm] = {}

    def observe(self, job: Job) -> None:
        """To be called with each stored change, and at the start with each unsettled job."""
        for link in self._links.get(job.id, ()):
            if job.revision > link.job.revision:
                is_renewed = job.credential != link.job.credential
                proxy = self._store.proxy_pem(job.credential) if is_renewed else None
                link.job = job
                link.tell(Snapshot(job, proxy))
        if job.id not in self._managed:
            self._disarm(job.id)
            if job.needs_manager:
                self._wake(job.id, fruitless=0)

    @asynccontextmanager
    async def errand(
        self, task: Task, job: Job, rsl: str | None = None, **options: object
    ) -> AsyncIterator[ManagerLink]:
        """A manager that has agreed to one task. A job that is not stored comes with its `rsl`."""
        if not self._quota.has_room_to_stay(job.identity):
            message = "you have as many job managers as the site's max_managers allows; try later"
            raise GramError(Code.NOT_NOW, message)
        async with self._manager(task, job, rsl, options) as link:
            outcome = None
            with suppress(ConnectionError, ValueError):
                outcome = await link.message()
            if not isinstance(outcome, Outcome):
                raise GramError(Code.SITE_FAULT)
            if outcome.code:
                raise GramError(outcome.code, outcome.reason)
            yield link

    @asynccontextmanager
    async def _manager(
        self, task: Task, job: Job, rsl: str | None, options: dict[str, object]
    ) -> AsyncIterator[ManagerLink]:
        wants_to_stay = task is not Task.MANAGE or job.streams_out or bool(job.redirections)
        is_urgent = task is Task.MANAGE and job.is_doomed
        place = self._quota.place(job.identity, wants_to_stay=wants_to_stay, is_urgent=is_urgent)
        async with place as may_stay:
            with await self._launcher.fork_manager(job.account) as connection:
                proxy = redirection = ""
                if rsl is None:
                    job = self._store.job(job.id)  # it may have changed while we waited
                    rsl, redirection = self._store.request(job.id)
                    proxy = self._store.proxy_pem(job.credential)
                assignment = Assignment(
                    task=task,
                    job=job,
                    rsl=rsl,
                    redirection=redirection,
                    proxy=proxy,
                    trust_folder=str(self._site.trust_folder),
                    environment=self._site.environment,
                    grace_seconds=self._site.cancel_grace_seconds,
                    may_stay=may_stay,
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

    def _disarm(self, job_id: int) -> None:
        if alarm := self._alarms.pop(job_id, None):
            alarm.disarm()

    async def _manage(self, job_id: int, fruitless: int) -> None:
        with suppress(NoSuchJob):
            try:
                before = self._store.job(job_id)
                rest, watched = await self._run_manager(before)
            finally:
                self._managed.remove(job_id)
            job = self._store.job(job_id)
            fruitless = fruitless + 1 if job.revision == before.revision else 0
            self._plan_next(job, rest, watched, fruitless)
            self._judge_reach(job, has_worked=rest is not None, fruitless=fruitless)
            if fruitless >= _PATIENCE and job.state in (State.UNSUBMITTED, State.STAGE_IN):
                reason = "the site could not keep a job manager running; tell its admin"
                report = Report(events=(Event.FAILED,), failure_code=Code.SITE_FAULT, reason=reason)
                with suppress(sqlite3.Error, ValueError):
                    await self._store.apply(job_id, report)

    def _judge_reach(self, job: Job, *, has_worked: bool, fruitless: int) -> None:
        """We may never learn of such a job's end, so it must not keep a slot from others."""
        if has_worked or not job.needs_manager:
            if job.id in self.out_of_reach:
                self.out_of_reach.remove(job.id)
                self._slots.observe(job)
        elif fruitless >= _OUT_OF_REACH:
            if job.id not in self.out_of_reach:
                log.error(
                    "job %d: no manager will run as %s; check that the account exists, is in the "
                    "grid-mapfile and can use %s",
                    *(job.id, job.account, job.folder),
                )
            self.out_of_reach.add(job.id)
            self._slots.take_back(job)

    def _plan_next(self, job: Job, rest: Rest | None, watched: int | None, fruitless: int) -> None:
        now = self._reactor.seconds()
        is_resting = rest is not None and rest.revision == job.revision and job.needs_manager
        if not is_resting and watched is not None:
            os.close(watched)
        if job.needs_manager:
            self._alarms[job.id] = Alarm(
                self._reactor,
                partial(self._wake, job.id, fruitless),
                until=rest.until if rest and is_resting else now,
                watched=watched if is_resting else None,
                not_before=now + _back_off(fruitless),
            )

    async def _run_manager(self, job: Job) -> tuple[Rest | None, int | None]:
        try:
            async with self._manager(Task.MANAGE, job, None, {}) as link:
                while isinstance(message := await link.message(), Report):
                    await self._store_report(link.job, message)
                    link.tell(Stored())
                if isinstance(message, Rest):
                    return message, link.take_descriptor()
        except ConnectionError:
            log.debug("job %d: its manager has left", job.id)
        except (OSError, ValueError) as error:
            log.error("job %d: dropping its manager: %s", job.id, error)
        return None, None

    async def _store_report(self, job: Job, report: Report) -> None:
        """While the disk is full the manager waits, and with it the job's next step."""
        is_queued = Event.QUEUED in report.events and job.state is State.STAGE_IN
        has_slot = is_queued and self._slots.promise(job)
        try:
            for attempt in itertools.count():
                try:
                    await self._store.apply(job.id, report, clear=has_slot)
                    return
                except sqlite3.OperationalError as error:
                    if not attempt:
                        log.error("job %d: waiting to store its step: %s", job.id, error)
                    await pause(self._reactor, _STORE_RETRY_SECONDS)
        finally:
            if has_slot:
                self._slots.settle(job.id)


def _back_off(fruitless: int) -> float:
    """Managers that keep achieving nothing come ever more slowly, whatever they ask for."""
    if fruitless < 2:
        return 0
    return min(0.05 * 2.0**fruitless, 10) if fruitless < 40 else 300
