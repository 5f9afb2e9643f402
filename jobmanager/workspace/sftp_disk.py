"""The files of a host that is reached by SSH. It is imported late, since paramiko is slow."""

import errno
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import paramiko

from adapters.commands import Command
from adapters.errors import Misconfigured, Unavailable
from adapters.ssh import KeeperConnection, SshShell
from gass.files import partial_name
from gass.http import CHUNK_BYTES
from gass.schemes.sftp import SftpStorage
from gass.storage import Storage
from gram.locations import Url
from jobmanager.workspace.disk import Disk, DiskEntry

_MODE_BITS = {os.R_OK: 0o444, os.W_OK: 0o222, os.X_OK: 0o111}
_LONG_SECONDS = 600.0  # for removing a tree

_MAKE_FOLDER = """\
mkdir -m 700 -- "$0" 2>&1 >/dev/null || [ -d "$0" ] || exit
[ -O "$0" ] && [ ! -L "$0" ] || { echo "someone else has taken the name" >&2; exit 1; }"""
_REMOVE_TREE = """\
[ -O "$0" ] && [ ! -L "$0" ] || exit 0
rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }"""


class SftpDisk(Disk):
    def __init__(self, shell: SshShell, writer: object) -> None:
        self._shell, self._writer = shell, writer
        self._threads = threading.local()  # A client serves one thread at a time.

    @property
    def _sftp(self) -> Any:
        """This thread's client. It is untyped, since paramiko's stubs lack paths as bytes."""
        channel: KeeperConnection | None = getattr(self._threads, "channel", None)
        if channel is None or channel.is_lost:
            channel = self._shell.sftp()
            self._threads.client = _client(channel)
            self._threads.channel = channel
        return self._threads.client

    def entry(self, path: Path) -> DiskEntry | None:
        with suppress(OSError):
            status = self._sftp.stat(bytes(path))
            return DiskEntry(status.st_mode, status.st_size, status.st_mtime)
        return None

    def can_access(self, path: Path, access: int) -> bool:
        entry = self.entry(path)
        required_bits = (bits for kind, bits in _MODE_BITS.items() if access & kind)
        return entry is not None and all(entry.mode & bits for bits in required_bits)

    def names(self, folder: Path) -> list[str]:
        return list(self._sftp.listdir(bytes(folder)))

    def entries(self, folder: Path) -> dict[str, DiskEntry]:
        try:
            statuses = self._sftp.listdir_attr(bytes(folder))
        except UnicodeDecodeError:
            raise OSError("a file name on the service's host is not UTF-8") from None
        return {
            item.filename: DiskEntry(item.st_mode, item.st_size, item.st_mtime) for item in statuses
        }

    def real_path(self, path: Path) -> Path:
        try:
            return Path(self._sftp.normalize(bytes(path)))
        except UnicodeDecodeError:
            raise OSError("a file name on the service's host is not UTF-8") from None

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]:
        with self._sftp.open(bytes(path), "rb", bufsize=0) as file:
            remaining = file.stat().st_size - offset  # A job may write faster than this reads.
            file.seek(offset)
            while remaining > 0 and (chunk := file.read(min(remaining, CHUNK_BYTES))):
                remaining -= len(chunk)
                yield chunk

    def reader(self, path: Path) -> BinaryIO:
        file: BinaryIO = self._sftp.open(bytes(path), "rb", bufsize=0)
        return file

    def storage(self) -> Storage:
        return _SharedSftpStorage(self._shell)

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        sftp, old = self._sftp, self.entry(path)
        if old and old.is_folder:
            raise IsADirectoryError(errno.EISDIR, "the path is a folder; name a file")
        if old and not old.is_file:
            self.append(path, chunks)
            return
        partial = bytes(path.parent / partial_name(path, self._writer))
        try:
            with sftp.open(partial, "wb", bufsize=0) as file:
                if mode := mode or (old and stat.S_IMODE(old.mode)):
                    file.chmod(mode)
                file.writelines(chunks)
            sftp.posix_rename(partial, bytes(path))
        except BaseException:
            with suppress(OSError, Unavailable):
                sftp.remove(partial)
            raise

    def append(self, path: Path, chunks: Iterable[bytes]) -> None:
        with self._sftp.open(bytes(path), "ab", bufsize=0) as file:
            file.writelines(chunks)

    def make_folder(self, path: Path) -> None:
        with suppress(OSError):
            self._sftp.mkdir(bytes(path), 0o700)
            return
        # SFTP reports neither why that failed nor which user is logged in.
        reply = self._shell.run(Command(["/bin/sh", "-c", _MAKE_FOLDER, path]), _LONG_SECONDS)
        if reply.status:
            raise OSError(reply.complaint)

    def set_modified(self, path: Path, time: float) -> None:
        self._sftp.utime(bytes(path), (time, time))

    def remove(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self._sftp.remove(bytes(path))

    def remove_if_empty(self, folder: Path) -> bool:
        try:
            self._sftp.rmdir(bytes(folder))
        except FileNotFoundError:
            pass
        except OSError:
            if not self.names(folder):  # SFTP has no error code for "not empty".
                raise
            return False
        return True

    def remove_tree(self, top: Path) -> None:
        self._shell.run(Command(["/bin/sh", "-c", _REMOVE_TREE, top]), _LONG_SECONDS)


class _SharedSftpStorage(SftpStorage):
    """An SFTP storage on a channel of the account's shared SSH connection."""

    def __init__(self, shell: SshShell) -> None:
        super().__init__()
        self._shell = shell

    def _connect(self, url: Url) -> paramiko.SFTPClient:
        return _client(self._shell.sftp())

    def close(self) -> None:
        if self._client:
            self._client.close()


def _client(channel: KeeperConnection) -> paramiko.SFTPClient:
    try:
        return paramiko.SFTPClient(channel)  # type: ignore[arg-type]
    except (paramiko.SSHException, paramiko.SFTPError):
        hint = "make sure that the account's login there prints nothing"
        raise Misconfigured(f"SFTP to {channel.get_name()} is garbled; {hint}") from None
