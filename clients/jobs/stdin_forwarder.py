"""The forwarding of a command's stdin to a job."""

import os
import select
import stat
import threading
import time
from contextlib import suppress

from clients.jobs.https_job import HttpsJob
from gram.errors import GramError
from gram.job_json import MAX_STDIN_BYTES

_BACKGROUND_SECONDS = 0.5


def has_input(descriptor: int) -> bool:
    """True unless the descriptor is /dev/null, which need not be forwarded."""
    status = os.fstat(descriptor)
    return not stat.S_ISCHR(status.st_mode) or status.st_rdev != os.stat(os.devnull).st_rdev


def forward_input(descriptor: int, job: HttpsJob) -> None:
    """Send a descriptor's data to a job in a thread, no faster than the job reads."""

    def run() -> None:
        with suppress(GramError):  # The job has ended, or its stdin has been closed.
            is_last = False
            while not is_last:
                data, is_last = _read_available(descriptor)
                job.write_stdin(data, end=is_last)

    threading.Thread(target=run, daemon=True).start()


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
