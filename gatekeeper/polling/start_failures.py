"""The detection of a service that can start none of its jobs, whatever the cause is."""

from contextlib import suppress
from typing import NamedTuple

from gatekeeper.net.reactor import Reactor
from gatekeeper.polling.polls import Polls
from gatekeeper.store.store import Store
from gram.attributes import SCHEDULER_ATTRIBUTES
from gram.errors import Code, GramError
from gram.request_text import parse_request
from gram.states import State
from jobmanager.model.job import Job
from rsl.tree import canonical, relations

_IN_A_ROW = 3  # failed attempts, after which a service counts as failing
_MEMORY_SECONDS = 3600.0  # With this limit, a service that nobody uses does not stay failing.
_CODES = (Code.IO, Code.COULD_NOT_RUN, Code.SITE_FAULT)
_LIMITS = ("count", "max_time", "max_wall_time", "max_cpu_time", "max_memory")
_REFUSABLE = frozenset(map(canonical, [*SCHEDULER_ATTRIBUTES, *_LIMITS]))
_QUICK_RSL_LENGTH = 4096  # A longer request would take the reactor too long to parse.


class _Failures(NamedTuple):
    """Attempts that have failed one after another."""

    attempts: int = 0
    last_at: float = 0
    reason: str = ""
    identity: str = ""  # the owner of the job that failed last
    blames_service: bool = False  # True if one user's requests cannot explain all the failures


class StartFailures:
    """The latest failed attempts to start a job, for each service."""

    def __init__(self, reactor: Reactor, store: Store, polls: Polls) -> None:
        self._reactor, self._store, self._polls = reactor, store, polls
        self._failures: dict[str, _Failures] = {}

    def observe_change(self, before: Job, job: Job) -> None:
        was_unstarted = not (before.status.scheduler_id or before.state.is_final)
        if job.spec.is_helper or job.is_group or not was_unstarted:
            return
        if job.status.scheduler_id:
            self._failures.pop(job.spec.service, None)
        elif job.state is State.FAILED and job.status.failure_code in _CODES:
            was_refused = job.status.failure_code == Code.COULD_NOT_RUN
            self._count(job, job.status.reason, blames_user=was_refused and not self._is_plain(job))

    def observe_delay(self, job: Job, reason: str) -> None:
        """Count a submission that was delayed, unless its account may just be at its limit."""
        if job.may_submit and not job.status.scheduler_id and not self._polls.has_others_like(job):
            self._count(job, reason, blames_user=False)

    def error_for_service(self, service: str) -> str:
        """Return why the service seems unable to start jobs, or ""."""
        recent = self._recent_failures(service)
        if recent.attempts < _IN_A_ROW or not recent.blames_service:
            return ""
        return (
            f"the last {recent.attempts} attempts to start a job have failed: {recent.reason}; "
            "this error ends when a job starts"
        )

    def _count(self, job: Job, reason: str, *, blames_user: bool) -> None:
        recent = self._recent_failures(job.spec.service)
        is_other_identity = recent.identity not in ("", job.spec.identity)
        blames_service = recent.blames_service or is_other_identity or not blames_user
        self._failures[job.spec.service] = _Failures(
            recent.attempts + 1, self._reactor.seconds(), reason, job.spec.identity, blames_service
        )

    def _recent_failures(self, service: str) -> _Failures:
        recent = self._failures.get(service, _Failures())
        return recent if self._reactor.seconds() < recent.last_at + _MEMORY_SECONDS else _Failures()

    def _is_plain(self, job: Job) -> bool:
        """Return True if the request asks for nothing that a working scheduler might refuse."""
        with suppress(GramError):
            request = parse_request(self._store.original_request(job.id), _QUICK_RSL_LENGTH)
            return not _REFUSABLE.intersection(relation.name for relation in relations(request))
        return False
