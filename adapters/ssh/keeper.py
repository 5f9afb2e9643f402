"""The SSH keeper: the process that holds an account's sessions on one host.

Started by: the first manager that needs it, with a listening socket as standard input.
Runs as:    the job's account.
Owns:       the `ssh` processes: a few shells and one SFTP session, all on one login.
If killed:  whatever was under way is retried, through a new keeper.

It closes its sessions when they have been idle for a minute. It exits with the site's launcher, or
when it has been idle for ten minutes.
"""

import asyncio
import json
import os
import socket
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil

from adapters import descriptors
from adapters.errors import Misconfigured, Unavailable
from adapters.ssh.connection import Connection, SessionRefused
from adapters.ssh.shared_sftp import SharedSftp
from adapters.ssh.shell_pool import ShellPool
from gsi.framing import token
from gsi.ssh import SshLogin

_IDLE_SESSION_SECONDS, _IDLE_SECONDS = 60.0, 600.0
_CHECK_SECONDS = 0.5


class Keeper:
    """The server of managers' requests. Each comes on a connection of its own."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._shells = connection, ShellPool(connection)
        self._sftp: SharedSftp | None = None
        self._sftp_lock = asyncio.Lock()
        self._clients, self._used_at = 0, time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._clients else time.monotonic() - self._used_at

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients += 1
        with closing(writer), suppress(asyncio.IncompleteReadError, OSError):
            try:
                await self._handle(reader, writer)
            except Unavailable as error:
                _send(writer, {"error": str(error), "is_barred": isinstance(error, Misconfigured)})
        self._clients, self._used_at = self._clients - 1, time.monotonic()

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        request = json.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
        match request["action"]:
            case "run":
                script, seconds = request["script"], request["seconds"]
                _send(writer, await self._shells.run(script, seconds, lambda: not reader.at_eof()))
            case "sftp":
                sftp = await self._shared_sftp()
                _send(writer, {})
                await sftp.serve(reader, writer)
            case "close":
                self.close_sessions()
                _send(writer, {})

    async def _shared_sftp(self) -> SharedSftp:
        async with self._sftp_lock:
            if not (self._sftp and self._sftp.is_usable):
                self._close_sftp()
                try:
                    self._sftp = await SharedSftp.open(self._connection)
                except SessionRefused:
                    self._shells.close_idle()  # They may hold all the sessions that are allowed.
                    raise
            return self._sftp

    def _close_sftp(self) -> None:
        if self._sftp:
            self._sftp.close()
        self._sftp = None

    def close_sessions(self) -> None:
        self._shells.close_idle()
        self._close_sftp()


def _send(writer: asyncio.StreamWriter, message: dict[str, Any]) -> None:
    writer.write(token(json.dumps(message).encode()))


async def main(settings: dict[str, Any]) -> None:
    descriptors.raise_open_file_limit()
    connection = Connection(
        SshLogin(**settings["login"]),
        Path(settings["folder"]),
        settings["name"],
        settings["seconds"],
        settings["login_seconds"] or _IDLE_SECONDS,
    )
    keeper = Keeper(connection)
    # Python 3.13 would look the socket up by a path that only the process which bound it can use.
    options: dict[str, Any] = {"cleanup_socket": False} if sys.version_info >= (3, 13) else {}
    await asyncio.start_unix_server(
        keeper.serve, sock=socket.socket(fileno=0), backlog=socket.SOMAXCONN, **options
    )
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(settings["owner"])
        while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
            if keeper.idle_seconds > _IDLE_SECONDS:
                break
            if keeper.idle_seconds > _IDLE_SESSION_SECONDS:
                keeper.close_sessions()
            await asyncio.sleep(_CHECK_SECONDS)
    Path(settings["address"]).unlink(missing_ok=True)
    keeper.close_sessions()
    connection.close()
    os._exit(0)  # A normal exit would wait for the requests that are under way.


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
