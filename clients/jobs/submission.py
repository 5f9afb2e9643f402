"""Running one job in the foreground: submitting it, showing its output, and following it."""

import enum
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clients.jobs import handover, requests
from clients.jobs.defaults import for_stock_site
from clients.jobs.file_grants import FileAccess, FileGrants, is_url_for_the_job
from clients.jobs.handle import JobHandle, Wake
from clients.jobs.https_job import HttpsJob
from clients.jobs.site_session import NewJob, SiteSession, is_surely_refused, open_session
from clients.jobs.stdin_forwarder import forward_input
from clients.terminal.command import print_error
from clients.terminal.progress import ProgressLine, WaitNotice
from clients.transport.retry import with_retries
from clients.transport.user import User
from gass.console import Console
from gram.contacts import JobContact, ServiceContact, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import OutputRequest, Status
from gram.states import Signal, State
from rsl.tree import Boolean, assignment

if TYPE_CHECKING:
    from gass.snapshots import InputSnapshot

_LAST_COMMIT_SECONDS = 30.0

# Callbacks and replies can overtake each other, so a state before the present one is ignored.
_RANKS = {
    State.UNSUBMITTED: 0,
    State.STAGE_IN: 1,
    State.PENDING: 2,
    State.ACTIVE: 3,
    State.SUSPENDED: 3,
    State.STAGE_OUT: 4,
    State.DONE: 5,
    State.FAILED: 5,
}


class Until(enum.Enum):
    """How long a command stays with its job."""

    ACCEPTED = enum.auto()
    STAGED_IN = enum.auto()
    ENDED = enum.auto()


class JobPlan(NamedTuple):
    """A request, its site, and what the command does for the job."""

    contact: ServiceContact
    request: Boolean
    until: Until = Until.ENDED
    files: FileAccess = FileAccess.NONE
    inputs: "InputSnapshot | None" = None  # copies of the input files, served in their place
    consoles: tuple[int, int] | None = None  # descriptors for streams that go nowhere else
    prefix: str = ""  # a text to put before each line of those streams
    stdin: int | None = None  # a descriptor to forward as stdin, if the site can take that
    dry_run: bool = False
    full_proxy: bool = False
    cancel_on: tuple[signal.Signals, ...] = (signal.SIGINT,)
    # This returns the request to send. Its second argument is True if the site speaks HTTPS.
    adapt: Callable[[Boolean, bool], Boolean] = lambda request, _: request


class RunOptions(NamedTuple):
    """The options with which a command runs a request, whichever site each job goes to."""

    site: ServiceContact | None = None  # the site for subjobs that name none
    is_batch: bool = False
    files: FileAccess = FileAccess.NAMED
    shows_output: bool = True
    labels_output: bool = False
    is_quiet: bool = True
    explains: bool = False
    dry_run: bool = False
    full_proxy: bool = False
    cancel_on: tuple[signal.Signals, ...] = (signal.SIGINT,)

    def plan_for(self, contact: ServiceContact, request: Boolean, label: str = "") -> JobPlan:
        """Plan a job, or the subjob with this `label`. The site keeps output that is not shown."""
        has_console = self.shows_output and not self.is_batch
        serves = self.files is not FileAccess.NAMED or requests.uses_gass_url(request)
        return JobPlan(
            contact=contact,
            request=request if has_console else requests.with_kept_streams(request),
            until=Until.STAGED_IN if self.is_batch else Until.ENDED,
            files=self.files if serves else FileAccess.NONE,
            consoles=(sys.stdout.fileno(), sys.stderr.fileno()) if has_console else None,
            prefix=f"{label}: " if label and self.labels_output else "",
            dry_run=self.dry_run,
            full_proxy=self.full_proxy,
            cancel_on=self.cancel_on,
        )


