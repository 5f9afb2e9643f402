"""Functions with which the processes of a job find each other and exchange short messages.

    from gramway import peers

    addresses = peers.exchange(f"{host}:{port}")

A call that exceeds its `timeout` raises `TimeoutError`. Any other failure raises `gramway.Error`.
"""

import math
import os
import subprocess
from pathlib import Path

from duroc.routing import MAX_TEXT_BYTES
from gram.errors import Code, GramError

__all__ = ["barrier", "exchange", "hosts", "rank", "receive", "send", "size"]

_TIMED_OUT = 3


def rank() -> int:
    """Return the rank of this process among the processes of all subjobs."""
    return int(os.environ.get("GRAMWAY_WORLD_RANK", "0"))


def size() -> int:
    """Return the number of processes in all subjobs."""
    return int(os.environ.get("GRAMWAY_WORLD_SIZE", "1"))


def hosts() -> list[str]:
    """Return the host of each rank. The list is empty in a job that had no barrier."""
    path = os.environ.get("GRAMWAY_WORLD_FILE")
    return [line.split()[2] for line in Path(path).read_text().splitlines()] if path else []


def send(to: int, text: str) -> None:
    """Send one line of up to 4,096 bytes to a rank, without waiting for it to be received."""
    _call(None, "send", str(to), text)


def receive(sender: int, timeout: float | None = None) -> str:
    """Wait for the next message from the rank `sender`, and return it."""
    return _call(timeout, "receive", str(sender))[0]


def exchange(text: str, timeout: float | None = None) -> list[str]:
    """Send a line to all processes, and return the line of every process, in order of rank."""
    return _call(timeout, "exchange", text) if size() > 1 else [text]


def barrier(timeout: float | None = None) -> None:
    """Wait until every process has called this function."""
    exchange("", timeout)


def _call(timeout: float | None, *arguments: str) -> list[str]:
    if not (command := os.environ.get("GRAMWAY_PEER")):
        raise GramError(Code.NOT_NOW, "only a job with several processes can send messages")
    # Such text could not be passed as an argument of a command.
    if "\0" in arguments[-1] or len(arguments[-1]) > MAX_TEXT_BYTES:
        raise GramError(Code.IO, f"a message has at most {MAX_TEXT_BYTES} bytes, and no NUL")
    limit = [] if timeout is None else ["-t", str(max(0, math.ceil(timeout)))]
    result = subprocess.run(["/bin/sh", command, *limit, *arguments], capture_output=True)
    message = os.fsdecode(result.stderr).strip().removeprefix("gramway peer: ")
    if result.returncode:
        raise (
            TimeoutError(message)
            if result.returncode == _TIMED_OUT
            else GramError(Code.IO, message)
        )
    return os.fsdecode(result.stdout).split("\n")[:-1]
