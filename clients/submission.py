"""Submitting one job over GRAM, serving its files, and staying with it for as long as asked."""

import enum
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from clients import requests
from clients.endpoint import open_listener
from clients.gatekeeper import ask, calling_gatekeeper, delegate
from clients.job import RemoteJob
from clients.user import User
from clients.watch import Watch
from gass.console import Console
from gass.server import FileServer, Permission
from gram.contacts import JobContact, ServiceContact
from gram.envelope import Request
from gram.errors import Code, GramError
from gram.messages import Acceptance, JobRequest, OutputRequest, Status
from gram.states import Signal, State
from gsi.credential import default_proxy_path
from rsl.printer import unparse
from rsl.tree import Boolean, assignment


class Files(enum.Enum):
    """What the site may do with files on this machine."""

    NONE = enum.auto()
    NAMED = enum.auto()  # read or write just those that the request stages
    READ = enum.auto()
    WRITE = enum.auto()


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
        self._callback = ""
        self._consoles = {
            name: Console(descriptor, self._watch.report_broken_console)
            for name, descriptor in zip(requests.STREAMS, plan.consoles or (), strict=False)
        }

    def __enter__(self) -> "Submission":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def submit(self) -> JobContact | None:
        """None for a dry run that passed. Raises `GramError` if there is no job."""
        try:
            self._acceptance = self._send()
        except GramError as error:
            if error.code != Code.DRY_RUN:
                raise
            return None
        self._job = RemoteJob(self._user, self._acceptance.contact)
        if self._acceptance.awaits_commit:
            self._job.signal(Signal.COMMIT_REQUEST, "commit")
        return self._job.contact

    def follow(self, on_change: Callable[[Status], object] = lambda _: None) -> Status:
        """The status at the point that the plan waits for."""
        status = Status(State.UNSUBMITTED)
        if self._plan.until is Until.ACCEPTED:
            return status
        for status in self._watch.changes(self._job):
            on_change(status)
            if self._plan.until is Until.STAGED_IN and status.state is not State.STAGE_IN:
                break
        self._take_leave(status)
        return status

    def _send(self) -> Acceptance:
        plan, server = self._plan, self._file_server()
        account = None if "@" in plan.contact.service else requests.account_in(plan.request)
        target = f"/{plan.contact.service}" + (f"@{account}" if account else "")
        with calling_gatekeeper(self._user, plan.contact) as channel:
            address, request = channel.socket.getsockname()[0], self._request()
            if server:
                files = self._stack.enter_context(open_listener(self._user, address, server.serve))
                request = requests.with_gass_url(request, files.url)
            if plan.until is not Until.ACCEPTED:
                updates = open_listener(self._user, address, self._watch.serve_callback)
                self._callback = self._stack.enter_context(updates).url + "/"
            delegate(channel, self._user, limited=not plan.full_proxy)
            # From here there may be a job, so Ctrl-C must wait until we can cancel it.
            self._stack.enter_context(self._watch.cancelling_on(plan.cancel_on))
            text = unparse(request)
            asked = Request(target, JobRequest(text, self._callback).to_fields())
            answer = ask(channel, plan.contact.host, asked)
        try:
            return Acceptance.from_fields(answer)
        except GramError as error:
            raise requests.placed(error, request, text) from None

    def _request(self) -> Boolean:
        added = [assignment(name, requests.our_file(f"/dev/{name}")) for name in self._redirected]
        if self._plan.dry_run:
            added.append(assignment("dry_run", "yes"))
        return requests.extended(self._plan.request, *added)

    @property
    def _redirected(self) -> list[str]:
        return [name for name in self._consoles if not requests.has(self._plan.request, name)]

    def _file_server(self) -> FileServer | None:
        files = self._plan.files
        consoles = {Path("/dev", name): console for name, console in self._consoles.items()}
        readable = writable = Permission.only()
        if files is Files.NAMED:
            named = requests.named_files(self._plan.request)
            if named.written and self._plan.until is not Until.ENDED:
                raise GramError(
                    Code.STAGING_OUT,
                    f"nobody would be here to receive {named.written[0]}; wait for the job with "
                    "globus-job-run or globusrun -w, or leave the file at the site",
                )
            requests.check_writable([path for path in named.written if path not in consoles])
            readable, writable = Permission.only(named.read), Permission.only(named.written)
        elif files is not Files.NONE:
            # A job has only a limited proxy, and must not be able to fetch a better one.
            readable = Permission.all_but(_key_files())
            writable = readable if files is Files.WRITE else writable
        return (
            FileServer(readable, writable, consoles)
            if consoles or files is not Files.NONE
            else None
        )

    def _take_leave(self, status: Status) -> None:
        if not status.state.is_final:
            with suppress(GramError):
                self._job.unregister(self._callback)
            return
        is_incomplete = (
            status.reason if status.state is State.DONE else not self._watch.has_callbacks
        )
        if is_incomplete and self._job.is_at_gramway:
            self._fetch_missed_output()
        if self._acceptance.awaits_commit:
            with suppress(GramError):  # the site cleans up without it, only later
                self._job.signal(Signal.COMMIT_END, "commit")

    def _fetch_missed_output(self) -> None:
        """The site could not reach us, as behind NAT, but we can reach it."""
        for name in self._redirected:
            console, stream = self._consoles[name], f"{self._job.contact.second}/{name}"
            try:
                for data in self._job.output(OutputRequest(name, console.shown(stream))):
                    console.show(data, stream, console.shown(stream))
            except GramError as error:
                if error.code != Code.NOT_NOW:  # which means that it was all delivered
                    raise


def _key_files() -> list[Path]:
    usual = [Path.home() / ".globus" / name for name in ("userkey.pem", "usercred.p12")]
    named = filter(None, map(os.environ.get, ["X509_USER_KEY", "X509_USER_CERT"]))
    return [default_proxy_path(), *usual, *map(Path, named)]
