"""Passing a command's stdin on to a job as it comes."""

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
    """/dev/null has none, and costs the job nothing."""
    status = os.fstat(descriptor)
    return not stat.S_ISCHR(status.st_mode) or status.st_rdev != os.stat(os.devnull).st_rdev


def forward_input(descriptor: int, job: HttpsJob) -> None:
    """In the background, and no faster than the job reads."""

    def run() -> None:
        with suppress(GramError):  # the job, or its input, has ended
            is_over = False
            while not is_over:
                data, is_over = _gather(descriptor)
                job.write_stdin(data, end=is_over)

    threading.Thread(target=run, daemon=True).start()


def _gather(descriptor: int) -> tuple[bytes, bool]:
    """Wait for something, and add what is there already. Gives that, and whether it is the last."""
    data = b""
    while (
        len(data) < MAX_STDIN_BYTES and select.select([descriptor], [], [], 0 if data else None)[0]
    ):
        if _is_in_background(descriptor):  # a read would stop the whole command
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
