"""Copying stdout and stderr to their destinations while the job runs.

The job writes to a file in its folder, so it never waits for a reader and loses nothing if
one goes away. Each destination has a thread, so that a stalled one holds up no other.
"""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from adapters.errors import Unavailable
from gass.copier import Transfer
from gass.http import CHUNK_BYTES, OFFSET_HEADER, STREAM_HEADER, header, whole_number
from gass.storage import TransferError
from gass.web_connection import REDIRECTS, WebConnection
from gram.locations import Url, is_console, unmasked_text
from jobmanager.staging.transfers import Transfers, here
from jobmanager.workspace.layout import Stream, Workspace

_RETRY_SECONDS = (0.2, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)
_LAST_RETRY_SECONDS = 1.0
_OVERWRITE = os.O_WRONLY | os.O_CREAT  # in place, so that the file is never empty


class _TakesOnlyFiles(Exception):
    """The server is no GASS server, so it gets the stream when that is whole."""


class _Tally:
    """How much of a stream one destination has had, kept where the next manager finds it."""

    def __init__(self, space: Workspace, stream: Stream, destination: Path | Url) -> None:
        digest = hashlib.sha256(os.fsencode(unmasked_text(destination))).hexdigest()[:16]
        self.path = space.folder / f"sent.{stream.name}.{digest}"
        self.sent, self.confirmed = 0, False
        with suppress(OSError, ValueError):
            sent, confirmed = map(int, self.path.read_text().split())
            self.sent, self.confirmed = sent, bool(confirmed)

    def record(self, sent: int, *, confirmed: bool = False) -> None:
        self.sent, self.confirmed = sent, confirmed
        # A full disk must not keep output from its owner.
        with suppress(OSError), open(os.open(self.path, _OVERWRITE, 0o600), "wb", 0) as file:
            file.write(b"%20d %d\n" % (sent, confirmed))


def is_delivered(space: Workspace, stream: Stream) -> bool:
    return all(_Tally(space, stream, destination).confirmed for destination in stream.copies)


