"""The files of a host that we reach by SSH. Importing paramiko is slow, so few import this."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import paramiko

from adapters.commands import Command
from adapters.errors import Misconfigured, Unavailable
from adapters.ssh import KeeperConnection, SshShell
from gass.files import partial_name
from gass.http import CHUNK_BYTES
from gass.sftp import SftpStorage
from gass.storage import Storage
from gram.locations import Url
from jobmanager.workspace.disk import Entry, Reader

_MODE_BITS = {os.R_OK: 0o444, os.W_OK: 0o222, os.X_OK: 0o111}
_LONG_SECONDS = 600.0  # for removing a tree

_MAKE_FOLDER = """\
mkdir -m 700 -- "$0" 2>&1 >/dev/null || [ -d "$0" ] || exit
[ -O "$0" ] && [ ! -L "$0" ] || { echo "someone else has taken the name" >&2; exit 1; }"""
_REMOVE_TREE = """\
[ -O "$0" ] && [ ! -L "$0" ] || exit 0
rm -rf -- "$0" || { chmod -R u+rwx -- "$0"; rm -rf -- "$0"; }"""


class SftpDisk:
    def __init__(self, shell: SshShell, writer: object) -> None:
        self._shell, self._writer = shell, writer
        self._threads = threading.local()  # a client serves one thread at a time

    @property
    def _sftp(self) -> Any:
        """Typed loosely, since paramiko takes paths as bytes, though its stubs say otherwise."""
        channel: KeeperConnection | None = getattr(self._threads, "channel", None)
        if channel is None or channel.is_lost:
            channel = self._shell.sftp()
            self._threads.client = _client(channel)
            self._threads.channel = channel
        return self._threads.client

    def entry(self, path: Path) -> Entry | None:
        with suppress(OSError):
            status = self._sftp.stat(bytes(path))
            return Entry(status.st_mode, status.st_size, status.st_mtime)
        return None

    def may(self, path: Path, access: int) -> bool:
        entry = self.entry(path)
        wanted = (bits for kind, bits in _MODE_BITS.items() if access & kind)
        return entry is not None and all(entry.mode & bits for bits in wanted)

    def names(self, folder: Path) -> list[str]:
        return list(self._sftp.listdir(bytes(folder)))

    def entries(self, folder: Path) -> dict[str, Entry]:
        try:
            found = self._sftp.listdir_attr(bytes(folder))
        except UnicodeDecodeError:
            raise OSError("a name there is not UTF-8") from None
        return {each.filename: Entry(each.st_mode, each.st_size, each.st_mtime) for each in found}

    def real_path(self, path: Path) -> Path:
        try:
            return Path(self._sftp.normalize(bytes(path)))
        except UnicodeDecodeError:
            raise OSError("a name there is not UTF-8") from None

    def read(self, path: Path, offset: int = 0) -> Iterator[bytes]:
        with self._sftp.open(bytes(path), "rb", bufsize=0) as file:
            left = file.stat().st_size - offset  # a job may write faster than we can read
            file.seek(offset)
            while left > 0 and (chunk := file.read(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk

    def reader(self, path: Path) -> Reader:
        file: Reader = self._sftp.open(bytes(path), "rb", bufsize=0)
        return file

    def storage(self) -> Storage:
        return _KeptSftp(self._shell)

    def write(self, path: Path, chunks: Iterable[bytes], mode: int | None = None) -> None:
        sftp, old = self._sftp, self.entry(path)
        if old and old.is_folder:
            raise IsADirectoryError(errno.EISDIR, "it is a folder; name a file")
        if old and not old.is_file:
            with self.appending(path) as append:
                for chunk in chunks:
                    append(chunk)
            return
        partial = bytes(path.parent / partial_name(path, self._writer))
        try:
            with sftp.open(partial, "wb", bufsize=0) as file:
                if mode := mode or (old and stat.S_IMODE(old.mode)):
                    file.chmod(mode)
                for chunk in chunks:
                    file.write(chunk)
            sftp.posix_rename(partial, bytes(path))
        except BaseException:
            with suppress(OSError, Unavailable):
                sftp.remove(partial)
            raise

    @contextmanager
    def appending(self, path: Path) -> Iterator[Callable[[bytes], None]]:
        with self._sftp.open(bytes(path), "ab", bufsize=0) as file:
            yield file.write

    def make_folder(self, path: Path) -> None:
        with suppress(OSError):
            self._sftp.mkdir(bytes(path), 0o700)
            return
        # SFTP tells neither why that failed nor who we are.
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
            if not self.names(folder):  # SFTP has no word for "not empty"
                raise
            return False
        return True

    def remove_tree(self, top: Path) -> None:
        self._shell.run(Command(["/bin/sh", "-c", _REMOVE_TREE, top]), _LONG_SECONDS)


class _KeptSftp(SftpStorage):
    """On a channel of the account's kept connection."""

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
        cure = "see that the account's login there prints nothing"
        raise Misconfigured(f"SFTP to {channel.get_name()} is garbled; {cure}") from None
