"""Requests to a job's contact. Each takes a connection of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from clients.transport.gram_client import ask, calling_gatekeeper, read_reply
from clients.transport.user import User
from gram import messages
from gram.contacts import JobContact, ServiceContact
from gram.envelope import Fields, Request
from gram.errors import Code, GramError
from gram.messages import OutputRequest, Status
from gram.states import ALL_STATES_MASK, Hold, Signal
from gsi import delegation
from gsi.channel import Channel
from gsi.framing import take_token, token
from gsi.hostname import check_host
from gsi.trust import Peer


@dataclass
class RemoteJob:
    """Every method raises `GramError` if the site cannot be asked or says no."""

    user: User
    contact: JobContact

    @property
    def is_at_gramway(self) -> bool:
        return self.contact.gatekeeper_port is not None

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
        with self._calling() as channel:
            messages.check_command_reply(self._ask(channel, messages.command("renew")))
            channel.send(token(delegation.DELEGATE))
            answer = delegation.answer_request(channel.read(take_token), proxy, limited=limited)
            channel.send(token(answer + delegation.chain_der(proxy.chain)))
            messages.check_command_reply(read_reply(channel))

    def clean(self) -> Status:
        """Only at a gramway site."""
        return self._command(messages.CLEAN)

    def hold(self, step: Hold) -> Status:
        """Only at a gramway site."""
        return self._command(f"{messages.HOLD} {step.word}")

    def release(self) -> Status:
        """Only at a gramway site."""
        return self._command(messages.RELEASE)

    def output(self, request: OutputRequest) -> Iterator[bytes]:
        """Only at a gramway site."""
        with self._calling() as channel:
            messages.check_command_reply(self._ask(channel, request.to_fields()))
            if request.follow:
                channel.socket.settimeout(None)
            while data := channel.read(take_token):
                yield data

    def local_address(self) -> str:
        """Our own address, as the site sees it."""
        with self._calling() as channel:
            return str(channel.socket.getsockname()[0])

    def _command(self, text: str) -> Status:
        with self._calling() as channel:
            return Status.from_reply(self._ask(channel, messages.command(text)))

    def _ask(self, channel: Channel, fields: Fields) -> Fields:
        return ask(channel, self.contact.host, Request(self.contact.path, fields))

    @contextmanager
    def _calling(self) -> Iterator[Channel]:
        with ExitStack() as stack:
            try:
                channel = stack.enter_context(
                    self.user.calling(
                        self.contact.host,
                        self.contact.port,
                        Code.JOB_UNREACHABLE,
                        self._check_contact_port,
                    )
                )
            except GramError:
                if not (port := self.contact.gatekeeper_port):
                    raise
                # The job's own port shows a proxy, which may have expired long before the job.
                site = ServiceContact(self.contact.host, port, subject=self.contact.subject)
                channel = stack.enter_context(
                    calling_gatekeeper(self.user, site, Code.JOB_UNREACHABLE)
                )
                channel.send(delegation.NO_DELEGATION)
            yield channel

    def _check_contact_port(self, peer: Peer) -> None:
        if self.contact.subject:
            check_host(peer, self.contact.host, self.contact.subject)
        elif peer.identity != self.user.identity:
            raise GramError(
                Code.NOT_THE_OWNER,
                f'the job belongs to "{peer.identity}"; use that identity\'s proxy',
            )
