"""The copying of stdout and stderr to their destinations while the job runs.

The job writes to a file in its folder, so it never waits for a reader and loses nothing if
one goes away. Each destination has a thread, so that a stalled one delays no other.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from adapters.errors import Unavailable
from gass.copier import Transfer
from gass.errors import TransferError
from gass.files import CHUNK_BYTES
from gass.http import OFFSET_HEADER, STREAM_HEADER, header, whole_number
from gass.schemes.web_connection import REDIRECTS, WebConnection
from gram.locations import Url, is_console, unmasked_text
from jobmanager.staging.transfers import Transfers, gateway_url
from jobmanager.workspace.layout import Stream, Workspace

_RETRY_SECONDS = (0.2, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)
_LAST_RETRY_SECONDS = 1.0
_OVERWRITE = os.O_WRONLY | os.O_CREAT  # The file is overwritten in place, so it is never empty.


class _SendAsFile(Exception):
    """The destination cannot take a stream, so it gets the complete file at the job's end."""


class _SentCount:
    """How much of a stream one destination has received, in a file for the next manager."""

    def __init__(self, workspace: Workspace, stream: Stream, destination: Path | Url) -> None:
        digest = hashlib.sha256(os.fsencode(unmasked_text(destination))).hexdigest()[:16]
        self.path = workspace.folder / f"sent.{stream.name}.{digest}"
        self.sent, self.confirmed = 0, False
        with suppress(OSError, ValueError):
            sent, confirmed = map(int, self.path.read_text().split())
            self.sent, self.confirmed = sent, bool(confirmed)

    def record(self, sent: int, *, confirmed: bool = False) -> None:
        self.sent, self.confirmed = sent, confirmed
        # A full disk must not stop the output from reaching its owner.
        with suppress(OSError), open(os.open(self.path, _OVERWRITE, 0o600), "wb", 0) as file:
            file.write(b"%20d %d\n" % (sent, confirmed))


def is_delivered(workspace: Workspace, stream: Stream) -> bool:
    return all(_SentCount(workspace, stream, place).confirmed for place in stream.copies)


