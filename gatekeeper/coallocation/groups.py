"""Co-allocation at the site. A group is a job with no program, which represents its subjobs.

Each step follows from the stored jobs alone, and is safe to repeat. Subjobs are two-phase jobs,
and the group commits them.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from twisted.internet.defer import Deferred, FirstError, gatherResults

from duroc.barrier import Barrier, SubjobStatus, fatal_failure, first_unsuccessful, world_of
from duroc.request import SubjobTerms, Timing
from gatekeeper.coallocation.message_router import GroupMessageRouter
from gatekeeper.managers.backoff import BEFORE_QUEUE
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
    """The site's open groups. Each takes a step when it or one of its subjobs changes."""

    def __init__(self, reactor: Reactor, store: Store, managers: Managers) -> None:
        self._new_group = partial(_Group, reactor, store, managers)
        self._groups: dict[int, _Group] = {}

    def observe(self, job: Job) -> None:
        if group_id := job.id if job.is_group else job.spec.parent:
            if group_id not in self._groups:
                self._groups[group_id] = self._new_group(group_id)
                self._groups[group_id].on_finished = partial(self._groups.pop, group_id)
            self._groups[group_id].wake()


class _Group:
    """One group, which takes one step at a time."""

    def __init__(self, reactor: Reactor, store: Store, managers: Managers, job_id: int) -> None:
        self._reactor, self._store, self._managers, self._id = reactor, store, managers, job_id
        self.on_finished: Callable[[], object] = lambda: None
        self._needs_step = self._is_busy = self._is_finished = False
        self._timer: Timer | None = None
        self._barrier: Barrier | None = None
        self._router: GroupMessageRouter | None = None

    def wake(self) -> None:
        """Have the group take another step soon."""
        self._needs_step = True
        if not self._is_busy and not self._is_finished:
            self._is_busy = True
            spawn(self._take_steps())

    async def _take_steps(self) -> None:
        while self._needs_step:
            await pause(self._reactor, 0)  # Changes that came together then need only one step.
            self._needs_step = False
            await retry_until_stored(self._reactor, self._id, self._try_step)
        self._is_busy = False
        if self._is_finished:
            cancel(self._timer)
            self.on_finished()

    async def _try_step(self) -> None:
        try:
            job = self._store.job(self._id)
            await self._step(job)
            self._is_finished = job.status.files is Files.GONE
        except NoSuchJob:
            self._is_finished = True
        except IllegalEvent:  # An admin has abandoned the job since it was read.
            self._needs_step = True

    async def _step(self, job: Job) -> None:
        assert job.spec.plan
        members = {}
        for terms, job_id, _ in job.subjobs:
            with suppress(NoSuchJob):  # The subjob ended long ago, and has expired.
                members[terms] = self._store.job(job_id)
        subjobs, statuses = members.values(), list(map(_subjob_status, members, members.values()))
        if job.control.discard:
            await self._change(subjobs, controls.discard)
        if job.status.failure_code:  # This includes an abandoned job, which has already ended.
            await self._change(subjobs, _failing(job.status.failure_code, job.status.reason))
        elif job.state is State.UNSUBMITTED:
            if job.control.commit_deadline is None:
                await self._change(subjobs, _start_committed)
                await self._apply(Event.BEGUN)
            return
        elif not job.state.is_final:
            if failure := fatal_failure(statuses):
                await self._store.change(self._id, _failing(failure.code, failure.reason))
                return
            if job.control.world:
                await self._release(job.control.world, members)
            else:
                await self._check_barrier(job, job.spec.plan.timing, statuses)
            await self._advance(job, subjobs)
        await self._finish(job, subjobs, statuses)

    async def _check_barrier(self, job: Job, timing: Timing, statuses: list[SubjobStatus]) -> None:
        """Fail the group on a time-out, or store its world if it is ready, or set a timer."""
        barrier = self._barrier = self._barrier or Barrier(timing, job.status.accepted_at)
        barrier.began_at, now = job.on_current_clock().status.accepted_at, time.time()
        cancel(self._timer)
        if failure := barrier.timeout_failure(statuses, now):
            await self._store.change(self._id, _failing(failure.code, failure.reason))
        elif barrier.is_ready(statuses, now):
            await self._store.change(job.id, partial(_decided, world_of(statuses, is_relayed=True)))
        elif change_time := barrier.next_change_time(statuses, now):
            self._timer = self._reactor.callLater(change_time - now, self.wake)

    async def _release(self, world: World, members: dict[SubjobTerms, Job]) -> None:
        """Release the subjobs from the barrier, and start to route their messages."""
        await self._change(members.values(), partial(_released, world))
        if not self._router:
            job_ids = {terms.index: subjob.id for terms, subjob in members.items()}
            self._router = GroupMessageRouter(
                self._reactor, self._store, self._managers, world, job_ids, self.wake
            )

    async def _advance(self, job: Job, subjobs: Iterable[Job]) -> None:
        """Move the group to the state that its subjobs have reached."""
        is_staged = all(subjob.state not in BEFORE_QUEUE for subjob in subjobs)
        if job.state is State.STAGE_IN and is_staged:
            await self._apply(Event.QUEUED)
        elif job.state is State.PENDING and job.control.world:
            await self._apply(Event.STARTED)

    async def _finish(self, job: Job, subjobs: Iterable[Job], statuses: list[SubjobStatus]) -> None:
        """Let each ended subjob be cleaned up once its messages are routed. Then end the group."""
        sending = self._router.unfinished if self._router and not job.status.failure_code else ()
        await self._change([sub for sub in subjobs if sub.id not in sending], _end_committed)
        if sending or not all(status.has_ended for status in statuses):
            return
        if job.state.is_final:
            await self._store.apply(self._id, Report(files=Files.GONE))
        elif job.is_failing:
            await self._apply(Event.FAILED)
        elif job.state is State.ACTIVE:
            await self._store.apply(self._id, _final_report(first_unsuccessful(statuses)))

    async def _apply(self, event: Event) -> None:
        await self._store.apply(self._id, Report(events=(event,)))

    async def _change(self, jobs: Iterable[Job], edit: Callable[[Job], Job]) -> None:
        """Change jobs at the same time, so that the changes are committed together."""
        changes = (self._store.change(job.id, edit) for job in jobs if edit(job) != job)
        try:
            await gatherResults(list(map(Deferred.fromCoroutine, changes)), consumeErrors=True)
        except FirstError as error:
            error.subFailure.raiseException()


