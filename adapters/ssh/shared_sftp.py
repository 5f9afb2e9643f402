"""One SFTP session that all of an account's managers share, through the SSH keeper.

A server allows only about ten sessions on a connection. So each request is given a new id here, and
its reply is sent to the manager that made it. The packets are those of SFTP version 3.
"""

import asyncio
import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, field

from adapters.errors import Unavailable
from adapters.ssh.connection import Connection, Session
from gsi.framing import token
from gsi.ssh import SFTP_INIT, SFTP_VERSION

_CLOSE, _HANDLE = 4, 102  # the types of two packets
_MAX_PACKET_BYTES = 4 << 20
_BROKEN = (asyncio.IncompleteReadError, OSError)


@dataclass(eq=False)
class _Client:
    writer: asyncio.StreamWriter
    handles: set[bytes] = field(default_factory=set)  # its open files, each with its length


class SharedSftp:
    """An SFTP session and its clients. When the session ends, all clients are disconnected."""

    def __init__(self, session: Session, version: bytes, seconds: float) -> None:
        self._session, self._version, self._seconds = session, version, seconds
        self._clients: set[_Client] = set()
        self._pending: dict[bytes, tuple[_Client, bytes]] = {}  # each request's client and own id
        self._numbers = itertools.count()
        self._awaited_since = 0.0  # when the server last replied, or last had nothing to do
        self._tasks = [
            asyncio.create_task(self._pass_replies()),
            asyncio.create_task(_discard(session.stderr)),
        ]

    @classmethod
    async def open(cls, connection: Connection) -> "SharedSftp":
        session, start = await connection.open_session(
            command="sftp", is_subsystem=True, first_input=token(SFTP_INIT), marker=SFTP_VERSION
        )
        length = int.from_bytes(start[-4 - len(SFTP_VERSION) :][:4])
        try:
            async with asyncio.timeout(connection.seconds):
                extensions = await session.stdout.readexactly(length - len(SFTP_VERSION))
        except (TimeoutError, EOFError, ValueError):
            session.close()
            raise Unavailable(f"the SFTP server on {connection.name} did not answer") from None
        return cls(session, SFTP_VERSION + extensions, connection.seconds)

    @property
    def is_usable(self) -> bool:
        """False if the session has ended, or if a request blocks it, as on a disk that hangs."""
        is_stuck = self._pending and time.monotonic() > self._awaited_since + self._seconds
        return self._session.is_open and not is_stuck

    def close(self) -> None:
        self._session.close()
        for client in self._clients:
            client.writer.close()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pass on a manager's requests until it disconnects, and then close its files."""
        self._clients.add(client := _Client(writer))
        with suppress(*_BROKEN):
            await _read_packet(reader)  # This is the manager's INIT.
            writer.write(token(self._version))
            while True:
                packet = await _read_packet(reader)
                if packet[0] == _CLOSE:
                    client.handles.discard(packet[5:])
                self._send(client, packet)
                await self._session.stdin.drain()
        self._clients.remove(client)
        for handle in client.handles:
            self._close_file(client, handle)

    def _send(self, client: _Client, packet: bytes) -> None:
        number = (next(self._numbers) % (1 << 32)).to_bytes(4)
        if not self._pending:
            self._awaited_since = time.monotonic()
        self._pending[number] = client, packet[1:5]
        if not self._session.stdin.is_closing():
            self._session.stdin.write(token(packet[:1] + number + packet[5:]))

    def _close_file(self, client: _Client, handle: bytes) -> None:
        self._send(client, bytes([_CLOSE, 0, 0, 0, 0]) + handle)

    async def _pass_replies(self) -> None:
        """A slow client delays no other, since it has only a limited number of requests open."""
        with suppress(*_BROKEN, KeyError):
            while True:
                packet = await _read_packet(self._session.stdout)
                client, own_id = self._pending.pop(packet[1:5])
                self._awaited_since = time.monotonic()
                if client not in self._clients:
                    if packet[0] == _HANDLE:
                        self._close_file(client, packet[5:])
                    continue
                if packet[0] == _HANDLE:
                    client.handles.add(packet[5:])
                client.writer.write(token(packet[:1] + own_id + packet[5:]))
        self.close()


async def _read_packet(reader: asyncio.StreamReader) -> bytes:
    length = int.from_bytes(await reader.readexactly(4))
    if not 0 < length <= _MAX_PACKET_BYTES:
        raise ConnectionError("the SFTP packet has an invalid length")
    return await reader.readexactly(length)


async def _discard(stream: asyncio.StreamReader) -> None:
    while await stream.read(1 << 16):
        pass
