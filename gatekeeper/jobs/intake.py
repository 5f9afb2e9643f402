"""The requests that are written in RSL: a new job, a restart, and an update of a job's streams."""

import logging
import secrets
import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from twisted.internet.defer import DeferredLock

from duroc.request import split
from gass.storage_token import StorageToken
from gatekeeper.auth.host_credential import HostCredential
from gatekeeper.auth.principal import Principal
from gatekeeper.config.applications import check_confined_redirection
from gatekeeper.config.drains import DISK_IS_FULL, STORE_IS_UNUSABLE, refusal_reason
from gatekeeper.config.settings import Settings
from gatekeeper.jobs import redirection
from gatekeeper.jobs.admission import Admitted, SubmitRequest, admit, new_contact
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.group_admission import admit_subjobs, as_subjob, group_job
from gatekeeper.jobs.guard import Guard
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.ssh_homes import SshHomes
from gatekeeper.jobs.staging_rules import check_callback, check_fit_for_storage, check_urls
from gatekeeper.launcher.accounts import Account
from gatekeeper.net.reactor import Reactor, in_thread
from gatekeeper.scheduling.quotas import JobQuota
from gatekeeper.store.callback_rows import Callback
from gatekeeper.store.store import Store
from gram.attributes import Attributes
from gram.contacts import CallbackContact, JobContact
from gram.description import describe_redirection
from gram.errors import Code, GramError, NotSubmitted
from gram.file_attributes import FileAttributes
from gram.locations import is_url
from jobmanager.model import controls
from jobmanager.model.job import PARENT_VARIABLE, Job
from jobmanager.model.protocol import Action
from rsl.errors import quoted
from rsl.parser import parse
from rsl.tree import Boolean, Request, assignment, is_multi, relations, sequence

log = logging.getLogger(__name__)

T = TypeVar("T")

_QUICK_RSL_LENGTH = 4096  # A longer request is processed in a thread.

_Subjobs = list[tuple[Job, str]]  # each with its evaluated RSL


