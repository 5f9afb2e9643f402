"""Waiting for an event, such as the change of a job, with a time-out."""

from dataclasses import dataclass, field
from typing import Any

from twisted.internet.defer import Deferred

from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, cancel
from gsi.errors import BrokenConnection


@dataclass(frozen=True)
class Waiters:
    """Coroutines that wait for an event. A key, such as a job's id, says which event."""

    reactor: Reactor
    _by_key: dict[object, list[Deferred[Any]]] = field(default_factory=dict)

    def notify(self, *keys: object, value: object = None) -> None:
        """Wake the coroutines that wait for any of these keys, and give them `value`."""
        for key in keys:
            for waiter in self._by_key.pop(key, ()):
                if not waiter.called:
                    waiter.callback(value)

    async def wait(self, key: object, seconds: float, client: Connection | None = None) -> Any:
        """Return the value of the next event for `key`, or None after `seconds`.

        Raise `BrokenConnection` as soon as the `client`, if there is one, has disconnected.
        """
        waiter: Deferred[Any] = Deferred()

        def stop() -> None:
            if not waiter.called:
                waiter.callback(None)

        waiting = self._by_key.setdefault(key, [])
        waiting.append(waiter)
        timer = self.reactor.callLater(0 if client and client.is_lost else max(0, seconds), stop)
        on_lost = client.on_lost if client else []
        on_lost.append(stop)
        value = await waiter
        cancel(timer)
        on_lost.remove(stop)
        if self._by_key.get(key) is waiting:  # Otherwise `notify` has removed the list.
            waiting.remove(waiter)
            if not waiting:
                del self._by_key[key]
        if client and client.is_lost:
            raise BrokenConnection("the client has disconnected")
        return value
