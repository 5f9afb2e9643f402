"""The `ftp` scheme, in passive mode. GridFTP builds on it."""

import errno
import ftplib
import os
import re
import socket
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

from gass import storage
from gass.errors import CannotResume, TransferError, as_connection_errors
from gass.http import ByteStream, PlainStream, whole_number
from gass.schemes.ftp_listing import mlst_fields, read_long_line, read_mlst_line, read_time
from gass.schemes.ftp_replies import describe_reply, is_forbidden, lookup_error, reply_error
from gass.storage import FileStat, FileSystem
from gram.locations import Url, child_of
from rsl.errors import quoted

_MAX_LINE_BYTES = 16 << 10
_MAX_REPLY_LINES = 1000
_MAX_PROGRESS_REPLIES = 100_000


class FtpControl(ftplib.FTP):
    """An FTP control connection. Its text is Latin-1, so each character stands for one byte."""

    def __init__(self) -> None:
        super().__init__(encoding="latin-1")

    @cached_property
    def drops_bytes(self) -> bool:
        """True if the server keeps only printable ASCII of a command, as Globus's does."""
        with suppress(ftplib.error_perm):  # Other servers reject this command as unknown.
            return self.sendcmd("NO\xc3\xa9OP").startswith("2")
        return False

    def getmultiline(self) -> str:
        self._lines = 0
        return super().getmultiline()

    def getline(self) -> str:
        self._lines += 1
        if self._lines > _MAX_REPLY_LINES:
            raise ftplib.error_proto("with too many lines")
        return self.next_line()

    def next_line(self) -> str:
        return super().getline()


