"""The shells that the SSH keeper keeps open on its host, each of which runs one script at a time.

A new session for each command would cost three round trips and the login shell's start-up files.
"""

import asyncio
import os
import secrets
from collections.abc import Callable
from typing import Any

from adapters.commands import MAX_OUTPUT_BYTES
from adapters.errors import Unavailable
from adapters.ssh.connection import Connection, Session, SessionRefused

MAX_SHELLS = 4  # A server allows ten sessions by default, and the user needs some too.

_CHUNK_BYTES = 1 << 16
# Every login shell understands this line. More is sent after the marker, as csh reads ahead.
_START = "exec /bin/sh -c 'echo gramway-$0; exec /bin/sh' ready"
_READY = b"gramway-ready\n"
# `cat` waits for the output of a child that outlives the script. The shell runs nothing until it
# has read the closing brace, so a script that a broken connection has cut short has no effect.
_FRAME = """\
{{ (
{script}
) </dev/null; printf '{end} %03d\\n' $? >&2; }} | command -p cat; printf '{end} 000\\n'
"""


class ShellPool:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._idle: list[Session] = []
        self._count, self._limit = 0, MAX_SHELLS
        self._changed = asyncio.Condition()
        self._uses_login_shell = connection.is_users_own

    async def run(
        self, script: str, seconds: float, is_wanted: Callable[[], bool]
    ) -> dict[str, Any]:
        """Run a script. The status is None if the script exceeded its limit of time or output."""
        shell = await self._take()
        try:
            if not is_wanted():
                raise Unavailable("the command was abandoned while it waited for a shell")
            return await self._run_in(shell, script, seconds)
        finally:
            await self._give_back(shell)

    def close_idle(self) -> None:
        self._count -= len(self._idle)
        self._limit = MAX_SHELLS
        while self._idle:
            self._idle.pop().close()

    async def _take(self) -> Session:
        while True:
            async with self._changed:
                await self._changed.wait_for(lambda: self._idle or self._count < self._limit)
                if not self._idle:
                    self._count += 1
                elif (shell := self._idle.pop()).is_open:
                    return shell
            try:
                return await self._open()
            except BaseException as error:
                has_others = isinstance(error, SessionRefused) and self._count > 1
                self._limit = self._count - 1 if has_others else MAX_SHELLS
                await self._give_back(None)
                if not has_others:
                    raise

    async def _give_back(self, shell: Session | None) -> None:
        async with self._changed:
            if shell and shell.is_open:
                self._idle.append(shell)
            else:
                self._count -= 1
            self._changed.notify_all()

    async def _open(self) -> Session:
        """Start `/bin/sh`. For a user, a login shell starts it, so it has the user's variables."""
        if self._uses_login_shell:
            try:
                return await self._start("", f"{_START}\n")
            except SessionRefused:  # The start-up files may need a terminal.
                shell = await self._start(_START, "")
                self._uses_login_shell = False
                return shell
        return await self._start(_START, "")

    async def _start(self, command: str, first_input: str) -> Session:
        shell, _ = await self._connection.open_session(
            command=command, first_input=first_input.encode(), marker=_READY
        )
        return shell

    async def _run_in(self, shell: Session, script: str, seconds: float) -> dict[str, Any]:
        end, stdout, stderr = secrets.token_hex(8), bytearray(), bytearray()
        shell.stdin.write(os.fsencode(_FRAME.format(script=script, end=end)))
        try:
            async with asyncio.timeout(seconds):
                _, status = await asyncio.gather(
                    _read_to_end(shell.stdout, stdout, end), _read_to_end(shell.stderr, stderr, end)
                )
        except (TimeoutError, OverflowError):
            status = None
            shell.close()
        except EOFError:
            shell.close()
            raise Unavailable(f"the SSH connection to {self._connection.name} was lost") from None
        texts = {"stdout": os.fsdecode(bytes(stdout)), "stderr": os.fsdecode(bytes(stderr))}
        return {"status": status, **texts}


async def _read_to_end(stream: asyncio.StreamReader, output: bytearray, end: str) -> int:
    """Add a script's output to `output`, and return the number on the line that ends it."""
    marker, start = f"{end} ".encode(), 0
    while (position := output.find(marker, start)) < 0 or b"\n" not in output[position:]:
        if len(output) > MAX_OUTPUT_BYTES:
            raise OverflowError
        start = max(0, len(output) - 2 * len(marker))
        if not (data := await stream.read(_CHUNK_BYTES)):
            raise EOFError
        output += data
    number = int(output[position + len(marker) :][:3])
    del output[position:]
    return number
