"""One subjob, as its co-allocator drives it.

One thread submits it, at one place after another, and follows it. Another releases or cancels it.
"""

import enum
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from clients.coallocation.condition import News
from clients.coallocation.lease import Leash, as_subjob
from clients.jobs.handle import JobHandle
from clients.jobs.submission import Plan, Submission
from clients.transport.index import contact_named
from clients.transport.user import User
from duroc.barrier import SubjobFailure, SubjobStatus
from duroc.request import Alternative, StartType, SubjobRequest, Timing
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import Status
from gram.states import State
from gram.subjob import World
from rsl.tree import Boolean

UNREAD = SubjobFailure(Code.USER_CANCELLED, "nobody was reading its output")

_ANSWER_SECONDS = 3.0  # for a submission that is no longer wanted; its lease can do the rest
_LAG_SECONDS = 0.5


class Phase(enum.StrEnum):
    SUBMITTING = "SUBMITTING"
    PENDING = "PENDING"
    CHECKED_IN = "CHECKED_IN"
    RELEASED = "RELEASED"
    DONE = "DONE"
    FAILED = "FAILED"


@dataclass
class Common:
    """What the subjobs of a request share. `news` guards all of their state."""

    user: User
    timing: Timing
    plan_for: Callable[[ServiceContact, Boolean, str], Plan]
    site: ServiceContact | None
    stays: bool
    news: News = field(default_factory=News)
    on_change: Callable[["Member"], None] = lambda _: None
    on_detour: Callable[["Member", SubjobFailure], None] = lambda *_: None
    is_committed: bool = False
    world: World | None = None  # once the release has been decided

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        return self.news.await_that(condition, seconds)

    def set(self, subject: object, **values: object) -> None:
        with self.news:
            vars(subject).update(values)
            self.news.notify_all()