class FtpStorage(FileSystem):
    """A connection to an FTP server."""

    _control: FtpControl | None = None
    _features = ""
    _home = "/"

    def _log_in(self, url: Url) -> FtpControl:
        control = FtpControl()
        control.sock = self._access.connect(url)
        self._await_greeting(control)
        control.login(as_latin1(url.user), as_latin1(url.password))
        return control

    def _await_greeting(self, control: FtpControl) -> None:
        self._control = control
        assert control.sock
        control.file = control.sock.makefile("r", encoding="latin-1", newline="\n")
        control.getresp()

    def _data_host(self, announced: str, peer: str) -> str:
        """Return the host for data connections. A server must not redirect them to another host."""
        return peer

    @contextmanager
    def _session(self, url: Url) -> Iterator[FtpControl]:
        """Yield the control connection, logged in, and turn ftplib's errors into `OSError`."""
        try:
            if not self._control:
                self._control = control = self._log_in(url)
                with suppress(ftplib.error_perm):
                    self._features = control.sendcmd("FEAT").upper()
                with suppress(ftplib.error_perm):
                    self._home = control.pwd()
                control.voidcmd("TYPE I")
            yield self._control
        except EOFError:
            raise ConnectionError("the server closed the connection") from None
        except ftplib.Error as error:
            if not isinstance(error, ftplib.error_perm):
                self.close()  # Later replies might be matched with the wrong commands.
            raise reply_error(error) from None

    def _path(self, url: Url) -> str:
        """Return the path to send. As in Globus it is absolute, and `/~/` is the login folder."""
        path = as_latin1("/" + url.path.strip("/"))
        if re.search("[\r\n]", path):
            raise TransferError("FTP does not allow a line break in a name; rename the file")
        if f"{path}/".startswith("/~/"):
            path = self._home.rstrip("/") + path[2:] or "/"
        assert self._control
        if re.search("[^ -~\t]", path) and self._control.drops_bytes:
            raise TransferError(
                "this FTP server drops all but printable ASCII from a path, and would use another"
                " file; use gsiftp://, or a path in plain ASCII"
            )
        if re.search("\xff[\xf0-\xff]", path) and url.scheme == "ftp":
            raise TransferError("FTP reads the byte 0xFF in a name as a command; rename the file")
        return path

    @contextmanager
    def _data_connection(self, url: Url, verb: str, offset: int = 0) -> Iterator[ByteStream]:
        """Open a data connection for a command, and read the command's final reply afterwards."""
        with self._session(url) as control:
            assert control.sock
            peer, path = control.sock.getpeername()[0], self._path(url)
            if ":" in peer:
                host, port = ftplib.parse229(control.sendcmd("EPSV"), (peer,))
            else:
                host, port = ftplib.parse227(control.sendcmd("PASV"))
            data_url = replace(url, host=self._data_host(host, peer), port=port)
            with self._access.connect(data_url, is_checked=data_url.host == peer) as data:
                if offset:
                    with _resuming_at(offset):
                        control.sendcmd(f"REST {offset}")
                control.putcmd(f"{verb} {path}")
                try:
                    with _resuming_at(offset), _on_data_connection():
                        wire = self._start_data(control, PlainStream(data), url)
                    yield wire
                except _DataConnectionError:
                    data.close()
                    _read_final_reply(control)  # The server's reply gives the cause.
                    raise
                with suppress(OSError):  # A close with unread data would reset the connection.
                    data.shutdown(socket.SHUT_WR)
                _read_final_reply(control)

    def _start_data(self, control: FtpControl, data: PlainStream, url: Url) -> ByteStream:
        """Wait until the server starts the transfer, and return the stream for its data."""
        control.getresp()
        return data

    def stat(self, url: Url) -> FileStat:
        with self._session(url):
            if "MLST" not in self._features:
                return self._stat_without_mlst(url)
        status = read_mlst_line(self._mlst_line(url))[1]
        if status and not self._may_be_link(status):
            return status
        status = self._stat_without_mlst(url)
        if status.is_folder:
            return status
        mode = self._listed_mode(url, "LIST -aL")
        return replace(status, mode=mode, is_executable=bool((mode or 0) & stat.S_IXUSR))

    def _mlst_line(self, url: Url) -> str:
        with self._session(url) as control:
            try:
                lines = control.sendcmd(f"MLST {self._path(url)}").split("\n")
            except ftplib.error_perm as error:
                raise lookup_error(error) from None
        return next((line.strip() for line in lines[1:-1]), "")

    def _folder_id(self, folder: Url) -> str:
        with self._session(folder) as control:
            fields = mlst_fields(self._mlst_line(folder)) if "MLST" in self._features else {}
            if unique := fields.get("unique"):
                return unique
            control.cwd(self._path(folder))
            return control.pwd()

    def _may_be_link(self, status: FileStat) -> bool:
        """True if a file may be a link. ProFTPD lists a link as a file, with the link's details."""
        marks_links = "UNIX.SLINK" in self._features  # GridFTP does this.
        return status.mode == 0o777 and not status.is_folder and not marks_links

    def _stat_without_mlst(self, url: Url) -> FileStat:
        """Return a status from the commands that are older than MLST, which follow links."""
        with self._session(url) as control:
            path = self._path(url)
            try:
                size = whole_number(control.sendcmd(f"SIZE {path}")[4:].strip())
            except ftplib.error_perm as error:
                with suppress(ftplib.error_perm):
                    control.cwd(path)
                    return FileStat(is_folder=True)
                if str(error).startswith("550"):
                    raise lookup_error(error) from None
                size = None
            modified = ""
            with suppress(ftplib.error_perm):
                modified = control.sendcmd(f"MDTM {path}")[4:].strip()
            version = modified and f"{modified} {size}"
            return FileStat(size=size, version=version, modified=read_time(modified))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        skipped = 0 if self._can_restart(url) else offset
        with self._data_connection(url, "RETR", offset - skipped) as wire:
            yield from storage.skip_start(_receive_all(wire), skipped)

    def list(self, folder: Url) -> dict[str, FileStat]:
        if not self.stat(folder).is_folder:
            raise TransferError(storage.NOT_A_FOLDER)
        has_mlst = "MLST" in self._features
        listing: dict[str, FileStat | None] = {}
        for line in self._lines(folder, "MLSD" if has_mlst else "LIST -a"):
            try:
                item = read_mlst_line(line) if has_mlst else read_long_line(line)
            except ValueError:
                raise TransferError(f"the listing has an invalid line: {quoted(line)}") from None
            if item and item[0] not in (".", ".."):
                listing[self._name(item[0])] = item[1]
        # For a folder that it may not read, vsftpd lists only that folder itself.
        is_own_line = not has_mlst and [*listing] == [folder.name] and listing[folder.name]
        if is_own_line and not self._visible_status(child_of(folder, folder.name)):
            raise PermissionError(errno.EACCES, "permission denied to list the folder")
        for name, status in listing.items():
            if not status or (status.is_link and status.is_folder):
                listing[name] = storage.listed_status(
                    partial(self._link_target, child_of(folder, name))
                )
            elif has_mlst and self._may_be_link(status) and not status.is_stream:
                listing[name] = FileStat()  # The copy will request the real size and mode.
        return {name: status for name, status in listing.items() if status and not status.is_stream}

    def _name(self, listed: str) -> str:
        return os.fsdecode(listed.encode("latin-1"))

    def _lines(self, url: Url, verb: str) -> Iterator[str]:
        rest, count = b"", 0
        with self._data_connection(url, verb) as wire:
            for chunk in _receive_all(wire):
                *lines, rest = (rest + chunk).split(b"\n")
                count += len(lines)
                if count > storage.MAX_FILES or len(rest) > _MAX_LINE_BYTES:
                    raise storage.too_many_files()
                texts = (line.removesuffix(b"\r").decode("latin-1") for line in lines)
                yield from filter(None, texts)
        yield from [rest.decode("latin-1")] if rest.strip() else []

    def make_folder(self, folder: Url) -> None:
        with self._session(folder) as control:
            try:
                control.sendcmd(f"MKD {self._path(folder)}")
            except ftplib.error_perm as error:
                with suppress(ftplib.error_perm):  # A drop box may allow CWD but not stat.
                    control.cwd(self._path(folder))
                    return
                with suppress(FileNotFoundError):
                    if self.stat(folder).is_folder:
                        return
                raise lookup_error(error) from None

    def close(self) -> None:
        if self._control:
            self._control.close()
        self._control = None

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        with self._data_connection(url, "STOR", offset) as wire:
            for chunk in chunks:
                with _on_data_connection():
                    wire.send(chunk)

    def _partial_size(self, url: Url) -> int:
        return super()._partial_size(url) if self._can_restart(url) else 0

    def _can_restart(self, url: Url) -> bool:
        with self._session(url):
            return "REST STREAM" in self._features

    def _mode_of(self, url: Url, status: FileStat) -> int:
        mode = status.mode or self._listed_mode(url, "LIST -a")
        return super()._mode_of(url, replace(status, mode=mode))

    def _listed_mode(self, url: Url, verb: str) -> int | None:
        """Return a file's mode as a long listing shows it, if the server gives one."""
        with suppress(ValueError, TransferError, FileNotFoundError):
            for name, status in filter(None, map(read_long_line, list(self._lines(url, verb)))):
                if status and self._name(name).rpartition("/")[2] == url.name:
                    return status.mode
        return None

    def _change_mode(self, url: Url, mode: int) -> None:
        with self._session(url) as control, suppress(ftplib.error_perm):  # CHMOD is optional.
            control.sendcmd(f"SITE CHMOD {mode:04o} {self._path(url)}")

    def _rename(self, old: Url, new: Url) -> None:
        with self._session(old) as control:
            try:
                control.rename(self._path(old), self._path(new))
            except ftplib.error_perm as error:
                if is_forbidden(str(error)):
                    raise PermissionError(errno.EACCES, describe_reply(str(error))) from None
                raise

    def _remove(self, url: Url) -> None:
        with self._session(url) as control:
            try:
                control.delete(self._path(url))
            except ftplib.error_perm as error:
                raise lookup_error(error) from None


