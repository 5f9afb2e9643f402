"""Starting a multi-request's subjobs together, or not at all."""

import itertools
import threading
import time
from collections.abc import Callable

from clients.coallocation.message_router import Post
from clients.coallocation.subjob import Common, Member, Phase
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


class Coallocator:
    """Any thread may use it."""

    def __init__(self, common: Common, request: MultiRequest) -> None:
        """Raises `GramError` for a contact that is malformed. Nothing is sent before `start`."""
        self._common, self._news, self._request = common, common.news, request
        self.members = [Member(common, each) for each in request.subjobs]
        self.failure: SubjobFailure | None = None
        self._removed: list[Member] = []
        self._has_left = False
        self._indexes = itertools.count(len(self.members))
        self._barrier = Barrier(request.timing, time.time())

    def start(self) -> None:
        for member in self.members:
            member.start()
        threading.Thread(target=self._oversee, daemon=True).start()

    @property
    def subjob_statuses(self) -> list[SubjobStatus]:
        return [member.subjob_status for member in self.members]

    @property
    def is_released(self) -> bool:
        return self._common.world is not None

    @property
    def exit_status(self) -> int:
        if self.failure:
            return self.failure.code
        return (
            (worst.failure_code or worst.exit_code)
            if (worst := first_unsuccessful(self.subjob_statuses))
            else 0
        )

    def member(self, label: str) -> Member:
        labelled = {member.terms.label: member for member in self.members}
        if label not in labelled:
            cure = did_you_mean(label, labelled) or f"; there are {', '.join(labelled)}"
            raise GramError(Code.UNKNOWN_JOB, f"no subjob has the label {quoted(label)}{cure}")
        return labelled[label]

    def change(self, old: str | None, new: Request | None) -> None:
        """Remove a subjob, add one, or in one step both."""
        with self._news:
            if self.failure or self.is_released:
                why = f"has failed: {self.failure.reason}" if self.failure else "has been released"
                raise GramError(Code.NOT_NOW, f"it is too late for a change, as the request {why}")
            gone = None if old is None else self.member(old)
            members = [member for member in self.members if member is not gone]
            added = [] if new is None else [self._new_member(new, gone, members)]
            if not 0 < len(members + added) <= MAX_SUBJOBS:
                raise GramError(Code.BAD_RSL, f"a request has from 1 to {MAX_SUBJOBS} subjobs")
            self.members = sorted(members + added, key=lambda member: member.terms.index)
            if gone:
                gone.drop(SubjobFailure(Code.USER_CANCELLED, "its owner removed it"))
                self._removed.append(gone)
            for member in added:
                member.start()
            self._news.notify_all()

    def _new_member(self, request: Request, place: Member | None, others: list[Member]) -> Member:
        index, label = (
            (place.terms.index, place.terms.label) if place else (next(self._indexes), "")
        )
        member = Member(self._common, self._request.new_subjob(request, index, label))
        if any(other.terms.label == member.terms.label for other in others):
            message = f"a subjob has the label {quoted(member.terms.label)} already; change it"
            raise GramError(Code.BAD_RSL, message)
        return member

    def await_barrier(self, seconds: float | None = None) -> bool:
        """Returns whether it can be released, has been, or has failed."""
        return self._wait(lambda: self.failure or self.is_released or self._is_ready(), seconds)

    def release(self, deadline: float | None = None) -> None:
        """Once all are at the barrier.

        Returns when each site has stored that, on a failure, or at the monotonic deadline.
        """
        with self._news:
            while not (self.failure or self.is_released):
                if not self.await_barrier(seconds_to(deadline)):
                    return
                called = [each.job for each in self.members if each.terms.start is StartType.STRICT]
                if not self._call_the_roll(deadline):
                    return
                present = [
                    each.job for each in self.members if each.terms.start is StartType.STRICT
                ]
                if (
                    not (self.failure or self.is_released)
                    and called == present
                    and self._is_ready()
                ):
                    self._decide()
        self._wait(
            lambda: all(each.is_told or each.subjob_status.has_ended for each in self.members),
            seconds_to(deadline),
        )

    def _call_the_roll(self, deadline: float | None) -> bool:
        """A site may have gone down since it checked in, and then no other must start.

        This also opens the connections that the release will take.
        """
        called = {
            each: each.job
            for each in self.members
            if each.terms.start is StartType.STRICT and each.job
        }

        def is_over() -> object:
            silent = (each for each, job in called.items() if each.is_hailed and each.job is job)
            return self.failure or self.is_released or all(each.dropped for each in silent)

        for member in called:
            member.is_hailed = True
        self._news.notify_all()
        return self._wait(is_over, seconds_to(deadline))

    def _decide(self) -> None:
        world = world_of(self.subjob_statuses, is_relayed=self._common.stays)
        try:
            world.check_size()
        except GramError as error:
            self.abort(SubjobFailure(error.code, str(error)))
            return
        self._common.world, self._common.is_committed = world, True
        for member in (each for each in self.members if each.phase is Phase.SUBMITTING):
            member.drop(
                SubjobFailure(Code.COMMIT_OVERDUE, "its site had not answered by the release")
            )
        if world.is_relayed and len(world.hosts) > 1:
            Post(self._common, world, self.members)
        self._news.notify_all()

    def leave(self) -> None:
        """From now on, no failure cancels anything."""
        with self._news:
            self._has_left = True

    def await_staging(self) -> None:
        self._wait(lambda: all(each.is_staged or each.is_settled for each in self.members))

    def await_outcome(self) -> None:
        """Its end, or a failure whose cancels may still be on their way."""
        self._wait(lambda: self.failure or self._are_settled())

    def await_end(self, seconds: float | None = None) -> bool:
        return self._wait(
            lambda: all(each.is_settled for each in self.members + self._removed), seconds
        )

    def await_removed(self) -> None:
        self._wait(lambda: all(each.is_settled for each in self._removed))

    def abort(self, failure: SubjobFailure = CANCELLED) -> None:
        with self._news:
            is_done = all(each.has_ended and not each.failure_code for each in self.subjob_statuses)
            if self.failure or self._has_left or is_done:
                return
            self.failure = failure
            for member in self.members:
                if not member.subjob_status.has_ended:
                    member.drop(
                        SubjobFailure(Code.USER_CANCELLED, "it was cancelled with the rest")
                    )
            self._news.notify_all()

    def _is_ready(self) -> bool:
        return self._barrier.is_ready(self.subjob_statuses, time.time()) and self._are_accepted()

    def _are_settled(self) -> bool:
        return all(each.is_settled for each in self.members)

    def _are_accepted(self) -> bool:
        required = (each for each in self.members if each.terms.start is not StartType.LOOSE)
        return all(each.phase is not Phase.SUBMITTING for each in required)

    def _wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        def is_met() -> object:
            self._review()  # so that nobody acts on a failure that has not yet been judged
            return condition()

        with self._news:
            return bool(self._news.wait_for(is_met, seconds))

    def _oversee(self) -> None:
        """It acts on news, and makes news of the moments at which the barrier changes."""
        was_ready = False
        with self._news:
            while not (self.failure or (self.is_released and self._are_settled())):
                now = time.time()  # first, so that no moment passes unseen
                self._review()
                if (is_ready := self.is_released or self._is_ready()) != was_ready:
                    self._news.notify_all()
                moment = not is_ready and self._barrier.next_change_time(self.subjob_statuses, now)
                self._news.wait(moment - time.time() if moment else None)
                was_ready = is_ready

    def _review(self) -> None:
        common, subjob_statuses = self._common, self.subjob_statuses
        overdue = (
            None
            if self.is_released
            else self._barrier.timeout_failure(subjob_statuses, time.time())
        )
        if failure := fatal_failure(subjob_statuses) or overdue or self._refusal():
            self.abort(failure)
        elif not common.is_committed and self._are_accepted():
            common.is_committed = True
            self._news.notify_all()

    def _refusal(self) -> SubjobFailure | None:
        """One with no barrier may fail as it runs, but it must at least be accepted."""
        for member in self.members:
            if (
                member.terms.start is StartType.NONE
                and member.phase is Phase.FAILED
                and not member.job
            ):
                return fatal_failure([member.subjob_status])
        return None


def seconds_to(deadline: float | None) -> float | None:
    return None if deadline is None else max(0, deadline - time.monotonic())
