"""The library's `coallocate` and `Coallocation`, which run a multi-request."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass

from clients import settings
from clients.broker.placement import with_places
from clients.coallocation.coallocator import Coallocator, seconds_to
from clients.coallocation.subjob import SharedState, SubjobDriver, contact_of
from clients.jobs.defaults import with_required_queue
from clients.jobs.file_grants import sources_of
from clients.jobs.https_job import HttpsJob
from clients.jobs.submission import JobPlan, RunOptions
from clients.transport.index import contact_named
from duroc.request import split
from gass.snapshots import SnapshotStore
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gramway._job import AnyPath, Job
from gramway._site import Description, Site, as_request, user_with
from rsl.tree import Boolean, Request, is_multi


def coallocate(
    rsl: str | Request | list[Description],
    *,
    site: str | None = None,
    proxy: AnyPath | None = None,
    trust: AnyPath | None = None,
    **outside: object,
) -> "Coallocation":
    """Submit a `+` request, or a list of subjobs. No program starts until `release` or `wait`.

    `site`, by default `$GRAMWAY_SITE`, is the site for subjobs that name none. Other keywords are
    attributes that are written outside the `+`.
    """
    request = (
        Boolean("+", tuple(map(as_request, rsl))) if isinstance(rsl, list) else as_request(rsl)
    )
    if not is_multi(request):
        raise GramError(Code.BAD_RSL, 'give a list of subjobs, or a request with a "+"')
    common = [as_request(outside)] if outside else []
    multi = split(with_required_queue(Boolean("&", (*common, request))))
    default_site = contact_named(text) if (text := site or settings.default_site()) else None
    names = [option.contact for subjob in multi.subjobs for option in subjob.alternatives]
    sites = (
        [
            contact_of(option, default_site)
            for subjob in multi.subjobs
            for option in subjob.alternatives
        ]
        if default_site or all(names)
        else []
    )
    user = user_with(sites, proxy, trust)
    multi = multi if default_site else with_places(user, multi)

    snapshots = SnapshotStore()
    parts = (option.request for subjob in multi.subjobs for option in subjob.alternatives)
    inputs = {part: snapshots.take(sources_of(part)) for part in parts}

    options = RunOptions(shows_output=False, dry_run=multi.whole.flag("dry_run"))

    def plan_for(contact: ServiceContact, request: Boolean, _label: str) -> JobPlan:
        snapshot = inputs.get(request) or snapshots.take(sources_of(request))
        return options.plan_for(contact, request)._replace(inputs=snapshot)

    shared = SharedState(user, multi.timing, plan_for, default_site, stays=True)
    return Coallocation(Coallocator(shared, multi))


@dataclass(frozen=True, kw_only=True)
class Subjob:
    """A subjob's status at one moment."""

    label: str
    index: int
    state: str  # SUBMITTING, PENDING, CHECKED_IN, RELEASED, DONE or FAILED
    contact: str | None
    exit_code: int | None
    error_code: int | None
    reason: str | None


class Coallocation(AbstractContextManager["Coallocation"]):
    """A multi-request in progress, which `coallocate` returns.

    Any thread may use it. Each method raises `gramway.Error` if it fails.
    """

    def __init__(self, group: Coallocator) -> None:
        self._group, self._sites = group, list[Site]()
        group.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect. This cancels the request before its release, but not after it."""
        if not self._group.is_released or self._group.failure:
            self.cancel()
        self._group.await_removed()
        while self._sites:
            self._sites.pop().close()

    @property
    def subjobs(self) -> dict[str, Subjob]:
        """The current status of each subjob, by label."""
        return {subjob.terms.label: as_subjob(subjob) for subjob in self._group.subjobs}

    def job(self, label: str) -> Job:
        """Return a subjob as a `Job`, which gives access to its output and files."""
        job = self._group.subjob(label).job
        if not isinstance(job, HttpsJob):
            raise GramError(Code.NOT_NOW, f"{label} is not a job at a gramway site")
        site = Site(job.api.clone())
        self._sites.append(site)
        return site.job(str(job.contact))

    def add(self, subjob: Description) -> None:
        """Add a subjob. This is possible only before the release."""
        self._group.change(None, as_request(subjob))

    def remove(self, label: str) -> None:
        """Cancel and remove a subjob. This is possible only before the release."""
        self._group.change(label, None)

    def replace(self, label: str, subjob: Description) -> None:
        """Replace a subjob. The new one keeps the index, and the label unless it has its own."""
        self._group.change(label, as_request(subjob))

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until all subjobs are at the barrier. Return False after `timeout` seconds."""
        deadline = None if timeout is None else time.monotonic() + timeout
        is_ready = self._group.await_barrier(timeout)
        self._raise_if_failed(deadline)
        return is_ready

    def release(self) -> None:
        """Wait until all subjobs are at the barrier, and then start their programs."""
        self._group.release()
        self._raise_if_failed()

    def wait(self, timeout: float | None = None) -> int:
        """Release the subjobs if necessary, and wait until they have ended.

        This returns the exit status that a command would have, or raises `TimeoutError`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        self._group.release(deadline)
        if not self._group.await_end(seconds_to(deadline)):
            raise TimeoutError("timed out before all subjobs had ended")
        return self._group.exit_status

    def cancel(self) -> None:
        """Cancel all subjobs, and wait until they have ended."""
        self._group.abort()
        self._group.await_end()

    def _raise_if_failed(self, deadline: float | None = None) -> None:
        if failure := self._group.failure:
            self._group.await_end(seconds_to(deadline))
            raise GramError(failure.code, failure.reason)


def as_subjob(subjob: SubjobDriver) -> Subjob:
    status = subjob.status
    has_exited = status.has_ended and not status.failure_code
    return Subjob(
        label=subjob.terms.label,
        index=subjob.terms.index,
        state=str(subjob.phase),
        contact=str(subjob.job.contact) if subjob.job else None,
        exit_code=status.exit_code if has_exited else None,
        error_code=status.failure_code or None,
        reason=status.reason or None,
    )
