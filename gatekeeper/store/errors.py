"""The two ways to handle an error of the store: tell the caller, or wait and write again."""

import itertools
import logging
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from gatekeeper.net.reactor import Reactor, pause
from gatekeeper.store.job_rows import NoSuchJob
from gram.errors import Code, GramError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


@contextmanager
def as_gram_errors() -> Iterator[None]:
    """Turn an error of the store or of the disk into one that a caller can be sent."""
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
    reactor: Reactor, job_id: int, write: Callable[[], Awaitable[object]]
) -> None:
    """Repeat a write while the disk is full or the store is locked, unless the job is deleted."""
    for failures in itertools.count():
        try:
            await write()
            return
        except NoSuchJob:
            return
        except sqlite3.OperationalError as error:
            if not failures:
                log.error("job %d: waiting to store its step: %s", job_id, error)
        await pause(reactor, _RETRY_SECONDS)
