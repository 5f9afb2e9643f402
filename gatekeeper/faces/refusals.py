"""What whoever asked is told when the store cannot answer."""

import logging
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from gatekeeper.store.job_rows import NoSuchJob
from gram.errors import Code, GramError

log = logging.getLogger(__name__)


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except NoSuchJob:
        raise GramError(Code.UNKNOWN_JOB) from None
    except ConnectionError:
        raise
    except (sqlite3.Error, OSError) as error:
        log.error("cannot carry out a request: %s", error)
        message = f"the site could not do that ({error}); try later, or tell its admin"
        raise GramError(Code.IO, message) from None
