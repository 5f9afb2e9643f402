"""What a principal can do with the tasks of an array.

The store has only their counts. The rest is in the job's ledger, which a manager reads.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import Right
from gatekeeper.jobs.service import JobService, Transfer
from gatekeeper.net.connection import Connection
from gram.errors import Code, GramError
from gram.results import Results
from gram.tasks import TaskStatus
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action, Outcome

_REFRESH_SECONDS = 2.0  # After this, the client gets what a manager has read last.
_CHECK_SECONDS = 1.0
_CANCEL_SECONDS = 20.0  # on top of the grace period


@dataclass(frozen=True)
class TaskService:
    """The operations on tasks. Each checks the principal's right, and raises `GramError`."""

    jobs: JobService

    @asynccontextmanager
    async def _array(
        self, who: Principal, job_id: int, right: Right, *, is_urgent: bool = True
    ) -> AsyncIterator[Job]:
        """Pass the guard, and yield the job once a manager has read its tasks' latest outcomes."""
        async with self.jobs.guard.on_job(who, right, job_id) as job:
            if not job.is_array:
                raise GramError(Code.UNKNOWN_JOB, f"job {job.id} is not an array; it has no tasks")
            await self.jobs.managers.refresh_array(job_id, _REFRESH_SECONDS, is_urgent=is_urgent)
            yield self.jobs.store.job(job_id)

    async def _status(self, job: Job, index: int) -> TaskStatus:
        async with self.jobs.managers.action(Action.TASK_STATUS, job, index=index) as manager:
            if not isinstance(status := await manager.message(), TaskStatus):
                raise GramError(Code.SITE_FAULT)
            return replace(status, index=index)

    async def _await_end(
        self, job: Job, index: int, seconds: float, client: Connection | None = None
    ) -> tuple[Job, TaskStatus]:
        jobs, deadline = self.jobs, self.jobs.reactor.seconds() + seconds
        task = await self._status(job, index)
        while not task.has_ended and (left := deadline - jobs.reactor.seconds()) > 0:
            if jobs.store.job(job.id).sequence == job.sequence:
                await jobs.changes.wait(job.id, min(left, _CHECK_SECONDS), client)
            await jobs.managers.refresh_array(job.id, _REFRESH_SECONDS)
            if (latest := jobs.store.job(job.id)).sequence != job.sequence:
                job, task = latest, await self._status(latest, index)
        return job, task

    async def wait(
        self, who: Principal, job_id: int, index: int, seconds: float, client: Connection
    ) -> tuple[Job, TaskStatus]:
        """Return the array and the task's status, once the task has ended or the time is over."""
        async with self._array(who, job_id, Right.STATUS) as job:
            return await self._await_end(job, index, seconds, client)

    async def cancel(self, who: Principal, job_id: int, index: int) -> tuple[Job, TaskStatus]:
        async with self._array(who, job_id, Right.CANCEL) as job:
            async with self.jobs.managers.action(Action.CANCEL_TASK, job, index=index):
                pass
            await self.jobs.managers.refresh_array(job_id, _REFRESH_SECONDS, is_urgent=True)
            seconds = _CANCEL_SECONDS + self.jobs.settings.cancel_grace_seconds
            job, task = await self._await_end(self.jobs.store.job(job_id), index, seconds)
            if not task.has_ended:
                message = "the site has stored the request, but not yet carried it out"
                raise GramError(Code.CANCEL_FAILED, f"{message}; see the task's status")
            return job, task

    async def read(
        self, who: Principal, job_id: int, action: Action, send: Transfer, /, **options: object
    ) -> None:
        """Send a list of tasks, a task's output or files, or the results of the ended tasks."""
        is_bulk = action in (Action.TASKS, Action.TASK_RESULTS)
        async with self._array(who, job_id, Right.READ_FILES, is_urgent=not is_bulk) as job:
            if job.state.is_final and action is Action.TASK_RESULTS:
                await self.jobs.orders.await_clean_up(job)
            async with self.jobs.managers.action(action, job, None, **options) as manager:
                await send(manager)

    async def collect(self, who: Principal, job_id: int, /, **selection: object) -> Job:
        """Note that the owner has the results of some tasks, and delete those."""
        store, managers = self.jobs.store, self.jobs.managers
        async with self._array(who, job_id, Right.CHANGE_FILES, is_urgent=False):
            job = await store.change(job_id, controls.collect_some)
            async with managers.action(Action.COLLECT_TASKS, job, None, **selection) as manager:
                outcome = await manager.message()
            if job.state.is_final and outcome == Outcome():  # No unfetched results are left.
                await store.change(
                    job_id, partial(controls.collect, Results.FILES, True, time.time())
                )
            return store.job(job_id)
