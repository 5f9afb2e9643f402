"""A note beside the store of how far its changes have come.

A store that has lost its WAL file, or was replaced by an old copy, looks sound. It would run again
the jobs that were waiting in it. The note is written after each commit, so it is never ahead.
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
    query = (
        "SELECT max(sequence) FROM (SELECT sequence FROM jobs UNION ALL SELECT * FROM forgotten)"
    )
    return int(database.execute(query).fetchone()[0])


def check(folder: Path, database: sqlite3.Connection) -> None:
    """Raise `SiteError` if the store lacks a change that has been noted."""
    with suppress(FileNotFoundError):
        noted = re.fullmatch(rb"1 ([0-9]{20})\n", (folder / NAME).read_bytes())
        if noted and in_store(database) < int(noted[1]):
            raise SiteError(
                f"the store of jobs, {folder / FILE_NAME}, lacks its latest changes, as when its "
                "-wal file is removed or an old copy is put back; stop the site, and run gramway "
                "admin restore with a backup or with that very file"
            )


class Note:
    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / NAME, os.O_WRONLY | os.O_CREAT, 0o600)

    def write(self, sequence: int) -> None:
        with suppress(OSError):  # an older number only notices less
            os.pwrite(self._descriptor, _LINE % sequence, 0)
