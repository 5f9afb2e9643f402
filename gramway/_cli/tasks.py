"""What the commands show of an array's tasks: the bar, the failed tasks and the hints."""

import time
from contextlib import suppress
from itertools import islice

from clients.jobs.https_job import HttpsJob
from clients.jobs.tasks import NOT_DONE, indices_of, tasks_of
from clients.results.fetch import EarlyFetcher
from clients.terminal.command import print_error
from clients.terminal.progress import ProgressLine, bar
from gram.errors import GramError
from gram.job_json import Json
from gram.states import State
from gram.tasks import TaskCounts, TaskState, TaskStatus, counts_in
from gramway._cli import display
from gramway._cli.reporting import warn
from rsl.errors import printable

_SHOWN_AT_END = 5
_SHOWN_LENGTH = 200  # of a list of indices, or of an input


class ArrayWatcher:
    """A follower of a running array, which draws its bar and fetches its results."""

    def __init__(self, job: HttpsJob, line: ProgressLine, *, fetches: bool = True) -> None:
        self._line, self._fetcher = line, EarlyFetcher(job, self._notify) if fetches else None
        self._first: tuple[float, int] | None = None  # a time, and the tasks that had ended by then

    def _notify(self, text: str) -> None:
        self._line.draw("")
        warn(text)

    def update(self, fields: Json) -> None:
        counts, state = counts_in(fields), State[fields["state"]]
        if counts and state in (State.PENDING, State.ACTIVE, State.SUSPENDED):
            share, left = 100 * counts.ended / counts.total, self._time_left(counts, state)
            self._line.draw(f"{bar(share)} {counts}{left and f', {left}'}")
            if self._fetcher:
                self._fetcher.update(fields)

    def _time_left(self, counts: TaskCounts, state: State) -> str:
        """Estimate the time from the rate since this command first saw the array running."""
        if state is not State.ACTIVE:
            self._first = None
            return state.name.lower()
        since, ended_before = self._first = self._first or (time.monotonic(), counts.ended)
        if counts.ended == ended_before:
            return ""
        rate = (counts.ended - ended_before) / (time.monotonic() - since)
        return f"about {display.duration((counts.total - counts.ended) / rate)} left"


def failure_lines(job: HttpsJob, limit: int) -> list[str]:
    """Return lines on an array's first failed tasks, and on those that never started."""
    counts, lines = counts_in(job.fields), []
    if not counts or job.fields["results"]["cleaned"]:
        return []
    if counts.failed and limit:
        tasks = islice(tasks_of(job, [TaskState.FAILED], min(limit, 1000)), limit)
        lines += display.columns([_cells(job, task) for task in tasks], is_cut=False).split("\n")
    if counts.failed > limit:
        lines.append(f"all failed tasks: {_shortened(indices_of(job, [TaskState.FAILED]))}")
    if counts.never_started:
        first = next(tasks_of(job, [TaskState.NEVER_STARTED], 1))
        indices = _shortened(indices_of(job, [TaskState.NEVER_STARTED]))
        lines.append(printable(f"never started: {indices} ({first.reason})"))
    return [f"  {line}" for line in lines]


def _cells(job: HttpsJob, task: TaskStatus) -> list[str]:
    name = f"{job.fields['id'][: display.SHORT_ID_DIGITS]}_{task.index}"
    return [name, _shortened(task.input), task.reason or f"exit code {task.exit_code}"]


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_LENGTH else f"{text[:_SHOWN_LENGTH]}..."


def report_tasks(
    job: HttpsJob, label: str = "", *, is_private: bool = False, can_rerun: bool = True
) -> bool:
    """Say which tasks of an ended array have not succeeded. Return False if it has none such.

    The jobs of a site that `is_private` cannot be named in later commands.
    """
    counts = counts_in(job.fields)
    if not counts or not (counts.failed or (counts.done and counts.never_started)):
        return False
    warn(f"{label}: {counts}" if label else counts)
    with suppress(GramError):  # The exit status still tells of the failure.
        for line in failure_lines(job, _SHOWN_AT_END):
            print_error(line)
        short_id = job.fields["id"][: display.SHORT_ID_DIGITS]
        again = f"--array {indices_of(job, NOT_DONE)}" if is_private else ""
        if can_rerun:
            warn(f"to run only those again, use {again or f'gramway rerun --failed {short_id}'}")
    return True
