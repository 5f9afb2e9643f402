"""What wakes a job that has no manager: a time, or a descriptor that turns readable."""

import os
import time
from collections.abc import Callable

from gatekeeper.net.reactor import Descriptor, Reactor, Timer, cancel


class Alarm:
    """It owns `watched`, which came from a manager: it is never read, only waited for.

    `until` is a time of the system clock. It does not ring in the first `least_seconds`.
    """

    def __init__(
        self,
        reactor: Reactor,
        ring: Callable[[], None],
        *,
        until: float | None,
        watched: int | None,
        least_seconds: float,
    ) -> None:
        self._reactor, self._ring = reactor, ring
        self._not_before = reactor.seconds() + least_seconds
        self._timer: Timer | None = None
        self._watch = None if watched is None else Descriptor(watched, self._on_readable)
        if until is not None:
            self._set_timer(until - time.time())
        if self._watch:
            try:
                reactor.addReader(self._watch)
            except OSError:  # not a kind of descriptor that can be waited for
                self._on_readable()

    def disarm(self) -> None:
        cancel(self._timer)
        if watch := self._watch:
            self._watch = None
            self._reactor.removeReader(watch)
            os.close(watch.fileno())

    def _on_readable(self) -> None:
        if self._watch:
            self.disarm()
            self._set_timer(0)

    def _set_timer(self, seconds: float) -> None:
        delay = max(seconds, self._not_before - self._reactor.seconds(), 0)
        self._timer = self._reactor.callLater(delay, self._ring)
