"""What can be done with jobs, whichever protocol asks for it. Refusals are `GramError`s."""

import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from twisted.internet.defer import Deferred
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper import commits
from gatekeeper.admission import Application, admit
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.manager_link import ManagerLink
from gatekeeper.managers import Managers
from gatekeeper.reactor import Reactor, in_thread
from gatekeeper.settings import Settings
from gatekeeper.store import Callback, NoSuchJob, Store, credential_id
from gram.contacts import CallbackContact, JobContact
from gram.errors import Code, GramError
from gram.messages import Status
from gsi.credential import Credential
from jobmanager.job import Files, Job
from jobmanager.protocol import Outcome, Task

log = logging.getLogger(__name__)

MAX_CALLBACKS = 64

_QUICK_RSL_LENGTH = 4096  # a longer request is parsed off the reactor
_EFFECT_SECONDS = 15.0  # how long an answer waits for its effect, which is stored in any case


class Jobs:
    def __init__(
        self,
        reactor: Reactor,
        site: Settings,
        store: Store,
        managers: Managers,
        ports: ContactPorts,
        host_subject: str,
    ) -> None:
        self._reactor, self._site, self._store = reactor, site, store
        self._managers, self._ports, self._host_subject = managers, ports, host_subject
        self._waiters: dict[int, list[Deferred[Job]]] = {}
        store.observers.append(self._wake_waiters)

    async def submit(
        self, application: Application, proxy: Credential, callback: Callback | None
    ) -> Job:
        """Returns once the job is on disk. A dry run that passes raises `Code.DRY_RUN`."""
        if callback:
            CallbackContact.parse(callback.url)
        port = self._ports.port_for(application.identity, proxy)
        job_id = 10**14 + secrets.randbelow(9 * 10**14)  # JavaScript can count this far
        check = partial(
            admit,
            application,
            self._site,
            contact=JobContact(self._site.host, port, self._site.port, job_id),
            host_subject=self._host_subject,
            credential=credential_id(proxy),
        )
        is_quick = len(application.rsl) < _QUICK_RSL_LENGTH
        admitted = check() if is_quick else await in_thread(self._reactor, check)
        job = admitted.job
        if admitted.description.dry_run:
            async with self._errand(Task.CHECK, job, admitted.rsl):
                raise GramError(Code.DRY_RUN, "it was a dry run; the request is good")
        if seconds := admitted.description.commit_seconds:
            job = replace(job, commit_by=self._reactor.seconds() + seconds)
        await self._store.add(job, admitted.rsl, proxy, callback)
        log.info("job %d: accepted from %s for %s", job.id, job.identity, job.service)
        return job

    def owned_by(self, identity: str, job_id: int) -> Job:
        try:
            job = self._store.job(job_id)
        except NoSuchJob:
            raise GramError(
                Code.UNKNOWN_JOB,
                f"the site has no such job; check the contact (ended jobs are kept for "
                f"{self._site.keep_days:g} days)",
            ) from None
        if job.identity != identity:
            raise GramError(Code.NOT_THE_OWNER, "the job is someone else's; use its owner's proxy")
        return job

    def status(self, job: Job) -> Status:
        return self._store.status(self._store.job(job.id))

    async def cancel(self, job: Job) -> None:
        await self._store.change(job.id, _cancelled)
        await self._effect(job, lambda job: job.state.is_final, self._site.cancel_grace_seconds)

    async def clean(self, job: Job) -> None:
        """Cancel the job and delete its files. Its record stays."""
        await self._store.change(job.id, lambda job: _discarded(_cancelled(job)))
        await self._effect(
            job, lambda job: job.files is Files.GONE, self._site.cancel_grace_seconds
        )

    async def commit_start(self, job: Job) -> None:
        await self._store.change(job.id, commits.commit_start)

    async def commit_end(self, job: Job) -> None:
        await self._store.change(job.id, commits.commit_end)

    async def extend_commit(self, job: Job, seconds: int) -> None:
        await self._store.change(job.id, partial(commits.extend, seconds))

    async def register(self, job: Job, callback: Callback) -> None:
        CallbackContact.parse(callback.url)
        if len({*self._store.callback_urls(job.id), callback.url}) > MAX_CALLBACKS:
            message = f"the job has {MAX_CALLBACKS} callbacks already; unregister one"
            raise GramError(Code.CALLBACK_REFUSED, message)
        await self._store.add_callback(job.id, callback)

    async def unregister(self, job: Job, url: str) -> None:
        if not await self._store.remove_callback(job.id, url):
            raise GramError(Code.UNKNOWN_CALLBACK)
        # With nobody left to hear of the end, nobody will commit it.
        if job.state.is_final and job.commit_by and not self._store.callback_urls(job.id):
            await self.commit_end(job)

    async def renew(self, job: Job, proxy: Credential) -> None:
        wanted = (await self._store.renew(job.id, proxy)).renewals
        self._ports.port_for(job.identity, proxy)
        await self._effect(
            job,
            lambda job: (
                job.renewals_installed >= wanted or job.state.is_final or not job.submitting
            ),
        )

    @asynccontextmanager
    async def output(self, job: Job, **options: object) -> AsyncIterator[ManagerLink]:
        """A link from which the kept output can be read, as tokens that end with an empty one."""
        async with self._errand(Task.OUTPUT, job, None, **options) as link:
            yield link

    async def expire(self) -> None:
        """Have old jobs' files removed, and forget the old jobs that have none."""
        cutoff = self._reactor.seconds() - self._site.keep_days * 86400
        await self._store.forget(cutoff)
        for job_id in self._store.ended_before(cutoff):
            await self._store.change(job_id, _discarded)
            await self._effect(self._store.job(job_id), lambda job: job.files is Files.GONE)
        await self._store.forget(cutoff)
        self._ports.close_unused()

    @asynccontextmanager
    async def _errand(
        self, task: Task, job: Job, rsl: str | None, **options: object
    ) -> AsyncIterator[ManagerLink]:
        async with self._managers.errand(task, job, rsl, options) as link:
            outcome = None
            with suppress(ConnectionError, ValueError):
                outcome = await link.message()
            if not isinstance(outcome, Outcome):
                raise GramError(Code.SITE_FAULT)
            if outcome.code:
                raise GramError(outcome.code, outcome.reason)
            yield link

    async def _effect(self, job: Job, is_seen: Callable[[Job], bool], extra: float = 0) -> None:
        deadline = self._reactor.seconds() + _EFFECT_SECONDS + extra
        job = self._store.job(job.id)
        while not is_seen(job):
            changed: Deferred[Job] = Deferred(partial(self._stop_waiting, job.id))
            self._waiters.setdefault(job.id, []).append(changed)
            try:
                job = await changed.addTimeout(
                    max(0, deadline - self._reactor.seconds()), self._reactor
                )
            except TimedOut:
                return

    def _stop_waiting(self, job_id: int, waiter: Deferred[Job]) -> None:
        self._waiters[job_id].remove(waiter)
        if not self._waiters[job_id]:
            del self._waiters[job_id]

    def _wake_waiters(self, job: Job) -> None:
        for waiter in self._waiters.pop(job.id, []):
            waiter.callback(job)


def _cancelled(job: Job) -> Job:
    return job.doomed(Code.USER_CANCELLED, "its owner cancelled it")


def _discarded(job: Job) -> Job:
    return replace(job, discard=True, commit_by=None)
