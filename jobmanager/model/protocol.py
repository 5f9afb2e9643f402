"""What a gatekeeper and a job manager say to each other: JSON behind a length, with no I/O.

    gatekeeper: Assignment, then a Snapshot for each change of the job, and Stored for each Report
    manager:    Reports, then Rest; or, on an errand, Outcome; or, in a poll, Seens and Outcome

After a Rest that says so, the same manager awaits another Assignment.

A manager runs as a user, who can make it say anything. So its messages are checked here, and
none of them can name a job: each concerns one that is in the assignment.
"""

import enum
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from adapters.base import Phase, Sighting
from adapters.service import Service
from gass.rules import StagingRules
from gram.errors import FailedTransfer
from gram.messages import MAX_EXPLANATION
from gram.moved import Moved
from gram.queues import MAX_QUEUES, Queue, read_queue
from gram.results import Results
from gram.subjob import HOSTS, MAX_WORLD_SIZE, size_of
from gram.usage import Usage
from gsi.framing import token
from jobmanager.model.columns import Columns, from_columns, to_columns
from jobmanager.model.copying import replace
from jobmanager.model.job import Job, Order
from jobmanager.model.lifecycle import Event
from jobmanager.model.record import Files
from jobmanager.model.reports import MAX_PROGRESS_LENGTH, MAX_PROGRESS_NAMES, PROGRESS_NAME, Report
from rsl.errors import printable

MAX_ASSIGNMENT_BYTES = 64 << 20

_LARGEST_IN_JSON = (1 << 53) - 1
_NO_NEWS = vars(_BLANK := Report())
_ENCODER = json.JSONEncoder(default=vars)


class Task(enum.StrEnum):
    MANAGE = "manage"
    CHECK = "check"  # a dry run
    DELIVER = "deliver"
    DESCRIBE = "describe"  # Described follows its Outcome
    # After the Outcome of these come the manager's pieces, as tokens that end with an empty one.
    OUTPUT = "output"
    READ = "read"
    LIST = "list"
    RESULTS = "results"
    COLLECT = "collect"
    CACHE = "cache"  # its job is a stand-in for its identity and account
    # After that of these come the gatekeeper's pieces, and then another Outcome.
    WRITE = "write"
    INPUT = "input"
    # In these, the job is just one of many.
    POLL = "poll"
    PROGRESS = "progress"
    OUTPUT_SIZES = "output sizes"


SURVEYS = (Task.POLL, Task.PROGRESS, Task.OUTPUT_SIZES)


@dataclass(frozen=True, kw_only=True)
class Assignment:
    task: Task
    job: Job
    service: Service | None  # None if the site's settings no longer have the job's
    rsl: str
    redirection: str  # the relations that have been given since, if any
    proxy: str
    trust_folder: str
    environment: dict[str, str]
    grace_seconds: float
    may_stay: bool  # whether there is room for a manager that streams for as long as its job runs
    reserve_megabytes: int = 0  # of free space
    staging: StagingRules = field(default_factory=StagingRules)
    require_crls: bool = False
    relay_address: str = ""
    setup: str = ""  # this and the next are its application's
    progress_patterns: Sequence[str] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    changes: Columns  # of the job's fields, since the manager last heard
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
    delay: str = ""  # for the job's owner, if something is in its way
    is_free: bool = False  # to take another job


@dataclass(frozen=True)
class Seen:
    index: int  # among the jobs that it was given
    sighting: Sighting | None = None
    progress: dict[str, str] = field(default_factory=dict)
    stream_sizes: tuple[int, int] = (0, 0)
    has_lost_output: bool = False


@dataclass(frozen=True)
class Outcome:
    code: int = 0
    reason: str = ""
    offset: int = 0  # at which the pieces start


@dataclass(frozen=True)
class Described:
    queues: tuple[Queue, ...] = ()
    honoured: tuple[str, ...] = ()


ToManager = Assignment | Snapshot | Stored | bytes  # those are a piece, and the last is empty
FromManager = Report | Rest | Seen | Outcome | Described


def encode(message: ToManager | FromManager) -> bytes:
    if isinstance(message, bytes):
        return token(b"\0" + message)
    fields = vars(message)
    if isinstance(message, Report):  # most of it is no news
        fields = {name: value for name, value in fields.items() if value != _NO_NEWS[name]}
    elif isinstance(message, Assignment):
        fields = {**fields, "job": to_columns(message.job)}
    return token(_ENCODER.encode([type(message).__name__, fields]).encode())


