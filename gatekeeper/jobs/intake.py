"""Requests that come as RSL: a new job, a restart, and an update of a job's streams."""

import logging
import secrets
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from twisted.internet.defer import DeferredLock

from duroc.request import MultiRequest, SubjobRequest, split
from gatekeeper.auth.host_credential import Host
from gatekeeper.config.applications import check_confined_redirection
from gatekeeper.config.drains import DISK_IS_FULL, STORE_IS_UNUSABLE, refusal_reason
from gatekeeper.config.settings import Settings
from gatekeeper.jobs import redirection
from gatekeeper.jobs.admission import Admitted, SubmitRequest, admit_anywhere
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.group_admission import admit_subjobs, as_group
from gatekeeper.jobs.guard import Guard
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.staging_rules import check_callback, check_urls
from gatekeeper.launcher.accounts import Account
from gatekeeper.net.reactor import Reactor, in_thread
from gatekeeper.scheduling.quotas import JobQuota
from gatekeeper.store.store import Callback, Store
from gram.attributes import Attributes
from gram.contacts import CallbackContact, JobContact
from gram.description import describe_redirection
from gram.errors import Code, GramError, NotSubmitted
from gram.locations import is_url
from gsi.credential import Credential
from jobmanager.model import controls
from jobmanager.model.job import ID_DIGITS, Job
from jobmanager.model.protocol import Task
from rsl.errors import quoted
from rsl.tree import Boolean, Request, assignment, is_multi, relations, sequence

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUICK_RSL_LENGTH = 4096  # a longer request is read off the reactor