def _subjob_status(terms: SubjobTerms, job: Job) -> SubjobStatus:
    return SubjobStatus(
        terms=terms,
        hosts=job.status.hosts if job.has_checked_in else None,
        has_ended=job.state.is_final,
        failure_code=job.status.failure_code if job.state is not State.DONE else 0,
        reason=job.status.reason,
        exit_code=job.status.exit_code or 0,
        was_released=job.status.is_released,
    )


def _failing(code: int, reason: str) -> Callable[[Job], Job]:
    return lambda job: job.with_failure(code, reason)


def _start_committed(job: Job) -> Job:
    return job if job.state.is_final else job.with_control(commit_deadline=None)


def _end_committed(job: Job) -> Job:
    return job.with_control(commit_deadline=None) if job.state.is_final else job


def _decided(world: World, job: Job) -> Job:
    """Return the group with its `World` of subjobs, or as failing if that is too large."""
    try:
        world.check_size()
    except GramError as error:
        return job.with_failure(error.code, str(error))
    return job.with_control(world=world)


def _released(world: World, job: Job) -> Job:
    return job if job.control.world else job.with_control(world=world)


def _final_report(subjob: SubjobStatus | None) -> Report:
    """Return the report that ends a group, given its first subjob that did not succeed."""
    if subjob and subjob.failure_code:
        reason = f"{subjob.terms.label} failed: {subjob.reason}"
        return Report(events=(Event.FAILED,), failure_code=subjob.failure_code, reason=reason)
    exit_code = subjob.exit_code if subjob else 0
    return Report(events=(Event.EXITED, Event.DELIVERED), exit_code=exit_code)
