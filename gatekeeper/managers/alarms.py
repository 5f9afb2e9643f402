"""The wake-up of a job that has no manager: at a time, or when a descriptor turns readable."""

import os
import time
from collections.abc import Callable

from gatekeeper.net.reactor import Descriptor, Reactor, Timer, cancel


class Wakeup:
    """One call of `wake`, at the time `until` or when `watched` turns readable.

    The call is not made in the first `least_seconds`. `until` is a time of the system clock.
    This object closes `watched`, and never reads it, because it came from a manager.
    """

    def __init__(
        self,
        reactor: Reactor,
        wake: Callable[[], None],
        *,
        until: float | None,
        watched: int | None,
        least_seconds: float,
    ) -> None:
        self._reactor, self._wake = reactor, wake
        self._not_before = reactor.seconds() + least_seconds
        self._timer: Timer | None = None
        self._watch = None if watched is None else Descriptor(watched, self._on_readable)
        if until is not None:
            self._set_timer(until - time.time())
        if self._watch:
            try:
                reactor.addReader(self._watch)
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
