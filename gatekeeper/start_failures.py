"""Noticing that a service can start none of its jobs, whatever the cause is."""

from typing import NamedTuple

from gatekeeper.polls import Polls
from gatekeeper.reactor import Reactor
from gram.errors import Code
from gram.states import State
from jobmanager.job import Job

_IN_A_ROW = 3  # one or two may be the fault of their requests
_MEMORY_SECONDS = 3600.0  # so that a service which nobody uses does not stay failing
_CODES = (Code.IO, Code.COULD_NOT_RUN, Code.SITE_FAULT)


class _Run(NamedTuple):
    length: int
    last_at: float
    reason: str


class StartFailures:
    def __init__(self, reactor: Reactor, polls: Polls) -> None:
        self._reactor, self._polls = reactor, polls
        self._runs: dict[str, _Run] = {}

    def note_change(self, before: Job, job: Job) -> None:
        if job.is_stand_in or job.is_group or before.scheduler_id or before.state.is_final:
            return
        if job.scheduler_id:
            self._runs.pop(job.service, None)
        elif job.state is State.FAILED and job.failure_code in _CODES:
            self._note(job.service, job.reason)

    def note_delay(self, job: Job, reason: str) -> None:
        """Count a submission that was put off, unless its account may just be at its limit."""
        if job.is_cleared and not job.scheduler_id and not self._polls.has_others_like(job):
            self._note(job.service, reason)

    def trouble_of(self, service: str) -> str:
        run = self._current_run(service)
        if run.length < _IN_A_ROW:
            return ""
        return f"the last {run.length} attempts to start a job have failed: {run.reason}"

    def _note(self, service: str, reason: str) -> None:
        length = self._current_run(service).length + 1
        self._runs[service] = _Run(length, self._reactor.seconds(), reason)

    def _current_run(self, service: str) -> _Run:
        run = self._runs.get(service)
        is_recent = run and self._reactor.seconds() < run.last_at + _MEMORY_SECONDS
        return run if run and is_recent else _Run(0, 0, "")
