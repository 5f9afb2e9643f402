"""Trying again after faults that may pass, and knowing when to stop."""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from gass.meter import Meter
from gass.storage import PASSING, TransferError, TryLater
from gram.locations import Url

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
_HOPELESS = 16  # files in a row, before the rest of a server's are not even tried


class Stopped(TransferError):
    """Another transfer has failed, and this one is no longer wanted."""


@dataclass
class Effort:
    """One piece of work. It has made headway when it has come further than ever before."""

    headway_at: float = field(default_factory=time.monotonic)
    is_repeatable: bool = True
    failures: int = 0
    furthest: int = 0

    def reach(self, position: int) -> None:
        if position > self.furthest:
            self.furthest, self.headway_at, self.failures = position, time.monotonic(), 0


@dataclass(kw_only=True)
class Patience:
    seconds: float  # without headway
    stall_seconds: float
    unreached_seconds: float = float("inf")  # for servers that have not once answered
    retries: float = float("inf")
    pause_seconds: float | None = None  # in place of backing off
    stop: threading.Event = field(default_factory=threading.Event)
    _given_up: Counter[object] = field(default_factory=Counter)  # in a row
    _last_words: dict[object, str] = field(default_factory=dict)
    _answered: set[object] = field(default_factory=set)

    def persist(self, work: Callable[[Effort], T], meter: Meter, *urls: Url) -> T:
        """Once it has waited in vain for one file, the next get a try but no wait."""
        servers, effort = _servers(urls), Effort()
        if servers and self._given_up[servers] >= _HOPELESS:
            raise TransferError(f"it was not tried, because {self._last_words[servers]}")
        for tries in itertools.count(1):
            try:
                result = work(effort)
            except PASSING as error:
                words = self._words(error)
                asked_seconds = error.seconds if isinstance(error, TryLater) else 0
            else:
                self._answered.add(servers)
                self._given_up[servers] = 0
                meter.trouble = meter.trouble if tries == 1 else ""
                return result
            is_reached = asked_seconds or effort.furthest or servers in self._answered
            seconds = self.seconds if is_reached else min(self.seconds, self.unreached_seconds)
            left = effort.headway_at + seconds - time.monotonic()
            is_in_vain = self._given_up[servers] and effort.failures
            if (
                is_in_vain
                or not effort.is_repeatable
                or effort.failures >= self.retries
                or left <= asked_seconds
            ):
                break
            meter.trouble = words
            if self.stop.wait(min(max(self._pause(effort.failures), asked_seconds), left)):
                raise Stopped(words)
            effort.failures += 1
        self._given_up[servers] += 1
        self._last_words[servers] = words
        raise TransferError(words + f" (tried {tries} times)" * (tries > 1))

    def _pause(self, failures: int) -> float:
        """None at first, since a kept connection may simply have been closed."""
        if self.pause_seconds is not None:
            return self.pause_seconds
        longest = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures, 20), _LONGEST_PAUSE_SECONDS)
        return random.uniform(longest / 2, longest) if failures else 0

    def _words(self, error: OSError) -> str:
        if isinstance(error, TimeoutError):
            return f"the server stalled for {self.stall_seconds:g} s"
        return error.strerror or str(error)


def _servers(urls: tuple[Url, ...]) -> frozenset[object]:
    return frozenset((url.scheme, url.host, url.port) for url in urls if url.host)
