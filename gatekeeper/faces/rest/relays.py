"""Letting managers reach a client that cannot be reached: through connections that it has made.

A client keeps one connection on offer under a secret name, and its request names its files as
`https://NAME.relay.invalid/path`. A manager that needs one calls us on a local socket, and we
join the two. What passes is GASS, as it would be had the manager called the client itself.
"""

import json
import secrets
from contextlib import suppress

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Factory

from gass.relay import JOINED
from gatekeeper.faces.rest.exchange import Exchange
from gatekeeper.jobs.changes import Changes
from gatekeeper.net.connection import Connection, SecureConnection
from gatekeeper.net.reactor import Reactor, cancel, spawn
from gsi.errors import BrokenConnection
from gsi.framing import take_all, take_token

_OFFER_SECONDS = 50.0  # then the client asks again, which keeps a NAT from forgetting it
_ARRIVAL_SECONDS = 10.0  # for a client's next connection, or its return after our restart
_RETURN_SECONDS = 2.0  # for one whose connection has broken; most likely it has exited
_MEMORY_SECONDS = 600.0
_MAX_CALLERS = 4096

_Key = tuple[str, str]


class Relays:
    def __init__(self, reactor: Reactor) -> None:
        self.address = f"\0gramway-{secrets.token_hex(16)}"
        self._reactor, self._news = reactor, Changes(reactor)
        self._callers: dict[_Key, list[Connection]] = {}
        self._lost_at: dict[_Key, float] = {}
        self._joined_at: dict[_Key, float] = {}  # while others are in the queue
        self._strangers = 0
        reactor.listenUNIX(self.address, Factory.forProtocol(self._new_caller), backlog=1024)

    async def offer(self, identity: str, name: str, exchange: Exchange) -> None:
        key, client = (identity, name), exchange.connection
        deadline = self._reactor.seconds() + _OFFER_SECONDS
        self._lost_at.pop(key, None)
        try:
            while not self._callers.get(key) and (left := deadline - self._reactor.seconds()) > 0:
                await self._news.next(key, left, client)
        except BrokenConnection:
            self._note_loss(key)
            raise
        if not self._callers.get(key):
            exchange.answer(204)
            return
        manager = self._callers[key].pop(0)
        self._joined_at[key] = self._reactor.seconds()
        self._news.announce(manager)
        exchange.switch_to("gass")
        manager.write(JOINED)
        outward = Deferred.fromCoroutine(_to_client(manager, client))
        await _to_manager(client, manager)
        await outward

    def _note_loss(self, key: _Key, seconds_ago: float = 0) -> None:
        if key not in self._lost_at:
            self._lost_at[key] = self._reactor.seconds() - seconds_ago
            self._reactor.callLater(_MEMORY_SECONDS, self._lost_at.pop, key, None)

    def _new_caller(self) -> Connection:
        caller = Connection()
        self._reactor.callLater(0, lambda: spawn(self._attend(caller)))
        return caller

    async def _attend(self, caller: Connection) -> None:
        """Any account can call, but only one that knows a name gets anywhere."""
        self._strangers += 1
        patience = _ARRIVAL_SECONDS if self._strangers <= _MAX_CALLERS else 0
        timer = self._reactor.callLater(patience, caller.abort)
        try:
            identity, name = map(str, json.loads(await caller.read(take_token)))
            cancel(timer)
            await self._await_client((identity, name), caller)
        except (BrokenConnection, ValueError, TypeError, RecursionError):
            caller.abort()
        finally:
            self._strangers -= 1

    async def _await_client(self, key: _Key, caller: Connection) -> None:
        (queue := self._callers.setdefault(key, [])).append(caller)
        self._news.announce(key)
        called_at = self._reactor.seconds()
        try:
            while caller in queue:
                # As long as the queue moves the client is there, however slow.
                arrives_by = max(called_at, self._joined_at.get(key, 0)) + _ARRIVAL_SECONDS
                returns_by = self._lost_at.get(key, float("inf")) + _RETURN_SECONDS
                if (left := min(arrives_by, returns_by) - self._reactor.seconds()) <= 0:
                    self._note_loss(key, _RETURN_SECONDS)  # so that the next need not wait too
                    raise BrokenConnection("the client has gone")
                await self._news.next(caller, min(left, _RETURN_SECONDS), caller)
        finally:
            with suppress(ValueError):
                queue.remove(caller)
            if not queue and self._callers.get(key) is queue:
                del self._callers[key]
                self._joined_at.pop(key, None)


async def _to_client(manager: Connection, client: SecureConnection) -> None:
    with suppress(BrokenConnection):
        while not client.is_lost:
            client.send(await manager.read(take_all))
            await client.drain()
    client.finish()


async def _to_manager(client: SecureConnection, manager: Connection) -> None:
    with suppress(BrokenConnection):
        while not manager.is_lost:
            manager.write(await client.read(take_all))
            await manager.drain()
    manager.close_when_sent()
