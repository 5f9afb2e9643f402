"""The rows of the table of jobs. The latest are kept in memory, as each is soon wanted again."""

import sqlite3
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gram.states import State
from jobmanager.model import columns
from jobmanager.model.job import Job

# A job has failed, as its owner sees it, also if its program has exited with an error.
HAS_FAILED = f"(state = {State.FAILED:d} OR (state = {State.DONE:d} AND exit_code != 0))"

_KEPT = 2000

_SELECT = f"SELECT {', '.join(columns.NAMES)} FROM jobs WHERE "
_INSERT = f"INSERT INTO jobs ({', '.join(columns.NAMES)}) VALUES (:{', :'.join(columns.NAMES)})"


class NoSuchJob(LookupError):
    pass


class JobRows:
    """`inserting` and `update` must come last in a change: only a whole batch undoes them."""

    def __init__(self) -> None:
        self._on_disk: OrderedDict[int, Job] = OrderedDict()
        self._on_its_way: dict[int, Job | None] = {}

    def stored(self, reader: sqlite3.Connection, job_id: int) -> Job:
        """As it is on disk."""
        if job_id in self._on_its_way:  # it may have just got there
            return _one(reader, job_id)
        if not (job := self._on_disk.get(job_id)):
            self._keep(job := _one(reader, job_id))
        return job

    def latest(self, writer: sqlite3.Connection, job_id: int) -> Job:
        """With the changes that came before in the same batch."""
        return self._on_its_way.get(job_id, self._on_disk.get(job_id)) or _one(writer, job_id)

    @contextmanager
    def inserting(self, writer: sqlite3.Connection, jobs: Sequence[Job]) -> Iterator[None]:
        """What refers to them is inserted inside this."""
        writer.executemany(_INSERT, map(columns.to_columns, jobs))
        yield
        self._on_its_way |= {job.id: job for job in jobs}

    def update(self, writer: sqlite3.Connection, job: Job, before: Job) -> None:
        changed = columns.changed_columns(job, before)
        assignments = ", ".join(f"{name} = ?" for name in changed)
        writer.execute(f"UPDATE jobs SET {assignments} WHERE id = ?", [*changed.values(), job.id])
        self._on_its_way[job.id] = job

    def delete(self, writer: sqlite3.Connection, condition: str, values: Sequence[object]) -> int:
        ids = writer.execute(f"SELECT id FROM jobs WHERE {condition}", values).fetchall()
        self._on_its_way |= {job_id: None for (job_id,) in ids}
        writer.executemany("DELETE FROM jobs WHERE id = ?", ids)
        return len(ids)

    def settle(self, is_committed: bool) -> None:
        for job_id, job in self._on_its_way.items():
            self._on_disk.pop(job_id, None)
            if job and is_committed:
                self._keep(job)
        self._on_its_way.clear()

    def _keep(self, job: Job) -> None:
        self._on_disk[job.id] = job
        if len(self._on_disk) > _KEPT:
            self._on_disk.popitem(last=False)


def select(database: sqlite3.Connection, condition: str, values: Sequence[object]) -> Iterator[Job]:
    rows = database.execute(_SELECT + condition, values)
    return (columns.from_columns(dict(zip(columns.NAMES, row, strict=True))) for row in rows)


def _one(database: sqlite3.Connection, job_id: int) -> Job:
    if not (found := 0 <= job_id < 1 << 63 and list(select(database, "id = ?", [job_id]))):
        raise NoSuchJob(job_id)
    return found[0]
