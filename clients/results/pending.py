"""The pending outputs and other state that a user's commands share, in `~/.local/state/gramway`.

outputs/JOB.json       the plan of a job whose results have not been fetched
outputs/JOB.arrived    the files that an unfinished fetch has put in place
outputs/JOB.MARK       a `Mark` on a job
fetched/MONTH.jsonl    the plans of jobs whose results have been fetched, for `gramway rerun`
fetched/ID.owners      which task has which path, for an array and its reruns
cluster.json           the number of the last submit file's cluster

The `.arrived` and `.owners` files belong to a plan, whose format number covers them too.
"""

import enum
import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from clients.results.plan import OutputPlan
from clients.state import make_state_folder, state_folder
from gass.files import atomic_write
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json
from rsl.tree import Request

FORMAT = 5

_MONTHS_KEPT = 3


class Mark(enum.StrEnum):
    """A note that decides whether `wait --all` and `fetch --all` include a job."""

    UNREPORTED = ".unreported"  # It has no plan, and no command has said how it ended.
    LACKS_RESULTS = ".lacks-results"  # A fetch has said that a named result does not exist.


def folder(name: str = "outputs") -> Path:
    return make_state_folder(name)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Hold the lock of this name against the user's other threads and commands."""
    with (state_folder() / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def next_cluster() -> int:
    folder()
    with locked("cluster"):
        number = int(_read(state_folder() / "cluster.json").get("last", 0)) + 1
        _write(state_folder() / "cluster.json", last=number)
    return number


def save(job: JobContact, plan: OutputPlan) -> None:
    folder()
    _write(_file(job), job=str(job), plan=vars(plan))


def plan_of(job: JobContact) -> OutputPlan | None:
    record = _read(_file(job))
    return _plan_in(record) if record else None


def all_plans() -> Iterator[tuple[JobContact, OutputPlan]]:
    for record in filter(None, map(_read, (state_folder() / "outputs").glob("*.json"))):
        yield JobContact.parse(record["job"]), _plan_in(record)


def mark(job: JobContact, kind: Mark) -> None:
    folder()
    _write(_file(job).with_suffix(kind), job=str(job))


def unmark(job: JobContact, kind: Mark) -> None:
    with suppress(OSError):
        if job.task is None:  # A mark is on the whole array.
            _file(job).with_suffix(kind).unlink()


def is_marked(job: JobContact, kind: Mark) -> bool:
    return _file(job).with_suffix(kind).exists()


def all_marked(kind: Mark) -> Iterator[JobContact]:
    for record in filter(None, map(_read, (state_folder() / "outputs").glob(f"*{kind}"))):
        yield JobContact.parse(record["job"])


def arrivals_file(job: JobContact) -> Path:
    folder()
    return _file(job).with_suffix(".arrived")


def owners_file(first_job: str) -> Path:
    return folder("fetched") / f"{first_job}.owners"


def finish(job: JobContact, *, is_in_place: bool = True) -> None:
    """Record that a job's results are fetched, and whether all are at their planned paths."""
    if record := _read(_file(job)):
        month = folder("fetched") / f"{time.strftime('%Y-%m')}.jsonl"
        if not month.exists():
            _remove_old_records(month.parent)
        with month.open("ab", buffering=0) as file:
            file.write(b"\n" + json.dumps(record | {"is_in_place": is_in_place}).encode())
    remove(job)


def _remove_old_records(top: Path) -> None:
    for old in sorted(top.glob("*.jsonl"))[:-_MONTHS_KEPT]:
        with suppress(FileNotFoundError):
            ended_at = old.stat().st_mtime
            for owners in top.glob("*.owners"):
                if owners.stat().st_mtime <= ended_at:
                    owners.unlink()
            old.unlink()


def remove(job: JobContact) -> None:
    for suffix in (".json", ".arrived", *Mark):
        with suppress(FileNotFoundError, NotADirectoryError):
            _file(job).with_suffix(suffix).unlink()


def last_plan_of(job: JobContact) -> OutputPlan | None:
    """Return a job's plan, also if its results have been fetched in the last few months."""
    record = _read(_file(job)) or _finished_record(job)
    return _plan_in(record) if record else None


def is_in_place(job: JobContact) -> bool:
    """True if the job's results have been fetched to their planned paths."""
    if record := _finished_record(job):
        return bool(record["is_in_place"])
    return _file(job).with_suffix(".arrived").exists()  # A fetch was interrupted in its last step.


def _finished_record(job: JobContact) -> Json | None:
    mark = f"/{job.job_id}/".encode()
    for month in sorted((state_folder() / "fetched").glob("*.jsonl")):
        with month.open("rb") as file:
            for line in (row for row in file if mark in row):
                with suppress(ValueError):  # A crash may have cut the line short.
                    record = json.loads(line)
                    if JobContact.parse(record["job"]).path == job.of_task(None).path:
                        return dict(record)
    return None


def plan_for_rerun(job: JobContact, request: Request) -> OutputPlan | None:
    """Return the job's plan, adjusted for a new job with this request."""
    if not (plan := last_plan_of(job)):
        return None
    return replace(plan.for_rerun(job, request), cluster=next_cluster() if plan.cluster else 0)


def _plan_in(record: Json) -> OutputPlan:
    if record["format"] == 1:
        return OutputPlan.from_format_1(record["homecoming"])
    return OutputPlan(**record["plan"])


def _file(job: JobContact) -> Path:
    host = job.host.lower().replace("/", "")
    return state_folder() / "outputs" / f"{host}-{job.site_port}-{job.job_id}.json"


def _write(path: Path, **values: object) -> None:
    with atomic_write(path, os.getpid(), 0o600) as file:
        file.write(json.dumps({"format": FORMAT, **values}).encode())


def _read(path: Path) -> Json:
    try:
        record = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError):
        raise GramError(Code.IO, f"{path} is damaged; remove it") from None
    if record.get("format") not in range(1, FORMAT + 1):
        raise GramError(Code.IO, f"{path} is from a later gramway; upgrade gramway")
    return record
