"""The conversion of a job to and from the columns of its row, which a manager gets as JSON."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import lru_cache
from typing import Any

from adapters.base import Phase
from duroc.request import StartType, SubjobTerms, Timing
from gram.attempts import Attempt
from gram.errors import FailedTransfer
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import World
from gram.tasks import TaskCounts
from gram.usage import Usage
from jobmanager.model.copying import replace
from jobmanager.model.job import Job
from jobmanager.model.record import (
    Files,
    GroupMember,
    GroupPlan,
    JobControl,
    JobSpec,
    JobStatus,
    RuleState,
)

Columns = Mapping[str, Any]

_PARTS: dict[str, type] = {"spec": JobSpec, "control": JobControl, "status": JobStatus}
_FIELDS = [
    field for kind in (Job, *_PARTS.values()) for field in fields(kind) if field.name not in _PARTS
]
_NAMES_IN = {part: {field.name for field in fields(kind)} for part, kind in _PARTS.items()}

NAMES = [field.name for field in _FIELDS]
_CHANGEABLE = [name for name in NAMES if name not in _NAMES_IN["spec"]]


def to_columns(job: Job) -> Columns:
    values = {**vars(job.spec), **_changeable_values(job)}
    del values["spec"], values["control"], values["status"]
    return _converted(values, _WRITERS)


def changed_columns(job: Job, before: Job) -> Columns:
    """Return the columns in which a job differs from an earlier version of it."""
    new, old = _changeable_values(job), _changeable_values(before)
    # Most values are the very same object, which is much quicker to see than equality.
    changes = {name: new[name] for name in _CHANGEABLE if new[name] is not old[name]}
    return _converted(
        {name: value for name, value in changes.items() if value != old[name]}, _WRITERS
    )


def from_columns(columns: Columns) -> Job:
    """Return the job that has these columns, which must be complete."""
    values, parts = _converted(dict(columns), _READERS), dict[str, Any]()
    for part, kind in _PARTS.items():
        parts[part] = object.__new__(kind)  # A frozen class's own constructor is slow.
        vars(parts[part]).update({name: values.pop(name) for name in _NAMES_IN[part]})
    return replace(object.__new__(Job), **parts, **values)


def with_columns(job: Job, columns: Columns) -> Job:
    values = _converted(dict(columns), _READERS)
    for part, names in _NAMES_IN.items():
        if changes := {name: values.pop(name) for name in names.intersection(values)}:
            values[part] = replace(getattr(job, part), **changes)
    return replace(job, **values)


def _changeable_values(job: Job) -> dict[str, Any]:
    return {**vars(job), **vars(job.control), **vars(job.status)}


def _converted(
    values: dict[str, Any], converters: Mapping[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    for name in converters.keys() & values.keys():
        values[name] = converters[name](values[name])
    return values


def _as_json(read: Callable[[Any], object], write: Callable[[Any], object]) -> tuple[Any, Any]:
    """Return the converters for a value that is stored as JSON, or as "" if it is None."""
    return (
        lambda text: read(json.loads(text)) if text else None,
        lambda value: "" if value is None else json.dumps(write(value)),
    )


def _read_plan(plan: dict[str, Any]) -> GroupPlan:
    members = []
    for subjob in plan["subjobs"]:
        job_id, contact, start = subjob.pop("id"), subjob.pop("job"), StartType(subjob.pop("start"))
        members.append(GroupMember(SubjobTerms(**subjob, start=start), job_id, contact))
    return GroupPlan(Timing(**plan["timing"]), tuple(members))


def _write_plan(plan: GroupPlan) -> dict[str, Any]:
    subjobs = [{**vars(terms), "id": job_id, "job": job} for terms, job_id, job in plan.members]
    return {"timing": vars(plan.timing), "subjobs": subjobs}


# For each type of field that SQLite lacks: how a column is read, and how it is written.
_CONVERTERS: dict[object, tuple[Any, Any]] = {
    **{kind: (kind, None) for kind in (bool, State, Files, Hold, Phase, Results)},
    Usage: (Usage.parse, str),
    tuple[int, ...]: (
        lambda ids: tuple(map(int, ids.split())),
        lambda ids: " ".join(map(str, ids)),
    ),
    Mapping[str, str]: (json.loads, json.dumps),
    TaskCounts | None: _as_json(TaskCounts.from_json, vars),
    tuple[Attempt, ...]: (
        lambda text: tuple(Attempt(**fields) for fields in json.loads(text)),
        lambda attempts: json.dumps(list(map(vars, attempts))),
    ),
    RuleState | None: _as_json(lambda fields: RuleState(**fields), vars),
    Moved | None: _as_json(Moved.of, vars),
    FailedTransfer | None: (  # A manager's texts have been checked, and have no line ends.
        lambda text: FailedTransfer(*text.split("\n", 2)) if text else None,
        lambda texts: "\n".join(texts or ()),
    ),
    World | None: _as_json(World.from_json, World.to_json),
    GroupPlan | None: _as_json(_read_plan, _write_plan),
}
_BY_NAME = {field.name: _CONVERTERS[field.type] for field in _FIELDS if field.type in _CONVERTERS}
# Most rows have the same few values, and nothing changes a value that has been read.
_READERS = {name: lru_cache(16)(read) for name, (read, _) in _BY_NAME.items()}
_WRITERS = {name: write for name, (_, write) in _BY_NAME.items() if write}
