"""Requests to a gatekeeper. Each takes a connection of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from clients.user import User
from gram import messages
from gram.contacts import ServiceContact
from gram.envelope import Fields, Request, take_reply
from gram.errors import Code
from gsi import delegation
from gsi.channel import Channel
from gsi.framing import take_byte, take_der
from gsi.hostname import check_host

_HTTP_CODES = {
    400: Code.CONNECTION_BROKE,
    403: Code.NOT_AUTHORIZED,
    404: Code.UNKNOWN_SERVICE,
    500: Code.SITE_FAULT,
}


@contextmanager
def calling_gatekeeper(
    user: User, contact: ServiceContact, unreachable: Code = Code.CANNOT_CONNECT
) -> Iterator[Channel]:
    """An authenticated connection, on which the next thing due is the delegation flag."""
    with user.calling(contact.host, contact.port, unreachable) as channel:
        check_host(channel.peer, contact.host, contact.subject)
        if channel.session.is_tls13:
            channel.read(take_byte)  # its one token
        yield channel


def delegate(channel: Channel, user: User, *, limited: bool = True) -> bool:
    """Returns whether the site is a gramway site."""
    channel.send(delegation.DELEGATE)
    request = channel.read(take_der)
    channel.send(delegation.answer_request(request, user.proxy, limited=limited))
    return delegation.is_ours(request)


def ask(channel: Channel, host: str, request: Request) -> Fields:
    channel.send(request.encode(host))
    return read_reply(channel)


def read_reply(channel: Channel) -> Fields:
    reply = channel.read(take_reply)
    if reply.status != 200:
        raise messages.refusal(_HTTP_CODES.get(reply.status, Code.BAD_HTTP), reply.fields)
    return reply.fields


def ping(user: User, contact: ServiceContact) -> None:
    with calling_gatekeeper(user, contact) as channel:
        channel.send(delegation.NO_DELEGATION)
        ask(channel, contact.host, Request(f"ping/{contact.service}"))


def versions(user: User, contact: ServiceContact) -> Fields:
    with calling_gatekeeper(user, contact) as channel:
        delegate(channel, user)  # stock starts a job manager to answer, which needs a proxy
        return ask(channel, contact.host, Request(f"/{contact.service}", {"command": "version"}))