class Member:
    def __init__(self, common: Common, subjob: SubjobRequest) -> None:
        self._common, self.terms = common, subjob.terms
        self._places = [(contact_of(each, common.site), each) for each in subjob.alternatives]
        self.phase, self.subjob_status = Phase.SUBMITTING, SubjobStatus(terms=subjob.terms)
        self.job: JobHandle | None = None
        self.error: GramError | None = None  # its last refusal, or why it was not cancelled
        self.dropped: SubjobFailure | None = None
        self.is_staged = False
        self.is_hailed = False  # and its site has yet to answer
        self.is_told = False  # its site has stored the release
        self.has_post = False  # while it does, the site must not clean it up
        self.is_settled = False  # there is nothing more to wait for

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def drop(self, why: SubjobFailure) -> None:
        self._common.set(self, dropped=self.dropped or why)
        if not self.job:
            timer = threading.Timer(_ANSWER_SECONDS, self._give_up_if_unanswered)
            timer.daemon = True
            timer.start()

    def _give_up_if_unanswered(self) -> None:
        if not self.job:
            self._give_up()

    def _update(self, phase: Phase | None = None, **subjob_status: Any) -> None:
        with self._common.news:
            if not self.subjob_status.has_ended:
                is_new = phase not in (None, self.phase)
                changed = replace(self.subjob_status, **subjob_status)
                if is_new or changed != self.subjob_status:
                    self._common.set(self, phase=phase or self.phase, subjob_status=changed)
                if is_new:
                    self._common.on_change(self)

    def _fail(self, failure: SubjobFailure) -> None:
        why = self.dropped or failure
        self._update(Phase.FAILED, has_ended=True, failure_code=why.code, reason=why.reason)

    def _give_up(self) -> None:
        self._fail(
            SubjobFailure(Code.SITE_FAULT, "it could not be followed")
        )  # unless it has ended
        self._common.set(self, is_settled=True)

    def _run(self) -> None:
        try:
            while not self.subjob_status.has_ended:
                self._attempt(*self._places.pop(0))
        finally:
            self._give_up()

    def _attempt(self, contact: ServiceContact, alternative: Alternative) -> None:
        common = self._common
        plan = common.plan_for(contact, alternative.request, self.terms.label)
        adapt = partial(as_subjob, self.terms, common.timing.lease_seconds)
        with Submission(common.user, replace(plan, cancel_on=(), adapt=adapt)) as submission:
            try:
                if submission.submit(commits=False) is None:  # a dry run
                    self._update(Phase.DONE, has_ended=True)
                    return
                self.error = None
                status = self._follow(submission)
            except GramError as error:
                self.error = error
                self._move_on(SubjobFailure(error.code, str(error)))
                return
            except BrokenPipeError:  # as in `| head`; it has been cancelled
                self._fail(UNREAD)
                return
            if status.state is State.DONE:
                self._update(Phase.DONE, has_ended=True, exit_code=status.exit_code or 0)
            else:
                self._move_on(SubjobFailure(status.failure_code, status.reason))
            common.wait(lambda: not self.has_post or self.dropped)
            with suppress(GramError):
                submission.finish(status)

    def _move_on(self, failure: SubjobFailure) -> None:
        """To its next alternative, unless its program may have run."""
        with self._common.news:
            may_have_run = self._common.world or (
                self.terms.start is StartType.NONE and self.is_staged
            )
            if may_have_run or self.dropped or not self._places:
                self._fail(failure)
            else:
                self.job, self.is_staged = None, False
                self._common.on_detour(self, failure)
                self._update(Phase.SUBMITTING, hosts=None)

    def _follow(self, submission: Submission) -> Status:
        common, is_over = self._common, threading.Event()
        leash = Leash(submission.job, self.terms, common.timing.lease_seconds)
        self.job = submission.job
        self._update(Phase.PENDING)
        if leash.is_held_by_commit:
            self._update(Phase.CHECKED_IN, hosts="")
        threading.Thread(target=self._steer, args=[leash, is_over], daemon=True).start()
        try:
            if leash.is_held_by_commit:
                common.wait(lambda: self.dropped or self.is_told)
            elif common.wait(lambda: self.dropped or common.is_committed) and not self.dropped:
                with suppress(GramError):  # its status will say what has become of it
                    submission.job.commit()
            for status in submission.states(self._on_facts):
                self._on_status(status)
            return status
        except GramError:  # it is about to count as failed, so it must not run on
            with suppress(GramError):
                leash.cancel(may_be_released=False)
            raise
        finally:
            leash.slacken()
            is_over.set()
            common.set(self)

    def _on_status(self, status: Status) -> None:
        if not self.is_staged and status.state not in (State.UNSUBMITTED, State.STAGE_IN):
            self._common.set(self, is_staged=True)

    def _on_facts(self, facts: Json) -> None:
        self._on_status(Status(State[facts["state"]]))
        if not (barrier := facts["barrier"]):
            return
        with self._common.news:
            if barrier["released"] and barrier["hosts"]:
                self._update(Phase.RELEASED, was_released=True)
            elif not self._common.world:
                phase = Phase.CHECKED_IN if barrier["hosts"] else Phase.PENDING
                self._update(phase, hosts=barrier["hosts"])

    def _steer(self, leash: Leash, is_over: threading.Event) -> None:
        common = self._common

        def is_decided() -> bool:
            return bool(common.world or self.dropped or is_over.is_set())

        while common.wait(lambda: is_decided() or self.is_hailed) and not is_decided():
            self._answer_hail(leash, is_over)
        if common.world and not self.dropped and not is_over.is_set():
            self._release(leash, common.world)
        leash.slacken()
        common.wait(lambda: self.dropped or is_over.is_set())
        if not is_over.is_set():
            self._cancel(leash, is_over)

    def _answer_hail(self, leash: Leash, is_over: threading.Event) -> None:
        common = self._common

        def has_left() -> bool:
            return bool(self.subjob_status.hosts is None or self.dropped or is_over.is_set())

        try:
            while not leash.hail() and not common.wait(has_left, _LAG_SECONDS):
                pass  # it has left its barrier, and word of that is on its way
        except GramError as error:
            with common.news:  # nobody may see it dropped but not yet failed
                if not is_over.is_set():
                    failure = SubjobFailure(error.code, f"it was lost before the release: {error}")
                    self.drop(failure)
                    self._fail(failure)
        common.set(self, is_hailed=self.is_hailed and is_over.is_set())

    def _release(self, leash: Leash, world: World) -> None:
        try:
            leash.release(world)
        except GramError as error:
            self.drop(
                failure := SubjobFailure(error.code, f"its release did not reach it: {error}")
            )
            self._fail(failure)
            return
        if self.subjob_status.hosts is not None or self.terms.start is StartType.NONE:
            self._update(Phase.RELEASED, was_released=True)
        self._common.set(self, is_told=True)

    def _cancel(self, leash: Leash, is_over: threading.Event) -> None:
        try:
            leash.cancel(may_be_released=bool(self._common.world))
        except GramError as error:
            words = f"{self.job and self.job.contact} could not be cancelled: {error}"
            self.error = GramError(error.code, words)
        if self.error or not is_over.wait(self._common.timing.lease_seconds):
            self._give_up()


def contact_of(alternative: Alternative, site: ServiceContact | None) -> ServiceContact:
    text = alternative.contact
    try:
        if text and not text.startswith("/"):
            return contact_named(text)
        if site and text:
            return site.with_service(ServiceContact.parse(f"site{text}").service)
        if site:
            return site
    except GramError as error:
        raise GramError(error.code, str(error), alternative.offset) from None
    message = "a subjob names no site; add (resourceManagerContact=HOST), or name one with -r"
    raise GramError(Code.BAD_SERVICE_CONTACT, message, alternative.offset)
