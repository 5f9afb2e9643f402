"""Blocking HTTP/1.1, for both the client and the server of a transfer."""

import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import formatdate, parsedate_to_datetime
from typing import Protocol

import h11

from gass.errors import as_connection_errors
from gass.files import CHUNK_BYTES
from gsi.errors import BrokenConnection, TruncatedMessage

APPEND_PREFIX = "/globus-bins/GASSappend?"

# These two headers let a console skip the bytes that it has shown when an upload restarts.
STREAM_HEADER = "gramway-stream"
OFFSET_HEADER = "gramway-offset"

EXECUTABLE_HEADER = "gramway-executable"
FOLDER_HEADER = "gramway-folder"  # in an error response: the path is a folder
PIPE_HEADER = "gramway-pipe"  # the file cannot be fetched twice
TICK_HEADER = "gramway-tick"  # the ETag is unique to the file; its time resolution, in ms


_Head = h11.Request | h11.Response | h11.InformationalResponse


class ByteStream(Protocol):
    """A connected stream of bytes: plain, TLS or relayed."""

    socket: socket.socket

    def send(self, data: bytes, /) -> None: ...

    def receive(self) -> bytes: ...


class PlainStream:
    """A stream that uses a socket directly."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, data: bytes) -> None:
        self.socket.sendall(data)

    def receive(self) -> bytes:
        return self.socket.recv(CHUNK_BYTES)


class HttpChannel:
    """One end of an HTTP connection, which sends and receives h11 events."""

    def __init__(self, channel: ByteStream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.channel = channel
        self.machine = h11.Connection(role)

    def send(self, *events: h11.Event) -> None:
        try:
            data = b"".join(self.machine.send(event) or b"" for event in events)
        except h11.LocalProtocolError:
            raise BrokenConnection("the file changed its size while it was being sent") from None
        if data:
            with as_connection_errors():
                self.channel.send(data)

    def next_event(self) -> h11.Event:
        try:
            while not isinstance(event := self.machine.next_event(), h11.Event):
                with as_connection_errors():
                    self.machine.receive_data(self.channel.receive())
        except h11.RemoteProtocolError:
            raise TruncatedMessage("the transfer was cut short") from None
        return event

    def body(self) -> Iterator[bytes]:
        while isinstance(event := self.next_event(), h11.Data):
            yield event.data


def header(message: _Head, name: str) -> str | None:
    values = (value for key, value in message.headers if key == name.encode())
    return next((value.decode("latin-1") for value in values), None)


def whole_number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else None


def http_date(seconds: float) -> str:
    return formatdate(min(max(seconds, 0), 1e11), usegmt=True)


def read_date(text: str | None) -> float | None:
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(text or "").timestamp()
    return None


def retry_after(response: h11.Response) -> float:
    """Return the wait in `Retry-After`, which holds seconds or a date by the server's clock."""
    text = header(response, "retry-after")
    now = read_date(header(response, "date")) or time.time()
    return whole_number(text) or (read_date(text) or now) - now
