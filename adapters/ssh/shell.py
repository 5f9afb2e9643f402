"""The client of the SSH keeper, which runs commands and SFTP on another host.

Managers are short-lived, so the process `adapters.ssh.keeper` holds the SSH sessions. Each
connection to the keeper's socket carries a JSON request and a JSON response. After a request for
SFTP, its packets follow.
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
from dataclasses import replace
from pathlib import Path
from shlex import join, quote
from typing import Any

from adapters import commands
from adapters.commands import NO_FILTER, Command, Reply, VariableFilter
from adapters.errors import Misconfigured, NotInstalled, Unavailable
from adapters.service import Ssh
from common import linux
from gram.contacts import ssh_destination
from gsi.framing import token
from gsi.ssh import SshLogin

MAX_MESSAGE_BYTES = 8 * commands.MAX_OUTPUT_BYTES  # JSON can take six characters for a byte

_START_MARKER = "gramway begins here\n"  # Earlier output is not from this command.
_NOT_FOUND = 127
# These are the statuses that a shell reports for a crash. Other statuses above 128 are PBS's own.
_CRASHES = {128 + sig: -sig for sig in (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV)}
_LAUNCHER_PID = os.getpid()  # the launcher imports this module before it forks a manager
_KEEPER_SECONDS = 10.0  # allowed for the keeper itself, on top of connecting and the command


class KeeperConnection:
    """A socket between a manager and the SSH keeper.

    Every error is raised as `Unavailable`, so that it is never mistaken for an error about a file.
    """

    def __init__(self, connection: socket.socket, host: str) -> None:
        self._socket, self._host = connection, host
        self.is_lost = False

    def send(self, data: bytes) -> int:
        try:
            return self._socket.send(data)
        except OSError as error:
            raise self._mark_lost(error) from None

    def recv(self, size: int) -> bytes:
        try:
            if data := self._socket.recv(size):
                return data
        except OSError as error:
            raise self._mark_lost(error) from None
        raise self._mark_lost(None)

    def send_message(self, message: dict[str, Any]) -> None:
        data = memoryview(token(json.dumps(message).encode()))
        while data:
            data = data[self.send(data) :]  # type: ignore[arg-type]

    def receive_message(self) -> dict[str, Any]:
        return dict(json.loads(self._read_exactly(int.from_bytes(self._read_exactly(4)))))

    def close(self) -> None:
        self._socket.close()

    def get_name(self) -> str:
        """Return the host's name, which paramiko needs for its log."""
        return self._host

    def _read_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < min(size, MAX_MESSAGE_BYTES):
            data += self.recv(size - len(data))
        return bytes(data)

    def _mark_lost(self, error: OSError | None) -> Unavailable:
        self.is_lost = True
        what = "timed out" if isinstance(error, TimeoutError) else "was lost"
        return Unavailable(f"the SSH connection to {self._host} {what}")


