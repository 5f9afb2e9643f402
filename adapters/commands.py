"""The local runner of a scheduler's commands, which limits their time and their output."""

import os
import re
import selectors
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, Protocol

from adapters.errors import NotInstalled, Unavailable
from gsi.masking import masked_tail

MAX_OUTPUT_BYTES = 64 << 20

_EXIT_CHECK_SECONDS = 0.05
_LATE_OUTPUT_SECONDS = 2.0
_MESSAGE_BYTES = 1000


@dataclass(frozen=True)
class Command:
    """A command to run without a shell. `stdin` is a text, or the path of a file to read."""

    words: Sequence[str | Path]
    stdin: str | Path = ""
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """Return the command as it would be typed in a shell."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        line = " ".join([*variables, shlex.join(map(str, self.words))])
        if isinstance(self.stdin, Path):
            return f"{line} <{shlex.quote(str(self.stdin))}"
        return f"{line} <<'END'\n{self.stdin.rstrip()}\nEND" if self.stdin else line


@dataclass(frozen=True)
class Reply:
    """The exit status and the output of a command."""

    status: int
    stdout: str
    stderr: str

    @property
    def complaint(self) -> str:
        """The error message of a command that failed, on one line."""
        text = masked_tail(self.stderr.strip() or self.stdout.strip(), _MESSAGE_BYTES)
        lines = filter(None, map(str.strip, text.splitlines()))
        return "; ".join(dict.fromkeys(lines)) or f"exit status {self.status}, with no message"


class VariableFilter(NamedTuple):
    """The environment variables that a command must not inherit, by prefixes of their names."""

    prefixes: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()

    def excludes(self, name: str) -> bool:
        return name.startswith(self.prefixes) and not name.startswith(self.exceptions)


NO_FILTER = VariableFilter()


class Shell(Protocol):
    """A way to run commands, on this host or on another."""

    def run(self, command: Command, seconds: float, unwanted: VariableFilter = NO_FILTER) -> Reply:
        """Run a command for at most `seconds`. Raises `Unavailable`."""


class LocalShell:
    def run(self, command: Command, seconds: float, unwanted: VariableFilter = NO_FILTER) -> Reply:
        inherited = {name: text for name, text in os.environ.items() if not unwanted.excludes(name)}
        try:
            with _open_stdin(command.stdin) as stdin:
                process = subprocess.Popen(
                    command.words,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env=inherited | dict(command.environment),
                    start_new_session=True,
                )
        except OSError as error:
            raise NotInstalled(command.words[0], error.strerror) from None
        with process:
            try:
                return _collect_reply(process, name_of(command), seconds)
            except BaseException:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise


def name_of(command: Command) -> str:
    """Return a command's name for messages: the program, and its verb if it has one."""
    program, *rest = map(str, command.words)
    return " ".join([Path(program).name, *filter(re.compile("[a-z]+").fullmatch, rest[:1])])


def limit_exceeded(name: str, seconds: float, stdout: bytes, stderr: bytes) -> Unavailable:
    """Return the error for a command that was stopped at its limit of time or of output."""
    what = f"timed out after {seconds:g} s"
    if len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
        what = f"printed over {MAX_OUTPUT_BYTES >> 20} MiB"
    reply = Reply(0, "", os.fsdecode(stderr))
    return Unavailable(f"{name} {what}" + (f" ({reply.complaint})" if reply.stderr.strip() else ""))


def _open_stdin(stdin: str | Path) -> IO[bytes]:
    if isinstance(stdin, Path) or not stdin:
        return open(stdin or os.devnull, "rb")
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.write(os.fsencode(stdin))
    file.seek(0)
    return file


def _collect_reply(process: subprocess.Popen[bytes], name: str, seconds: float) -> Reply:
    """Read a command's output until the command exits.

    This does not wait for the pipes to close, because a job that the command has started may hold
    them open. But if the command has printed nothing, it waits a little longer, because a child may
    print in its place, as with `setsid --fork`.
    """
    deadline, stdout, stderr = time.monotonic() + seconds, bytearray(), bytearray()
    with selectors.PollSelector() as pipes:
        for pipe, output in [(process.stdout, stdout), (process.stderr, stderr)]:
            pipes.register(pipe or 0, selectors.EVENT_READ, output)
        while pipes.get_map():
            if time.monotonic() > deadline or len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                raise limit_exceeded(name, seconds, bytes(stdout), bytes(stderr))
            has_exited = process.poll() is not None
            late_seconds = 0 if stdout or process.returncode else _LATE_OUTPUT_SECONDS
            ready = pipes.select(late_seconds if has_exited else _EXIT_CHECK_SECONDS)
            if not ready and has_exited:
                break
            for key, _ in ready:
                if data := os.read(key.fd, 1 << 16):
                    key.data.extend(data)
                else:
                    pipes.unregister(key.fileobj)
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        raise limit_exceeded(name, seconds, bytes(stdout), bytes(stderr)) from None
    return Reply(status, os.fsdecode(bytes(stdout)), os.fsdecode(bytes(stderr)))
