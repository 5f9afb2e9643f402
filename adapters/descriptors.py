"""Getting past the 1,024 descriptors that are the usual soft limit, and all that `select` takes."""

import resource
import select
from collections.abc import Iterable
from contextlib import suppress


def allow_many() -> None:
    """Not for a process that starts jobs, which would inherit it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def readable(descriptors: Iterable[int], seconds: float | None = None) -> list[int]:
    """Wait until a read of any would not block, or the time is up. Returns all such."""
    watch = select.poll()
    for descriptor in descriptors:
        watch.register(descriptor, select.POLLIN)
    milliseconds = None if seconds is None else max(seconds, 0) * 1000
    return [descriptor for descriptor, _ in watch.poll(milliseconds)]
