"""The `file` scheme: the files of this host."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from gass import storage
from gass.errors import TransferError
from gass.files import CHUNK_BYTES, remove_cache_link, try_chmod
from gass.storage import Entry, FileStat, FileSystem
from gram.locations import Url, parent_of

STDIN, STDOUT = "/dev/stdin", "/dev/stdout"
TICK_SECONDS = 0.02  # the resolution of the kernel's file times

_STREAMS = {STDIN: 0, STDOUT: 1}  # Opening these by name would truncate or rewind a file.


class LocalStorage(FileSystem):
    def stat(self, url: Url) -> FileStat:
        return FileStat(is_stream=True) if url.path in _STREAMS else status_of(Path(url.path))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with _open(url, "rb") as file:
            # A process that a job has left behind may write faster than the file is sent.
            left = (os.fstat(file.fileno()).st_size or 1 << 62) - offset
            if offset:
                file.seek(offset)
            while left > 0 and (chunk := file.read1(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk

    def list(self, folder: Url) -> dict[str, FileStat]:
        return listing_of(Path(folder.path))

    def make_folder(self, folder: Url) -> None:
        Path(folder.path).mkdir(exist_ok=True)

    def _upload(self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int) -> None:
        remove_cache_link(Path(url.path))
        super()._upload(url, chunks, entry, offset)

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        path = Path(url.path)
        with suppress(FileNotFoundError):
            if not offset and not self.stat(url).is_stream:
                path.unlink()
        with _open(url, "ab" if os.path.lexists(path) else "xb", mode) as file:
            if mode is not None:
                try_chmod(file.fileno(), mode)
            for chunk in chunks:
                file.write(chunk)
                file.flush()

    def _change_mode(self, url: Url, mode: int) -> None:
        try_chmod(url.path, mode)

    def _may_rename(self, partial: Url) -> bool:
        return True

    def _rename(self, old: Url, new: Url) -> None:
        os.replace(old.path, new.path)

    def _remove(self, url: Url) -> None:
        os.unlink(url.path)

    def _resolved(self, url: Url) -> Url:
        return url.with_path(os.path.realpath(url.path)) if os.path.islink(url.path) else url

    def _check_inside(self, url: Url, folder: Url) -> None:
        """Raise if the path is a link that leaves the folder. Its parents are already checked."""
        remove_cache_link(Path(url.path))
        path = url.path.rstrip("/")
        if os.path.islink(path):
            check_link(url, Path(os.path.realpath(path)), Path(os.path.realpath(folder.path)))


def _open(url: Url, open_mode: str, mode: int | None = None) -> BufferedIOBase:
    """Open a file. A new file never has more permissions than `mode`, even if chmod is refused."""
    opener = partial(os.open, mode=0o666 if mode is None else mode)
    file = os.dup(_STREAMS[url.path]) if url.path in _STREAMS else url.path
    return cast(BufferedIOBase, open(file, open_mode, opener=opener))


def check_link(link: Url, leads_to: Path, folder: Path) -> None:
    if not leads_to.is_relative_to(folder):
        raise TransferError(
            f"{link.name} in {parent_of(link)} is a link that leads out of the folder; remove it"
        )


def status_of(path: Path) -> FileStat:
    info = path.stat()
    fields = info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
    is_coarse = not info.st_ctime_ns % 10**9  # true on FAT and some network file systems
    version, tick = "-".join(f"{field:x}" for field in fields), 2.0 if is_coarse else TICK_SECONDS
    status = storage.status_from(info.st_mode, info.st_size, info.st_mtime, version, tick)
    if stat.S_ISREG(info.st_mode) and not info.st_size and _has_content(path):  # as in /proc
        return replace(status, size=None, version="")
    return status


def _has_content(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return bool(file.read(1))
    return False


def listing_of(folder: Path) -> dict[str, FileStat]:
    """Return a folder's entries. Follow links, but leave out broken links and loops."""
    statuses: dict[str, FileStat] = {}
    ancestors = {os.path.realpath(path) for path in (folder, *folder.parents)}
    with os.scandir(folder) as entries:
        for entry in entries:
            if len(statuses) >= storage.MAX_FILES:
                raise storage.too_many_files()
            if entry.is_symlink() and os.path.realpath(entry) in ancestors:
                continue
            if status := storage.listed_status(partial(status_of, Path(entry))):
                statuses[entry.name] = status
    return statuses
