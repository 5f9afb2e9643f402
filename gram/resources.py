"""The resources that a job requests from a scheduler, as checked values without file names."""

import enum
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from gram.attributes import Attributes
from gram.batch_script import MAX_OPTIONS, BatchScriptTerms, read_batch_script_terms
from gram.errors import Code
from rsl.errors import is_plain_text, quoted
from rsl.tree import Literal, Sequence

MAIL_EVENTS = ("execution", "termination", "abort", "suspend")
PBS_FILES = ("pbs_stagein", "pbs_stageout", "pbs_stdout", "pbs_stderr")
MAX_LICENSES = 32


class JobType(enum.StrEnum):
    SINGLE = "single"
    MULTIPLE = "multiple"
    MPI = "mpi"
    CONDOR = "condor"


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The resources of a request. None or an empty value means that it was not requested."""

    count: int
    job_type: JobType
    host_count: int | None
    queue: str | None
    project: str | None
    reservation: str | None
    name: str | None
    priority: int
    start_time: datetime | None
    _has_barrier: bool = False  # the barrier enforces the start time if the scheduler cannot
    requeue: bool

    wall_seconds: float | None
    cpu_seconds: float | None  # this and the memory limits are for each of `count`
    min_megabytes: int | None
    max_megabytes: int | None
    gpus: int | None  # this and the disk are for each host
    disk_megabytes: int | None
    licenses: Mapping[str, int]

    email_address: str | None
    email_on: frozenset[str]  # a subset of MAIL_EVENTS
    attributes: Mapping[str, tuple[str, ...]]  # the attributes that only some services have
    cpus: int | None = None  # for each of `count`
    count_per_host: int | None = None  # `host_count` and `count` agree with it
    host_megabytes: int | None = None
    gpu_type: str | None = None
    qos: str | None = None
    constraint: str | None = None
    _submit_commands: tuple[tuple[str, str], ...] = ()  # to add to HTCondor's submit description
    _has_count: bool = True  # If not, a batch script leaves the number of tasks to its scheduler.
    _script: BatchScriptTerms | None = None

    @property
    def slots(self) -> int:
        """The number of CPUs that the whole job takes."""
        return self.count * (self.cpus or 1)

    @property
    def script_outputs(self) -> list[str]:
        """The patterns for the names of a batch script's output files."""
        patterns = (self._script.stdout, self._script.stderr) if self._script else ()
        return [pattern for pattern in patterns if pattern and pattern != os.devnull]

    @property
    def processes(self) -> int:
        """The number of copies of the program that run."""
        return 1 if self.job_type is JobType.SINGLE else self.count

    def requested(self) -> dict[str, str]:
        """Return each attribute that requests something, with its value as text."""
        values: dict[str, Any] = {
            "count": self.count,
            "job_type": self.job_type,
            "host_count": self.host_count,
            "queue": self.queue,
            "project": self.project,
            "reservation": self.reservation,
            "name": self.name,
            "priority": self.priority,
            "start_time": self.start_time and f"{self.start_time:%Y-%m-%dT%H:%M:%SZ}",
            "requeue": self.requeue and "yes",
            "max_wall_time": _minutes(self.wall_seconds),
            "max_cpu_time": _minutes(self.cpu_seconds),
            "min_memory": self.min_megabytes,
            "max_memory": self.max_megabytes,
            "cpus": self.cpus,
            "host_memory": self.host_megabytes,
            "qos": self.qos,
            "constraint": self.constraint,
            "gpus": self.gpus,
            "gpu_type": self.gpu_type,
            "min_disk": self.disk_megabytes,
            "licenses": ",".join(f"{name}:{count}" for name, count in self.licenses.items()),
            "condor_submit": ",".join(name for name, _ in self._submit_commands),
            "email_address": self.email_address,
            **{f"email_on_{event}": "yes" for event in sorted(self.email_on)},
            **{name: " ".join(texts) for name, texts in self.attributes.items()},
        }
        return {name: str(value) for name, value in values.items() if value}


