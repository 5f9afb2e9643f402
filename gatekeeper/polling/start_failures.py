"""Noticing that a service can start none of its jobs, whatever the cause is."""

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

_IN_A_ROW = 3
_MEMORY_SECONDS = 3600.0  # so that a service which nobody uses does not stay failing
_CODES = (Code.IO, Code.COULD_NOT_RUN, Code.SITE_FAULT)
_LIMITS = ("count", "max_time", "max_wall_time", "max_cpu_time", "max_memory")
_REFUSABLE = frozenset(map(canonical, [*SCHEDULER_ATTRIBUTES, *_LIMITS]))
_QUICK_RSL_LENGTH = 4096


class _Failures(NamedTuple):
    """Attempts that have failed one after another."""

    length: int = 0
    last_at: float = 0
    reason: str = ""
    identity: str = ""  # of the last
    blames_service: bool = False  # one user's requests do not explain them all


class StartFailures:
    def __init__(self, reactor: Reactor, store: Store, polls: Polls) -> None:
        self._reactor, self._store, self._polls = reactor, store, polls
        self._runs: dict[str, _Failures] = {}

    def note_change(self, before: Job, job: Job) -> None:
        if (
            job.spec.is_helper
            or job.is_group
            or before.status.scheduler_id
            or before.state.is_final
        ):
            return
        if job.status.scheduler_id:
            self._runs.pop(job.spec.service, None)
        elif job.state is State.FAILED and job.status.failure_code in _CODES:
            is_own_fault = job.status.failure_code == Code.COULD_NOT_RUN and not self._is_plain(job)
            self._note(job, job.status.reason, may_be_own_fault=is_own_fault)

    def note_delay(self, job: Job, reason: str) -> None:
        """Count a submission that was put off, unless its account may just be at its limit."""
        if job.may_submit and not job.status.scheduler_id and not self._polls.has_others_like(job):
            self._note(job, reason, may_be_own_fault=False)

    def trouble_of(self, service: str) -> str:
        run = self._current_run(service)
        if run.length < _IN_A_ROW or not run.blames_service:
            return ""
        return (
            f"the last {run.length} attempts to start a job have failed: {run.reason}; "
            "the next job that starts will clear this"
        )

    def _note(self, job: Job, reason: str, *, may_be_own_fault: bool) -> None:
        run = self._current_run(job.spec.service)
        is_other_identity = run.identity not in ("", job.spec.identity)
        blames_service = run.blames_service or is_other_identity or not may_be_own_fault
        now = self._reactor.seconds()
        self._runs[job.spec.service] = _Failures(
            run.length + 1, now, reason, job.spec.identity, blames_service
        )

    def _current_run(self, service: str) -> _Failures:
        run = self._runs.get(service, _Failures())
        return run if self._reactor.seconds() < run.last_at + _MEMORY_SECONDS else _Failures()

    def _is_plain(self, job: Job) -> bool:
        """Return True if the request asks for nothing that a sound scheduler might refuse."""
        with suppress(GramError):
            request = parse_request(self._store.original_request(job.id), _QUICK_RSL_LENGTH)
            return not _REFUSABLE.intersection(each.name for each in relations(request))
        return False
