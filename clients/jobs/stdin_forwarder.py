"""The forwarding of a command's stdin to a job."""

import os
import secrets
import select
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from clients.jobs.https_job import HttpsJob
from clients.terminal.command import print_error
from clients.terminal.progress import without_repeats
from common.retry import Backoff, retry
from gram.errors import Code, GramError
from gram.job_json import MAX_STDIN_BYTES
from gram.states import State

_BACKGROUND_SECONDS = 0.5
_RENEWAL_SECONDS = 15.0  # how long an agent may take to replace an expired token
_BACKOFF = Backoff(first=0.25, longest=2.0)
_TAKES_NO_MORE = Code.BAD_STDIN, Code.UNKNOWN_JOB  # The job has ended, or its stdin is closed.


def has_input(descriptor: int) -> bool:
    """True unless the descriptor is /dev/null, which need not be forwarded."""
    status = os.fstat(descriptor)
    return not stat.S_ISCHR(status.st_mode) or status.st_rdev != os.stat(os.devnull).st_rdev


def forward_input(descriptor: int, job: HttpsJob, on_error: Callable[[GramError], object]) -> None:
    """Send a descriptor's data to a job in a thread, no faster than the job reads."""
    warn = without_repeats(print_error)

    def may_be_renewed(error: Exception) -> bool:
        is_refused = isinstance(error, GramError) and error.code == Code.NOT_AUTHORIZED
        if is_refused:
            warn(f"Warning: the job's stdin is held back, because {error}")
        return is_refused

    def run() -> None:
        is_last, sent = False, 0
        try:
            while not is_last:
                data, is_last = _read_available(descriptor)
                send = partial(job.write_piece, data, key=secrets.token_hex(8), end=is_last)
                retry(send, may_be_renewed, _RENEWAL_SECONDS, _BACKOFF)
                sent += len(data)
        except GramError as error:
            if error.code not in _TAKES_NO_MORE and not _has_ended(job):
                problem = f"stdin could not be sent after its first {sent:,} bytes, because {error}"
                hint = f"{job.contact} waits for the rest; use gramway attach or gramway cancel"
                on_error(GramError(Code.BAD_STDIN, f"{problem}; {hint}"))

    threading.Thread(target=run, daemon=True).start()


def _has_ended(job: HttpsJob) -> bool:
    with suppress(GramError):
        state = HttpsJob(job.api, job.contact).status().state
        return state.is_final or state is State.STAGE_OUT
    return False


def _read_available(descriptor: int) -> tuple[bytes, bool]:
    """Wait for input. Return all that is available, and True if the input has ended."""
    data = b""
    while (
        len(data) < MAX_STDIN_BYTES and select.select([descriptor], [], [], 0 if data else None)[0]
    ):
        if _is_in_background(descriptor):  # A read would suspend the whole command.
            time.sleep(_BACKGROUND_SECONDS)
            continue
        try:
            more = os.read(descriptor, MAX_STDIN_BYTES - len(data))
        except BlockingIOError:
            continue
        except OSError:
            more = b""
        if not more:
            return data, True
        data += more
    return data, False


def _is_in_background(descriptor: int) -> bool:
    with suppress(OSError):
        return os.isatty(descriptor) and os.tcgetpgrp(descriptor) != os.getpgrp()
    return False
