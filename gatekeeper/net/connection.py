"""Twisted connections that a coroutine reads and writes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from common.linux import acknowledge_at_once
from gatekeeper.net.reactor import Reactor, Timer, cancel
from gsi.errors import BrokenConnection, GsiError
from gsi.tls import TlsSession
from gsi.trust import Peer, TrustFolder

T = TypeVar("T")

_UNREAD_BYTES = 1 << 18
_LINGER_SECONDS = 5.0


class Connection(Protocol):
    """A connection whose buffers are bounded in both directions, whatever the peer does."""

    transport: Any

    def __init__(self) -> None:
        self.inbox = bytearray()
        self.on_lost: list[Callable[[], object]] = []
        self.is_lost = False
        self._is_congested = self._is_closing = False
        self._waiters: list[Deferred[None]] = []

    async def read(self, take: Callable[[bytearray], T | None]) -> T:
        """Wait until `take` can remove a whole message from the inbox, and return that message."""
        while (message := take(self.inbox)) is None:
            if not self.is_lost:
                self.transport.resumeProducing()
            await self._wait()
        return message

    def write(self, data: bytes) -> None:
        """Send data, at once if possible. Twisted alone would wait for the reactor's next loop."""
        if not (self._is_congested or self._is_closing or self.is_lost):
            with suppress(OSError):  # Twisted will get the same error, and handle it.
                data = data[self.transport.getHandle().send(data) :]
        if data:
            self.transport.write(data)
            # Twisted calls `resumeProducing` when it has sent the data.
            self.transport.producerPaused = self._is_congested = True

    async def drain(self) -> None:
        """Wait until the peer has received the written data, or has disconnected."""
        while self._is_congested and not self.is_lost:
            await self._wait()

    async def closed_by_peer(self) -> None:
        """Wait until the peer closes the connection, and discard whatever it sends."""
        while not self.is_lost:
            self.inbox.clear()
            await self._wait()

    def abort(self) -> None:
        self._is_closing = True
        if not self.is_lost:
            self.transport.abortConnection()

    def close_when_sent(self) -> None:
        self._is_closing = True
        if not self.is_lost:
            self.transport.unregisterProducer()
            self.transport.loseConnection()

    async def _wait(self) -> None:
        if self.is_lost:
            raise BrokenConnection("the peer closed the connection")
        self._waiters.append(Deferred())
        await self._waiters[-1]

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.callback(None)

    def connectionMade(self) -> None:
        self.transport.registerProducer(self, True)
        self.transport.bufferSize = _UNREAD_BYTES  # the size of each read

    def dataReceived(self, data: bytes) -> None:
        self._receive(data)
        if len(self.inbox) > _UNREAD_BYTES:
            self.transport.pauseProducing()  # `read` resumes it when it needs more.
        self._wake()

    def _receive(self, data: bytes) -> None:
        self.inbox += data

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.is_lost = True
        self._wake()
        for notify in list(self.on_lost):
            notify()

    def pauseProducing(self) -> None:
        self._is_congested = True

    def resumeProducing(self) -> None:
        self._is_congested = False
        self._wake()

    def stopProducing(self) -> None:
        pass


class SecureConnection(Connection):
    """A TLS connection. It is aborted after `seconds`, unless `set_timeout` is called before."""

    def __init__(self, reactor: Reactor, session: TlsSession, seconds: float) -> None:
        super().__init__()
        self.inbox = session.inbox
        self.on_made: Callable[[], object] = lambda: None
        self._reactor, self._session, self._seconds = reactor, session, seconds
        self._deadline: Timer | None = None
        self._is_finished = False

    async def handshake(self) -> None:
        await self.read(lambda _: self._session.established or None)

    @property
    def is_http(self) -> bool:
        return self._session.is_http

    @property
    def has_certificate(self) -> bool:
        return bool(self._session.peer_chain())

    def verify(self, trust: TrustFolder) -> Peer:
        return trust.verify(self._session.peer_chain())

    def send(self, *records: bytes) -> None:
        for record in records:
            self._session.send(record)
        if data := self._session.outgoing():
            self.write(data)

    def set_timeout(self, seconds: float | None) -> None:
        """Replace the time-out: abort the connection `seconds` from now, or never."""
        cancel(self._deadline)
        if seconds is not None and not self.is_lost:
            self._deadline = self._reactor.callLater(seconds, self.abort)

    def finish(self) -> None:
        """Close the sending side. A full close with unread data could discard the reply."""
        if not self.is_lost and not self._is_finished:
            self._is_finished = self._is_closing = True
            self.set_timeout(_LINGER_SECONDS)
            self.transport.unregisterProducer()
            self.transport.resumeProducing()
            self.transport.loseWriteConnection()

    def connectionMade(self) -> None:
        super().connectionMade()
        self.transport.setTcpNoDelay(True)
        self.transport.setTcpKeepAlive(True)
        self.address = str(self.transport.getPeer().host)
        self.set_timeout(self._seconds)
        self.send()
        self.on_made()

    def _receive(self, data: bytes) -> None:
        if self._is_finished:
            return
        if not self._session.is_http:
            acknowledge_at_once(self.transport.getHandle())
        try:
            self._session.receive(data)
            self.send()
        except (BrokenConnection, GsiError):
            self.send()  # This sends the TLS alert.
            self.finish()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        cancel(self._deadline)
        super().connectionLost(reason)
