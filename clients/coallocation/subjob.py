"""The code that submits, follows, releases and cancels one subjob for its co-allocator.

One thread submits the subjob, to one alternative after another, and follows it. A second thread
releases or cancels it.
"""

import enum
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from clients.coallocation.condition import SelectiveCondition
from clients.coallocation.lease import SubjobLease, as_subjob
from clients.jobs.handle import JobHandle
from clients.jobs.submission import JobPlan, Submission
from clients.transport.index import contact_named
from clients.transport.user import User
from duroc.barrier import SubjobFailure, SubjobStatus
from duroc.request import Alternative, StartType, SubjobRequest, Timing
from gram.contacts import ServiceContact, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import Status
from gram.states import State
from gram.subjob import World
from rsl.tree import Boolean

OUTPUT_UNREAD = SubjobFailure(Code.USER_CANCELLED, "nobody was reading its output")

_REPLY_SECONDS = 3.0  # the wait for a dropped submission's reply; after it, the lease ends the job
_LAG_SECONDS = 0.5


class SubjobPhase(enum.StrEnum):
    SUBMITTING = "SUBMITTING"
    PENDING = "PENDING"
    CHECKED_IN = "CHECKED_IN"
    RELEASED = "RELEASED"
    DONE = "DONE"
    FAILED = "FAILED"


@dataclass
class SharedState:
    """The state that the subjobs of a request share. `condition` guards their own state too."""

    user: User
    timing: Timing
    plan_for: Callable[[ServiceContact, Boolean, str], JobPlan]
    site: ServiceContact | None
    stays: bool  # True if the client stays until the subjobs have ended
    condition: SelectiveCondition = field(default_factory=SelectiveCondition)
    on_change: Callable[["SubjobDriver"], None] = lambda _: None
    on_retry: Callable[["SubjobDriver", SubjobFailure], None] = lambda *_: None
    is_committed: bool = False
    world: World | None = None  # set once the release has been decided

    def wait(self, predicate: Callable[[], object], seconds: float | None = None) -> bool:
        return self.condition.wait_until(predicate, seconds)

    def set(self, target: object, **values: object) -> None:
        """Set attributes of `target`, and wake the threads that wait for the change."""
        with self.condition:
            vars(target).update(values)
            self.condition.notify_all()


