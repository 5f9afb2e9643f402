"""Submitting one job, serving its files, and staying with it for as long as asked.

A gramway site is asked over HTTPS, and never connects to us. Any other gets GRAM.
"""

import enum
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from clients.jobs import requests
from clients.jobs.defaults import for_stock_site
from clients.jobs.file_grants import Files, Grants, is_url_for_the_job
from clients.jobs.gram_job import RemoteJob
from clients.jobs.https_job import AnyJob, ApiJob
from clients.jobs.stdin_forwarder import forward_input
from clients.jobs.watch import Watch
from clients.terminal.command import complain
from clients.terminal.progress import ProgressLine
from clients.transport.endpoint import open_listener
from clients.transport.gram_client import ask, calling_gatekeeper, delegate, dial
from clients.transport.https_client import Api, prefers_https
from clients.transport.relay import Relay
from clients.transport.retry import is_passing, patiently
from clients.transport.user import User
from gass.console import Console
from gram.contacts import JobContact, ServiceContact
from gram.envelope import Request
from gram.errors import Code, GramError, NotSubmitted
from gram.job_json import Json
from gram.messages import Acceptance, JobRequest, OutputRequest, Status
from gram.states import Signal, State
from gsi.channel import Channel
from gsi.listener import Listener
from rsl.printer import unparse
from rsl.tree import Boolean, assignment

if TYPE_CHECKING:
    from gass.snapshots import Snapshot

_LAST_COMMIT_SECONDS = 30.0
_SAY_NOTHING_OF_THE_JOB = (
    Code.NOT_AUTHORIZED,
    Code.UNKNOWN_SERVICE,
    Code.SITE_FAULT,
    Code.BAD_HTTP,
)

_Taken = tuple[AnyJob, bool]  # and whether it awaits a commit


def is_surely_refused(error: GramError) -> bool:
    """Of a submission. A site that meets a fault of its own may have stored the job first."""
    doubtful = Code.MAYBE_SUBMITTED, Code.SITE_FAULT, Code.IO, Code.BAD_MESSAGE, Code.BAD_HTTP
    return isinstance(error, NotSubmitted) or error.code not in doubtful


def maybe_submitted(lost: GramError) -> GramError:
    message = f"the site's answer was lost ({lost}), so the job may or may not have run"
    return GramError(Code.MAYBE_SUBMITTED, message)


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
    inputs: "Snapshot | None" = None  # to be served in place of the files as they are by then
    consoles: tuple[int, int] | None = None  # descriptors for streams that go nowhere else
    prefix: str = ""  # for each line that goes there
    keyboard: int | None = None  # a descriptor to pass on as stdin, where the site can take that
    dry_run: bool = False
    full_proxy: bool = False
    cancel_on: tuple[signal.Signals, ...] = (signal.SIGINT,)
    # The request as it is to be sent, given whether that is over HTTPS.
    adapt: Callable[[Boolean, bool], Boolean] = lambda request, _: request


