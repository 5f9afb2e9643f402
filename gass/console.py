"""A command's own stdout or stderr, as the destination of a job's stream."""

import os
import select
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

_MAX_LINE_BYTES = 1 << 16
_SHARED_OUTPUT_LOCK = threading.Lock()


class Console:
    """An output that shows each byte of a stream once, even if the byte is sent again."""

    def __init__(
        self, descriptor: int, on_broken: Callable[[OSError], None], prefix: str = ""
    ) -> None:
        """Wrap a descriptor. With a `prefix`, write only whole lines, as consoles then share it."""
        self._prefix, self._unfinished = os.fsencode(prefix), b""
        self._descriptor, self._on_broken = descriptor, on_broken
        self._shown: Counter[str] = Counter()
        self._lock = threading.Lock()
        self.before_write: Callable[[memoryview], object] = lambda _: None

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    def shown(self, stream: str) -> int:
        """Return how many bytes of the stream have been shown."""
        return self._shown[stream]

    def show(self, data: bytes, stream: str | None = None, offset: int = 0) -> None:
        """Show the part of `data` that is new. It starts at `offset` in `stream`.

        Without a stream, all of the data is shown.
        """
        with self._lock:
            if stream is not None:
                repeated_bytes = max(0, self._shown[stream] - offset)
                self._shown[stream] = max(self._shown[stream], offset + len(data))
                data = data[repeated_bytes:]
            try:
                self._write_lines(data) if self._prefix else self._write(memoryview(data))
            except OSError as error:
                self._on_broken(error)
                raise

    def finish(self) -> None:
        if self._unfinished:
            with suppress(OSError):
                self.show(b"\n")

    def _write_lines(self, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _MAX_LINE_BYTES:
            lines, self._unfinished = [*lines, self._unfinished], b""
        with _SHARED_OUTPUT_LOCK:
            self._write(memoryview(b"".join(self._prefix + line + b"\n" for line in lines)))

    def _write(self, data: memoryview) -> None:
        if data:
            self.before_write(data)
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Another process may have set O_NONBLOCK on the descriptor.
                select.select([], [self._descriptor], [])
