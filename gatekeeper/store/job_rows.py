"""The rows that hold a job and its history, and a cache of the jobs that were used last."""

import os
import sqlite3
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gram.states import State
from jobmanager.model import columns
from jobmanager.model.job import Job

# For its owner, a job has also failed if its program has exited with an error.
HAS_FAILED = f"(state = {State.FAILED:d} OR (state = {State.DONE:d} AND exit_code != 0))"
LAST_STEP = "(SELECT coalesce(max(step), 0) FROM history WHERE job = :job)"

_CACHED_JOBS = 2000

_SELECT = f"SELECT {', '.join(columns.NAMES)} FROM jobs WHERE "
_INSERT = f"INSERT INTO jobs ({', '.join(columns.NAMES)}) VALUES (:{', :'.join(columns.NAMES)})"


class NoSuchJob(LookupError):
    """The store has no job with this id."""


class Step(NamedTuple):
    """One entry of a job's history."""

    state: State
    time: float
    number: int
    is_notable: bool


class JobRows:
    """The table of jobs, behind a cache.

    `inserting` and `update` must come last in a change, because the cache is rolled back only
    with a whole batch.
    """

    def __init__(self) -> None:
        self._cache: OrderedDict[int, Job] = OrderedDict()
        self._uncommitted: dict[int, Job | None] = {}  # None for a deleted job

    def stored(self, reader: sqlite3.Connection, job_id: int) -> Job:
        """Return the job as it is on disk."""
        if job_id in self._uncommitted:  # Its commit may have just finished.
            return _select_one(reader, job_id)
        return self._cache.get(job_id) or self._add_to_cache(_select_one(reader, job_id))

    def latest(self, writer: sqlite3.Connection, job_id: int) -> Job:
        """Return the job with the earlier changes of the current batch."""
        job = self._uncommitted.get(job_id, self._cache.get(job_id))
        return job or _select_one(writer, job_id)

    @contextmanager
    def inserting(self, writer: sqlite3.Connection, jobs: Sequence[Job]) -> Iterator[None]:
        """Insert jobs. The caller inserts the rows that refer to them inside this context."""
        writer.executemany(_INSERT, map(columns.to_columns, jobs))
        yield
        self._uncommitted |= {job.id: job for job in jobs}

    def update(self, writer: sqlite3.Connection, job: Job, before: Job) -> None:
        changed = columns.changed_columns(job, before)
        assignments = ", ".join(f"{name} = ?" for name in changed)
        writer.execute(f"UPDATE jobs SET {assignments} WHERE id = ?", [*changed.values(), job.id])
        self._uncommitted[job.id] = job

    def delete(self, writer: sqlite3.Connection, condition: str, values: Sequence[object]) -> int:
        ids = writer.execute(f"SELECT id FROM jobs WHERE {condition}", values).fetchall()
        self._uncommitted |= {job_id: None for (job_id,) in ids}
        writer.executemany("DELETE FROM jobs WHERE id = ?", ids)
        return len(ids)

    def end_batch(self, is_committed: bool) -> None:
        """Move the changes of a batch into the cache, or drop them if it was rolled back."""
        for job_id, job in self._uncommitted.items():
            self._cache.pop(job_id, None)
            if job and is_committed:
                self._add_to_cache(job)
        self._uncommitted.clear()

    def _add_to_cache(self, job: Job) -> Job:
        self._cache[job.id] = job
        if len(self._cache) > _CACHED_JOBS:
            self._cache.popitem(last=False)
        return job


def select(database: sqlite3.Connection, condition: str, values: Sequence[object]) -> Iterator[Job]:
    rows = database.execute(_SELECT + condition, values)
    return (columns.from_columns(dict(zip(columns.NAMES, row, strict=True))) for row in rows)


def _select_one(database: sqlite3.Connection, job_id: int) -> Job:
    jobs = list(select(database, "id = ?", [job_id])) if 0 <= job_id < 1 << 63 else []
    if not jobs:
        raise NoSuchJob(job_id)
    return jobs[0]


def original_request(database: sqlite3.Connection, job_id: int) -> str:
    """Return the job's RSL as the client sent it."""
    query = "SELECT coalesce(original, rsl) FROM requests WHERE job = ?"
    return "".join(os.fsdecode(text) for (text,) in database.execute(query, [job_id]))


def history(database: sqlite3.Connection, job_id: int, limit: int = -1) -> list[Step]:
    """Return the job's last `limit` steps, or by default all of them, oldest first."""
    query = "SELECT state, time, step, is_notable FROM history WHERE job = ?"
    rows = database.execute(f"{query} ORDER BY step DESC LIMIT ?", [job_id, limit]).fetchall()
    return [Step(State(state), at, step, bool(notable)) for state, at, step, notable in rows[::-1]]


def add_to_history(database: sqlite3.Connection, job: Job, states: Sequence[State]) -> None:
    query = f"INSERT INTO history VALUES (:job, {LAST_STEP} + 1, :state, :time, :notable)"
    for state in states:
        step = {"state": state, "notable": state is job.state and job.is_notable}
        database.execute(query, {"job": job.id, "time": time.time(), **step})
