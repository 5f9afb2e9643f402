"""A threaded server that accepts only its own identity, for callbacks and file transfers."""

import errno
import random
import re
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from gsi.channel import TlsChannel
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.names import one_line
from gsi.proxy import identity_of
from gsi.trust import TrustFolder

MAX_CONNECTIONS = 256


class Endpoint(NamedTuple):
    """The address and ports to listen on, and the host name by which others connect."""

    host: str
    address: str
    ports: range | None = None


def port_range(text: str) -> range:
    """Parse `MIN,MAX`, as in GLOBUS_TCP_PORT_RANGE. Raise `ValueError`."""
    match = re.fullmatch(r"\s*(\d{1,5})(?:\s*[,-]\s*|\s+)(\d{1,5})\s*", text)
    if not match or not 0 < int(match[1]) <= int(match[2]) <= 65535:
        raise ValueError("give the lowest and highest port, as in 40000,40100")
    return range(int(match[1]), int(match[2]) + 1)


def listen(address: str, ports: range | None) -> socket.socket:
    """Listen on a free port of the range, or on any free port if there is no range."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in random.sample(ports, len(ports)) if ports else [0]:
        try:
            return socket.create_server(
                (address, port), family=family, backlog=1024, dualstack_ipv6=address == "::"
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, "no port is free")


def https_url(host: str, port: int) -> str:
    return f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"


class Listener(AbstractContextManager["Listener"]):
    """A server that calls `serve` in a new thread for each connection of its own identity."""

    def __init__(
        self,
        endpoint: Endpoint,
        credential: Credential,
        trust: TrustFolder,
        serve: Callable[[TlsChannel], None],
    ) -> None:
        self._credential, self._trust, self._serve = credential, trust, serve
        self._identity = one_line(identity_of(credential.chain))
        self._free_slots = threading.Semaphore(MAX_CONNECTIONS)
        self._socket = listen(endpoint.address, endpoint.ports)
        self.url = https_url(endpoint.host, self._socket.getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        with self._socket, suppress(OSError):
            while self._free_slots.acquire():
                connection, _ = self._socket.accept()
                threading.Thread(target=self._handle, args=[connection], daemon=True).start()

    def _handle(self, connection: socket.socket) -> None:
        # Other identities and broken connections are dropped silently.
        with connection, suppress(OSError, GsiError):
            try:
                channel = TlsChannel.accept(connection, self._credential, self._trust)
                if channel.peer.identity == self._identity:
                    self._serve(channel)
            finally:
                self._free_slots.release()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Unlike close, this wakes `accept`.

    def __exit__(self, *_: object) -> None:
        self.close()
