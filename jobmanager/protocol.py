"""What a gatekeeper and a job manager say to each other: JSON behind a length, with no I/O.

    gatekeeper: Assignment, then a Snapshot for each change of the job, and Stored for each Report
    manager:    Reports, then Rest; or, on an errand, Outcome

A manager runs as a user, who can make it say anything. So its messages are checked here, and
none of them can name a job: each concerns the one in the assignment.
"""

import enum
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gram.errors import Detail
from gram.messages import MAX_EXPLANATION
from gsi.framing import token
from jobmanager.job import Files, Job, Report
from jobmanager.lifecycle import Event
from rsl.errors import printable

T = TypeVar("T")

MAX_ASSIGNMENT_BYTES = 64 << 20


class Task(enum.StrEnum):
    MANAGE = "manage"
    CHECK = "check"  # a dry run
    OUTPUT = "output"  # after its Outcome come tokens of output, then an empty one


@dataclass(frozen=True, kw_only=True)
class Assignment:
    task: Task
    job: Job
    rsl: str
    redirection: str  # the relations that have been given since, if any
    proxy: str
    trust_folder: str
    environment: dict[str, str]
    grace_seconds: float
    may_stay: bool  # whether there is room for a manager that streams for as long as its job runs
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    job: Job
    proxy: str | None = None  # only when it has been renewed


@dataclass(frozen=True)
class Stored:
    """The last report is on disk."""


@dataclass(frozen=True)
class Rest:
    """Nothing is left to do for this revision until a time, or until the descriptor that came
    with the message turns readable."""

    revision: int
    until: float | None = None


@dataclass(frozen=True)
class Outcome:
    code: int = 0
    reason: str = ""


ToManager = Assignment | Snapshot | Stored
FromManager = Report | Rest | Outcome


def encode(message: ToManager | FromManager) -> bytes:
    return token(json.dumps([type(message).__name__, message], default=vars).encode())


def decode_for_manager(data: bytes) -> ToManager:
    kind, fields = json.loads(data)
    if kind == "Stored":
        return Stored()
    fields["job"] = Job.from_plain(fields["job"])
    if kind == "Snapshot":
        return Snapshot(**fields)
    return Assignment(**{**fields, "task": Task(fields["task"])})


def decode_from_manager(data: bytes) -> FromManager:
    """Raises `ValueError` on anything that a sound manager would not say."""
    try:
        kind, fields = json.loads(data)
        if kind == "Report":
            return _report(fields)
        if kind == "Rest":
            until = fields["until"]
            return Rest(_number(fields["revision"]), None if until is None else _time(until))
        if kind == "Outcome":
            return Outcome(_number(fields["code"], 255), _text(fields["reason"]))
    except (TypeError, KeyError, RecursionError, OverflowError) as error:
        raise ValueError(f"malformed message ({type(error).__name__})") from None
    raise ValueError("unknown message")


def _report(fields: dict[str, Any]) -> Report:
    if len(fields["events"]) > len(Event):
        raise ValueError("too many events")

    def optional(name: str, check: Callable[[Any], T]) -> T | None:
        return None if fields[name] is None else check(fields[name])

    return Report(
        events=tuple(map(Event, fields["events"])),
        scheduler_id=optional("scheduler_id", _text),
        exit_code=optional("exit_code", lambda code: _number(code, 255)),
        stream_sizes=optional("stream_sizes", _sizes),
        failure_code=_number(fields["failure_code"], 255),
        reason=_text(fields["reason"]),
        detail=optional("detail", lambda texts: Detail(*map(_text, texts))),
        amendments_applied=_number(fields["amendments_applied"]),
        files=optional("files", Files),
    )


def _sizes(sizes: Any) -> tuple[int, int]:
    stdout, stderr = sizes
    return _number(stdout), _number(stderr)


def _number(value: object, most: int = 1 << 62) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError("a number is out of range")
    return value


def _time(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("a time is out of range")
    return float(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text is missing")
    return printable(value[:MAX_EXPLANATION])[:MAX_EXPLANATION]
