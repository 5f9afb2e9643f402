"""A command's own stdout or stderr, as the place where a job's stream ends up."""

import os
import select
import threading
from collections import Counter
from collections.abc import Callable


class Console:
    """Shows each byte of a stream once, however often and from wherever it is sent."""

    def __init__(self, descriptor: int, on_broken: Callable[[OSError], None]) -> None:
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
                self._write(memoryview(data))
            except OSError as error:
                self._on_broken(error)
                raise

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the descriptor may have set O_NONBLOCK
                select.select([], [self._descriptor], [])
