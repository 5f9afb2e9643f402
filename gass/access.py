"""On whose behalf files are moved, and the one way in which servers are reached."""

import enum
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from gass.rules import Rules
from gass.storage import TransferError
from gram.contacts import host_and_port
from gram.locations import Url
from gsi.channel import CONNECT_SECONDS
from gsi.credential import Credential
from gsi.hostname import check_host
from gsi.trust import Peer, TrustFolder

EXPIRED = "the proxy has expired; renew it with globusrun -y, or with gramway retry"


class Protection(enum.Enum):
    """Of GridFTP's data connections."""

    NONE = enum.auto()
    WANTED = enum.auto()
    REQUIRED = enum.auto()


@dataclass(frozen=True, kw_only=True)
class Access:
    credential: Callable[[], Credential | None]  # asked each time, since it may be renewed
    identity: str
    trust: TrustFolder
    writer: object  # tells our unfinished files from those of others
    rules: Rules = field(default_factory=Rules)
    relay_address: str = ""
    shows_proxy_to_web: bool = True
    data_protection: Protection = Protection.WANTED
    subjects: dict[tuple[str, int], str] = field(default_factory=dict)  # in place of hosts' names

    def connect(self, url: Url, *, is_checked: bool = False) -> socket.socket:
        """To the very address that was checked, whatever DNS may say the next time."""
        rules = Rules(denied_hosts=()) if is_checked else self.rules
        rules.check(url)
        failure: OSError | None = None
        for address in _addresses(url):
            try:
                rules.check(url, address)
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

    def check_server(self, peer: Peer, url: Url) -> None:
        """It is our own identity, or else the URL's host. Raises `GsiError`."""
        subject = self.subjects.get((url.host, url.port))
        if subject or peer.identity != self.identity:
            check_host(peer, url.host, subject)


def _addresses(url: Url) -> list[str]:
    try:
        found = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno == socket.EAI_AGAIN:
            raise ConnectionError(f"cannot look up {url.host} just now") from None
        raise TransferError(f"there is no host called {url.host}; check the URL") from None
    return [str(address[0]) for *_, address in found]


def untrusted(error: Exception) -> TransferError:
    return TransferError(f"the server is neither yours nor trusted: {error}")
