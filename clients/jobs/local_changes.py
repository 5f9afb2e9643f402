"""The checks that protect local files which have changed since a job was submitted."""

import filecmp
import itertools
import os
import time
from pathlib import Path

from gass.schemes.local import TICK_SECONDS

CHANGED = "has changed since the job was submitted"


def has_changed(target: Path, since: float, partial: Path) -> bool:
    """True if `target` has changed after the time `since`.

    `partial` is a temporary file on the same disk. It is touched to measure that disk's clock
    offset.
    """
    before = time.time()
    os.utime(partial)
    now, after = partial.stat().st_ctime, time.time()
    ahead = max(0, now - after) + min(0, now - before + TICK_SECONDS)
    return target.stat().st_ctime - ahead > since


def has_moved(folder: Path, since: float) -> bool:
    """True if a folder's last change after `since` was not a write, but for example a rename."""
    status = folder.stat()
    return status.st_ctime > max(since, status.st_mtime)


def are_equal(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def starts_with(whole: Path, start: Path) -> bool:
    if not start.is_file():
        return False
    with whole.open("rb") as first, start.open("rb") as second:
        chunks = iter(lambda: second.read(1 << 20), b"")
        return all(first.read(len(chunk)) == chunk for chunk in chunks)


def free_name(place: Path, suffix: str) -> Path:
    name = f"{place}.{suffix}"
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    return Path(next(candidate for candidate in names if not os.path.lexists(candidate)))


def notice_of(place: Path, reason: str, other: Path) -> str:
    return f"{place} {reason}, so the job's result is saved as {other.name}"
