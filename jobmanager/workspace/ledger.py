"""The ledger of an array: the pieces that were submitted, and how each task has ended.

It is an SQLite file in the job's folder, so the site's store holds only the counts. A task that has
not started has no row. Only the job's manager adds outcomes, from the records of the workers.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, field
from typing import NamedTuple, cast

from adapters.errors import Unavailable
from gram.tasks import TaskCounts, TaskState, TaskStatus
from jobmanager.workspace.layout import Workspace

FORMAT = 1
NOT_REACHED = "its worker ended before its turn"

_LOCK_SECONDS = 60
_PAGE_ROWS = 10_000  # A reader must not keep the manager from writing.

# Two managers can find the new file empty at the same time.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pieces (
    position INTEGER PRIMARY KEY, count INTEGER, packs INTEGER, earlier_attempts INTEGER,
    tag TEXT, scheduler_id TEXT, left_at REAL, reason TEXT, is_closed INTEGER
);
CREATE TABLE IF NOT EXISTS workers (
    tag TEXT, name TEXT, record_offset INTEGER, record_size INTEGER, stdout_offset INTEGER,
    stderr_offset INTEGER, task INTEGER, has_exited INTEGER, PRIMARY KEY (tag, name)
);
CREATE TABLE IF NOT EXISTS tasks (
    number INTEGER PRIMARY KEY, task INTEGER UNIQUE, exit_code INTEGER, reason TEXT,
    has_files INTEGER, stdout_start INTEGER, stdout_size INTEGER, stderr_start INTEGER,
    stderr_size INTEGER, is_fetched INTEGER DEFAULT 0
);
CREATE INDEX IF NOT EXISTS failed_tasks ON tasks (task) WHERE exit_code IS NOT 0;
CREATE INDEX IF NOT EXISTS unfetched_tasks ON tasks (number) WHERE NOT is_fetched;
CREATE INDEX IF NOT EXISTS unfetched_files ON tasks (number) WHERE NOT is_fetched AND has_files;
CREATE TABLE IF NOT EXISTS cancels (task INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS variables (name TEXT PRIMARY KEY, value);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_OUTCOME = (
    "task, exit_code, reason, has_files, stdout_start, stdout_size, stderr_start, stderr_size"
)


@dataclass
class Piece:
    """Consecutive tasks that the scheduler gets in one submission."""

    position: int  # of its first task among the array's tasks
    count: int
    packs: int | None  # None if its workers take their tasks from one queue, as on fork
    earlier_attempts: int = 0  # the submissions of other pieces
    tag: str = ""  # the name of its folder; empty until its submission is confirmed
    scheduler_id: str = ""
    left_at: float = 0  # when it was first seen to have left the scheduler
    reason: str = ""  # why some of its tasks did not end
    is_closed: bool = False  # None of its tasks runs or can start.


@dataclass
class Worker:
    """A shell that runs tasks one after another, and how much of its files has been read."""

    tag: str
    name: str
    record_offset: int = 0
    record_size: int = 0
    stdout_offset: int = 0
    stderr_offset: int = 0
    task: int | None = None  # the task that it is running
    has_exited: bool = False


class Span(NamedTuple):
    """The place of a task's output in the job's stream."""

    start: int = 0
    size: int = 0


def _spans(*places: int) -> dict[str, Span]:
    return {"stdout": Span(*places[:2]), "stderr": Span(*places[2:])}


@dataclass
class TaskOutcome:
    """How a task has ended. It has no exit code unless its program exited by itself."""

    index: int
    exit_code: int | None = None
    reason: str = ""
    has_files: bool = True  # False if its directory is known to be gone
    spans: dict[str, Span] = field(default_factory=_spans)
    number: int = 0  # its place in the order in which the tasks have ended


@contextmanager
def open_ledger(workspace: Workspace, *, creates: bool = False) -> Iterator["Ledger"]:
    """Yield the ledger, which is empty if the job has none yet. Raises `Unavailable`."""
    path = workspace.ledger if creates or workspace.ledger.exists() else ":memory:"
    try:
        with closing(sqlite3.connect(path, _LOCK_SECONDS)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if not version:
                database.executescript(_SCHEMA)
            yield Ledger(workspace, database)
    except sqlite3.OperationalError as error:
        raise Unavailable(f"cannot use {path}: {error}") from None


class Ledger:
    """The open ledger. Changes are on disk only after `commit`."""

    def __init__(self, workspace: Workspace, database: sqlite3.Connection) -> None:
        self.array, self._job = workspace.array, workspace.job
        self._database, self._run, self.commit = database, database.execute, database.commit

    def variable(self, name: str) -> float:
        """Return a named number, which is 0 until it is set."""
        row = self._run("SELECT value FROM variables WHERE name = ?", [name]).fetchone()
        return row[0] if row else 0

    def set_variable(self, name: str, value: float) -> None:
        self._run("REPLACE INTO variables VALUES (?, ?)", [name, value])

    def add_to_variable(self, name: str, value: float) -> None:
        self.set_variable(name, self.variable(name) + value)

    # Pieces and workers

    def open_pieces(self) -> list[Piece]:
        """Return the pieces that the scheduler has accepted, and that are not closed."""
        return self._pieces("tag != '' AND NOT is_closed")

    def last_piece(self) -> Piece | None:
        return next(iter(self._pieces("position = (SELECT max(position) FROM pieces)")), None)

    def piece_of(self, index: int) -> Piece | None:
        position = self.array.indices.position_of(index)
        last_before = "(SELECT max(position) FROM pieces WHERE position <= ?)"
        pieces = self._pieces(f"position = {last_before} AND position + count > ?", *[position] * 2)
        return next(iter(pieces), None)

    def _pieces(self, condition: str, *values: int) -> list[Piece]:
        rows = self._run(f"SELECT * FROM pieces WHERE {condition} ORDER BY position", values)
        return [Piece(*row) for row in rows]

    def save_piece(self, piece: Piece) -> None:
        self._run("REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", astuple(piece))

    def drop_piece(self, piece: Piece) -> None:
        self._run("DELETE FROM pieces WHERE position = ?", [piece.position])

    def close_piece(self, piece: Piece) -> None:
        """Note that the piece's tasks which have no outcome will never start."""
        indices, piece.is_closed = self.array.indices, True
        ends = indices[piece.position], indices[piece.position + piece.count - 1]
        ended = self._value("SELECT count(*) FROM tasks WHERE task BETWEEN ? AND ?", *ends)
        self.add_to_variable("never started", piece.count - ended)
        self.set_variable("is full", False)
        self._run("DELETE FROM workers WHERE tag = ?", [piece.tag])
        self.save_piece(piece)

    def last_reason(self) -> str:
        """Return why the tasks of some piece did not all end, or ""."""
        return next((piece.reason for piece in reversed(self._pieces("reason != ''"))), "")

    def workers(self, piece: Piece) -> dict[str, Worker]:
        rows = self._run("SELECT * FROM workers WHERE tag = ?", [piece.tag])
        return {row[1]: Worker(*row) for row in rows}

    def save_worker(self, worker: Worker) -> None:
        self._run("REPLACE INTO workers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", [*vars(worker).values()])

    def running(self) -> dict[int, Worker]:
        """Return the worker of each running task."""
        rows = self._run("SELECT * FROM workers WHERE task NOT NULL")
        return {row[6]: Worker(*row) for row in rows}

    # Tasks

    def add_outcomes(self, outcomes: Iterable[TaskOutcome]) -> None:
        """Add outcomes. A task that ran although it was cancelled gets its true outcome."""
        new_values = ", ".join(f"excluded.{name}" for name in _OUTCOME.split(", "))
        self._database.executemany(
            f"INSERT INTO tasks ({_OUTCOME}) VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            f"ON CONFLICT (task) DO UPDATE SET ({_OUTCOME}) = ({new_values}), is_fetched = 0",
            (
                (one.index, one.exit_code, one.reason, one.has_files, *sum(one.spans.values(), ()))
                for one in outcomes
            ),
        )

    def request_cancel(self, index: int) -> None:
        self._run("REPLACE INTO cancels VALUES (?)", [index])

    def cancelled_without_outcome(self) -> set[int]:
        rows = self._run("SELECT task FROM cancels WHERE task NOT IN (SELECT task FROM tasks)")
        return {index for (index,) in rows}

    def outcome(self, index: int) -> TaskOutcome | None:
        return next(iter(self._outcomes("task = ?", index)), None)

    def outcomes(self, *, only_failed: bool = False, first: int = 0) -> Iterator[TaskOutcome]:
        """Yield outcomes by index, from the index `first`."""
        failed = "AND exit_code IS NOT 0" if only_failed else ""
        size = 1  # Many callers need only the first.
        while page := self._outcomes(f"task >= ? {failed} ORDER BY task LIMIT ?", first, size):
            yield from page
            first, size = page[-1].index + 1, min(10 * size, _PAGE_ROWS)

    def unfetched(
        self, after: int, limit: int, *, only_with_files: bool, index: int | None = None
    ) -> list[TaskOutcome]:
        """Return outcomes in the order in which the tasks have ended, after the number `after`."""
        with_files = "AND has_files" if only_with_files else ""
        condition = f"number > ? AND NOT is_fetched {with_files} ORDER BY number LIMIT ?"
        condition = condition if index is None else f"task = {index:d} AND {condition}"
        return self._outcomes(condition, after, limit)

    def mark_fetched(self, indices: Iterable[int]) -> None:
        query = "UPDATE tasks SET is_fetched = 1 WHERE task = ?"
        self._database.executemany(query, ([index] for index in indices))

    def _outcomes(self, condition: str, *values: int) -> list[TaskOutcome]:
        rows = self._run(f"SELECT {_OUTCOME}, number FROM tasks WHERE {condition}", values)
        return [
            TaskOutcome(index, code, reason, files, _spans(*places), number)
            for index, code, reason, files, *places, number in rows
        ]

    def counts(self) -> TaskCounts:
        ended = self._value("SELECT max(number) FROM tasks")
        failed = self._value("SELECT count(*) FROM tasks WHERE exit_code IS NOT 0")
        sent = self._value("SELECT max(position + count) FROM pieces WHERE tag != ''")
        return TaskCounts(
            total=len(self.array),
            done=ended - failed,
            failed=failed,
            never_started=int(self.variable("never started")),
            running=self._value("SELECT count(task) FROM workers"),
            held_back=len(self.array) - sent,
        )

    def _value(self, query: str, *values: int) -> int:
        return self._run(query, values).fetchone()[0] or 0

    def status(self, index: int) -> TaskStatus:
        # In this order, a task that ends between the two queries is still found.
        unfinished = None if self.outcome(index) else next(self.without_outcome(index), None)
        outcome = self.outcome(index)
        return self.status_from(outcome) if outcome else cast(TaskStatus, unfinished)

    def status_from(self, outcome: TaskOutcome) -> TaskStatus:
        state = TaskState.DONE if outcome.exit_code == 0 else TaskState.FAILED
        text, sizes = self.array.input_of(outcome.index), [s.size for s in outcome.spans.values()]
        return TaskStatus(outcome.index, state, text, outcome.exit_code, outcome.reason, *sizes)

    def without_outcome(self, first: int) -> Iterator[TaskStatus]:
        """Yield the tasks that have not ended or have never started, from the index `first`."""
        job, indices, running = self._job, self.array.indices, self.running()
        job_failure = job.status.reason if job.status.failure_code else ""
        ended = (outcome.index for outcome in self.outcomes(first=first))
        start, next_ended, piece = indices.position_of(first), next(ended, None), None
        unsent_from = len(indices) - self.counts().held_back
        for position, index in enumerate(indices.part(start, len(indices)), start):
            if index == next_ended:
                next_ended = next(ended, None)
                continue
            if not piece or position >= piece.position + piece.count:
                piece = self.piece_of(index) if position < unsent_from else None
            state, reason = TaskState.RUNNING if index in running else TaskState.WAITING, ""
            if job.state.is_final or (piece and piece.is_closed):
                state = TaskState.NEVER_STARTED
                reason = job_failure or (piece and piece.reason) or NOT_REACHED
            yield TaskStatus(index, state, self.array.input_of(index), reason=reason)
