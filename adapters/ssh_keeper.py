"""The process that holds an account's SSH connections to one host.

Started by: the first manager that needs it, with a listening socket as standard input.
Runs as:    the job's account.
Owns:       the connections, each of which carries as many channels as the server allows.
If killed:  whatever was under way is retried, through a new keeper.

It exits with the site's launcher, or when it has been idle for a while.
"""

import json
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import paramiko
import psutil

from adapters import descriptors
from adapters.commands import MAX_OUTPUT_BYTES
from adapters.errors import Misconfigured, Unavailable
from adapters.ssh import KeeperConnection
from gsi.errors import GsiError
from gsi.ssh import log_in

_IDLE_SECONDS = 600.0
_CHECK_SECONDS = 1.0
_KEEPALIVE_SECONDS = 30
_PAUSE_AFTER_FAILURE_SECONDS = 1.0
_PAUSE_AFTER_REFUSAL_SECONDS = 10.0  # servers ban an address that keeps failing to log in
_CHUNK_BYTES = 1 << 16

_CONNECTION_ERRORS = (OSError, EOFError, paramiko.SSHException)


class _DescriptorQuota:
    """A share of the limit on open files. If descriptors ran out, every channel would be lost."""

    def __init__(self, what: str, one_in: int) -> None:
        self._what, self._one_in = what, one_in
        self._used, self._lock = 0, threading.Lock()

    @contextmanager
    def reserve(self, host: str, count: int = 1) -> Iterator[None]:
        maximum = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // self._one_in
        with self._lock:
            if self._used + count > maximum:
                raise Unavailable(
                    f"only {maximum} {self._what} can be open to {host} by SSH; "
                    "for more, the site's admin must raise the hard limit on open files"
                )
            self._used += count
        try:
            yield
        finally:
            with self._lock:
                self._used -= count


# A channel takes three descriptors, and a share of a connection's.
_TRANSFERS = _DescriptorQuota("streams and transfers", one_in=5)
_COMMANDS = _DescriptorQuota("commands", one_in=20)
# A stream keeps its channel until its job has ended, and a job needs another channel to end.
# So streams may use only half of the quota of transfers.
_STREAMS = _DescriptorQuota("streams", one_in=10)


