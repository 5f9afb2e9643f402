"""`ftp`, in passive mode. GridFTP builds on it."""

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

from gass.ftp_listing import facts_in, read_facts, read_long_line, read_time
from gass.ftp_replies import absence_in, fault_in, is_forbidden, words_of
from gass.http import Plain, Wire, whole_number
from gass.storage import (
    MAX_FILES,
    CannotResume,
    FileSystem,
    Status,
    TransferError,
    as_connection_faults,
    listed_status,
    too_many_files,
)
from gram.locations import Url, child_of
from rsl.errors import quoted

_MAX_LINE_BYTES = 16 << 10
_MAX_REPLY_LINES = 1000
_MAX_PROGRESS_REPLIES = 100_000


class Control(ftplib.FTP):
    """Its texts are Latin-1, which is to say bytes."""

    def __init__(self) -> None:
        super().__init__(encoding="latin-1")
        self._lines = 0

    @cached_property
    def drops_bytes(self) -> bool:
        """True if the server keeps only printable ASCII of a command, as Globus's does."""
        with suppress(ftplib.error_perm):  # any other server finds this command unknown
            return self.sendcmd("NO\xc3\xa9OP").startswith("2")
        return False

    def getmultiline(self) -> str:
        self._lines = 0
        return super().getmultiline()

    def getline(self) -> str:
        if (lines := self._lines + 1) > _MAX_REPLY_LINES:
            raise ftplib.error_proto("a reply without end")
        self._lines = lines
        return self.next_line()

    def next_line(self) -> str:
        return super().getline()


