"""The gatekeeper's end of a socket to one job manager, which it does not trust."""

import os
import socket
from typing import Self

from twisted.internet.interfaces import IFileDescriptorReceiver
from twisted.internet.protocol import Factory
from zope.interface import classImplements

from gatekeeper.connection import Connection
from gatekeeper.reactor import Reactor
from gsi.errors import BrokenConnection
from gsi.framing import take_token
from jobmanager import protocol
from jobmanager.protocol import Assignment, FromManager, ToManager


class ManagerLink(Connection):
    def __init__(self, assignment: Assignment) -> None:
        super().__init__()
        self.job = assignment.job  # as the manager last heard of it
        self._descriptor: int | None = None

    @classmethod
    def open(cls, reactor: Reactor, connection: socket.socket, assignment: Assignment) -> Self:
        link = cls(assignment)
        connection.setblocking(False)
        factory = Factory.forProtocol(lambda: link)
        reactor.adoptStreamConnection(connection.fileno(), socket.AF_UNIX, factory)  # a duplicate
        link.tell(assignment)
        return link

    def tell(self, message: ToManager) -> None:
        self.write(protocol.encode(message))

    async def message(self) -> FromManager:
        """Raises `BrokenConnection` if it has gone, and `ValueError` if it talks nonsense."""
        await self.drain()  # one that talks and never listens must not fill our memory
        return protocol.decode_from_manager(await self.read(_take_message))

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


def _take_message(buffer: bytearray) -> bytes | None:
    try:
        return take_token(buffer)
    except BrokenConnection:
        raise ValueError("a message is too long") from None


classImplements(ManagerLink, IFileDescriptorReceiver)
