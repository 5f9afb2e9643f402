"""Waiting for a job to change, on behalf of a client that may leave."""

from twisted.internet.defer import Deferred

from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, cancel
from gsi.errors import BrokenConnection
from jobmanager.model.job import Job


class Changes:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._waiters: dict[object, set[Deferred[None]]] = {}

    def observe(self, job: Job) -> None:
        self.announce(job.id)
        self.announce(job.spec.identity)

    def announce(self, subject: object) -> None:
        for waiter in self._waiters.pop(subject, ()):
            if not waiter.called:
                waiter.callback(None)

    async def next(self, subject: object, seconds: float, client: Connection) -> None:
        """Until news of a job's id, or of an identity's jobs, or until the time is up."""
        waiter: Deferred[None] = Deferred()

        def stop() -> None:
            if not waiter.called:
                waiter.callback(None)

        self._waiters.setdefault(subject, set()).add(waiter)
        timer = self._reactor.callLater(0 if client.is_lost else max(0, seconds), stop)
        client.on_lost.append(stop)
        await waiter
        cancel(timer)
        client.on_lost.remove(stop)
        if (others := self._waiters.get(subject)) is not None:
            others.discard(waiter)
            if not others:
                del self._waiters[subject]
        if client.is_lost:
            raise BrokenConnection("the client has left")
