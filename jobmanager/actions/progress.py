"""The progress values that a job writes. Reading them costs the same however much it writes."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from adapters.errors import Unavailable
from jobmanager.link import Link
from jobmanager.model.protocol import Observation, Outcome
from jobmanager.model.reports import (
    PROGRESS_NAME,
    merged_progress,
    valid_progress,
)
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.host import JobHost

FILE_NAME = "progress"

_END_BYTES = 64 << 10  # how much is read at each end of a file
_SEARCHED_LENGTH = 400  # how much of a line is searched; a search can take quadratic time
_LINE = re.compile(rf"\s*({PROGRESS_NAME})\s*=(.*)")


def poll_progress(link: Link, *, jobs: list[tuple[str, list[str], dict[str, str]]]) -> None:
    """Report the jobs whose progress has changed.

    Each item of `jobs` has a job's folder, its application's patterns and its stored progress.
    """
    with suppress(Unavailable):
        disk = JobHost(link.assignment).disk
        for index, (folder, patterns, stored) in enumerate(jobs):
            values = read_progress(disk, Path(folder), patterns)
            if merged_progress(stored, values) != stored:
                link.send(Observation(index, progress=values))
    link.send(Outcome())


def read_progress(disk: Disk, folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Return the values that the patterns find in the streams, and those in the progress file."""
    values: dict[str, str] = {}
    for pattern in patterns:
        for stream in ("stderr", "stdout"):
            line_ends = (line[-_SEARCHED_LENGTH:] for line in _lines(disk, folder / stream))
            for match in filter(None, map(re.compile(pattern).search, line_ends)):
                values |= {key: text for key, text in match.groupdict().items() if text is not None}
    for match in filter(None, map(_LINE.fullmatch, _lines(disk, folder / FILE_NAME))):
        values[match[1]] = match[2]
    stripped = {name: text.strip() for name, text in values.items()}
    return dict(merged_progress({}, valid_progress(stripped)))


def _lines(disk: Disk, path: Path) -> Iterator[str]:
    """Yield the whole lines near a file's start and end. A progress bar ends its lines with CR."""
    entry = disk.entry(path)
    if not entry or not entry.is_file:
        return
    is_short = entry.size <= 2 * _END_BYTES
    for offset in [0] if is_short else [0, entry.size - _END_BYTES]:
        with suppress(OSError):
            data = disk.first_chunk(path, offset)[: 2 * _END_BYTES if is_short else _END_BYTES]
            lines = re.split("[\r\n]", os.fsdecode(data).removeprefix("\ufeff"))
            yield from lines[1:-1] if offset else lines[:-1]
