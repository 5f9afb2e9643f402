"""`sftp`, with the account's own keys. Importing paramiko is slow, so few import this."""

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
from paramiko.sftp import (
    CMD_CLOSE,
    CMD_OPEN,
    CMD_OPENDIR,
    CMD_READ,
    CMD_READDIR,
    CMD_REALPATH,
    CMD_STATUS,
    CMD_WRITE,
    SFTP_FLAG_CREATE,
    SFTP_FLAG_READ,
    SFTP_FLAG_TRUNC,
    SFTP_FLAG_WRITE,
    int64,
)

from gass.local import check_link
from gass.storage import (
    MAX_FILES,
    PASSING,
    FileSystem,
    Status,
    TransferError,
    listed_status,
    status_from,
    too_many_files,
)
from gram.locations import Url, child_of
from gsi.errors import GsiError
from gsi.ssh import log_in
from rsl.errors import printable

_PIECE_BYTES = 32 << 10  # the most that every server takes
_PIECES_IN_FLIGHT = 64


class Sftp(FileSystem):
    def __init__(self) -> None:
        self._login: paramiko.SSHClient | None = None
        self._client: Any = None  # paramiko takes paths as bytes, though its stubs say otherwise

    def _connect(self, url: Url) -> paramiko.SFTPClient:
        if url.password:
            raise TransferError("sftp takes the account's keys; remove the password from the URL")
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
        try:
            self._client = self._client or self._connect(url)
            yield self._client
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(
                f"the SSH connection broke ({error or 'it was closed'})"
            ) from None
        except paramiko.SFTPError:
            raise TransferError("SFTP is garbled; see that a login there prints nothing") from None
        except (*PASSING, TransferError):
            raise
        except OSError as error:
            if error.errno:
                raise
            if "Socket is closed" in str(error):
                raise ConnectionError("the SSH connection broke") from None
            hint = "; its disk may be full" * (str(error) == "Failure")  # SFTP has no word for that
            raise TransferError(f"the server says: {printable(str(error)[:200])}{hint}") from None

    def stat(self, url: Url) -> Status:
        with self._session(url) as sftp:
            return _status(sftp.stat(_path(url)))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with self._session(url) as sftp, _opened(sftp, url, SFTP_FLAG_READ) as handle:
            size = sftp.stat(_path(url)).st_size or 0
            while offset < size:  # again, if the server gives less than was asked
                pipeline, asked = _Pipeline(sftp), offset
                while offset < size:
                    while asked < size and len(pipeline) < _PIECES_IN_FLIGHT:
                        pipeline.ask(CMD_READ, handle, int64(asked), _PIECE_BYTES)
                        asked += _PIECE_BYTES
                    if not (data := pipeline.data()[: size - offset]):
                        return
                    offset += len(data)
                    yield data
                    if len(data) < _PIECE_BYTES:
                        break

    def list(self, folder: Url) -> dict[str, Status]:
        found = {
            name: listed_status(partial(self._link_target, child_of(folder, name)))
            if stat.S_ISLNK(attributes.st_mode or 0)
            else _status(attributes)
            for name, attributes in self._names(folder).items()
        }
        return {name: status for name, status in found.items() if status and not status.is_stream}

    def _identity(self, folder: Url) -> str:
        return str(self._real(folder))

    def _names(self, folder: Url) -> dict[str, paramiko.SFTPAttributes]:
        """paramiko's own listing has no bound, and fails on a name that is not UTF-8."""
        found, count = {}, 0
        with self._session(folder) as sftp:
            handle = sftp._request(CMD_OPENDIR, _path(folder))[1].get_binary()
            pipeline = _Pipeline(sftp)
            pipeline.ask(CMD_READDIR, handle)
            while names := pipeline.answer():
                if (count := count + max(1, number := names.get_int())) > MAX_FILES:
                    raise too_many_files()
                for _ in range(number):
                    name, _long = os.fsdecode(names.get_binary()), names.get_binary()
                    found[name] = paramiko.SFTPAttributes._from_msg(names)  # type: ignore[attr-defined]
                pipeline.ask(CMD_READDIR, handle)
            sftp._request(CMD_CLOSE, handle)
        return {name: each for name, each in found.items() if name not in (".", "..")}

    def make_folder(self, folder: Url) -> None:
        with suppress(FileNotFoundError):
            if self.stat(folder).is_folder:
                return
        try:
            with self._session(folder) as sftp:
                sftp.mkdir(_path(folder))
        except TransferError:
            if not self.stat(folder).is_folder:  # else another has just made it
                raise

    def close(self) -> None:
        if self._login:
            self._login.close()
        self._login = self._client = None

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        flags = SFTP_FLAG_WRITE | (0 if offset else SFTP_FLAG_CREATE | SFTP_FLAG_TRUNC)
        with self._session(url) as sftp, _opened(sftp, url, flags, mode) as handle:
            if mode is not None:
                self._change_mode(url, mode)
            pipeline = _Pipeline(sftp)
            for chunk in chunks:
                for start in range(0, len(chunk), _PIECE_BYTES):
                    piece = bytes(chunk[start : start + _PIECE_BYTES])
                    pipeline.ask(CMD_WRITE, handle, int64(offset), piece)
                    offset += len(piece)
                    if len(pipeline) >= _PIECES_IN_FLIGHT:
                        pipeline.answer()
            while pipeline:
                pipeline.answer()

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
                with suppress(FileNotFoundError):  # plain SFTP replaces nothing
                    sftp.remove(_path(new))
                sftp.rename(_path(old), _path(new))

    def _remove(self, url: Url) -> None:
        with self._session(url) as sftp:
            sftp.remove(_path(url))

    def _check_inside(self, url: Url, folder: Url) -> None:
        """A link in place of a file is replaced, not followed."""
        if url.path.endswith("/"):
            with suppress(FileNotFoundError):
                check_link(url, self._real(url), self._real(folder))

    def _real(self, url: Url) -> Path:
        with self._session(url) as sftp:
            answer = sftp._request(CMD_REALPATH, _path(url))[1]
            return Path(os.fsdecode(answer.get_binary() if answer.get_int() else _path(url)))


