"""Seeing to it that a job has a manager whenever there is something to do, and only then."""

import logging
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

from gatekeeper.config.settings import Settings
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.managers.alarms import Alarm
from gatekeeper.managers.backoff import BEFORE_QUEUE, NO_STREAK, Streak
from gatekeeper.managers.idle_managers import IdleManagers
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.managers.ready_queue import Pacing
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.scheduling.quotas import ManagerQuota
from gatekeeper.scheduling.slots import Slots
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from jobmanager.model.columns import changed_columns
from jobmanager.model.controls import check_single
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Assignment, Outcome, Rest, Seen, Snapshot, Stored, Task
from jobmanager.model.reports import Report

log = logging.getLogger(__name__)

# These wait for a place and are never refused, since jobs or their results depend on them.
_BRIEF_IF_NEED_BE = (Task.COLLECT, Task.DELIVER, Task.RESULTS)


class Managers:
    def __init__(
        self,
        reactor: Reactor,
        site: Settings,
        store: Store,
        launcher: LauncherLink,
        slots: Slots,
        relay_address: str,
    ) -> None:
        self._reactor, self._site, self._store = reactor, site, store
        self._launcher, self._slots, self._relay_address = launcher, slots, relay_address
        self._quota = ManagerQuota(site.max_managers)
        self._pacing = Pacing(reactor, self._quota, self._start)
        self._idle = IdleManagers(reactor, site.idle_manager_seconds)
        self.out_of_reach: set[int] = set()
        self.delays: dict[int, str] = {}  # what is in the way of a job that rests
        self.hurry_poll: Callable[[Job], None] = lambda job: None
        self.on_delay: Callable[[Job, str], None] = lambda job, reason: None
        self._managed: set[int] = set()
        self._links: defaultdict[int, set[ManagerLink]] = defaultdict(set)
        self._alarms: dict[int, Alarm] = {}

    def observe(self, job: Job) -> None:
        """To be called with each stored change, and at the start with each unsettled job."""
        for link in self._links.get(job.id, ()):
            if job.revision > link.job.revision:
                is_renewed = job.control.proxy_id != link.job.control.proxy_id
                proxy = self._store.proxy_pem(job.control.proxy_id) if is_renewed else None
                link.tell(Snapshot(changed_columns(job, link.job), proxy))
                link.job = job
        if job.id not in self._managed:
            self._disarm(job.id)
            if job.needs_manager:
                self._pacing.add(job, NO_STREAK)
            else:
                self._pacing.remove(job)
                self.delays.pop(job.id, None)

    @asynccontextmanager
    async def task(
        self, task: Task, job: Job, rsl: str | None = None, **options: object
    ) -> AsyncIterator[ManagerLink]:
        """A manager that has agreed to one task. A job that is not stored comes with its `rsl`."""
        check_single(job)
        if task not in _BRIEF_IF_NEED_BE and not self._quota.has_room_to_stay(job):
            message = "you have as many job managers as the site's max_managers allows; try later"
            raise GramError(Code.NOT_NOW, message)
        async with self._manager(task, job, rsl, options) as link:
            await link.outcome()
            yield link

    @asynccontextmanager
    async def _manager(
        self, task: Task, job: Job, rsl: str | None, options: dict[str, object]
    ) -> AsyncIterator[ManagerLink]:
        has_to_watch = (
            job.spec.streams_out
            or job.control.redirections
            or (job.spec.has_barrier and not job.status.is_released)
        )
        wants_to_stay = bool(has_to_watch) if task is Task.MANAGE else task is not Task.DELIVER
        is_urgent = task is Task.MANAGE and job.is_failing
        place = self._quota.place(job, wants_to_stay=wants_to_stay, is_urgent=is_urgent)
        try:
            async with place as may_stay:
                link = await self._assign(task, job, rsl, options, may_stay=may_stay)
                self._links[job.id].add(link)
                try:
                    yield link
                finally:
                    self._links[job.id].remove(link)
                    if not self._links[job.id]:
                        del self._links[job.id]
                    self._idle.keep_or_close(link)
        finally:
            self._pacing.fill()

    async def survey(self, task: Task, jobs: Mapping[int, object]) -> tuple[dict[int, Seen], str]:
        """One child for many jobs of an account and service. Gives news, or else the trouble."""
        ids, news = list(jobs), {}
        try:
            link = await self._assign(
                task, self._store.job(ids[0]), "", {"jobs": list(jobs.values())}
            )
            try:
                for _ in range(len(ids) + 1):
                    if not isinstance(message := await link.message(), Seen):
                        break
                    news[ids[message.index]] = message
            finally:
                link.close()
            if isinstance(message, Outcome):
                return ({}, message.reason) if message.code else (news, "")
        except (OSError, ValueError, LookupError) as error:
            log.error("a %s of %d job(s) has died: %s", task, len(ids), error)
        return {}, f"the {task} died; tell the site's admin"

    async def _assign(
        self,
        task: Task,
        job: Job,
        rsl: str | None,
        options: Mapping[str, object],
        *,
        may_stay: bool = False,
    ) -> ManagerLink:
        """A manager that counts towards no quota, and hears of no change. Close its link."""
        if not (link := self._idle.take(job) if task is Task.MANAGE else None):
            with await self._launcher.fork_manager(job.spec.account) as connection:
                link = ManagerLink.open(self._reactor, connection)
        try:
            proxy = redirection = ""
            if rsl is None:
                job = self._store.job(job.id)  # it may have changed while we waited
                rsl, redirection = self._store.request(job.id)
                proxy = self._store.proxy_pem(job.control.proxy_id)
            application = self._site.applications.get(job.spec.application)
            assignment = Assignment(
                task=task,
                job=job,
                service=self._site.service_of(job),
                rsl=rsl,
                redirection=redirection,
                proxy=proxy,
                trust_folder=str(self._site.trust_folder),
                environment=self._site.environment,
                grace_seconds=self._site.cancel_grace_seconds,
                may_stay=may_stay,
                reserve_megabytes=self._site.min_free_megabytes,
                staging=self._site.staging_for(is_confined=job.spec.is_confined),
                require_crls=self._site.require_crls,
                relay_address=self._relay_address,
                setup=application.setup if application else "",
                progress_patterns=application.progress if application else (),
                options=dict(options),
            )
        except BaseException:
            link.close()
            raise
        link.assign(assignment)
        return link

    def _wake(self, job_id: int, streak: Streak) -> None:
        self._disarm(job_id)
        with suppress(NoSuchJob):
            self._pacing.add(self._store.job(job_id), streak)

    def _start(self, job_id: int, streak: Streak) -> None:
        self._managed.add(job_id)
        spawn(self._manage(job_id, streak))

    def _disarm(self, job_id: int) -> None:
        if alarm := self._alarms.pop(job_id, None):
            alarm.disarm()

    async def _manage(self, job_id: int, streak: Streak) -> None:
        with suppress(NoSuchJob):
            try:
                before = self._store.job(job_id)
                rest, watched, has_reported = await self._run_manager(before)
            finally:
                self._managed.remove(job_id)
                self._pacing.make_way(job_id)
            job = self._store.job(job_id)
            streak = streak.after(
                before, job, rest, watched, time.time(), has_reported=has_reported
            )
            self.delays.pop(job_id, None)
            if rest and rest.delay and job.needs_manager:
                self.delays[job_id] = rest.delay
                self.on_delay(job, rest.delay)
            self._plan_next(job, rest, watched, streak)
            self._judge_reach(job, has_worked=rest is not None, streak=streak)
            if streak.fails(job):
                reason = "the site could not keep a job manager running; tell its admin"
                report = Report(events=(Event.FAILED,), failure_code=Code.SITE_FAULT, reason=reason)
                with suppress(sqlite3.Error, ValueError):
                    await self._store.apply(job_id, report)

    def _judge_reach(self, job: Job, *, has_worked: bool, streak: Streak) -> None:
        """We may never learn of such a job's end, so it must not keep a slot from others."""
        if has_worked or not job.needs_manager:
            self._regain(job.id)
        elif streak.is_out_of_reach:
            if job.id not in self.out_of_reach:
                log.error(
                    "job %d: no manager will run as %s, or they keep dying; check that the "
                    "account exists, is in the grid-mapfile and can use %s",
                    *(job.id, job.spec.account, job.spec.folder),
                )
            self.out_of_reach.add(job.id)
            self._slots.pool_of(job).take_back(job)

    def _regain(self, job_id: int) -> None:
        if job_id in self.out_of_reach:
            self.out_of_reach.remove(job_id)
            self._slots.observe(self._store.job(job_id))

    def _plan_next(self, job: Job, rest: Rest | None, watched: int | None, streak: Streak) -> None:
        is_resting = rest is not None and rest.revision == job.revision and job.needs_manager
        if not is_resting and watched is not None:
            os.close(watched)
        if job.needs_manager:
            self._alarms[job.id] = Alarm(
                self._reactor,
                partial(self._wake, job.id, streak),
                until=rest.until if rest and is_resting else 0,
                watched=watched if is_resting else None,
                least_seconds=streak.pause(job),
            )

    async def _run_manager(self, job: Job) -> tuple[Rest | None, int | None, bool]:
        """Its rest unless it died, the descriptor to watch, and whether it made any report."""
        has_reported = False
        try:
            async with self._manager(Task.MANAGE, job, None, {}) as link:
                while isinstance(message := await link.message(), Report):
                    await self._store_report(link.job, message)
                    has_reported = True
                    self._regain(job.id)
                    if not message.keeps_delay:
                        self.delays.pop(job.id, None)
                    if message.wants_poll:
                        self.hurry_poll(job)
                    link.tell(Stored())
                    if Event.STARTED in message.events:
                        self._pacing.make_way(job.id)
                if isinstance(message, Rest):
                    link.is_free = message.is_free
                    return message, link.take_descriptor(), has_reported
        except ConnectionError:
            log.debug("job %d: its manager has left", job.id)
        except (OSError, ValueError) as error:
            log.error("job %d: dropping its manager: %s", job.id, error)
        return None, None, has_reported

    async def _store_report(self, job: Job, report: Report) -> None:
        """While the disk is full the manager waits, and with it the job's next step."""
        is_queued = Event.QUEUED in report.events and job.state in BEFORE_QUEUE
        has_slot = is_queued and await self._slots.promise(job)
        try:
            store = partial(self._store.apply, job.id, report, clear=has_slot)
            await retry_until_stored(self._reactor, job.id, store)
        finally:
            if has_slot:
                self._slots.pool_of(job).settle(job.id)
