"""Repeating a request while its site is unreachable, as during a restart."""

from collections.abc import Callable
from typing import TypeVar

from common.retry import Backoff, retry
from gram.errors import Code, GramError

T = TypeVar("T")

OUTAGE_SECONDS = 600.0

_TEMPORARY = Code.CANNOT_CONNECT, Code.JOB_UNREACHABLE, Code.CONNECTION_BROKE
_BACKOFF = Backoff(first=0.1, longest=5.0, factor=1.5)


def is_temporary(error: Exception) -> bool:
    return isinstance(error, GramError) and error.code in _TEMPORARY


def with_retries(request: Callable[[], T], seconds: float = OUTAGE_SECONDS) -> T:
    """Make a request that is safe to repeat, and retry it for `seconds` if the site is down."""
    return retry(request, is_temporary, seconds, _BACKOFF)