class _Pipeline:
    """Requests that do not wait for each other. paramiko's own are unbounded, and lose errors."""

    def __init__(self, sftp: Any) -> None:
        self._sftp = sftp
        self._asked: deque[int] = deque()
        self._answers: dict[int, tuple[int, paramiko.Message]] = {}

    def __len__(self) -> int:
        return len(self._asked)

    def ask(self, command: int, *arguments: object) -> None:
        self._asked.append(self._sftp._async_request(self, command, *arguments))

    def answer(self) -> paramiko.Message | None:
        """To the oldest request. None is a plain "done", or the end of the file."""
        number = self._asked.popleft()
        while number not in self._answers:
            self._sftp._read_response()
        kind, message = self._answers.pop(number)
        if kind != CMD_STATUS:
            return message
        with suppress(EOFError):
            self._sftp._convert_status(message)
        return None

    def data(self) -> bytes:
        return message.get_binary() if (message := self.answer()) else b""

    def _async_response(self, kind: int, message: paramiko.Message, number: int) -> None:
        self._answers[number] = kind, message


@contextmanager
def _opened(sftp: Any, url: Url, flags: int, mode: int | None = None) -> Iterator[bytes]:
    """A handle. After a fault the connection is dropped, so we do not wait to close this."""
    attributes = paramiko.SFTPAttributes()
    attributes.st_mode = mode  # so that a private file stays private even if chmod is refused
    handle = sftp._request(CMD_OPEN, _path(url), flags, attributes)[1].get_binary()
    yield handle
    sftp._request(CMD_CLOSE, handle)


def _path(url: Url) -> bytes:
    """`/~/x` is in the account's home there."""
    path = url.path.rstrip("/") or "/"
    return os.fsencode("." + path[2:] if url.host and f"{path}/".startswith("/~/") else path)


def _status(found: paramiko.SFTPAttributes) -> Status:
    if found.st_size is None and stat.S_ISREG(found.st_mode or stat.S_IFREG):
        raise TransferError("the server does not tell the file's size")
    mode = found.st_mode or 0o600
    mode |= 0 if stat.S_IFMT(mode) else stat.S_IFREG
    version = f"{found.st_mtime}-{found.st_size}" if found.st_mtime is not None else ""
    return status_from(mode, found.st_size or 0, found.st_mtime or 0, version)
