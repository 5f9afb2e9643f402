"""A command's own stdout or stderr, as the place where a job's stream ends up."""

import os
import select
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

_LONGEST_LINE_BYTES = 1 << 16
_SHARING = threading.Lock()


class Console:
    """Shows each byte of a stream once, however often and from wherever it is sent."""

    def __init__(
        self, descriptor: int, on_broken: Callable[[OSError], None], prefix: str = ""
    ) -> None:
        """With a `prefix`, lines are shown whole, since other consoles share the descriptor."""
        self._prefix, self._unfinished = os.fsencode(prefix), b""
        self._descriptor, self._on_broken = descriptor, on_broken
        self._shown: Counter[str] = Counter()
        self._lock = threading.Lock()

    def shown(self, stream: str) -> int:
        return self._shown[stream]

    def show(self, data: bytes, stream: str | None = None, offset: int = 0) -> None:
        """`data` stands at `offset` in `stream`. Without a stream it is simply shown."""
        with self._lock:
            if stream is not None:
                known = max(0, self._shown[stream] - offset)
                self._shown[stream] = max(self._shown[stream], offset + len(data))
                data = data[known:]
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
        if len(self._unfinished) > _LONGEST_LINE_BYTES:
            lines, self._unfinished = [*lines, self._unfinished], b""
        with _SHARING:
            self._write(memoryview(b"".join(self._prefix + line + b"\n" for line in lines)))

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the descriptor may have set O_NONBLOCK
                select.select([], [self._descriptor], [])
