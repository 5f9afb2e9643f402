"""A cache of files that admins edit while a site runs, and safe ways to replace a file."""

import errno
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

# File times are coarse, so a file that changed this recently may change again with the same time.
_SETTLING_SECONDS = 1.0


class FileCache(Generic[T]):
    """A cache that parses each file once, and again whenever the file has changed."""

    def __init__(self, parse: Callable[[Path], T]) -> None:
        self._parse = parse
        self._parsed: dict[Path, tuple[object, T]] = {}

    def get(self, path: Path) -> T:
        status = path.stat()
        version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        cached = self._parsed.get(path)
        if cached and cached[0] == version:
            return cached[1]
        settled = abs(time.time() - status.st_ctime) > _SETTLING_SECONDS
        value = self._parse(path)
        if settled:
            self._parsed[path] = (version, value)
        return value


def write_private(path: Path, data: bytes) -> None:
    """Replace a file atomically with one that only its owner can read."""
    _replace(path, data, lambda _: None)


def write_durably(path: Path, data: bytes, new_mode: int = 0o644) -> None:
    """Replace a file atomically and sync it. An existing file keeps its mode and owner."""

    def finish(descriptor: int) -> None:
        old = path.stat() if path.exists() else None
        os.fchmod(descriptor, old.st_mode & 0o777 if old else new_mode)
        if old and os.geteuid() == 0:
            os.fchown(descriptor, old.st_uid, old.st_gid)
        os.fsync(descriptor)

    _replace(path, data, finish)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _replace(path: Path, data: bytes, finish: Callable[[int], None]) -> None:
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            finish(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise
