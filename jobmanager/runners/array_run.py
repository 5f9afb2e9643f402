"""What the runners of arrays share: reading the tasks' outcomes, reporting them, and waiting.

A manager takes a turn whenever a client asks for the job's status, and otherwise at intervals that
grow while nothing happens.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from adapters.errors import Unavailable
from gram.errors import Code, GramError
from gram.states import State
from gram.tasks import TaskCounts
from gram.usage import Usage
from jobmanager.model.lifecycle import Event
from jobmanager.model.reports import Report
from jobmanager.runners.manager_run import ManagerRun
from jobmanager.runners.task_collector import TaskCollector
from jobmanager.workspace.exit_record import last_script_error
from jobmanager.workspace.failures import cause
from jobmanager.workspace.ledger import Ledger, Piece, open_ledger

_SHORTEST_SECONDS = 0.5
_SHORTEST_AT_SCHEDULER = 0.2  # times poll_seconds, since the disk is shared with a whole cluster
_MAX_TIME_SHARE = 0.1
_LATENESS = 0.25  # of the time for which nothing has happened


@contextmanager
def array_turn(run: ManagerRun) -> Iterator["ArrayTurn"]:
    """Yield a turn. An error with a file only delays the job, whose tasks may be running."""
    try:
        with open_ledger(run.workspace, creates=True) as ledger:
            yield ArrayTurn(run, ledger)
    except OSError as error:
        raise Unavailable(f"cannot use {run.workspace.run_folder}: {cause(error)}") from None


class ArrayTurn:
    """One step of a manager with an array."""

    def __init__(self, run: ManagerRun, ledger: Ledger) -> None:
        self._run, self.ledger = run, ledger
        self._started_at, self._wishes = time.monotonic(), self._current_wishes()

    def _current_wishes(self) -> object:
        job = self._run.link.job
        return job.control, job.status.failure_code, job.status.phase

    def collect(self, ending: Iterable[Piece] = ()) -> None:
        status = self._run.job.status
        why_killed = f"the job was stopped, because {status.reason}" if status.failure_code else ""
        TaskCollector(self._run.workspace, self.ledger, why_killed).collect(ending)

    def report(self, report: Report = Report()) -> None:  # noqa: B008 - it is immutable
        """Send the report with the counts of the tasks, if anything in it is new."""
        job, counts = self._run.job, self.ledger.counts()
        scheduler_id = report.scheduler_id or job.status.scheduler_id
        has_started = job.state is State.PENDING and counts.running + counts.done + counts.failed
        if has_started or (counts, scheduler_id) != (job.status.tasks, job.status.scheduler_id):
            events = (Event.STARTED,) if has_started else ()
            self._run.report(replace(report, tasks=counts, events=events))

    def report_end(self) -> None:
        """Report the job's exit. Its code is that of the failed task with the lowest index."""
        self.report()
        job, ledger, counts = self._run.job, self.ledger, self.ledger.counts()
        if counts.never_started == counts.total:
            reason = ledger.last_reason() or "its workers were killed or could not start"
            message = f"no task has started: {reason}{last_script_error(self._run.workspace)}"
            raise GramError(Code.COULD_NOT_RUN, message)
        first_failed = next(ledger.outcomes(only_failed=True), None)
        exit_code = (first_failed and first_failed.exit_code) or int(counts.done < counts.total)
        wall_seconds = max(0, time.time() - (job.status.started_at or time.time()))
        usage = Usage(wall_seconds=wall_seconds, cpu_seconds=ledger.variable("cpu seconds"))
        self._run.report_exit(exit_code, usage, _summary(counts))

    def wait(self, ended: int | None = None) -> None:
        """Wait for the next turn, which comes at once if `ended` turns readable."""
        run = self._run
        if self._current_wishes() != self._wishes:  # The job has changed during this turn.
            return
        until = time.time() + self._pause()
        if not run.can_stream:
            run.return_job(until, ended)
        for _ in run.stream_output([] if ended is None else [ended], until):
            pass

    def _pause(self) -> float:
        run, longest = self._run, self._run.workspace.host.service.poll_seconds
        least = max(_SHORTEST_SECONDS, (time.monotonic() - self._started_at) / _MAX_TIME_SHARE)
        if run.can_stream:
            return min(least, longest)
        if run.job.is_batch:
            least = max(least, longest * _SHORTEST_AT_SCHEDULER)
        quiet_seconds = time.time() - run.workspace.ledger.stat().st_mtime
        return min(max(least, quiet_seconds * _LATENESS), longest)


def _summary(counts: TaskCounts) -> str:
    if counts.done == counts.total:
        return ""
    failed = f"{counts.failed:,} of {counts.total:,} tasks failed"
    return (
        f"{failed}, and {counts.never_started:,} never started" if counts.never_started else failed
    )
