"""The `sftp` scheme, with the account's SSH keys. Import it late, since paramiko loads slowly."""

import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import paramiko

from gass import storage
from gass.errors import TEMPORARY_ERRORS, TransferError
from gass.schemes import sftp_requests
from gass.schemes.local import check_link
from gass.schemes.sftp_pipe import SftpPipe
from gass.storage import FileStat, FileSystem
from gram.locations import Url, child_of
from rsl.errors import printable


class SftpStorage(FileSystem):
    """A connection to an SFTP server."""

    _client: Any = None  # paramiko accepts paths as bytes, but its type stubs do not.

    def _connect(self, url: Url) -> paramiko.SFTPClient:
        if url.password:
            raise TransferError("sftp uses the account's keys; remove the password from the URL")
        user = url.user or pwd.getpwuid(os.getuid()).pw_name
        seconds = self._access.rules.stall_seconds
        pipe = self._access.open_allowed(url, partial(SftpPipe, user, url, seconds))
        return paramiko.SFTPClient(pipe)  # type: ignore[arg-type]

    @contextmanager
    def _session(self, url: Url) -> Iterator[Any]:
        """Yield the SFTP client, connected, and turn paramiko's errors into `OSError`."""
        try:
            self._client = self._client or self._connect(url)
            yield self._client
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(
                f"the SSH connection broke ({error or 'it was closed'})"
            ) from None
        except paramiko.SFTPError:
            raise TransferError("the server sent an invalid SFTP reply") from None
        except (*TEMPORARY_ERRORS, TransferError):
            raise
        except OSError as error:
            if error.errno:
                raise
            # SFTP has no error code for a full disk.
            hint = "; its disk may be full" if str(error) == "Failure" else ""
            raise TransferError(f"the server replied {printable(str(error)[:200])}{hint}") from None

    def stat(self, url: Url) -> FileStat:
        with self._session(url) as sftp:
            return _status(sftp.stat(_path(url)))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with self._session(url) as sftp:
            handle, size = sftp_requests.open_to_read(sftp, _path(url))
            yield from sftp_requests.read_range(sftp, handle, offset, size)
            sftp_requests.close_unchanged(sftp, handle)

    def list(self, folder: Url) -> dict[str, FileStat]:
        with self._session(folder) as sftp:
            entries = sftp_requests.list_folder(sftp, _path(folder))
        listing = {
            name: storage.listed_status(partial(self._link_target, child_of(folder, name)))
            if stat.S_ISLNK(attributes.st_mode or 0)
            else _status(attributes)
            for name, attributes in entries.items()
        }
        return {name: status for name, status in listing.items() if status and not status.is_stream}

    def _folder_id(self, folder: Url) -> str:
        return str(self._real_path(folder))

    def make_folder(self, folder: Url) -> None:
        with suppress(FileNotFoundError):
            if self.stat(folder).is_folder:
                return
        try:
            with self._session(folder) as sftp:
                sftp.mkdir(_path(folder))
        except TransferError:
            if not self.stat(folder).is_folder:  # Another process may have just made it.
                raise

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        with (
            self._session(url) as sftp,
            sftp_requests.open_to_write(sftp, _path(url), empties=not offset, mode=mode) as handle,
        ):
            if mode is not None:
                self._change_mode(url, mode)
            sftp_requests.write_chunks(sftp, handle, chunks, offset)

    def _change_mode(self, url: Url, mode: int) -> None:
        with suppress(PermissionError, TransferError), self._session(url) as sftp:
            sftp.chmod(_path(url), mode)

    def _rename(self, old: Url, new: Url) -> None:
        with self._session(old) as sftp:
            try:
                sftp.posix_rename(_path(old), _path(new))
            except OSError as error:
                if "unsupported" not in str(error).lower():
                    raise
                with suppress(FileNotFoundError):  # A plain SFTP rename replaces no file.
                    sftp.remove(_path(new))
                sftp.rename(_path(old), _path(new))

    def _remove(self, url: Url) -> None:
        with self._session(url) as sftp:
            sftp.remove(_path(url))

    def _check_inside(self, url: Url, folder: Url) -> None:
        """Check only folders, since a link in place of a file is replaced and not followed."""
        if url.path.endswith("/"):
            with suppress(FileNotFoundError):
                check_link(url, self._real_path(url), self._real_path(folder))

    def _real_path(self, url: Url) -> Path:
        with self._session(url) as sftp:
            return Path(sftp_requests.real_path(sftp, _path(url)))


def _path(url: Url) -> bytes:
    """Return the path to send. `/~/` is the account's home folder on the server."""
    path = url.path.rstrip("/") or "/"
    return os.fsencode("." + path[2:] if url.host and f"{path}/".startswith("/~/") else path)


def _status(info: paramiko.SFTPAttributes) -> FileStat:
    if info.st_size is None and stat.S_ISREG(info.st_mode or stat.S_IFREG):
        raise TransferError("the server does not report the file's size")
    mode = info.st_mode or 0o600
    mode |= 0 if stat.S_IFMT(mode) else stat.S_IFREG
    version = f"{info.st_mtime}-{info.st_size}" if info.st_mtime is not None else ""
    return storage.status_from(mode, info.st_size or 0, info.st_mtime or 0, version)
