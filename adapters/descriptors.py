"""Support for more than 1,024 descriptors, which is the usual soft limit and that of `select`."""

import resource
import select
from collections.abc import Iterable
from contextlib import suppress


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files to the hard limit.

    Do not call this in a process that starts jobs, because they would inherit the limit.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def readable(descriptors: Iterable[int], seconds: float | None = None) -> list[int]:
    """Wait until any descriptor is readable or `seconds` pass, and return the readable ones."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    milliseconds = None if seconds is None else max(seconds, 0) * 1000
    return [descriptor for descriptor, _ in poller.poll(milliseconds)]
