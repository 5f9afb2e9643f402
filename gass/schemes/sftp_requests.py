"""SFTP requests that do not wait for each other, which saves round trips on a slow link.

`sftp` is always paramiko's client. It is untyped, because its stubs lack paths as bytes.
"""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import paramiko
from paramiko import sftp as protocol

from gass import storage

_PIECE_BYTES = 32 << 10  # the largest size that every server accepts
_PIECES_IN_FLIGHT = 64
_LISTINGS_IN_FLIGHT = 16

logging.getLogger("paramiko").setLevel(logging.ERROR)  # It would log each session that it opens.


class _Pipeline:
    """A queue of requests in flight. paramiko's own pipelining has no limit, and loses errors."""

    def __init__(self, sftp: Any) -> None:
        self._sftp = sftp
        self._pending: deque[int] = deque()
        self._replies: dict[int, tuple[int, paramiko.Message]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def send(self, command: int, *arguments: object) -> None:
        self._pending.append(self._sftp._async_request(self, command, *arguments))

    def next_reply(self) -> Any:
        """Return the reply to the oldest request, or None for plain success or end of file."""
        number = self._pending.popleft()
        while number not in self._replies:
            self._sftp._read_response()
        kind, message = self._replies.pop(number)
        if kind != protocol.CMD_STATUS:
            return message
        with suppress(EOFError):
            self._sftp._convert_status(message)
        return None

    def _async_response(self, kind: int, message: paramiko.Message, number: int) -> None:
        self._replies[number] = kind, message


def _attributes_in(message: paramiko.Message) -> paramiko.SFTPAttributes:
    return paramiko.SFTPAttributes._from_msg(message)  # type: ignore[attr-defined, no-any-return]


def open_to_read(sftp: Any, path: bytes) -> tuple[bytes, int]:
    """Return a file's handle and its size."""
    pipeline = _Pipeline(sftp)
    pipeline.send(protocol.CMD_OPEN, path, protocol.SFTP_FLAG_READ, paramiko.SFTPAttributes())
    pipeline.send(protocol.CMD_STAT, path)
    return pipeline.next_reply().get_binary(), _attributes_in(pipeline.next_reply()).st_size or 0


def size_of(sftp: Any, handle: bytes) -> int:
    return _attributes_in(sftp._request(protocol.CMD_FSTAT, handle)[1]).st_size or 0


def close_unchanged(sftp: Any, handle: bytes) -> None:
    """Close a handle through which nothing was written. The reply does not matter then."""
    _Pipeline(sftp).send(protocol.CMD_CLOSE, handle)


def read_range(sftp: Any, handle: bytes, offset: int, end: int) -> Iterator[bytes]:
    while offset < end:  # Start again if the server returns less than was requested.
        pipeline, requested = _Pipeline(sftp), offset
        while offset < end:
            while requested < end and len(pipeline) < _PIECES_IN_FLIGHT:
                pipeline.send(protocol.CMD_READ, handle, protocol.int64(requested), _PIECE_BYTES)
                requested += _PIECE_BYTES
            reply = pipeline.next_reply()
            data = reply.get_binary()[: end - offset] if reply else b""
            if not data:
                return
            offset += len(data)
            yield data
            if len(data) < _PIECE_BYTES:
                break


@contextmanager
def open_to_write(sftp: Any, path: bytes, *, empties: bool, mode: int | None) -> Iterator[bytes]:
    """Yield a file's handle. After an error it is not closed, as the connection is dropped."""
    flags = protocol.SFTP_FLAG_CREATE | protocol.SFTP_FLAG_TRUNC if empties else 0
    attributes = paramiko.SFTPAttributes()
    attributes.st_mode = mode  # A private file must stay private even if chmod is refused.
    reply = sftp._request(protocol.CMD_OPEN, path, protocol.SFTP_FLAG_WRITE | flags, attributes)[1]
    yield (handle := reply.get_binary())
    sftp._request(protocol.CMD_CLOSE, handle)


def write_chunks(sftp: Any, handle: bytes, chunks: Iterable[bytes], offset: int) -> None:
    pipeline = _Pipeline(sftp)
    for chunk in chunks:
        for start in range(0, len(chunk), _PIECE_BYTES):
            piece = bytes(chunk[start : start + _PIECE_BYTES])
            pipeline.send(protocol.CMD_WRITE, handle, protocol.int64(offset), piece)
            offset += len(piece)
            if len(pipeline) >= _PIECES_IN_FLIGHT:
                pipeline.next_reply()
    while pipeline:
        pipeline.next_reply()


def list_folder(sftp: Any, path: bytes) -> dict[str, paramiko.SFTPAttributes]:
    """List a folder. paramiko's own listing has no limit, and fails on names that are not UTF-8."""
    entries, count, pipeline = {}, 0, _Pipeline(sftp)
    handle = sftp._request(protocol.CMD_OPENDIR, path)[1].get_binary()
    for _ in range(2):  # For a small folder, the second reply says that the first was complete.
        pipeline.send(protocol.CMD_READDIR, handle)
    while names := pipeline.next_reply():
        number = names.get_int()
        count += max(1, number)
        if count > storage.MAX_FILES:
            raise storage.too_many_files()
        for _ in range(number):
            name, _long = os.fsdecode(names.get_binary()), names.get_binary()
            entries[name] = _attributes_in(names)
        for _ in range(min(2, _LISTINGS_IN_FLIGHT - len(pipeline))):
            pipeline.send(protocol.CMD_READDIR, handle)
    close_unchanged(sftp, handle)
    return {name: entry for name, entry in entries.items() if name not in (".", "..")}


def real_path(sftp: Any, path: bytes) -> str:
    reply = sftp._request(protocol.CMD_REALPATH, path)[1]
    return os.fsdecode(reply.get_binary() if reply.get_int() else path)
