"""What an owner can do with a job, whichever protocol asks. Refusals are `GramError`s."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial

from gatekeeper import commits, controls
from gatekeeper.callbacks import Callbacks
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.effects import Effects
from gatekeeper.manager_link import ManagerLink
from gatekeeper.managers import Managers
from gatekeeper.redirection import Redirect
from gatekeeper.settings import Settings
from gatekeeper.status import status_of
from gatekeeper.store import Callback, NoSuchJob, Store
from gram.contacts import CallbackContact
from gram.errors import Code, GramError
from gram.messages import OutputRequest, Status
from gram.states import Hold, State
from gsi.credential import Credential
from jobmanager.job import Files, Job
from jobmanager.protocol import Task

MAX_CALLBACKS = 64


class Jobs:
    def __init__(
        self,
        site: Settings,
        store: Store,
        effects: Effects,
        managers: Managers,
        callbacks: Callbacks,
        ports: ContactPorts,
    ) -> None:
        self._site, self._store, self._effects = site, store, effects
        self._managers, self._callbacks, self._ports = managers, callbacks, ports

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
        job = self.owned_by(job.identity, job.id)  # as it is now
        status = status_of(job, self._store.history(job.id))
        if job.id in self._managers.out_of_reach and not job.state.is_final:
            return replace(status, reason="the site cannot get at it just now; tell its admin")
        return status

    def output(self, job: Job, asked: OutputRequest) -> AbstractAsyncContextManager[ManagerLink]:
        """A link from which the kept output can be read, as tokens that end with an empty one."""
        return self._managers.errand(Task.OUTPUT, job, **vars(asked))

    # Ending and pausing

    async def cancel(self, job: Job) -> None:
        await self._order(job, controls.cancel, lambda job: job.state.is_final, Code.CANCEL_FAILED)

    async def clean(self, job: Job) -> None:
        """Cancel the job and delete its files. Its record stays."""
        await self._order(
            job, controls.discard, lambda job: job.files is Files.GONE, Code.CANCEL_FAILED
        )

    async def hold(self, job: Job, step: Hold) -> None:
        await self._store.change(job.id, partial(controls.hold, step))

    async def release(self, job: Job) -> None:
        await self._store.change(job.id, controls.release)

    async def suspend(self, job: Job) -> None:
        await self._order(job, controls.suspend, _is_as_wished, Code.SIGNAL_FAILED)

    async def resume(self, job: Job) -> None:
        await self._order(job, controls.resume, _is_as_wished, Code.SIGNAL_FAILED)

    async def _order(
        self, job: Job, edit: Callable[[Job], Job], is_done: Callable[[Job], bool], code: Code
    ) -> None:
        job = await self._store.change(job.id, edit)
        if is_done(job):
            return
        is_hopeless = job.id in self._managers.out_of_reach
        grace = self._site.cancel_grace_seconds
        if is_hopeless or not await self._effects.until(job.id, is_done, grace):
            message = "the site has stored that, but not yet carried it out; see the job's status"
            raise GramError(code, message)

    async def prioritize(self, job: Job, priority: int) -> None:
        await self._store.change(job.id, partial(replace, priority=priority))

    # Two-phase commit

    async def commit_start(self, job: Job) -> None:
        await self._store.change(job.id, commits.commit_start)

    async def commit_end(self, job: Job) -> None:
        await self._store.change(job.id, commits.commit_end)

    async def extend_commit(self, job: Job, seconds: int) -> None:
        await self._store.change(job.id, partial(commits.extend, seconds))

    # Clients that come and go

    async def register(self, job: Job, callback: Callback) -> None:
        self._check_room_for(job, callback)
        await self._store.add_callback(job.id, callback)

    async def unregister(self, job: Job, url: str) -> None:
        if not await self._store.remove_callback(job.id, url):
            raise GramError(Code.UNKNOWN_CALLBACK)
        # With nobody left to hear of the end, nobody will commit it.
        if job.state.is_final and job.commit_by and not self._store.callback_urls(job.id):
            await self.commit_end(job)

    async def renew(self, job: Job, proxy: Credential) -> None:
        self._ports.port_for(job.identity, proxy)
        await self._store.amend(job.id, proxy)
        await self._effects.until(job.id, _is_amended)

    async def redirect(self, job: Job, redirect: Redirect) -> None:
        await self._store.amend(job.id, redirect=redirect)
        await self._effects.until(job.id, _is_amended)

    async def detach(self, job: Job) -> None:
        """GRAM's "stop the manager": the job runs on, but sends nothing until a restart."""
        if not job.state.is_final:
            await self._store.change(job.id, partial(replace, is_detached=True))
            self._callbacks.tell_of_detachment(job)

    async def restart(
        self,
        job: Job,
        proxy: Credential,
        redirect: Redirect | None,
        callback: Callback | None,
        *,
        keep_callbacks: bool,
    ) -> None:
        """Each step can be repeated, so a client whose answer is lost just asks again."""
        if callback and keep_callbacks:
            self._check_room_for(job, callback)
        await self._store.amend(job.id, proxy, redirect)
        await self._store.take_over_callbacks(job.id, callback, keep_others=keep_callbacks)
        await self._store.change(job.id, partial(replace, is_detached=False))
        self._callbacks.observe(job)
        await self._effects.until(job.id, _is_amended)

    def _check_room_for(self, job: Job, callback: Callback) -> None:
        CallbackContact.parse(callback.url)
        if len({*self._store.callback_urls(job.id), callback.url}) > MAX_CALLBACKS:
            message = f"the job has {MAX_CALLBACKS} callbacks already; unregister one"
            raise GramError(Code.CALLBACK_REFUSED, message)


def _is_as_wished(job: Job) -> bool:
    return not job.is_with_adapter or job.wants_suspension == (job.state is State.SUSPENDED)


def _is_amended(job: Job) -> bool:
    """Only a running program could tell the difference."""
    return not job.has_amendments or not job.is_with_adapter
