"""The files of the host where a job runs. A file's own faults are `OSError`s."""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from gass.files import atomic_write
from gass.http import CHUNK_BYTES
from gass.local import LocalStorage
from gass.storage import Storage


class Entry(NamedTuple):
    mode: int
    size: int
    modified: float
    changed: float = 0  # no program can set this time; SFTP does not give it

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


class Reader(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = 0, /) -> object: ...
    def tell(self) -> int: ...
    def close(self) -> None: ...


class Disk(Protocol):
    """On another host, any method can also raise `Unavailable`."""

    def entry(self, path: Path) -> Entry | None:
        """What the path leads to, or None if we can find nothing there."""

    def may(self, path: Path, access: int) -> bool:
        """As `os.access`. In doubt it says yes."""

    def names(self, folder: Path) -> list[str]: ...

    def entries(self, folder: Path) -> dict[str, Entry]:
        """Links are not followed."""

    def real_path(self, path: Path) -> Path:
        """With no link in it. The file need not exist."""

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]: ...

    def reader(self, path: Path) -> Reader:
        """It goes on working though the file is removed."""

    def storage(self) -> Storage:
        """For staging."""

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        """It appears under its name only when whole. With no `mode`, it keeps that of the old."""

    def appending(self, path: Path) -> AbstractContextManager[Callable[[bytes], None]]: ...

    def make_folder(self, path: Path) -> None:
        """One that is ours alone. It may be there already."""

    def set_modified(self, path: Path, time: float) -> None: ...

    def remove(self, path: Path) -> None:
        """It may be gone already."""

    def remove_if_empty(self, folder: Path) -> bool:
        """In one step. Returns whether the folder is gone."""

    def remove_tree(self, top: Path) -> None:
        """As far as we can."""


class LocalDisk:
    def __init__(self, writer: object) -> None:
        self._writer = writer

    def entry(self, path: Path) -> Entry | None:
        with suppress(OSError, ValueError):
            status = path.stat()
            return Entry(status.st_mode, status.st_size, status.st_mtime, status.st_ctime)
        return None

    def may(self, path: Path, access: int) -> bool:
        return os.access(path, access)

    def names(self, folder: Path) -> list[str]:
        return os.listdir(folder)

    def entries(self, folder: Path) -> dict[str, Entry]:
        entries = {}
        for name in self.names(folder):
            with suppress(FileNotFoundError):
                status = (folder / name).lstat()
                entries[name] = Entry(
                    status.st_mode, status.st_size, status.st_mtime, status.st_ctime
                )
        return entries

    def real_path(self, path: Path) -> Path:
        return Path(os.path.realpath(path))

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]:
        with path.open("rb") as file:
            if offset:
                file.seek(offset)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def reader(self, path: Path) -> Reader:
        return path.open("rb", buffering=0)

    def storage(self) -> Storage:
        return LocalStorage()

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        with atomic_write(path, self._writer, mode) as file:
            file.writelines(chunks)

    @contextmanager
    def appending(self, path: Path) -> Iterator[Callable[[bytes], None]]:
        with path.open("ab") as file:

            def append(chunk: bytes) -> None:
                file.write(chunk)
                file.flush()

            yield append

    def make_folder(self, path: Path) -> None:
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
            raise OSError(f"someone else has taken the name {path.name}")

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
            if top.exists():  # the job has made some folders read-only
                top.chmod(stat.S_IRWXU)
                for parent, folders, _ in os.walk(top):
                    for folder in (Path(parent, name) for name in folders):
                        if not folder.is_symlink():
                            folder.chmod(stat.S_IRWXU)
                shutil.rmtree(top, ignore_errors=True)
