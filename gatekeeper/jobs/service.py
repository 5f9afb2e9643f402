"""What an owner can do with a job, whichever protocol asks. Refusals are `GramError`s."""

import json
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gatekeeper.auth.withheld_jobs import WithheldJobs
from gatekeeper.config.settings import Settings
from gatekeeper.jobs import commits
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.effects import Effects
from gatekeeper.jobs.redirection import Redirect
from gatekeeper.jobs.staging_rules import check_callback
from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.managers.pool import Managers
from gatekeeper.scheduling.polls import Polls
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.status import status_of
from gatekeeper.store.store import Callback, Step, Store
from gram.contacts import CallbackContact
from gram.errors import Code, GramError
from gram.job_json import Json, to_json
from gram.messages import MAX_HISTORY, OutputRequest, Status
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gsi.credential import Credential
from jobmanager.model import controls
from jobmanager.model.job import ID_DIGITS, Files, Job, Report
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Task

MAX_CALLBACKS = 64


class Jobs:
    def __init__(
        self,
        site: Settings,
        store: Store,
        effects: Effects,
        managers: Managers,
        polls: Polls,
        callbacks: Callbacks,
        ports: ContactPorts,
        withheld: WithheldJobs,
    ) -> None:
        self._site, self._store, self._effects = site, store, effects
        self._managers, self._polls = managers, polls
        self._callbacks, self._ports, self._withheld = callbacks, ports, withheld

    def owned_by(self, identity: str, job_id: int) -> Job:
        try:
            job = self._store.job(job_id)
        except NoSuchJob:
            raise GramError(
                Code.UNKNOWN_JOB,
                f"the site has no such job; check the contact (an ended job with no results "
                f"waiting is kept for {self._site.keep_days:g} days)",
            ) from None
        if job.identity != identity:
            raise GramError(Code.NOT_THE_OWNER, "the job is someone else's; use its owner's proxy")
        return job

    def named(self, identity: str, digits: str) -> Job:
        """By its id, or by as many of its first digits as tell it from the identity's others."""
        digits = digits.strip()
        lowest, highest = (int(digits.ljust(ID_DIGITS, filler)) for filler in "09")
        ids = [lowest] if lowest == highest else self._store.ids_between(identity, lowest, highest)
        if len(ids) > 1:
            message = f"several of your jobs have ids that start with {digits}; give more digits"
            raise GramError(Code.BAD_JOB_CONTACT, message)
        if not ids:
            raise GramError(
                Code.UNKNOWN_JOB, f"no job of yours has an id that starts with {digits}"
            )
        return self.owned_by(identity, ids[0])

    def has_any(self, identity: str) -> bool:
        return bool(self._store.listed(identity))

    def status(self, job: Job) -> Status:
        job = self.owned_by(job.identity, job.id)  # as it is now
        return self._status(job, self._store.history(job.id, MAX_HISTORY))

    def as_json(self, which: Job | int) -> Json:
        job = self._store.job(which) if isinstance(which, int) else which
        steps = self._store.history(job.id, MAX_HISTORY)
        while steps and steps[-1].state is not job.state:  # it was stored since we read the job
            steps.pop()
        common = to_json(job.contact, self._status(job, steps))
        for shown, step in zip(common["history"], steps, strict=True):
            shown |= {"step": step.number, "notable": step.is_news}
        return {
            "id": str(job.id),
            "name": job.title,
            "service": job.service,
            **common,
            **job.reported_json(),
            "barrier": _barrier_of(job),
            "subjobs": [{"label": each["label"], "job": each["job"]} for each in _subjobs_of(job)],
            "priority": job.priority,
            "interactive": job.is_interactive,
            "two_phase": bool(job.final_commit_seconds),
            "detached": job.is_detached,
            "cursor": job.sequence,
        }

    def _status(self, job: Job, steps: list[Step]) -> Status:
        status = status_of(job, tuple((step.state, step.time) for step in steps))
        if obstacle := "" if job.state.is_final else self._obstacle(job):
            reasons = [status.reason] * job.is_doomed + [obstacle]
            return replace(status, reason="; but ".join(reasons))
        return status

    def _obstacle(self, job: Job) -> str:
        if job.id in self._managers.out_of_reach:
            return "the site cannot get at it just now; tell its admin"
        if trouble := self._polls.trouble(job):
            return f"its scheduler cannot be asked just now: {trouble}"
        return self._withheld.reason_for(job) or self._managers.delays.get(job.id, "")

    # Results

    async def send_output(
        self,
        job: Job,
        asked: OutputRequest,
        send: Callable[[ManagerLink], Awaitable[int]],
        *,
        is_peek: bool = False,
    ) -> None:
        """Have `send` pass a kept stream on, and note that it has been read if that was all.

        `send` reads tokens that end with an empty one, and returns how many bytes they held.
        """
        async with self._managers.errand(Task.OUTPUT, job, **vars(asked)) as manager:
            start, count = manager.offset, await send(manager)
        with suppress(NoSuchJob, GramError, sqlite3.Error):  # it then stays as unread
            job = self._store.job(job.id)
            size = job.stdout_size if asked.stream == "stdout" else job.stderr_size
            is_only_tail = asked.lines is not None and start > 0
            if 0 < size <= start + count and not (is_peek or is_only_tail):
                kind = Results[asked.stream.upper()]
                await self._store.change(
                    job.id, partial(controls.collect, kind, False, time.time())
                )

    async def await_clean_up(self, job: Job) -> None:
        """Wait until the site knows which results a job that has ended has left."""
        controls.check_ended(job)
        await self._effects.until(job.id, lambda job: not job.needs_manager)

    async def collect(
        self,
        job: Job,
        kinds: Results,
        moved: Moved | None,
        *,
        passes_over_files: bool,
        is_partial: bool,
    ) -> None:
        """Note that the owner has these results, and wait until the fetched files are removed."""

        def edit(job: Job) -> Job:
            if moved and job.moved_out == "null":
                job = replace(job, moved_out=json.dumps(vars(moved)))
            job = controls.collect_some(job) if is_partial else job
            return controls.collect(kinds, passes_over_files, time.time(), job)

        await self.await_clean_up(await self._store.change(job.id, edit))

    # Ending and pausing

    async def cancel(self, job: Job) -> None:
        await self._order(job, controls.cancel, _has_ended, Code.CANCEL_FAILED)

    async def end(self, job: Job, code: Code, reason: str) -> None:
        await self._order(job, lambda job: job.doomed(code, reason), _has_ended, Code.CANCEL_FAILED)

    async def clean(self, job: Job) -> None:
        """Cancel the job and delete its files. Its record stays."""
        await self._order(
            job, controls.clean, lambda job: job.files is Files.GONE, Code.CANCEL_FAILED
        )
        for subjob in _subjobs_of(job):
            with suppress(NoSuchJob):
                await self.clean(self._store.job(subjob["id"]))

    async def hold(self, job: Job, step: Hold) -> None:
        job = await self._steer(job, partial(controls.hold, step))
        if step is Hold.START and job.started_at and job.state is not State.PENDING:
            cure = "`gramway suspend` stops a running job"
            raise GramError(Code.NOT_NOW, f"the job started before it could be held; {cure}")

    async def release(self, job: Job) -> None:
        await self._steer(job, controls.release)

    async def suspend(self, job: Job) -> None:
        await self._steer(job, controls.suspend, _is_as_wished)

    async def resume(self, job: Job) -> None:
        await self._steer(job, controls.resume, _is_as_wished)

    async def retry(self, job: Job) -> None:
        """Send again the results that could not be sent."""
        self._site.check_confinement(job)
        if job.has_unsent_results:
            await self._effects.until(job.id, lambda job: not job.needs_manager)
        try:
            await self._store.apply(job.id, Report(events=(Event.RETRIED,)))
        except ValueError:
            why = "it has been cleaned" if job.discard else f"it is {job.state.name}"
            if job.state is State.FAILED and not job.discard:
                why = "the site is busy with it" if job.has_unsent_results else "it failed earlier"
            message = f"only a failed stage-out can be retried, and {why}; see `gramway rerun`"
            raise GramError(Code.NOT_NOW, message) from None

    async def prioritize(self, job: Job, priority: int) -> None:
        application = self._site.applications.get(job.application)
        if job.is_confined and not (application and application.allows("priority")):
            raise GramError(Code.NOT_THE_OWNER, "priority is not for you to set; ask the admin")
        if policy := application.policy if application else self._site.policies.get(job.service):
            policy.check_priority(priority)
        await self._steer(job, partial(controls.prioritize, priority))

    async def _steer(
        self, job: Job, edit: Callable[[Job], Job], is_done: Callable[[Job], bool] = bool
    ) -> Job:
        """An order that a scheduler may have to be told, and may refuse."""

        controls.check_single(job)

        def is_answered(job: Job) -> bool:
            return bool(job.refusal) or (not job.next_order and is_done(job))

        job = await self._order(job, edit, is_answered, Code.SIGNAL_FAILED)
        if job.refusal:
            raise GramError(Code.SIGNAL_FAILED, job.refusal)
        return job

    async def _order(
        self, job: Job, edit: Callable[[Job], Job], is_done: Callable[[Job], bool], code: Code
    ) -> Job:
        job = await self._store.change(job.id, edit)
        if is_done(job):
            return job
        is_hopeless = job.id in self._managers.out_of_reach
        grace = self._site.cancel_grace_seconds
        if is_hopeless or not await self._effects.until(job.id, is_done, grace):
            message = "the site has stored that, but not yet carried it out; see the job's status"
            raise GramError(code, message)
        return self._store.job(job.id)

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
        for subjob in _subjobs_of(job):
            with suppress(NoSuchJob):
                await self._store.amend(subjob["id"], proxy)
        await self._store.amend(job.id, proxy)
        await self._effects.until(job.id, _is_amended)

    async def redirect(self, job: Job, redirect: Redirect) -> None:
        await self._store.amend(job.id, redirect=redirect)
        await self._effects.until(job.id, _is_amended)

    async def add_output(self, job: Job, redirect: Redirect) -> None:
        await self._store.amend(job.id, redirect=redirect, first=controls.add_output)

    async def detach(self, job: Job) -> None:
        """GRAM's "stop the manager": the job runs on, but sends nothing until a restart."""
        controls.check_single(job)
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
        check_callback(self._site, CallbackContact.parse(callback.url))
        if len({*self._store.callback_urls(job.id), callback.url}) > MAX_CALLBACKS:
            message = f"the job has {MAX_CALLBACKS} callbacks already; unregister one"
            raise GramError(Code.CALLBACK_REFUSED, message)


def _subjobs_of(job: Job) -> list[Json]:
    return list(json.loads(job.plan)["subjobs"]) if job.is_group else []


def _barrier_of(job: Job) -> Json | None:
    hosts = job.hosts if job.has_checked_in or job.is_let_go else None
    return {"hosts": hosts, "released": bool(job.world)} if job.has_barrier else None


def _has_ended(job: Job) -> bool:
    return job.state.is_final


def _is_as_wished(job: Job) -> bool:
    return not job.is_with_adapter or job.wants_suspension == (job.state is State.SUSPENDED)


def _is_amended(job: Job) -> bool:
    """Only a running program could tell the difference."""
    return not job.has_amendments or not job.is_with_adapter
