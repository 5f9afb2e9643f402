"""A subjob's lease, and the other requests that a co-allocator sends to the subjob's site.

A site that is reached by GRAM has no barrier. There `two_phase` is the lease, and the commit is the
release.
"""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from clients.jobs.handle import JobHandle
from clients.transport.retry import with_retries
from duroc.request import StartType, SubjobTerms, as_relations
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import State
from gram.subjob import World
from rsl.tree import Boolean, assignment, relations, sequence

_RENEWALS = 4  # how often a lease is renewed within its length
_TIMEOUT_LEASES = 2  # After this many lease lengths, a release or a cancel has failed.
_BRIEF_SECONDS = 4.0


def as_subjob(terms: SubjobTerms, lease: int, request: Boolean, is_https: bool) -> Boolean:
    """Return the request with the attributes that make the job wait for its release."""
    two_phase = assignment("two_phase", str(lease))
    if is_https:
        added = (*as_relations(terms), two_phase, assignment("lease", str(lease)))
        return Boolean("&", (*request.operands, *added))
    index = sequence("GLOBUS_DUROC_SUBJOB_INDEX", str(terms.index))
    environments = (relation for relation in relations(request) if relation.name == "environment")
    variables = (value for relation in environments for value in relation.values)
    dropped = ("environment",) if terms.start is StartType.NONE else ("environment", "starttime")
    kept = (relation for relation in relations(request) if relation.name not in dropped)
    return Boolean("&", (*kept, assignment("environment", index, *variables), two_phase))


class SubjobLease:
    """A subjob's lease, which a thread renews until `stop_renewing`. Methods raise `GramError`."""

    def __init__(self, job: JobHandle, terms: SubjobTerms, lease: int) -> None:
        self._job, self._terms, self._lease = job, terms, lease
        self.is_held_by_commit = not job.has_barrier and terms.start is not StartType.NONE
        self._is_stopped = threading.Event()
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def stop_renewing(self) -> None:
        self._is_stopped.set()

    def release(self, world: World) -> None:
        if self._job.has_barrier or self.is_held_by_commit:
            visible_world = (
                world if self._terms.index in world.hosts else World({}, world.is_relayed)
            )
            self._with_deadline(partial(self._job.release_barrier, visible_world))

    def check(self) -> bool:
        """Return True if the subjob is still at its barrier. Raise if it has failed or is lost."""
        job = copy.copy(self._job)  # Another thread changes the fields of the original.
        status = self._with_deadline(job.status)
        if status.state is State.FAILED:
            raise GramError(status.failure_code, status.reason)
        return not job.has_barrier or bool(job.fields["barrier"]["hosts"])

    def cancel(self, *, may_be_released: bool) -> None:
        """Cancel the subjob. Wait only briefly for the site if the lease will end the job too."""
        has_lease = self._job.has_barrier or self.is_held_by_commit
        if may_be_released or not has_lease:
            self._with_deadline(self._job.cancel)
            return
        try:
            self._with_deadline(self._job.cancel, _BRIEF_SECONDS)
        except GramError as error:
            raise GramError(
                error.code, f"{error}; the job will end when its lease expires"
            ) from None

    def _keep_renewing(self) -> None:
        while not self._is_stopped.wait(self._lease / _RENEWALS):
            with suppress(GramError):  # A site that restarts begins the lease again.
                self._job.renew_lease()

    def _with_deadline(self, request: Callable[[], Status], seconds: float | None = None) -> Status:
        """Run `request` with a deadline, since a connection to a silent site can hang."""
        seconds = seconds or _TIMEOUT_LEASES * self._lease
        result: Future[Status] = Future()

        def run() -> None:
            try:
                result.set_result(with_retries(request, seconds))
            except GramError as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(seconds + 1)
        except TimeoutError:
            raise GramError(Code.CONNECTION_BROKE, "the request to the site timed out") from None
