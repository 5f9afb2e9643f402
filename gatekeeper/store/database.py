"""SQLite with one writer, which commits all waiting changes together.

Changes are made on the reactor, where they touch only memory, and synced in a thread. A thread
that made them too would have to wait for the GIL after every statement.
"""

import logging
import queue
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from twisted.internet.defer import Deferred

from gatekeeper.errors import SiteError
from gatekeeper.net.reactor import Reactor
from gatekeeper.store import backups, store_file
from gatekeeper.store.schema import FILE_NAME, MIGRATIONS

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BATCH = 64  # A batch of this size takes the reactor a few milliseconds.

_Change = Callable[[sqlite3.Connection], T]
_Reply = Callable[[], None]  # It gives a writer its result or its error.


class _Write(NamedTuple):
    change: _Change[Any]
    stored: Deferred[Any]
    is_slow: bool
    checkpoints: bool


class _Connection(sqlite3.Connection):
    """A connection that records damage to the store, whichever query finds it."""

    damage = ""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        try:
            return super().execute(sql, parameters)
        except sqlite3.DatabaseError as error:
            if store_file.is_damage(error):
                self.damage = str(error)
            raise


class Database:
    """The store's connections. `reader` is for the reactor's thread, and sees what is on disk."""

    def __init__(
        self, reactor: Reactor, folder: Path, on_batch_end: Callable[[bool], None]
    ) -> None:
        """`on_batch_end` gets whether a batch was committed, before its writers are notified."""
        self._reactor, self._on_batch_end = reactor, on_batch_end
        self._waiting: list[_Write] = []
        self._is_busy = False
        self._for_thread: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        try:
            _prepare(folder)
            self._writer = _connect(folder)
            self._writer.execute("PRAGMA busy_timeout=0")  # The reactor must not wait for a lock.
            self.reader = _connect(folder)
        except sqlite3.Error as error:
            raise store_file.as_site_error(folder, error) from None
        self._thread = threading.Thread(target=self._work, name="store", daemon=True)
        self._thread.start()

    @property
    def damage(self) -> str:
        return self._writer.damage or self.reader.damage

    def write(
        self, change: _Change[T], *, is_slow: bool = False, checkpoints: bool = False
    ) -> Deferred[T]:
        """Apply `change` whole or not at all. Results come in order, once they are on disk.

        With `is_slow`, the change is made in the thread. With `checkpoints`, it is made there
        after a checkpoint.
        """
        stored: Deferred[T] = Deferred()
        self._waiting.append(_Write(change, stored, is_slow or checkpoints, checkpoints))
        if not self._is_busy:
            self._is_busy = True
            self._reactor.callLater(0, self._begin)  # Until then, others may join the batch.
        return stored

    def execute(self, query: str, *values: object) -> Deferred[int]:
        """Write with one statement. The result is the number of rows that it changed."""
        return self.write(lambda database: database.execute(query, values).rowcount)

    def stop(self) -> None:
        """Wait for the commit that is in progress, and make no more."""
        self._for_thread.put(None)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        self.reader.close()
        self._writer.close()

    def _begin(self) -> None:
        batch = self._waiting[:_MAX_BATCH]
        del self._waiting[:_MAX_BATCH]
        replies = None
        try:
            if not any(write.is_slow for write in batch) and self._try_to_lock():
                replies = list(map(self._apply, batch))
        except sqlite3.Error as error:
            self._fail(batch, error)
        else:
            self._for_thread.put(partial(self._commit, batch, replies))

    def _try_to_lock(self) -> bool:
        with suppress(sqlite3.OperationalError):  # If the store is locked, the thread will wait.
            self._writer.execute("BEGIN IMMEDIATE")
        return self._writer.in_transaction

    def _work(self) -> None:
        while work := self._for_thread.get():
            work()

    def _commit(self, batch: list[_Write], replies: list[_Reply] | None) -> None:
        try:
            if replies is None:
                self._await_lock(checkpoints=any(write.checkpoints for write in batch))
                replies = list(map(self._apply, batch))
            self._writer.commit()
        except sqlite3.Error as error:
            self._reactor.callFromThread(self._fail, batch, error)
        else:
            self._reactor.callFromThread(self._end_batch, replies, True)

    def _await_lock(self, *, checkpoints: bool) -> None:
        self._writer.execute("PRAGMA busy_timeout=5000")
        try:
            if checkpoints:
                self._writer.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
            self._writer.execute("BEGIN IMMEDIATE")
        finally:
            self._writer.execute("PRAGMA busy_timeout=0")

    def _apply(self, write: _Write) -> _Reply:
        self._writer.execute("SAVEPOINT change")
        try:
            reply = partial(write.stored.callback, write.change(self._writer))
        except Exception as error:
            if not self._writer.in_transaction:  # A full disk has rolled back the whole batch.
                raise
            self._writer.execute("ROLLBACK TO change")
            reply = partial(write.stored.errback, error)
        self._writer.execute("RELEASE change")
        return reply

    def _fail(self, batch: list[_Write], error: sqlite3.Error) -> None:
        with suppress(sqlite3.Error):
            self._writer.rollback()
        is_full = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        if is_full and not any(write.checkpoints for write in batch):
            # After a checkpoint, the WAL is written from its start, in space that it has already.
            self._waiting[:0] = [write._replace(is_slow=True, checkpoints=True) for write in batch]
            self._end_batch([], False)
        else:
            self._end_batch([partial(write.stored.errback, error) for write in batch], False)

    def _end_batch(self, replies: list[_Reply], is_committed: bool) -> None:
        self._on_batch_end(is_committed)
        for reply in replies:
            reply()
        self._is_busy = bool(self._waiting)
        if self._is_busy:
            self._reactor.callLater(0, self._begin)


def _prepare(folder: Path) -> None:
    """Check the store, and bring it up to date. A backup keeps its mark until that is done."""
    path = folder / FILE_NAME
    is_backup = path.exists() and backups.is_backup(path)
    database = sqlite3.connect(path, isolation_level=None) if is_backup else _connect(folder)
    with closing(database):
        store_file.check_integrity(folder)
        _migrate(database, path)
        if is_backup:
            (folder / store_file.LATEST_CHANGE_NAME).unlink(missing_ok=True)
            log.warning(
                "the store is a backup; its %d unfinished job(s) may have run since, so those "
                "that cannot be found will fail, and none will be started",
                backups.prepare_restored(database),
            )
        else:
            store_file.check_latest_change(folder, database)


def _connect(folder: Path) -> _Connection:
    connection = sqlite3.connect(
        folder / FILE_NAME, isolation_level=None, check_same_thread=False, factory=_Connection
    )
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    """Update the schema. Migration N brings version N to version N + 1."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise SiteError(f"{path} was written by a later gramway; upgrade gramway")
    database.execute("PRAGMA foreign_keys=OFF")  # Or a rebuilt table would take others' rows along.
    for new_version, script in enumerate(MIGRATIONS[version:], start=version + 1):
        database.executescript(f"BEGIN; {script}; PRAGMA user_version={new_version}; COMMIT")
