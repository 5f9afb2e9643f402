"""Reading what a job says of its own progress, at a cost that does not grow with what it writes."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from adapters.errors import Unavailable
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome, Seen
from jobmanager.model.reports import MAX_PROGRESS_LENGTH, PROGRESS_NAME, merged_progress
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.host import Host
from rsl.errors import printable

FILE_NAME = "progress"

_END_BYTES = 64 << 10  # that are read at each end of a file
_SEARCHED_LENGTH = 400  # of a line, since a search can take the square of that
_LINE = re.compile(rf"\s*({PROGRESS_NAME})\s*=(.*)")


def sweep(link: Link, *, jobs: list[tuple[str, list[str], dict[str, str]]]) -> None:
    """Each job is its folder, its application's patterns, and the progress that is stored."""
    with suppress(Unavailable):
        disk = Host(link.assignment).disk
        for index, (folder, patterns, stored) in enumerate(jobs):
            values = read_progress(disk, Path(folder), patterns)
            if merged_progress(stored, values) != stored:
                link.send(Seen(index, progress=values))
    link.send(Outcome())


def read_progress(disk: Disk, folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pattern in patterns:
        for stream in ("stderr", "stdout"):
            ends = (line[-_SEARCHED_LENGTH:] for line in _lines(disk, folder / stream))
            for found in filter(None, map(re.compile(pattern).search, ends)):
                values |= {key: text for key, text in found.groupdict().items() if text is not None}
    for found in filter(None, map(_LINE.fullmatch, _lines(disk, folder / FILE_NAME))):
        values[found[1]] = found[2]
    return dict(merged_progress({}, _tidy(values)))


def _tidy(values: Mapping[str, str]) -> dict[str, str]:
    return {
        name: printable(text.strip()[:MAX_PROGRESS_LENGTH])[:MAX_PROGRESS_LENGTH]
        for name, text in values.items()
        if re.fullmatch(PROGRESS_NAME, name)
    }


def _lines(disk: Disk, path: Path) -> Iterator[str]:
    """The whole lines near its start and its end. A progress bar ends its lines with CR."""
    if not (entry := disk.entry(path)) or not entry.is_file:
        return
    is_short = entry.size <= 2 * _END_BYTES
    for offset in [0] if is_short else [0, entry.size - _END_BYTES]:
        with suppress(OSError):
            data = next(disk.read(path, offset), b"")[: 2 * _END_BYTES if is_short else _END_BYTES]
            lines = re.split("[\r\n]", os.fsdecode(data).removeprefix("\ufeff"))
            yield from lines[bool(offset) : -1]
