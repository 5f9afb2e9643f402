"""Riding out a site's restart."""

import time
from collections.abc import Callable
from typing import TypeVar

from gram.errors import Code, GramError

T = TypeVar("T")

PATIENCE_SECONDS = 600.0

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


def is_passing(error: GramError) -> bool:
    return error.code in (Code.CANNOT_CONNECT, Code.JOB_UNREACHABLE, Code.CONNECTION_BROKE)


def patiently(request: Callable[[], T], seconds: float = PATIENCE_SECONDS) -> T:
    """Only for a request that is harmless to repeat. The last try is as the time runs out."""
    give_up_at, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return request()
        except GramError as error:
            left = give_up_at - time.monotonic()
            if not is_passing(error) or left <= 0:
                raise
        time.sleep(min(pause, left))  # a site that is down cannot tell us when it is back
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
