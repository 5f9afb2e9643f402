"""Co-allocation at the site: a job with no program of its own, which stands for its subjobs.

Each step follows from the stored jobs alone, and can be done again. Subjobs are two-phase jobs,
and their commits are ours to give.
"""

import json
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, FirstError, gatherResults

from duroc.barrier import Barrier, Standing, decisive, failure_in, world_of
from duroc.request import Start, Terms, Timing
from gatekeeper.coallocation.message_router import GroupPost
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel, pause, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import GramError
from gram.states import State
from gram.subjob import World
from jobmanager.model import controls
from jobmanager.model.job import Files, Job, Report
from jobmanager.model.lifecycle import Event, IllegalEvent

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


def plan_of(timing: Timing, members: Iterable[tuple[Terms, Job]]) -> str:
    subjobs = [{**vars(terms), "id": job.id, "job": job.contact} for terms, job in members]
    return json.dumps({"timing": vars(timing), "subjobs": subjobs})


class Groups:
    def __init__(self, reactor: Reactor, store: Store, managers: Managers) -> None:
        self._reactor, self._store, self._managers = reactor, store, managers
        self._groups: dict[int, _Group] = {}

    def observe(self, job: Job) -> None:
        if group_id := job.id if job.is_group else job.parent:
            if group_id not in self._groups:
                group = _Group(self._reactor, self._store, self._managers, group_id)
                self._groups[group_id] = group
                group.on_over = partial(self._groups.pop, group_id)
            self._groups[group_id].stir()


