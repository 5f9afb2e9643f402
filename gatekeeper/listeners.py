"""Listening ports, each connection of which is served by a coroutine."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from twisted.internet.protocol import Factory

from gatekeeper.connection import SecureConnection
from gatekeeper.reactor import Reactor, spawn
from gsi.errors import BrokenConnection
from gsi.tls import Session

REQUEST_SECONDS = 60.0

Handler = Callable[[SecureConnection], Awaitable[None]]
Port = Any  # Twisted's IListeningPort


def serve_on(
    reactor: Reactor, listening: socket.socket, new_session: Callable[[], Session], handler: Handler
) -> Port:
    class Served(SecureConnection):
        def __init__(self) -> None:
            super().__init__(reactor, new_session(), REQUEST_SECONDS)

        def connectionMade(self) -> None:
            super().connectionMade()
            spawn(_converse(self, handler))

    with listening:
        listening.setblocking(False)
        factory = Factory.forProtocol(Served)
        return reactor.adoptStreamPort(listening.fileno(), listening.family, factory)


async def _converse(connection: SecureConnection, handler: Handler) -> None:
    try:
        with suppress(BrokenConnection):
            await connection.handshake()
            await handler(connection)
    finally:
        connection.finish()
