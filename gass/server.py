"""The file server of a command or of `globus-gass-server`. `gsi.listener` authenticates callers."""

import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import h11

from gass import http
from gass.console import Console
from gass.files import CHUNK_BYTES, atomic_write, make_executable
from gass.http import ByteStream, HttpChannel, header, http_date, whole_number
from gass.schemes.local import listing_of, status_of
from gass.snapshots import InputSnapshot, SavedEntry, split_target
from gass.storage import FileStat, is_rewritten
from gram.locations import decode_path, served_path

_LINGER_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_HAS_CHANGED = "An input has changed since the job was submitted; submit the job again"
_STATUS_FOR_ERROR = {FileNotFoundError: 404, NotADirectoryError: 404, PermissionError: 403}

_Headers = dict[str, str]


class FileRequestRefused(Exception):
    """An error response. Its reason is sent in the status line, and appears in the job's status."""

    def __init__(self, status: int, reason: str, *headers: tuple[str, str]) -> None:
        self.status, self.reason, self.headers = status, reason, dict(headers)


@dataclass(frozen=True)
class FileServer:
    """A GASS server. `may_list` and `may_make` default to `may_read` and `may_write`."""

    may_read: Callable[[Path], bool]
    may_write: Callable[[Path], bool]
    consoles: Mapping[Path, Console]
    may_list: Callable[[Path], bool] | None = None
    may_make: Callable[[Path], bool] | None = None
    locate: Callable[[str], Path] = served_path
    hint: str = "name it in the request"  # how to fix a refused request
    is_withheld: Callable[[Path], bool] = lambda _: False  # True hides a file from listings
    snapshot_named: Callable[[str], InputSnapshot | None] = lambda _: None
    put_in_place: Callable[[str, str], None] = os.replace  # renames a complete upload
    _read_pipes: set[Path] = field(default_factory=set)  # pipes that have been read

    def serve(self, channel: ByteStream) -> None:
        client = HttpChannel(channel, h11.SERVER)
        while isinstance(request := client.next_event(), h11.Request):
            channel.socket.settimeout(None)  # A running job may be silent for days.
            try:
                self._handle(client, request)
            except FileRequestRefused as refusal:
                _refuse(client, refusal)
            except OSError as error:
                # Status 500 would make the client retry.
                status = _STATUS_FOR_ERROR.get(type(error), 507)
                _refuse(client, FileRequestRefused(status, error.strerror or str(error)))
            if client.machine.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            client.machine.start_next_cycle()
            channel.socket.settimeout(_IDLE_SECONDS)

    def _handle(self, client: HttpChannel, request: h11.Request) -> None:
        target, method = request.target.decode("latin-1"), request.method
        appending = method == b"POST" and target.startswith(http.APPEND_PREFIX)
        if "%00" in target:
            raise FileRequestRefused(400, "A file name cannot contain a NUL byte")
        key, file_target = split_target(target.removeprefix(http.APPEND_PREFIX))
        path = self.locate(file_target)
        console = self.consoles.get(path)
        if method == b"PUT" or appending:
            if console:
                _show(client, request, console)
            else:
                self._receive_file(client, request, path, appending)
            return
        for _ in _body(client):
            pass
        if method == b"HEAD" and console:
            _respond(client, length=console.shown(header(request, http.STREAM_HEADER) or ""))
        elif method in (b"GET", b"HEAD"):
            self._send_file(client, request, path, self._from_snapshot(key, path))
        elif method == b"PROPFIND":
            self._send_listing(client, target, path, self._from_snapshot(key, path))
        elif method == b"MKCOL":
            self._make_folder(client, path)
        else:
            raise FileRequestRefused(405, "Only GET, HEAD, PUT, PROPFIND and MKCOL are supported")

    def _from_snapshot(self, key: str, path: Path) -> SavedEntry | None:
        """Return the file as it was when the job was submitted, if the URL names a snapshot."""
        if not key:
            return None
        if not (snapshot := self.snapshot_named(key)):
            raise FileRequestRefused(403, _HAS_CHANGED)
        return snapshot.find(path)

    def _send_file(
        self, client: HttpChannel, request: h11.Request, path: Path, saved: SavedEntry | None
    ) -> None:
        if not self.may_read(path):
            raise FileRequestRefused(403, f"The client does not offer that file; {self.hint}")
        if (status := saved.sent_status if saved else status_of(path)).is_folder:
            raise FileRequestRefused(409, "The path is a folder", (http.FOLDER_HEADER, "yes"))
        if request.method == b"HEAD":
            _send_head(client, 200, "OK", _file_headers(status, 0))
            client.send(h11.EndOfMessage())
            return
        if saved and saved.content is not None:
            offset = _start_file(client, request, status)
            client.send(h11.Data(saved.content[offset:]), h11.EndOfMessage())
            return
        if path in self._read_pipes:
            raise FileRequestRefused(410, "The file was a pipe, and cannot be read again")
        self._read_pipes.update([path] if path.is_fifo() else [])
        with path.open("rb", buffering=0) as file:
            opened = Path(f"/dev/fd/{file.fileno()}")
            status = status_of(opened)
            if saved and saved.status.version != status.version:
                raise FileRequestRefused(403, _HAS_CHANGED)
            offset = _start_file(client, request, status)
            left = (1 << 62 if status.size is None else status.size) - offset
            if offset:
                file.seek(offset)
            while left and (chunk := file.read(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                if not left and is_rewritten(status, status_of(opened)):
                    raise ConnectionError("the file has changed")  # The client will retry.
                client.send(h11.Data(chunk))
        client.send(h11.EndOfMessage())

    def _send_listing(
        self, client: HttpChannel, target: str, path: Path, saved: SavedEntry | None
    ) -> None:
        if not (self.may_list or self.may_read)(path):
            raise FileRequestRefused(403, f"The client does not offer that folder; {self.hint}")
        from gass import dav

        # If the folder may be read, all its entries are listed. A forbidden one is refused on GET.
        is_readable = self.may_read(path)
        entries = saved.listing if saved else listing_of(path)
        listed = {
            name: status if _is_settled(status) else replace(status, version="")
            for name, status in entries.items()
            if (is_readable or self.may_read(path / name)) and not self.is_withheld(path / name)
        }
        _send_head(client, 207, "Multi-Status", dav.XML_HEADERS)
        body = b"".join(dav.write_listing(decode_path(target), listed))
        client.send(h11.Data(body), h11.EndOfMessage())

    def _make_folder(self, client: HttpChannel, path: Path) -> None:
        if not (self.may_make or self.may_write)(path):
            raise FileRequestRefused(403, f"The client does not accept that folder; {self.hint}")
        path.mkdir(parents=True, exist_ok=True)
        _respond(client, 201, "Created")

    def _receive_file(
        self, client: HttpChannel, request: h11.Request, path: Path, appending: bool
    ) -> None:
        if not self.may_write(path):
            raise FileRequestRefused(403, f"The client does not accept that file; {self.hint}")
        opened: AbstractContextManager[BinaryIO]
        if appending or header(request, http.STREAM_HEADER):
            opened = path.open("ab") if appending else path.open("wb")  # readable as it grows
        else:
            opened = atomic_write(path, writer=secrets.token_hex(), rename=self.put_in_place)
        with opened as file:
            for chunk in _body(client):
                file.write(chunk)
                file.flush()
            if header(request, http.EXECUTABLE_HEADER):
                make_executable(file)
        _respond(client)


def _is_settled(status: FileStat) -> bool:
    """True if the file's next change is sure to give it another version."""
    return (status.modified or 0) < time.time() - 2 * status.tick


def _start_file(client: HttpChannel, request: h11.Request, status: FileStat) -> int:
    """Send the response's headers, and return the offset at which its body must start."""
    requested = re.fullmatch(r"bytes=([0-9]{1,18})-", header(request, "range") or "")
    offset = int(requested[1]) if requested and int(requested[1]) < (status.size or 0) else 0
    _send_head(client, 206 if offset else 200, "OK", _file_headers(status, offset))
    return offset


def _file_headers(status: FileStat, offset: int) -> _Headers:
    flags = {http.EXECUTABLE_HEADER: status.is_executable, http.PIPE_HEADER: status.is_stream}
    headers = {name: "yes" for name, is_set in flags.items() if is_set}
    if status.size is None:
        return headers
    tag = hashlib.sha256(f"{socket.gethostname()} {status.version}".encode()).hexdigest()[:32]
    if offset:
        headers["Content-Range"] = f"bytes {offset}-{status.size - 1}/{status.size}"
    return headers | {
        "Content-Length": str(status.size - offset),
        "Last-Modified": http_date(status.modified or 0),
        "ETag": f'"{tag}"',
        http.TICK_HEADER: f"{status.tick * 1000:.0f}",
    }


def _show(client: HttpChannel, request: h11.Request, console: Console) -> None:
    stream = header(request, http.STREAM_HEADER)
    offset = whole_number(header(request, http.OFFSET_HEADER) or "0")
    if offset is None:
        raise FileRequestRefused(400, "The offset is not a number")
    if stream and offset > console.shown(stream):
        raise FileRequestRefused(416, "Some earlier output is missing")
    for chunk in _body(client):
        console.show(chunk, stream, offset)
        offset += len(chunk)
    _respond(client)


def _body(client: HttpChannel) -> Iterable[bytes]:
    if client.machine.they_are_waiting_for_100_continue:
        client.send(h11.InformationalResponse(status_code=100, headers=[]))
    return client.body()


def _send_head(client: HttpChannel, status: int, reason: str, headers: _Headers) -> None:
    phrase = re.sub("[^ -~]", "?", reason)
    client.send(h11.Response(status_code=status, reason=phrase, headers=list(headers.items())))


def _respond(client: HttpChannel, status: int = 200, reason: str = "OK", length: int = 0) -> None:
    _send_head(client, status, reason, {"Content-Length": str(length)})
    client.send(h11.EndOfMessage())


def _refuse(client: HttpChannel, refusal: FileRequestRefused) -> None:
    if client.machine.our_state is not h11.SEND_RESPONSE:
        return  # The response has begun. Closing tells the client that the file is incomplete.
    is_request_read = client.machine.their_state is not h11.SEND_BODY
    headers = {"Content-Length": "0"} | ({} if is_request_read else {"Connection": "close"})
    _send_head(client, refusal.status, refusal.reason, headers | refusal.headers)
    client.send(h11.EndOfMessage())
    # Closing with data unread would reset the connection, and the response could be lost.
    client.channel.socket.settimeout(_LINGER_SECONDS)
    deadline = time.monotonic() + _LINGER_SECONDS
    with suppress(OSError):
        while not is_request_read and time.monotonic() < deadline and client.channel.receive():
            pass
