"""The job service: everything that a principal can do with jobs, whichever face they use.

Each operation checks the principal's right and writes the audit log itself, through the `Guard`.
It raises `GramError` if it is refused or fails.
"""

import secrets
import sqlite3
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, ParamSpec

from twisted.internet.defer import gatherResults

from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import Right
from gatekeeper.coallocation.leases import Leases
from gatekeeper.config.settings import Settings
from gatekeeper.jobs import commits
from gatekeeper.jobs.admission import placeholder_job
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.guard import Guard, check_right
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.views import JobViews
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.managers.pool import Managers
from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, start_in_turns
from gatekeeper.net.waiters import Waiters
from gatekeeper.polling.progress_poller import FRESH_SECONDS, ProgressPoller
from gatekeeper.store.callback_rows import Callback
from gatekeeper.store.errors import as_gram_errors
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Position, Store
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import OutputRequest
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import World
from gsi.credential import Credential
from jobmanager.model import controls
from jobmanager.model.copying import replace
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Action
from jobmanager.model.reports import Report

P = ParamSpec("P")

# The face's part of an action: it passes bytes between its client and a manager.
# One that sends to the client returns the number of bytes.
Transfer = Callable[[ManagerLink], Awaitable[Any]]

_Method = Callable[Concatenate["JobService", Job, P], Awaitable[None]]
_Operation = Callable[Concatenate["JobService", Principal, int, P], Coroutine[Any, Any, Job]]

CHANGES_AT_ONCE = 100


def _needs(right: Right) -> Callable[[_Method[P]], _Operation[P]]:
    """Turn `method(job, ...)` into the operation `method(principal, job_id, ...)`.

    The operation passes the guard first, and returns the job as it is afterwards.
    """

    def decorate(method: _Method[P]) -> _Operation[P]:
        async def operation(
            self: "JobService", who: Principal, job_id: int, /, *args: P.args, **kwargs: P.kwargs
        ) -> Job:
            async with self.guard.on_job(who, right, job_id) as job:
                await method(self, job, *args, **kwargs)
                return self.store.job(job_id)

        return operation

    return decorate


