"""The files of the host where a job runs. An error with a file is an `OSError`.

Transfers use `gass.storage.Storage`, which works on URLs. This interface works on paths, and adds
what a job's own folder needs: links, permissions, appending and removal.
"""

import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from adapters.commands import Command, LocalShell
from gass.files import CHUNK_BYTES, atomic_write
from gass.schemes.local import LocalStorage
from gass.storage import Storage

COPY_SECONDS = 86400.0  # the time-out of a script that copies files of any size


class DiskEntry(NamedTuple):
    """The status of a file or folder."""

    mode: int
    size: int
    modified: float
    changed: float = 0  # No program can set this time. SFTP does not report it.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)


class Disk(Protocol):
    """The file operations on one host. Over SSH, any method can also raise `Unavailable`."""

    def entry(self, path: Path) -> DiskEntry | None:
        """Return the status of what a path leads to, or None if nothing is found."""

    def can_access(self, path: Path, access: int) -> bool:
        """Test access as `os.access` does. Return True if the result is uncertain."""

    def names(self, folder: Path) -> list[str]: ...

    def entries(self, folder: Path) -> dict[str, DiskEntry]:
        """Return the status of each name in a folder, without following links."""

    def real_path(self, path: Path) -> Path:
        """Return the path with its links resolved. The file need not exist."""

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]: ...

    def reader(self, path: Path) -> BinaryIO:
        """Open a file for reading. It stays readable if it is removed."""

    def storage(self) -> Storage:
        """Return this disk as a storage for transfers."""

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        """Write a file atomically. Without `mode`, it keeps the mode of the file it replaces."""

    def append(self, path: Path, chunks: Iterable[bytes]) -> None:
        """Add chunks to a file. Each is written before the next is taken."""

    def make_folder(self, path: Path) -> None:
        """Make a folder that only the account can use, unless it exists."""

    def set_modified(self, path: Path, time: float) -> None: ...

    def remove(self, path: Path) -> None:
        """Remove a file, if it exists."""

    def remove_if_empty(self, folder: Path) -> bool:
        """Remove a folder atomically if it is empty. Return True if it is gone."""

    def remove_tree(self, top: Path) -> None:
        """Remove as much as possible of a folder and its contents."""

    def run(self, script: str, *arguments: str | Path, seconds: float = ...) -> str:
        """Run a script whose arguments start at `$0`, and return its output."""

    def write_text(self, path: Path, text: str, mode: int) -> None:
        """Write a text file of gramway's own atomically."""
        self.write(path, [os.fsencode(text)], mode)

    def make_folders(self, paths: Collection[Path]) -> None:
        """Make each folder that does not exist. A folder comes after its parent."""
        for path in (path for path in paths if not self.entry(path)):
            self.make_folder(path)

    def remove_each(self, files: Collection[Path], folders: Collection[Path]) -> None:
        """Remove the files, and then in order the folders that are empty. Ignore all errors."""
        for remove, paths in [(self.remove, files), (self.remove_if_empty, folders)]:
            for path in paths:
                with suppress(OSError):
                    remove(path)

    def remove_trees(self, tops: Collection[Path]) -> None:
        for top in tops:
            self.remove_tree(top)

    def cached(self) -> AbstractContextManager[None]:
        """Let a slow disk reuse its answers in this block and thread, until it changes a file."""
        return nullcontext()

    def clear_cache(self) -> None:
        """Make the next questions in a `cached` block go to the disk again."""
        return

    def preload_folders(self, folders: Iterable[Path]) -> None:
        """In a `cached` block, let a slow disk list these folders at the same time."""
        return

    def preload_files(self, files: Iterable[Path]) -> None:
        """In a `cached` block, let a slow disk read these small files for `reader` at one time."""
        return

    def size(self, path: Path) -> int:
        return entry.size if (entry := self.entry(path)) else 0

    def first_chunk(self, path: Path, offset: int = 0) -> bytes:
        return next(self.read(path, offset), b"")

    def names_if_any(self, folder: Path) -> list[str]:
        """Return the names in a folder, or none if it cannot be listed."""
        with suppress(OSError):
            return self.names(folder)
        return []


def _entry(status: os.stat_result) -> DiskEntry:
    return DiskEntry(status.st_mode, status.st_size, status.st_mtime, status.st_ctime)


class LocalDisk(Disk):
    """The files of this host. `writer` goes into the names of partial files."""

    def __init__(self, writer: object) -> None:
        self._writer = writer

    def entry(self, path: Path) -> DiskEntry | None:
        with suppress(OSError, ValueError):
            return _entry(path.stat())
        return None

    def can_access(self, path: Path, access: int) -> bool:
        return os.access(path, access)

    def names(self, folder: Path) -> list[str]:
        return os.listdir(folder)

    def entries(self, folder: Path) -> dict[str, DiskEntry]:
        entries = {}
        for name in self.names(folder):
            with suppress(FileNotFoundError):
                entries[name] = _entry((folder / name).lstat())
        return entries

    def real_path(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]:
        with path.open("rb") as file:
            if offset:
                file.seek(offset)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def reader(self, path: Path) -> BinaryIO:
        return path.open("rb", buffering=0)

    def storage(self) -> Storage:
        return LocalStorage()

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        with atomic_write(path, self._writer, mode) as file:
            file.writelines(chunks)

    def append(self, path: Path, chunks: Iterable[bytes]) -> None:
        with path.open("ab") as file:
            for chunk in chunks:
                file.write(chunk)
                file.flush()

    def make_folder(self, path: Path) -> None:
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise OSError(f"someone else has taken the name {path.name}")

    def run(self, script: str, *arguments: str | Path, seconds: float = COPY_SECONDS) -> str:
        reply = LocalShell().run(Command(["/bin/sh", "-c", script, *arguments]), seconds)
        if reply.status:
            raise OSError(reply.complaint)
        return reply.stdout

    def set_modified(self, path: Path, time: float) -> None:
        os.utime(path, (time, time))

    def remove(self, path: Path) -> None:
        path.unlink(missing_ok=True)

    def remove_if_empty(self, folder: Path) -> bool:
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
                raise
            return error.errno == errno.ENOENT
        return True

    def remove_tree(self, top: Path) -> None:
        with suppress(OSError):
            if top.is_symlink() or top.lstat().st_uid != os.getuid():
                return
            shutil.rmtree(top, ignore_errors=True)
            if top.exists():  # The job has made some folders read-only.
                top.chmod(stat.S_IRWXU)
                for parent, folders, _ in os.walk(top):
                    for folder in (Path(parent, name) for name in folders):
                        if not folder.is_symlink():
                            folder.chmod(stat.S_IRWXU)
                shutil.rmtree(top, ignore_errors=True)
