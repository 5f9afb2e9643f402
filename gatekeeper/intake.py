"""Requests that come as RSL: a new job, a restart, and an update of a job's streams."""

import logging
import secrets
import shutil
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from twisted.internet.defer import DeferredLock

from gatekeeper import redirection
from gatekeeper.accounts import Account
from gatekeeper.admission import Application, admit
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.jobs import Jobs
from gatekeeper.managers import Managers
from gatekeeper.quotas import JobQuota
from gatekeeper.reactor import Reactor, in_thread
from gatekeeper.settings import Settings
from gatekeeper.store import Callback, Store, credential_id
from gram.attributes import Attributes
from gram.contacts import CallbackContact, JobContact
from gram.errors import Code, GramError
from gsi.credential import Credential
from jobmanager.job import Job
from jobmanager.protocol import Task
from rsl.tree import Request, relations

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUICK_RSL_LENGTH = 4096  # a longer request is read off the reactor


class Intake:
    def __init__(
        self,
        reactor: Reactor,
        site: Settings,
        store: Store,
        jobs: Jobs,
        managers: Managers,
        ports: ContactPorts,
        quota: JobQuota,
    ) -> None:
        self._reactor, self._site, self._store, self._jobs = reactor, site, store, jobs
        self._managers, self._ports, self._quota = managers, ports, quota
        self._one_long_request = DeferredLock()

    async def submit(
        self, application: Application, proxy: Credential, callback: Callback | None
    ) -> Job:
        """Returns once the job is on disk. A dry run that passes raises `Code.DRY_RUN`."""
        if callback:
            CallbackContact.parse(callback.url)
        if known := self._store.submitted_as(application.identity, application.submission_id):
            return known
        port = self._ports.port_for(application.identity, proxy)
        job_id = 10**14 + secrets.randbelow(9 * 10**14)  # JavaScript can count this far
        contact = JobContact(self._site.host, port, self._site.port, job_id)
        request = await self._evaluate(application, contact)
        if any(relation.name == "restart" for relation in relations(request)):
            return await self._restart(application, request, proxy, callback)
        check = partial(admit, application, request, self._site, contact, credential_id(proxy))
        admitted = await self._compute(application, check)
        if admitted.description.dry_run:
            async with self._managers.errand(Task.CHECK, admitted.job, admitted.rsl):
                raise GramError(Code.DRY_RUN, "it was a dry run; the request is good")
        return await self._add(admitted.job, admitted.rsl, proxy, callback)

    async def update_streams(self, job: Job, rsl: str, host_subject: str) -> None:
        account = Account(job.account, Path(job.home))
        application = Application(job.identity, account, job.service, rsl, host_subject)
        request = await self._evaluate(application, JobContact.parse(job.contact))
        if redirect := redirection.for_update(request):
            await self._jobs.redirect(job, redirect)

    async def _add(self, job: Job, rsl: str, proxy: Credential, callback: Callback | None) -> Job:
        if job.needs_slot:  # the others read output or clean up, which may be the cure
            self._check_disk()
        try:
            with self._quota.room_for(job):
                await self._store.add(job, rsl, proxy, callback)
        except sqlite3.IntegrityError:  # its twin was on its way to the disk
            if twin := self._store.submitted_as(job.identity, job.submission_id):
                return twin
            raise
        log.info("job %d: accepted from %s for %s", job.id, job.identity, job.service)
        return job

    def _check_disk(self) -> None:
        """What is left is for the jobs that we have already promised to run."""
        site = self._site
        for folder in [site.state_folder] if site.shared else [site.state_folder, site.jobs_folder]:
            disk = shutil.disk_usage(next(filter(Path.exists, [folder, *folder.parents])))
            if disk.free <= min(site.min_free_megabytes << 20, disk.total // 20):
                message = "the site's disk is full, so it takes no new jobs; tell its admin"
                raise GramError(Code.IO, message)

    async def _restart(
        self, application: Application, trial: Request, proxy: Credential, callback: Callback | None
    ) -> Job:
        job = self._job_to_restart(application.identity, Attributes(trial))
        # Again, now that we know which contact the variables should name.
        request = await self._evaluate(application, JobContact.parse(job.contact))
        keep = Attributes(request).flag("restart_contacts")
        redirect = redirection.for_restart(request)
        await self._jobs.restart(job, proxy, redirect, callback, keep_callbacks=keep)
        return job

    def _job_to_restart(self, identity: str, given: Attributes) -> Job:
        try:
            return self._jobs.owned_by(
                identity, JobContact.parse(given.text("restart") or "").second
            )
        except GramError as error:
            if error.code == Code.BAD_JOB_CONTACT:
                given.refuse("restart", "takes the contact of a job, as it was printed")
            if error.code == Code.UNKNOWN_JOB:
                raise GramError(Code.NOTHING_TO_RESTART, str(error)) from None
            raise

    async def _evaluate(self, application: Application, contact: JobContact) -> Request:
        return await self._compute(application, partial(application.evaluate, self._site, contact))

    async def _compute(self, application: Application, work: Callable[[], T]) -> T:
        if len(application.rsl) < _QUICK_RSL_LENGTH:
            return work()
        async with self._one_long_request:  # more threads would only starve the reactor
            return await in_thread(self._reactor, work)