class SubjobDriver:
    """The threads and the state of one subjob."""

    def __init__(self, shared: SharedState, subjob: SubjobRequest) -> None:
        self._shared, self.terms = shared, subjob.terms
        self._alternatives = [(contact_of(alt, shared.site), alt) for alt in subjob.alternatives]
        for contact, _ in self._alternatives:
            if not is_ssh(contact.host):
                # A missing proxy is reported before threads start.
                shared.user.at(contact.host, contact.port)
        self.phase, self.status = SubjobPhase.SUBMITTING, SubjobStatus(terms=subjob.terms)
        self.job: JobHandle | None = None
        self.error: GramError | None = None  # the last refusal, or why the cancel failed
        self.dropped: SubjobFailure | None = None  # why the co-allocator no longer wants the subjob
        self.is_staged = False
        self.needs_check = False  # The co-allocator waits for the site to confirm the subjob.
        self.is_release_sent = False  # The site has stored the release.
        self.is_routing = False  # While messages are routed, the site must not clean up.
        self.is_settled = False  # There is nothing more to wait for.

    @property
    def is_past_barrier(self) -> bool:
        return self.is_release_sent or self.status.has_ended

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def drop(self, failure: SubjobFailure) -> None:
        """Have the subjob cancelled, and record why."""
        self._shared.set(self, dropped=self.dropped or failure)
        if not self.job:
            timer = threading.Timer(_REPLY_SECONDS, self._give_up_if_no_job)
            timer.daemon = True
            timer.start()

    def _give_up_if_no_job(self) -> None:
        if not self.job:
            self._give_up()

    def _update(self, phase: SubjobPhase | None = None, **changes: Any) -> None:
        with self._shared.condition:
            if not self.status.has_ended:
                is_new = phase not in (None, self.phase)
                changed = replace(self.status, **changes)
                if is_new or changed != self.status:
                    self._shared.set(self, phase=phase or self.phase, status=changed)
                if is_new:
                    self._shared.on_change(self)

    def _fail(self, failure: SubjobFailure) -> None:
        failure = self.dropped or failure
        self._update(
            SubjobPhase.FAILED, has_ended=True, failure_code=failure.code, reason=failure.reason
        )

    def _give_up(self) -> None:
        """Stop waiting for the subjob. Unless it has ended, it counts as failed."""
        self._fail(SubjobFailure(Code.SITE_FAULT, "the client lost track of the subjob"))
        self._shared.set(self, is_settled=True)

    def _run(self) -> None:
        try:
            while not self.status.has_ended:
                self._attempt(*self._alternatives.pop(0))
        finally:
            self._give_up()

    def _attempt(self, contact: ServiceContact, alternative: Alternative) -> None:
        shared = self._shared
        plan = shared.plan_for(contact, alternative.request, self.terms.label)
        adapt = partial(as_subjob, self.terms, shared.timing.lease_seconds)
        with Submission(shared.user, plan._replace(cancel_on=(), adapt=adapt)) as submission:
            try:
                if submission.submit(commits=False) is None:  # A dry run has passed.
                    self._update(SubjobPhase.DONE, has_ended=True)
                    return
                self.error = None
                status = self._follow(submission)
            except GramError as error:
                self.error = error
                self._try_next(SubjobFailure(error.code, str(error)))
                return
            except BrokenPipeError:  # As in `| head`. The job has been cancelled.
                self._fail(OUTPUT_UNREAD)
                return
            if status.state is State.DONE:
                self._update(SubjobPhase.DONE, has_ended=True, exit_code=status.exit_code or 0)
            else:
                self._try_next(SubjobFailure(status.failure_code, status.reason))
            shared.wait(lambda: not self.is_routing or self.dropped)
            with suppress(GramError):
                submission.finish(status)

    def _try_next(self, failure: SubjobFailure) -> None:
        """Go on to the next alternative, or fail if there is none or the program may have run."""
        with self._shared.condition:
            has_started = self.terms.start is StartType.NONE and self.is_staged
            if self._shared.world or has_started or self.dropped or not self._alternatives:
                self._fail(failure)
            else:
                self.job, self.is_staged = None, False
                self._shared.on_retry(self, failure)
                self._update(SubjobPhase.SUBMITTING, hosts=None)

    def _follow(self, submission: Submission) -> Status:
        shared, is_over = self._shared, threading.Event()
        lease = SubjobLease(submission.job, self.terms, shared.timing.lease_seconds)
        self.job = submission.job
        self._update(SubjobPhase.PENDING)
        if lease.is_held_by_commit:
            self._update(SubjobPhase.CHECKED_IN, hosts="")
        threading.Thread(target=self._control, args=[lease, is_over], daemon=True).start()
        try:
            if lease.is_held_by_commit:
                shared.wait(lambda: self.dropped or self.is_release_sent)
            elif shared.wait(lambda: self.dropped or shared.is_committed) and not self.dropped:
                with suppress(GramError):  # The job's status will show any failure.
                    submission.job.commit()
            for status in submission.states(self._on_fields):
                self._on_status(status)
            return status
        except GramError:  # The subjob will count as failed, so it must not keep running.
            with suppress(GramError):
                lease.cancel(may_be_released=False)
            raise
        finally:
            lease.stop_renewing()
            is_over.set()
            shared.set(self)

    def _on_status(self, status: Status) -> None:
        if not self.is_staged and status.state not in (State.UNSUBMITTED, State.STAGE_IN):
            self._shared.set(self, is_staged=True)

    def _on_fields(self, fields: Json) -> None:
        self._on_status(Status(State[fields["state"]]))
        if not (barrier := fields["barrier"]):
            return
        with self._shared.condition:
            if barrier["released"] and barrier["hosts"]:
                self._update(SubjobPhase.RELEASED, was_released=True)
            elif not self._shared.world:
                phase = SubjobPhase.CHECKED_IN if barrier["hosts"] else SubjobPhase.PENDING
                self._update(phase, hosts=barrier["hosts"])

    def _control(self, lease: SubjobLease, is_over: threading.Event) -> None:
        """Check, release or cancel the subjob when the co-allocator asks for that."""
        shared = self._shared

        def is_decided() -> bool:
            return bool(shared.world or self.dropped or is_over.is_set())

        while shared.wait(lambda: is_decided() or self.needs_check) and not is_decided():
            self._check_at_barrier(lease, is_over)
        if shared.world and not self.dropped and not is_over.is_set():
            self._release(lease, shared.world)
        lease.stop_renewing()
        shared.wait(lambda: self.dropped or is_over.is_set())
        if not is_over.is_set():
            self._cancel(lease, is_over)

    def _check_at_barrier(self, lease: SubjobLease, is_over: threading.Event) -> None:
        shared = self._shared

        def has_left() -> bool:
            return bool(self.status.hosts is None or self.dropped or is_over.is_set())

        try:
            while not lease.check() and not shared.wait(has_left, _LAG_SECONDS):
                pass  # The subjob has left its barrier, and that update will arrive soon.
        except GramError as error:
            with shared.condition:  # No thread may see the subjob dropped but not yet failed.
                if not is_over.is_set():
                    self._abandon(error, "it was lost before the release")
        shared.set(self, needs_check=self.needs_check and is_over.is_set())

    def _release(self, lease: SubjobLease, world: World) -> None:
        try:
            lease.release(world)
        except GramError as error:
            self._abandon(error, "the release did not reach its site")
            return
        if self.status.hosts is not None or self.terms.start is StartType.NONE:
            self._update(SubjobPhase.RELEASED, was_released=True)
        self._shared.set(self, is_release_sent=True)

    def _abandon(self, error: GramError, cause: str) -> None:
        failure = SubjobFailure(error.code, f"{cause}: {error}")
        self.drop(failure)
        self._fail(failure)

    def _cancel(self, lease: SubjobLease, is_over: threading.Event) -> None:
        try:
            lease.cancel(may_be_released=bool(self._shared.world))
        except GramError as error:
            message = f"{self.job and self.job.contact} could not be cancelled: {error}"
            self.error = GramError(error.code, message)
        if self.error or not is_over.wait(self._shared.timing.lease_seconds):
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
