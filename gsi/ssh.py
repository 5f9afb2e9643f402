"""Logging in by SSH with an account's keys, to a host whose key is known. It is slow to import."""

import logging
import socket
from contextlib import suppress
from pathlib import Path

import paramiko

from gsi.errors import GsiError

_SYSTEM_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"

# It logs tracebacks of the very faults that it raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


def log_in(
    connection: socket.socket, user: str, host: str, port: int, *, known_hosts: str, key: str = ""
) -> paramiko.SSHClient:
    """A refusal by either side is a `GsiError`. With no `key`, the usual ones are tried."""
    client, seconds = paramiko.SSHClient(), connection.gettimeout()
    client.set_missing_host_key_policy(_Stranger(known_hosts))
    _learn_host_keys(client, [_SYSTEM_KNOWN_HOSTS, known_hosts])
    try:
        client.connect(
            host,
            port,
            user,
            key_filename=key or None,
            look_for_keys=not key,
            allow_agent=not key,
            sock=connection,
            timeout=seconds,
            banner_timeout=seconds,
            auth_timeout=seconds,
        )
    except Exception as error:
        transport = client.get_transport()
        is_up = bool(transport and transport.is_active() and transport.initial_kex_done)
        client.close()
        if isinstance(error, paramiko.BadHostKeyException):
            cure = "if it was changed on purpose, replace its line"
            raise GsiError(f"{host} has another host key than {known_hosts} says; {cure}") from None
        if is_up and not isinstance(error, GsiError) and "timeout" not in str(error):
            cure = "add the account's key to its authorized_keys there, with no pass phrase"
            raise GsiError(f"cannot log in to {user}@{host} by SSH; {cure}") from None
        raise
    return client


class _Stranger(paramiko.MissingHostKeyPolicy):
    def __init__(self, known_hosts: str) -> None:
        self._known_hosts = known_hosts

    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        raise GsiError(
            f"the host key of {hostname} ({key.fingerprint}) is not in {self._known_hosts}; "
            "check it, and add it with ssh-keyscan"
        )


def _learn_host_keys(client: paramiko.SSHClient, files: list[str]) -> None:
    """Line by line, because paramiko gives up on a whole file at a marker such as @revoked."""
    lines: list[list[str]] = []
    for file in files:
        with suppress(OSError):
            lines += map(str.split, Path(file).read_text("utf-8-sig", "replace").splitlines())
    revoked = {words[3] for words in lines if words[:1] == ["@revoked"] and len(words) > 3}
    for words in lines:
        if len(words) > 2 and words[0][0] not in "#@" and words[2] not in revoked:
            with suppress(Exception):
                if entry := paramiko.hostkeys.HostKeyEntry.from_line(" ".join(words)):
                    client.get_host_keys()._entries.append(entry)  # type: ignore[attr-defined]
