"""SSH login with an account's keys, to a host whose key is known. This is slow to import."""

import logging
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import paramiko

from common.text import NotText, read_text
from gsi.errors import GsiError

_SYSTEM_KNOWN_HOSTS = "/etc/ssh/ssh_known_hosts"
_PARAMIKO_TIMEOUT = "timeout"  # Only this word in paramiko's text tells a time-out from a refusal.

# paramiko logs a traceback for each error that it also raises.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


class LoginTimeout(paramiko.SSHException):
    """The host did not reply to the login in time. Unlike a refusal, this may be temporary."""


def log_in(
    connection: socket.socket, user: str, host: str, port: int, *, known_hosts: str, key: str = ""
) -> paramiko.SSHClient:
    """Log in over an open connection. Raise `GsiError` if either side refuses the other.

    Without `key`, the account's default keys and its SSH agent are tried.
    """
    client, seconds = paramiko.SSHClient(), connection.gettimeout()
    client.set_missing_host_key_policy(_RefuseUnknownHost(known_hosts))
    _load_host_keys(client, [_SYSTEM_KNOWN_HOSTS, known_hosts])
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
        is_connected = bool(transport and transport.is_active() and transport.initial_kex_done)
        client.close()
        if isinstance(error, paramiko.BadHostKeyException):
            hint = "if it was changed on purpose, replace its line"
            raise GsiError(f"the host key of {host} does not match {known_hosts}; {hint}") from None
        if not is_connected or isinstance(error, GsiError):
            raise
        if _PARAMIKO_TIMEOUT in str(error):
            raise LoginTimeout(f"the SSH login to {user}@{host} timed out") from None
        hint = "add the account's key to its authorized_keys there, with no pass phrase"
        raise GsiError(f"cannot log in to {user}@{host} by SSH; {hint}") from None
    return client


@dataclass
class _RefuseUnknownHost(paramiko.MissingHostKeyPolicy):
    known_hosts: str

    def missing_host_key(self, client: object, hostname: str, key: paramiko.PKey) -> None:
        raise GsiError(
            f"the host key of {hostname} ({key.fingerprint}) is not in {self.known_hosts}; "
            "check it, and add it with ssh-keyscan"
        )


def _load_host_keys(client: paramiko.SSHClient, files: list[str]) -> None:
    """Load host keys line by line, because paramiko rejects a file with a marker like @revoked."""
    lines: list[list[str]] = []
    for file in files:
        try:
            lines += map(str.split, read_text(Path(file), "replace").splitlines())
        except OSError as error:
            if isinstance(error, NotText):  # To skip such a file could hide a revoked key.
                raise GsiError(f"cannot read {file}: {error}") from None
    revoked = {fields[3] for fields in lines if fields[:1] == ["@revoked"] and len(fields) > 3}
    for fields in lines:
        if len(fields) > 2 and fields[0][0] not in "#@" and fields[2] not in revoked:
            with suppress(Exception):
                if entry := paramiko.hostkeys.HostKeyEntry.from_line(" ".join(fields)):
                    client.get_host_keys()._entries.append(entry)  # type: ignore[attr-defined]
