"""The file server of a command or of `globus-gass-server`. `gsi.listener` keeps others out."""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import h11

from gass.console import Console
from gass.files import make_executable, whole_file
from gass.http import (
    APPEND_PREFIX,
    CHUNK_BYTES,
    EXECUTABLE_HEADER,
    FOLDER_HEADER,
    OFFSET_HEADER,
    PIPE_HEADER,
    STREAM_HEADER,
    TICK_HEADER,
    Conversation,
    Wire,
    header,
    http_date,
    whole_number,
)
from gass.local import listing_of, status_of
from gass.snapshots import Saved, Snapshot, split_target
from gass.storage import Status, is_rewritten
from gram.locations import decode_path, served_path

_LINGER_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_HAS_CHANGED = "An input has changed since the job was submitted; submit the job again"
_OTHER_ERRORS = {FileNotFoundError: 404, NotADirectoryError: 404, PermissionError: 403}

_Headers = list[tuple[str, str]]


class Refusal(Exception):
    """The reason travels in the status line, and from there into the job's own."""

    def __init__(self, status: int, reason: str, *headers: tuple[str, str]) -> None:
        self.status, self.reason, self.headers = status, reason, list(headers)


@dataclass(frozen=True)
class FileServer:
    """The permissions are asked of a file. Those for folders are by default the same."""

    may_read: Callable[[Path], bool]
    may_write: Callable[[Path], bool]
    consoles: Mapping[Path, Console]
    may_list: Callable[[Path], bool] | None = None
    may_make: Callable[[Path], bool] | None = None
    locate: Callable[[str], Path] = served_path
    cure: str = "name it in the request"
    is_withheld: Callable[[Path], bool] = lambda _: False  # so that no listing shows it
    snapshot_named: Callable[[str], Snapshot | None] = lambda _: None
    put_in_place: Callable[[str, str], None] = os.replace  # for a file that has arrived whole
    _drained: set[Path] = field(default_factory=set)

    def serve(self, channel: Wire) -> None:
        http = Conversation(channel, h11.SERVER)
        while isinstance(request := http.next_event(), h11.Request):
            channel.socket.settimeout(None)  # a running job may be silent for days
            try:
                self._answer(http, request)
            except Refusal as refusal:
                _refuse(http, refusal)
            except OSError as error:
                # Not 500, which would have the other end try again.
                status = _OTHER_ERRORS.get(type(error), 507)
                _refuse(http, Refusal(status, error.strerror or str(error)))
            if http.machine.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            http.machine.start_next_cycle()
            channel.socket.settimeout(_IDLE_SECONDS)

    def _answer(self, http: Conversation, request: h11.Request) -> None:
        target, method = request.target.decode("latin-1"), request.method
        appending = method == b"POST" and target.startswith(APPEND_PREFIX)
        if "%00" in target:
            raise Refusal(400, "No file name holds a NUL")
        key, inner = split_target(target.removeprefix(APPEND_PREFIX))
        path = self.locate(inner)
        console = self.consoles.get(path)
        if method == b"PUT" or appending:
            if console:
                _show(http, request, console)
            else:
                self._receive_file(http, request, path, appending)
            return
        for _ in _body(http):
            pass
        if method == b"HEAD" and console:
            _respond(http, length=console.shown(header(request, STREAM_HEADER) or ""))
        elif method in (b"GET", b"HEAD"):
            self._send_file(http, request, path, self._saved(key, path))
        elif method == b"PROPFIND":
            self._send_listing(http, target, path, self._saved(key, path))
        elif method == b"MKCOL":
            self._make_folder(http, path)
        else:
            raise Refusal(405, "Only GET, HEAD, PUT, PROPFIND and MKCOL are served")

    def _saved(self, key: str, path: Path) -> Saved | None:
        """Return the file as it was when the job was submitted, if the job's URL asks for that."""
        if not key:
            return None
        if not (snapshot := self.snapshot_named(key)):
            raise Refusal(403, _HAS_CHANGED)
        return snapshot.find(path)

    def _send_file(
        self, http: Conversation, request: h11.Request, path: Path, saved: Saved | None
    ) -> None:
        if not self.may_read(path):
            raise Refusal(403, f"The client does not offer that file; {self.cure}")
        if (status := saved.sent_status if saved else status_of(path)).is_folder:
            raise Refusal(409, "It is a folder", (FOLDER_HEADER, "yes"))
        if request.method == b"HEAD":
            _start(http, 200, "OK", _describing(status, 0))
            http.send(h11.EndOfMessage())
            return
        if saved and saved.content is not None:
            offset = _start_file(http, request, status)
            http.send(h11.Data(saved.content[offset:]), h11.EndOfMessage())
            return
        if path in self._drained:
            raise Refusal(410, "That was a pipe, and cannot be read again")
        self._drained.update([path] * path.is_fifo())
        with path.open("rb", buffering=0) as file:
            status = status_of(opened := Path(f"/dev/fd/{file.fileno()}"))
            if saved and saved.status.version != status.version:
                raise Refusal(403, _HAS_CHANGED)
            offset = _start_file(http, request, status)
            left = (1 << 62 if status.size is None else status.size) - offset
            if offset:
                file.seek(offset)
            while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                if not left and is_rewritten(status, status_of(opened)):
                    raise ConnectionError("it has changed")  # to hang up has it asked for again
                http.send(h11.Data(chunk))
        http.send(h11.EndOfMessage())

    def _send_listing(
        self, http: Conversation, target: str, path: Path, saved: Saved | None
    ) -> None:
        if not (self.may_list or self.may_read)(path):
            raise Refusal(403, f"The client does not offer that folder; {self.cure}")
        from gass import dav

        # What may not be read is listed all the same if its folder is on offer, and refused then.
        is_open = self.may_read(path)
        entries = (
            {name: each.status for name, each in saved.entries.items()}
            if saved
            else listing_of(path)
        )
        shown = {
            name: each
            for name, each in entries.items()
            if (is_open or self.may_read(path / name)) and not self.is_withheld(path / name)
        }
        _start(http, 207, "Multi-Status", [("Content-Type", 'application/xml; charset="utf-8"')])
        http.send(h11.Data(b"".join(dav.write_listing(decode_path(target), shown))))
        http.send(h11.EndOfMessage())

    def _make_folder(self, http: Conversation, path: Path) -> None:
        if not (self.may_make or self.may_write)(path):
            raise Refusal(403, f"The client does not accept that folder; {self.cure}")
        path.mkdir(parents=True, exist_ok=True)
        _respond(http, 201, "Created")

    def _receive_file(
        self, http: Conversation, request: h11.Request, path: Path, appending: bool
    ) -> None:
        if not self.may_write(path):
            raise Refusal(403, f"The client does not accept that file; {self.cure}")
        opened: AbstractContextManager[BinaryIO]
        if appending or header(request, STREAM_HEADER):
            opened = path.open("ab") if appending else path.open("wb")  # to be read as it grows
        else:
            opened = whole_file(path, writer=secrets.token_hex(), rename=self.put_in_place)
        with opened as file:
            for chunk in _body(http):
                file.write(chunk)
                file.flush()
            if header(request, EXECUTABLE_HEADER):
                make_executable(file)
        _respond(http)


