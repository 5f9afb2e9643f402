"""Commands and files on another host, through the account's connection keeper.

Managers live for moments, so the SSH connection itself is held by `adapters.ssh_keeper`. Each
connection to that process's socket is one SSH channel: a JSON request, a JSON answer, and then
for SFTP its bytes. One that reserves room for streams has no channel, and lasts as long as they do.
"""

import fcntl
import hashlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from typing import Any

from adapters import descriptors
from adapters.commands import (
    MAX_OUTPUT_BYTES,
    NONE_UNWANTED,
    Command,
    Reply,
    Unwanted,
    given_up,
    name_of,
)
from adapters.errors import Barred, NotInstalled, Unavailable
from adapters.service import Ssh
from common import linux
from gsi.framing import token

MAX_MESSAGE_BYTES = 8 * MAX_OUTPUT_BYTES  # JSON can take six characters for a byte

_BEGINNING = "gramway begins here\n"  # what comes before it is the login shell's chatter
_NOT_FOUND = 127
# As a shell reports them. Other statuses above 128 are PBS's own.
_CRASHES = {128 + each: -each for each in (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV)}
_OWNER = os.getpid()  # of the launcher, which imports this before it forks a manager
_KEEPER_SECONDS = 10.0  # its own time, beyond that of connecting and of the command


class Channel:
    """A socket on which any trouble is `Unavailable`, and so never passes for a file's fault."""

    def __init__(self, connection: socket.socket, host: str) -> None:
        self._socket, self._host = connection, host
        self.is_lost = False

    def send(self, data: bytes) -> int:
        try:
            return self._socket.send(data)
        except OSError as error:
            raise self._loss(error) from None

    def recv(self, size: int) -> bytes:
        try:
            if data := self._socket.recv(size):
                return data
        except OSError as error:
            raise self._loss(error) from None
        raise self._loss(None)

    def tell(self, message: dict[str, Any]) -> None:
        data = memoryview(token(json.dumps(message).encode()))
        while data:
            data = data[self.send(data) :]  # type: ignore[arg-type]

    def hear(self) -> dict[str, Any]:
        return dict(json.loads(self._exactly(int.from_bytes(self._exactly(4)))))

    def close(self) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def get_name(self) -> str:
        """paramiko wants it for its log."""
        return self._host

    def _exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < min(size, MAX_MESSAGE_BYTES):
            data += self.recv(size - len(data))
        return bytes(data)

    def _loss(self, error: OSError | None) -> Unavailable:
        self.is_lost = True
        what = "has stalled" if isinstance(error, TimeoutError) else "broke"
        return Unavailable(f"the SSH connection to {self._host} {what}")


