"""The command lines that run the system's `ssh`, and the meaning of its error messages.

One `ssh`, the master, logs in and keeps the connection. Each session is another `ssh` that uses the
master's control socket, and so needs no login.
"""

import fcntl
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gsi.errors import GsiError

DEFAULT_PORT = 22
NO_SSH = "the ssh command was not found; install OpenSSH's client"
SFTP_INIT = b"\x01\0\0\0\x03"  # the first packet of a client
#: An SFTP server's first packet has these bytes after its length. Any earlier output is a greeting.
SFTP_VERSION = b"\x02\0\0\0\x03"

_DEFAULT_KEYS = ("id_rsa", "id_ecdsa", "id_ed25519")
_CHECK_SECONDS = 10
_MESSAGE_CHARACTERS = 400
# A user's configuration may ask for these things, which only suit a session on a terminal.
_NO_EXTRAS = (
    *("-T", "-a", "-x", "-o", "ClearAllForwardings=yes"),
    *("-o", "RemoteCommand=none", "-o", "PermitLocalCommand=no"),
)
_PROXY_FAILED = "UNKNOWN port 65535"
_NOT_A_CAUSE = re.compile(
    rf"Warning: Permanently added|Pseudo-terminal|@|\*\* |debug\d|kex_exchange|.*{_PROXY_FAILED}"
)
# Each message with which `ssh` gives up on a login, and the cure. A retry would not help.
_REFUSALS = {
    "REVOKED HOST KEY": "ask the host's admin about its key",
    "IDENTIFICATION HAS CHANGED": "if the key was changed on purpose, replace it in known_hosts",
    "Host key verification failed": "check the host's key, and add it to known_hosts",
    "UNPROTECTED PRIVATE KEY": "others can read the private key, so run chmod 600 on it",
    r"Permission denied \(|Too many authentication failures": "check the user name and the key",
    "Bad configuration option|Bad owner or permissions": "correct the configuration of ssh",
}


class LoginRefused(GsiError):
    """One side of an SSH login has refused the other."""


