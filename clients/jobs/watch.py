"""Following a job: waiting at the site or callbacks for speed, and a slow poll to be sure."""

import queue
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from clients.jobs.https_job import AnyJob, ApiJob
from clients.transport.endpoint import open_listener
from clients.transport.retry import patiently
from clients.transport.user import User
from gram.contacts import JobContact
from gram.envelope import Reply, take_request
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import Status
from gram.states import State
from gsi.channel import Channel
from gsi.errors import GsiError

_POLL_SECONDS, _POLL_SECONDS_WITH_CALLBACKS = 2.0, 15.0

# Callbacks and polls can overtake each other, but a job never goes back.
_PROGRESS = {
    State.UNSUBMITTED: 0,
    State.STAGE_IN: 1,
    State.PENDING: 2,
    State.ACTIVE: 3,
    State.SUSPENDED: 3,
    State.STAGE_OUT: 4,
    State.DONE: 5,
    State.FAILED: 5,
}


@dataclass(frozen=True)
class _Update:
    path: str
    status: Status


class _Interrupt:
    pass


class Watch:
    """Its queue can be fed from any thread, and from a signal handler."""

    def __init__(self) -> None:
        self.has_callbacks = self.was_interrupted = False
        self._news: queue.SimpleQueue[_Update | _Interrupt | OSError] = queue.SimpleQueue()

    def serve_callback(self, channel: Channel) -> None:
        with suppress(GramError):
            fields = channel.read(take_request).fields
            contact = JobContact.parse(str(fields.get("job-manager-url", "")))
            update = _Update(contact.path, Status.from_update(fields))
            try:
                channel.send(Reply().encode())  # first, because the news may make us exit
            finally:
                self._news.put(update)

    @contextmanager
    def listening_to(
        self, job: ApiJob, on_facts: Callable[[Json], None], *, is_new: bool
    ) -> Iterator[None]:
        """Hear over HTTPS just what callbacks would tell."""
        listener, is_over = ApiJob(job.api, job.contact, job.facts), threading.Event()

        def listen() -> None:
            told = 0 if is_new else max(_notable(listener.facts, 0), default=1) - 1
            cursor, status = 0, Status(State.UNSUBMITTED)
            with suppress(GramError):  # the slow poll will meet it too, and report it
                while not status.state.is_final and not is_over.is_set():
                    status = patiently(partial(_wait, listener, cursor, is_over, notable=True))
                    job.facts, cursor = listener.facts, listener.facts["cursor"]
                    on_facts(job.facts)
                    for step, state in _notable(listener.facts, told).items():
                        told, then = step, status if state is status.state else Status(state)
                        self._news.put(_Update(job.contact.path, then))
                    if listener.facts["detached"] and not status.state.is_final:
                        stopped = Status(
                            State.FAILED, Code.MANAGER_STOPPED, Code.MANAGER_STOPPED.meaning
                        )
                        self._news.put(_Update(job.contact.path, stopped))

        self.has_callbacks = True
        threading.Thread(target=listen, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def report_broken_console(self, error: OSError) -> None:
        self._news.put(error)

    @contextmanager
    def cancelling_on(self, signals: Iterable[signal.Signals]) -> Iterator[None]:
        """The first such signal cancels the job. A second one does not wait for that."""

        def interrupt(number: int, _frame: object) -> None:
            signal.signal(number, before[signal.Signals(number)])
            self._news.put(_Interrupt())

        before = {number: signal.getsignal(number) for number in signals}
        for number, handler in before.items():
            if handler != signal.SIG_IGN:
                signal.signal(number, interrupt)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def changes(self, job: AnyJob, state: State = State.UNSUBMITTED) -> Iterator[Status]:
        """Each new state after `state`, to the last."""
        while not state.is_final:
            status = self._next(job)
            if status.state != state and _PROGRESS[status.state] >= _PROGRESS[state]:
                state = status.state
                yield status

    def _next(self, job: AnyJob) -> Status:
        try:
            try:
                return patiently(partial(self._hear, job))
            except GramError as error:
                if error.code != Code.UNKNOWN_JOB:
                    raise
            # A stock site forgets a job as it ends, maybe just ahead of its last callback.
            return self._hear(job)
        except GramError as error:
            message = f"we have lost track of {job.contact}, which may well be running: {error}"
            raise GramError(error.code, message) from None

    def _hear(self, job: AnyJob) -> Status:
        seconds = _POLL_SECONDS_WITH_CALLBACKS if self.has_callbacks else _POLL_SECONDS
        while True:
            try:
                news = self._news.get(timeout=seconds)
            except queue.Empty:
                return _with_valid_proxy(job).status()
            if isinstance(news, _Update):
                if news.path == job.contact.path:
                    self.has_callbacks = True
                    return news.status
            elif isinstance(news, _Interrupt):
                self.was_interrupted = True
                return _cancel(job)
            elif isinstance(news, BrokenPipeError):  # as in `| head`, which ends a local program
                _cancel(job)
                raise news
            else:
                raise GramError(Code.IO, f"its output cannot be written here: {news.strerror}")


def _notable(facts: Json, after: int) -> dict[int, State]:
    steps = (each for each in facts["history"] if each["notable"] and each["step"] > after)
    return {each["step"]: State[each["state"]] for each in steps}


def _wait(job: ApiJob, after: int | None, is_over: threading.Event, **flags: bool) -> Status:
    if is_over.is_set():
        raise GramError(Code.NOT_NOW)
    _with_valid_proxy(job)
    return job.wait(after, min(job.user.proxy.seconds_left + 1, 50), **flags)


def _with_valid_proxy(job: AnyJob) -> AnyJob:
    """A job can outlast the proxy that we started with. Its owner may have made another."""
    if job.user.proxy.seconds_left <= 0:
        try:
            job.user = User.from_environment()
        except GsiError:
            raise GramError(
                Code.PROXY_EXPIRING,
                "your proxy has expired; run grid-proxy-init, and then gramway wait or "
                "globus-job-get-output on the job",
            ) from None
    return job


def _cancel(job: AnyJob) -> Status:
    try:
        return patiently(_with_valid_proxy(job).cancel)
    except GramError as error:
        raise GramError(Code.CANCEL_FAILED, f"it could not be cancelled: {error}") from None


def wait_for_end(job: AnyJob, on_change: Callable[[Json], None] | None = None) -> Status:
    """For a job that someone else is following, or nobody. Only HTTPS tells of each change."""
    try:
        status = job.status()
    except GramError as error:
        if error.code != Code.CONNECTION_BROKE:  # a closed port is more likely a wrong contact
            raise
        status = patiently(job.status)
    while isinstance(job, ApiJob) and not status.state.is_final:
        if on_change:
            on_change(job.facts)
        after = job.facts["cursor"] if on_change else None
        status = patiently(partial(_wait, job, after, threading.Event(), progress=bool(on_change)))
    if isinstance(job, ApiJob) or status.state.is_final:
        return status
    watch = Watch()
    with open_listener(job.user, patiently(job.local_address), watch.serve_callback) as listener:
        callback = listener.url + "/"
        with suppress(GramError):  # polls will do
            status = job.register(callback)
        try:
            return [status, *watch.changes(job, status.state)][-1]
        except KeyboardInterrupt:
            with suppress(GramError):
                job.unregister(callback)
            raise
