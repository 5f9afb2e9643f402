"""Backups of the store. Each is marked, so that a site that starts from it runs no job twice."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from common import linux
from gass.files import atomic_write
from gram.states import Hold, State

_MARK, _MARK_AT = b"gway", 68  # as SQLite's application id
_NO_WAL, _MODE_AT = b"\x01\x01", 18  # so that a backup is one file

_NOT_YET_SUBMITTED = "ended_at IS NULL AND approved_at IS NULL"


@contextmanager
def new_backup(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield an empty database to copy into. It replaces the file once it is complete and marked."""
    with atomic_write(path, os.getpid(), 0o600) as file:
        with closing(sqlite3.connect(linux.descriptor_path(file.fileno()))) as copy:
            copy.execute("PRAGMA journal_mode=OFF")
            yield copy
        mark(file)


def copy_store(source: sqlite3.Connection, copy: sqlite3.Connection) -> int:
    """Copy the store as it is at one moment, and return the number of its jobs."""
    with source:
        source.execute("BEGIN")
        count = count_jobs(source)
        source.backup(copy)
    return count


def count_jobs(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT count(*) FROM jobs").fetchone()[0])


def mark(file: IO[bytes]) -> None:
    """Turn a plain copy into a backup by setting two fields of SQLite's header, and sync it."""
    os.pwrite(file.fileno(), _NO_WAL, _MODE_AT)
    os.pwrite(file.fileno(), _MARK, _MARK_AT)
    os.fsync(file.fileno())


def is_backup(path: Path) -> bool:
    """Return True if the file has the mark, and has not been served, which turns on WAL mode.

    Do not call this while the file is open: closing it would release SQLite's locks.
    """
    with path.open("rb") as file:
        header = file.read(100)
    return header.startswith(_MARK, _MARK_AT) and header.startswith(_NO_WAL, _MODE_AT)


def prepare_restored(database: sqlite3.Connection) -> int:
    """Turn a backup into a store, and return the number of its unfinished jobs.

    Any job that was waiting may have been submitted since the backup, so it is stored as
    approved. A manager follows such a job if it finds it, and never starts it.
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
            "UPDATE jobs SET state = :pending, approved_at = :now, holds = holds & ~:holds, "
            f"commit_deadline = NULL, depends_on = '', runs_after = '' WHERE {_NOT_YET_SUBMITTED}",
            values,
        )
        database.execute("PRAGMA application_id=0")
        return database.execute("UPDATE jobs SET is_restored = 1 WHERE ended_at IS NULL").rowcount
