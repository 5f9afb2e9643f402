"""A sweep: the calls of one function that an executor runs as one array."""

import concurrent.futures
import pickle
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from adapters.units import batches
from clients.results.fetch import FetchOptions, fetch_results
from clients.results.plan import OutputPlan
from clients.results.task_places import incomplete_folder
from clients.transport.retry import with_retries
from gram.arrays import Indices, fill
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import State
from gram.tasks import TaskState, TaskStatus, counts_in
from gramway._functions.chunks import TIME_LIMITS, DefaultChunks
from gramway._functions.interpreter import stderr_of
from gramway._job import Job
from gramway._site import Site, local

T = TypeVar("T")

_RUNNER, _FUNCTION = "gramway-runner.zip", "gramway-function"
_CALLS, _OUTCOMES = "gramway-calls-{}", "gramway-outcomes-{}"
_TIMERS = {"max_wall_time": "ITIMER_REAL", "max_cpu_time": "ITIMER_PROF"}
_TIMER_SIGNALS = signal.SIGALRM, signal.SIGPROF


class RemoteTraceback(Exception):
    """The traceback of an exception at the site. It is the `__cause__` of that exception."""


class Future(concurrent.futures.Future[T]):
    """The future of one call."""

    def __init__(self, pickled_call: bytes = b"") -> None:
        super().__init__()
        self._call, self._has_begun = pickled_call, False
        self._place: tuple[Job, int] | None = None  # its array, and the index of its task
        self._is_placed = threading.Event()
        self.add_done_callback(lambda _: self._is_placed.set())

    @cached_property
    def job(self) -> Job | None:
        """The task that runs the call, or None if the call was never sent. This waits for that."""
        self._is_placed.wait()
        return self._place[0].task(self._place[1]) if self._place else None

    def _begin(self) -> bool:
        """Make the future running, or tell those who wait for it that it has been cancelled."""
        if not self._has_begun:
            self._has_begun = True
            self.set_running_or_notify_cancel()
        return not self.done()

    def _fail(self, error: BaseException) -> None:
        if self._begin():
            self.set_exception(error)

    def _finish(self, pickled: bytes, traceback: str) -> None:
        if traceback:
            self._fail(_exception_from(pickled, traceback))
        elif self._begin():
            try:
                value = pickle.loads(pickled)
            except BaseException as error:  # noqa: BLE001 - loading runs the user's code
                self.set_exception(error)
            else:
                self.set_result(value)


def _exception_from(pickled: bytes, traceback: str) -> BaseException:
    last_line = traceback.strip().rpartition("\n")[2]
    error: BaseException = RuntimeError(f"the call's exception cannot be sent back: {last_line}")
    with suppress(BaseException):  # Its class may be missing here, or need other arguments.
        error = pickle.loads(pickled)
    if isinstance(error, ModuleNotFoundError):
        error.add_note("Install the module at the site, or send its file with file_stage_in.")
    error.__cause__ = RemoteTraceback(f"\n{traceback}")
    return error


