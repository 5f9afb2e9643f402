"""Which boot of this host we are in, and when it was."""

import time
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""


def boot_time() -> float:
    """Return the time of the boot by the system clock. It moves when that clock is set."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
