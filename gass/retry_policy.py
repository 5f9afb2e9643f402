"""The policy for retrying transfers after temporary errors."""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from common.retry import Backoff
from gass.errors import TEMPORARY_ERRORS, TransferError, TryLater
from gass.meter import ProgressMeter
from gram.locations import Url

T = TypeVar("T")

_BACKOFF = Backoff(first=0.25, longest=30.0)
_MAX_FAILED_FILES = 16  # After this many in a row, a server's other files are not tried.


class TransferStopped(TransferError):
    """The transfer was stopped because another one has failed."""


@dataclass
class RetryState:
    """The state of one operation across its retries. Progress means a new furthest position."""

    progress_at: float = field(default_factory=time.monotonic)
    is_repeatable: bool = True
    failures: int = 0
    furthest: int = 0

    def record_progress(self, position: int) -> None:
        if position > self.furthest:
            self.furthest, self.progress_at, self.failures = position, time.monotonic(), 0


@dataclass(kw_only=True)
class RetryPolicy:
    """The limits on retries, and the record of which servers keep failing."""

    seconds: float  # how long to retry without progress
    stall_seconds: float
    unreached_seconds: float = float("inf")  # the same, for servers that have never replied
    retries: float = float("inf")
    pause_seconds: float | None = None  # a fixed pause, in place of the back-off
    stop: threading.Event = field(default_factory=threading.Event)
    _failed_files: Counter[object] = field(default_factory=Counter)  # consecutive failures
    _last_errors: dict[object, str] = field(default_factory=dict)
    _reached: set[object] = field(default_factory=set)

    def run(self, work: Callable[[RetryState], T], meter: ProgressMeter, *urls: Url) -> T:
        """Call `work`, and retry it after temporary errors.

        After the retries for one file have failed, later files on the same servers get only the
        first retry.
        """
        servers = frozenset((url.scheme, url.host, url.port) for url in urls if url.host)
        state, stalled = RetryState(), f"timed out (stalled for {self.stall_seconds:g} s)"
        if servers and self._failed_files[servers] >= _MAX_FAILED_FILES:
            raise TransferError(f"the file was skipped, because {self._last_errors[servers]}")
        for tries in itertools.count(1):
            try:
                result = work(state)
            except TEMPORARY_ERRORS as error:
                cause = stalled if isinstance(error, TimeoutError) else error.strerror or str(error)
                retry_after = error.seconds if isinstance(error, TryLater) else 0
            else:
                self._reached.add(servers)
                self._failed_files[servers] = 0
                meter.retry_reason = meter.retry_reason if tries == 1 else ""
                return result
            is_reached = retry_after or state.furthest or servers in self._reached
            seconds = self.seconds if is_reached else min(self.seconds, self.unreached_seconds)
            left = state.progress_at + seconds - time.monotonic()
            keeps_failing = self._failed_files[servers] and state.failures
            is_at_limit = state.failures >= self.retries or left <= retry_after
            if keeps_failing or is_at_limit or not state.is_repeatable:
                break
            meter.retry_reason = cause
            if self.stop.wait(min(max(self._pause(state.failures), retry_after), left)):
                raise TransferStopped(cause)
            state.failures += 1
        self._failed_files[servers] += 1
        self._last_errors[servers] = cause
        raise TransferError(f"{cause} (tried {tries} times)" if tries > 1 else cause)

    def _pause(self, failures: int) -> float:
        """Return the seconds to wait before a retry.

        The first retry is immediate, since the server may only have closed an idle connection.
        """
        if self.pause_seconds is not None:
            return self.pause_seconds
        longest = _BACKOFF.pause(failures)
        return random.uniform(longest / 2, longest) if failures else 0
