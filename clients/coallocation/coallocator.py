"""The co-allocator, which starts the subjobs of a multi-request together or not at all."""

import itertools
import threading
import time
from collections.abc import Callable

from clients.coallocation.message_router import MessageRouter
from clients.coallocation.subjob import SharedState, SubjobDriver, SubjobPhase
from clients.jobs.handle import JobHandle
from duroc.barrier import (
    Barrier,
    SubjobFailure,
    SubjobStatus,
    fatal_failure,
    first_unsuccessful,
    world_of,
)
from duroc.request import MAX_SUBJOBS, MultiRequest, StartType
from gram.errors import Code, GramError
from rsl.errors import did_you_mean, quoted
from rsl.tree import Request

CANCELLED = SubjobFailure(Code.USER_CANCELLED, "its owner cancelled it")
_CANCELLED_WITH_REST = SubjobFailure(Code.USER_CANCELLED, "it was cancelled with the rest")


class Coallocator:
    """The driver of one multi-request. Any thread may use it."""

    def __init__(self, shared: SharedState, request: MultiRequest) -> None:
        """Raise `GramError` for an invalid contact. Nothing is sent before `start`."""
        self._shared, self._condition, self._request = shared, shared.condition, request
        self.subjobs = [SubjobDriver(shared, part) for part in request.subjobs]
        self.failure: SubjobFailure | None = None
        self._removed: list[SubjobDriver] = []
        self._is_detached = False
        self._indexes = itertools.count(len(self.subjobs))
        self._barrier = Barrier(request.timing, time.time())

    def start(self) -> None:
        for subjob in self.subjobs:
            subjob.start()
        threading.Thread(target=self._monitor, daemon=True).start()

    @property
    def statuses(self) -> list[SubjobStatus]:
        return [subjob.status for subjob in self.subjobs]

    @property
    def is_released(self) -> bool:
        return self._shared.world is not None

    @property
    def _is_decided(self) -> bool:
        return bool(self.failure) or self.is_released

    @property
    def exit_status(self) -> int:
        if self.failure:
            return self.failure.code
        worst = first_unsuccessful(self.statuses)
        return (worst.failure_code or worst.exit_code) if worst else 0

    def subjob(self, label: str) -> SubjobDriver:
        labelled = {subjob.terms.label: subjob for subjob in self.subjobs}
        if label not in labelled:
            hint = did_you_mean(label, labelled) or f"; the labels are {', '.join(labelled)}"
            raise GramError(Code.UNKNOWN_JOB, f"no subjob has the label {quoted(label)}{hint}")
        return labelled[label]

    def change(self, old: str | None, new: Request | None) -> None:
        """Remove the subjob with the label `old`, add the subjob `new`, or do both in one step."""
        with self._condition:
            if self._is_decided:
                outcome = f"failed: {self.failure.reason}" if self.failure else "been released"
                raise GramError(Code.NOT_NOW, f"too late for a change; the request has {outcome}")
            removed = None if old is None else self.subjob(old)
            kept = [subjob for subjob in self.subjobs if subjob is not removed]
            added = [] if new is None else [self._new_subjob(new, removed)]
            if not 0 < len(kept + added) <= MAX_SUBJOBS:
                raise GramError(Code.BAD_RSL, f"a request has from 1 to {MAX_SUBJOBS} subjobs")
            self.subjobs = sorted(kept + added, key=lambda subjob: subjob.terms.index)
            if removed:
                removed.drop(SubjobFailure(Code.USER_CANCELLED, "its owner removed it"))
                self._removed.append(removed)
            for subjob in added:
                subjob.start()
            self._condition.notify_all()

    def _new_subjob(self, request: Request, replaced: SubjobDriver | None) -> SubjobDriver:
        index = replaced.terms.index if replaced else next(self._indexes)
        label = replaced.terms.label if replaced else ""
        subjob = SubjobDriver(self._shared, self._request.new_subjob(request, index, label))
        if subjob.terms.label in (sub.terms.label for sub in self.subjobs if sub is not replaced):
            message = f"a subjob has the label {quoted(subjob.terms.label)} already; change it"
            raise GramError(Code.BAD_RSL, message)
        return subjob

    def await_barrier(self, seconds: float | None = None) -> bool:
        """Wait until the request is ready, released or failed. Return False on a time-out."""
        return self._wait(lambda: self._is_decided or self._is_ready(), seconds)

    def release(self, deadline: float | None = None) -> None:
        """Release the subjobs once all of them are at the barrier.

        This returns when each site has stored the release, on a failure, or at the monotonic
        deadline.
        """
        with self._condition:
            while not self._is_decided:
                is_ready = self.await_barrier(seconds_to(deadline))
                if not (is_ready and self._check_and_decide(deadline)):
                    return
        self._wait(lambda: all(sub.is_past_barrier for sub in self.subjobs), seconds_to(deadline))

    def _strict_jobs(self) -> dict[SubjobDriver, JobHandle | None]:
        return {sub: sub.job for sub in self.subjobs if sub.terms.start is StartType.STRICT}

    def _check_and_decide(self, deadline: float | None) -> bool:
        """Decide the release if each site confirms its subjob. Return False on a time-out.

        If a site has gone down since its subjob checked in, no other subjob may start. The checks
        also open the connections that the release will use.
        """
        jobs = self._strict_jobs()

        def is_over() -> bool:
            waiting = (sub for sub in jobs if sub.needs_check and sub.job and sub.job is jobs[sub])
            return self._is_decided or all(subjob.dropped for subjob in waiting)

        for subjob in jobs:
            subjob.needs_check |= subjob.job is not None
        self._condition.notify_all()
        is_checked = self._wait(is_over, seconds_to(deadline))
        if is_checked and not self._is_decided and jobs == self._strict_jobs() and self._is_ready():
            self._decide()
        return is_checked

    def _decide(self) -> None:
        world = world_of(self.statuses, is_relayed=self._shared.stays)
        try:
            world.check_size()
        except GramError as error:
            self.abort(SubjobFailure(error.code, str(error)))
            return
        self._shared.world, self._shared.is_committed = world, True
        for subjob in self.subjobs:
            if subjob.phase is SubjobPhase.SUBMITTING:
                subjob.drop(
                    SubjobFailure(Code.COMMIT_OVERDUE, "its site had not replied by the release")
                )
        if world.is_relayed and len(world.hosts) > 1:
            MessageRouter(self._shared, world, self.subjobs)
        self._condition.notify_all()

    def detach_when_staged(self) -> None:
        """Wait until the subjobs have their inputs. After that, no failure cancels anything."""
        self._wait(lambda: all(subjob.is_staged or subjob.is_settled for subjob in self.subjobs))
        with self._condition:
            self._is_detached = True

    def await_outcome(self) -> None:
        """Wait until the request has ended or failed. Cancels may still be in progress."""
        self._wait(lambda: self.failure or _are_settled(self.subjobs))

    def await_end(self, seconds: float | None = None) -> bool:
        return self._wait(lambda: _are_settled(self.subjobs + self._removed), seconds)

    def await_removed(self) -> None:
        self._wait(lambda: _are_settled(self._removed))

    def abort(self, failure: SubjobFailure = CANCELLED) -> None:
        with self._condition:
            is_done = all(status.has_ended and not status.failure_code for status in self.statuses)
            if self.failure or self._is_detached or is_done:
                return
            self.failure = failure
            for subjob in self.subjobs:
                if not subjob.status.has_ended:
                    subjob.drop(_CANCELLED_WITH_REST)
            self._condition.notify_all()

    def _is_ready(self) -> bool:
        return self._barrier.is_ready(self.statuses, time.time()) and self._are_accepted()

    def _are_accepted(self) -> bool:
        required = (subjob for subjob in self.subjobs if subjob.terms.start is not StartType.LOOSE)
        return all(subjob.phase is not SubjobPhase.SUBMITTING for subjob in required)

    def _wait(self, predicate: Callable[[], object], seconds: float | None = None) -> bool:
        def is_met() -> object:
            self._review()  # No thread may act on a failure before it has been reviewed.
            return predicate()

        with self._condition:
            return bool(self._condition.wait_for(is_met, seconds))

    def _monitor(self) -> None:
        """React to each change, and wake other threads when the barrier's timers run out."""
        was_ready = False
        with self._condition:
            while not (self.failure or (self.is_released and _are_settled(self.subjobs))):
                now = time.time()  # This comes first, so that no deadline is missed.
                self._review()
                is_ready = self.is_released or self._is_ready()
                if is_ready != was_ready:
                    self._condition.notify_all()
                next_time = not is_ready and self._barrier.next_change_time(self.statuses, now)
                self._condition.wait(next_time - time.time() if next_time else None)
                was_ready = is_ready

    def _review(self) -> None:
        """Abort the request after a fatal failure, or commit it once its subjobs are accepted."""
        shared, statuses, now = self._shared, self.statuses, time.time()
        overdue = None if self.is_released else self._barrier.timeout_failure(statuses, now)
        if failure := fatal_failure(statuses) or overdue or self._refusal():
            self.abort(failure)
        elif not shared.is_committed and self._are_accepted():
            shared.is_committed = True
            self._condition.notify_all()

    def _refusal(self) -> SubjobFailure | None:
        """Return the failure of a subjob with no barrier that its site has refused, if any."""
        for subjob in self.subjobs:
            was_refused = subjob.phase is SubjobPhase.FAILED and not subjob.job
            if was_refused and subjob.terms.start is StartType.NONE:
                return fatal_failure([subjob.status])
        return None


def _are_settled(subjobs: list[SubjobDriver]) -> bool:
    return all(subjob.is_settled for subjob in subjobs)


def seconds_to(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())
