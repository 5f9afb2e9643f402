"""A condition variable for hundreds of threads, where each change concerns only a few of them."""

import threading
from collections.abc import Callable


class SelectiveCondition(threading.Condition):
    """A condition variable that can wake only those threads whose predicate is true."""

    def __init__(self) -> None:
        self._shared_lock = threading.RLock()
        super().__init__(self._shared_lock)
        self._predicates: dict[threading.Condition, Callable[[], object]] = {}

    def wait_until(self, predicate: Callable[[], object], seconds: float | None) -> bool:
        """Sleep until `predicate` is true. Other threads call it, so it must change nothing."""
        with self:
            waiter = threading.Condition(self._shared_lock)
            self._predicates[waiter] = predicate
            try:
                return bool(waiter.wait_for(predicate, seconds))
            finally:
                del self._predicates[waiter]

    def notify_all(self) -> None:
        super().notify_all()
        for waiter, predicate in self._predicates.items():
            if predicate():
                waiter.notify()
