"""SQLite with one writer, which commits together whatever is waiting.

Changes are made on the reactor, where they touch only memory, and synced in a thread. A thread
that made them too would have to win back the interpreter's lock after every statement.
"""

import logging
import queue
import sqlite3
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from twisted.internet.defer import Deferred

from gatekeeper.errors import SiteError
from gatekeeper.net.reactor import Reactor
from gatekeeper.store import backups, latest_change, store_file

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_BATCH = 64  # which takes the reactor a few milliseconds

_Answer = Callable[[], None]


class _Write(NamedTuple):
    change: Callable[[sqlite3.Connection], Any]
    stored: Deferred[Any]
    is_slow: bool
    checkpoints: bool


class _Connection(sqlite3.Connection):
    """It remembers any damage that it meets, whoever has made the query."""

    damage = ""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        try:
            return super().execute(sql, parameters)
        except sqlite3.DatabaseError as error:
            if store_file.is_damage(error):
                self.damage = str(error)
            raise


class Database:
    """`reader` is for the reactor's thread, and sees only what is on disk."""

    def __init__(
        self,
        reactor: Reactor,
        path: Path,
        migrations: Sequence[str],
        on_outcome: Callable[[bool], None],
    ) -> None:
        """Migration N brings version N of the schema to version N + 1.

        `on_outcome` hears whether a batch has been committed, before any of its writers do.
        """
        self._reactor, self._on_outcome = reactor, on_outcome
        self._waiting: list[_Write] = []
        self._is_busy = False
        self._for_thread: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        try:
            _prepare(path, migrations)
            self._writer = _connect(path)
            self._writer.execute("PRAGMA busy_timeout=0")  # the reactor must not wait for a lock
            self.reader = _connect(path)
        except sqlite3.Error as error:
            raise store_file.as_site_error(path.parent, error) from None
        self._thread = threading.Thread(target=self._work, name="store", daemon=True)
        self._thread.start()

    @property
    def damage(self) -> str:
        return self._writer.damage or self.reader.damage

    def write(
        self,
        change: Callable[[sqlite3.Connection], T],
        *,
        is_slow: bool = False,
        checkpoints: bool = False,
    ) -> Deferred[T]:
        """Apply `change` whole or not at all. Results come once on disk, and in order.

        One that `is_slow` is made in the thread. One that `checkpoints` comes after a checkpoint.
        """
        stored: Deferred[T] = Deferred()
        self._waiting.append(_Write(change, stored, is_slow or checkpoints, checkpoints))
        if not self._is_busy:
            self._is_busy = True
            self._reactor.callLater(0, self._begin)  # others may join it in this turn
        return stored

    def stop(self) -> None:
        """Wait for the commit that is under way, and make no more."""
        self._for_thread.put(None)
        self._thread.join()

    def close(self) -> None:
        self.stop()
        self.reader.close()
        self._writer.close()

    def _begin(self) -> None:
        batch = self._waiting[:_MAX_BATCH]
        del self._waiting[:_MAX_BATCH]
        answers = None
        try:
            if not any(write.is_slow for write in batch) and self._lock():
                answers = list(map(self._apply, batch))
        except sqlite3.Error as error:
            self._fail(batch, error)
        else:
            self._for_thread.put(partial(self._commit, batch, answers))

    def _lock(self) -> bool:
        with suppress(sqlite3.OperationalError):  # another program has it; the thread can wait
            self._writer.execute("BEGIN IMMEDIATE")
        return self._writer.in_transaction

    def _work(self) -> None:
        while work := self._for_thread.get():
            work()

    def _commit(self, batch: list[_Write], answers: list[_Answer] | None) -> None:
        try:
            if answers is None:
                self._await_lock(checkpoints=any(write.checkpoints for write in batch))
                answers = list(map(self._apply, batch))
            self._writer.commit()
        except sqlite3.Error as error:
            self._reactor.callFromThread(self._fail, batch, error)
        else:
            self._reactor.callFromThread(self._conclude, answers, True)

    def _await_lock(self, *, checkpoints: bool) -> None:
        self._writer.execute("PRAGMA busy_timeout=5000")
        try:
            if checkpoints:
                self._writer.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()
            self._writer.execute("BEGIN IMMEDIATE")
        finally:
            self._writer.execute("PRAGMA busy_timeout=0")

    def _apply(self, write: _Write) -> _Answer:
        self._writer.execute("SAVEPOINT change")
        try:
            answer = partial(write.stored.callback, write.change(self._writer))
        except Exception as error:
            if not self._writer.in_transaction:  # a full disk has undone the whole batch
                raise
            self._writer.execute("ROLLBACK TO change")
            answer = partial(write.stored.errback, error)
        self._writer.execute("RELEASE change")
        return answer

    def _fail(self, batch: list[_Write], error: sqlite3.Error) -> None:
        with suppress(sqlite3.Error):
            self._writer.rollback()
        is_full = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        if is_full and not any(write.checkpoints for write in batch):
            # After a checkpoint, the WAL is written from its start, in space that it has already.
            self._waiting[:0] = [write._replace(is_slow=True, checkpoints=True) for write in batch]
            self._conclude([], False)
        else:
            self._conclude([partial(write.stored.errback, error) for write in batch], False)

    def _conclude(self, answers: list[_Answer], is_committed: bool) -> None:
        self._on_outcome(is_committed)
        for answer in answers:
            answer()
        self._is_busy = bool(self._waiting)
        if self._is_busy:
            self._reactor.callLater(0, self._begin)


def _prepare(path: Path, migrations: Sequence[str]) -> None:
    """Check the store, and bring it up to date. A backup keeps its mark until that is done."""
    is_backup = path.exists() and backups.is_backup(path)
    with closing(
        sqlite3.connect(path, isolation_level=None) if is_backup else _connect(path)
    ) as database:
        store_file.check_sound(path.parent)
        _migrate(database, path, migrations)
        if not is_backup:
            latest_change.check(path.parent, database)
        else:
            (path.parent / latest_change.NAME).unlink(missing_ok=True)
            log.warning(
                "the store is a backup; its %d unfinished job(s) may have run since, so those "
                "that cannot be found will fail, and none will be started",
                backups.prepare_restored(database),
            )


def _connect(path: Path) -> _Connection:
    connection = sqlite3.connect(
        path, isolation_level=None, check_same_thread=False, factory=_Connection
    )
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "secure_delete=FAST"):
        connection.execute(f"PRAGMA {pragma}")
    return connection


def _migrate(connection: sqlite3.Connection, path: Path, migrations: Sequence[str]) -> None:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise SiteError(f"{path} was written by a later gramway; upgrade to it again")
    for reached, script in enumerate(migrations[version:], start=version + 1):
        connection.executescript(f"BEGIN; {script}; PRAGMA user_version={reached}; COMMIT")
