"""The ways to handle an error of the store: report it to the caller, retry, or skip the write."""

import itertools
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from twisted.internet.defer import Deferred, DeferredList

from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.store.job_rows import NoSuchJob
from gram.errors import Code, GramError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@contextmanager
def as_gram_errors() -> Iterator[None]:
    """Turn an error of the store or of the disk into a `GramError` for the caller."""
    try:
        yield
    except NoSuchJob:
        raise GramError(Code.UNKNOWN_JOB) from None
    except ConnectionError:
        raise
    except (sqlite3.Error, OSError) as error:
        log.error("cannot carry out a request: %s", error)
        message = f"the site could not carry out the request ({error}); try later"
        raise GramError(Code.IO, f"{message}, or tell its admin") from None


async def retry_until_stored(
    reactor: Reactor,
    job_id: int,
    write: Callable[[], Awaitable[object]],
    errors: type[sqlite3.Error] = sqlite3.OperationalError,
) -> None:
    """Repeat a write while the disk is full or the store is locked, unless the job is deleted."""
    for failures in itertools.count():
        try:
            with suppress(NoSuchJob):
                await write()
            return
        except errors as error:
            if not failures:
                log.error("job %d: cannot store a change, and will retry: %s", job_id, error)
        await pause(reactor, _RETRY_SECONDS)


async def try_to_store(writes: Iterable[Awaitable[object]]) -> None:
    """Commit writes together, and skip those that fail. Use it if a later poll repeats them."""

    async def attempt(write: Awaitable[object]) -> None:
        with suppress(sqlite3.Error, NoSuchJob):
            await write

    await DeferredList([Deferred.fromCoroutine(attempt(write)) for write in writes])