def decode_for_manager(data: bytes) -> ToManager:
    if data.startswith(b"\0"):
        return data[1:]
    kind, fields = json.loads(data)
    if kind == "Stored":
        return Stored()
    if kind == "Snapshot":
        return Snapshot(**fields)
    fields["job"] = from_columns(fields["job"])
    service = fields["service"] and Service.from_plain(fields["service"])
    typed = {
        "task": Task(fields["task"]),
        "service": service,
        "staging": StagingRules(**fields["staging"]),
    }
    return Assignment(**{**fields, **typed})


def decode_from_manager(data: bytes) -> FromManager:
    """Raises `ValueError` on anything that a sound manager would not say."""
    try:
        kind, fields = json.loads(data)
        if kind == "Report":
            return _report(fields)
        if kind == "Rest":
            until = None if fields["until"] is None else _time(fields["until"])
            revision, delay = _number(fields["revision"]), plain_text(fields["delay"])
            return Rest(revision, until, delay, bool(fields["is_free"]))
        if kind == "Seen":
            sighting = None if fields["sighting"] is None else _sighting(fields["sighting"])
            output = _sizes(fields["stream_sizes"]), bool(fields["has_lost_output"])
            return Seen(_number(fields["index"]), sighting, _progress(fields["progress"]), *output)
        if kind == "Described":
            queues = tuple(read_queue(dict(each)) for each in fields["queues"][:MAX_QUEUES])
            return Described(queues, tuple(map(plain_text, fields["honoured"][:MAX_QUEUES])))
        if kind == "Outcome":
            return Outcome(
                _number(fields["code"], 255),
                plain_text(fields["reason"]),
                _number(fields["offset"]),
            )
    except (TypeError, KeyError, RecursionError, OverflowError) as error:
        raise ValueError(f"malformed message ({type(error).__name__})") from None
    raise ValueError("unknown message")


def _report(fields: dict[str, Any]) -> Report:
    known = dict(fields).keys() & _REPORT_CHECKS
    return replace(_BLANK, **{name: _REPORT_CHECKS[name](fields[name]) for name in known})


def _events(names: list[str]) -> tuple[Event, ...]:
    if len(names) > len(Event):
        raise ValueError("too many events")
    if Event.RETRIED in names:
        raise ValueError("only an owner can retry")
    return tuple(map(Event, names))


def _sighting(fields: dict[str, Any]) -> Sighting:
    return Sighting(Phase(fields["phase"]), plain_text(fields["reason"]), _usage(fields["usage"]))


def _progress(values: object) -> dict[str, str]:
    if not isinstance(values, dict) or len(values) > MAX_PROGRESS_NAMES:
        raise ValueError("progress is malformed")
    named = (name for name in values if re.fullmatch(PROGRESS_NAME, name))
    return {name: plain_text(values[name])[:MAX_PROGRESS_LENGTH] for name in named}


def _hosts(text: str) -> str:
    if text != "" and not (re.fullmatch(HOSTS, text) and size_of(text) <= MAX_WORLD_SIZE):
        raise ValueError("hosts are malformed")
    return text


def _moved(fields: dict[str, Any]) -> Moved:
    return Moved(*(_number(fields[name], _LARGEST_IN_JSON) for name in vars(Moved())))


def _usage(fields: dict[str, Any]) -> Usage:
    return Usage.parse(str(Usage(**fields)))


def _sizes(sizes: Any) -> tuple[int, int]:
    stdout, stderr = sizes
    return _number(stdout), _number(stderr)


def _number(value: object, most: int = 1 << 62, least: int = 0) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError("a number is out of range")
    return value


def _time(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError("a time is out of range")
    return float(value)


def plain_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text is missing")
    return printable(value[:MAX_EXPLANATION])[:MAX_EXPLANATION]


_REPORT_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(
        ["scheduler_id", "reason", "reason_suffix", "transfer_error", "order_error"], plain_text
    ),
    **dict.fromkeys(["is_released", "is_withdrawn", "wants_poll", "keeps_delay"], bool),
    **dict.fromkeys(["exit_code", "failure_code"], lambda code: _number(code, 255)),
    "events": _events,
    "stream_sizes": _sizes,
    "detail": lambda texts: FailedTransfer(*map(plain_text, texts)),
    "amendments_applied": _number,
    "files": Files,
    "results": lambda kinds: Results(_number(kinds, sum(Results))),
    "keeps_directory": bool,
    "usage": _usage,
    "progress": _progress,
    "hosts": _hosts,
    "moved": _moved,
    "sighting": _sighting,
    "order": Order,
    "priority": lambda priority: _number(priority, least=-(1 << 62)),
}
