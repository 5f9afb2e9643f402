"""The space that jobs' stdout and stderr take in their folders, when the disk is nearly full."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from jobmanager.link import Link
from jobmanager.protocol import Outcome, Seen

_NAME = re.compile(r"std(out|err)(\.[0-9.]+)?")  # with the parts of single processes
_RECORD_BYTES = 1 << 16


def reserve_of(disk_bytes: int, megabytes: int) -> int:
    """Return the bytes that are to stay free on a disk of this size."""
    return min(megabytes << 20, disk_bytes // 20)


def measure(link: Link, *, jobs: list[str]) -> None:
    """Each job is given by its folder."""
    for index, folder in enumerate(map(Path, jobs)):
        with suppress(OSError):
            size = sum(_sizes(folder).values())
            link.send(Seen(index, output_bytes=size, has_lost_output=_has_lost_output(folder)))
    link.send(Outcome())


def trim(folder: Path, reserve_megabytes: int) -> None:
    """Cut the end off a stopped job's output, so that the disk has more than its reserve again.

    The first half of each file always stays, since the disk may be full for another reason.
    """
    with suppress(OSError):
        disk = shutil.disk_usage(folder)
        lacking = reserve_of(disk.total, reserve_megabytes) * 3 // 2 - disk.free
        for path, size in sorted(_sizes(folder).items(), key=lambda each: -each[1]):
            if (cut := min(lacking, size // 2)) > 0:
                os.truncate(path, size - cut)
                lacking -= cut


def _sizes(folder: Path) -> dict[Path, int]:
    paths = (path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    return {path: path.stat().st_size for path in paths if not path.is_symlink()}


def _has_lost_output(folder: Path) -> bool:
    with suppress(OSError), open(os.open(folder / "record", os.O_NONBLOCK), "rb") as record:
        return b"\nunwritten\n" in (record.read(_RECORD_BYTES) or b"")
    return False
