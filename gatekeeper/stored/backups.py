"""Copies of the store. Each has a mark, so that a site which starts from it runs no job twice."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from gram.states import Hold, State

_MARK = b"gway"  # as SQLite's application id

_NOT_YET_SUBMITTED = "ended_at IS NULL AND cleared_at IS NULL"


def write_backup(source: sqlite3.Connection, path: Path) -> int:
    """Copy the store as it is at one moment, and return the number of its jobs."""
    with closing(sqlite3.connect(path)) as copy:
        source.backup(copy)
        return mark(copy)


def mark(copy: sqlite3.Connection) -> int:
    """Make a backup of a plain copy, and return the number of its jobs."""
    copy.execute("PRAGMA journal_mode=DELETE")  # so that it is one file
    copy.execute(f"PRAGMA application_id={int.from_bytes(_MARK)}")
    return int(copy.execute("SELECT count(*) FROM jobs").fetchone()[0])


def is_backup(path: Path) -> bool:
    """Return True if the file has the mark, and has not been served, which turns on WAL mode.

    Do not call this while the file is open: closing it would release SQLite's locks.
    """
    with path.open("rb") as file:
        header = file.read(100)
    return header[68:72] == _MARK and header[18] == 1


def take_up(database: sqlite3.Connection) -> int:
    """Make a store of a backup, and return the number of its unfinished jobs.

    Any job that was waiting may have been submitted since, and is now stored as such. A manager
    follows it if it finds it, and never starts it.
    """
    values = {"now": time.time(), "pending": State.PENDING, "holds": Hold.STAGE_IN | Hold.START}
    with database:
        database.execute("BEGIN")
        database.execute(
            "INSERT INTO history SELECT id, (SELECT max(step) + 1 FROM history WHERE job = id), "
            f":pending, :now, 0 FROM jobs WHERE {_NOT_YET_SUBMITTED} AND state != :pending",
            values,
        )
        database.execute(
            "UPDATE jobs SET state = :pending, cleared_at = :now, holds = holds & ~:holds, "
            f"commit_by = NULL, depends_on = '', runs_after = '' WHERE {_NOT_YET_SUBMITTED}",
            values,
        )
        database.execute("PRAGMA application_id=0")
        return database.execute("UPDATE jobs SET is_restored = 1 WHERE ended_at IS NULL").rowcount
