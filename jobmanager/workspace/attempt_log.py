"""The log in which the job script notes its attempts, for a job that may be started again.

Each submission has its own log, since the scheduler may run one submission several times:

    start TIME STDOUT STDERR        the sizes of the two streams follow the time
    checkpoint TIME STDOUT STDERR
    end TIME [CODE]                 without an exit code if the script was told to stop
"""

import re
from dataclasses import replace
from pathlib import Path

from gram.attempts import MAX_ATTEMPTS, Attempt
from jobmanager.workspace.exit_record import text_of
from jobmanager.workspace.layout import Workspace

_LINE = re.compile(r"^(start|checkpoint|end) (\d{1,10})((?: +\d{1,18}){0,2}) *$", re.MULTILINE)


def path_of(workspace: Workspace) -> Path:
    return workspace.run_folder / f"attempt-log.{workspace.job.status.earlier_attempts}"


def read_attempts(workspace: Workspace) -> tuple[Attempt, ...]:
    """Return the attempts of the job's current submission."""
    attempts: list[Attempt] = []
    for word, time, rest in _LINE.findall(text_of(workspace, path_of(workspace))):
        first, second, *_ = *map(int, rest.split()), 0, 0
        if word == "start":
            attempts.append(new_attempt(int(time), (first, second)))
        elif attempts and word == "checkpoint":
            count = attempts[-1].checkpoints + 1
            attempts[-1] = replace(
                attempts[-1], checkpoints=count, stdout_saved=first, stderr_saved=second
            )
        elif attempts:
            exit_code = min(first, 255) if rest else None
            attempts[-1] = replace(attempts[-1], ended_at=int(time), exit_code=exit_code)
    return tuple(attempts[:MAX_ATTEMPTS])


def new_attempt(time: float, stream_sizes: tuple[int, int]) -> Attempt:
    stdout, stderr = stream_sizes
    return Attempt(
        started_at=time,
        stdout_start=stdout,
        stderr_start=stderr,
        stdout_saved=stdout,
        stderr_saved=stderr,
    )
