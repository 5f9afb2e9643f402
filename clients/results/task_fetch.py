"""The fetching of an array's results, which can start as soon as its first task has ended."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from clients.jobs.requests import STREAMS
from clients.jobs.tasks import task_in, tasks_of
from clients.results.download import ResultEntry, ResultsResponse
from clients.results.job_fetch import FetchOutcome, JobFetcher
from clients.results.task_places import TaskPlaces
from clients.results.user_log import log_task_end
from clients.transport.retry import with_retries
from gram.arrays import Indices, fill
from gram.errors import Code, GramError
from gram.tasks import TaskState, TaskStatus


@dataclass
class _Batch:
    """The tasks of one response."""

    cursor: int
    tasks: list[TaskStatus] = field(default_factory=list)
    incomplete: set[int] = field(default_factory=set)  # the indices of those with any problem


class TaskFetcher(JobFetcher):
    """One fetch of the results of an array's ended tasks, or of one such task."""

    _task: TaskStatus  # the task whose entries are being read

    def run(self) -> FetchOutcome:
        options, plan, results = self._options, self._plan, self._results
        if results.is_cleaned:
            return self._without_results()
        if error := self._make_destination():
            return FetchOutcome(error=error)
        cursor, self._has_others = options.after, False
        self._places = TaskPlaces(self._job.contact, plan, self._journal)
        self._has_streams = bool(plan.stdout or plan.stderr or plan.log)
        takes_files = options.with_files and plan.names != []
        takes_files &= results.expects_fetch or (
            options.is_explicit and (results.has_files or results.has_unsent_files)
        )
        with closing(self._places), self._collecting_errors():
            while (takes_files or self._has_streams) and (batch := self._fetch_batch(cursor)).tasks:
                cursor = batch.cursor
        if self._status.state.is_final and self._job.contact.task is None and not options.is_early:
            for task in tasks_of(self._job, [TaskState.NEVER_STARTED]) if plan.log else ():
                self._log_end(task)
            self._confirm_if_whole(takes_files)
        return replace(self._outcome(), cursor=cursor)

    def _fetch_batch(self, after: int) -> _Batch:
        """Fetch the next tasks, and let the site delete what has arrived whole."""
        error_count, missing_count = len(self._errors), len(self._missing)

        def try_once() -> _Batch:
            del self._errors[error_count:], self._missing[missing_count:]
            return self._download_batch(after)

        batch = with_retries(try_once)
        places, moves = self._writer.places, self._places.moves
        for old in moves.keys() & places.keys():
            places[moves[old]] = moves[places.pop(old)]
        self._writer.sync()
        if complete := sorted({task.index for task in batch.tasks} - batch.incomplete):
            with_retries(
                partial(
                    self._job.collect_tasks,
                    Indices.of(complete),
                    self._plan.names,
                    self._plan.folders,
                )
            )
        if on_task := self._options.on_task:
            for task in batch.tasks:
                on_task(task)
        return batch

    def _download_batch(self, after: int) -> _Batch:
        plan = self._plan
        chunks = self._job.task_results(plan.names, plan.folders, after, self._has_streams)
        with closing(chunks):
            download = ResultsResponse(chunks)
            batch, moved = _Batch(download.cursor), self._moved
            self._moved = replace(
                moved,
                total_bytes=moved.total_bytes + download.bytes,
                total_files=moved.total_files + download.files,
            )
            for entry in _without_parent_folders(download.entries()):
                problem_count = len(self._errors) + len(self._missing)
                if entry.kind == "task":
                    batch.tasks.append(task_in(entry.task))
                    self._begin_task(batch.tasks[-1], entry)
                elif not batch.tasks:
                    raise GramError(Code.BAD_MESSAGE, "the site sent a result of no task")
                elif entry.kind == "stream":
                    self._save_stream(entry, download.content())
                elif entry.kind != "folder" or _is_named(entry, self._task):
                    self._save_entry(entry, download)
                # The folders of a submit file's job wait for `gramway fetch`.
                has_rest = entry.task.get("others") and not (
                    plan.folders or self._options.is_attached
                )
                if has_rest or len(self._errors) + len(self._missing) > problem_count:
                    batch.incomplete.add(self._task.index)
        return batch

    def _begin_task(self, task: TaskStatus, entry: ResultEntry) -> None:
        self._task, self._task_plan = task, self._plan.for_task(task.index)
        self._has_others |= bool(entry.task.get("others"))
        if self._plan.cluster:
            self._writer.suffix = f"{self._plan.cluster}.{task.index}"
        self._log_end(task)

    def _log_end(self, task: TaskStatus) -> None:
        plan, key = self._plan.for_task(task.index), f"log {task.index}"
        if plan.log and not self._journal.place_of(key):
            with self._collecting_errors():
                log_task_end(plan, self._job, task)
                self._journal.record(key, Path(plan.log))

    def _save_stream(self, entry: ResultEntry, chunks: Iterator[bytes]) -> None:
        """Write a task's stdout or stderr where its submit file says. The two have two files."""
        path = getattr(self._task_plan, entry.name) if entry.name in STREAMS else None
        if path and not self._writer.has("stream", Path(path), []):
            with self._collecting_errors(Path(path)):
                self._writer.save("stream", Path(path), [], chunks, is_expendable=not entry.size)

    @property
    def _misses_results(self) -> bool:
        """A task that has failed is reported as such, and not for the results that it lacks."""
        return self._task.state is TaskState.DONE

    def _label_of(self, entry: ResultEntry) -> str:
        named = replace(entry, name=fill(entry.name, self._task.input))
        return f"task {self._task.index}: {super()._label_of(named)}"

    def _key_of(self, entry: ResultEntry) -> str:
        return f"{self._task.index} {entry.name}"

    def _place_of(self, entry: ResultEntry) -> tuple[Path, list[str]]:
        return self._places.place_of(self._task, entry.name, entry.path)


def _without_parent_folders(entries: Iterator[ResultEntry]) -> Iterator[ResultEntry]:
    """Leave out the folders that hold files. Those files may go to another place."""
    folders: list[ResultEntry] = []
    for entry in entries:
        if entry.kind == "folder":
            folders.append(entry)
            continue
        yield from (folder for folder in folders if not entry.path.startswith(f"{folder.path}/"))
        folders.clear()
        yield entry
    yield from folders


def _is_named(folder: ResultEntry, task: TaskStatus) -> bool:
    """True for a folder that is itself a result. Others are made only for their files."""
    return folder.path == Path(fill(folder.name, task.input)).name
