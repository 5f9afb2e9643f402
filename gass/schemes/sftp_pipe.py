"""An SFTP session through the system's `ssh`, in the form of a socket for paramiko's client."""

import os
import socket
import subprocess
import tempfile
from pathlib import Path

from gass.errors import TransferError
from gram.locations import Url
from gsi.channel import CONNECT_SECONDS
from gsi.framing import token
from gsi.ssh import NO_SSH, SFTP_INIT, SFTP_VERSION, LoginRefused, SshLogin, login_error

_CHUNK_BYTES = 1 << 16
_MAX_GREETING_BYTES = 1 << 20


class SftpPipe:
    """A session that has logged in. `ssh` exits when this process closes its end, or dies."""

    def __init__(self, user: str, url: Url, seconds: float, address: str) -> None:
        """Log in to the URL's host at `address`. Raises `TransferError` or `ConnectionError`."""
        self._name, self._has_sent_init = f"{user}@{url.host}", False
        login = SshLogin.of_site(
            user, url.host, url.port, seconds=min(seconds, CONNECT_SECONDS), address=address
        )
        self._socket, ssh_end = socket.socketpair()
        self._socket.settimeout(seconds)
        with ssh_end, tempfile.TemporaryFile() as log:
            try:
                self._process = subprocess.Popen(
                    [*login.session_command("none", "-s"), "sftp"],
                    stdin=ssh_end.fileno(),
                    stdout=ssh_end.fileno(),
                    stderr=log,
                    cwd=Path("/"),
                )
            except FileNotFoundError:
                raise TransferError(NO_SSH) from None
            ssh_end.close()
            try:
                self._unread = self._start_sftp()
            except OSError as error:
                self.close()
                if isinstance(error, TimeoutError | TransferError):
                    raise
                failure = login_error(self._name, os.fsdecode(os.pread(log.fileno(), 1 << 16, 0)))
                is_refusal = isinstance(failure, LoginRefused)
                raise (TransferError(str(failure)) if is_refusal else failure) from None

    def _start_sftp(self) -> bytes:
        """Return the start of the server's first packet, without the login shell's greeting."""
        self._socket.sendall(token(SFTP_INIT))
        received = b""
        while (position := received.find(SFTP_VERSION, 4)) < 0:
            if len(received) > _MAX_GREETING_BYTES:
                raise TransferError(f"{self._name} does not reply as an SFTP server does")
            if not (data := self._socket.recv(_CHUNK_BYTES)):
                raise ConnectionResetError
            received += data
        return received[position - 4 :]

    def send(self, data: bytes) -> int:
        if not self._has_sent_init:  # paramiko's first packet has been sent for it.
            self._has_sent_init = True
            return len(data)
        return self._socket.send(data)

    def recv(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        return data or self._socket.recv(size)

    def close(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def get_name(self) -> str:
        """Return the host's name, which paramiko needs for its log."""
        return self._name