class Feed:
    """One stream on its way to one destination."""

    def __init__(
        self,
        space: Workspace,
        stream: Stream,
        to: Path | Url,
        transfers: Transfers,
        *,
        has_ended: bool = False,
    ) -> None:
        self.stream, self.destination = stream, to
        self.error: OSError | Unavailable = TimeoutError("it took too long")
        self._space, self._transfers = space, transfers
        self._label = f"{space.job_id}/{stream.name}"
        self._tally = _Tally(space, stream, to)
        self._size: int | None = None  # known once the job has ended
        self._grown, self._ended = threading.Event(), threading.Event()
        self._lock, self._has_quit = threading.Lock(), False
        if has_ended:
            self.end()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def is_live(self) -> bool:
        return self._thread.is_alive()

    @property
    def is_delivered(self) -> bool:
        return self._tally.confirmed

    def wake(self) -> None:
        self._grown.set()

    def end(self) -> bool:
        """The job is over: whatever it has left running cannot keep the stream open.

        Returns whether this feed will see to the rest.
        """
        self._size = 0
        with suppress(OSError):
            self._size = self.stream.file.stat().st_size
        with self._lock:
            self._ended.set()
            self._grown.set()
            return not self._has_quit

    def join(self, seconds: float | None) -> None:
        self._thread.join(seconds)

    def _run(self) -> None:
        try:
            if (
                isinstance(self.destination, Url)
                and self.destination.scheme != "https"
                and not self._is_console
            ):
                raise _TakesOnlyFiles
            self._stream()
        except _TakesOnlyFiles:
            if not self._quits() and not self._tally.confirmed:
                self._send_as_file()
        self._has_quit = True

    def _quits(self) -> bool:
        """Unless the job has just ended, and its manager counts on us."""
        with self._lock:
            self._has_quit = not self._ended.is_set()
            return self._has_quit

    def _send_as_file(self) -> None:
        assert isinstance(self.destination, Url)
        try:
            with self._transfers.copier() as copier:
                copier.copy(Transfer(here(self.stream.file), self.destination))
            self._tally.record(self._size or 0, confirmed=True)
        except OSError as error:
            self.error = error

    def _stream(self) -> None:
        pauses = iter(_RETRY_SECONDS)
        while not self._ended.is_set():
            before = self._tally.sent
            if self._try():
                return
            if self._tally.sent > before + CHUNK_BYTES and self._is_console:
                pauses = iter(_RETRY_SECONDS)
            if (pause := next(pauses, None)) is None and self._quits():
                return
            self._ended.wait(pause)
        if self._try():
            return
        if isinstance(self.destination, Url) and not self._is_console:
            raise _TakesOnlyFiles  # which has the patience of any other result
        time.sleep(_LAST_RETRY_SECONDS)
        self._try()

    def _try(self) -> bool:
        try:
            if not self._tally.confirmed:
                self._copy()
        except (OSError, Unavailable) as error:
            self.error = error
        return self._tally.confirmed

    @property
    def _is_console(self) -> bool:
        return is_console(self.destination)

    def _copy(self) -> None:
        position = self._resume_at()
        chunks = self._chunks(position)
        with ExitStack() as stack:
            # No connection is made for a console until there is something to show.
            if (first := next(chunks, b"")) or not self._is_console:
                write = stack.enter_context(self._open(position))
                for chunk in filter(None, chain([first], chunks)):
                    write(chunk)
                    position += len(chunk)
                    self._tally.record(position)
        self._tally.record(position, confirmed=True)

    def _resume_at(self) -> int:
        if isinstance(self.destination, Path):
            return self._tally.sent
        if not self._is_console or not self._tally.sent:
            return 0  # an upload replaces the whole file
        shown = self._shown_so_far(self.destination)
        if shown is None:
            # Sent is not received: find out at least that someone is still listening.
            with self._open(self._tally.sent):
                return self._tally.sent
        return shown

    def _shown_so_far(self, console: Url) -> int | None:
        """Only our own servers can say."""
        with suppress(OSError), closing(WebConnection(self._transfers.access, console)) as server:
            server.start("HEAD", console, {STREAM_HEADER: self._label, "Connection": "close"})
            return whole_number(header(server.finish(), "content-length"))
        return None

    def _chunks(self, position: int) -> Iterator[bytes]:
        with self.stream.file.open("rb", buffering=0) as file:
            while True:
                self._grown.clear()
                size = self._size if self._ended.is_set() else None
                wanted = CHUNK_BYTES if size is None else min(CHUNK_BYTES, size - position)
                if wanted > 0 and (chunk := os.pread(file.fileno(), wanted, position)):
                    position += len(chunk)
                    yield chunk
                elif size is None:
                    self._grown.wait()
                else:
                    return

    @contextmanager
    def _open(self, position: int) -> Iterator[Callable[[bytes], None]]:
        if isinstance(self.destination, Path):
            with self._space.disk.appending(self.destination) as append:
                yield append
            return
        headers = {
            "Connection": "close",
            "Transfer-Encoding": "chunked",
            STREAM_HEADER: self._label,
            OFFSET_HEADER: str(position),
        }
        with closing(WebConnection(self._transfers.access, self.destination)) as server:
            if self._is_console:  # it may be a pager that someone is reading slowly
                server.socket.settimeout(None)
            elif not server.is_own:
                raise _TakesOnlyFiles
            server.start("PUT", self.destination, headers)
            yield server.write
            if server.finish().status_code in REDIRECTS:
                raise TransferError("the server redirects; name the final URL")


class Feeds:
    """All of a job's feeds."""

    def __init__(self, space: Workspace, transfers: Transfers) -> None:
        self._space, self._transfers = space, transfers
        self._feeds = [
            Feed(space, stream, destination, transfers)
            for stream in space.streams
            for destination in stream.copies
        ]

    @property
    def are_live(self) -> bool:
        return any(feed.is_live for feed in self._feeds)

    def wake(self) -> None:
        for feed in self._feeds:
            feed.wake()

    def finish(self, seconds: float | None = None) -> list[Feed]:
        """Send the rest, and return the feeds that could not."""
        for index, feed in enumerate(self._feeds):
            if not feed.end() and not feed.is_delivered:  # it has given up, or not begun
                self._feeds[index] = Feed(
                    self._space, feed.stream, feed.destination, self._transfers, has_ended=True
                )
        deadline = None if seconds is None else time.monotonic() + seconds
        for feed in self._feeds:
            feed.join(None if deadline is None else max(0, deadline - time.monotonic()))
        return [feed for feed in self._feeds if not feed.is_delivered]
