"""Relays: a manager reaches a client behind a firewall through a connection that the client made.

A client offers one connection at a time under a secret name, and its request names its files as
`https://NAME.relay.invalid/path`. A manager that needs such a file connects to the gatekeeper on a
local socket, and the gatekeeper joins the two connections. They then carry ordinary GASS requests.
"""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress

from twisted.internet.defer import Deferred

from gass.relay import JOINED
from gatekeeper.faces.rest.exchange import HttpExchange
from gatekeeper.net.connection import Connection
from gatekeeper.net.listeners import plain_factory
from gatekeeper.net.reactor import Reactor, cancel
from gatekeeper.net.waiters import Waiters
from gsi.errors import BrokenConnection
from gsi.framing import take_all, take_token

_OFFER_SECONDS = 50.0  # The client then offers again, so that a NAT keeps the connection.
_ARRIVAL_SECONDS = 10.0  # the wait for a client's next connection, also after a restart
_RETURN_SECONDS = 2.0  # the wait for a client that has disconnected, and has probably exited
_MEMORY_SECONDS = 600.0  # how long a client's disconnection is remembered
_MAX_CALLERS = 4096

_Key = tuple[str, str]  # the identity, and the relay's secret name


class Relays:
    """The queues of managers that wait for a client's connection."""

    def __init__(self, reactor: Reactor) -> None:
        self.address = f"\0gramway-{secrets.token_hex(16)}"
        self._reactor, self._events = reactor, Waiters(reactor)
        self._callers: dict[_Key, list[Connection]] = {}
        self._lost_at: dict[_Key, float] = {}
        self._joined_at: dict[_Key, float] = {}  # kept only while managers are in the queue
        self._unjoined_count = 0
        reactor.listenUNIX(self.address, plain_factory(reactor, self._serve_manager), backlog=1024)

    async def offer(self, identity: str, name: str, exchange: HttpExchange) -> None:
        """Join a client's connection to the next manager that needs it, unless none does soon."""
        key, client = (identity, name), exchange.connection
        deadline = self._reactor.seconds() + _OFFER_SECONDS
        self._lost_at.pop(key, None)
        try:
            while not self._callers.get(key) and self._reactor.seconds() < deadline:
                await self._events.wait(key, deadline - self._reactor.seconds(), client)
        except BrokenConnection:
            self._note_loss(key)
            raise
        if not self._callers.get(key):
            return
        manager = self._callers[key].pop(0)
        self._joined_at[key] = self._reactor.seconds()
        self._events.notify(manager)
        exchange.switch_to("gass")
        manager.write(JOINED)
        outward = Deferred.fromCoroutine(_copy(manager, client, client.send, client.finish))
        await _copy(client, manager, manager.write, manager.close_when_sent)
        await outward

    def _note_loss(self, key: _Key, seconds_ago: float = 0) -> None:
        if key not in self._lost_at:
            self._lost_at[key] = self._reactor.seconds() - seconds_ago
            self._reactor.callLater(_MEMORY_SECONDS, self._lost_at.pop, key, None)

    async def _serve_manager(self, caller: Connection) -> None:
        """Queue a manager. Any account can connect, but it must know a relay's secret name."""
        self._unjoined_count += 1
        timeout = _ARRIVAL_SECONDS if self._unjoined_count <= _MAX_CALLERS else 0
        timer = self._reactor.callLater(timeout, caller.abort)
        try:
            identity, name = map(str, json.loads(await caller.read(take_token)))
            cancel(timer)
            await self._await_client((identity, name), caller)
        except (BrokenConnection, ValueError, TypeError, RecursionError):
            caller.abort()
        finally:
            self._unjoined_count -= 1

    async def _await_client(self, key: _Key, caller: Connection) -> None:
        queue = self._callers.setdefault(key, [])
        queue.append(caller)
        self._events.notify(key)
        called_at = self._reactor.seconds()
        try:
            while caller in queue:
                # As long as the queue moves, the client is still there, even if it is slow.
                arrives_by = max(called_at, self._joined_at.get(key, 0)) + _ARRIVAL_SECONDS
                returns_by = self._lost_at.get(key, float("inf")) + _RETURN_SECONDS
                left = min(arrives_by, returns_by) - self._reactor.seconds()
                if left <= 0:
                    self._note_loss(key, _RETURN_SECONDS)  # The next manager need not wait too.
                    raise BrokenConnection("the client has disconnected")
                await self._events.wait(caller, min(left, _RETURN_SECONDS), caller)
        finally:
            with suppress(ValueError):
                queue.remove(caller)
            if not queue and self._callers.get(key) is queue:
                del self._callers[key]
                self._joined_at.pop(key, None)


async def _copy(
    source: Connection, target: Connection, send: Callable[[bytes], None], close: Callable[[], None]
) -> None:
    """Copy bytes until either side disconnects. `send` and `close` are methods of the target."""
    with suppress(BrokenConnection):
        while not target.is_lost:
            send(await source.read(take_all))
            await target.drain()
    close()
