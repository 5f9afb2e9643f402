"""Small tools for `async def` on a Twisted reactor, which is always passed in.

The reactor's clock is monotonic and measures waits. Stored times come from `time.time`.
"""

import logging
import sqlite3
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThreadPool
from twisted.python.failure import Failure

log = logging.getLogger(__name__)

T = TypeVar("T")

_TURN_SECONDS = 0.0003

# These are zope interfaces, which mypy cannot check without a plugin.
Reactor = Any
Timer = Any


def spawn(work: Coroutine[Any, Any, object]) -> None:
    """Run a coroutine in the background, and log its error if it fails."""

    def log_failure(failure: Failure) -> None:
        if isinstance(failure.value, sqlite3.DatabaseError):
            log.error("cannot use the store: %s", failure.value)
        else:
            log.error("unexpected error: %s", failure.getTraceback())

    Deferred.fromCoroutine(work).addErrback(log_failure)


async def pause(reactor: Reactor, seconds: float) -> None:
    await deferLater(reactor, seconds)


async def start_in_turns(
    reactor: Reactor, works: Iterable[Coroutine[Any, Any, T]]
) -> list[Deferred[T]]:
    """Start coroutines that then run at the same time.

    The reactor gets a turn after each slice of time, so other clients need not wait for them all.
    """
    started, turn_ends_at = [], reactor.seconds() + _TURN_SECONDS
    for work in works:
        started.append(Deferred.fromCoroutine(work))
        if reactor.seconds() >= turn_ends_at:
            await pause(reactor, 0)
            turn_ends_at = reactor.seconds() + _TURN_SECONDS
    return started


async def in_thread(reactor: Reactor, work: Callable[[], T]) -> T:
    result: T = await deferToThreadPool(reactor, reactor.getThreadPool(), work)
    return result


def cancel(timer: Timer | None) -> None:
    if timer is not None and timer.active():
        timer.cancel()


class Descriptor:
    """A file descriptor that the reactor watches for reading, without a Twisted transport."""

    def __init__(self, number: int, on_read: Callable[[], object]) -> None:
        self._number, self._on_read = number, on_read

    def fileno(self) -> int:
        return self._number

    def doRead(self) -> None:
        self._on_read()

    def connectionLost(self, reason: Failure) -> None:
        self._on_read()

    def logPrefix(self) -> str:
        return type(self).__name__
