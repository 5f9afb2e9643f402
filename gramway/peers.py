"""For a job's own processes: who the others are, and short messages between them.

    from gramway import peers

    addresses = peers.exchange(f"{host}:{port}")

A `timeout` raises `TimeoutError`, and any other failure `gramway.Error`.
"""

import math
import os
import subprocess
from pathlib import Path

from duroc.addresses import MAX_TEXT_BYTES
from gram.errors import Code, GramError

__all__ = ["barrier", "exchange", "hosts", "rank", "receive", "send", "size"]

_TIMED_OUT = 3


def rank() -> int:
    """This process's, among those of all the subjobs."""
    return int(os.environ.get("GRAMWAY_WORLD_RANK", "0"))


def size() -> int:
    return int(os.environ.get("GRAMWAY_WORLD_SIZE", "1"))


def hosts() -> list[str]:
    """The host of each rank. It is empty in a job that has had no barrier."""
    path = os.environ.get("GRAMWAY_WORLD_FILE")
    return [line.split()[2] for line in Path(path).read_text().splitlines()] if path else []


def send(to: int, text: str) -> None:
    """One line of up to 4,096 bytes. This does not wait for it to be received."""
    _call(None, "send", str(to), text)


def receive(sender: int, timeout: float | None = None) -> str:
    """The next message from that rank."""
    return _call(timeout, "receive", str(sender))[0]


def exchange(text: str, timeout: float | None = None) -> list[str]:
    """Every process gives a line, and gets those of all, by rank."""
    return _call(timeout, "exchange", text) if size() > 1 else [text]


def barrier(timeout: float | None = None) -> None:
    """Wait until every process has called this."""
    exchange("", timeout)


def _call(timeout: float | None, *words: str) -> list[str]:
    if not (command := os.environ.get("GRAMWAY_PEER")):
        raise GramError(Code.NOT_NOW, "only the processes of a job with several can send messages")
    if "\0" in words[-1] or len(words[-1]) > MAX_TEXT_BYTES:  # no command could be given it
        raise GramError(Code.IO, f"a message has at most {MAX_TEXT_BYTES} bytes, and no NUL")
    limit = [] if timeout is None else ["-t", str(max(0, math.ceil(timeout)))]
    done = subprocess.run(["/bin/sh", command, *limit, *words], capture_output=True)
    complaint = os.fsdecode(done.stderr).strip().removeprefix("gramway peer: ")
    if done.returncode:
        raise (
            TimeoutError(complaint)
            if done.returncode == _TIMED_OUT
            else GramError(Code.IO, complaint)
        )
    return os.fsdecode(done.stdout).split("\n")[:-1]
