"""The measuring and trimming of jobs' kept stdout and stderr, when the disk is nearly full."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from jobmanager.link import Link
from jobmanager.model.protocol import Observation, Outcome
from jobmanager.workspace.layout import Workspace

STREAMS = ("stdout", "stderr")

_RECORD_BYTES = 1 << 16


def reserve_of(disk_bytes: int, megabytes: int) -> int:
    """Return the bytes that are to stay free on a disk of this size."""
    return min(megabytes << 20, disk_bytes // 20)


def measure(link: Link, *, jobs: list[str]) -> None:
    """Report the sizes of each job's streams. `jobs` lists the jobs' folders."""
    for index, folder in enumerate(map(Path, jobs)):
        with suppress(OSError):
            stdout, stderr = (sum(_files_of(folder, stream).values()) for stream in STREAMS)
            has_lost = _has_lost_output(folder)
            link.send(Observation(index, stream_sizes=(stdout, stderr), has_lost_output=has_lost))
    link.send(Outcome())


def trim(workspace: Workspace, stream: str) -> None:
    """Cut the end off a stream that has filled the disk, so that the reserve is free again.

    The first half always stays, since the disk may be full for another reason too.
    """
    with suppress(OSError):
        disk, sizes = shutil.disk_usage(workspace.folder), _files_of(workspace.folder, stream)
        reserve = reserve_of(disk.total, workspace.assignment.reserve_megabytes)
        shortfall = reserve * 5 // 4 - disk.free
        for path, size in sorted(sizes.items(), key=lambda pair: -pair[1]):
            if (cut := min(shortfall, size // 2)) > 0:
                os.truncate(path, size - cut)
                shortfall -= cut


def _files_of(folder: Path, stream: str) -> dict[Path, int]:
    """Return the sizes of the stream's file, and of the parts that processes or workers write."""
    paths: Iterator[Path] = (
        path for path in folder.iterdir() if re.fullmatch(rf"{stream}[.0-9]*", path.name)
    )
    paths = chain(paths, folder.glob(f"*/[0-9]*.{stream}"))
    return {path: path.stat().st_size for path in paths if not path.is_symlink()}


def _has_lost_output(folder: Path) -> bool:
    with suppress(OSError), open(os.open(folder / "record", os.O_NONBLOCK), "rb") as record:
        return b"\nunwritten\n" in (record.read(_RECORD_BYTES) or b"")
    return False
