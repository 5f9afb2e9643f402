"""A site's log: one line for each event, whatever users put into the text."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gsi.masking import without_secrets
from jobmanager import log_context
from rsl.errors import printable

_ABOUT_A_JOB = re.compile(r"job ([0-9]+): ")


class _OneLine(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        text, job = without_secrets(super().format(record)), log_context.job
        if found := _ABOUT_A_JOB.match(text):
            text, job = text[found.end() :], int(found[1])
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        if self._as_json:
            return json.dumps(
                {"time": moment, "level": record.levelname, "job": job, "message": text}
            )
        return f"{moment} {record.levelname} {f'job {job}: ' if job else ''}{printable(text)}"


def log_to_stderr(form: str = "text") -> None:
    logging.raiseExceptions = False  # a full disk would add a traceback to every line
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(as_json=form == "json"))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)


@contextmanager
def warnings_to(hear: Callable[[str], object]) -> Iterator[None]:
    """For a command that reads a site's files, whose bad lines a gatekeeper would log."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            hear(record.getMessage())

    logging.getLogger().addHandler(handler := Handler())
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
