"""What a request asks of a scheduler, as checked values that name no file of the job's."""

import enum
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from gram.attributes import Attributes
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
    """None, and whatever is empty, was not asked for."""

    count: int
    job_type: JobType
    host_count: int | None
    queue: str | None
    project: str | None
    reservation: str | None
    name: str | None
    priority: int
    start_time: datetime | None
    _has_barrier: bool = False  # which keeps the start time, if the scheduler cannot
    requeue: bool

    wall_seconds: float | None
    cpu_seconds: float | None  # this and the memories are for each of `count`
    min_megabytes: int | None
    max_megabytes: int | None
    gpus: int | None  # this and the disk are for each host
    disk_megabytes: int | None
    licenses: Mapping[str, int]

    email_address: str | None
    email_on: frozenset[str]  # of MAIL_EVENTS
    attributes: Mapping[str, tuple[str, ...]]  # those that only some services have

    @property
    def processes(self) -> int:
        """How many copies of the program run."""
        return 1 if self.job_type is JobType.SINGLE else self.count

    def asked(self) -> dict[str, str]:
        """Each attribute that asks for something, with its value as text."""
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
            "gpus": self.gpus,
            "min_disk": self.disk_megabytes,
            "licenses": ",".join(f"{name}:{count}" for name, count in self.licenses.items()),
            "email_address": self.email_address,
            **{f"email_on_{event}": "yes" for event in sorted(self.email_on)},
            **{name: " ".join(texts) for name, texts in self.attributes.items()},
        }
        return {name: str(value) for name, value in values.items() if value}


def _minutes(seconds: float | None) -> int | None:
    return (seconds and int(-(-seconds // 60))) or None


def read_resources(given: Attributes) -> Resources:
    """Raises `GramError`."""
    least, most = given.whole_number("min_memory"), given.whole_number("max_memory")
    if least and most and least > most:
        given.refuse("min_memory", f"is more than max_memory; give at most {most}")
    hosts = given.whole_number("host_count") or None
    count = given.whole_number("count", least=1, code=Code.COUNT_NOT_A_NUMBER) or hosts or 1
    job_type = JobType(given.choice("job_type", *JobType) or JobType.MULTIPLE)
    if hosts and count < hosts and job_type is not JobType.SINGLE:
        given.refuse("host_count", f"is more than count, the total of processes; give {count}")
    walls = [given.minutes_as_seconds(name) for name in ("max_wall_time", "max_time")]
    return Resources(
        count=max(count, hosts or 1),
        job_type=job_type,
        # One process can use only the CPUs of its own host.
        host_count=hosts or (1 if job_type is JobType.SINGLE and count > 1 else None),
        queue=_label(given, "queue"),
        project=_label(given, "project"),
        reservation=_label(given, "reservation"),
        name=_label(given, "name"),
        priority=given.whole_number("priority", least=-(10**9)) or 0,
        start_time=read_start_time(given),
        _has_barrier=given.flag("barrier"),
        requeue=given.flag("requeue"),
        wall_seconds=min(filter(None, walls), default=None),
        cpu_seconds=given.minutes_as_seconds("max_cpu_time"),
        min_megabytes=least or None,
        max_megabytes=most or None,
        gpus=given.whole_number("gpus") or None,
        disk_megabytes=given.whole_number("min_disk") or None,
        licenses=dict(_licenses(given)),
        email_address=_label(given, "email_address"),
        email_on=_mail_events(given),
        attributes={
            name: _labels(given, name) for name in (*PBS_FILES, *given.added) if name in given
        },
    )


def _label(given: Attributes, name: str) -> str | None:
    _labels(given, name)
    return given.text(name)


def _labels(given: Attributes, name: str) -> tuple[str, ...]:
    for text in (texts := given.texts(name)):
        if not is_plain_text(text):
            given.refuse(name, f"has a control character in {quoted(text)}; remove it")
    return tuple(texts)


def read_start_time(given: Attributes) -> datetime | None:
    if (text := given.text("start_time")) is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        if moment.tzinfo and 2000 <= moment.year < 2100:
            return moment.astimezone(UTC)
    except ValueError:
        pass
    complaint = f"is {quoted(text)}; give a time with its zone, as in 2031-05-04T09:30Z"
    given.refuse("start_time", f"{complaint} or 2031-05-04T11:30+02:00")


def _licenses(given: Attributes) -> Iterator[tuple[str, int]]:
    if len(values := given.values("licenses")) > MAX_LICENSES:
        given.refuse("licenses", f"names more than {MAX_LICENSES}; ask for fewer")
    for value in values:
        match value:
            case Literal(name):
                yield name, 1
            case Sequence((Literal(name), Literal(count))) if re.fullmatch("[1-9][0-9]{,5}", count):
                yield name, int(count)
            case _:
                given.refuse("licenses", "takes names, or pairs as in (licenses=(matlab 2))")


def _mail_events(given: Attributes) -> frozenset[str]:
    names = {event: f"email_on_{event}" for event in MAIL_EVENTS}
    if "email_address" in given and not any(name in given for name in names.values()):
        return frozenset({"termination", "abort"})  # an address alone would otherwise do nothing
    return frozenset(event for event, name in names.items() if given.flag(name))