@dataclass(frozen=True)
class Intake:
    """The handler of RSL requests. The job service calls it after it has checked the principal."""

    _reactor: Reactor
    _settings: Settings
    _store: Store
    _guard: Guard
    _orders: Orders
    _callbacks: Callbacks
    _ports: ContactPorts
    _quota: JobQuota
    _host: HostCredential
    _ssh_homes: SshHomes
    _thread_lock: DeferredLock = field(default_factory=DeferredLock)

    async def submit(
        self,
        principal: Principal,
        account: Account,
        service: str,
        rsl: str,
        submission_id: str | None,
        callback: Callback | None,
    ) -> Job:
        """Return the job once it is on disk. A dry run that passes raises `Code.DRY_RUN`."""
        settings, identity, proxy = self._settings, principal.identity, principal.credential
        if callback:
            check_callback(settings, CallbackContact.parse(callback.url))
        if existing := self._store.submitted_as(identity, submission_id):
            return existing
        # Only stock clients need the owner's own port, and that port must show the owner's proxy.
        port = self._ports.port_for(identity, proxy) if proxy else settings.port
        subject, contact = self._host.subject, new_contact(settings, port)
        submission = SubmitRequest(
            settings, identity, account, service, rsl, subject, contact, submission_id
        )
        tree, token = await self._compute(rsl, submission.parse), principal.storage_token
        if token:
            check_fit_for_storage(token, settings)
        submission = replace(submission, tree=tree, storage_token=token)
        submission = await self._with_ssh_homes(submission)
        if is_multi(submission.parse()):
            job, subjobs = await self._admit_group(submission)
            evaluated = ""  # A group has no RSL of its own.
        else:
            request = await self._compute(rsl, submission.evaluate)
            if any(relation.name == "restart" for relation in relations(request)):
                job = self._job_to_restart(identity, Attributes(request))
                return await self._restart(job, submission, principal, callback)
            admitted = await self._compute(rsl, partial(admit, submission, request))
            admitted = self._with_dependencies(admitted)
            if admitted.description.dry_run:
                await self._dry_run([admitted])
            job, evaluated, subjobs = admitted.job, admitted.rsl, []
        self._check_open(job, subjobs)
        try:
            with self._quota.reserve(job, 1 + len(subjobs)):
                await self._guard.authorizer.confirm(principal.caller, account.name)
                await self._store.add(
                    *(job, evaluated, rsl, proxy, callback, subjobs),
                    caller=principal.caller,
                    storage_token=token,
                )
        except sqlite3.IntegrityError:  # The same submission was being stored at the same time.
            if existing := self._store.submitted_as(identity, submission_id):
                return existing
            raise
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise
            raise NotSubmitted(Code.IO, DISK_IS_FULL) from None
        log.info("job %d: accepted from %s for %s", job.id, identity, job.spec.service)
        return job

    async def _with_ssh_homes(self, submission: SubmitRequest) -> SubmitRequest:
        """Add the account's home on each SSH host on which the request's jobs may run."""
        services, request = self._settings.services, submission.parse()
        if not any(service.ssh for service in services.values()):
            return submission
        names_service = is_multi(request) or any(
            r.name == "application" for r in relations(request)
        )
        names = services if names_service else [submission.service]
        homes = await self._ssh_homes.find(submission.identity, submission.account, names)
        return replace(submission, ssh_homes=homes)

    async def _admit_group(self, submission: SubmitRequest) -> tuple[Job, _Subjobs]:
        # Even a short text can be much work, because each subjob repeats the shared attributes.
        multi = await self._in_thread(split, submission.parse())
        results = await self._in_thread(admit_subjobs, submission, multi, self._host.has_name)
        admitted = {subjob: self._with_dependencies(result) for subjob, result in results.items()}
        if multi.whole.flag("dry_run"):
            await self._dry_run(admitted.values())
        group = group_job(submission, multi, admitted)
        return group, [(as_subjob(subjob.job, group), subjob.rsl) for subjob in admitted.values()]

    async def _dry_run(self, jobs: Iterable[Admitted]) -> NoReturn:
        for admitted in jobs:
            async with self._orders.managers.action(Action.CHECK, admitted.job, admitted.rsl):
                pass
        raise GramError(Code.DRY_RUN, "the dry run passed; the request is valid")

    async def update_streams(self, job: Job, rsl: str) -> None:
        """Give a job's streams the new destinations that `rsl` names."""
        spec, subject = job.spec, self._host.subject
        account, contact = Account(spec.account, Path(spec.home)), JobContact.parse(spec.contact)
        update = SubmitRequest(
            self._settings, spec.identity, account, spec.service, rsl, subject, contact
        )
        update = replace(update, ssh_homes={spec.service: Path(spec.home)})
        request = await self._compute(rsl, update.evaluate)
        if redirect := redirection.for_update(request):
            self._check_destinations(job, request)
            await self._orders.amend(job, None, redirect)

    async def add_output(self, job: Job, path: str, url: str) -> None:
        if not is_url(url):
            hint = "give one such as https://host/path, or fetch the file with `gramway get`"
            raise GramError(Code.BAD_FILE_STAGE_OUT, f"{quoted(url)} is not a URL; {hint}")
        relation = assignment("file_stage_out", sequence(path, url))
        self._check_destinations(job, Boolean("&", (relation,)))
        redirect = redirection.for_more_output(relation, self._settings.max_expanded_bytes)
        await self._store.amend(job.id, redirect=redirect, first=controls.add_output)

    async def check_new_token(self, job: Job, token: str) -> None:
        """Refuse a new storage token that the servers of the job's old one would not be shown."""
        check_fit_for_storage(token, self._settings)
        old = StorageToken(self._store.storage_token(job)).audience_servers
        if old and set(old).isdisjoint(StorageToken(token).audience_servers) and not job.is_group:
            rsl = self._store.request(job.id)[0]
            request = await self._compute(rsl, partial(parse, rsl, len(rsl)))
            if all(relation.name != "storagehosts" for relation in relations(request)):
                problem = f"the job's token is for {old[0]}, but the new one is not"
                raise GramError(Code.BAD_OTHER_ATTRIBUTE, f"{problem}; get one for that audience")

    def _check_destinations(self, job: Job, request: Request) -> None:
        """Refuse new destinations of output that the site's rules do not allow."""
        self._settings.check_confinement(job)
        controls.check_single(job)
        # A random directory is enough for the check, since only a relative path can be inside it.
        attributes, directory = Attributes(request), Path("/", secrets.token_hex(8))
        description = describe_redirection(attributes, Path("/"), directory)
        check_urls(attributes, description, self._settings, is_confined=job.spec.is_confined)
        if job.spec.is_confined:
            check_confined_redirection(attributes, description, directory)

    def _with_dependencies(self, admitted: Admitted) -> Admitted:
        """Look up the jobs that a new job must wait for, and add their full ids to it."""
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
        if job is admitted.job:
            return admitted
        if self._settings.ssh_address:
            ids = [*job.control.depends_on, *job.control.runs_after]
            parents = {str(parent): self._directory_of(parent) for parent in ids}
            job = replace(job, spec=replace(job.spec, parents=parents))
            self._check_parent_directories(admitted, parents)
        return replace(admitted, job=job)

    def _check_parent_directories(self, admitted: Admitted, directories: dict[str, str]) -> None:
        """Refuse a job whose request mentions its parent's directory, if that is gone."""
        description = admitted.description
        texts = description.script or "", *description.arguments, *description.setup
        for parent_id, directory in directories.items():
            parent = self._store.job(int(parent_id))
            is_gone = directory == parent.spec.directory and parent.has_lost_directory
            if is_gone and any(PARENT_VARIABLE in text for text in texts):
                raise GramError(
                    Code.NO_DIRECTORY,
                    f"the job uses ${PARENT_VARIABLE}, but the directory of job {parent_id} was "
                    "removed when it had no more results to fetch; send the files with --in",
                )

    def _directory_of(self, job_id: int) -> str:
        job, rsl = self._store.job(job_id), self._store.request(job_id)[0]
        home = Path(job.spec.home)
        if job.is_group:
            return str(home)
        return str(FileAttributes(Attributes(parse(rsl, len(rsl))), home, home).directory)

    def _check_open(self, job: Job, subjobs: _Subjobs) -> None:
        """Refuse a job if its service is drained, the disk is full or the store is unusable."""
        if job.spec.is_helper:  # It reads output or cleans up, which may free disk space.
            return
        for service in {subjob.spec.service for subjob, _ in subjobs} or [job.spec.service]:
            if reason := refusal_reason(self._settings, service, self._store.maintenance.error()):
                code = Code.IO if reason in (DISK_IS_FULL, STORE_IS_UNUSABLE) else Code.NOT_NOW
                raise NotSubmitted(code, reason)

    async def _restart(
        self, job: Job, restart: SubmitRequest, principal: Principal, callback: Callback | None
    ) -> Job:
        """Do GRAM's restart: attach a client to an existing job, with a new proxy and streams."""
        await self._guard.authorizer.check_may_act_as(principal.caller, job.spec.account)
        # Evaluate the request again, so that its variables name the existing job's contact.
        restart = replace(restart, contact=JobContact.parse(job.spec.contact))
        request = await self._compute(restart.rsl, restart.evaluate)
        keep = Attributes(request).flag("restart_contacts")
        redirect = redirection.for_restart(request)
        self._check_destinations(job, request)
        if callback and keep:
            self._callbacks.check_can_add(job, callback)
        # Each of these steps can be repeated, so a client can retry if the reply is lost.
        await self._store.amend(
            job.id, principal.credential, redirect, storage_token=restart.storage_token
        )
        await self._store.callbacks.restart(job.id, callback, keep_others=keep)
        await self._store.change(job.id, lambda job: job.with_control(is_detached=False))
        self._callbacks.observe(job)
        await self._orders.await_amendments(job)
        return job

    def _job_to_restart(self, identity: str, attributes: Attributes) -> Job:
        try:
            contact = JobContact.parse(attributes.text("restart") or "")
            return self._guard.owned_job(identity, contact.job_id)
        except GramError as error:
            if error.code == Code.BAD_JOB_CONTACT:
                attributes.refuse("restart", "takes the contact of a job, as it was printed")
            if error.code == Code.UNKNOWN_JOB:
                raise GramError(Code.NOTHING_TO_RESTART, str(error)) from None
            raise

    async def _compute(self, rsl: str, work: Callable[[], T]) -> T:
        """Do `work` on a request: at once if the RSL is short, and otherwise in a thread."""
        return work() if len(rsl) < _QUICK_RSL_LENGTH else await self._in_thread(work)

    async def _in_thread(self, work: Callable[..., T], *args: object) -> T:
        async with self._thread_lock:  # More threads would only slow the reactor down.
            return await in_thread(self._reactor, partial(work, *args))
