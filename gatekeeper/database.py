"""SQLite with one writer, off the reactor, that commits together whatever is waiting."""

import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from twisted.internet.defer import Deferred

from gatekeeper.errors import SiteError
from gatekeeper.reactor import Reactor

T = TypeVar("T")

_MAX_BATCH = 256

_Write = tuple[Callable[[sqlite3.Connection], Any], Deferred[Any]]


class Database:
    """`reader` is for the reactor's thread, and sees only what is on disk."""

    def __init__(self, reactor: Reactor, path: Path, migrations: Sequence[str]) -> None:
        """Migration N brings version N of the schema to version N + 1."""
        self._reactor = reactor
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        try:
            self._writer = _connect(path)
            _migrate(self._writer, path, migrations)
            self.reader = _connect(path)
        except sqlite3.Error as error:
            raise SiteError(f"cannot open {path}: {error}; check the disk, or restore it") from None
        self._thread = threading.Thread(target=self._write_batches, name="store", daemon=True)
        self._thread.start()

    def write(self, change: Callable[[sqlite3.Connection], T]) -> Deferred[T]:
        """Apply `change` whole or not at all. Results come once on disk, and in order."""
        stored: Deferred[T] = Deferred()
        self._writes.put((change, stored))
        return stored

    def close(self) -> None:
        self._writes.put(None)
        self._thread.join()
        self.reader.close()
        self._writer.close()

    def _write_batches(self) -> None:
        while True:
            batch = [self._writes.get()]
            while len(batch) < _MAX_BATCH and not self._writes.empty():
                batch.append(self._writes.get())
            for answer in self._commit([write for write in batch if write]):
                self._reactor.callFromThread(answer)
            if None in batch:
                return

    def _commit(self, batch: list[_Write]) -> list[Callable[[], None]]:
        try:
            with self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                return [self._apply(*write) for write in batch]
        except sqlite3.Error as error:
            return [partial(stored.errback, error) for _, stored in batch]

    def _apply(
        self, change: Callable[[sqlite3.Connection], T], stored: Deferred[T]
    ) -> Callable[[], None]:
        self._writer.execute("SAVEPOINT change")
        try:
            answer = partial(stored.callback, change(self._writer))
        except Exception as error:
            if not self._writer.in_transaction:  # a full disk has undone the whole batch
                raise
            self._writer.execute("ROLLBACK TO change")
            answer = partial(stored.errback, error)
        self._writer.execute("RELEASE change")
        return answer


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def _migrate(connection: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise SiteError(f"{path} was written by a later gramway; upgrade to it again")
    for reached, script in enumerate(migrations[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version={reached}; COMMIT")
