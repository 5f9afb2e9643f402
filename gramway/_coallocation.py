"""The library's view of a multi-request."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from clients.broker.placement import with_places
from clients.coallocation.coallocator import Coallocator, seconds_to
from clients.coallocation.subjob import Common, Member
from clients.jobs import requests
from clients.jobs.defaults import with_required_queue
from clients.jobs.file_grants import Files, sources_of
from clients.jobs.https_job import HttpsJob
from clients.jobs.submission import Plan
from clients.transport.index import contact_named, has_index
from duroc.request import split
from gass.snapshots import SnapshotStore
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.request_text import parse_request
from gramway._job import AnyPath, Job
from gramway._site import Description, Site, request_of, user_with
from rsl.tree import Boolean, Relation, Request, is_multi


def coallocate(
    rsl: str | Request | list[Description],
    *,
    site: str | None = None,
    proxy: AnyPath | None = None,
    trust: AnyPath | None = None,
    **outside: object,
) -> "Coallocation":
    """Submit a `+` request, or a list of subjobs. No program starts until `release` or `wait`.

    `site`, by default `$GRAMWAY_SITE`, is for subjobs that name none. Other keywords are
    attributes that stand outside the `+`.
    """
    request = Boolean("+", tuple(map(_request, rsl))) if isinstance(rsl, list) else _request(rsl)
    if not is_multi(request):
        raise GramError(Code.BAD_RSL, 'give a list of subjobs, or a request with a "+"')
    multi = split(
        with_required_queue(Boolean("&", (*([_request(outside)] if outside else []), request)))
    )
    text = site or os.environ.get("GRAMWAY_SITE")
    user, usual = user_with(proxy, trust), contact_named(text) if text else None
    multi = with_places(user, multi) if has_index() and not usual else multi

    snapshots = SnapshotStore()
    named = (each.request for subjob in multi.subjobs for each in subjob.alternatives)
    inputs = {each: snapshots.take(sources_of(each)) for each in named}

    def plan_for(contact: ServiceContact, request: Boolean, _label: str) -> Plan:
        return Plan(
            contact=contact,
            request=requests.with_kept_streams(request),
            files=Files.NAMED if requests.uses_gass_url(request) else Files.NONE,
            inputs=inputs.get(request) or snapshots.take(sources_of(request)),
            dry_run=multi.whole.flag("dry_run"),
        )

    common = Common(user, multi.timing, plan_for, usual, stays=True)
    return Coallocation(Coallocator(common, multi))


@dataclass(frozen=True, kw_only=True)
class Subjob:
    """One at one moment."""

    label: str
    index: int
    state: str  # SUBMITTING, PENDING, CHECKED_IN, RELEASED, DONE or FAILED
    contact: str | None
    exit_code: int | None
    error_code: int | None
    reason: str | None


class Coallocation:
    """Get one from `coallocate`. Any thread may use it. Each method raises `gramway.Error`."""

    def __init__(self, group: Coallocator) -> None:
        self._group, self._sites = group, list[Site]()
        group.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Before the release, this cancels it. After that its subjobs run on."""
        if not self._group.is_released or self._group.failure:
            self.cancel()
        self._group.await_removed()
        while self._sites:
            self._sites.pop().close()

    @property
    def subjobs(self) -> dict[str, Subjob]:
        """By label."""
        return {each.terms.label: as_subjob(each) for each in self._group.members}

    def job(self, label: str) -> Job:
        """For its output and its files."""
        if not isinstance(job := self._group.member(label).job, HttpsJob):
            raise GramError(Code.NOT_NOW, f"{label} is not a job at a gramway site")
        self._sites.append(site := Site(job.api.another()))
        return site.job(str(job.contact))

    def add(self, subjob: Description) -> None:
        self._group.change(None, _request(subjob))

    def remove(self, label: str) -> None:
        self._group.change(label, None)

    def replace(self, label: str, subjob: Description) -> None:
        """The new one takes the old one's index and, unless it has its own, its label."""
        self._group.change(label, _request(subjob))

    def ready(self, timeout: float | None = None) -> bool:
        """Wait until all are at the barrier. Returns whether they are."""
        deadline = None if timeout is None else time.monotonic() + timeout
        is_ready = self._group.await_barrier(timeout)
        self._check(deadline)
        return is_ready

    def release(self) -> None:
        """Once they are, start their programs."""
        self._group.release()
        self._check()

    def wait(self, timeout: float | None = None) -> int:
        """Release it if need be. Gives a command's exit status, or raises `TimeoutError`."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._group.release(deadline)
        if not self._group.await_end(seconds_to(deadline)):
            raise TimeoutError("some of its subjobs have not ended")
        return self._group.exit_status

    def cancel(self) -> None:
        self._group.abort()
        self._group.await_end()

    def _check(self, deadline: float | None = None) -> None:
        if failure := self._group.failure:
            self._group.await_end(seconds_to(deadline))
            raise GramError(failure.code, failure.reason)


def as_subjob(member: Member) -> Subjob:
    subjob_status = member.subjob_status
    return Subjob(
        label=member.terms.label,
        index=member.terms.index,
        state=str(member.phase),
        contact=str(member.job.contact) if member.job else None,
        exit_code=subjob_status.exit_code
        if subjob_status.has_ended and not subjob_status.failure_code
        else None,
        error_code=subjob_status.failure_code or None,
        reason=subjob_status.reason or None,
    )


def _request(given: Description) -> Request:
    if isinstance(given, Mapping):
        return request_of(None, given)
    if not isinstance(given, str | Boolean | Relation):
        raise TypeError(f"a subjob is RSL or a dict, not {type(given).__name__}")
    return parse_request(given) if isinstance(given, str) else given
