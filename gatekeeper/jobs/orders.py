"""Orders, such as a cancel or a hold: storing one, and waiting until a manager carries it out."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from gatekeeper.config.settings import Settings
from gatekeeper.jobs.redirection import Redirect
from gatekeeper.managers.pool import Managers
from gatekeeper.net.waiters import Waiters
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from gsi.credential import Credential
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.record import Files

Edit = Callable[[Job], Job]
Condition = Callable[[Job], bool]

_TIMEOUT_SECONDS = 15.0


@dataclass(frozen=True)
class Orders:
    """The orders for jobs, which the caller must authorize. An order stays after a time-out."""

    settings: Settings
    store: Store
    changes: Waiters
    managers: Managers

    async def stop(self, job: Job, edit: Edit) -> None:
        """Store an `edit` that makes the job fail, and wait until the job has ended."""
        await self._store_and_wait(job, edit, lambda job: job.state.is_final, Code.CANCEL_FAILED)

    async def clean(self, job: Job) -> None:
        """Cancel a job and its subjobs, and wait until their files are deleted."""
        await self._store_and_wait(job, controls.clean, has_no_files, Code.CANCEL_FAILED)
        for subjob in job.subjobs:
            with suppress(NoSuchJob):
                await self.clean(self.store.job(subjob.id))

    async def send_to_scheduler(self, job: Job, edit: Edit, is_done: Condition = bool) -> Job:
        """Store an order that the job's scheduler may have to carry out, and may refuse."""
        controls.check_single(job)

        def has_outcome(job: Job) -> bool:
            return bool(job.status.order_error) or (not job.next_order and is_done(job))

        job = await self._store_and_wait(job, edit, has_outcome, Code.SIGNAL_FAILED)
        if job.status.order_error:
            raise GramError(Code.SIGNAL_FAILED, job.status.order_error)
        return job

    async def amend(self, job: Job, proxy: Credential | None, redirect: Redirect | None) -> None:
        """Give a job a new proxy or new destinations for its streams."""
        await self.store.amend(job.id, proxy, redirect)
        await self.await_amendments(job)

    async def await_amendments(self, job: Job) -> None:
        """Wait until a running job's amendments are applied. Other jobs cannot notice them."""
        await self.wait_until(job.id, lambda job: not (job.has_amendments and job.is_with_adapter))

    async def await_clean_up(self, job: Job) -> None:
        """Wait until the clean-up of an ended job has found out which results it has."""
        controls.check_ended(job)
        await self.wait_until(job.id, lambda job: not job.needs_manager)

    async def await_ends(self, jobs: Iterable[Job]) -> None:
        """Wait for jobs that are being stopped, with one time-out for them all."""
        now = self.changes.reactor.seconds
        deadline = now() + _TIMEOUT_SECONDS + self.settings.cancel_grace_seconds
        for job in jobs:
            if not (job.state.is_final or job.id in self.managers.unreachable_jobs):
                while not self.store.job(job.id).state.is_final and now() < deadline:
                    await self.changes.wait(job.id, deadline - now())

    async def wait_until(self, job_id: int, is_done: Condition, extra_seconds: float = 0) -> bool:
        """Wait until a job meets a condition. Return False if the wait times out."""
        now = self.changes.reactor.seconds
        job, deadline = self.store.job(job_id), now() + _TIMEOUT_SECONDS + extra_seconds
        while job is not None and not is_done(job):
            job = await self.changes.wait(job_id, deadline - now())
        return job is not None

    async def _store_and_wait(self, job: Job, edit: Edit, is_done: Condition, code: Code) -> Job:
        job = await self.store.change(job.id, edit)
        if is_done(job):
            return job
        is_unreachable = job.id in self.managers.unreachable_jobs
        grace = self.settings.cancel_grace_seconds
        if is_unreachable or not await self.wait_until(job.id, is_done, grace):
            message = "the site has stored the request, but not yet carried it out"
            raise GramError(code, f"{message}; see the job's status")
        return self.store.job(job.id)


def has_no_files(job: Job) -> bool:
    return job.status.files is Files.GONE
