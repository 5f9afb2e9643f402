"""Co-allocation at the site: a job with no program of its own, which stands for its subjobs.

Each step follows from the stored jobs alone, and can be done again. Subjobs are two-phase jobs,
and their commits are ours to give.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from twisted.internet.defer import Deferred, FirstError, gatherResults

from duroc.barrier import Barrier, SubjobStatus, fatal_failure, first_unsuccessful, world_of
from duroc.request import SubjobTerms, Timing
from gatekeeper.coallocation.message_router import GroupPost
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel, pause, spawn
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import GramError
from gram.states import State
from gram.subjob import World
from jobmanager.model import controls
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event, IllegalEvent
from jobmanager.model.record import Files
from jobmanager.model.reports import Report


class Groups:
    def __init__(self, reactor: Reactor, store: Store, managers: Managers) -> None:
        self._reactor, self._store, self._managers = reactor, store, managers
        self._groups: dict[int, _Group] = {}

    def observe(self, job: Job) -> None:
        if group_id := job.id if job.is_group else job.spec.parent:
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
            await retry_until_stored(self._reactor, self._id, self._try_step)
        self._is_busy = False
        if self._is_over:
            cancel(self._timer)
            self.on_over()

    async def _try_step(self) -> None:
        try:
            job = self._store.job(self._id)
            await self._step(job)
            self._is_over = job.status.files is Files.GONE
        except NoSuchJob:
            self._is_over = True
        except IllegalEvent:  # An admin has abandoned the job since it was read.
            self._is_stirred = True

    async def _step(self, job: Job) -> None:
        assert job.spec.plan
        members = {}
        for terms, job_id, _ in job.subjobs:
            with suppress(NoSuchJob):  # It ended long ago, and has expired.
                members[terms] = self._store.job(job_id)
        subjob_statuses = [_standing(terms, each) for terms, each in members.items()]
        if job.control.discard:
            await self._change(members.values(), controls.discard)
        if job.status.failure_code:  # an abandoned job has ended before its subjobs
            await self._change(
                members.values(),
                lambda each: each.with_failure(job.status.failure_code, job.status.reason),
            )
        elif job.state is State.UNSUBMITTED:
            if job.control.commit_deadline is None:
                await self._change(members.values(), _committed)
                await self._store.apply(job.id, Report(events=(Event.BEGUN,)))
            return
        elif not job.state.is_final:
            if failure := fatal_failure(subjob_statuses):
                await self._store.change(
                    job.id, lambda job: job.with_failure(failure.code, failure.reason)
                )
                return
            if job.control.world:
                await self._release(job.control.world, members)
            else:
                await self._await_barrier(job, job.spec.plan.timing, subjob_statuses)
            await self._advance(job, members.values())
        await self._wind_up(job, members, subjob_statuses)

    async def _await_barrier(
        self, job: Job, timing: Timing, subjob_statuses: list[SubjobStatus]
    ) -> None:
        barrier = self._barrier = self._barrier or Barrier(timing, job.status.accepted_at)
        barrier.began_at, now = job.on_current_clock().status.accepted_at, time.time()
        cancel(self._timer)
        if failure := barrier.timeout_failure(subjob_statuses, now):
            await self._store.change(
                job.id, lambda job: job.with_failure(failure.code, failure.reason)
            )
        elif barrier.is_ready(subjob_statuses, now):
            await self._store.change(
                job.id, partial(_decided, world_of(subjob_statuses, is_relayed=True))
            )
        elif moment := barrier.next_change_time(subjob_statuses, now):
            self._timer = self._reactor.callLater(moment - now, self.stir)

    async def _release(self, world: World, members: dict[SubjobTerms, Job]) -> None:
        await self._change(members.values(), partial(_released, world))
        if not self._post:
            peers = {terms.index: each.id for terms, each in members.items()}
            self._post = GroupPost(
                self._reactor, self._store, self._managers, world, peers, self.stir
            )

    async def _advance(self, job: Job, subjobs: Iterable[Job]) -> None:
        is_staged = all(each.state not in (State.UNSUBMITTED, State.STAGE_IN) for each in subjobs)
        if job.state is State.STAGE_IN and is_staged:
            await self._store.apply(job.id, Report(events=(Event.QUEUED,)))
        elif job.state is State.PENDING and job.control.world:
            await self._store.apply(job.id, Report(events=(Event.STARTED,)))

    async def _wind_up(
        self, job: Job, members: dict[SubjobTerms, Job], subjob_statuses: list[SubjobStatus]
    ) -> None:
        """A subjob is cleaned up once its last messages have been passed on."""
        needed = self._post.unfinished if self._post and not job.status.failure_code else ()
        ended = (each for each in members.values() if each.state.is_final and each.id not in needed)
        await self._change(ended, _end_committed)
        if needed or not all(each.has_ended for each in subjob_statuses):
            return
        if job.state.is_final:
            await self._store.apply(job.id, Report(files=Files.GONE))
        elif job.is_failing:
            await self._store.apply(job.id, Report(events=(Event.FAILED,)))
        elif job.state is State.ACTIVE:
            await self._store.apply(job.id, _outcome(first_unsuccessful(subjob_statuses)))

    async def _change(self, jobs: Iterable[Job], edit: Callable[[Job], Job]) -> None:
        """Side by side, so that they are committed together."""
        changes = (self._store.change(each.id, edit) for each in jobs if edit(each) != each)
        try:
            await gatherResults(list(map(Deferred.fromCoroutine, changes)), consumeErrors=True)
        except FirstError as error:
            error.subFailure.raiseException()


def _standing(terms: SubjobTerms, job: Job) -> SubjobStatus:
    has_failed = job.state is State.FAILED or job.is_failing
    return SubjobStatus(
        terms=terms,
        hosts=job.status.hosts if job.has_checked_in else None,
        has_ended=job.state.is_final,
        failure_code=job.status.failure_code * has_failed,
        reason=job.status.reason,
        exit_code=job.status.exit_code or 0,
        was_released=job.status.is_released,
    )


def _committed(job: Job) -> Job:
    return job if job.state.is_final else job.with_control(commit_deadline=None)


def _end_committed(job: Job) -> Job:
    return job.with_control(commit_deadline=None) if job.state.is_final else job


def _decided(world: World, job: Job) -> Job:
    try:
        world.check_size()
    except GramError as error:
        return job.with_failure(error.code, str(error))
    return job.with_control(world=world)


def _released(world: World, job: Job) -> Job:
    return job if job.control.world else job.with_control(world=world)


def _outcome(subjob: SubjobStatus | None) -> Report:
    if subjob and subjob.failure_code:
        reason = f"{subjob.terms.label} failed: {subjob.reason}"
        return Report(events=(Event.FAILED,), failure_code=subjob.failure_code, reason=reason)
    return Report(
        events=(Event.EXITED, Event.DELIVERED), exit_code=subjob.exit_code if subjob else 0
    )
