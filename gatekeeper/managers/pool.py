"""The pool of job managers. A job has a manager only while there is something to do."""

import logging
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from gatekeeper.config.settings import Settings
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.managers.backoff import BEFORE_QUEUE, NO_BACKOFF, ManagerBackoff
from gatekeeper.managers.folder_removals import FolderRemovals
from gatekeeper.managers.manager_link import IdleManagers, ManagerLink
from gatekeeper.managers.ready_queue import ManagerQueue
from gatekeeper.managers.wakeup import Wakeup
from gatekeeper.net.reactor import Reactor
from gatekeeper.net.waiters import Waiters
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
from jobmanager.model.protocol import (
    FREQUENT_ACTIONS,
    Action,
    Assignment,
    Observation,
    Outcome,
    Parent,
    Snapshot,
    Stored,
    Wait,
)
from jobmanager.model.reports import Report

log = logging.getLogger(__name__)

# These actions wait for a place and are never refused, since jobs or their results depend on them.
_NEVER_REFUSED = (
    *(Action.COLLECT, Action.DELIVER, Action.RESULTS, Action.TASK_RESULTS),
    *(Action.COLLECT_TASKS, Action.TASK_STATUS, Action.CANCEL_TASK),
)
_ACTION_ATTEMPTS = 3
_ARRAY_FRESH_SECONDS = 0.25

_Options = Mapping[str, object]  # the arguments of an action


