"""One line on a terminal that tells how far a long piece of work has come."""

import shutil
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Self, TextIO

from gass.relay import shown
from gram.moved import Moved, amount, in_words, staging_of
from rsl.errors import printable

_BAR_WIDTH = 24

Tell = Callable[[str], object]


def once_each(tell: Tell) -> Tell:
    return cache(tell)


class ProgressLine:
    """It is drawn over itself. It is false where there is no terminal to draw on."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._is_drawn = file, False
        self._is_over, self._lock = False, threading.Lock()
        self._first: tuple[object, float, int] = (None, 0, 0)

    def __bool__(self) -> bool:
        return self._file.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.draw("")
        self._is_over = True

    def draw(self, text: str) -> None:
        with self._lock:
            if self and (text or self._is_drawn) and not self._is_over:
                width = shutil.get_terminal_size().columns - 1
                self._file.write(f"\r{printable(shown(text))[:width]}\x1b[K")
                self._file.flush()
                self._is_drawn = bool(text)

    def transfer(self, step: object, moved: Moved, trouble: str = "") -> str:
        now = time.monotonic()
        if self._first[0] != step:
            self._first = step, now, moved.bytes
        _, since, before = self._first
        share = moved.bytes / moved.total_bytes if moved.total_bytes else 0
        rate = f", {amount(max(0, moved.bytes - before) / (now - since))}/s" if now > since else ""
        return f"{bar(100 * share)} {trouble or in_words(moved) + rate}"

    def show_staging(self, job: Mapping[str, Any]) -> None:
        """From a job's status. A quick transfer has no figures there until it is over."""
        moved = staging_of(job)
        if moved and moved.files < moved.total_files:
            self.draw(f"{job['state']} {self.transfer(job['state'], moved, job['reason'] or '')}")
        else:
            self.draw("")


def bar(percent: float) -> str:
    return f"[{'#' * int(percent * _BAR_WIDTH / 100):<{_BAR_WIDTH}}] {percent:3.0f}%"