class _DataConnectionError(ConnectionError):
    """A failure of the data connection, which the control connection may explain."""


@contextmanager
def _on_data_connection() -> Iterator[None]:
    try:
        with as_connection_errors():
            yield
    except ConnectionError as error:
        raise _DataConnectionError(error.strerror or str(error)) from None


@contextmanager
def _resuming_at(offset: int) -> Iterator[None]:
    """Raise `CannotResume` if the server refuses to resume at `offset`.

    ProFTPD reports this refusal as a temporary error, but it is permanent.
    """
    try:
        yield
    except (ftplib.error_perm, ftplib.error_temp) as error:
        if offset and (is_forbidden(str(error)) or isinstance(reply_error(error), TransferError)):
            raise CannotResume(describe_reply(str(error))) from None
        raise


def _receive_all(wire: ByteStream) -> Iterator[bytes]:
    with _on_data_connection():
        yield from iter(wire.receive, b"")


def _read_final_reply(control: FtpControl) -> None:
    """Read a transfer's final reply. Skip progress replies, which come seconds apart."""
    for _ in range(_MAX_PROGRESS_REPLIES):
        if not control.getresp().startswith("1"):
            return
    raise ftplib.error_proto("with too many progress replies")


def as_latin1(text: str) -> str:
    """Return the text as `FtpControl` sends it, with one character for each byte."""
    return os.fsencode(text).decode("latin-1")
