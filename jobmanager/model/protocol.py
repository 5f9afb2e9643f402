"""The messages between the gatekeeper and a job manager: JSON after a length. It does no I/O.

    gatekeeper: an Assignment, then a Snapshot for each change of the job and Stored for each Report
    manager:    Reports and then a Wait; for an action, an Outcome; for a poll, Observations first

A manager also sends a Wait after each of the `FREQUENT_ACTIONS`. After a Wait with `is_free`, the
same manager waits for another Assignment.

A manager runs as a user, who can make it send anything. So its messages are checked here, and
none of them can name a job: each is about a job that is in the assignment.
"""

import enum
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from adapters.base import Phase, Sighting
from adapters.service import Service
from gass.rules import StagingRules
from gram.arrays import MAX_TASKS
from gram.attempts import MAX_ATTEMPTS, MAX_REASON_LENGTH, Attempt
from gram.errors import FailedTransfer
from gram.messages import MAX_EXPLANATION
from gram.moved import Moved
from gram.queues import MAX_QUEUES, Queue, read_queue
from gram.results import Results
from gram.subjob import HOSTS, MAX_WORLD_SIZE, size_of
from gram.tasks import TaskCounts, TaskState, TaskStatus
from gram.usage import Usage
from gsi.framing import token
from jobmanager.model.columns import Columns, from_columns, to_columns
from jobmanager.model.copying import replace
from jobmanager.model.job import NEVER, Job, Order
from jobmanager.model.lifecycle import Event
from jobmanager.model.record import Files, RuleState
from jobmanager.model.reports import MAX_PROGRESS_NAMES, Report, valid_progress
from rsl.errors import printable

MAX_ASSIGNMENT_BYTES = 64 << 20

_LARGEST_IN_JSON = (1 << 53) - 1
_EMPTY_REPORT = Report()
_ENCODER = json.JSONEncoder(default=vars)


class Action(enum.StrEnum):
    """The kinds of work that the gatekeeper can assign to a manager."""

    MANAGE = "manage"
    CHECK = "check"  # a dry run
    DELIVER = "deliver"
    DESCRIBE = "describe"  # ServiceDetails follow the Outcome, as they do for the next.
    HOME = "home"
    TASK_STATUS = "task status"  # A TaskStatus follows the Outcome.
    CANCEL_TASK = "cancel task"
    COLLECT_TASKS = "collect tasks"  # It has a second Outcome.
    # After the Outcome of these, the manager sends pieces of data and then an empty piece.
    OUTPUT = "output"
    READ = "read"
    LIST = "list"
    RESULTS = "results"
    TASKS = "tasks"
    TASK_OUTPUT = "task output"
    TASK_RESULTS = "task results"
    COLLECT = "collect"
    CACHE = "cache"  # The job is a placeholder that gives the identity and the account.
    # After the Outcome of these, the gatekeeper sends pieces, and the manager a second Outcome.
    WRITE = "write"
    INPUT = "input"
    # These are polls. Each covers many jobs, and the assignment's job is one of them.
    POLL = "poll"
    PROGRESS = "progress"
    OUTPUT_SIZES = "output sizes"
    REMOVE_FOLDERS = "remove folders"


POLLS = (Action.POLL, Action.PROGRESS, Action.OUTPUT_SIZES, Action.REMOVE_FOLDERS)

# These are frequent, and are for one identity. So idle managers do them, and are then idle again.
FREQUENT_ACTIONS = (
    *(Action.OUTPUT, Action.READ, Action.LIST, Action.RESULTS, Action.TASK_RESULTS),
    *(Action.PROGRESS, Action.REMOVE_FOLDERS),
)


class Parent(NamedTuple):
    """A job that the assigned job waits for in its scheduler, and that has not yet succeeded."""

    scheduler_id: str  # empty if the job has left the scheduler
    folder: str
    must_succeed: bool