class Ftp(FileSystem):
    def __init__(self) -> None:
        self._control: Control | None = None
        self._features = ""
        self._home = "/"

    def _log_in(self, url: Url) -> Control:
        control = Control()
        control.sock = self._access.connect(url)
        self._await_greeting(control)
        control.login(as_sent(url.user), as_sent(url.password))
        return control

    def _await_greeting(self, control: Control) -> None:
        self._control = control
        assert control.sock
        control.file = control.sock.makefile("r", encoding="latin-1", newline="\n")
        control.getresp()

    def _data_host(self, announced: str, peer: str) -> str:
        """A server must not send us to some other host."""
        return peer

    @contextmanager
    def _session(self, url: Url) -> Iterator[Control]:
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
            raise ConnectionError("the server hung up") from None
        except ftplib.Error as error:
            if not isinstance(error, ftplib.error_perm):
                self.close()  # a caller may go on, and later replies could be out of step
            raise fault_in(str(error), is_temporary=isinstance(error, ftplib.error_temp)) from None

    def _path(self, url: Url) -> str:
        """From the root, as in Globus. `/~/x` starts where the login does."""
        if re.search("[\r\n]", path := as_sent("/" + url.path.strip("/"))):
            raise TransferError("FTP cannot carry a name with a line break in it; rename it")
        if f"{path}/".startswith("/~/"):
            path = self._home.rstrip("/") + path[2:] or "/"
        assert self._control
        if re.search("[^ -~\t]", path) and self._control.drops_bytes:
            raise TransferError(
                "this FTP server drops all but printable ASCII from a path, and would use another"
                " file; use gsiftp://, or a path in plain ASCII"
            )
        if re.search("\xff[\xf0-\xff]", path) and url.scheme == "ftp":
            raise TransferError(
                "FTP would take the byte 0xFF in this name for a command; rename it"
            )
        return path

    @contextmanager
    def _data(self, url: Url, verb: str, offset: int = 0) -> Iterator[Wire]:
        with self._session(url) as control:
            assert control.sock
            peer, path = control.sock.getpeername()[0], self._path(url)
            if ":" in peer:
                host, port = ftplib.parse229(control.sendcmd("EPSV"), (peer,))
            else:
                host, port = ftplib.parse227(control.sendcmd("PASV"))
            host = self._data_host(host, peer)
            with self._access.connect(
                replace(url, host=host, port=port), is_checked=host == peer
            ) as data:
                if offset:
                    with _resuming_at(offset):
                        control.sendcmd(f"REST {offset}")
                control.putcmd(f"{verb} {path}")
                try:
                    with _resuming_at(offset), _on_data_connection():
                        wire = self._opened(control, Plain(data), url)
                    yield wire
                except _DataFault:
                    data.close()
                    _hear_out(control)  # it will say why
                    raise
                with suppress(OSError):  # to close with anything unread would reset it
                    data.shutdown(socket.SHUT_WR)
                _hear_out(control)

    def _opened(self, control: Control, data: Plain, url: Url) -> Wire:
        control.getresp()
        return data

    def stat(self, url: Url) -> Status:
        with self._session(url):
            if "MLST" not in self._features:
                return self._stat_without_facts(url)
        status = read_facts(self._fact_line(url))[1]
        if status and not self._may_be_link(status):
            return status
        if (status := self._stat_without_facts(url)).is_folder:
            return status
        mode = self._listed_mode(url, "LIST -aL")
        return replace(status, mode=mode, is_executable=bool((mode or 0) & stat.S_IXUSR))

    def _fact_line(self, url: Url) -> str:
        with self._session(url) as control:
            try:
                lines = control.sendcmd(f"MLST {self._path(url)}").split("\n")
            except ftplib.error_perm as error:
                raise absence_in(str(error)) from None
        return next((line.strip() for line in lines[1:-1]), "")

    def _identity(self, folder: Url) -> str:
        with self._session(folder) as control:
            if "MLST" in self._features and (
                unique := facts_in(self._fact_line(folder)).get("unique")
            ):
                return unique
            control.cwd(self._path(folder))
            return control.pwd()

    def _may_be_link(self, status: Status) -> bool:
        """ProFTPD calls a link a file, and gives the link's own size, time and mode."""
        marks_links = "UNIX.SLINK" in self._features  # as GridFTP does
        return status.mode == 0o777 and not status.is_folder and not marks_links

    def _stat_without_facts(self, url: Url) -> Status:
        """Ask with the commands that are older than MLST, which follow links."""
        with self._session(url) as control:
            path = self._path(url)
            try:
                size = whole_number(control.sendcmd(f"SIZE {path}")[4:].strip())
            except ftplib.error_perm as error:
                with suppress(ftplib.error_perm):
                    control.cwd(path)
                    return Status(is_folder=True)
                if str(error).startswith("550"):
                    raise absence_in(str(error)) from None
                size = None
            modified = ""
            with suppress(ftplib.error_perm):
                modified = control.sendcmd(f"MDTM {path}")[4:].strip()
            version = modified and f"{modified} {size}"
            return Status(size=size, version=version, modified=read_time(modified))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        skipped = 0 if self._restarts(url) else offset
        with self._data(url, "RETR", offset - skipped) as wire:
            for chunk in _received(wire):
                if skipped < len(chunk):
                    yield chunk[skipped:]
                skipped = max(0, skipped - len(chunk))

    def list(self, folder: Url) -> dict[str, Status]:
        if not self.stat(folder).is_folder:
            raise TransferError("it is a file, not a folder; remove the / at its end")
        has_facts = "MLST" in self._features
        found: dict[str, Status | None] = {}
        for line in self._lines(folder, "MLSD" if has_facts else "LIST -a"):
            try:
                item = read_facts(line) if has_facts else read_long_line(line)
            except ValueError:
                raise TransferError(f"its listing has the unknown line {quoted(line)}") from None
            if item and item[0] not in (".", ".."):
                found[self._name(item[0])] = item[1]
        # For a folder that it may not read, vsftpd lists only that folder itself.
        is_own_line = not has_facts and [*found] == [folder.name] and found[folder.name]
        if is_own_line and not self._visible_status(child_of(folder, folder.name)):
            raise PermissionError(errno.EACCES, "the server does not let you list it")
        for name, status in found.items():
            if not status or (status.is_link and status.is_folder):
                found[name] = listed_status(partial(self._link_target, child_of(folder, name)))
            elif has_facts and self._may_be_link(status) and not status.is_stream:
                found[name] = Status()  # the copy asks for its true size and mode
        return {name: status for name, status in found.items() if status and not status.is_stream}

    def _name(self, listed: str) -> str:
        return os.fsdecode(listed.encode("latin-1"))

    def _lines(self, url: Url, verb: str) -> Iterator[str]:
        rest, count = b"", 0
        with self._data(url, verb) as wire:
            for chunk in _received(wire):
                *lines, rest = (rest + chunk).split(b"\n")
                if (count := count + len(lines)) > MAX_FILES or len(rest) > _MAX_LINE_BYTES:
                    raise too_many_files()
                yield from filter(
                    None, (each.removesuffix(b"\r").decode("latin-1") for each in lines)
                )
        yield from [rest.decode("latin-1")] * bool(rest.strip())

    def make_folder(self, folder: Url) -> None:
        with self._session(folder) as control:
            try:
                control.sendcmd(f"MKD {self._path(folder)}")
            except ftplib.error_perm as error:
                with suppress(ftplib.error_perm):  # a drop box may allow only this
                    control.cwd(self._path(folder))
                    return
                with suppress(FileNotFoundError):
                    if self.stat(folder).is_folder:
                        return
                raise absence_in(str(error)) from None

    def close(self) -> None:
        if self._control:
            self._control.close()
        self._control = None

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        with self._data(url, "STOR", offset) as wire:
            for chunk in chunks:
                with _on_data_connection():
                    wire.send(chunk)

    def _kept(self, url: Url) -> int:
        return super()._kept(url) if self._restarts(url) else 0

    def _restarts(self, url: Url) -> bool:
        with self._session(url):
            return "REST STREAM" in self._features

    def _mode_of(self, url: Url, status: Status) -> int:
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
        with self._session(url) as control, suppress(ftplib.error_perm):  # not all keep modes
            control.sendcmd(f"SITE CHMOD {mode:04o} {self._path(url)}")

    def _rename(self, old: Url, new: Url) -> None:
        with self._session(old) as control:
            try:
                control.rename(self._path(old), self._path(new))
            except ftplib.error_perm as error:
                if is_forbidden(reply := str(error)):
                    raise PermissionError(errno.EACCES, words_of(reply)) from None
                raise

    def _remove(self, url: Url) -> None:
        with self._session(url) as control:
            try:
                control.delete(self._path(url))
            except ftplib.error_perm as error:
                raise absence_in(str(error)) from None