class _Group:
    def __init__(self, reactor: Reactor, store: Store, managers: Managers, job_id: int) -> None:
        self._reactor, self._store, self._managers, self._id = reactor, store, managers, job_id
        self.on_over: Callable[[], object] = lambda: None
        self._is_stirred = self._is_busy = self._is_over = False
        self._timer: Timer | None = None
        self._barrier: Barrier | None = None
        self._post: GroupPost | None = None

    def stir(self) -> None:
        self._is_stirred = True
        if not self._is_busy and not self._is_over:
            self._is_busy = True
            spawn(self._tend())

    async def _tend(self) -> None:
        while self._is_stirred:
            await pause(self._reactor, 0)  # so that changes that came together count as one
            self._is_stirred = False
            try:
                await self._step(job := self._store.job(self._id))
                self._is_over = job.files is Files.GONE
            except NoSuchJob:
                self._is_over = True
            except IllegalEvent:  # an admin has abandoned the job since we read it
                self._is_stirred = True
            except sqlite3.OperationalError as error:
                log.error("job %d: waiting to store its step: %s", self._id, error)
                await pause(self._reactor, _RETRY_SECONDS)
                self._is_stirred = True
        self._is_busy = False
        if self._is_over:
            cancel(self._timer)
            self.on_over()

    async def _step(self, job: Job) -> None:
        plan = json.loads(job.plan)
        members = self._members(plan["subjobs"])
        standings = [_standing(terms, each) for terms, each in members.items()]
        if job.discard:
            await self._change(members.values(), controls.discard)
        if job.failure_code:  # an abandoned job has ended before its subjobs
            await self._change(
                members.values(), lambda each: each.doomed(job.failure_code, job.reason)
            )
        elif job.state is State.UNSUBMITTED:
            if job.commit_by is None:
                await self._change(members.values(), _committed)
                await self._store.apply(job.id, Report(events=(Event.BEGUN,)))
            return
        elif not job.state.is_final:
            if failure := failure_in(standings):
                await self._store.change(
                    job.id, lambda job: job.doomed(failure.code, failure.reason)
                )
                return
            if job.world:
                await self._release(job, members)
            else:
                await self._await_barrier(job, Timing(**plan["timing"]), standings)
            await self._advance(job, members.values())
        await self._wind_up(job, members, standings)

    def _members(self, subjobs: list[dict[str, Any]]) -> dict[Terms, Job]:
        members = {}
        for each in subjobs:
            fields: dict[str, Any] = {name: each[name] for name in Terms.__dataclass_fields__}
            terms = replace(Terms(**fields), start=Start(each["start"]))
            with suppress(NoSuchJob):  # it ended long ago, and has expired
                members[terms] = self._store.job(each["id"])
        return members

    async def _await_barrier(self, job: Job, timing: Timing, standings: list[Standing]) -> None:
        barrier = self._barrier = self._barrier or Barrier(timing, job.accepted_at)
        barrier.began_at, now = job.on_current_clock().accepted_at, time.time()
        cancel(self._timer)
        if failure := barrier.overdue(standings, now):
            await self._store.change(job.id, lambda job: job.doomed(failure.code, failure.reason))
        elif barrier.is_ready(standings, now):
            await self._store.change(
                job.id, partial(_decided, world_of(standings, is_relayed=True))
            )
        elif moment := barrier.next_moment(standings, now):
            self._timer = self._reactor.callLater(moment - now, self.stir)

    async def _release(self, job: Job, members: dict[Terms, Job]) -> None:
        world = World.from_json(json.loads(job.world))
        await self._change(members.values(), partial(_released, job.world))
        if not self._post:
            peers = {terms.index: each.id for terms, each in members.items()}
            self._post = GroupPost(
                self._reactor, self._store, self._managers, world, peers, self.stir
            )

    async def _advance(self, job: Job, subjobs: Iterable[Job]) -> None:
        is_staged = all(each.state not in (State.UNSUBMITTED, State.STAGE_IN) for each in subjobs)
        if job.state is State.STAGE_IN and is_staged:
            await self._store.apply(job.id, Report(events=(Event.QUEUED,)))
        elif job.state is State.PENDING and job.world:
            await self._store.apply(job.id, Report(events=(Event.STARTED,)))

    async def _wind_up(
        self, job: Job, members: dict[Terms, Job], standings: list[Standing]
    ) -> None:
        """A subjob is cleaned up once its last messages have been passed on."""
        needed = self._post.unfinished if self._post and not job.failure_code else ()
        ended = (each for each in members.values() if each.state.is_final and each.id not in needed)
        await self._change(ended, _end_committed)
        if needed or not all(each.has_ended for each in standings):
            return
        if job.state.is_final:
            await self._store.apply(job.id, Report(files=Files.GONE))
        elif job.is_doomed:
            await self._store.apply(job.id, Report(events=(Event.FAILED,)))
        elif job.state is State.ACTIVE:
            await self._store.apply(job.id, _outcome(decisive(standings)))

    async def _change(self, jobs: Iterable[Job], edit: Callable[[Job], Job]) -> None:
        """Side by side, so that they are committed together."""
        changes = (self._store.change(each.id, edit) for each in jobs if edit(each) != each)
        try:
            await gatherResults(list(map(Deferred.fromCoroutine, changes)), consumeErrors=True)
        except FirstError as error:
            error.subFailure.raiseException()


def _standing(terms: Terms, job: Job) -> Standing:
    has_failed = job.state is State.FAILED or job.is_doomed
    return Standing(
        terms=terms,
        hosts=job.hosts if job.has_checked_in else None,
        has_ended=job.state.is_final,
        failure_code=job.failure_code * has_failed,
        reason=job.reason,
        exit_code=job.exit_code or 0,
        was_released=job.is_let_go,
    )


def _committed(job: Job) -> Job:
    return job if job.state.is_final else replace(job, commit_by=None)


def _end_committed(job: Job) -> Job:
    return replace(job, commit_by=None) if job.state.is_final else job


def _decided(world: World, job: Job) -> Job:
    try:
        world.check_size()
    except GramError as error:
        return job.doomed(error.code, str(error))
    return replace(job, world=json.dumps(world.to_json()))


def _released(world: str, job: Job) -> Job:
    return job if job.world else replace(job, world=world)


def _outcome(subjob: Standing | None) -> Report:
    if subjob and subjob.failure_code:
        reason = f"{subjob.terms.label} failed: {subjob.reason}"
        return Report(events=(Event.FAILED,), failure_code=subjob.failure_code, reason=reason)
    return Report(
        events=(Event.EXITED, Event.DELIVERED), exit_code=subjob.exit_code if subjob else 0
    )
