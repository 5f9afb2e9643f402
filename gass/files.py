"""Atomic writes and file modes. A file appears under its name only when it is complete."""

import errno
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

CHUNK_BYTES = 1 << 18
MAX_DEPTH = 64  # of the folders that a transfer follows

_IN_CACHE = re.compile(r"/v1/(content/[0-9a-f]{64}|jobs/[0-9]+/[0-9a-f]{16}/[^/]+)$")


def partial_name(path: Path | str, writer: object) -> str:
    """Return the temporary name under which a file is written.

    It is always the same for one writer, so a file that a crash left behind can be found.
    """
    digest = hashlib.sha256(os.fsencode(f"{writer}/{path}")).hexdigest()
    return f".gramway-{digest[:16]}.part"


def is_partial(name: str) -> bool:
    return name.startswith(".gramway-") and name.endswith(".part")


def with_execute_bits(mode: int) -> int:
    """Return the mode with execute permission for the owner and for all who may read."""
    return mode | stat.S_IXUSR | (mode & 0o044) >> 2


def try_chmod(file: int | str, mode: int) -> None:
    """Set the mode of a path or an open file. Ignore a file system that refuses, as FAT does."""
    try:
        os.chmod(file, mode)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):
            raise


def make_executable(file: BinaryIO) -> None:
    if stat.S_ISREG(mode := os.fstat(file.fileno()).st_mode):
        try_chmod(file.fileno(), with_execute_bits(stat.S_IMODE(mode)))


def can_make_files_in(folder: Path) -> bool:
    """Return True if the folder is writable, or could be made."""
    nearest = next(filter(os.path.lexists, [folder, *folder.parents]))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)


def remove_cache_link(path: Path) -> None:
    """Remove a link into the cache, since a write through it would change other jobs' files."""
    if path.is_symlink() and _IN_CACHE.search(os.path.realpath(path)):
        path.unlink(missing_ok=True)


@contextmanager
def atomic_write(
    path: Path,
    writer: object,
    mode: int | None = None,
    rename: Callable[[str, str], None] = os.replace,
) -> Iterator[BinaryIO]:
    """Open a file for atomic replacement, by default with its old mode.

    Devices and pipes are written directly.
    """
    is_link = os.path.islink(path)
    remove_cache_link(path)
    old = os.stat(path).st_mode if os.path.exists(path) else None
    if old is not None and stat.S_ISDIR(old):
        raise IsADirectoryError(errno.EISDIR, "the path is a folder; name a file", str(path))
    if old is not None and not stat.S_ISREG(old):
        with path.open("wb") as device:
            yield device
        return
    target = os.path.realpath(path) if is_link else os.fspath(path)
    partial = os.path.join(os.path.dirname(target), partial_name(path, writer))
    Path(partial).unlink(missing_ok=True)
    try:
        old_mode = None if old is None else stat.S_IMODE(old)
        with _create(partial, old_mode if mode is None else mode, path) as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            elif old_mode is not None:
                try_chmod(file.fileno(), old_mode)
            yield file
        rename(partial, target)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _create(partial: str, mode: int | None, final_path: Path) -> BinaryIO:
    """Create a partial file. Errors name `final_path`.

    The mode is set at creation, since anyone who opens the file before a chmod can keep reading.
    """
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return open(os.open(partial, flags, 0o666 if mode is None else mode), "wb")
    except OSError as error:
        error.filename = str(final_path)
        raise