class SshShell:
    """A `Shell` that runs commands on another host, through the account's SSH keeper."""

    def __init__(self, ssh: Ssh, account: str, socket_folder: Path, seconds: float) -> None:
        """`socket_folder` is a local folder that only the account can enter."""
        self._host, self._folder, self._seconds = ssh.host, socket_folder, seconds
        self._key = os.path.expanduser(ssh.key.replace("{account}", account))
        login = _login_for(ssh, account, self._key, seconds)
        digest = hashlib.sha256(repr([socket.gethostname(), login, _LAUNCHER_PID]).encode())
        self._name = f".ssh-{digest.hexdigest()[:16]}"
        own = ssh.own_login
        self._settings = {
            "login": vars(login if own else replace(login, socket_name=f"{self._name}.control")),
            "folder": own.folder if own else str(socket_folder),
            "name": own.address if own else f"{ssh.user_for(account)}@{ssh.host}",
            "seconds": seconds,
            "login_seconds": own and own.idle_seconds,
            "owner": _LAUNCHER_PID,
        }

    def run(self, command: Command, seconds: float, unwanted: VariableFilter = NO_FILTER) -> Reply:
        script = _script(command, unwanted, seconds)
        channel, response = self._open("run", seconds, script)
        channel.close()
        stdout, stderr = (response[key].partition(_START_MARKER)[2] for key in ("stdout", "stderr"))
        status = response["status"]
        if status is None:
            raise commands.limit_exceeded(
                commands.name_of(command), seconds, os.fsencode(stdout), os.fsencode(stderr)
            )
        if _START_MARKER not in response["stdout"]:
            message = Reply(status, response["stdout"], response["stderr"]).complaint
            raise Unavailable(f"{self._host} could not run /bin/sh ({message})")
        reply = Reply(_CRASHES.get(status, status), stdout, stderr)
        if reply.status == _NOT_FOUND:
            raise NotInstalled(f"{command.words[0]} on {self._host}", reply.complaint)
        return reply

    def sftp(self) -> KeeperConnection:
        return self._open("sftp")[0]

    def close_sessions(self) -> None:
        """Have the keeper close its sessions now, since the server limits their number."""
        self._open("close")[0].close()

    def _open(
        self, action: str, seconds: float = 0, script: str = ""
    ) -> tuple[KeeperConnection, dict[str, Any]]:
        if self._key and not os.access(self._key, os.R_OK):
            message = f"cannot read the SSH key {self._key}; the site's admin must provide it"
            raise Misconfigured(message)
        try:
            connection = self._connect()
        except OSError as error:
            raise Unavailable(f"cannot start the SSH keeper in {self._folder}: {error}") from None
        connection.settimeout(2 * self._seconds + seconds + _KEEPER_SECONDS)
        channel = KeeperConnection(connection, self._host)
        channel.send_message({"action": action, "seconds": seconds, "script": script})
        response = channel.receive_message()
        if error_text := response.get("error"):
            channel.close()
            raise (Misconfigured if response["is_barred"] else Unavailable)(error_text)
        connection.settimeout(self._seconds)
        return channel, response

    def _connect(self) -> socket.socket:
        """Connect to the keeper, and start one if none is listening."""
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
                [sys.executable, "-P", "-m", "adapters.ssh.keeper", settings],
                stdin=listener.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )


def _login_for(ssh: Ssh, account: str, key: str, seconds: float) -> SshLogin:
    if ssh.own_login:
        return SshLogin.of_user(*ssh_destination(ssh.own_login.address))
    known_hosts = ssh.known_hosts.replace("{account}", account)
    destination = ssh.user_for(account), ssh.host, ssh.port
    return SshLogin.of_site(*destination, seconds=seconds, known_hosts=known_hosts, key=key)


def _script(command: Command, unwanted: VariableFilter, seconds: float) -> str:
    """Return the shell code that runs a command on the host."""
    lines = [f"printf %s {quote(_START_MARKER)}; printf %s {quote(_START_MARKER)} >&2"]
    if unwanted.prefixes:
        edits = "".join(f"/^{prefix}/d;" for prefix in unwanted.exceptions)
        edits += "".join(rf"s/^\({prefix}[A-Z0-9_]*\)=.*/\1/p;" for prefix in unwanted.prefixes)
        lines.append(f"unset _none $(env | sed -n '{edits}')")
    lines += [f"export {name}={quote(value)}" for name, value in command.environment.items()]
    # Closing a session does not stop its command, so they would pile up if the scheduler is down.
    limit = f"$(command -v timeout >/dev/null && echo timeout -s KILL {math.ceil(seconds) + 2})"
    words = f"{limit} {join(map(str, command.words))}"
    if isinstance(command.stdin, Path) or not command.stdin:
        lines.append(f"{words} <{quote(str(command.stdin or os.devnull))}")
    else:
        lines.append(f"printf %s {quote(command.stdin)} | {words}")
    return "\n".join(lines)