class Submission(AbstractContextManager["Submission"]):
    """One job that a command submits and follows, with the servers for its files and output."""

    job: JobHandle

    def __init__(self, user: User, plan: JobPlan) -> None:
        self._user, self.plan, self._request = user, plan, plan.request
        self._stack = ExitStack()
        # Any thread may add to this, and so may a signal handler.
        self._events: queue.SimpleQueue[Status | BaseException] = queue.SimpleQueue()
        self._consoles = {
            name: Console(descriptor, self._events.put, plan.prefix)
            for name, descriptor in zip(requests.STREAMS, plan.consoles or (), strict=False)
        }
        self._shown = [name for name in self._consoles if not requests.sends(plan.request, name)]
        self._serves_files = plan.files is not FileAccess.NONE or bool(self._consoles)
        self.has_job = self.takes_input = self.may_try_elsewhere = False
        self._was_interrupted = self._is_closed = False

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for console in self._consoles.values():
            console.finish()
        self._stack.close()

    def submit(self, *, commits: bool = True) -> JobContact | None:
        """Return the job's contact, or None for a dry run that passed.

        After a `GramError`, `may_try_elsewhere` is True if the site caused it and has no job.
        """
        plan, job = self.plan, None
        try:
            grants = self._grants()
            self.may_try_elsewhere = True
            session = open_session(self._user, plan.contact, grants, full_proxy=plan.full_proxy)
            self._stack.callback(session.close)
            job = NewJob.of(self._prepare(session), plan.contact.service)
            # From here on there may be a job, so Ctrl-C must wait until it can be cancelled.
            self._stack.enter_context(catching_signals(plan.cancel_on, self._on_signal))
            self.job = session.submit(job, is_followed=plan.until is not Until.ACCEPTED)
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return None
            self.may_try_elsewhere &= not job or is_surely_refused(error)
            raise requests.locate_error(error, self._request) from None
        self.has_job, self.may_try_elsewhere = True, False
        if self.job.is_two_phase and commits:
            self.job.commit()
        return self.job.contact

    def follow(
        self,
        on_change: Callable[[Status], object] = lambda _: None,
        watcher_for: Callable[[ProgressLine], Callable[[Json], None]] | None = None,
    ) -> Status:
        """Follow the job as far as the plan says, and return its status at that point.

        `watcher_for` makes a function that gets each update in another thread, and may draw.
        """
        status = Status(State.UNSUBMITTED)
        if self.plan.until is Until.ACCEPTED:
            return status
        line = self._stack.enter_context(ProgressLine(sys.stderr))
        notice = self._stack.enter_context(closing(WaitNotice(line)))

        watch = watcher_for(line) if watcher_for else None
        for console in self._consoles.values() if watch else ():
            if console.is_terminal:
                console.before_write = line.make_room

        def show(fields: Json) -> None:
            line.show_staging(fields)
            notice.show(fields)
            if watch:
                watch(fields)

        for status in self.states(show):
            on_change(status)
            is_needed = not status.held_before or self.plan.files is not FileAccess.NONE
            is_staging = status.state is State.STAGE_IN and is_needed
            if self.plan.until is Until.STAGED_IN and not is_staging:
                break
        hands_over = is_ssh(self.plan.contact.host) or requests.is_array(self.plan.request)
        while hands_over and not handover.is_decided(status):
            status = self._next_status()
        self.finish(status)
        return status

    def states(self, on_update: Callable[[Json], None]) -> Iterator[Status]:
        """Yield each new state of the job, up to its end. The caller must then call `finish`."""
        threading.Thread(target=self._queue_updates, args=[on_update], daemon=True).start()
        if self.plan.stdin is not None and isinstance(self.job, HttpsJob):
            forward_input(self.plan.stdin, self.job, self._events.put)
        state = State.UNSUBMITTED
        while not state.is_final:
            status = self._next_status()
            if status.state != state and _RANKS[status.state] >= _RANKS[state]:
                state = status.state
                yield status

    def finish(self, status: Status) -> None:
        """Stop following the job. If it has ended, first show the output that has not arrived."""
        if not status.state.is_final:
            self.job.stop_callbacks()
            return
        if not (self._was_interrupted and self.job.gets_updates):  # Ctrl-C skips any backlog.
            for name, size in zip(requests.STREAMS, status.stream_sizes or (), strict=False):
                if name in self._shown:
                    with_retries(partial(self._show_missed_output, name, size))
        if self.job.is_two_phase:
            fields = self.job.fields  # A stock site's reply to the commit has no exit code.
            with suppress(GramError):  # Without it the site cleans up too, but hours later.
                self.job.commit(Signal.COMMIT_END, _LAST_COMMIT_SECONDS)
            self.job.fields = fields

    def _grants(self) -> FileGrants:
        plan = self.plan
        consoles = {Path("/dev", name): console for name, console in self._consoles.items()}
        grants = FileGrants(
            consoles, lambda text: print_error(f"Warning: {text}"), lambda _: plan.inputs
        )
        if self._serves_files:
            grants.add(plan.request, plan.files, stays=plan.until is Until.ENDED)
        return grants

    def _prepare(self, session: SiteSession) -> Boolean:
        """Return the request as this site needs it, and start serving its files."""
        plan, stays = self.plan, self.plan.until is Until.ENDED
        self.takes_input = session.is_https and plan.stdin is not None
        added = [assignment(name, requests.local_url(f"/dev/{name}")) for name in self._shown]
        flags = {"dry_run": plan.dry_run, "interactive": self.takes_input}
        added += [assignment(name, "yes") for name, is_set in flags.items() if is_set]
        self._request = requests.extended(plan.adapt(plan.request, session.is_https), *added)
        if not session.is_gramway:
            service = plan.contact.service.partition("@")[0]
            self._request = for_stock_site(self._request, service, stays=stays)
            if self._serves_files and requests.has(plan.request, "results"):
                session.grants.add(self._request, plan.files, stays=stays)
        if self._serves_files:
            listens = is_url_for_the_job(plan.request)
            self._request = session.with_file_url(self._request, plan.inputs, listens=listens)
        return self._request

    def _on_signal(self, *_: object) -> None:
        self._events.put(KeyboardInterrupt())

    def _queue_updates(self, on_update: Callable[[Json], None]) -> None:
        """Follow the job in a thread, so that the caller can also react to signals."""
        skips_history = requests.has(self.plan.request, "restart")
        try:
            for update in self.job.follow(Wake.STATE):
                if self._is_closed:
                    return
                on_update(update.fields)
                for status in update.reached[-1:] if skips_history else update.reached:
                    self._events.put(status)
                skips_history = False
        except Exception as error:  # noqa: BLE001 - `_next_status` raises it again
            self._events.put(error)

    def _next_status(self) -> Status:
        match event := self._events.get():
            case Status():
                return event
            case KeyboardInterrupt():
                self._was_interrupted = True
                return self._cancel()
            case BrokenPipeError():  # As in `| head`, which also ends a local program.
                self._cancel()
            case OSError():
                message = f"the job's output cannot be written here: {event.strerror}"
                raise GramError(Code.IO, message)
        raise event

    def _cancel(self) -> Status:
        try:
            self.job.use_valid_proxy()
            return with_retries(self.job.cancel)
        except GramError as error:
            message = f"{self.job.contact} could not be cancelled, and may still be running"
            raise GramError(Code.CANCEL_FAILED, f"{message}: {error}") from None

    def _show_missed_output(self, name: str, size: int) -> None:
        """Fetch what the site could not send, as to a client behind NAT, or for a failed job."""
        console, stream = self._consoles[name], f"{self.job.contact.job_id}/{name}"
        offset = console.shown(stream)
        try:
            for data in self.job.output(OutputRequest(name, offset)) if offset < size else ():
                console.show(data, stream, offset)
                offset += len(data)
        except GramError as error:
            if error.code != Code.OUTPUT_NOT_KEPT:
                raise
            warning = f"Warning: the job's {name} is incomplete here; another client received it\n"
            self._consoles["stderr"].show(warning.encode())
        console.show(b"")  # This waits for a write that is still under way.


@contextmanager
def catching_signals(
    signals: Iterable[signal.Signals], handler: Callable[..., object]
) -> Iterator[None]:
    """Call `handler` the first time that each signal arrives, unless the process ignores it.

    A second signal has its usual effect, so the user need not wait for a slow cancel.
    """

    def handle_once(number: int, frame: object) -> None:
        signal.signal(number, old_handlers[signal.Signals(number)])
        handler(number, frame)

    old_handlers = {number: signal.getsignal(number) for number in signals}
    with ExitStack() as stack:
        for number, old_handler in old_handlers.items():
            if old_handler != signal.SIG_IGN:
                stack.callback(signal.signal, number, old_handler)
                signal.signal(number, handle_once)
        yield
