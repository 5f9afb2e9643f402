"""GRAM requests to a gatekeeper. Each request uses a connection of its own."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from clients.transport.retry import with_retries
from clients.transport.user import User, takes_no_tokens
from gram import messages
from gram.contacts import ServiceContact, host_and_port, is_ssh
from gram.envelope import Fields, GramRequest, take_reply
from gram.errors import Code, GramError
from gsi import delegation
from gsi.channel import CONNECT_SECONDS, TlsChannel
from gsi.credential import Credential
from gsi.errors import BrokenConnection, TlsAlert
from gsi.framing import take_byte, take_der
from gsi.hostname import check_host
from gsi.public_trust import HostTrust
from gsi.trust import Peer

REPLY_SECONDS = 120.0

_SSH_SITE_START_SECONDS = 15.0
_HTTP_CODES = {
    400: Code.CONNECTION_BROKE,
    403: Code.NOT_AUTHORIZED,
    404: Code.UNKNOWN_SERVICE,
    500: Code.SITE_FAULT,
}


def connect(
    user: User,
    contact: ServiceContact,
    unreachable: Code = Code.CANNOT_CONNECT,
    check_peer: Callable[[Peer], object] | None = None,
    *,
    request_http: bool = False,
    seconds: float = CONNECT_SECONDS,
) -> TlsChannel:
    """Open an authenticated connection, or raise a `GramError` with the code `unreachable`.

    By default the peer must be the contact's host. A stock site ignores `request_http`, and
    speaks GRAM.
    """
    # `check_peer` is for a job's own port, which takes only proxies.
    user = user.at(contact.host, None if check_peer else contact.port)
    if is_ssh(contact.host):
        return _connect_to_ssh_site(user, contact.host, request_http, seconds)
    proxy = None if user.token and request_http else user.proxy
    channel = open_channel(user, proxy, contact, unreachable, check_peer, request_http, seconds)
    if user.token and not channel.session.is_http:
        channel.close()
        raise takes_no_tokens(host_and_port(contact.host, contact.port))
    return channel


def open_channel(
    user: User,
    proxy: Credential | None,
    contact: ServiceContact,
    unreachable: Code = Code.CANNOT_CONNECT,
    check_peer: Callable[[Peer], object] | None = None,
    request_http: bool = True,
    seconds: float = CONNECT_SECONDS,
) -> TlsChannel:
    """Connect to a site that is not an SSH site, and show it `proxy`, if there is one."""
    host, port, where = contact.host, contact.port, host_and_port(contact.host, contact.port)
    # A token is for the address as it was typed, so no subject can stand in for the host's name.
    check = check_peer or partial(
        check_host, host=host, subject=contact.subject, takes_subject=bool(proxy)
    )
    with user.translating_errors(host, port):
        try:
            trust = user.trust if check_peer else HostTrust(user.trust)
            channel = TlsChannel.connect(
                host, port, proxy, trust, check, request_http=request_http, seconds=seconds
            )
            channel.socket.settimeout(REPLY_SECONDS)
            return channel
        except socket.gaierror:
            message = f"host {host} not found; check the contact"
        except ConnectionRefusedError:
            hint = "check the port, and that the site is running"
            message = f"nothing listens at {where} (connection refused); {hint}"
        except TlsAlert:
            raise
        except BrokenConnection as error:
            message = f"{where} does not reply as a grid site does ({error}); check the port"
        except OSError as error:
            cause = error.strerror or error
            message = f"{where} cannot be reached ({cause}); check the contact and any firewall"
    raise GramError(unreachable, message)


def _connect_to_ssh_site(
    user: User, address: str, request_http: bool, seconds: float
) -> TlsChannel:
    """Connect to the personal site behind an address. It may be starting, or stopping as idle."""
    from clients.ssh.site import ssh_site

    def attempt() -> TlsChannel:
        local = ServiceContact("127.0.0.1", ssh_site(address).port())
        return connect(user, local, request_http=request_http, seconds=seconds)

    return with_retries(attempt, _SSH_SITE_START_SECONDS)


@contextmanager
def gatekeeper_connection(
    user: User,
    contact: ServiceContact,
    unreachable: Code = Code.CANNOT_CONNECT,
    connection: TlsChannel | None = None,
) -> Iterator[TlsChannel]:
    """Yield a GRAM connection on which the caller must send the delegation flag next."""
    channel = connection or connect(user, contact, unreachable)
    with user.translating_errors(contact.host, contact.port), channel:
        if channel.session.is_tls13:
            channel.read(take_byte)  # With TLS 1.3, the gatekeeper sends one byte first.
        yield channel


def delegate(channel: TlsChannel, user: User, *, limited: bool = True) -> bool:
    """Delegate a proxy, and return True if the site is a gramway site."""
    channel.send(delegation.DELEGATE)
    request = channel.read(take_der)
    channel.send(delegation.sign_der_request(request, user.proxy, limited=limited))
    return delegation.is_from_gramway(request)


def send_request(channel: TlsChannel, host: str, request: GramRequest) -> Fields:
    channel.send(request.encode(host))
    return read_reply(channel)


def read_reply(channel: TlsChannel) -> Fields:
    reply = channel.read(take_reply)
    if reply.status != 200:
        raise messages.refusal(_HTTP_CODES.get(reply.status, Code.BAD_HTTP), reply.fields)
    return reply.fields


def ping(user: User, contact: ServiceContact) -> None:
    with gatekeeper_connection(user, contact) as channel:
        channel.send(delegation.NO_DELEGATION)
        send_request(channel, contact.host, GramRequest(f"ping/{contact.service}"))


def versions(user: User, contact: ServiceContact) -> Fields:
    with gatekeeper_connection(user, contact) as channel:
        # A stock site replies through a job manager, which needs a proxy.
        delegate(channel, user.at(contact.host, contact.port))
        request = GramRequest(f"/{contact.service}", {"command": "version"})
        return send_request(channel, contact.host, request)
