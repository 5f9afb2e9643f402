"""A job's status as JSON, which the REST face sends, its client reads, and `--json` prints."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from gram.errors import FailedTransfer
from gram.messages import Status
from gram.states import State, hold_named
from gram.usage import Usage
from rsl.errors import printable

Json = dict[str, Any]

TO_BE_SENT = "the job is waiting to be sent to the scheduler"  # a reason that soon passes
BEING_STOPPED = "the job is being stopped"  # the start of the reason of a job that is failing
MAX_STDIN_BYTES = 1 << 20  # in one request


def to_json(contact: str, status: Status) -> Json:
    """Return the status fields that every site can give, including a stock site."""
    stdout_size, stderr_size = status.stream_sizes or (None, None)
    return {
        "job": contact,
        "state": status.state.name,
        "exit_code": status.exit_code,
        "error_code": status.failure_code or None,
        "reason": status.reason or None,
        "held_before": status.held_before.word if status.held_before else None,
        "scheduler_id": status.scheduler_id,
        "usage": status.usage.known(),
        "progress": {},
        "tasks": None,
        "task": None,
        "barrier": None,
        "subjobs": [],
        "attempts": [],
        "staged_in": None,
        "staged_out": None,
        "stdout_size": stdout_size,
        "stderr_size": stderr_size,
        "failed_transfer": status.detail and status.detail._asdict(),
        "history": [
            {"state": state.name, "time": format_iso_time(time)} for state, time in status.history
        ],
    }


def from_json(json: Mapping[str, Any]) -> Status:
    """Parse a status. Raise `KeyError`, `TypeError` or `ValueError` if the JSON is invalid."""
    sizes = json["stdout_size"], json["stderr_size"]
    steps = ((step["state"], datetime.fromisoformat(step["time"])) for step in json["history"])
    return Status(
        State[json["state"]],
        json["error_code"] or 0,
        printable(json["reason"] or ""),
        json["exit_code"],
        tuple((State[state], time.timestamp()) for state, time in steps),
        hold_named(json["held_before"] or ""),
        json["failed_transfer"] and FailedTransfer(**json["failed_transfer"]),
        None if None in sizes else sizes,
        json["scheduler_id"] and printable(json["scheduler_id"]),
        Usage(**json["usage"]),
    )


@lru_cache(maxsize=4096)  # A job's whole history is formatted again after each change.
def format_iso_time(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat("T", "milliseconds")