class _DataFault(ConnectionError):
    pass


@contextmanager
def _on_data_connection() -> Iterator[None]:
    try:
        with as_connection_faults():
            yield
    except ConnectionError as error:
        raise _DataFault(error.strerror or str(error)) from None


@contextmanager
def _resuming_at(offset: int) -> Iterator[None]:
    """Recognise a refusal to resume. ProFTPD's comes as a temporary fault, but never passes."""
    try:
        yield
    except (ftplib.error_perm, ftplib.error_temp) as error:
        fault = fault_in(str(error), is_temporary=isinstance(error, ftplib.error_temp))
        if offset and (is_forbidden(str(error)) or isinstance(fault, TransferError)):
            raise CannotResume(words_of(str(error))) from None
        raise


def _received(wire: Wire) -> Iterator[bytes]:
    while True:
        with _on_data_connection():
            chunk = wire.receive()
        if not chunk:
            return
        yield chunk


def _hear_out(control: Control) -> None:
    """Past any words of progress, which come no faster than one in a few seconds."""
    for _ in range(_MAX_PROGRESS_REPLIES):
        if not control.getresp().startswith("1"):
            return
    raise ftplib.error_proto("replies without end")


def as_sent(text: str) -> str:
    return os.fsencode(text).decode("latin-1")