class SshShell:
    def __init__(self, ssh: Ssh, account: str, meeting_place: Path, seconds: float) -> None:
        """`meeting_place` is a folder here that only the account can enter."""
        self._host, self._folder, self._seconds = ssh.host, meeting_place, seconds
        self._settings = {
            "host": ssh.host,
            "port": ssh.port,
            "user": ssh.user_for(account),
            "key": ssh.key.replace("{account}", account),
            "known_hosts": ssh.known_hosts.replace("{account}", account),
            "seconds": seconds,
            "owner": _OWNER,
        }
        digest = hashlib.sha256(repr([socket.gethostname(), self._settings]).encode())
        self._name = f".ssh-{digest.hexdigest()[:16]}"
        self._reservation: tuple[int, Channel] | None = None

    def run(self, command: Command, seconds: float, unwanted: Unwanted = NONE_UNWANTED) -> Reply:
        channel, answer = self._open(
            {"script": _script(command, unwanted, seconds), "seconds": seconds}
        )
        channel.close()
        stdout, stderr = (answer[each].partition(_BEGINNING)[2] for each in ("stdout", "stderr"))
        if answer["status"] is None:
            raise given_up(name_of(command), seconds, os.fsencode(stdout), os.fsencode(stderr))
        if _BEGINNING not in answer["stdout"]:
            said = Reply(answer["status"], answer["stdout"], answer["stderr"]).complaint
            raise Unavailable(f"{self._host} would not run /bin/sh ({said})")
        status = answer["status"]
        reply = Reply(_CRASHES.get(status, status), stdout, stderr)
        if reply.status == _NOT_FOUND:
            raise NotInstalled(f"{command.words[0]} on {self._host}", reply.complaint)
        return reply

    def sftp(self) -> Channel:
        if self._reservation:
            streams, held = self._reservation
            has_keeper_gone = descriptors.readable([held.fileno()], 0)
            if has_keeper_gone and (refusal := self.reserve(streams)):
                raise Unavailable(refusal)
        return self._open({"script": None, "seconds": 0})[0]

    def reserve(self, streams: int) -> str:
        """Before keeping so many SFTP channels until a job ends. Gives the refusal, if any."""
        channel, answer = self._ask({"streams": streams, "seconds": 0})
        if refusal := answer.get("error", ""):
            channel.close()
        else:
            self._reservation = streams, channel
        return str(refusal)

    def _open(self, request: dict[str, Any]) -> tuple[Channel, dict[str, Any]]:
        channel, answer = self._ask(request)
        if error_text := answer.get("error"):
            channel.close()
            raise (Barred if answer["is_barred"] else Unavailable)(error_text)
        return channel, answer

    def _ask(self, request: dict[str, Any]) -> tuple[Channel, dict[str, Any]]:
        try:
            connection = self._connect()
        except OSError as error:
            raise Unavailable(f"cannot start the SSH keeper in {self._folder}: {error}") from None
        connection.settimeout(2 * self._seconds + request["seconds"] + _KEEPER_SECONDS)
        channel = Channel(connection, self._host)
        channel.tell(request)
        answer = channel.hear()
        connection.settimeout(self._seconds)
        return channel, answer

    def _connect(self) -> socket.socket:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        address = f"{linux.descriptor_path(folder)}/{self._name}"
        connection = socket.socket(socket.AF_UNIX)
        try:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                connection.connect(address)
                return connection
            with (self._folder / ".ssh-lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if connection.connect_ex(address):
                    self._start_keeper(address)
                    connection.connect(address)
            return connection
        finally:
            os.close(folder)

    def _start_keeper(self, address: str) -> None:
        Path(address).unlink(missing_ok=True)
        settings = json.dumps(self._settings | {"address": str(self._folder / self._name)})
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            subprocess.Popen(
                [sys.executable, "-P", "-m", "adapters.ssh_keeper", settings],
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )


def _script(command: Command, unwanted: Unwanted, seconds: float) -> str:
    """For `/bin/sh` on its standard input, since a login shell may be csh, with other quoting."""
    lines = [f"printf %s {quote(_BEGINNING)}; printf %s {quote(_BEGINNING)} >&2"]
    if unwanted.prefixes:
        edits = "".join(f"/^{prefix}/d;" for prefix in unwanted.exceptions)
        edits += "".join(rf"s/^\({prefix}[A-Z0-9_]*\)=.*/\1/p;" for prefix in unwanted.prefixes)
        lines.append(f"unset _none $(env | sed -n '{edits}')")
    lines += [f"export {name}={quote(value)}" for name, value in command.environment.items()]
    # Closing a channel ends no command, so a scheduler that is down would collect them.
    limit = f"$(command -v timeout >/dev/null && echo timeout -s KILL {math.ceil(seconds) + 2})"
    words = f"{limit} {join(map(str, command.words))}"
    if isinstance(command.stdin, Path) or not command.stdin:
        lines.append(f"{words} <{quote(str(command.stdin or os.devnull))}")
    else:
        lines.append(f"printf %s {quote(command.stdin)} | {words}")
    # In braces, so that nothing runs if the connection breaks before all of it has arrived.
    return "{\n" + "\n".join(lines) + "\n}\n"
