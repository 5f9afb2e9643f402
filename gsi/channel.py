"""Blocking secure connections, for commands and job managers."""

import socket
from collections.abc import Callable
from typing import Any, Self, TypeVar

from OpenSSL import crypto

from common.linux import acknowledge_at_once
from gsi.credential import Credential
from gsi.errors import BrokenConnection
from gsi.framing import take_all
from gsi.public_trust import HostTrust
from gsi.tls import TlsSession, context_for
from gsi.trust import Peer, TrustFolder

T = TypeVar("T")

CONNECT_SECONDS = 30.0

_READ_BYTES = 1 << 18


class TlsChannel:
    """A blocking TLS connection whose peer has been verified."""

    def __init__(
        self,
        connection: socket.socket,
        session: TlsSession,
        trust: TrustFolder | HostTrust,
        check_peer: Callable[[Peer], object] = lambda _: None,
    ) -> None:
        """Do the handshake. `check_peer` raises an error to refuse the peer.

        A server that is refused never sees this side's certificate chain.
        """
        self.socket = connection
        self.session = session

        def verify(chain: list[crypto.X509]) -> None:
            self.peer = trust.verify(chain)
            check_peer(self.peer)

        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if not session.is_server:
                session.check_server_with(verify)
            self.send()
            self.read(lambda _: session.established or None)
            if session.is_server:
                verify(session.peer_chain())
        except BaseException:
            connection.close()
            raise

    @classmethod
    def connect(
        cls,
        host: str,
        port: int,
        credential: Credential | None,
        trust: TrustFolder | HostTrust,
        check_peer: Callable[[Peer], object] = lambda _: None,
        *,
        request_http: bool = False,
        seconds: float = CONNECT_SECONDS,
    ) -> Self:
        session = TlsSession(context_for(credential), server_name=host, request_http=request_http)
        # A host's name is ASCII. Given as text, it would be converted by a codec that loads slowly.
        address: Any = host.encode(), port
        return cls(socket.create_connection(address, seconds), session, trust, check_peer)

    @classmethod
    def accept(cls, connection: socket.socket, credential: Credential, trust: TrustFolder) -> Self:
        connection.settimeout(CONNECT_SECONDS)
        return cls(connection, TlsSession(context_for(credential), server_name=None), trust)

    def send(self, *records: bytes) -> None:
        for record in records:
            self.session.send(record)
        if data := self.session.outgoing():
            self.socket.sendall(data)

    def read(self, take: Callable[[bytearray], T | None]) -> T:
        """Wait until `take` finds a whole unit in the received bytes, and return that unit."""
        while (unit := take(self.session.inbox)) is None:
            if not self._fill():
                raise BrokenConnection("the peer closed the connection early")
        return unit

    def receive(self) -> bytes:
        """Return the next bytes that arrive, or no bytes at the end of the stream."""
        while not self.session.inbox and self._fill():
            pass
        return take_all(self.session.inbox) or b""

    def _fill(self) -> bool:
        if self.session.closed_by_peer:
            return False
        acknowledge_at_once(self.socket)
        if data := self.socket.recv(_READ_BYTES):
            self.session.receive(data)
            self.send()
        return bool(data)

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
