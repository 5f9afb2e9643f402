"""The job handle that speaks GRAM. Each request uses a connection of its own."""

import math
import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from clients.jobs.handle import JobHandle, Update, Wake
from clients.transport.endpoint import open_listener
from clients.transport.gram_client import connect, gatekeeper_connection, read_reply, send_request
from clients.transport.retry import with_retries
from clients.transport.user import User
from gram import messages
from gram.contacts import JobContact, ServiceContact
from gram.envelope import Fields, GramReply, GramRequest, take_request
from gram.errors import Code, GramError
from gram.job_json import to_json
from gram.messages import OutputRequest, Status
from gram.states import ALL_STATES_MASK, Hold, Signal
from gsi import delegation
from gsi.channel import TlsChannel
from gsi.framing import take_token, token
from gsi.hostname import check_host
from gsi.trust import Peer

if TYPE_CHECKING:
    from gram.subjob import World

_POLL_SECONDS, _POLL_SECONDS_WITH_CALLBACKS = 2.0, 15.0


class CallbackListener:
    """A port at which a site reports the states of jobs."""

    def __init__(self, user: User, address: str) -> None:
        self.statuses: queue.SimpleQueue[tuple[str, Status]] = queue.SimpleQueue()
        listener = open_listener(user, address, self._serve)
        self.url, self.close = listener.url + "/", listener.close

    def _serve(self, channel: TlsChannel) -> None:
        with suppress(GramError):
            fields = channel.read(take_request).fields
            contact = JobContact.parse(str(fields.get("job-manager-url", "")))
            status = Status.from_update(fields)
            try:
                # The reply is sent first, because the status may end this process.
                channel.send(GramReply().encode())
            finally:
                self.statuses.put((contact.path, status))


class GramJob(JobHandle):
    has_barrier = gets_updates = False

    def __init__(
        self, user: User, contact: JobContact, callbacks: CallbackListener | None = None
    ) -> None:
        self.user, self.contact, self.fields, self._callbacks = user, contact, {}, callbacks
        self.is_at_gramway = contact.gatekeeper_port is not None
        self._extended_to = time.monotonic()

    def status(self) -> Status:
        return self._command("status")

    def cancel(self) -> Status:
        return self._command("cancel")

    def signal(self, signal: Signal, argument: str = "") -> Status:
        return self._command(f"signal {signal:d} {argument}".rstrip())

    def register(self, callback: str) -> Status:
        return self._command(f"register {ALL_STATES_MASK} {callback}")

    def unregister(self, callback: str) -> Status:
        return self._command(f"unregister {callback}")

    def renew(self, *, limited: bool = True) -> None:
        proxy = self.user.proxy
        with self._connection() as channel:
            messages.check_command_reply(self._ask(channel, messages.command("renew")))
            channel.send(token(delegation.DELEGATE))
            signed = delegation.sign_der_request(channel.read(take_token), proxy, limited=limited)
            channel.send(token(signed + delegation.chain_der(proxy.chain)))
            messages.check_command_reply(read_reply(channel))

    def clean(self) -> Status:
        return self._command(messages.CLEAN)

    def hold(self, step: Hold) -> Status:
        return self._command(f"{messages.HOLD} {step.word}")

    def release(self) -> Status:
        return self._command(messages.RELEASE)

    def output(self, request: OutputRequest) -> Iterator[bytes]:
        with self._connection() as channel:
            messages.check_command_reply(self._ask(channel, request.to_fields()))
            if request.follow:
                channel.socket.settimeout(None)
            while data := channel.read(take_token):
                yield data

    def renew_lease(self) -> None:
        """Move the deadline of the first commit by the time that has passed."""
        seconds = round(time.monotonic() - self._extended_to)
        self.signal(Signal.COMMIT_EXTEND, str(seconds))
        self._extended_to += seconds

    def release_barrier(self, world: "World") -> Status:
        return self.signal(Signal.COMMIT_REQUEST, "commit")

    def stop_callbacks(self) -> None:
        if self._callbacks:
            with suppress(GramError):
                self.unregister(self._callbacks.url)

    def follow(self, wake: Wake = Wake.END, deadline: float = math.inf) -> Iterator[Update]:
        with ExitStack() as stack:
            if not self._callbacks:
                self._callbacks = CallbackListener(self.user, with_retries(self._local_address))
                stack.callback(setattr, self, "_callbacks", None)
                stack.callback(self._callbacks.close)
                with suppress(GramError):  # Polls are enough.
                    self._callbacks.statuses.put(("", self.register(self._callbacks.url)))
            try:
                yield from super().follow(wake, deadline)
            except KeyboardInterrupt:
                self.stop_callbacks()
                raise

    def _next_update(self, wake: Wake, previous: Update | None, deadline: float) -> Update:
        try:
            status = self._await_callback()
        except GramError as error:
            if error.code != Code.UNKNOWN_JOB:
                raise
            # A stock site deletes a job as it ends, maybe just before its last callback arrives.
            status = self._await_callback()
        self.fields = to_json(str(self.contact), status)
        return Update(status, self.fields, [status])

    def _await_callback(self) -> Status:
        """Return the status of the next callback. If none comes soon, ask the site."""
        seconds = _POLL_SECONDS_WITH_CALLBACKS if self.gets_updates else _POLL_SECONDS
        with suppress(queue.Empty):
            while self._callbacks:
                path, status = self._callbacks.statuses.get(timeout=seconds)
                if path in ("", self.contact.path):  # The reply to `register` has no path.
                    self.gets_updates |= bool(path)
                    return status
        self.use_valid_proxy()
        return self.status()

    def _local_address(self) -> str:
        with self._connection() as channel:
            return str(channel.socket.getsockname()[0])

    def _command(self, text: str) -> Status:
        with self._connection() as channel:
            status = Status.from_reply(self._ask(channel, messages.command(text)))
        self.fields = to_json(str(self.contact), status)
        return status

    def _ask(self, channel: TlsChannel, fields: Fields) -> Fields:
        return send_request(channel, self.contact.host, GramRequest(self.contact.path, fields))

    @contextmanager
    def _connection(self) -> Iterator[TlsChannel]:
        """Yield a connection to the job's own port, or else to its gatekeeper."""
        address = ServiceContact(self.contact.host, self.contact.port)
        try:
            channel = connect(self.user, address, Code.JOB_UNREACHABLE, self._check_contact_port)
        except GramError:
            if not (site := gatekeeper_of(self.contact)):
                raise
            # The job's own port shows a proxy, which may have expired long before the job ends.
            with gatekeeper_connection(self.user, site, Code.JOB_UNREACHABLE) as channel:
                channel.send(delegation.NO_DELEGATION)
                yield channel
        else:
            with self.user.translating_errors(address.host, address.port), channel:
                yield channel

    def _check_contact_port(self, peer: Peer) -> None:
        if self.contact.subject:
            check_host(peer, self.contact.host, self.contact.subject)
        elif peer.identity != self.user.identity:
            message = f'the job belongs to "{peer.identity}"; use that identity\'s proxy'
            raise GramError(Code.NOT_THE_OWNER, message)


def gatekeeper_of(contact: JobContact) -> ServiceContact | None:
    """Return the gatekeeper of a job at a gramway site, or None for a job at a stock site."""
    port = contact.gatekeeper_port
    return ServiceContact(contact.host, port, subject=contact.subject) if port else None
