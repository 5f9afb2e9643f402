"""The gatekeeper's connections to job managers, which it does not trust, and the idle ones."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from twisted.internet.interfaces import IFileDescriptorReceiver
from twisted.internet.protocol import Factory
from zope.interface import classImplements

from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, Timer, cancel
from gram.errors import Code, GramError
from gsi.errors import BrokenConnection
from gsi.framing import take_token
from jobmanager.model import protocol
from jobmanager.model.job import Job
from jobmanager.model.protocol import Assignment, FromManager, Outcome, Stored, ToManager, Wait
from jobmanager.model.reports import Report

_MAX_IDLE = 16  # Each has about 7 MB of memory that it does not share.
_LIFE_SECONDS = 60.0  # No older manager is reused, so a change to its groups soon takes effect.


class ManagerLink(Connection):
    """The connection to one manager process."""

    job: Job  # as it was last sent to the manager

    def __init__(self, reactor: Reactor, connection: socket.socket) -> None:
        super().__init__()
        self.forked_at = reactor.seconds()
        self.offset = 0  # the offset at which an action's data starts
        self.is_free = False  # The manager is done with its job, and can take another.
        self.has_finished = False  # The manager has sent the last of an action's data.
        self._descriptor: int | None = None
        # While the manager waits for its report to be stored, messages to it are held back.
        self._unsent, self._is_storing = bytearray(), False
        connection.setblocking(False)
        factory = Factory.forProtocol(lambda: self)
        # The reactor duplicates the descriptor, so the caller still closes `connection`.
        reactor.adoptStreamConnection(connection.fileno(), socket.AF_UNIX, factory)

    def assign(self, assignment: Assignment) -> None:
        self.job, self.is_free, self.has_finished = assignment.job, False, False
        self.send_message(assignment)

    def send_message(self, message: ToManager) -> None:
        self._unsent += protocol.encode(message)
        if isinstance(message, Stored) or not self._is_storing:
            self.write(bytes(self._unsent))
            self._unsent.clear()
            self._is_storing = False

    async def message(self) -> FromManager:
        """Return the manager's next message.

        Raises `BrokenConnection` if the manager has exited, and `ValueError` for a bad message.
        """
        await self.drain()  # A manager that writes and never reads must not fill the memory.
        message = protocol.decode_from_manager(await self.read(_take_message))
        self._is_storing = isinstance(message, Report)
        return message

    async def piece(self) -> bytes:
        """Return the next piece of an action's data, or no bytes after the last."""
        data = await self.read(take_token)
        self.has_finished = not data
        return data

    async def await_release(self) -> None:
        """Wait until a manager that has finished a frequent action says whether it is free."""
        with suppress(ConnectionError, ValueError):
            message = await self.message()
            self.is_free = isinstance(message, Wait) and message.is_free

    async def check_outcome(self) -> None:
        """Read the outcome of an action. Raises `GramError` unless the manager reports success."""
        outcome = None
        with suppress(ConnectionError, ValueError):
            outcome = await self.message()
        if not isinstance(outcome, Outcome):
            raise GramError(Code.SITE_FAULT)
        if outcome.code:
            raise GramError(outcome.code, outcome.reason)
        self.offset = outcome.offset

    @contextmanager
    def stop_on_disconnect(self, client: Connection) -> Iterator[None]:
        """Inside this context, stop the manager if the client that it works for disconnects."""
        client.on_lost.append(self.abort)
        try:
            if client.is_lost:
                self.abort()
            yield
        finally:
            client.on_lost.remove(self.abort)

    async def send_data(self, data: bytes) -> None:
        if data:
            self.send_message(data)
            await self.drain()

    async def finish_data(self) -> None:
        """Tell the manager that all data has been sent, and check the outcome."""
        self.send_message(b"")
        await self.check_outcome()

    def take_descriptor(self) -> int | None:
        descriptor, self._descriptor = self._descriptor, None
        return descriptor

    def close(self) -> None:
        self.abort()
        if (descriptor := self.take_descriptor()) is not None:
            os.close(descriptor)

    def fileDescriptorReceived(self, descriptor: int) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = descriptor


class IdleManagers:
    """Managers that are done with a job or an action, and wait a short time for more work.

    A fork of Python, with the pages that it then copies, costs more than all the rest of a short
    job. A manager has seen its jobs' proxies, so it serves only one identity, under one account.
    """

    def __init__(self, reactor: Reactor, seconds: float) -> None:
        self._reactor, self._seconds = reactor, seconds
        self._timers: dict[ManagerLink, Timer] = {}  # the longest idle first

    def take(self, job: Job) -> ManagerLink | None:
        """Return an idle manager of the job's identity and account, if there is one."""
        owner = job.spec.identity, job.spec.account
        for link in reversed(self._timers):
            if (link.job.spec.identity, link.job.spec.account) == owner and not link.is_lost:
                cancel(self._timers.pop(link))
                return link
        return None

    def keep_or_close(self, link: ManagerLink) -> None:
        left = min(self._seconds, link.forked_at + _LIFE_SECONDS - self._reactor.seconds())
        if not link.is_free or left <= 0:
            link.close()
            return
        self._timers[link] = self._reactor.callLater(left, self._close, link)
        if len(self._timers) > _MAX_IDLE:
            self._close(next(iter(self._timers)))

    def _close(self, link: ManagerLink) -> None:
        cancel(self._timers.pop(link))
        link.close()


def _take_message(buffer: bytearray) -> bytes | None:
    try:
        return take_token(buffer)
    except BrokenConnection:
        raise ValueError("a message is too long") from None


classImplements(ManagerLink, IFileDescriptorReceiver)
