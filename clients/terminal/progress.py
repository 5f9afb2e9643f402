"""The progress line that a long operation shows on a terminal."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Self, TextIO

from gass.relay import format_urls
from gram.contacts import LOGIN_NEEDED
from gram.moved import Moved, format_bytes, format_moved, staging_progress
from rsl.errors import printable

_BAR_WIDTH = 24
_NOTICE_SECONDS = 1.5

Notify = Callable[[str], object]  # shows a message to the user


def without_repeats(notify: Notify) -> Notify:
    """Wrap a function so that it shows each distinct message only once."""
    return cache(notify)


class ProgressLine:
    """A line that is redrawn in place. The object is false if the output is not a terminal."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._is_drawn = file, False
        self._is_closed, self._lock = False, threading.Lock()
        self._is_taken = False  # Other output has begun a line, and not ended it.
        self._step_start: tuple[object, float, int] = (None, 0, 0)

    def __bool__(self) -> bool:
        return self._file.isatty()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.draw("")
        self._is_closed = True

    def draw(self, text: str) -> None:
        with self._lock:
            if self and (text or self._is_drawn) and not (self._is_closed or self._is_taken):
                width = shutil.get_terminal_size().columns - 1
                self._file.write(f"\r{printable(format_urls(text))[:width]}\x1b[K")
                self._file.flush()
                self._is_drawn = bool(text)

    def make_room(self, output: memoryview) -> None:
        """Clear the line for a job's output on the same terminal."""
        self.draw("")
        self._is_taken = bytes(output[-1:]) != b"\n"

    def transfer(self, step: object, moved: Moved, error: str = "") -> str:
        """Return a transfer's progress bar, with its rate since `step` began, or with the error."""
        now = time.monotonic()
        if self._step_start[0] != step:
            self._step_start = step, now, moved.bytes
        _, since, before = self._step_start
        share = moved.bytes / moved.total_bytes if moved.total_bytes else 0
        new_bytes = max(0, moved.bytes - before)
        rate = f", {format_bytes(new_bytes / (now - since))}/s" if now > since else ""
        return f"{bar(100 * share)} {error or format_moved(moved) + rate}"

    def show_staging(self, job: Mapping[str, Any]) -> None:
        """Draw the staging progress in a job's status. A quick transfer has none until it ends."""
        moved = staging_progress(job)
        if moved and moved.files < moved.total_files:
            self.draw(f"{job['state']} {self.transfer(job['state'], moved, job['reason'] or '')}")
        else:
            self.draw("")


class WaitNotice:
    """A printer of the reason why a job waits, once that reason has lasted for a moment.

    It prints whole lines, since the job's output may arrive at any time. Where no terminal would
    show them, it prints only that a login is needed, or that one of the job's rules has held it.
    """

    def __init__(self, line: ProgressLine) -> None:
        self._line, self._reason, self._shown = line, "", set[str]()
        self._timer: threading.Timer | None = None

    def show(self, job: Mapping[str, Any]) -> None:
        has_ended = job.get("state") in ("DONE", "FAILED")
        reason = "" if has_ended or staging_progress(job) else job.get("reason") or ""
        needs_login = LOGIN_NEEDED.partition(";")[0] in (job.get("reason") or "")
        reason = job["reason"] if needs_login else reason
        is_held = job.get("held_before") and job.get("attempts")
        if reason != self._reason:
            self.close()
            self._reason = reason
            if reason and reason not in self._shown and (self._line or needs_login or is_held):
                self._timer = threading.Timer(_NOTICE_SECONDS, self._print, [reason])
                self._timer.start()

    def _print(self, reason: str) -> None:
        self._shown.add(reason)
        self._line.draw("")
        print(f"gramway: {printable(format_urls(reason))}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()


def bar(percent: float) -> str:
    return f"[{'#' * int(percent * _BAR_WIDTH / 100):<{_BAR_WIDTH}}] {percent:3.0f}%"