def _start_file(http: Conversation, request: h11.Request, status: Status) -> int:
    """Send the head of the answer, and return the offset at which its bytes must start."""
    asked = re.fullmatch(r"bytes=([0-9]{1,18})-", header(request, "range") or "")
    offset = int(asked[1]) if asked and int(asked[1]) < (status.size or 0) else 0
    _start(http, 206 if offset else 200, "OK", _describing(status, offset))
    return offset


def _describing(status: Status, offset: int) -> _Headers:
    headers = [(EXECUTABLE_HEADER, "yes")] * status.is_executable
    headers += [(PIPE_HEADER, "yes")] * status.is_stream
    if status.size is None:
        return headers
    tag = hashlib.sha256(f"{socket.gethostname()} {status.version}".encode()).hexdigest()[:32]
    rest = [("Content-Range", f"bytes {offset}-{status.size - 1}/{status.size}")]
    return [
        *headers,
        *rest * bool(offset),
        ("Content-Length", str(status.size - offset)),
        ("Last-Modified", http_date(status.modified or 0)),
        ("ETag", f'"{tag}"'),
        (TICK_HEADER, f"{status.tick * 1000:.0f}"),
    ]


def _show(http: Conversation, request: h11.Request, console: Console) -> None:
    stream = header(request, STREAM_HEADER)
    if (offset := whole_number(header(request, OFFSET_HEADER) or "0")) is None:
        raise Refusal(400, "The offset is not a number")
    if stream and offset > console.shown(stream):
        raise Refusal(416, "Some earlier output is missing")
    for chunk in _body(http):
        console.show(chunk, stream, offset)
        offset += len(chunk)
    _respond(http)


def _body(http: Conversation) -> Iterable[bytes]:
    if http.machine.they_are_waiting_for_100_continue:
        http.send(h11.InformationalResponse(status_code=100, headers=[]))
    return http.body()


def _start(http: Conversation, status: int, reason: str, headers: _Headers) -> None:
    phrase = re.sub("[^ -~]", "?", reason)
    http.send(h11.Response(status_code=status, reason=phrase, headers=headers))


def _respond(http: Conversation, status: int = 200, reason: str = "OK", length: int = 0) -> None:
    _start(http, status, reason, [("Content-Length", str(length))])
    http.send(h11.EndOfMessage())


def _refuse(http: Conversation, refusal: Refusal) -> None:
    if http.machine.our_state is not h11.SEND_RESPONSE:
        return  # too late for words; hanging up tells the peer that the file is not whole
    is_heard_out = http.machine.their_state is not h11.SEND_BODY
    headers = [("Content-Length", "0"), *[("Connection", "close")] * (not is_heard_out)]
    _start(http, refusal.status, refusal.reason, list(dict(headers + refusal.headers).items()))
    http.send(h11.EndOfMessage())
    # Closing with data unread would reset the connection, and the answer could be lost.
    http.channel.socket.settimeout(_LINGER_SECONDS)
    deadline = time.monotonic() + _LINGER_SECONDS
    with suppress(OSError):
        while not is_heard_out and time.monotonic() < deadline and http.channel.receive():
            pass