def _minutes(seconds: float | None) -> int | None:
    return (seconds and int(-(-seconds // 60))) or None


def read_resources(attributes: Attributes) -> Resources:
    """Return the resources of a request, or raise `GramError`."""
    min_memory = attributes.whole_number("min_memory")
    max_memory = attributes.whole_number("max_memory")
    if min_memory and max_memory and min_memory > max_memory:
        attributes.refuse("min_memory", f"is more than max_memory; give at most {max_memory}")
    host_memory = attributes.whole_number("host_memory") or None
    if host_memory and min_memory:
        attributes.refuse("host_memory", "cannot be combined with min_memory; remove one of them")
    if "gpu_type" in attributes and not attributes.whole_number("gpus"):
        attributes.refuse("gpu_type", "needs a number of GPUs; add one, as in (gpus=1)")
    script = read_batch_script_terms(attributes)
    job_type = JobType(attributes.choice("job_type", *JobType) or JobType.MULTIPLE)
    job_type = JobType.SINGLE if script else job_type
    count, hosts, per_host, cpus = _layout(attributes)
    if hosts and count < hosts and job_type is not JobType.SINGLE:
        attributes.refuse("host_count", f"is more than count, the total of processes; give {count}")
    # One process can use only the CPUs of its own host. A batch script starts its own processes.
    needs_one_host = job_type is JobType.SINGLE and count > 1 and not script
    wall_limits = [attributes.minutes_as_seconds(name) for name in ("max_wall_time", "max_time")]
    return Resources(
        count=max(count, hosts or 1),
        job_type=job_type,
        host_count=hosts or (1 if needs_one_host else None),
        count_per_host=per_host,
        cpus=cpus,
        host_megabytes=host_memory,
        gpu_type=_plain_text(attributes, "gpu_type"),
        qos=_plain_text(attributes, "qos"),
        constraint=_plain_text(attributes, "constraint"),
        _submit_commands=_submit_commands(attributes),
        _has_count="count" in attributes or not script,
        _script=script,
        queue=_plain_text(attributes, "queue"),
        project=_plain_text(attributes, "project"),
        reservation=_plain_text(attributes, "reservation"),
        name=_plain_text(attributes, "name"),
        priority=attributes.whole_number("priority", minimum=-(10**9)) or 0,
        start_time=read_start_time(attributes),
        _has_barrier=attributes.flag("barrier"),
        requeue=attributes.flag("requeue"),
        wall_seconds=min(filter(None, wall_limits), default=None),
        cpu_seconds=attributes.minutes_as_seconds("max_cpu_time"),
        min_megabytes=min_memory or None,
        max_megabytes=max_memory or None,
        gpus=attributes.whole_number("gpus") or None,
        disk_megabytes=attributes.whole_number("min_disk") or None,
        licenses=dict(_licenses(attributes)),
        email_address=_plain_text(attributes, "email_address"),
        email_on=_mail_events(attributes),
        attributes={
            name: _plain_texts(attributes, name)
            for name in (*PBS_FILES, *attributes.added)
            if name in attributes
        },
    )


def _layout(attributes: Attributes) -> tuple[int, int | None, int | None, int | None]:
    """Return `count`, `host_count`, `count_per_host` and `cpus`, with what follows from others."""
    count = attributes.whole_number("count", minimum=1, code=Code.COUNT_NOT_A_NUMBER)
    hosts = attributes.whole_number("host_count") or None
    per_host, cpus = (attributes.whole_number(name, 1) for name in ("count_per_host", "cpus"))
    if cpus_per_host := attributes.whole_number("xcount", 1):
        if (count or 1) <= (hosts or 1):
            cpus = cpus or cpus_per_host
        else:
            per_host = per_host or max(1, cpus_per_host // (cpus or 1))
    if per_host:
        hosts = hosts or math.ceil((count or 1) / per_host)
        if (count or 0) > hosts * per_host:
            problem = f"is more than {hosts} host(s) with {per_host} each can take; give less"
            attributes.refuse("count", problem)
    return count or (hosts or 1) * (per_host or 1), hosts, per_host, cpus


def _plain_text(attributes: Attributes, name: str) -> str | None:
    _plain_texts(attributes, name)
    return attributes.text(name)


def _plain_texts(attributes: Attributes, name: str) -> tuple[str, ...]:
    texts = attributes.texts(name)
    for text in texts:
        if not is_plain_text(text):
            attributes.refuse(name, f"has a control character in {quoted(text)}; remove it")
    return tuple(texts)


def read_start_time(attributes: Attributes) -> datetime | None:
    if (text := attributes.text("start_time")) is None:
        return None
    with suppress(ValueError):
        time = datetime.fromisoformat(text.strip().upper())
        if time.tzinfo and 2000 <= time.year < 2100:
            return time.astimezone(UTC)
    problem = f"is {quoted(text)}; give a time with its zone, as in 2031-05-04T09:30Z"
    attributes.refuse("start_time", f"{problem} or 2031-05-04T11:30+02:00")


def _licenses(attributes: Attributes) -> Iterator[tuple[str, int]]:
    values = attributes.values("licenses")
    if len(values) > MAX_LICENSES:
        attributes.refuse("licenses", f"names more than {MAX_LICENSES}; request fewer")
    for value in values:
        match value:
            case Literal(name):
                yield name, 1
            case Sequence((Literal(name), Literal(count))) if re.fullmatch("[1-9][0-9]{,5}", count):
                yield name, int(count)
            case _:
                attributes.refuse("licenses", "takes names, or pairs as in (licenses=(matlab 2))")


def _submit_commands(attributes: Attributes) -> tuple[tuple[str, str], ...]:
    pairs = attributes.pairs("condor_submit", "(kill_sig SIGINT)")
    if len(pairs) > MAX_OPTIONS:
        attributes.refuse("condor_submit", f"has more than {MAX_OPTIONS} commands; use fewer")
    for name, value in pairs:
        is_line = value.strip() and is_plain_text(value) and not value.rstrip().endswith("\\")
        if not (re.fullmatch(r"(?:\+|(?i:my)\.)?[A-Za-z_]\w*", name, re.ASCII) and is_line):
            problem = f"cannot hold {quoted(f'{name} = {value}')}"
            attributes.refuse("condor_submit", f"{problem}; give a name and a value of one line")
    return tuple(pairs)


def _mail_events(attributes: Attributes) -> frozenset[str]:
    names = {event: f"email_on_{event}" for event in MAIL_EVENTS}
    if "email_address" in attributes and not any(name in attributes for name in names.values()):
        return frozenset({"termination", "abort"})  # Otherwise the address would have no effect.
    return frozenset(event for event, name in names.items() if attributes.flag(name))
