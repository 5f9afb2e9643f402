"""GRAM requests to a gatekeeper. Each takes a connection of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from clients.transport.user import User
from gram import messages
from gram.contacts import ServiceContact
from gram.envelope import Fields, GramRequest, take_reply
from gram.errors import Code
from gsi import delegation
from gsi.channel import CONNECT_SECONDS, TlsChannel
from gsi.framing import take_byte, take_der
from gsi.hostname import check_host

_HTTP_CODES = {
    400: Code.CONNECTION_BROKE,
    403: Code.NOT_AUTHORIZED,
    404: Code.UNKNOWN_SERVICE,
    500: Code.SITE_FAULT,
}


def dial(
    user: User,
    contact: ServiceContact,
    unreachable: Code = Code.CANNOT_CONNECT,
    *,
    request_http: bool = False,
    seconds: float = CONNECT_SECONDS,
) -> TlsChannel:
    """An authenticated connection. A stock site ignores a wish for HTTP, and speaks GRAM on it."""
    check = partial(check_host, host=contact.host, subject=contact.subject)
    with user.faults_of(contact.host, contact.port):
        return user.connect(
            contact.host,
            contact.port,
            unreachable,
            check,
            request_http=request_http,
            seconds=seconds,
        )


@contextmanager
def calling_gatekeeper(
    user: User,
    contact: ServiceContact,
    unreachable: Code = Code.CANNOT_CONNECT,
    dialled: TlsChannel | None = None,
) -> Iterator[TlsChannel]:
    """A connection for GRAM, on which the next thing due is the delegation flag."""
    channel = dialled or dial(user, contact, unreachable)
    with user.faults_of(contact.host, contact.port), channel:
        if channel.session.is_tls13:
            channel.read(take_byte)  # its one token
        yield channel


def delegate(channel: TlsChannel, user: User, *, limited: bool = True) -> bool:
    """Returns whether the site is a gramway site."""
    channel.send(delegation.DELEGATE)
    request = channel.read(take_der)
    channel.send(delegation.sign_der_request(request, user.proxy, limited=limited))
    return delegation.is_from_gramway(request)


def ask(channel: TlsChannel, host: str, request: GramRequest) -> Fields:
    channel.send(request.encode(host))
    return read_reply(channel)


def read_reply(channel: TlsChannel) -> Fields:
    reply = channel.read(take_reply)
    if reply.status != 200:
        raise messages.refusal(_HTTP_CODES.get(reply.status, Code.BAD_HTTP), reply.fields)
    return reply.fields


def ping(user: User, contact: ServiceContact) -> None:
    with calling_gatekeeper(user, contact) as channel:
        channel.send(delegation.NO_DELEGATION)
        ask(channel, contact.host, GramRequest(f"ping/{contact.service}"))


def versions(user: User, contact: ServiceContact) -> Fields:
    with calling_gatekeeper(user, contact) as channel:
        delegate(channel, user)  # stock starts a job manager to answer, which needs a proxy
        return ask(
            channel, contact.host, GramRequest(f"/{contact.service}", {"command": "version"})
        )