@dataclass(frozen=True)
class Intake:
    """The job service calls it once the principal has been checked."""

    _reactor: Reactor
    _site: Settings
    _store: Store
    _guard: Guard
    _orders: Orders
    _callbacks: Callbacks
    _ports: ContactPorts
    _quota: JobQuota
    _host: Host
    _one_long_request: DeferredLock = field(default_factory=DeferredLock)

    def request(
        self, identity: str, account: Account, service: str, rsl: str, submission_id: str | None
    ) -> SubmitRequest:
        return SubmitRequest(identity, account, service, rsl, self._host.subject, submission_id)

    async def submit(
        self, petition: SubmitRequest, proxy: Credential | None, callback: Callback | None
    ) -> Job:
        """Returns once the job is on disk. A dry run that passes raises `Code.DRY_RUN`."""
        if callback:
            check_callback(self._site, CallbackContact.parse(callback.url))
        if known := self._store.submitted_as(petition.identity, petition.submission_id):
            return known
        # Only stock clients need a port of the owner's, and it must present the owner's proxy.
        port = self._ports.port_for(petition.identity, proxy) if proxy else self._site.port
        contact = self._new_contact(port)
        parsed = await self._compute(petition, partial(petition.parsed, self._site))
        petition = replace(petition, request=parsed)
        if is_multi(parsed):
            return await self._submit_group(petition, contact, proxy, callback)
        request = await self._evaluate(petition, contact)
        if any(relation.name == "restart" for relation in relations(request)):
            return await self._restart(petition, request, proxy, callback)
        check = partial(admit_anywhere, petition, request, self._site, contact)
        admitted = self._with_awaited_jobs(await self._compute(petition, check))
        if admitted.description.dry_run:
            await self._dry_run([admitted])
        return await self._add(admitted.job, admitted.rsl, petition.rsl, proxy, callback)

    async def _submit_group(
        self,
        petition: SubmitRequest,
        contact: JobContact,
        proxy: Credential | None,
        callback: Callback | None,
    ) -> Job:
        def admit(site: Settings, subjob: SubmitRequest) -> Admitted:
            own = self._new_contact(contact.port)
            return admit_anywhere(subjob, subjob.evaluate(site, own), site, own)

        def admit_all() -> tuple[MultiRequest, dict[SubjobRequest, Admitted]]:
            multi = split(petition.parsed(self._site))
            return multi, admit_subjobs(petition, multi, self._site, admit, self._host.has_name)

        async with self._one_long_request:  # however short its text, each subjob has all of it
            multi, admitted = await in_thread(self._reactor, admit_all)
        admitted = {subjob: self._with_awaited_jobs(each) for subjob, each in admitted.items()}
        if multi.whole.flag("dry_run"):
            await self._dry_run(admitted.values())
        group, subjobs = as_group(petition, multi, admitted, contact)
        texts = (each.rsl for each in admitted.values())
        return await self._add(
            group, "", petition.rsl, proxy, callback, list(zip(subjobs, texts, strict=True))
        )

    def _new_contact(self, port: int) -> JobContact:
        job_id = 10 ** (ID_DIGITS - 1) + secrets.randbelow(9 * 10 ** (ID_DIGITS - 1))
        return JobContact(self._site.host, port, self._site.port, job_id)

    async def _dry_run(self, jobs: Iterable[Admitted]) -> NoReturn:
        for each in jobs:
            async with self._orders.managers.task(Task.CHECK, each.job, each.rsl):
                pass
        raise GramError(Code.DRY_RUN, "it was a dry run; the request is good")

    async def update_streams(self, job: Job, rsl: str) -> None:
        account = Account(job.spec.account, Path(job.spec.home))
        petition = self.request(job.spec.identity, account, job.spec.service, rsl, None)
        request = await self._evaluate(petition, JobContact.parse(job.spec.contact))
        if redirect := redirection.for_update(request):
            self._check_places(job, request)
            await self._orders.amend(job, None, redirect)

    async def add_output(self, job: Job, path: str, url: str) -> None:
        if not is_url(url):
            cure = "give one such as https://host/path, or fetch the file with `gramway get`"
            raise GramError(Code.BAD_FILE_STAGE_OUT, f"{quoted(url)} is no URL; {cure}")
        relation = assignment("file_stage_out", sequence(path, url))
        self._check_places(job, Boolean("&", (relation,)))
        redirect = redirection.for_more_output(relation, self._site.max_expanded_bytes)
        await self._store.amend(job.id, redirect=redirect, first=controls.add_output)

    def _check_places(self, job: Job, request: Request) -> None:
        """Any directory will do, since only a path that is relative can lie inside it."""
        self._site.check_confinement(job)
        controls.check_single(job)
        given, directory = Attributes(request), Path("/", secrets.token_hex(8))
        asked = describe_redirection(given, Path("/"), directory)
        check_urls(given, asked, self._site, is_confined=job.spec.is_confined)
        if job.spec.is_confined:
            check_confined_redirection(given, asked, directory)

    def _with_awaited_jobs(self, admitted: Admitted) -> Admitted:
        """Look up the jobs that it must wait for, and store their full ids with it."""
        job = admitted.job
        for name in ("depends_on", "runs_after"):
            ids = []
            for digits in getattr(admitted.description, name):
                try:
                    ids.append(self._guard.named_job(job.spec.identity, digits).id)
                except GramError as error:
                    admitted.attributes.refuse(name, f"names the job {digits}, but {error}")
            if ids:
                job = job.with_control(**{name: tuple(ids)})  # type: ignore[arg-type]
        return admitted if job is admitted.job else replace(admitted, job=job)

    async def _add(
        self,
        job: Job,
        rsl: str,
        original: str,
        proxy: Credential | None,
        callback: Callback | None,
        subjobs: Sequence[tuple[Job, str]] = (),
    ) -> Job:
        if not job.spec.is_helper:  # those read output or clean up, which may be the cure
            for service in {each.spec.service for each, _ in subjobs} or [job.spec.service]:
                if obstacle := refusal_reason(self._site, service, self._store.fault()):
                    code = (
                        Code.IO if obstacle in (DISK_IS_FULL, STORE_IS_UNUSABLE) else Code.NOT_NOW
                    )
                    raise NotSubmitted(code, obstacle)
        try:
            with self._quota.room_for(job, 1 + len(subjobs)):
                await self._store.add(job, rsl, original, proxy, callback, subjobs)
        except sqlite3.IntegrityError:  # its twin was on its way to the disk
            if twin := self._store.submitted_as(job.spec.identity, job.spec.submission_id):
                return twin
            raise
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            raise NotSubmitted(Code.IO, DISK_IS_FULL) from None
        log.info("job %d: accepted from %s for %s", job.id, job.spec.identity, job.spec.service)
        return job

    async def _restart(
        self,
        petition: SubmitRequest,
        trial: Request,
        proxy: Credential | None,
        callback: Callback | None,
    ) -> Job:
        job = self._job_to_restart(petition.identity, Attributes(trial))
        await self._guard.authorizer.check_may_act_as(job.spec.identity, job.spec.account)
        # Again, now that we know which contact the variables should name.
        request = await self._evaluate(petition, JobContact.parse(job.spec.contact))
        keep = Attributes(request).flag("restart_contacts")
        redirect = redirection.for_restart(request)
        self._check_places(job, request)
        if callback and keep:
            self._callbacks.check_room(job, callback)
        # Each of these steps can be repeated, so a client whose reply is lost just asks again.
        await self._store.amend(job.id, proxy, redirect)
        await self._store.take_over_callbacks(job.id, callback, keep_others=keep)
        await self._store.change(job.id, lambda job: job.with_control(is_detached=False))
        self._callbacks.observe(job)
        await self._orders.await_amendments(job)
        return job

    def _job_to_restart(self, identity: str, given: Attributes) -> Job:
        try:
            return self._guard.owned_job(
                identity, JobContact.parse(given.text("restart") or "").job_id
            )
        except GramError as error:
            if error.code == Code.BAD_JOB_CONTACT:
                given.refuse("restart", "takes the contact of a job, as it was printed")
            if error.code == Code.UNKNOWN_JOB:
                raise GramError(Code.NOTHING_TO_RESTART, str(error)) from None
            raise

    async def _evaluate(self, petition: SubmitRequest, contact: JobContact) -> Request:
        return await self._compute(petition, partial(petition.evaluate, self._site, contact))

    async def _compute(self, petition: SubmitRequest, work: Callable[[], T]) -> T:
        if len(petition.rsl) < _QUICK_RSL_LENGTH:
            return work()
        async with self._one_long_request:  # more threads would only starve the reactor
            return await in_thread(self._reactor, work)
