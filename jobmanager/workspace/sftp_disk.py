"""The files of a host that is reached by SSH. It is imported late, since paramiko is slow.

Each request costs a round trip, which may take 100 ms. So a shell command is used where it replaces
several requests, and inside `cached` nothing is asked twice.
"""

import errno
import io
import os
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import paramiko

from adapters.commands import Command
from adapters.errors import Unavailable
from adapters.ssh.shell import KeeperConnection, SshShell
from adapters.units import batches
from gass.files import partial_name
from gass.schemes import sftp_requests
from gass.schemes.sftp import SftpStorage
from gass.storage import Storage
from gram.locations import Url
from jobmanager.workspace.disk import Disk, DiskEntry

T = TypeVar("T")

_MODE_BITS = {os.R_OK: 0o444, os.W_OK: 0o222, os.X_OK: 0o111}
_LONG_SECONDS = 600.0  # for removing a tree
_FIRST_CHUNK_BYTES = 32 << 10
_THREADS = 16
_PATHS_PER_COMMAND = 500
_MAX_TEXT_BYTES = 1 << 20

_MAKE_FOLDER = """\
mkdir -m 700 -- "$0" 2>&1 >/dev/null || [ -d "$0" ] || exit
[ -O "$0" ] && [ ! -L "$0" ] || { echo "someone else has taken the name" >&2; exit 1; }"""
_REMOVE_TREE = """\
[ -O "$0" ] && [ ! -L "$0" ] || exit 0
rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }"""
_WRITE_TEXT = """\
[ ! -d "$0" ] || { echo "the path is a folder; name a file" >&2; exit 1; }
umask 077; cat >"$1" && chmod "$2" "$1" && mv -f -- "$1" "$0" || { rm -f -- "$1"; exit 1; }"""


@dataclass
class _Cache:
    entries: dict[Path, DiskEntry | None] = field(default_factory=dict)
    listings: dict[Path, dict[str, DiskEntry]] = field(default_factory=dict)
    contents: dict[Path, bytes] = field(default_factory=dict)
    first_chunks: dict[tuple[Path, int], bytes] = field(default_factory=dict)


class _ThreadState(threading.local):
    channel: KeeperConnection | None = None
    client: Any = None
    cache: _Cache | None = None


