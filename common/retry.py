"""The one way to repeat an action that has failed for a temporary reason."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Backoff(NamedTuple):
    """Pauses, in seconds, that grow with each failure up to a limit."""

    first: float
    longest: float
    factor: float = 2.0

    def pause(self, earlier_failures: int) -> float:
        return min(self.first * self.factor ** min(earlier_failures, 64), self.longest)


def retry(
    action: Callable[[], T],
    is_temporary: Callable[[Exception], object],
    seconds: float,
    backoff: Backoff,
) -> T:
    """Call `action` until it succeeds, fails permanently, or `seconds` have passed.

    The action must be safe to repeat. The last try is made as the time runs out.
    """
    deadline, failures = time.monotonic() + seconds, 0
    while True:
        try:
            return action()
        except Exception as error:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0 or not is_temporary(error):
                raise
        time.sleep(min(backoff.pause(failures), seconds_left))
        failures += 1
