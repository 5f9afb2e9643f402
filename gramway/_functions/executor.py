"""The library's `Executor`, which runs Python functions at a site.

One thread sends the calls and follows the site's events. The calls of a `map` are one array, and
so are the calls of `submit` that have gathered while that thread was busy.
"""

import concurrent.futures.thread  # Its hook must run after ours, so it is registered first.
import operator
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from clients.jobs.events import listen
from gram.attributes import KNOWN_BY_CANONICAL
from gram.errors import GramError
from gram.job_json import Json
from gramway._functions import interpreter
from gramway._functions.chunks import MAX_TASKS, DefaultChunks
from gramway._functions.sweep import Future, Sweep
from gramway._job import AnyPath
from gramway._site import connect, request_of
from rsl.tree import canonical

P = ParamSpec("P")
T = TypeVar("T")

_GATHER_SECONDS = 0.02  # for a loop that submits many calls
_OWN_ATTRIBUTES = ("executable", "arguments", "array", "each", "results", "directory", "script")
_NOT_FOR_CHECK = ("pack", "hold_state", "start_time", "file_stage_out", "stdout", "stderr")

_open_executors: set["Executor"] = set()


def _finish_calls() -> None:
    for executor in list(_open_executors):
        executor.shutdown()


# The standard executors use this hook too. With `atexit`, thread pools would already be closed.
threading._register_atexit(_finish_calls)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open_executors.clear)


