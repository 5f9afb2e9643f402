"""What wakes a job that has no manager: a time, or a descriptor that turns readable."""

import os
from collections.abc import Callable

from gatekeeper.reactor import Descriptor, Reactor, Timer, cancel


class Alarm:
    """It owns `watched`, which came from a manager: it is never read, only waited for."""

    def __init__(
        self,
        reactor: Reactor,
        ring: Callable[[], None],
        *,
        until: float | None,
        watched: int | None,
        not_before: float,
    ) -> None:
        self._reactor, self._ring, self._not_before = reactor, ring, not_before
        self._timer: Timer | None = None
        self._watch = None if watched is None else Descriptor(watched, self._on_readable)
        if until is not None:
            self._set_timer(until)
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

    def _set_timer(self, moment: float) -> None:
        delay = max(moment, self._not_before) - self._reactor.seconds()
        self._timer = self._reactor.callLater(max(delay, 0), self._ring)
