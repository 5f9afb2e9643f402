"""The only code that connects to storage servers, with a user's credential and a site's rules."""

import enum
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from gass.errors import TransferError, as_connection_errors
from gass.rules import StagingRules, own_host_error
from gass.storage_token import StorageToken
from gram.contacts import host_and_port
from gram.locations import Url
from gsi.channel import CONNECT_SECONDS
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.hostname import check_host
from gsi.trust import Peer, TrustFolder

T = TypeVar("T")

PROXY_EXPIRED = "the proxy has expired; renew it with globusrun -y, or with gramway retry"


class Protection(enum.Enum):
    """Whether GridFTP's data connections are encrypted."""

    NONE = enum.auto()
    WANTED = enum.auto()
    REQUIRED = enum.auto()


def proxy_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the environment variables that name web proxies, with lower-case names.

    If a variable is set in both cases, the lower-case one is used.
    """
    names = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy")
    return {name.lower(): environment[name].strip() for name in names if name in environment}


@dataclass(frozen=True, kw_only=True)
class StorageAccess:
    """The credential, trusted CAs and site rules with which one user connects to storage."""

    credential: Callable[[], Credential | None]  # a function, since the proxy may be renewed
    storage_token: Callable[[], StorageToken] = StorageToken  # likewise
    identity: str
    trust: TrustFolder
    writer: object  # makes the names of this writer's partial files unique
    rules: StagingRules = field(default_factory=StagingRules)
    relay_address: str = ""
    web_proxies: Mapping[str, str] = field(default_factory=proxy_variables)
    sends_proxy_to_web: bool = True
    data_protection: Protection = Protection.WANTED
    # The certificate subject to expect at a host and port, in place of the host's name.
    subjects: dict[tuple[str, int], str] = field(default_factory=dict)

    def connect(
        self, url: Url, *, is_checked: bool = False, will_verify: bool = False
    ) -> socket.socket:
        """Connect to the exact address that the rules allowed, even if DNS changes meanwhile.

        `is_checked` skips the site's rules. A caller that `will_verify` the server's certificate
        must call `must_be_owner` with the connection.
        """

        def connect_to(address: str) -> socket.socket:
            seconds = min(CONNECT_SECONDS, self.rules.stall_seconds)
            try:
                return socket.create_connection((address, url.port), seconds)
            except OSError as error:
                server = host_and_port(url.host, url.port)
                raise ConnectionError(
                    f"cannot reach {server} ({error.strerror or error})"
                ) from None

        connection = self.open_allowed(
            url, connect_to, is_checked=is_checked, will_verify=will_verify
        )
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(self.rules.stall_seconds)
        return connection

    def open_allowed(
        self,
        url: Url,
        open_address: Callable[[str], T],
        *,
        is_checked: bool = False,
        will_verify: bool = False,
    ) -> T:
        """Call `open_address` with each allowed address of the URL's host, until one is reached."""
        rules = StagingRules(denied_hosts=()) if is_checked else self.rules
        rules.check(url)
        failure: OSError | None = None
        for address in addresses_of(url.host):
            try:
                rules.check(url, address)
                if not will_verify and rules.is_for_owner_only(url, address):
                    raise own_host_error(url)
            except TransferError as refusal:
                failure = failure or refusal
                continue
            try:
                return open_address(address)
            except ConnectionError as error:
                failure = error
        raise failure or TransferError(f"{url.host} has no address")

    def must_be_owner(self, url: Url, connection: socket.socket) -> bool:
        """True if the connected server may be used only if it has the job owner's identity."""
        with as_connection_errors():
            return self.rules.is_for_owner_only(url, connection.getpeername()[0])

    def check_server(self, peer: Peer, url: Url, *, must_be_owner: bool) -> None:
        """Raise `GsiError` unless the server has the user's identity or is the URL's host."""
        if must_be_owner and peer.identity != self.identity:
            raise GsiError("the server does not have your identity")
        subject = self.subjects.get((url.host, url.port))
        if subject or peer.identity != self.identity:
            check_host(peer, url.host, subject)


def addresses_of(host: str) -> list[str]:
    try:
        results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise ConnectionError(f"the DNS look-up of {host} failed temporarily") from None
        raise TransferError(f"the host {host} was not found; check the URL") from None
    return [str(address[0]) for *_, address in results]


def trust_error(error: Exception) -> TransferError:
    return TransferError(f"the server is not trusted and does not have your identity: {error}")