class Executor(concurrent.futures.Executor):
    """An executor that runs each call at a site. A future's `job` is the task that runs it.

    `site`, `proxy` and `trust` are as for `connect`. `python` is the interpreter at the site, which
    must have this program's version. At most `max_workers` tasks of each array run at once. The
    other keywords are the attributes of each task, such as `cpus` and `max_wall_time`.
    """

    def __init__(
        self,
        site: str | None = None,
        *,
        python: AnyPath | None = None,
        max_workers: int | None = None,
        service: str | None = None,
        proxy: AnyPath | None = None,
        trust: AnyPath | None = None,
        **attributes: object,
    ) -> None:
        attributes = {KNOWN_BY_CANONICAL.get(canonical(k), k): v for k, v in attributes.items()}
        for name in (name for name in attributes if name in _OWN_ATTRIBUTES):
            raise TypeError(f"an executor sets {name} itself; remove it")
        if max_workers is not None and max_workers < 1:
            raise ValueError("max_workers must be 1 or more")
        request_of(None, attributes)  # This reports a value of the wrong type at once.
        self._site, self._service = connect(site, proxy=proxy, trust=trust), service
        self._python = str(python or interpreter.default_python(self._site._api.site.host))
        self._attributes = {**attributes, "executable": self._python}
        self._limit = max_workers
        self._max_workers = max_workers or MAX_TASKS  # Dask submits this many at a time.
        self._chunks = DefaultChunks()
        self._lock, self._is_closing = threading.Lock(), False
        self._new_calls: list[Future[Any]] = []
        self._new_sweeps: list[Sweep] = []
        self._sweeps: dict[str, Sweep] = {}  # those that have been sent, by contact
        self._events: queue.SimpleQueue[Json | GramError | None] = queue.SimpleQueue()
        self._has_cancels = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="gramway executor", daemon=True)
        self._thread.start()
        _open_executors.add(self)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Send a call to the site, and return its future."""
        future: Future[T] = self._future_for((partial(fn, *args, **kwargs),))
        self._add(lambda: self._new_calls.extend([] if future.done() else [future]))
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
    ) -> Iterator[T]:
        """Run the calls as one array, and yield their results in order.

        Each task makes `chunksize` calls, within the executor's time limit. By default the time
        limit is for each call, and the calls are shared among about 256 tasks, or fewer on fork.
        """
        if chunksize is not None and chunksize < 1:
            raise ValueError("chunksize must be 1 or more")
        deadline = None if timeout is None else time.monotonic() + timeout
        futures = [Future[T](cloudpickle.dumps(call)) for call in zip(*iterables, strict=False)]
        sweep = Sweep(cloudpickle.dumps(fn), futures, chunksize)
        self._add(lambda: self._new_sweeps.append(sweep))
        return self._results_of(sweep, futures[::-1], deadline)

    def _results_of(
        self, sweep: Sweep, futures: list[Future[T]], deadline: float | None
    ) -> Iterator[T]:
        """Yield the results from the list's end. If the caller stops early, cancel the rest."""
        try:
            while futures:
                yield futures.pop().result(deadline and deadline - time.monotonic())
        finally:
            if not all(future.done() for future in sweep.futures):
                sweep.is_abandoned = True
                self._note_cancel()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. With `wait`, wait until all have ended."""
        with self._lock:
            self._is_closing = True
        for future in self._futures() if cancel_futures else ():
            future.cancel()
        self._note_cancel()
        if wait:
            self._thread.join()
            _open_executors.discard(self)

    def __exit__(self, error_type: object, *_: object) -> None:
        """Wait for the calls. After Ctrl-C, cancel them, the running ones too."""
        if error_type is not KeyboardInterrupt:
            with suppress(KeyboardInterrupt):
                self.shutdown()
                return
        with self._lock:
            for sweep in [*self._new_sweeps, *self._sweeps.values()]:
                sweep.is_abandoned = True
        self.shutdown(cancel_futures=True)
        if error_type is None:
            raise KeyboardInterrupt

    def _futures(self) -> list[Future[Any]]:
        with self._lock:
            sweeps = [*self._new_sweeps, *self._sweeps.values()]
            return [*self._new_calls, *(future for sweep in sweeps for future in sweep.futures)]

    def _future_for(self, arguments: tuple[object, ...]) -> Future[Any]:
        try:
            future = Future[Any](cloudpickle.dumps(arguments))
        except Exception as error:  # noqa: BLE001 - the future raises it, as with a process pool
            (future := Future[Any]())._fail(error)
        future.add_done_callback(lambda done: self._note_cancel() if done.cancelled() else None)
        return future

    def _note_cancel(self) -> None:
        self._has_cancels = True
        self._events.put(None)

    def _add(self, add: Callable[[], None]) -> None:
        with self._lock:
            if self._error:
                raise self._error
            if self._is_closing:
                raise RuntimeError("cannot schedule new futures after shutdown")
            add()
        self._events.put(None)

    # The rest runs in the executor's thread.

    def _run(self) -> None:
        listener = self._site._api.clone()
        try:
            with tempfile.TemporaryDirectory(prefix="gramway-") as name, closing(self._site):
                while not (self._futures() or self._is_closing):
                    self._events.get()  # An executor that is never used submits no job.
                if self._futures() and self._check_python():
                    listen(listener, listener.call("GET", "/events")["cursor"], self._events)
                    interpreter.write_runner(runner := Path(name, "runner.zip"))
                    self._serve(runner)
        except BaseException as error:  # noqa: BLE001 - no future may wait for ever
            self._break(error)
        finally:
            listener.retire()

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self._error = error
        for future in self._futures():
            future._fail(error)
        for sweep in self._sweeps.values():
            with suppress(GramError):
                sweep.job.cancel()

    def _check_python(self) -> bool:
        """Check the site's Python with a short job. Return False if nobody waits for that."""
        attributes = {k: v for k, v in self._attributes.items() if k not in _NOT_FOR_CHECK}
        job = self._site.submit(
            attributes, service=self._service, arguments=interpreter.VERSION_ARGUMENTS
        )
        try:
            while not job.last_status.has_ended:
                if self._is_closing and all(future.done() for future in self._futures()):
                    for future in self._futures():
                        future._begin()
                    return False
                with suppress(TimeoutError):
                    job.wait(timeout=1)
            interpreter.check_version(job, self._python)
            self._chunks = DefaultChunks.for_job(job, self._attributes, self._limit)
            return True
        finally:
            with suppress(GramError):
                job.clean()

    def _serve(self, runner: Path) -> None:
        while True:
            self._send_new(runner)
            if self._has_cancels:
                self._has_cancels = False
                for sweep in list(self._sweeps.values()):
                    with suppress(GramError):  # The calls then run, and their results are dropped.
                        sweep.apply_cancels()
            with self._lock:
                if self._is_closing and not (self._sweeps or self._new_sweeps or self._new_calls):
                    return
            for contact, fields in self._next_changes().items():
                if contact in self._sweeps and self._sweeps[contact].update(fields):
                    with self._lock:
                        del self._sweeps[contact]

    def _next_changes(self) -> dict[str, Json]:
        """Wait for an event, and return the latest status of each job that has changed."""
        events = [self._events.get()]
        while not self._events.empty():
            events.append(self._events.get())
        for error in (event for event in events if isinstance(event, GramError)):
            raise GramError(error.code, f"lost track of the calls, which may still run: {error}")
        return {event["job"]: event for event in events if isinstance(event, dict)}

    def _send_new(self, runner: Path) -> None:
        if self._new_calls:
            time.sleep(_GATHER_SECONDS)
        with self._lock:
            if calls := list(self._new_calls):
                self._new_sweeps.append(Sweep(cloudpickle.dumps(operator.call), calls, 1))
                self._new_calls.clear()
        while self._new_sweeps:
            sweep = self._new_sweeps[0]
            sweep.split(self._chunks)
            sweep.drop_cancelled()
            try:
                if sweep.futures:
                    sweep.send(self._site, self._service, runner, self._attributes, self._limit)
            except (GramError, OSError) as error:
                sweep.fail(error)
            with self._lock:
                del self._new_sweeps[0]
                if sweep.futures:
                    self._sweeps[sweep.job.contact] = sweep
