"""Listening ports. A coroutine serves each connection."""

import resource
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from twisted.internet.protocol import Factory

from gatekeeper.config.settings import Settings
from gatekeeper.net.connection import Connection, SecureConnection
from gatekeeper.net.reactor import Reactor, spawn
from gsi.errors import BrokenConnection
from gsi.tls import TlsSession

Handler = Callable[[SecureConnection], Awaitable[None]]
Port = Any  # Twisted's IListeningPort


class UnauthenticatedConnections:
    """The connections, on all ports, whose callers have not yet been authorized.

    At the limit a new connection is not refused, since idle connections could then keep users out.
    Instead, the address that has the most connections loses its oldest one.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._by_address: dict[str, dict[SecureConnection, None]] = {}

    def add(self, connection: SecureConnection) -> None:
        if self._count >= self._capacity:
            busiest = max(self._by_address.values(), key=len)
            oldest = next(iter(busiest))
            self.discard(oldest)
            oldest.abort()
        self._by_address.setdefault(connection.address, {})[connection] = None
        self._count += 1

    def discard(self, connection: SecureConnection) -> None:
        others = self._by_address.get(connection.address, {})
        if connection in others:
            del others[connection]
            self._count -= 1
            if not others:
                del self._by_address[connection.address]


class Listeners:
    """The TLS ports of a site, which share one limit on unauthenticated connections."""

    def __init__(self, reactor: Reactor, settings: Settings) -> None:
        self._reactor, self._settings = reactor, settings
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        capacity = min(settings.max_unauthenticated, descriptors // 2)
        self.unauthenticated = UnauthenticatedConnections(capacity)

    def serve(
        self, listening: socket.socket, new_session: Callable[[], TlsSession], handler: Handler
    ) -> Port:
        """Take over a listening socket, and call `handler` after each TLS handshake."""

        def new_connection() -> SecureConnection:
            timeout = self._settings.handshake_seconds
            connection = SecureConnection(self._reactor, new_session(), timeout)
            connection.on_made = lambda: spawn(self._serve_connection(connection, handler))
            return connection

        with listening:
            listening.setblocking(False)
            factory = Factory.forProtocol(new_connection)
            return self._reactor.adoptStreamPort(listening.fileno(), listening.family, factory)

    async def _serve_connection(self, connection: SecureConnection, handler: Handler) -> None:
        self.unauthenticated.add(connection)
        connection.on_lost.append(partial(self.unauthenticated.discard, connection))
        try:
            with suppress(BrokenConnection):
                await connection.handshake()
                connection.set_timeout(self._settings.request_seconds)
                await handler(connection)
        finally:
            connection.finish()


def plain_factory(
    reactor: Reactor, serve: Callable[[Connection], Coroutine[Any, Any, None]]
) -> Any:
    """Return a Twisted factory that runs `serve` for each connection to a local socket."""

    def new_connection() -> Connection:
        connection = Connection()
        reactor.callLater(0, lambda: spawn(serve(connection)))  # It has no transport yet.
        return connection

    return Factory.forProtocol(new_connection)
