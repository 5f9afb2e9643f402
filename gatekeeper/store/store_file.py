"""The files of the store, and the checks that find them missing, damaged or out of date."""

import os
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from gatekeeper.errors import SiteError
from gatekeeper.store.schema import FILE_NAME

NAMES = (f"{FILE_NAME}-wal", f"{FILE_NAME}-shm", FILE_NAME)
LOCK_NAME = "gatekeeper.lock"
RESCUED_NAME = "jobs.rescued"  # what a gatekeeper still had open when its store was removed
SPARE_NAME = "spare"  # It reserves disk space for the next start while the site is stopped.
LATEST_CHANGE_NAME = "latest-change"
LOST_A_FILE = "has had a file removed or replaced"

_LATEST_CHANGE_LINE = b"1 %020d\n"  # the format, and the sequence number
_LEAST_FREE_BYTES = 64 << 10  # that SQLite needs in order to open a store


def has_been_served(folder: Path) -> bool:
    """Return True if a gatekeeper has opened a store in the folder, so that it must have one."""
    return (folder / LOCK_NAME).exists()


def has_or_had_store(folder: Path) -> bool:
    """Return True if the folder has a store, or shows that it has had one."""
    return any(os.path.lexists(folder / name) for name in (FILE_NAME, LOCK_NAME))


def unusable(folder: Path, cause: str) -> SiteError:
    """Return the error for a store that must not be served, with a hint on how to fix it."""
    hint = "stop the site, and run gramway admin restore"
    if not (folder / RESCUED_NAME).exists():
        hint += " with a backup, or with --empty to start with no jobs"
    return SiteError(f"the job store, {folder / FILE_NAME}, {cause}; {hint}")


def damaged(folder: Path, damage: object) -> SiteError:
    return unusable(folder, f"is damaged ({damage})")


def is_damage(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # This drops the extended part of the code.
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def as_site_error(folder: Path, error: sqlite3.Error) -> SiteError:
    """Turn an error of SQLite into one that tells the admin what to do."""
    if is_damage(error):
        return damaged(folder, error)
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        return SiteError(
            f"cannot use {folder / FILE_NAME}: its disk is full; free some space on it"
        )
    return SiteError(f"cannot use {folder / FILE_NAME}: {error}; check the disk")


def check_present(folder: Path) -> None:
    """Raise `SiteError` if a file is lost, which SQLite would silently replace."""
    try:
        if not (folder / FILE_NAME).stat().st_size:
            raise unusable(folder, "is empty")
    except FileNotFoundError:
        raise unusable(folder, "has been removed") from None
    if (folder / RESCUED_NAME).exists():  # The remaining files may lack the latest changes.
        raise unusable(folder, LOST_A_FILE)


def damage_in(database: sqlite3.Connection) -> str:
    """Read every page, and return the first damage found, or ""."""
    try:
        (result,) = database.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        if is_damage(error):
            return str(error)
        raise
    return "" if result == "ok" else str(result).rpartition("\n")[2]


def check_pages(folder: Path, database: sqlite3.Connection) -> None:
    if damage := damage_in(database):
        raise damaged(folder, damage)


def connect_existing(folder: Path) -> sqlite3.Connection:
    """Open the store. Unlike a plain connection, this never creates it."""
    uri = f"{(folder / FILE_NAME).as_uri()}?mode=rw"
    return sqlite3.connect(uri, uri=True, isolation_level=None)


def check_integrity(folder: Path) -> None:
    """Check every page on a new connection. Raises `SiteError`, or `sqlite3.Error`."""
    with closing(connect_existing(folder)) as database:
        check_pages(folder, database)


def inodes(folder: Path) -> dict[str, int]:
    """Return numbers that change if one of the files is removed or replaced."""
    numbers = {}
    for name in NAMES:
        with suppress(FileNotFoundError):
            numbers[name] = os.stat(f"{folder}/{name}").st_ino
    return numbers


def latest_sequence(database: sqlite3.Connection) -> int:
    """Return the sequence number of the latest change that the store has."""
    query = (
        "SELECT max(sequence) FROM (SELECT sequence FROM jobs UNION ALL SELECT * FROM forgotten)"
    )
    return int(database.execute(query).fetchone()[0])


def check_latest_change(folder: Path, database: sqlite3.Connection) -> None:
    """Raise `SiteError` if the store lacks the change that `LatestChangeFile` names."""
    with suppress(FileNotFoundError):
        recorded = re.fullmatch(rb"1 ([0-9]{20})\n", (folder / LATEST_CHANGE_NAME).read_bytes())
        if recorded and latest_sequence(database) < int(recorded[1]):
            raise SiteError(
                f"the job store, {folder / FILE_NAME}, lacks its latest changes, probably "
                "because its -wal file was removed or an old copy was put back; stop the site, and "
                "run gramway admin restore with a backup or with this file itself"
            )


class LatestChangeFile:
    """A file beside the store that holds the sequence number of the store's latest change.

    A store that has lost its WAL file, or was replaced by an old copy, looks intact. It would run
    the jobs that were waiting in it a second time. This file shows such a loss. It is written
    after each commit, so it is never ahead of the store.
    """

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / LATEST_CHANGE_NAME, os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, sequence: int) -> None:
        with suppress(OSError):  # An older number is harmless: it only detects fewer losses.
            os.pwrite(self._descriptor, _LATEST_CHANGE_LINE % sequence, 0)