@dataclass(frozen=True, kw_only=True)
class Assignment:
    """The first message to a manager: its action, its job, and the settings that it needs."""

    action: Action
    job: Job
    service: Service | None  # None if the job's service is no longer in the site's settings
    rsl: str
    redirection: str  # the RSL relations that the owner has sent since the submission, if any
    proxy: str
    storage_token: str = ""
    trust_folder: str
    environment: dict[str, str]
    grace_seconds: float
    may_stay: bool  # True if the manager may stay and stream for as long as the job runs
    reserve_megabytes: int = 0  # the disk space that must stay free
    staging: StagingRules = field(default_factory=StagingRules)
    require_crls: bool = False
    max_workers: int = 1  # for an array on fork, by the site's slots and its ceiling on CPUs
    relay_address: str = ""
    setup: str = ""  # This field and the next come from the job's application.
    progress_patterns: Sequence[str] = ()
    parents: Sequence[Parent] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Snapshot:
    """A change of the stored job."""

    changes: Columns  # the job's fields that have changed since the last message
    proxy: str | None = None  # only when it has been renewed
    storage_token: str | None = None  # likewise


@dataclass(frozen=True)
class Stored:
    """The reply to a report, once that report is on disk."""


@dataclass(frozen=True)
class Wait:
    """A manager has nothing more to do for this revision of the job.

    The gatekeeper starts another at the time `until`, or when the descriptor that came with this
    message becomes readable.
    """

    revision: int
    until: float | None = None
    delay: str = ""  # the cause of the delay, if any, for the job's owner
    is_free: bool = False  # True if the manager can take another job


@dataclass(frozen=True)
class Observation:
    """What a poll has found out about one job."""

    index: int  # the job's position in the poll's list
    sighting: Sighting | None = None
    progress: dict[str, str] = field(default_factory=dict)
    stream_sizes: tuple[int, int] = (0, 0)
    has_lost_output: bool = False


@dataclass(frozen=True)
class Outcome:
    """The result of an action or a poll. The code 0 means success."""

    code: int = 0
    reason: str = ""
    offset: int = 0  # the position in the file at which the pieces start


@dataclass(frozen=True)
class ServiceDetails:
    """The queues of a service, and the attributes that its scheduler supports."""

    queues: tuple[Queue, ...] = ()
    honoured: tuple[str, ...] = ()
    home: str = ""  # the account's home folder on the service's host


ToManager = Assignment | Snapshot | Stored | bytes  # Bytes are a piece. The last one is empty.
FromManager = Report | Wait | Observation | Outcome | ServiceDetails | TaskStatus
_FROM_MANAGER: dict[str, type[FromManager]] = {
    kind.__name__: kind for kind in get_args(FromManager)
}


def encode(message: ToManager | FromManager) -> bytes:
    if isinstance(message, bytes):
        return token(b"\0" + message)
    if isinstance(message, Assignment):
        fields = vars(message) | {"job": to_columns(message.job)}
    else:  # None is left out, and so are the default values of a report.
        defaults = vars(_EMPTY_REPORT) if isinstance(message, Report) else {}
        fields = {key: value for key, value in vars(message).items() if value != defaults.get(key)}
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
    fields["service"] = fields["service"] and Service.from_plain(fields["service"])
    fields["action"] = Action(fields["action"])
    fields["staging"] = StagingRules(**fields["staging"])
    fields["parents"] = [Parent(*parent) for parent in fields["parents"]]
    return Assignment(**fields)


def decode_from_manager(data: bytes) -> FromManager:
    """Check and decode a message. Raise `ValueError` if a correct manager would not send it."""
    try:
        kind_name, fields = json.loads(data)
        kind = _FROM_MANAGER[kind_name]
        names = dict(fields).keys() & kind.__annotations__
        values = {name: _FIELD_CHECKS[name](fields[name]) for name in names}
        return replace(_EMPTY_REPORT, **values) if kind is Report else kind(**values)  # for speed
    except (TypeError, KeyError, RecursionError, OverflowError) as error:
        raise ValueError(f"malformed message ({type(error).__name__})") from None