class StreamCopier:
    """A thread that copies one stream to one destination."""

    def __init__(
        self, transfers: Transfers, stream: Stream, destination: Path | Url, has_ended: bool = False
    ) -> None:
        self.stream, self.destination = stream, destination
        self.error: OSError | Unavailable = TimeoutError("the transfer timed out")
        self._transfers, self._is_console = transfers, is_console(destination)
        self._label = f"{transfers.workspace.job.id}/{stream.name}"
        self._count = _SentCount(transfers.workspace, stream, destination)
        self._position = 0  # the offset of the next byte to send
        self._size: int | None = None  # known once the job has ended
        self.grown, self._ended = threading.Event(), threading.Event()
        self._lock, self._has_quit = threading.Lock(), False
        if has_ended:
            self.end()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def is_delivered(self) -> bool:
        return self._count.confirmed

    def end(self) -> bool:
        """Set the stream's final size, so that a leftover process cannot keep the stream open.

        Return True if this copier will send the rest.
        """
        self._size = self._transfers.workspace.local_disk.size(self.stream.file)
        with self._lock:
            self._ended.set()
            self.grown.set()
            return not self._has_quit

    def _run(self) -> None:
        try:
            url = self.destination
            if isinstance(url, Url) and url.scheme != "https" and not self._is_console:
                raise _SendAsFile
            self._stream()
        except _SendAsFile:
            if not self._quit_unless_ended() and not self._count.confirmed:
                self._send_as_file()
        self._has_quit = True

    def _quit_unless_ended(self) -> bool:
        """Quit and return True, unless the job has ended and its manager waits for this thread."""
        with self._lock:
            self._has_quit = not self._ended.is_set()
            return self._has_quit

    def _send_as_file(self) -> None:
        assert isinstance(self.destination, Url)
        try:
            with self._transfers.copier() as copier:
                copier.copy(Transfer(gateway_url(self.stream.file), self.destination))
            self._count.record(self._size or 0, confirmed=True)
        except OSError as error:
            self.error = error

    def _stream(self) -> None:
        """Copy the stream, with retries. The job's end interrupts a pause between them."""
        pauses = iter(_RETRY_SECONDS)
        while not self._ended.is_set():
            before = self._count.sent
            if self._try_copy():
                return
            if self._count.sent > before + CHUNK_BYTES and self._is_console:
                pauses = iter(_RETRY_SECONDS)
            pause = next(pauses, None)
            if pause is None and self._quit_unless_ended():
                return
            self._ended.wait(pause)
        if self._try_copy():
            return
        if isinstance(self.destination, Url) and not self._is_console:
            raise _SendAsFile  # It then gets the retries of any other result.
        time.sleep(_LAST_RETRY_SECONDS)
        self._try_copy()

    def _try_copy(self) -> bool:
        try:
            if not self._count.confirmed:
                self._copy()
        except (OSError, Unavailable) as error:
            self.error = error
        return self._count.confirmed

    def _copy(self) -> None:
        self._position = self._resume_position()
        chunks = self._chunks()
        # No connection is made to a console until there is something to show.
        if first := next(chunks, b""):
            self._send(self._position, chain([first], chunks))
        elif not self._is_console:
            self._send(self._position, [])
        self._count.record(self._position, confirmed=True)

    def _resume_position(self) -> int:
        if isinstance(self.destination, Path):
            return self._count.sent
        if not self._is_console or not self._count.sent:
            return 0  # An upload replaces the whole file.
        received = self._received_by(self.destination)
        if received is None:
            # What was sent may not have arrived. Check at least that the console still listens.
            self._send(self._count.sent, [])
        return self._count.sent if received is None else received

    def _received_by(self, console: Url) -> int | None:
        """Return how many bytes a console has received. Only gramway's own servers report that."""
        with suppress(OSError), closing(WebConnection(self._transfers.access, console)) as server:
            server.start("HEAD", console, {STREAM_HEADER: self._label, "Connection": "close"})
            return whole_number(header(server.finish(), "content-length"))
        return None

    def _chunks(self) -> Iterator[bytes]:
        """Yield the stream's bytes until its end. A chunk is counted when the next is requested."""
        with self.stream.file.open("rb", buffering=0) as file:
            while True:
                self.grown.clear()
                size = self._size if self._ended.is_set() else None
                length = CHUNK_BYTES if size is None else min(CHUNK_BYTES, size - self._position)
                if length > 0 and (chunk := os.pread(file.fileno(), length, self._position)):
                    yield chunk
                    self._position += len(chunk)
                    self._count.record(self._position)
                elif size is None:
                    self.grown.wait()
                else:
                    return

    def _send(self, position: int, chunks: Iterable[bytes]) -> None:
        """Append chunks to the destination's file, or send them to its server in one upload."""
        if isinstance(self.destination, Path):
            self._transfers.workspace.disk.append(self.destination, chunks)
            return
        headers = {
            "Connection": "close",
            "Transfer-Encoding": "chunked",
            STREAM_HEADER: self._label,
            OFFSET_HEADER: str(position),
        }
        with closing(WebConnection(self._transfers.access, self.destination)) as server:
            if self._is_console:  # The console may be a pager that someone reads slowly.
                server.socket.settimeout(None)
            elif not server.is_own:
                raise _SendAsFile
            server.start("PUT", self.destination, headers)
            for chunk in chunks:
                server.write(chunk)
            if server.finish().status_code in REDIRECTS:
                raise TransferError("the server redirects; name the final URL")


class StreamCopiers:
    """The copiers for all destinations of a job's streams."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._copiers = [
            StreamCopier(transfers, stream, destination)
            for stream in transfers.workspace.streams
            for destination in stream.copies
        ]

    @property
    def are_running(self) -> bool:
        return any(copier.thread.is_alive() for copier in self._copiers)

    def wake(self) -> None:
        for copier in self._copiers:
            copier.grown.set()

    def finish(self, seconds: float | None = None) -> list[StreamCopier]:
        """Send the rest of each stream, and return the copiers that have failed."""
        for index, copier in enumerate(self._copiers):
            if not copier.end() and not copier.is_delivered:  # It has given up, or has not begun.
                self._copiers[index] = StreamCopier(
                    self._transfers, copier.stream, copier.destination, has_ended=True
                )
        deadline = None if seconds is None else time.monotonic() + seconds
        for copier in self._copiers:
            copier.thread.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return [copier for copier in self._copiers if not copier.is_delivered]
