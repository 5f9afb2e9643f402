"""The file server that a command runs for its job. `gsi.listener` keeps other identities out."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import h11

from gass.console import Console
from gass.files import whole_file
from gass.http import APPEND_PREFIX, CHUNK_BYTES, OFFSET_HEADER, STREAM_HEADER, Conversation, header
from gram.locations import decode_path
from gsi.channel import Channel

_LINGER_SECONDS = 2.0


def served_path(target: str) -> Path:
    """A URL's path is absolute, but `/~/x` is in the home folder and `/./x` in the working one."""
    path = decode_path(target).lstrip("/")
    if path.startswith("~/"):
        return Path.home() / path[2:]
    return Path.cwd() / path if path.startswith("./") else Path("/", path)


class _Refusal(Exception):
    """The reason travels in the status line, and from there into the job's own."""

    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass(frozen=True)
class FileServer:
    may_read: Callable[[Path], bool]
    may_write: Callable[[Path], bool]
    consoles: Mapping[Path, Console]

    def serve(self, channel: Channel) -> None:
        http = Conversation(channel, h11.SERVER)
        if not isinstance(request := http.next_event(), h11.Request):
            return
        channel.socket.settimeout(None)  # a running job may be silent for days
        try:
            self._answer(http, request)
        except _Refusal as refusal:
            _refuse(http, refusal)
        except OSError as error:
            status = 404 if isinstance(error, FileNotFoundError) else 500
            _refuse(http, _Refusal(status, error.strerror or "Failed"))

    def _answer(self, http: Conversation, request: h11.Request) -> None:
        target = request.target.decode("latin-1")
        appending = request.method == b"POST" and target.startswith(APPEND_PREFIX)
        if "%00" in target:
            raise _Refusal(400, "No file name holds a NUL")
        path = served_path(target.removeprefix(APPEND_PREFIX))
        console = self.consoles.get(path)
        if request.method == b"GET":
            self._send_file(http, path)
        elif request.method == b"HEAD" and console:
            _respond(http, length=console.shown(header(request, STREAM_HEADER) or ""))
        elif request.method != b"PUT" and not appending:
            raise _Refusal(405, "Only GET and PUT are served")
        elif console:
            _show(http, request, console)
        else:
            self._receive_file(http, request, path, appending)

    def _send_file(self, http: Conversation, path: Path) -> None:
        if not self.may_read(path):
            raise _Refusal(403, "The client does not offer that file; name it in the request")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # none for a pipe
            framing = [("Content-Length", str(size))] if size else []
            http.send(h11.Response(status_code=200, reason="OK", headers=framing))
            while chunk := file.read1(CHUNK_BYTES):
                http.send(h11.Data(chunk))
        http.send(h11.EndOfMessage())

    def _receive_file(
        self, http: Conversation, request: h11.Request, path: Path, appending: bool
    ) -> None:
        if not self.may_write(path):
            raise _Refusal(403, "The client does not accept that file; name it in the request")
        opened: AbstractContextManager[BinaryIO]
        if appending or header(request, STREAM_HEADER):
            opened = path.open("ab") if appending else path.open("wb")  # to be read as it grows
        else:
            opened = whole_file(path, writer=secrets.token_hex())
        with opened as file:
            for chunk in _body(http):
                file.write(chunk)
                file.flush()
        _respond(http)


def _show(http: Conversation, request: h11.Request, console: Console) -> None:
    stream, stated = header(request, STREAM_HEADER), header(request, OFFSET_HEADER) or "0"
    if not stated.isdecimal() or len(stated) > 20:
        raise _Refusal(400, "The offset is not a number")
    offset = int(stated)
    if stream and offset > console.shown(stream):
        raise _Refusal(416, "Some earlier output is missing")
    for chunk in _body(http):
        console.show(chunk, stream, offset)
        offset += len(chunk)
    _respond(http)


def _body(http: Conversation) -> Iterable[bytes]:
    if http.machine.they_are_waiting_for_100_continue:
        http.send(h11.InformationalResponse(status_code=100, headers=[]))
    return http.body()


def _respond(http: Conversation, status: int = 200, reason: str = "OK", length: int = 0) -> None:
    headers = [("Content-Length", str(length)), ("Connection", "close")]
    phrase = reason.encode("ascii", "replace")
    http.send(h11.Response(status_code=status, reason=phrase, headers=headers))
    http.send(h11.EndOfMessage())


def _refuse(http: Conversation, refusal: _Refusal) -> None:
    if http.machine.our_state is not h11.SEND_RESPONSE:
        return  # too late for words; hanging up tells the peer that the file is not whole
    _respond(http, refusal.status, refusal.reason)
    # Closing with data unread would reset the connection, and the answer could be lost.
    http.channel.socket.settimeout(_LINGER_SECONDS)
    deadline = time.monotonic() + _LINGER_SECONDS
    with suppress(OSError):
        while time.monotonic() < deadline and http.channel.receive():
            pass