class SftpDisk(Disk):
    def __init__(self, shell: SshShell, writer: object) -> None:
        self._shell, self._writer = shell, writer
        self._thread = _ThreadState()  # A client serves one thread at a time.

    @property
    def _sftp(self) -> Any:
        """This thread's client. It is untyped, since paramiko's stubs lack paths as bytes."""
        if self._thread.channel is None or self._thread.channel.is_lost:
            channel = self._shell.sftp()
            self._thread.client, self._thread.channel = _client(channel), channel
        return self._thread.client

    # Saving round trips

    @property
    def _cache(self) -> _Cache:
        return self._thread.cache or _Cache()

    @contextmanager
    def cached(self) -> Iterator[None]:
        self._thread.cache = _Cache()
        try:
            yield
        finally:
            self._thread.cache = None

    def clear_cache(self) -> None:
        self._thread.cache = self._thread.cache and _Cache()

    def preload_folders(self, folders: Iterable[Path]) -> None:
        if cache := self._thread.cache:
            missing = [folder for folder in folders if folder not in cache.listings]
            cache.listings |= self._in_parallel(self.entries, missing)

    def preload_files(self, files: Iterable[Path]) -> None:
        if cache := self._thread.cache:
            cache.contents = self._in_parallel(lambda file: b"".join(self.read(file)), list(files))

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS)

    def _in_parallel(self, load: Callable[[Path], T], paths: list[Path]) -> dict[Path, T]:
        """Load what can be loaded. The caller meets each error again when it needs that path."""
        loaded = {}
        for path, future in [(path, self._pool.submit(load, path)) for path in paths]:
            with suppress(OSError):
                loaded[path] = future.result()
        return loaded

    # Reading

    def entry(self, path: Path) -> DiskEntry | None:
        cache = self._cache
        if (listing := cache.listings.get(path.parent)) is not None and path.name != "..":
            listed = listing.get(path.name)
            if not (listed and listed.is_link):
                return listed
        if path not in cache.entries:
            try:
                cache.entries[path] = _entry(self._sftp.stat(bytes(path)))
            except OSError:
                cache.entries[path] = None
        return cache.entries[path]

    def can_access(self, path: Path, access: int) -> bool:
        entry = self.entry(path)
        required_bits = (bits for kind, bits in _MODE_BITS.items() if access & kind)
        return entry is not None and all(entry.mode & bits for bits in required_bits)

    def names(self, folder: Path) -> list[str]:
        return list(self.entries(folder))

    def entries(self, folder: Path) -> dict[str, DiskEntry]:
        listings = self._cache.listings
        if folder not in listings:
            listed = sftp_requests.list_folder(self._sftp, bytes(folder))
            listings[folder] = {name: _entry(status) for name, status in listed.items()}
        return listings[folder]

    def real_path(self, path: Path) -> Path:
        return Path(sftp_requests.real_path(self._sftp, bytes(path)))

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]:
        if path.parent in self._cache.listings:
            if not (entry := self.entry(path)):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
            if entry.is_file and not entry.size:
                return
        with _SftpFile(self._sftp, path) as file:
            yield from file.chunks_from(offset)

    def first_chunk(self, path: Path, offset: int = 0) -> bytes:
        starts = self._cache.first_chunks
        if (path, offset) not in starts:
            with _SftpFile(self._sftp, path) as file:
                starts[path, offset] = next(file.chunks_from(offset, _FIRST_CHUNK_BYTES), b"")
        return starts[path, offset]

    def reader(self, path: Path) -> BinaryIO:
        if (content := self._cache.contents.get(path)) is not None:
            return io.BytesIO(content)
        return _SftpFile(self._sftp, path)  # type: ignore[return-value]

    def storage(self) -> Storage:
        return _SharedSftpStorage(self._shell)

    # Changing

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        self.clear_cache()
        sftp, old = self._sftp, self.entry(path)
        if old and old.is_folder:
            raise IsADirectoryError(errno.EISDIR, "the path is a folder; name a file")
        if old and not old.is_file:
            self.append(path, chunks)
            return
        partial, mode = bytes(self._partial(path)), mode or (old and stat.S_IMODE(old.mode))
        try:
            with sftp_requests.open_to_write(sftp, partial, empties=True, mode=mode) as handle:
                if mode:
                    sftp.chmod(partial, mode)
                sftp_requests.write_chunks(sftp, handle, chunks, 0)
            sftp.posix_rename(partial, bytes(path))
        except BaseException:
            with suppress(OSError, Unavailable):
                sftp.remove(partial)
            raise
        self.clear_cache()

    def write_text(self, path: Path, text: str, mode: int) -> None:
        if not text or "\0" in text or len(text) > _MAX_TEXT_BYTES:
            super().write_text(path, text, mode)
        else:
            self.run(_WRITE_TEXT, path, self._partial(path), f"{mode:o}", stdin=text)

    def _partial(self, path: Path) -> Path:
        return path.parent / partial_name(path, self._writer)

    def append(self, path: Path, chunks: Iterable[bytes]) -> None:
        self.clear_cache()
        with self._sftp.open(bytes(path), "ab", bufsize=0) as file:
            file.writelines(chunks)

    def make_folder(self, path: Path) -> None:
        self.clear_cache()
        with suppress(OSError):
            self._sftp.mkdir(bytes(path), 0o700)
            return
        self.run(_MAKE_FOLDER, path)  # SFTP reports neither why that failed nor who is logged in.

    def make_folders(self, paths: Collection[Path]) -> None:
        for batch in batches(list(paths), _PATHS_PER_COMMAND):
            self.run('mkdir -p -m 700 -- "$0" "$@"', *batch)

    def set_modified(self, path: Path, time: float) -> None:
        self.clear_cache()
        self._sftp.utime(bytes(path), (time, time))

    def remove(self, path: Path) -> None:
        self.clear_cache()
        with suppress(FileNotFoundError):
            self._sftp.remove(bytes(path))

    def remove_if_empty(self, folder: Path) -> bool:
        self.clear_cache()
        try:
            self._sftp.rmdir(bytes(folder))
        except FileNotFoundError:
            pass
        except OSError:
            if not self.names(folder):  # SFTP has no error code for "not empty".
                raise
            return False
        return True

    def remove_each(self, files: Collection[Path], folders: Collection[Path]) -> None:
        for command, paths in [("rm -f", files), ("rmdir", folders)]:
            for batch in batches(list(paths), _PATHS_PER_COMMAND):
                self.run(f'{command} -- "$0" "$@"; true', *batch)

    def remove_tree(self, top: Path) -> None:
        with suppress(OSError):
            self.run(_REMOVE_TREE, top)

    def remove_trees(self, tops: Collection[Path]) -> None:
        for batch in batches(list(tops), _PATHS_PER_COMMAND):
            self.run('rm -rf -- "$0" "$@"; true', *batch)

    def run(
        self, script: str, *arguments: str | Path, stdin: str = "", seconds: float = _LONG_SECONDS
    ) -> str:
        """Run a script whose arguments start at `$0`, and return its output. Raises `OSError`."""
        self.clear_cache()
        reply = self._shell.run(Command(["/bin/sh", "-c", script, *arguments], stdin), seconds)
        if reply.status:
            raise OSError(reply.complaint)
        return reply.stdout


class _SftpFile(io.RawIOBase):
    """A file that is open for reading. It requests data ahead of a reader that does not seek."""

    def __init__(self, sftp: Any, path: Path) -> None:
        self._sftp, self._handle = sftp, b""
        self._handle, self._size = sftp_requests.open_to_read(sftp, bytes(path))
        self._position, self._unread = 0, b""
        self._chunks: Iterator[bytes] | None = None

    def chunks_from(self, offset: int, length: int = 1 << 62) -> Iterator[bytes]:
        """Yield the bytes up to the last known size, since a job may write faster than this."""
        return sftp_requests.read_range(
            self._sftp, self._handle, offset, min(self._size, offset + length)
        )

    def read(self, size: int = -1) -> bytes:
        self._chunks = self._chunks or self.chunks_from(self._position)
        data = self._unread or next(self._chunks, b"")
        data, self._unread = (data, b"") if size < 0 else (data[:size], data[size:])
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._size = sftp_requests.size_of(self._sftp, self._handle)
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position, self._unread, self._chunks = starts[whence] + offset, b"", None
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if self._handle and not self.closed:
            with suppress(Unavailable):
                sftp_requests.close_unchanged(self._sftp, self._handle)
        super().close()


class _SharedSftpStorage(SftpStorage):
    """An SFTP storage on the session that the account's managers share."""

    def __init__(self, shell: SshShell) -> None:
        super().__init__()
        self._shell = shell

    def _connect(self, url: Url) -> paramiko.SFTPClient:
        return _client(self._shell.sftp())


def _client(channel: KeeperConnection) -> paramiko.SFTPClient:
    return paramiko.SFTPClient(channel)  # type: ignore[arg-type]


def _entry(status: Any) -> DiskEntry:
    return DiskEntry(status.st_mode, status.st_size, status.st_mtime)
