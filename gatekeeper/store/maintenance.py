"""The store's maintenance: spare space for when its disk is full, and checks for damage."""

import logging
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

from common import linux
from gatekeeper.errors import SiteError
from gatekeeper.net.reactor import Reactor, in_thread, pause, spawn
from gatekeeper.store import backups, store_file
from gatekeeper.store.database import Database

log = logging.getLogger(__name__)

_SPARE_BYTES = 2 << 20
_CHECK_SECONDS = 30.0  # the least time between two checks of every page
_MAX_TIME_SHARE = 0.005  # the share of the time that these checks may take


class StoreMaintenance:
    """The part that keeps an open store usable, and closes it."""

    def __init__(self, reactor: Reactor, database: Database, folder: Path) -> None:
        self._reactor, self._database, self._folder = reactor, database, folder
        self._inodes = store_file.inodes(folder)
        self._error = ""
        self._has_reserved = self._is_reserving = False
        spawn(self._keep_checking())

    def error(self) -> str:
        """Return why the store must take no new jobs, with a hint on how to fix it, or ""."""
        if not self._error:
            try:
                store_file.check_present(self._folder)
                if self._is_removed:
                    raise store_file.unusable(self._folder, store_file.LOST_A_FILE)
                if damage := self._database.damage:
                    raise store_file.damaged(self._folder, damage)
            except SiteError as error:
                self._record_error(error)
        return self._error

    async def check(self) -> None:
        """Read every page, so that `error` reports damage that no query has found."""
        if self.error():
            return
        try:
            with suppress(sqlite3.Error):  # The store is locked, or has just been removed.
                await in_thread(self._reactor, lambda: store_file.check_integrity(self._folder))
        except SiteError as error:
            self._record_error(error)

    def top_up_space(self) -> None:
        """Reserve space again if new jobs have used most of it."""
        if self._is_reserving:
            return
        if not self._has_reserved or self._free_bytes < _SPARE_BYTES // 4:
            spawn(self.reserve_space())

    async def reserve_space(self) -> None:
        """Give the store free pages and a long WAL file, so that a change needs no new space."""
        self._is_reserving = True
        with suppress(OSError, sqlite3.Error):  # `top_up_space` will try again.
            # The filler goes into the WAL, and from there into the pages that are not free yet.
            free = shutil.disk_usage(self._folder).free * 31 // 32
            size = min(_SPARE_BYTES, free, (free + self._free_bytes) // 2)
            if size >= _SPARE_BYTES // 16:
                fill, empty = f"INSERT INTO spare VALUES (zeroblob({size}))", "DELETE FROM spare"
                await self._database.write(lambda db: db.execute(fill).rowcount, is_slow=True)
                await self._database.write(lambda db: db.execute(empty).rowcount, checkpoints=True)
                self._has_reserved = True
        self._is_reserving = False

    def close(self) -> None:
        if self._is_removed:  # On closing, SQLite could remove the files of a newer store.
            self._database.stop()
            self._rescue()
        else:
            self._database.close()  # This removes the WAL, whose space is then reserved again.
            with suppress(OSError), (self._folder / store_file.SPARE_NAME).open("wb") as file:
                size = min(_SPARE_BYTES, shutil.disk_usage(self._folder).free)
                linux.reserve_space(file.fileno(), size)

    @property
    def _free_bytes(self) -> int:
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        return int(self._database.reader.execute(query).fetchone()[0])

    @property
    def _is_removed(self) -> bool:
        return store_file.inodes(self._folder) != self._inodes

    async def _keep_checking(self) -> None:
        duration = 0.0
        while not self._error:
            await pause(self._reactor, max(_CHECK_SECONDS, duration / _MAX_TIME_SHARE))
            start = self._reactor.seconds()
            await self.check()
            duration = self._reactor.seconds() - start
            self.top_up_space()

    def _record_error(self, error: SiteError) -> None:
        if self._is_removed and self._rescue():
            # The hint is different now that there is a rescued copy.
            error = store_file.unusable(self._folder, store_file.LOST_A_FILE)
        self._error = str(error)
        log.error("accepting no new jobs: %s", error)

    def _rescue(self) -> bool:
        """Copy the removed store, which is still open, to a new file. Return True on success."""
        path = self._folder / store_file.RESCUED_NAME
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / store_file.LOCK_NAME).touch()
            with backups.new_backup(path) as copy:
                count = backups.copy_store(self._database.reader, copy)
        except (OSError, sqlite3.Error) as error:
            log.error("cannot save the jobs of the removed store in %s: %s", path, error)
            return False
        log.warning("saved the %d job(s) of the removed store in %s", count, path)
        return True
