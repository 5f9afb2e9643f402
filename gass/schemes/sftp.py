"""The `sftp` scheme, with the account's SSH keys. Import it late, since paramiko loads slowly."""

import os
import pwd
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import paramiko
from paramiko import sftp as protocol

from gass import storage
from gass.schemes.local import check_link
from gass.storage import FileStat, FileSystem, TransferError
from gram.locations import Url, child_of
from gsi.errors import GsiError
from gsi.ssh import log_in
from rsl.errors import printable

_PIECE_BYTES = 32 << 10  # the largest size that every server accepts
_PIECES_IN_FLIGHT = 64
_CREATE_OR_EMPTY = protocol.SFTP_FLAG_CREATE | protocol.SFTP_FLAG_TRUNC


class SftpStorage(FileSystem):
    """A connection to an SFTP server."""

    _login: paramiko.SSHClient | None = None
    _client: Any = None  # paramiko accepts paths as bytes, but its type stubs do not.

    def _connect(self, url: Url) -> paramiko.SFTPClient:
        if url.password:
            raise TransferError("sftp uses the account's keys; remove the password from the URL")
        user = url.user or pwd.getpwuid(os.getuid()).pw_name
        known_hosts = os.path.expanduser("~/.ssh/known_hosts")
        try:
            self._login = log_in(
                self._access.connect(url), user, url.host, url.port, known_hosts=known_hosts
            )
        except GsiError as error:
            raise TransferError(str(error)) from None
        transport, seconds = self._login.get_transport(), self._access.rules.stall_seconds
        assert transport
        channel = transport.open_session(timeout=seconds)
        channel.settimeout(seconds)
        channel.invoke_subsystem("sftp")
        return paramiko.SFTPClient(channel)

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
            raise TransferError("invalid SFTP reply; login scripts must print nothing") from None
        except (*storage.TEMPORARY_ERRORS, TransferError):
            raise
        except OSError as error:
            if error.errno:
                raise
            if "Socket is closed" in str(error):
                raise ConnectionError("the SSH connection broke") from None
            # SFTP has no error code for a full disk.
            hint = "; its disk may be full" if str(error) == "Failure" else ""
            raise TransferError(f"the server replied {printable(str(error)[:200])}{hint}") from None

    def stat(self, url: Url) -> FileStat:
        with self._session(url) as sftp:
            return _status(sftp.stat(_path(url)))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with self._session(url) as sftp, _open_handle(sftp, url, protocol.SFTP_FLAG_READ) as handle:
            size = sftp.stat(_path(url)).st_size or 0
            while offset < size:  # Start again if the server returns less than was requested.
                pipeline, requested = _Pipeline(sftp), offset
                while offset < size:
                    while requested < size and len(pipeline) < _PIECES_IN_FLIGHT:
                        pipeline.send(
                            protocol.CMD_READ, handle, protocol.int64(requested), _PIECE_BYTES
                        )
                        requested += _PIECE_BYTES
                    reply = pipeline.next_reply()
                    data = reply.get_binary()[: size - offset] if reply else b""
                    if not data:
                        return
                    offset += len(data)
                    yield data
                    if len(data) < _PIECE_BYTES:
                        break

    def list(self, folder: Url) -> dict[str, FileStat]:
        listing = {
            name: storage.listed_status(partial(self._link_target, child_of(folder, name)))
            if stat.S_ISLNK(attributes.st_mode or 0)
            else _status(attributes)
            for name, attributes in self._names(folder).items()
        }
        return {name: status for name, status in listing.items() if status and not status.is_stream}

    def _folder_id(self, folder: Url) -> str:
        return str(self._real_path(folder))

    def _names(self, folder: Url) -> dict[str, paramiko.SFTPAttributes]:
        """List a folder. paramiko's own listing has no limit, and fails on non-UTF-8 names."""
        entries, count = {}, 0
        with self._session(folder) as sftp:
            handle = sftp._request(protocol.CMD_OPENDIR, _path(folder))[1].get_binary()
            pipeline = _Pipeline(sftp)
            pipeline.send(protocol.CMD_READDIR, handle)
            while names := pipeline.next_reply():
                number = names.get_int()
                count += max(1, number)
                if count > storage.MAX_FILES:
                    raise storage.too_many_files()
                for _ in range(number):
                    name, _long = os.fsdecode(names.get_binary()), names.get_binary()
                    entries[name] = paramiko.SFTPAttributes._from_msg(names)  # type: ignore[attr-defined]
                pipeline.send(protocol.CMD_READDIR, handle)
            sftp._request(protocol.CMD_CLOSE, handle)
        return {name: entry for name, entry in entries.items() if name not in (".", "..")}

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
        if self._login:
            self._login.close()
        self._login = self._client = None

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        flags = protocol.SFTP_FLAG_WRITE | (0 if offset else _CREATE_OR_EMPTY)
        with self._session(url) as sftp, _open_handle(sftp, url, flags, mode) as handle:
            if mode is not None:
                self._change_mode(url, mode)
            pipeline = _Pipeline(sftp)
            for chunk in chunks:
                for start in range(0, len(chunk), _PIECE_BYTES):
                    piece = bytes(chunk[start : start + _PIECE_BYTES])
                    pipeline.send(protocol.CMD_WRITE, handle, protocol.int64(offset), piece)
                    offset += len(piece)
                    if len(pipeline) >= _PIECES_IN_FLIGHT:
                        pipeline.next_reply()
            while pipeline:
                pipeline.next_reply()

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
            reply = sftp._request(protocol.CMD_REALPATH, _path(url))[1]
            return Path(os.fsdecode(reply.get_binary() if reply.get_int() else _path(url)))


class _Pipeline:
    """A queue of requests in flight. paramiko's own pipelining has no limit, and loses errors."""

    def __init__(self, sftp: Any) -> None:
        self._sftp = sftp
        self._pending: deque[int] = deque()
        self._replies: dict[int, tuple[int, paramiko.Message]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def send(self, command: int, *arguments: object) -> None:
        self._pending.append(self._sftp._async_request(self, command, *arguments))

    def next_reply(self) -> paramiko.Message | None:
        """Return the reply to the oldest request, or None for plain success or end of file."""
        number = self._pending.popleft()
        while number not in self._replies:
            self._sftp._read_response()
        kind, message = self._replies.pop(number)
        if kind != protocol.CMD_STATUS:
            return message
        with suppress(EOFError):
            self._sftp._convert_status(message)
        return None

    def _async_response(self, kind: int, message: paramiko.Message, number: int) -> None:
        self._replies[number] = kind, message


@contextmanager
def _open_handle(sftp: Any, url: Url, flags: int, mode: int | None = None) -> Iterator[bytes]:
    """Yield a file's handle. After an error it is not closed, as the connection is dropped."""
    attributes = paramiko.SFTPAttributes()
    attributes.st_mode = mode  # A private file must stay private even if chmod is refused.
    handle = sftp._request(protocol.CMD_OPEN, _path(url), flags, attributes)[1].get_binary()
    yield handle
    sftp._request(protocol.CMD_CLOSE, handle)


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