@dataclass
class Managers:
    """The part that starts managers for jobs, actions and polls, and stores what they report."""

    reactor: Reactor
    settings: Settings
    store: Store
    launcher: LauncherLink
    slots: Slots
    relay_address: str

    def __post_init__(self) -> None:
        self._quota = ManagerQuota(self.settings.max_managers)
        self._queue = ManagerQueue(self.reactor, self._quota, self._manage)
        self._idle = IdleManagers(self.reactor, self.settings.idle_manager_seconds)
        self._removals = FolderRemovals(self.store, self.poll, self._end_removal)
        self.unreachable_jobs: set[int] = set()  # the jobs whose managers keep dying
        self.delays: dict[int, str] = {}  # why each waiting job is delayed
        self.poll_soon: Callable[[Job], None] = lambda job: None
        self.on_delay: Callable[[Job, str], None] = lambda job, reason: None
        self._managed: set[int] = set()
        self._links: defaultdict[int, set[ManagerLink]] = defaultdict(set)
        self._wakeups: dict[int, Wakeup] = {}
        self._fresh_until: dict[int, float] = {}  # for each running array that a manager has read
        self._array_reads = Waiters(self.reactor)

    def observe(self, job: Job) -> None:
        """Send a stored change to the job's managers, or queue the job for a new manager."""
        for link in self._links.get(job.id, ()):
            if job.revision > link.job.revision:
                is_renewed = job.control.proxy_id != link.job.control.proxy_id
                proxy = self.store.proxy_pem(job.control.proxy_id) if is_renewed else None
                has_new_token = job.control.storage_token_id != link.job.control.storage_token_id
                token = self.store.storage_token(job) if has_new_token else None
                link.send_message(Snapshot(changed_columns(job, link.job), proxy, token))
                link.job = job
        if job.id not in self._managed:
            self._cancel_wakeup(job.id)
            if job.needs_manager and not job.leaves_only_folder:
                self._queue.add(job, NO_BACKOFF)
                return
            self._queue.remove(job)
            self.delays.pop(job.id, None)
            if job.needs_manager:
                self._managed.add(job.id)
                self._removals.add(job)

    def _end_removal(self, job_id: int) -> None:
        """Give a job a manager of its own if its folder could not be removed with the others."""
        self._managed.remove(job_id)
        with suppress(NoSuchJob):
            if (job := self.store.job(job_id)).needs_manager:
                self._queue.add(job, NO_BACKOFF)
            else:
                self._mark_reachable(job_id)

    @asynccontextmanager
    async def action(
        self, action: Action, job: Job, rsl: str | None = None, **options: object
    ) -> AsyncIterator[ManagerLink]:
        """Yield a manager that has accepted an action. Pass `rsl` for a job that is not stored."""
        check_single(job)
        if action not in _NEVER_REFUSED and not self._quota.has_place_to_stay(job):
            message = "you have reached the site's limit of job managers (max_managers); try later"
            raise GramError(Code.NOT_NOW, message)
        for attempts_left in reversed(range(_ACTION_ATTEMPTS)):
            async with self._manager(action, job, rsl, options) as link:
                try:
                    await link.check_outcome()
                except GramError as error:
                    if error.code == Code.SITE_FAULT and link.is_lost and attempts_left:
                        continue  # The manager has died, and no data has passed yet.
                    raise
                yield link
                if action in FREQUENT_ACTIONS and link.has_finished:
                    await link.await_release()
                return

    @asynccontextmanager
    async def _manager(
        self, action: Action, job: Job, rsl: str | None, options: _Options
    ) -> AsyncIterator[ManagerLink]:
        """Yield a manager that counts towards the quota, and is sent each change of its job."""
        streams = job.spec.streams_out or job.control.redirections > 0
        has_to_watch = streams or (job.spec.has_barrier and not job.status.is_released)
        wants_to_stay = has_to_watch if action is Action.MANAGE else action is not Action.DELIVER
        is_urgent = action is Action.MANAGE and job.is_failing
        place = self._quota.place(job, wants_to_stay=wants_to_stay, is_urgent=is_urgent)
        try:
            async with place as may_stay:
                link = await self._assign(action, job, rsl, options, may_stay)
                self._links[job.id].add(link)
                try:
                    yield link
                finally:
                    self._links[job.id].remove(link)
                    if not self._links[job.id]:
                        del self._links[job.id]
                    self._idle.keep_or_close(link)
        finally:
            self._queue.fill()

    async def poll(
        self, action: Action, jobs: Mapping[int, object]
    ) -> tuple[dict[int, Observation], str]:
        """Have one manager check many jobs of one account. Return the updates, and any error."""
        ids, updates = list(jobs), {}
        try:
            options = {"jobs": list(jobs.values())}
            link = await self._assign(action, self.store.job(ids[0]), "", options)
            try:
                for _ in range(len(ids) + 1):
                    message = await link.message()
                    if not isinstance(message, Observation):
                        break
                    updates[ids[message.index]] = message
                if action in FREQUENT_ACTIONS:
                    await link.await_release()
            finally:
                self._idle.keep_or_close(link)
            if isinstance(message, Outcome):
                return ({}, message.reason) if message.code else (updates, "")
        except (OSError, ValueError, LookupError) as error:
            log.error("the %s action for %d job(s) has failed: %s", action, len(ids), error)
        return {}, f"the process for the {action} action died; tell the site's admin"

    async def _assign(
        self, action: Action, job: Job, rsl: str | None, options: _Options, may_stay: bool = False
    ) -> ManagerLink:
        """Give an action to a manager, outside any quota. The caller must close the link."""
        link = self._idle.take(job) if action in (Action.MANAGE, *FREQUENT_ACTIONS) else None
        if not link:
            with await self.launcher.fork_manager(job.spec.account) as connection:
                link = ManagerLink(self.reactor, connection)
        try:
            proxy = redirection = ""
            if rsl is None:
                job = self.store.job(job.id)  # It may have changed during the wait.
                rsl, redirection = self.store.request(job.id)
                proxy = self.store.proxy_pem(job.control.proxy_id)
            application = self.settings.applications.get(job.spec.application)
            assignment = Assignment(
                action=action,
                job=job,
                service=self.settings.service_of(job),
                rsl=rsl,
                redirection=redirection,
                proxy=proxy,
                storage_token=self.store.storage_token(job) if action is Action.MANAGE else "",
                trust_folder=str(self.settings.trust_folder),
                environment=self.settings.environment,
                grace_seconds=self.settings.cancel_grace_seconds,
                may_stay=may_stay,
                reserve_megabytes=self.settings.min_free_megabytes,
                staging=self.settings.staging_for(is_confined=job.spec.is_confined),
                max_workers=self.settings.max_workers_for(job) if job.is_array else 1,
                require_crls=self.settings.require_crls,
                relay_address=self.relay_address,
                setup=application.setup if application else "",
                progress_patterns=application.progress if application else (),
                parents=list(self._chained_parents(job)),
                options=dict(options),
            )
        except BaseException:
            link.close()
            raise
        link.assign(assignment)
        return link

    def _chained_parents(self, job: Job) -> Iterator[Parent]:
        control = job.control
        for parent_id in {*control.depends_on, *control.runs_after} if control.is_chained else ():
            with suppress(NoSuchJob):
                if not (parent := self.store.job(parent_id)).has_succeeded:
                    is_listed = parent.is_polled and not parent.has_left_scheduler
                    scheduler_id = (is_listed and parent.status.scheduler_id) or ""
                    must_succeed = parent_id in control.depends_on
                    yield Parent(scheduler_id, parent.spec.remote_folder, must_succeed)

    async def refresh_array(self, job_id: int, seconds: float, *, is_urgent: bool = False) -> None:
        """Have a manager read the outcomes of an array's tasks, unless one has just done so.

        Wait at most `seconds` for that. A manager that stays with the job keeps reading them.
        """
        job = self.store.job(job_id)
        if not (job.is_array and job.is_with_adapter) or job_id in self.delays:
            return
        has_been_read = job_id in self._fresh_until
        is_fresh = has_been_read and self.reactor.seconds() < self._fresh_until[job_id]
        if (is_fresh and not is_urgent) or (job_id in self._managed and job.spec.streams_out):
            return
        if job_id in self._wakeups:
            self._wake(job_id, NO_BACKOFF)
        await self._array_reads.wait(job_id, seconds)

    def _note_array_read(self, job: Job, started_at: float) -> None:
        now = self.reactor.seconds()
        self._fresh_until[job.id] = now + max(_ARRAY_FRESH_SECONDS, 2 * (now - started_at))
        if not job.is_with_adapter:
            del self._fresh_until[job.id]
        self._array_reads.notify(job.id)

    def retry_delayed(self) -> None:
        """Give each delayed job a manager now, without waiting for its back-off."""
        for job_id in self.delays.keys() & self._wakeups.keys():
            del self.delays[job_id]
            self._wake(job_id, NO_BACKOFF)

    def _wake(self, job_id: int, backoff: ManagerBackoff) -> None:
        self._cancel_wakeup(job_id)
        with suppress(NoSuchJob):
            self._queue.add(self.store.job(job_id), backoff)

    def _cancel_wakeup(self, job_id: int) -> None:
        if wakeup := self._wakeups.pop(job_id, None):
            wakeup.cancel()

    async def _manage(self, job_id: int, backoff: ManagerBackoff) -> None:
        """Run a manager for the job, and plan when the job gets its next one."""
        self._managed.add(job_id)
        started_at = self.reactor.seconds()
        with suppress(NoSuchJob):
            try:
                before = self.store.job(job_id)
                wait, watched, has_reported = await self._run_manager(before)
            finally:
                self._managed.remove(job_id)
                self._queue.end_start(job_id)
            job = self.store.job(job_id)
            backoff = backoff.after(before, job, wait, watched, time.time(), has_reported)
            self.delays.pop(job_id, None)
            if wait and wait.delay and job.needs_manager:
                self.delays[job_id] = wait.delay
                self.on_delay(job, wait.delay)
            self._plan_wakeup(job, wait, watched, backoff)
            if job.is_array:
                self._note_array_read(job, started_at)
            if wait or not job.needs_manager:
                self._mark_reachable(job_id)
            elif backoff.is_unreachable:
                self._mark_unreachable(job)
            if backoff.fails(job):
                reason = "the site could not keep a job manager running; tell its admin"
                report = Report(events=(Event.FAILED,), failure_code=Code.SITE_FAULT, reason=reason)
                with suppress(sqlite3.Error, ValueError):
                    await self.store.apply(job_id, report)

    def _mark_unreachable(self, job: Job) -> None:
        """Free the slot of an unreachable job, since the site may never see that job end."""
        if job.id not in self.unreachable_jobs:
            log.error(
                "job %d: no manager will run as %s, or they keep dying; check that the "
                "account exists, is in the grid-mapfile and can use %s",
                *(job.id, job.spec.account, job.spec.folder),
            )
        self.unreachable_jobs.add(job.id)
        self.slots.take_back(job)

    def _mark_reachable(self, job_id: int) -> None:
        if job_id in self.unreachable_jobs:
            self.unreachable_jobs.remove(job_id)
            self.slots.observe(self.store.job(job_id))

    def _plan_wakeup(
        self, job: Job, wait: Wait | None, watched: int | None, backoff: ManagerBackoff
    ) -> None:
        """Wake the job when its manager asked for it, or at once if that request is out of date."""
        is_current = wait is not None and wait.revision == job.revision and job.needs_manager
        if not is_current and watched is not None:
            os.close(watched)
        if job.needs_manager:
            wake = partial(self._wake, job.id, backoff)
            wakeup = self._wakeups[job.id] = Wakeup(self.reactor, wake, backoff.pause(job))
            wakeup.start(wait.until if wait and is_current else 0, watched if is_current else None)

    async def _run_manager(self, job: Job) -> tuple[Wait | None, int | None, bool]:
        """Run one manager for the job, and store its reports.

        Return what it asks to wait for (None if it died), the descriptor to watch, and whether
        it has reported anything.
        """
        has_reported = False
        try:
            async with self._manager(Action.MANAGE, job, None, {}) as link:
                while isinstance(message := await link.message(), Report):
                    await self._store_report(link.job, message)
                    has_reported = True
                    self._mark_reachable(job.id)
                    if not message.keeps_delay:
                        self.delays.pop(job.id, None)
                    if message.wants_poll:
                        self.poll_soon(job)
                    link.send_message(Stored())
                    if Event.STARTED in message.events:
                        self._queue.end_start(job.id)
                if isinstance(message, Wait):
                    link.is_free = message.is_free
                    return message, link.take_descriptor(), has_reported
        except ConnectionError:
            log.debug("job %d: its manager has exited", job.id)
        except (OSError, ValueError) as error:
            log.error("job %d: dropping its manager: %s", job.id, error)
        return None, None, has_reported

    async def _store_report(self, job: Job, report: Report) -> None:
        """Store a report. While the disk is full, the manager and the job's next step wait."""
        is_queued = Event.QUEUED in report.events and job.state in BEFORE_QUEUE
        has_slot = is_queued and await self.slots.reserve(job)
        try:
            store = partial(self.store.apply, job.id, report, approve=has_slot)
            await retry_until_stored(self.reactor, job.id, store)
        finally:
            if has_slot:
                self.slots.end_reservation(job.id)