@dataclass(frozen=True)
class SshLogin:
    """A way to log in to a host. `ssh` must run in the folder that has the control socket.

    The socket has a relative path, because the address of a socket has only about 100 bytes.
    """

    words: Sequence[str]  # the options of `ssh` that choose the host, and then the host
    socket_name: str = "control"
    is_users_own: bool = False  # It uses the user's configuration, and may need a person.

    @classmethod
    def of_user(cls, user: str, host: str, port: int) -> Self:
        """Return the login that the user's `ssh HOST` makes. `user` and `port` may be empty."""
        words = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
        return cls([*words, "--", host], is_users_own=True)

    @classmethod
    def of_site(
        cls,
        user: str,
        host: str,
        port: int,
        *,
        seconds: float,
        known_hosts: str = "~/.ssh/known_hosts",
        key: str = "",
        address: str = "",
    ) -> Self:
        """Return a login that asks no questions and reads none of the account's configuration.

        With `address`, it connects there, but still expects the key of `host`.
        """
        options = [
            *("BatchMode=yes", "StrictHostKeyChecking=yes", "UpdateHostKeys=no", "CheckHostIP=no"),
            f"ConnectTimeout={max(1, round(seconds))}",
            f"UserKnownHostsFile={_as_option(known_hosts)}",
            *_key_options(key),
        ]
        if address:
            options.append(f"HostKeyAlias={host if port == DEFAULT_PORT else f'[{host}]:{port}'}")
        words = [word for option in options for word in ("-o", option)]
        return cls(["-F", os.devnull, *words, "-l", user, "-p", str(port), "--", address or host])

    def master_command(self, idle_seconds: float, *, may_ask: bool = False) -> list[str]:
        """Return a command that exits after the login, and leaves the master in the background."""
        options = [
            *("-f", "-N", "-S", self.socket_name, "-o", "ControlMaster=yes"),
            *("-o", f"ControlPersist={max(1, round(idle_seconds))}"),
            *("-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=3"),
            *(() if may_ask else ("-o", "BatchMode=yes")),
        ]
        return ["ssh", *_NO_EXTRAS, *options, *self.words]

    def session_command(self, control_path: str, *options: str) -> list[str]:
        """Return a command that opens a session, by default with the login shell.

        If the master refuses a session, `ssh` logs in again. That must not ask a user for a second
        factor, so it then gets a proxy command that fails.
        """
        no_login = ("-o", "ProxyCommand=false") if self.is_users_own else ()
        sharing = "-S", control_path, "-o", "ControlMaster=no"
        return ["ssh", *_NO_EXTRAS, *sharing, *no_login, *options, *self.words]

    def find_master(self, folder: Path) -> str | None:
        """Return the control path of a running master: gramway's, or else one of the user's."""
        own = folder / self.socket_name
        if own.exists() and self.control(folder, "check", self.socket_name):
            return self.socket_name
        if self.is_users_own:
            match = re.search(r"(?m)^controlpath (.+)", self._run(folder, "-G").stdout)
            if match and self.control(folder, "check", match[1]):
                return match[1]
        return None

    @contextmanager
    def locked(self, folder: Path, *, waits: bool) -> Iterator[None]:
        """Hold the right to log in, so that two processes do not both ask for a password."""
        with (folder / f"{self.socket_name}.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            except BlockingIOError:
                raise ConnectionError("another command is logging in by SSH") from None
            yield

    def error(self, folder: Path, name: str, stderr: str) -> "LoginRefused | ConnectionError":
        """Return the error for a master that has failed with this output."""
        if _PROXY_FAILED in stderr:  # A master hides what its jump host says, so ask without one.
            options = "-o", "BatchMode=yes", "-o", "ControlPath=none", *_NO_EXTRAS
            stderr = self._run(folder, *options, command=["true"]).stderr or stderr
        return login_error(name, stderr)

    def control(self, folder: Path, order: str, control_path: str) -> bool:
        """Send a master an order, such as `check` or `exit`. Return True if it was carried out."""
        return not self._run(folder, "-S", control_path, "-O", order).returncode

    def _run(
        self, folder: Path, *options: str, command: Sequence[str] = ()
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                ["ssh", *options, *self.words, *command],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                cwd=folder,
                errors="replace",
                timeout=_CHECK_SECONDS,
                start_new_session=True,  # Without a terminal, it cannot ask for a password.
            )
        except FileNotFoundError:
            raise LoginRefused(NO_SSH) from None
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess("ssh", 1, "", "")


def _key_options(key: str) -> Iterator[str]:
    if key:
        yield from (f"IdentityFile={_as_option(key)}", "IdentitiesOnly=yes", "IdentityAgent=none")
        return
    # `ssh` itself would look in the home of the password file, which may not be $HOME.
    for path in (os.path.expanduser(f"~/.ssh/{name}") for name in _DEFAULT_KEYS):
        if os.path.exists(path):
            yield f"IdentityFile={_as_option(path)}"


def _as_option(path: str) -> str:
    """Return a path as the value of an option, in which `ssh` reads quotes and expands `%`."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", os.path.expanduser(path)).replace("%", "%%")
    return f'"{escaped}"'


def last_words(stderr: str) -> str:
    """Return the end of what `ssh` has printed, on one line. A server's banner comes earlier."""
    lines = [line for line in map(str.strip, stderr.splitlines()) if not _NOT_A_CAUSE.match(line)]
    last_lines = list(dict.fromkeys(line.rstrip(".") for line in lines if line))[-2:]
    return "; ".join(last_lines)[-_MESSAGE_CHARACTERS:] or "ssh gave no reason"


def login_error(destination: str, stderr: str) -> LoginRefused | ConnectionError:
    """Return the error for a login that has failed. A `ConnectionError` may be temporary."""
    for pattern, cure in _REFUSALS.items():
        if re.search(pattern, stderr):
            cause = last_words(stderr)
            return LoginRefused(f"cannot log in to {destination} by SSH ({cause}); {cure}")
    return ConnectionError(f"cannot connect to {destination} by SSH ({last_words(stderr)})")
