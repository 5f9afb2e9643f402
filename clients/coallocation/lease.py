"""What a co-allocator says to a subjob's site.

A site that is reached by GRAM has no barrier. There `two_phase` is the lease, and the commit is
the release.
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

_RENEWALS = 4  # in one lease
_OUT_OF_TOUCH_LEASES = 2  # then a release or a cancel has failed
_BRIEF_SECONDS = 4.0


def as_subjob(terms: SubjobTerms, lease: int, request: Boolean, is_https: bool) -> Boolean:
    waits = assignment("two_phase", str(lease))
    if is_https:
        return Boolean(
            "&", (*request.operands, *as_relations(terms), waits, assignment("lease", str(lease)))
        )
    index = sequence("GLOBUS_DUROC_SUBJOB_INDEX", str(terms.index))
    variables = (
        value for each in relations(request) if each.name == "environment" for value in each.values
    )
    unwanted = ("environment", *["starttime"] * (terms.start is not StartType.NONE))
    kept = (each for each in relations(request) if each.name not in unwanted)
    return Boolean("&", (*kept, assignment("environment", index, *variables), waits))


class Leash:
    """It renews the lease until `slacken`. Its other methods raise `GramError`."""

    def __init__(self, job: JobHandle, terms: SubjobTerms, lease: int) -> None:
        self._job, self._terms, self._lease = job, terms, lease
        self.is_held_by_commit = not job.has_barrier and terms.start is not StartType.NONE
        self._is_slack = threading.Event()
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def slacken(self) -> None:
        self._is_slack.set()

    def release(self, world: World) -> None:
        if self._job.has_barrier or self.is_held_by_commit:
            ours = world if self._terms.index in world.hosts else World({}, world.is_relayed)
            self._in_time(partial(self._job.release_barrier, ours))

    def hail(self) -> bool:
        """Return True if the subjob is still at its barrier. Raise if it has failed or is lost."""
        job = copy.copy(self._job)  # Another thread changes the fields of the original.
        status = self._in_time(job.status)
        if status.state is State.FAILED:
            raise GramError(status.failure_code, status.reason)
        return not job.has_barrier or bool(job.fields["barrier"]["hosts"])

    def cancel(self, *, may_be_released: bool) -> None:
        """A silent site is not waited for if the lease will do as well."""
        has_lease = self._job.has_barrier or self.is_held_by_commit
        if may_be_released or not has_lease:
            self._in_time(self._job.cancel)
            return
        try:
            self._in_time(self._job.cancel, _BRIEF_SECONDS)
        except GramError as error:
            raise GramError(error.code, f"{error}; its lease will end it") from None

    def _keep_renewing(self) -> None:
        while not self._is_slack.wait(self._lease / _RENEWALS):
            with suppress(GramError):  # a site that is restarting starts the lease anew
                self._job.renew_lease()

    def _in_time(self, request: Callable[[], Status], seconds: float | None = None) -> Status:
        """However long a connection to a site that has gone silent would hang."""
        seconds = seconds or _OUT_OF_TOUCH_LEASES * self._lease
        done: Future[Status] = Future()

        def ask() -> None:
            try:
                done.set_result(with_retries(request, seconds))
            except GramError as error:
                done.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        try:
            return done.result(seconds + 1)
        except TimeoutError:
            raise GramError(Code.CONNECTION_BROKE, "the site has stopped answering") from None
