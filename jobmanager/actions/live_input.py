"""The stdin of a running job. It goes through the job's folder, which every node can reach.

Each piece is a file `input/NUMBER.KEY`, and an empty one is the end. The job script passes them
to the program in order, and marks each with `input/.NUMBER.KEY` afterwards.
"""

import fcntl
import os
import time
from contextlib import suppress

from common.retry import Backoff
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.layout import Workspace

_WINDOW = 4  # how many pieces may wait, and how many are remembered to detect a repeat
_TIMEOUT_SECONDS = 20.0
_BACKOFF = Backoff(0.01, 0.2)  # A shared disk causes no inotify event, so the action polls.
_END = "end."  # No key has a dot.

_FEED = """\
gramway_feed() {{
  gramway_idle=0{open_pipe}
  while [ -d "$gramway_folder/input" ]; do
    for gramway_piece in "$gramway_folder"/input/[0-9]*; do
      gramway_mark=$gramway_folder/input/.${{gramway_piece##*/}}
      [ ! -e "$gramway_mark" ] && [ -e "$gramway_piece" ] || continue
      [ -s "$gramway_piece" ] && command -p cat "$gramway_piece" || return
      echo >"$gramway_mark"
      gramway_idle=0
    done
    {wait}
  done
}}
gramway_input=/dev/null gramway_feeder=
if [ {rank} = 0 ]; then
  gramway_input=$gramway_folder/input.pipe
  [ -p "$gramway_input" ] || command -p mkfifo -m 600 "$gramway_input" "$gramway_folder/bell.pipe"
  gramway_feed >"$gramway_input" 2>/dev/null 3>&- 4>&- &
  gramway_feeder=$!
fi
"""
_SLEEP = """\
[ $((gramway_idle += 1)) -lt 200 ] && gramway_pause=0.05 || gramway_pause=0.25
    command -p sleep $gramway_pause"""

SOURCE = '"$gramway_input"'
STOP_FEEDING = '[ -z "$gramway_feeder" ] || kill -KILL $gramway_feeder 2>/dev/null\n'


def start_feeding(workspace: Workspace, rank: str) -> str:
    """Return shell code after which `SOURCE` is the stdin for the process of that rank."""
    if workspace.job.is_batch:  # A FIFO does not work across hosts.
        return _FEED.format(rank=rank, open_pipe="", wait=_SLEEP)
    open_pipe = '; exec 6<>"$gramway_folder/bell.pipe"'
    return _FEED.format(rank=rank, open_pipe=open_pipe, wait="read -r _ <&6")


def add_input(link: Link, workspace: Workspace, *, key: str, end: bool) -> None:
    """Receive a piece of stdin, and add it once there is room. A repeated key is ignored."""
    link.send(Outcome())
    data = b"".join(link.pieces())
    deadline, tries = time.time() + _TIMEOUT_SECONDS, 0
    with failing_as(Code.IO, "cannot pass on the job's input"):
        while not _add_piece(link, workspace, key, data, end):
            if time.time() > deadline:
                raise GramError(
                    Code.STILL_STREAMING, "the job is slow to read; send the input again"
                )
            link.wait([], time.time() + _BACKOFF.pause(tries))
            tries += 1
    with suppress(OSError):
        os.write(os.open(workspace.folder / "bell.pipe", os.O_WRONLY | os.O_NONBLOCK), b"\n")
    link.send(Outcome())


def _add_piece(link: Link, workspace: Workspace, key: str, data: bytes, end: bool) -> bool:
    """Write a piece to the job's folder. Return False if there is no room for it yet."""
    job, disk, folder = link.job, workspace.disk, workspace.run_folder / "input"
    if job.state is State.STAGE_OUT or job.state.is_final:
        raise GramError(Code.BAD_STDIN, "the job's program has ended, and takes no more input")
    if job.state in (State.UNSUBMITTED, State.STAGE_IN):
        return False
    with (workspace.folder / "input.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        names = disk.names(folder)
        pieces = sorted(name for name in names if name[0].isdigit())
        keys = [name.partition(".")[2] for name in pieces]
        is_new = bool(data) and key not in keys
        if is_new and _END in keys:
            raise GramError(Code.BAD_STDIN, "the job's stdin is closed, and takes no more input")
        passed = [name for name in pieces if f".{name}" in names]
        if is_new and len(pieces) - len(passed) >= _WINDOW:
            return False
        number = int(pieces[-1].partition(".")[0]) if pieces else 0
        if is_new:
            disk.write(folder / f"{number + 1:012}.{key}", [data], 0o600)
        if end and _END not in keys:
            disk.write(folder / f"{number + 2:012}.{_END}", [], 0o600)
        # The piece is removed before its mark, or the script would take it for a new one.
        # A job that may be started again needs all pieces again.
        for name in [] if job.spec.may_restart else passed[:-_WINDOW]:
            disk.remove(folder / name)
            disk.remove(folder / f".{name}")
    return True
