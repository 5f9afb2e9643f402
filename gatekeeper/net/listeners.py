"""Listening ports, each connection of which is served by a coroutine."""

import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from twisted.internet.protocol import Factory

from gatekeeper.config.settings import Settings
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.reactor import Reactor, spawn
from gsi.errors import BrokenConnection
from gsi.tls import TlsSession

Handler = Callable[[SecureConnection], Awaitable[None]]
Port = Any  # Twisted's IListeningPort


class Lobby:
    """The connections, on all ports, that have not yet shown a right to be here.

    When it is full, a newcomer is not turned away, or idle strangers could keep users out.
    The oldest connection of the address that has most is dropped instead.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._count = capacity, 0
        self._by_address: dict[str, dict[SecureConnection, None]] = {}

    def enter(self, connection: SecureConnection) -> None:
        if self._count >= self._capacity:
            busiest = max(self._by_address.values(), key=len)
            oldest = next(iter(busiest))
            self.leave(oldest)
            oldest.abort()
        self._by_address.setdefault(connection.address, {})[connection] = None
        self._count += 1

    def leave(self, connection: SecureConnection) -> None:
        if connection in (others := self._by_address.get(connection.address, {})):
            del others[connection]
            self._count -= 1
            if not others:
                del self._by_address[connection.address]


class Listeners:
    def __init__(self, reactor: Reactor, site: Settings) -> None:
        self._reactor, self._site = reactor, site
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.lobby = Lobby(min(site.max_unauthenticated, descriptors // 2))

    def serve(
        self, listening: socket.socket, new_session: Callable[[], TlsSession], handler: Handler
    ) -> Port:
        def new_connection() -> SecureConnection:
            connection = SecureConnection(
                self._reactor, new_session(), self._site.handshake_seconds
            )
            connection.on_made = lambda: spawn(self._converse(connection, handler))
            return connection

        with listening:
            listening.setblocking(False)
            factory = Factory.forProtocol(new_connection)
            return self._reactor.adoptStreamPort(listening.fileno(), listening.family, factory)

    async def _converse(self, connection: SecureConnection, handler: Handler) -> None:
        self.lobby.enter(connection)
        connection.on_lost.append(partial(self.lobby.leave, connection))
        try:
            with suppress(BrokenConnection):
                await connection.handshake()
                connection.allow(self._site.request_seconds)
                await handler(connection)
        finally:
            connection.finish()
