"""Submitting one job over GRAM, serving its files, and staying with it for as long as asked."""

import enum
import secrets
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from clients import requests
from clients.endpoint import open_listener
from clients.files import Files, file_server
from clients.gatekeeper import ask, calling_gatekeeper, delegate
from clients.job import RemoteJob
from clients.patience import is_passing, patiently
from clients.user import User
from clients.watch import Watch
from gass.console import Console
from gass.server import FileServer
from gram.contacts import JobContact, ServiceContact
from gram.envelope import Fields, Request
from gram.errors import Code, GramError
from gram.messages import Acceptance, JobRequest, OutputRequest, Status
from gram.states import Signal, State
from rsl.printer import unparse
from rsl.tree import Boolean, assignment

_LAST_COMMIT_SECONDS = 30.0


class Until(enum.Enum):
    ACCEPTED = enum.auto()
    STAGED_IN = enum.auto()
    ENDED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Plan:
    contact: ServiceContact
    request: Boolean
    until: Until = Until.ENDED
    files: Files = Files.NONE
    consoles: tuple[int, int] | None = None  # descriptors for streams that go nowhere else
    dry_run: bool = False
    full_proxy: bool = False
    cancel_on: tuple[signal.Signals, ...] = (signal.SIGINT,)


class Submission:
    def __init__(self, user: User, plan: Plan) -> None:
        self._user, self._plan = user, plan
        self._watch = Watch()
        self._stack = ExitStack()
        self._consoles = {
            name: Console(descriptor, self._watch.report_broken_console)
            for name, descriptor in zip(requests.STREAMS, plan.consoles or (), strict=False)
        }
        self._redirected = [
            name for name in self._consoles if not requests.sends(plan.request, name)
        ]
        self._request = plan.request
        self._message: JobRequest | None = None  # once there is one, there may be a job
        self._site_knows_repeats = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def submit(self) -> JobContact | None:
        """None for a dry run that passed. Raises `GramError` if there is no job."""
        answer = self._send_until_answered()
        try:
            self._acceptance = Acceptance.from_fields(answer)
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return None
            raise requests.placed(error, self._request) from None
        self._job = RemoteJob(self._user, self._acceptance.contact)
        if self._acceptance.awaits_commit:
            patiently(partial(self._job.signal, Signal.COMMIT_REQUEST, "commit"))
        return self._job.contact

    def follow(self, on_change: Callable[[Status], object] = lambda _: None) -> Status:
        """The status at the point that the plan waits for."""
        status = Status(State.UNSUBMITTED)
        if self._plan.until is Until.ACCEPTED:
            return status
        for status in self._watch.changes(self._job):
            on_change(status)
            is_needed = not status.held_before or self._plan.files is not Files.NONE
            is_staging = status.state is State.STAGE_IN and is_needed
            if self._plan.until is Until.STAGED_IN and not is_staging:
                break
        self._take_leave(status)
        return status

    def _send_until_answered(self) -> Fields:
        send = partial(self._send, self._file_server())
        try:
            return send()
        except GramError as error:
            if not self._message or not is_passing(error):
                raise
            lost = error
        if self._site_knows_repeats:  # a stock site would run the job twice
            try:
                return patiently(send)
            except GramError as error:
                lost = error
        message = f"the site's answer was lost ({lost}), so the job may or may not have run"
        raise GramError(Code.MAYBE_SUBMITTED, message)

    def _send(self, server: FileServer | None) -> Fields:
        contact = self._plan.contact
        account = None if "@" in contact.service else requests.account_in(self._plan.request)
        target = f"/{contact.service}" + (f"@{account}" if account else "")
        with calling_gatekeeper(self._user, contact) as channel:
            self._site_knows_repeats = delegate(
                channel, self._user, limited=not self._plan.full_proxy
            )
            self._message = self._message or self._compose(channel.socket.getsockname()[0], server)
            return ask(channel, contact.host, Request(target, self._message.to_fields()))

    def _compose(self, our_address: str, server: FileServer | None) -> JobRequest:
        plan, callback = self._plan, ""
        added = [assignment(name, requests.our_file(f"/dev/{name}")) for name in self._redirected]
        added += [assignment("dry_run", "yes")] * plan.dry_run
        self._request = requests.extended(plan.request, *added)
        if server:
            files = self._stack.enter_context(open_listener(self._user, our_address, server.serve))
            self._request = requests.with_gass_url(self._request, files.url)
        if plan.until is not Until.ACCEPTED:
            updates = open_listener(self._user, our_address, self._watch.serve_callback)
            callback = self._stack.enter_context(updates).url + "/"
        # From here there may be a job, so Ctrl-C must wait until we can cancel it.
        self._stack.enter_context(self._watch.cancelling_on(plan.cancel_on))
        submission_id = secrets.token_hex(16) if self._site_knows_repeats else None
        return JobRequest(unparse(self._request), callback, submission_id=submission_id)

    def _file_server(self) -> FileServer | None:
        plan = self._plan
        if plan.files is Files.NONE and not self._consoles:
            return None
        consoles = {Path("/dev", name): console for name, console in self._consoles.items()}
        return file_server(plan.request, plan.files, consoles, stays=plan.until is Until.ENDED)

    def _take_leave(self, status: Status) -> None:
        if not status.state.is_final:
            with suppress(GramError):
                self._job.unregister(self._message.callback if self._message else "")
            return
        # After Ctrl-C nobody wants to sit through a backlog.
        if not (self._watch.was_interrupted and self._watch.has_callbacks):
            for name, size in zip(requests.STREAMS, status.stream_sizes or (), strict=False):
                if name in self._redirected:
                    patiently(partial(self._fetch_missed_output, name, size))
        if self._acceptance.awaits_commit:
            with suppress(GramError):  # the site cleans up without it, only hours later
                commit = partial(self._job.signal, Signal.COMMIT_END, "commit")
                patiently(commit, _LAST_COMMIT_SECONDS)

    def _fetch_missed_output(self, name: str, size: int) -> None:
        """The site could not reach us, as behind NAT, or we were too slow for a job that failed."""
        console, stream = self._consoles[name], f"{self._job.contact.second}/{name}"
        try:
            if (offset := console.shown(stream)) < size:
                for data in self._job.output(OutputRequest(name, offset)):
                    console.show(data, stream, offset)
                    offset += len(data)
        except GramError as error:
            if error.code != Code.OUTPUT_NOT_KEPT:
                raise
            warning = f"Warning: the job's {name} is incomplete here; another client has had it\n"
            self._consoles["stderr"].show(warning.encode())
        console.show(b"")  # waits for a write that is still under way
