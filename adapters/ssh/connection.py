"""The SSH keeper's connection to its host, which is made again when it has been lost."""

import asyncio
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from adapters.errors import Misconfigured, Unavailable
from gram.contacts import LOGIN_NEEDED
from gsi.ssh import NO_SSH, LoginRefused, SshLogin, last_words

_PAUSE_AFTER_FAILURE_SECONDS = 1.0
_PAUSE_AFTER_REFUSAL_SECONDS = 10.0  # Servers ban an address that keeps failing to log in.
_MAX_GREETING_BYTES = 1 << 20


class Session:
    """One `ssh` process, whose standard streams lead to a program on the host."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._process, self._is_closed = process, False
        self.stdin, self.stdout, self.stderr = process.stdin, process.stdout, process.stderr

    @property
    def is_open(self) -> bool:
        has_ended = self._process.returncode is not None or self.stdout.at_eof()
        return not (self._is_closed or has_ended)

    def close(self) -> None:
        self._is_closed = True
        self.stdin.close()
        with suppress(ProcessLookupError):
            self._process.kill()


class SessionRefused(Unavailable):
    """The login works, but a session has ended before its program said anything."""


class Connection:
    """The master connection to one host, and the source of sessions on it."""

    def __init__(
        self, login: SshLogin, folder: Path, name: str, seconds: float, idle_seconds: float
    ) -> None:
        """`name` is for messages. A master that this class starts ends after `idle_seconds`."""
        self.name, self.seconds, self.is_users_own = name, seconds, login.is_users_own
        self._login, self._folder, self._idle_seconds = login, folder, idle_seconds
        self._lock = asyncio.Lock()
        self._failure: tuple[float, Unavailable] | None = None
        self._needs_person = False

    async def open_session(
        self, *, command: str, is_subsystem: bool = False, first_input: bytes, marker: bytes
    ) -> tuple[Session, bytes]:
        """Start a program on the host, and return it with its output up to the end of `marker`.

        An empty `command` starts the login shell. Raises `Unavailable`.
        """
        async with self._lock:
            control_path = await asyncio.to_thread(self._find_or_start_master)
        words = self._login.session_command(control_path, *(["-s"] if is_subsystem else []))
        process = await asyncio.create_subprocess_exec(
            *words,
            *filter(None, [command]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._folder,
            limit=_MAX_GREETING_BYTES,
        )
        session = Session(process)
        try:
            async with asyncio.timeout(self.seconds):
                session.stdin.write(first_input)
                try:
                    return session, await session.stdout.readuntil(marker)
                except asyncio.IncompleteReadError as error:
                    output = error.partial + await session.stderr.read(_MAX_GREETING_BYTES)
            cause = last_words(os.fsdecode(output))
            if "Session open refused" in os.fsdecode(output):
                cause = "the server allows no more sessions on the connection"
        except (TimeoutError, asyncio.LimitOverrunError):
            cause = "it did not start in time; check that no start-up file there waits for input"
        session.close()
        what = "SFTP" if is_subsystem else "/bin/sh"
        raise SessionRefused(f"cannot start {what} on {self.name} by SSH ({cause})")

    def close(self) -> None:
        """End the master, unless it is the user's login, which may have cost a second factor."""
        if not self.is_users_own:
            with suppress(LoginRefused):
                self._login.control(self._folder, "exit", self._login.socket_name)

    def _find_or_start_master(self) -> str:
        try:
            if control_path := self._login.find_master(self._folder):
                return control_path
            if self._failure and (self._needs_person or time.monotonic() < self._failure[0]):
                raise self._failure[1].with_traceback(None)
            self._log_in()
            return self._login.socket_name
        except LoginRefused as error:
            self._needs_person = self.is_users_own  # So it fails once, and not every few seconds.
            message = LOGIN_NEEDED.format(site=self.name)
            failure = Unavailable(message) if self._needs_person else Misconfigured(str(error))
            self._failure = time.monotonic() + _PAUSE_AFTER_REFUSAL_SECONDS, failure
        except ConnectionError as error:
            self._failure = time.monotonic() + _PAUSE_AFTER_FAILURE_SECONDS, Unavailable(str(error))
        raise self._failure[1]

    def _log_in(self) -> None:
        """Start a master without asking anyone. Raises `LoginRefused` or `ConnectionError`."""
        with self._login.locked(self._folder, waits=False), tempfile.TemporaryFile() as log:
            if self._login.find_master(self._folder):  # A command has just logged in.
                return
            (self._folder / self._login.socket_name).unlink(missing_ok=True)
            try:
                status = subprocess.call(
                    self._login.master_command(self._idle_seconds),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self._folder,
                    timeout=self.seconds,
                )
            except FileNotFoundError:
                raise LoginRefused(NO_SSH) from None
            except subprocess.TimeoutExpired:
                raise ConnectionError(f"the SSH login to {self.name} timed out") from None
            log.seek(0)
            if status:
                raise self._login.error(self._folder, self.name, os.fsdecode(log.read()))
