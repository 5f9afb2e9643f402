"""A site's log, which has one line for each event, even if a user's text holds line breaks."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gsi.masking import without_secrets
from jobmanager import log_context
from rsl.errors import printable

_JOB_PREFIX = re.compile(r"job ([0-9]+): ")


class _OneLineFormatter(logging.Formatter):
    """A formatter that masks secrets, and writes one line of text or JSON with the job's id."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        text, job = without_secrets(super().format(record)), log_context.job
        if match := _JOB_PREFIX.match(text):
            text, job = text[match.end() :], int(match[1])
        timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        if self._as_json:
            return json.dumps(
                {"time": timestamp, "level": record.levelname, "job": job, "message": text}
            )
        return f"{timestamp} {record.levelname} {f'job {job}: ' if job else ''}{printable(text)}"


def log_to_stderr(log_format: str = "text") -> None:
    # Otherwise a full disk would add a traceback to every line.
    logging.raiseExceptions = False
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter(as_json=log_format == "json"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


@contextmanager
def warnings_to(warn: Callable[[str], object]) -> Iterator[None]:
    """Pass log messages to `warn` for a while.

    A command uses this to show the bad lines in a site's files, which the gatekeeper would log.
    """

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warn(record.getMessage())

    logging.getLogger().addHandler(handler := Handler())
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
