"""Running a scheduler's commands, with a limit on their time and on their output."""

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
from gsi.masking import masked_end

MAX_OUTPUT_BYTES = 64 << 20

_EXIT_CHECK_SECONDS = 0.05
_LATE_WORDS_SECONDS = 2.0
_WORDS_BYTES = 1000


@dataclass(frozen=True)
class Command:
    """No shell reads `words`. `stdin` is a text, or the file that holds one."""

    words: Sequence[str | Path]
    stdin: str | Path = ""
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        """As one would type it."""
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        line = " ".join([*variables, shlex.join(map(str, self.words))])
        if isinstance(self.stdin, Path):
            return f"{line} <{shlex.quote(str(self.stdin))}"
        return f"{line} <<'END'\n{self.stdin.rstrip()}\nEND" if self.stdin else line


@dataclass(frozen=True)
class Reply:
    status: int
    stdout: str
    stderr: str

    @property
    def complaint(self) -> str:
        """What a command that failed had to say, on one line."""
        text = masked_end(self.stderr.strip() or self.stdout.strip(), _WORDS_BYTES)
        lines = filter(None, map(str.strip, text.splitlines()))
        return "; ".join(dict.fromkeys(lines)) or f"exit status {self.status}, with no message"


class Unwanted(NamedTuple):
    """The variables that a command must not inherit, by the starts of their names."""

    prefixes: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()

    def covers(self, name: str) -> bool:
        return name.startswith(self.prefixes) and not name.startswith(self.exceptions)


NONE_UNWANTED = Unwanted()


class Shell(Protocol):
    def run(self, command: Command, seconds: float, unwanted: Unwanted = NONE_UNWANTED) -> Reply:
        """Raises `Unavailable`."""


class LocalShell:
    def run(self, command: Command, seconds: float, unwanted: Unwanted = NONE_UNWANTED) -> Reply:
        inherited = {name: text for name, text in os.environ.items() if not unwanted.covers(name)}
        try:
            with _input(command.stdin) as stdin:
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
                return _collect(process, name_of(command), seconds)
            except BaseException:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise


def name_of(command: Command) -> str:
    """For messages: the program, and a script's verb."""
    program, *rest = map(str, command.words)
    return " ".join([Path(program).name, *filter(re.compile("[a-z]+").fullmatch, rest[:1])])


def given_up(name: str, seconds: float, stdout: bytes, stderr: bytes) -> Unavailable:
    is_flood = len(stdout) + len(stderr) > MAX_OUTPUT_BYTES
    what = f"printed over {MAX_OUTPUT_BYTES >> 20} MiB" if is_flood else f"took over {seconds:g} s"
    said = Reply(0, "", os.fsdecode(stderr))
    return Unavailable(f"{name} {what}" + (f" ({said.complaint})" if said.stderr.strip() else ""))


def _input(stdin: str | Path) -> IO[bytes]:
    if isinstance(stdin, Path) or not stdin:
        return open(stdin or os.devnull, "rb")
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    file.write(os.fsencode(stdin))
    file.seek(0)
    return file


def _collect(process: subprocess.Popen[bytes], name: str, seconds: float) -> Reply:
    """The command's exit ends this, since a job that it has started may hold its pipes open.

    But one that has printed nothing may have left that to a child, as with `setsid --fork`.
    """
    deadline, stdout, stderr = time.monotonic() + seconds, bytearray(), bytearray()
    with selectors.PollSelector() as pipes:
        for pipe, output in [(process.stdout, stdout), (process.stderr, stderr)]:
            pipes.register(pipe or 0, selectors.EVENT_READ, output)
        while pipes.get_map():
            if time.monotonic() > deadline or len(stdout) + len(stderr) > MAX_OUTPUT_BYTES:
                raise given_up(name, seconds, bytes(stdout), bytes(stderr))
            has_exited = process.poll() is not None
            lingering = 0 if stdout or process.returncode else _LATE_WORDS_SECONDS
            ready = pipes.select(lingering if has_exited else _EXIT_CHECK_SECONDS)
            if not ready and has_exited:
                break
            for key, _ in ready:
                key.data.extend(data := os.read(key.fd, 1 << 16))
                if not data:
                    pipes.unregister(key.fileobj)
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        raise given_up(name, seconds, bytes(stdout), bytes(stderr)) from None
    return Reply(status, os.fsdecode(bytes(stdout)), os.fsdecode(bytes(stderr)))
