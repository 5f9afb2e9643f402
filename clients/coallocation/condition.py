"""A condition for hundreds of threads, of which a change concerns only a few."""

import threading
from collections.abc import Callable


class News(threading.Condition):
    def __init__(self) -> None:
        super().__init__(lock := threading.RLock())
        self._shared_lock = lock
        self._awaited: dict[threading.Condition, Callable[[], object]] = {}

    def await_that(self, condition: Callable[[], object], seconds: float | None) -> bool:
        """The thread is woken only once it holds. Other threads call it, so it must only look."""
        with self:
            self._awaited[bell := threading.Condition(self._shared_lock)] = condition
            try:
                return bool(bell.wait_for(condition, seconds))
            finally:
                del self._awaited[bell]

    def notify_all(self) -> None:
        super().notify_all()
        for bell, condition in self._awaited.items():
            if condition():
                bell.notify()
