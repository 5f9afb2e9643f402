"""On whose behalf files are moved, and the one way in which servers are reached."""

import enum
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from gass.rules import Rules, not_the_owner_s
from gass.storage import TransferError, as_connection_faults
from gram.contacts import host_and_port
from gram.locations import Url
from gsi.channel import CONNECT_SECONDS
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.hostname import check_host
from gsi.trust import Peer, TrustFolder

EXPIRED = "the proxy has expired; renew it with globusrun -y, or with gramway retry"


class Protection(enum.Enum):
    """Of GridFTP's data connections."""

    NONE = enum.auto()
    WANTED = enum.auto()
    REQUIRED = enum.auto()


def proxy_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return those that name web proxies, in lower case, which wins if both cases are set."""
    names = ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy")
    return {name.lower(): environment[name].strip() for name in names if name in environment}


@dataclass(frozen=True, kw_only=True)
class Access:
    credential: Callable[[], Credential | None]  # asked each time, since it may be renewed
    identity: str
    trust: TrustFolder
    writer: object  # tells our unfinished files from those of others
    rules: Rules = field(default_factory=Rules)
    relay_address: str = ""
    web_proxies: Mapping[str, str] = field(default_factory=proxy_variables)
    shows_proxy_to_web: bool = True
    data_protection: Protection = Protection.WANTED
    subjects: dict[tuple[str, int], str] = field(default_factory=dict)  # in place of hosts' names

    def connect(
        self, url: Url, *, is_checked: bool = False, will_verify: bool = False
    ) -> socket.socket:
        """Connect to the very address that was checked, whatever DNS may say the next time.

        A caller that `will_verify` the server must ask `must_be_owner` about the connection.
        """
        rules = Rules(denied_hosts=()) if is_checked else self.rules
        rules.check(url)
        failure: OSError | None = None
        for address in addresses_of(url.host):
            try:
                rules.check(url, address)
                if not will_verify and rules.is_for_owner_only(url, address):
                    raise not_the_owner_s(url)
                seconds = min(CONNECT_SECONDS, self.rules.stall_seconds)
                connection = socket.create_connection((address, url.port), seconds)
            except TransferError as refusal:
                failure = failure or refusal
            except OSError as error:
                where = host_and_port(url.host, url.port)
                failure = ConnectionError(f"cannot reach {where} ({error.strerror or error})")
            else:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(self.rules.stall_seconds)
                return connection
        raise failure or TransferError(f"{url.host} has no address")

    def must_be_owner(self, url: Url, connection: socket.socket) -> bool:
        with as_connection_faults():
            return self.rules.is_for_owner_only(url, connection.getpeername()[0])

    def check_server(self, peer: Peer, url: Url, *, must_be_owner: bool) -> None:
        """It is our own identity, or else the URL's host. Raises `GsiError`."""
        if must_be_owner and peer.identity != self.identity:
            raise GsiError("it has another identity")
        subject = self.subjects.get((url.host, url.port))
        if subject or peer.identity != self.identity:
            check_host(peer, url.host, subject)


def addresses_of(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise ConnectionError(f"cannot look up {host} just now") from None
        raise TransferError(f"there is no host called {host}; check the URL") from None
    return [str(address[0]) for *_, address in found]


def untrusted(error: Exception) -> TransferError:
    return TransferError(f"the server is neither yours nor trusted: {error}")
