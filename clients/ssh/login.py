"""The login with the user's own `ssh`, which asks its questions on the user's terminal."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from adapters.descriptors import readable
from gram.errors import Code, GramError
from gsi.ssh import LoginRefused, SshLogin

_CHECK_SECONDS = 0.02
_MAX_LOG_BYTES = 1 << 16
# The `ssh` of a jump host stays in this command's process group. Ctrl-C must not end the login.
_DEAF_TO_TERMINAL = ["/bin/sh", "-c", 'trap "" HUP INT QUIT TSTP; exec "$@"', "sh"]


def log_in(login: SshLogin, folder: Path, address: str, idle_seconds: float) -> None:
    """Make sure that a master connection is open. Raises `GramError`."""
    has_terminal = _has_terminal()
    may_ask = has_terminal or bool(os.environ.get("SSH_ASKPASS"))
    try:
        with login.locked(folder, waits=True):
            if login.find_master(folder):
                return
            (folder / login.socket_name).unlink(missing_ok=True)
            command = login.master_command(idle_seconds, may_ask=may_ask)
            status, log = _run(command, folder, shows_log=has_terminal and sys.stderr.isatty())
            if status:
                raise login.error(folder, address, log)
    except LoginRefused as error:
        hint = "" if may_ask else f", or run `gramway login {address}` where ssh can ask you"
        raise GramError(Code.NOT_AUTHORIZED, f"{error}{hint}") from None
    except ConnectionError as error:
        raise GramError(Code.CANNOT_CONNECT, f"{error}; check the name and your network") from None


def _has_terminal() -> bool:
    with suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDWR))
        return True
    return False


def _run(command: list[str], folder: Path, *, shows_log: bool) -> tuple[int, str]:
    """Run `ssh`, and return its status and messages. A server's instructions are among those."""
    log = b""
    with subprocess.Popen(
        [*_DEAF_TO_TERMINAL, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd=folder,
    ) as process:
        assert process.stderr
        pipe = process.stderr.fileno()
        try:
            # A process in the background may keep the pipe open, so its end may never come.
            while (is_running := process.poll() is None) or readable([pipe], 0):
                if is_running and not readable([pipe], _CHECK_SECONDS):
                    continue
                if not (data := os.read(pipe, _MAX_LOG_BYTES)):
                    break
                log = (log + data)[-_MAX_LOG_BYTES:]
                if shows_log:
                    os.write(sys.stderr.fileno(), data)
            return process.wait(), os.fsdecode(log)
        except KeyboardInterrupt:
            _terminate(process.pid)
            raise


def _terminate(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            process.terminate()