@dataclass(frozen=True)
class JobService:
    reactor: Reactor
    settings: Settings
    store: Store
    guard: Guard
    intake: Intake
    orders: Orders
    managers: Managers
    progress: ProgressPoller
    changes: Waiters  # by job id, and by identity
    callbacks: Callbacks
    ports: ContactPorts
    leases: Leases
    views: JobViews

    # Submitting

    async def submit(
        self,
        principal: Principal,
        service: str,
        rsl: str,
        submission_id: str | None,
        callback: Callback | None = None,
    ) -> Job:
        """Store a new job, or return the one that has this submission id already."""
        async with self.guard.on_account(principal, Right.SUBMIT) as account:
            service = self.settings.service_named(service)
            job = await self.intake.submit(
                principal, account, service, rsl, submission_id, callback
            )
            principal.audit_entry.job = job.id
            return job

    @_needs(Right.CONTROL)
    async def commit_start(self, job: Job) -> None:
        await self.store.change(job.id, commits.commit_start)

    @_needs(Right.CONTROL)
    async def extend_commit(self, job: Job, seconds: int) -> None:
        await self.store.change(job.id, partial(commits.extend, seconds))

    @_needs(Right.FOLLOW)
    async def commit_end(self, job: Job) -> None:
        await self.store.change(job.id, commits.commit_end)

    # Following

    @_needs(Right.STATUS)
    async def status(self, job: Job, *, with_progress: bool = False) -> None:
        if with_progress:
            await self.progress.refresh(job.spec.identity, job.id)

    @_needs(Right.STATUS)
    async def wait(
        self,
        job: Job,
        client: Connection,
        seconds: float,
        after: int | None,
        *,
        only_notable: bool,
        with_progress: bool,
    ) -> None:
        """Wait until a job has ended, or has changed since the sequence number `after`."""
        deadline = self.reactor.seconds() + seconds
        while True:
            if with_progress:
                await self.progress.refresh(job.spec.identity, job.id)
            job, left = self.store.job(job.id), deadline - self.reactor.seconds()
            has_changed = job.state.is_final or (after is not None and job.sequence > after)
            has_changed &= not only_notable or job.is_notable or job.control.is_detached
            # After a restart, the output of a job that has ended may be on its way to a new place.
            if left <= 0 or (has_changed and not (job.state.is_final and job.has_amendments)):
                return
            timeout = min(left, FRESH_SECONDS) if with_progress else left
            await self.changes.wait(job.id, timeout, client)

    async def list_jobs(self, principal: Principal, *args: Any, **filters: Any) -> list[Job]:
        """Return the principal's jobs. The other arguments are those of `Store.list_jobs`."""
        async with self.guard.on_site(principal, Right.FOLLOW):
            await self.progress.refresh(principal.identity)
            return self.store.list_jobs(principal.identity, *args, **filters)

    async def changed_jobs(
        self, principal: Principal, job_id: int | None, after: int | None, seconds: float
    ) -> tuple[list[Job], int]:
        """Wait up to `seconds` for changes since a cursor. Return the jobs and the next cursor."""
        guard, identity, deadline = self.guard, principal.identity, self.reactor.seconds() + seconds
        if after is None:
            after = 0 if job_id else self.store.latest_sequence
        right = Right.FOLLOW
        async with (
            guard.on_job(principal, right, job_id) if job_id else guard.on_site(principal, right)
        ):
            while True:
                await self.progress.refresh(identity, job_id)
                jobs = self.store.changed_since(identity, after, job_id, CHANGES_AT_ONCE)
                left = deadline - self.reactor.seconds()
                if jobs or left <= 0:
                    return jobs, jobs[-1].sequence if jobs else after
                if self.progress.has_running(identity, job_id):
                    left = min(left, FRESH_SECONDS)
                await self.changes.wait(job_id or identity, left, principal.connection)

    async def original_request(self, principal: Principal, job_id: int) -> str:
        async with self.guard.on_job(principal, Right.FOLLOW, job_id):
            return self.store.original_request(job_id)

    @_needs(Right.FOLLOW)
    async def register(self, job: Job, callback: Callback) -> None:
        self.callbacks.check_can_add(job, callback)
        await self.store.callbacks.add(job.id, callback)

    @_needs(Right.FOLLOW)
    async def unregister(self, job: Job, url: str) -> None:
        if not await self.store.callbacks.remove(job.id, url):
            raise GramError(Code.UNKNOWN_CALLBACK)
        # If no callback is left, no client will commit the job's end.
        awaits_commit = job.state.is_final and job.control.commit_deadline
        if awaits_commit and not self.store.callbacks.urls(job.id):
            await self.store.change(job.id, commits.commit_end)

    @_needs(Right.FOLLOW)
    async def check_stream_sizes(self, job: Job, *sizes: int) -> None:
        controls.check_stream_sizes(job, *sizes)

    # Controlling

    @_needs(Right.CANCEL)
    async def cancel(self, job: Job) -> None:
        await self.orders.stop(job, controls.cancel)

    async def cancel_many(
        self, principal: Principal, before: Position | None, limit: int
    ) -> tuple[list[str], Position | None]:
        """Cancel the principal's newest unfinished jobs. If no older ones are left, wait for them.

        Return the contacts of the cancelled jobs, and the position from which to go on.
        A job that may not be cancelled is left out, and `cancel` gives the reason.
        """

        async def store_cancel(job_id: int) -> Job | None:
            # Each job has its own line in the audit log.
            entry = replace(principal.audit_entry, action="cancel", is_recorded=False)
            own = replace(principal, audit_entry=entry)
            with suppress(GramError):
                async with self.guard.on_job(own, Right.CANCEL, job_id):
                    return await self.store.change(job_id, controls.cancel)
            return None

        # A job's own proxy may cancel a job that it knows, but may not find the owner's others.
        with self.guard.audit.recording(principal.audit_entry):
            check_right(principal, Right.CANCEL)
            self.guard.check_site(principal, Right.FOLLOW)
        with as_gram_errors():
            positions = self.store.unfinished_jobs(principal.identity, before, limit + 1)
            cancels = (store_cancel(job_id) for _, job_id in positions[:limit])
            stored = await gatherResults(await start_in_turns(self.reactor, cancels))
            jobs = [job for job in stored if job and job.status.failure_code]
            last = positions[limit - 1] if positions[limit:] else None
            if not last:
                await self.orders.await_ends(jobs)
        return [job.spec.contact for job in jobs], last

    @_needs(Right.CLEAN)
    async def clean(self, job: Job) -> None:
        await self.orders.clean(job)

    @_needs(Right.CONTROL)
    async def hold(self, job: Job, step: Hold) -> None:
        job = await self.orders.send_to_scheduler(job, partial(controls.hold, step))
        if step is Hold.START and job.status.started_at and job.state is not State.PENDING:
            hint = "`gramway suspend` stops a running job"
            raise GramError(Code.NOT_NOW, f"the job started before it could be held; {hint}")

    @_needs(Right.CONTROL)
    async def release(self, job: Job) -> None:
        await self.orders.send_to_scheduler(job, controls.release)

    @_needs(Right.CONTROL)
    async def suspend(self, job: Job) -> None:
        await self.orders.send_to_scheduler(job, controls.suspend, _is_suspended_as_wanted)

    @_needs(Right.CONTROL)
    async def resume(self, job: Job) -> None:
        await self.orders.send_to_scheduler(job, controls.resume, _is_suspended_as_wanted)

    @_needs(Right.CONTROL)
    async def prioritize(self, job: Job, priority: int) -> None:
        application = self.settings.applications.get(job.spec.application)
        if job.spec.is_confined and not (application and application.allows("priority")):
            raise GramError(Code.NOT_THE_OWNER, "you may not set a priority; ask the site's admin")
        policy = application.policy if application else self.settings.policies.get(job.spec.service)
        if policy:
            policy.check_priority(priority)
        await self.orders.send_to_scheduler(job, partial(controls.prioritize, priority))

    @_needs(Right.CONTROL)
    async def renew(self, job: Job, receive_proxy: Callable[[], Awaitable[Credential]]) -> None:
        """Give a job and its subjobs a new proxy."""
        proxy = await receive_proxy()
        self.ports.port_for(job.spec.identity, proxy)
        for subjob in job.subjobs:
            with suppress(NoSuchJob):
                await self.store.amend(subjob.id, proxy)
        await self.orders.amend(job, proxy, None)

    @_needs(Right.CHANGE_FILES)
    async def renew_storage_token(self, job: Job, token: str) -> None:
        """Give a job and its subjobs a new token for storage."""
        if job.state.is_final and not (job.has_unsent_results or job.subjobs):
            raise GramError(Code.NOT_NOW, "the job has ended, and has nothing left to send")
        await self.intake.check_new_token(job, token)
        for subjob in job.subjobs:
            with suppress(NoSuchJob):
                await self.store.amend(subjob.id, storage_token=token)
        await self.store.amend(job.id, storage_token=token)
        await self.orders.await_amendments(job)

    @_needs(Right.CONTROL)
    async def detach(self, job: Job) -> None:
        """Do GRAM's "stop the manager": the job continues, but sends nothing until a restart."""
        controls.check_single(job)
        if not job.state.is_final:
            await self.store.change(job.id, lambda job: job.with_control(is_detached=True))
            self.callbacks.notify_detached(job)

    # Output and files

    @_needs(Right.REDIRECT)
    async def redirect(self, job: Job, rsl: str) -> None:
        await self.intake.update_streams(job, rsl)

    @_needs(Right.CHANGE_FILES)
    async def add_output(self, job: Job, path: str, url: str) -> None:
        await self.intake.add_output(job, path, url)

    @_needs(Right.CHANGE_FILES)
    async def retry(self, job: Job) -> None:
        """Stage out again the results that could not be sent."""
        if job.has_unsent_results:
            await self.orders.await_clean_up(job)
        try:
            await self.store.apply(job.id, Report(events=(Event.RETRIED,)))
        except ValueError:
            why = "has been cleaned" if job.control.discard else f"is {job.state.name}"
            if job.state is State.FAILED and not job.control.discard:
                why = "is still being processed" if job.has_unsent_results else "failed earlier"
            message = f"only a failed stage-out can be retried, and the job {why}"
            raise GramError(Code.NOT_NOW, f"{message}; see `gramway rerun`") from None

    @_needs(Right.OUTPUT)
    async def read_output(
        self, job: Job, request: OutputRequest, send: Transfer, *, is_peek: bool = False
    ) -> None:
        """Send a kept stream, and note that the owner has collected it if they have read it all."""
        async with self.managers.action(Action.OUTPUT, job, **request._asdict()) as manager:
            start, count = manager.offset, await send(manager)
        with suppress(NoSuchJob, GramError, sqlite3.Error):  # The stream then counts as unread.
            status = self.store.job(job.id).status
            size = status.stdout_size if request.stream == "stdout" else status.stderr_size
            is_only_tail = request.lines is not None and start > 0
            if 0 < size <= start + count and not (is_peek or is_only_tail):
                kind = Results[request.stream.upper()]
                await self.store.change(job.id, partial(controls.collect, kind, False, time.time()))

    @_needs(Right.READ_FILES)
    async def read_file(self, job: Job, /, send: Transfer, path: str, **part: object) -> None:
        await self._run(Action.READ, job, send, path=path, **part)

    @_needs(Right.READ_FILES)
    async def list_folder(self, job: Job, send: Transfer, path: str) -> None:
        await self._run(Action.LIST, job, send, path=path)

    @_needs(Right.CHANGE_FILES)
    async def write_file(self, job: Job, receive: Transfer, path: str, is_executable: bool) -> None:
        await self._run(Action.WRITE, job, receive, path=path, is_executable=is_executable)

    @_needs(Right.CHANGE_FILES)
    async def write_stdin(self, job: Job, receive: Transfer, key: str | None, end: bool) -> None:
        """Add to a job's stdin. A piece whose `key` has been seen before is dropped."""
        if not job.spec.is_interactive:
            message = "the job takes no input as it runs; submit it with (interactive=yes)"
            raise GramError(Code.BAD_STDIN, message)
        key = (key or secrets.token_hex(8)).strip()
        await self._run(Action.INPUT, job, receive, key=key, end=end)

    @_needs(Right.READ_FILES)
    async def read_results(self, job: Job, /, send: Transfer, **selection: object) -> None:
        if job.is_array:
            raise GramError(Code.NOT_NOW, "the job is an array; request its tasks' results")
        await self.orders.await_clean_up(job)
        await self._run(Action.RESULTS, job, send, **selection)

    @_needs(Right.COLLECT)
    async def collect_results(
        self, job: Job, kinds: Results, moved: Moved | None, *, skips_files: bool, is_partial: bool
    ) -> None:
        """Note that the owner has these results, and wait until the fetched files are removed."""

        def edit(job: Job) -> Job:
            job = job.with_status(staged_out=job.status.staged_out or moved)
            if is_partial:  # The owner has the files that `gramway wait` fetches; others may wait.
                job = job.with_control(expects_fetch=False)
            return controls.collect(kinds, skips_files, time.time(), job)

        await self.orders.await_clean_up(await self.store.change(job.id, edit))

    async def list_cache(
        self, principal: Principal, send: Transfer, url: str | None, folder: str | None, clear: bool
    ) -> None:
        """Send the list of the principal's cached files, and remove them if `clear` is set."""
        right = Right.CONTROL if clear else Right.OUTPUT
        async with self.guard.on_account(principal, right) as account:
            if account.name not in self.guard.authorizer.accounts_of(principal.caller):
                raise GramError(Code.NOT_NOW, "you have no cache here until you submit a job")
            if folder and self.settings.confinement_of(principal.identity) is not None:
                raise GramError(Code.NOT_THE_OWNER, "you may not name the cache's folder")
            service = self.settings.default_service
            job = placeholder_job(self.settings, principal.identity, account, service)
            options = {"clears": clear, "url": url, "folder": folder}
            async with self.managers.action(Action.CACHE, job, "", **options) as manager:
                await send(manager)

    # Subjobs

    @_needs(Right.CONTROL)
    async def renew_lease(self, job: Job) -> None:
        self.leases.renew(job)

    @_needs(Right.CONTROL)
    async def release_barrier(self, job: Job, world: World) -> None:
        world.check_size()
        await self.store.change(job.id, partial(controls.release_barrier, world))

    @_needs(Right.OUTPUT)
    async def read_messages(self, job: Job, send: Transfer) -> None:
        await self._run(Action.COLLECT, job, send)

    @_needs(Right.CHANGE_FILES)
    async def deliver_messages(self, job: Job, messages: list[Json]) -> None:
        if not job.control.world:
            raise GramError(Code.NOT_NOW, "the job takes no messages until it is released")
        if not job.state.is_final:
            async with self.managers.action(Action.DELIVER, job, messages=messages):
                pass

    async def _run(self, action: Action, job: Job, transfer: Transfer, **options: object) -> None:
        async with self.managers.action(action, job, None, **options) as manager:
            await transfer(manager)


def _is_suspended_as_wanted(job: Job) -> bool:
    return not job.is_with_adapter or job.control.wants_suspension == (job.state is State.SUSPENDED)