class Submission:
    def __init__(self, user: User, plan: Plan) -> None:
        self._user, self.plan = user, plan
        self._watch = Watch()
        self._stack = ExitStack()
        self._consoles = {
            name: Console(descriptor, self._watch.report_broken_console, plan.prefix)
            for name, descriptor in zip(requests.STREAMS, plan.consoles or (), strict=False)
        }
        self._redirected = [
            name for name in self._consoles if not requests.sends(plan.request, name)
        ]
        self._request = plan.request
        self._message: JobRequest | None = None  # once there is one, there may be a job
        self._site_knows_repeats = False
        self._api: Api | None = None
        self._has_dialled = self.has_job = False

    @property
    def takes_input(self) -> bool:
        return self._api is not None and self.plan.keyboard is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for console in self._consoles.values():
            console.finish()
        self._stack.close()

    def submit(self, *, commits: bool = True) -> JobContact | None:
        """None for a dry run that passed. Raises `GramError` if there is no job."""
        try:
            self.job, self._awaits_commit = self._send_until_answered()
        except GramError as error:
            if error.code == Code.DRY_RUN:
                return None
            raise requests.placed(error, self._request) from None
        self.has_job = True
        if self._awaits_commit and commits:
            patiently(partial(self.job.signal, Signal.COMMIT_REQUEST, "commit"))
        return self.job.contact

    def can_go_elsewhere(self, error: GramError) -> bool:
        """After `submit` has raised it: whether the fault is the site's, and left no job."""
        return (
            self._has_dialled
            and not self.has_job
            and (not self._message or is_surely_refused(error))
        )

    def follow(self, on_change: Callable[[Status], object] = lambda _: None) -> Status:
        """The status at the point that the plan waits for."""
        status = Status(State.UNSUBMITTED)
        if self.plan.until is Until.ACCEPTED:
            return status
        self._listen(self._stack.enter_context(ProgressLine(sys.stderr)).show_staging)
        for status in self._watch.changes(self.job):
            on_change(status)
            is_needed = not status.held_before or self.plan.files is not Files.NONE
            is_staging = status.state is State.STAGE_IN and is_needed
            if self.plan.until is Until.STAGED_IN and not is_staging:
                break
        self.take_leave(status)
        return status

    def await_end(
        self, on_change: Callable[[Status], None], on_facts: Callable[[Json], None]
    ) -> Status:
        """In place of `follow`, whatever the plan says. `take_leave` is then left to the caller."""
        self._listen(on_facts)
        for status in self._watch.changes(self.job):
            on_change(status)
        return status

    def _listen(self, on_facts: Callable[[Json], None]) -> None:
        if isinstance(self.job, ApiJob):
            self._stack.enter_context(
                self._watch.listening_to(self.job, on_facts, is_new=not self._is_restart)
            )
            if self.plan.keyboard is not None:
                forward_input(self.plan.keyboard, self.job)

    @property
    def _is_restart(self) -> bool:
        return requests.has(self.plan.request, "restart")

    def _send_until_answered(self) -> _Taken:
        send = partial(self._send, self._file_server())
        self._has_dialled = True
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
                if not is_passing(error) and error.code not in _SAY_NOTHING_OF_THE_JOB:
                    raise
                lost = error
        raise maybe_submitted(lost)

    def _send(self, server: Grants | None) -> _Taken:
        contact = self.plan.contact
        service, _, account = contact.service.partition("@")
        account = account or requests.account_in(self.plan.request) or ""
        if not self._api:
            channel = dial(self._user, contact, asks_for_http=prefers_https(self._user))
            if not channel.session.is_http:
                return self._send_by_gram(channel, f"/{service}{account and '@'}{account}", server)
            self._api, self._site_knows_repeats = Api(self._user, contact, channel), True
            self._stack.callback(self._api.retire)
            self._message = self._compose(channel.socket.getsockname()[0], server)
        assert self._message
        limited = not self.plan.full_proxy
        asked = {
            "rsl": self._message.rsl,
            "service": service,
            "submission_id": self._message.submission_id,
            "proxy": "limited" if limited else "full",
            **({"account": account} if account else {}),
        }
        if "dry_run" in (facts := self._api.submit("/jobs", asked, account, limited=limited)):
            raise GramError(Code.DRY_RUN)
        return ApiJob.of(self._api, facts), facts["two_phase"]

    def _send_by_gram(self, dialled: Channel, target: str, server: Grants | None) -> _Taken:
        contact = self.plan.contact
        with calling_gatekeeper(self._user, contact, dialled=dialled) as channel:
            limited = not self.plan.full_proxy
            self._site_knows_repeats = delegate(channel, self._user, limited=limited)
            self._message = self._message or self._compose(channel.socket.getsockname()[0], server)
            answer = ask(channel, contact.host, Request(target, self._message.to_fields()))
        acceptance = Acceptance.from_fields(answer)
        return RemoteJob(self._user, acceptance.contact), acceptance.awaits_commit

    def _compose(self, our_address: str, server: Grants | None) -> JobRequest:
        plan, callback = self.plan, ""
        added = [assignment(name, requests.our_file(f"/dev/{name}")) for name in self._redirected]
        added += [assignment("dry_run", "yes")] * plan.dry_run
        added += [assignment("interactive", "yes")] * self.takes_input
        self._request = requests.extended(plan.adapt(plan.request, bool(self._api)), *added)
        if not self._site_knows_repeats:
            stays, service = plan.until is Until.ENDED, plan.contact.service.partition("@")[0]
            self._request = for_stock_site(self._request, service, stays=stays)
            if server and requests.has(plan.request, "results"):
                server.add(self._request, plan.files, stays=stays)
        if server:
            files: Relay | Listener
            if self._api and not is_url_for_the_job(plan.request):
                files = Relay(self._api, server.serve)
            else:
                files = open_listener(self._user, our_address, server.serve)
            self._stack.callback(files.close)
            self._request = requests.with_gass_url(
                self._request, files.url + (plan.inputs.prefix if plan.inputs else "")
            )
        if plan.until is not Until.ACCEPTED and not self._api:
            updates = open_listener(self._user, our_address, self._watch.serve_callback)
            callback = self._stack.enter_context(updates).url + "/"
        # From here there may be a job, so Ctrl-C must wait until we can cancel it.
        self._stack.enter_context(self._watch.cancelling_on(plan.cancel_on))
        submission_id = secrets.token_hex(16) if self._site_knows_repeats else None
        return JobRequest(unparse(self._request), callback, submission_id=submission_id)

    def _file_server(self) -> Grants | None:
        plan = self.plan
        if plan.files is Files.NONE and not self._consoles:
            return None
        consoles = {Path("/dev", name): console for name, console in self._consoles.items()}
        grants = Grants(consoles, lambda text: complain(f"Warning: {text}"), lambda _: plan.inputs)
        grants.add(plan.request, plan.files, stays=plan.until is Until.ENDED)
        return grants

    def take_leave(self, status: Status) -> None:
        if not status.state.is_final:
            with suppress(GramError):
                if isinstance(self.job, RemoteJob) and self._message:
                    self.job.unregister(self._message.callback)
            return
        # After Ctrl-C nobody wants to sit through a backlog.
        if not (self._watch.was_interrupted and self._watch.has_callbacks):
            for name, size in zip(requests.STREAMS, status.stream_sizes or (), strict=False):
                if name in self._redirected:
                    patiently(partial(self._fetch_missed_output, name, size))
        if self._awaits_commit:
            with suppress(GramError):  # the site cleans up without it, only hours later
                commit = partial(self.job.signal, Signal.COMMIT_END, "commit")
                patiently(commit, _LAST_COMMIT_SECONDS)

    def _fetch_missed_output(self, name: str, size: int) -> None:
        """The site could not reach us, as behind NAT, or we were too slow for a job that failed."""
        console, stream = self._consoles[name], f"{self.job.contact.second}/{name}"
        try:
            if (offset := console.shown(stream)) < size:
                for data in self.job.output(OutputRequest(name, offset)):
                    console.show(data, stream, offset)
                    offset += len(data)
        except GramError as error:
            if error.code != Code.OUTPUT_NOT_KEPT:
                raise
            warning = f"Warning: the job's {name} is incomplete here; another client has had it\n"
            self._consoles["stderr"].show(warning.encode())
        console.show(b"")  # waits for a write that is still under way