class Sweep:
    """The calls of one array. Only the executor's thread uses it, except for `is_abandoned`."""

    job: Job

    def __init__(self, function: bytes, futures: list[Future[Any]], chunksize: int | None) -> None:
        self._function, self._chunksize, self._time_factor = function, chunksize, 1
        self._unfinished = {0: futures}  # by the index of their task
        self._cursor = self._ended = 0
        self._timers: list[str] = []  # the runner's arguments that limit the time of each call
        self.is_abandoned = False  # Nobody wants its results, not even those of running calls.

    def split(self, default: DefaultChunks) -> None:
        """Share the calls among tasks. Without a chunk size, the time limit is for each call."""
        futures = self.futures
        size = self._chunksize or default.size_for(len(futures))
        self._time_factor = 1 if self._chunksize else size
        self._unfinished = dict(enumerate(map(list, batches(futures, size))))

    def send(
        self,
        site: Site,
        service: str | None,
        runner: Path,
        attributes: Mapping[str, Any],
        limit: int | None,
    ) -> None:
        """Submit the array. Its files go into a new folder beside the `runner`."""
        self._folder = folder = Path(tempfile.mkdtemp(dir=runner.parent))
        (folder / _FUNCTION).write_bytes(self._function)
        for index, chunk in self._unfinished.items():
            (folder / fill(_CALLS, str(index))).write_bytes(pickle.dumps([f._call for f in chunk]))
        inputs = {_RUNNER: runner, **{name: folder / name for name in (_FUNCTION, _CALLS)}}
        own_inputs = attributes.get("file_stage_in") or []
        own_inputs = own_inputs.items() if isinstance(own_inputs, Mapping) else own_inputs
        minutes = {name: float(attributes[name]) for name in TIME_LIMITS if attributes.get(name)}
        limits = {name: for_call * self._time_factor for name, for_call in minutes.items()}
        if self._time_factor > 1:  # The site limits only the task, so the runner limits each call.
            self._timers = [f"{_TIMERS[TIME_LIMITS[name]]}={60 * m}" for name, m in minutes.items()]
        self.job = site.submit(
            {**attributes, **limits},
            arguments=[_RUNNER, _FUNCTION, _CALLS, _OUTCOMES, *self._timers],
            array=f"{Indices.of(self._unfinished)}%{limit or 0}",
            service=service,
            file_stage_in=[*own_inputs, *((local(path), name) for name, path in inputs.items())],
            results=_OUTCOMES,
        )
        for index, chunk in self._unfinished.items():
            for future in chunk:
                future._place, future._call = (self.job, index), b""
                future._is_placed.set()

    @property
    def futures(self) -> list[Future[Any]]:
        return [future for chunk in list(self._unfinished.values()) for future in chunk]

    def drop_cancelled(self) -> list[int]:
        """Forget the tasks whose calls have all been cancelled, and return their indices."""
        for future in self.futures:
            if self.is_abandoned:
                future.cancel()
            if future.cancelled():
                future._begin()
        chunks = self._unfinished.items()
        indices = [index for index, chunk in chunks if all(one.cancelled() for one in chunk)]
        for index in indices:
            del self._unfinished[index]
        return indices

    def apply_cancels(self) -> None:
        indices = self.drop_cancelled()
        if self.is_abandoned or (indices and not self._unfinished):
            self.is_abandoned = False
            self.job.cancel()
            return
        for index in indices:
            with suppress(GramError):  # The call then runs, and its result is dropped.
                self.job.task(index).cancel()

    def update(self, fields: Json) -> bool:
        """Finish the futures of the tasks that have ended. Return True if the array has ended."""
        handle, counts = self.job._job, counts_in(fields)
        handle.fields, has_ended = fields, State[fields["state"]].is_final
        if has_ended or (counts and counts.ended > self._ended):
            self._ended = counts.ended if counts else 0
            options = FetchOptions(
                plan=OutputPlan(directory=str(self._folder), names=[_OUTCOMES]),
                after=self._cursor,
                is_early=not has_ended,
                is_attached=True,
                on_task=self._finish_task,
            )
            fetched = fetch_results(handle, options)
            self._cursor = fetched.cursor
            if has_ended and self._unfinished:
                reason = f"the call did not run: {fields['reason']}{stderr_of(self.job)}"
                code = fields["error_code"] or Code.SYSTEM_CANCELLED
                self.fail(fetched.error or GramError(code, reason))
        if has_ended:
            shutil.rmtree(self._folder, ignore_errors=True)
        elif counts and counts.running:
            for task in with_retries(lambda: list(self.job.tasks(TaskState.RUNNING))):
                for future in self._unfinished.get(task.index, ()):
                    future._begin()
        return has_ended

    def fail(self, error: BaseException) -> None:
        """Give the error to each future that has no outcome."""
        for future in self.futures:
            future._fail(error)
        self._unfinished.clear()

    def _finish_task(self, task: TaskStatus) -> None:
        chunk, name = self._unfinished.pop(task.index, []), fill(_OUTCOMES, str(task.index))
        path = self._folder / (incomplete_folder(task.index) if task.was_killed else "") / name
        outcomes = list(_outcomes_in(path))
        for future, outcome in zip(chunk, outcomes, strict=False):
            future._finish(*outcome)
        path.unlink(missing_ok=True)
        if rest := chunk[len(outcomes) :]:
            job = with_retries(partial(self.job.task, task.index))
            reason = task.reason or _how_python_ended(task.exit_code or 0)
            if self._timers and (task.exit_code or 0) - 128 in _TIMER_SIGNALS:
                reason = "a call reached its time limit"
            message = f"task {job.id} ended before the call had returned: {reason}{stderr_of(job)}"
            for future in rest:
                future._fail(GramError(Code.SYSTEM_CANCELLED, message))


def _outcomes_in(path: Path) -> Iterator[tuple[bytes, str]]:
    """Yield the whole outcomes in a file. A task that was killed may have written few or none."""
    with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def _how_python_ended(exit_code: int) -> str:
    with suppress(ValueError):
        return f"Python was killed by {signal.Signals(exit_code - 128).name}"
    return f"Python exited with {exit_code}"
