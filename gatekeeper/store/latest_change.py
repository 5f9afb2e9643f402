"""A file beside the store that holds the sequence number of the store's latest change.

A store that has lost its WAL file, or was replaced by an old copy, looks intact. It would run
the jobs that were waiting in it a second time. This file shows such a loss. It is written after
each commit, so it is never ahead of the store.
"""

import os
import re
import sqlite3
from contextlib import suppress
from pathlib import Path

from gatekeeper.errors import SiteError
from gatekeeper.store.schema import FILE_NAME

NAME = "latest-change"

_LINE = b"1 %020d\n"  # the format, and the sequence number


def in_store(database: sqlite3.Connection) -> int:
    """Return the sequence number of the latest change that the store has."""
    query = (
        "SELECT max(sequence) FROM (SELECT sequence FROM jobs UNION ALL SELECT * FROM forgotten)"
    )
    return int(database.execute(query).fetchone()[0])


def check(folder: Path, database: sqlite3.Connection) -> None:
    """Raise `SiteError` if the store lacks the change that the file names."""
    with suppress(FileNotFoundError):
        recorded = re.fullmatch(rb"1 ([0-9]{20})\n", (folder / NAME).read_bytes())
        if recorded and in_store(database) < int(recorded[1]):
            raise SiteError(
                f"the store of jobs, {folder / FILE_NAME}, lacks its latest changes, probably "
                "because its -wal file was removed or an old copy was put back; stop the site, and "
                "run gramway admin restore with a backup or with this file itself"
            )


class LatestChangeFile:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / NAME, os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, sequence: int) -> None:
        with suppress(OSError):  # An older number is harmless: it only detects fewer losses.
            os.pwrite(self._descriptor, _LINE % sequence, 0)
