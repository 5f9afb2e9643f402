"""The wake-up of a job that has no manager: at a time, or when a descriptor becomes readable."""

import os
import time
from collections.abc import Callable

from gatekeeper.net.reactor import Descriptor, Reactor, Timer, cancel


class Wakeup:
    """One call of `wake`, which is not made in the first `least_seconds`."""

    def __init__(self, reactor: Reactor, wake: Callable[[], None], least_seconds: float) -> None:
        self._reactor, self._wake = reactor, wake
        self._not_before = reactor.seconds() + least_seconds
        self._timer: Timer | None = None
        self._watch: Descriptor | None = None

    def start(self, until: float | None, watched: int | None) -> None:
        """Wake at `until`, which is a time of the system clock, or when `watched` is readable.

        This object closes `watched`. It never reads it, because it came from a manager.
        """
        if until is not None:
            self._set_timer(until - time.time())
        if watched is not None:
            self._watch = Descriptor(watched, self._on_readable)
            try:
                self._reactor.addReader(self._watch)
            except OSError:  # This kind of descriptor cannot be waited for.
                self._on_readable()

    def cancel(self) -> None:
        cancel(self._timer)
        if self._watch:
            self._reactor.removeReader(self._watch)
            os.close(self._watch.fileno())
            self._watch = None

    def _on_readable(self) -> None:
        if self._watch:
            self.cancel()
            self._set_timer(0)

    def _set_timer(self, seconds: float) -> None:
        delay = max(seconds, self._not_before - self._reactor.seconds(), 0)
        self._timer = self._reactor.callLater(delay, self._wake)
