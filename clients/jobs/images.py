"""The sending of a container's image from this machine."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

from clients.jobs.requests import local_url
from clients.state import make_state_folder
from gass.files import atomic_write
from gram.containers import PACKED_SUFFIX
from gram.errors import Code, GramError
from rsl.tree import Text


def local_image_url(path: Path) -> Text:
    """Return the URL of a local image. A folder is packed, so that its links stay links."""
    if not path.exists():
        raise GramError(
            Code.STAGING_IN,
            f"the image {path} was not found on this machine; for one in a registry write "
            "docker://NAME, and for one at the site give its absolute path",
        )
    try:
        return local_url(str(_packed(path.resolve()) if path.is_dir() else path))
    except OSError as error:
        message = f"cannot pack the image {path}: {error.filename or path}: {error.strerror}"
        raise GramError(Code.STAGING_IN, f"{message}; check its permissions") from None


def _packed(folder: Path) -> Path:
    """Return the folder as a tar file. That stays the same file until the folder changes."""
    name, version = _digest([os.fsencode(folder)]), _digest(_stamps(folder))
    archive = make_state_folder("images") / f"{name}-{version}{PACKED_SUFFIX}"
    if not archive.exists():
        for older in archive.parent.glob(f"{name}-*"):
            older.unlink(missing_ok=True)
        with (
            atomic_write(archive, os.getpid(), 0o600) as file,
            tarfile.open(None, "w|", file) as tar,
        ):
            tar.add(folder, ".", filter=lambda member: None if member.isdev() else member)
    return archive


def _stamps(folder: Path) -> Iterator[bytes]:
    for parent, folders, files in os.walk(folder):
        folders.sort()
        for path in (os.path.join(parent, name) for name in sorted([*folders, *files])):
            status = os.lstat(path)
            yield ascii([path, status.st_ino, status.st_size, status.st_ctime_ns]).encode()


def _digest(parts: Iterator[bytes] | list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