def _events(names: list[str]) -> tuple[Event, ...]:
    if len(names) > len(Event):
        raise ValueError("too many events")
    if Event.RETRIED in names:
        raise ValueError("only an owner can retry")
    return tuple(map(Event, names))


def _sighting(fields: dict[str, Any]) -> Sighting:
    phase, reason = Phase(fields["phase"]), plain_text(fields["reason"])
    return Sighting(
        phase, reason, _usage(fields["usage"]), is_cancelled=bool(fields["is_cancelled"])
    )


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the typed values of the fields that are not None."""
    return {name: _FIELD_CHECKS[name](value) for name, value in fields.items() if value is not None}


def _attempt(fields: dict[str, Any]) -> Attempt:
    return Attempt(**_checked({**fields, "reason": fields["reason"][:MAX_REASON_LENGTH]}))


def _progress(values: object) -> dict[str, str]:
    if not isinstance(values, dict) or len(values) > MAX_PROGRESS_NAMES:
        raise ValueError("progress is malformed")
    return valid_progress({name: plain_text(text) for name, text in values.items()})


def _hosts(text: str) -> str:
    if text != "" and not (re.fullmatch(HOSTS, text) and size_of(text) <= MAX_WORLD_SIZE):
        raise ValueError("hosts are malformed")
    return text


def _usage(fields: dict[str, Any]) -> Usage:
    return Usage.parse(str(Usage(**fields)))


def _sizes(sizes: Any) -> tuple[int, int]:
    stdout, stderr = sizes
    return _number(stdout), _number(stderr)


def _number(value: object, maximum: int = 1 << 62, minimum: int = 0) -> int:
    if type(value) is not int or not minimum <= value <= maximum:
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


# The check for each field of a manager's messages. Each returns the typed value.
_FIELD_CHECKS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["reason", "reason_suffix", "transfer_error", "order_error"], plain_text),
    **dict.fromkeys(["scheduler_id", "delay", "home", "input"], plain_text),
    **dict.fromkeys(["is_released", "is_withdrawn", "wants_poll", "keeps_delay"], bool),
    **dict.fromkeys(["keeps_directory", "is_free", "has_lost_output"], bool),
    **dict.fromkeys(["exit_code", "failure_code", "code"], lambda code: _number(code, 255)),
    **dict.fromkeys(["amendments_applied", "revision", "index", "offset"], _number),
    **dict.fromkeys(["stdout_size", "stderr_size"], _number),
    **dict.fromkeys(["stdout_start", "stderr_start", "stdout_saved", "stderr_saved"], _number),
    **dict.fromkeys(["checkpoints", "submissions", "status", "holds", "hold_code"], _number),
    **dict.fromkeys(["interruption", "hold_reason"], plain_text),
    **dict.fromkeys(
        ["started_at", "ended_at", "since"], lambda time: _number(int(time), int(NEVER))
    ),
    "attempts": lambda attempts: tuple(map(_attempt, attempts[:MAX_ATTEMPTS])),
    "rule_state": lambda fields: RuleState(**_checked(dict(fields))),
    **dict.fromkeys(["wants_hold", "has_failed"], bool),
    "until": _time,
    "state": TaskState,
    "tasks": lambda counts: TaskCounts(
        **{name: _number(counts[name], MAX_TASKS) for name in counts}
    ),
    "queues": lambda queues: tuple(read_queue(dict(queue)) for queue in queues[:MAX_QUEUES]),
    "honoured": lambda names: tuple(map(plain_text, names[:MAX_QUEUES])),
    "events": _events,
    "stream_sizes": _sizes,
    "detail": lambda texts: FailedTransfer(*map(plain_text, texts)),
    "files": Files,
    "results": lambda kinds: Results(_number(kinds, sum(Results))),
    "usage": _usage,
    "progress": _progress,
    "hosts": _hosts,
    "moved": lambda moved: Moved(*(_number(moved[key], _LARGEST_IN_JSON) for key in vars(Moved()))),
    "sighting": _sighting,
    "order": Order,
    **dict.fromkeys(["priority", "hold_subcode"], lambda value: _number(value, minimum=-(1 << 62))),
}
