"""Writing a file so that it appears under its name only when whole."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def partial_name(path: Path, writer: object) -> Path:
    """The same for the same writer, so that what a crash leaves behind can be found again."""
    digest = hashlib.sha256(os.fsencode(f"{writer}/{path.name}")).hexdigest()
    return Path(os.path.realpath(path)).parent / f".gramway-{digest[:16]}.part"


@contextmanager
def whole_file(path: Path, writer: object) -> Iterator[BinaryIO]:
    """Replace a file, keeping its mode. Devices and pipes are written as they are."""
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file", str(path))
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
        return
    partial = partial_name(path, writer)
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
        partial.replace(os.path.realpath(path))
    finally:
        partial.unlink(missing_ok=True)
