"""The exit status of a command, for an error and for a job that has ended."""

from gram.messages import Status
from gram.states import State


def as_exit_status(code: int) -> int:
    return code if 0 < code < 256 else 1


def exit_status(status: Status) -> int:
    if status.state is State.FAILED:
        return as_exit_status(status.failure_code)
    return status.exit_code or 0