class _ConnectionPool:
    """The SSH connections to one host. Another is opened when all of them are full."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._destination = f"{settings['user']}@{settings['host']}"
        self._clients: list[paramiko.SSHClient] = []
        self._lock = threading.Lock()
        self._failure: tuple[float, Unavailable] | None = None

    def channel(self) -> paramiko.Channel:
        with self._lock:
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1].with_traceback(None)
            for client in self._clients[::-1]:  # the newest is the likeliest to have room
                try:
                    return self._session(client)
                except paramiko.ChannelException:  # the server allows no more channels on this one
                    continue
                except _CONNECTION_ERRORS:
                    client.close()
                    self._clients.remove(client)
            try:
                client = self._connect()
                channel = self._session(client)
            except Misconfigured as error:
                self._failure = time.monotonic() + _PAUSE_AFTER_REFUSAL_SECONDS, error
            except _CONNECTION_ERRORS as error:
                failure = Unavailable(f"cannot connect to {self._destination} by SSH: {error}")
                self._failure = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS, failure
            else:
                self._clients.append(client)
                return channel
            raise self._failure[1]

    def _session(self, client: paramiko.SSHClient) -> paramiko.Channel:
        if not (transport := client.get_transport()):
            raise EOFError("the connection has closed")
        transport.set_keepalive(_KEEPALIVE_SECONDS)
        return transport.open_session(timeout=self._settings["seconds"])

    def _connect(self) -> paramiko.SSHClient:
        settings, seconds = self._settings, self._settings["seconds"]
        known_hosts, key = map(os.path.expanduser, (settings["known_hosts"], settings["key"]))
        if key and not os.access(key, os.R_OK):
            raise Misconfigured(f"cannot read the SSH key {key}; the site's admin must provide it")
        connection = socket.create_connection((settings["host"], settings["port"]), seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        destination = settings["user"], settings["host"], settings["port"]
        try:
            return log_in(connection, *destination, known_hosts=known_hosts, key=key)
        except GsiError as error:
            raise Misconfigured(str(error)) from None


def _serve(connection: socket.socket, connections: _ConnectionPool, host: str) -> None:
    """Handle one request from a manager: a reservation, an SFTP channel or a command."""
    manager = KeeperConnection(connection, host)
    with connection, suppress(Unavailable, *_CONNECTION_ERRORS), ExitStack() as stack:
        request = manager.receive_message()
        try:
            if streams := request.get("streams"):
                with _STREAMS.reserve(host, streams):
                    manager.send_message({})
                    connection.recv(1)  # until the manager exits
                return
            is_sftp = request["script"] is None
            stack.enter_context((_TRANSFERS if is_sftp else _COMMANDS).reserve(host))
            channel = stack.enter_context(connections.channel())
        except Unavailable as error:
            manager.send_message(
                {"error": str(error), "is_barred": isinstance(error, Misconfigured)}
            )
            return
        if is_sftp:
            channel.invoke_subsystem("sftp")
            manager.send_message({})
            _copy_both_ways(connection, channel)
        else:
            manager.send_message(_run(channel, request["script"], request["seconds"]))


def _copy_both_ways(connection: socket.socket, channel: paramiko.Channel) -> None:
    """Relay SFTP. One direction at a time is enough, as one side's messages are few and short."""
    while True:
        ready = descriptors.readable([connection.fileno(), channel.fileno()])
        is_outgoing = channel.fileno() not in ready
        source, sink = (connection, channel) if is_outgoing else (channel, connection)
        if not (data := source.recv(_CHUNK_BYTES)):
            return
        sink.sendall(data)


def _run(channel: paramiko.Channel, script: str, seconds: float) -> dict[str, Any]:
    """Run a script. The result's status is None if the script exceeded its time or output limit."""
    deadline, stdout, stderr = time.monotonic() + seconds, bytearray(), bytearray()
    channel.settimeout(seconds)
    channel.exec_command("exec /bin/sh")
    channel.sendall(os.fsencode(script))
    channel.shutdown_write()
    status = None
    while (seconds_left := deadline - time.monotonic()) > 0:
        has_exited = channel.exit_status_ready()
        if channel.recv_ready():
            stdout += channel.recv(_CHUNK_BYTES)
        elif channel.recv_stderr_ready():
            stderr += channel.recv_stderr(_CHUNK_BYTES)
        elif not (channel.eof_received or channel.closed):
            descriptors.readable([channel.fileno()], min(seconds_left, _CHECK_SECONDS))
        elif not has_exited:
            channel.status_event.wait(seconds_left)
        elif (status := channel.recv_exit_status()) < 0 or not channel.eof_received:
            raise EOFError("the connection broke before the command had ended")
        else:
            break
        if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
            break
    texts = {"stdout": os.fsdecode(bytes(stdout)), "stderr": os.fsdecode(bytes(stderr))}
    return {"status": status, **texts}


def main(settings: dict[str, Any]) -> None:
    descriptors.raise_open_file_limit()
    listener, connections = socket.socket(fileno=0), _ConnectionPool(settings)
    used_at = time.monotonic()
    threads: list[threading.Thread] = []
    with suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(settings["owner"])
        while launcher.status() != psutil.STATUS_ZOMBIE and launcher.is_running():
            if descriptors.readable([listener.fileno()], _CHECK_SECONDS):
                arguments = listener.accept()[0], connections, settings["host"]
                threads.append(threading.Thread(target=_serve, args=arguments, daemon=True))
                threads[-1].start()
                used_at = time.monotonic()
            if threads := [thread for thread in threads if thread.is_alive()]:
                used_at = time.monotonic()
            elif time.monotonic() > used_at + _IDLE_SECONDS:
                break
    Path(settings["address"]).unlink(missing_ok=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)
