"""Keeping the store usable: room for the time when its disk is full, and a watch for damage."""

import logging
import shutil
import sqlite3
from contextlib import suppress
from functools import partial
from pathlib import Path

from common import linux
from gatekeeper.errors import SiteError
from gatekeeper.net.reactor import Reactor, in_thread, pause, spawn
from gatekeeper.store import backups, store_file
from gatekeeper.store.database import Database

log = logging.getLogger(__name__)

_SPARE_BYTES = 2 << 20
_CHECK_SECONDS = 30.0  # at least, between two checks of every page
_MOST_OF_THE_TIME = 0.005  # that those may take


class Upkeep:
    def __init__(self, reactor: Reactor, database: Database, folder: Path) -> None:
        self._reactor, self._database, self._folder = reactor, database, folder
        self._inodes = store_file.inodes(folder)
        self._fault = ""
        self._has_room = self._is_making_room = False
        spawn(self._keep_checking())

    def fault(self) -> str:
        """Return why the store must take no new jobs, with the cure, or else ""."""
        if not self._fault:
            try:
                store_file.check_present(self._folder)
                if self._is_removed:
                    raise store_file.unusable(self._folder, store_file.LOST_A_FILE)
                if damage := self._database.damage:
                    raise store_file.damaged(self._folder, damage)
            except SiteError as error:
                self._note(error)
        return self._fault

    async def check(self) -> None:
        """Read every page, so that `fault` knows of damage that no query has met."""
        try:
            if not self.fault():
                with suppress(sqlite3.Error):  # it is locked, or has just been removed
                    await in_thread(self._reactor, partial(store_file.check_sound, self._folder))
        except SiteError as error:
            self._note(error)

    def keep_room(self) -> None:
        """Make room again when new jobs have used up most of it."""
        if not (self._is_making_room or (self._has_room and self._free_bytes >= _SPARE_BYTES // 4)):
            spawn(self.make_room())

    async def make_room(self) -> None:
        """Give the store free pages and a long WAL file, so that a change needs no new space."""

        def run(statement: str, database: sqlite3.Connection) -> None:
            database.execute(statement)

        self._is_making_room = True
        with suppress(OSError, sqlite3.Error):  # `keep_room` will try again
            # The filler goes into the WAL, and from there into the pages that are not free yet.
            free = shutil.disk_usage(self._folder).free * 31 // 32
            size = min(_SPARE_BYTES, free, (free + self._free_bytes) // 2)
            if size >= _SPARE_BYTES // 16:
                fill = f"INSERT INTO spare VALUES (zeroblob({size}))"
                await self._database.write(partial(run, fill), is_slow=True)
                await self._database.write(partial(run, "DELETE FROM spare"), checkpoints=True)
                self._has_room = True
        self._is_making_room = False

    def close(self) -> None:
        if self._is_removed:  # on closing, SQLite might remove files that are no longer ours
            self._database.stop()
            self._rescue()
        else:
            self._database.close()  # which removes the WAL, whose space we take back at once
            with suppress(OSError), (self._folder / store_file.SPARE_NAME).open("wb") as file:
                linux.reserve_space(
                    file.fileno(), min(_SPARE_BYTES, shutil.disk_usage(self._folder).free)
                )

    @property
    def _free_bytes(self) -> int:
        query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
        return int(self._database.reader.execute(query).fetchone()[0])

    @property
    def _is_removed(self) -> bool:
        return store_file.inodes(self._folder) != self._inodes

    async def _keep_checking(self) -> None:
        took = 0.0
        while not self._fault:
            await pause(self._reactor, max(_CHECK_SECONDS, took / _MOST_OF_THE_TIME))
            start = self._reactor.seconds()
            await self.check()
            took = self._reactor.seconds() - start
            self.keep_room()

    def _note(self, error: SiteError) -> None:
        if self._is_removed and self._rescue():
            error = store_file.unusable(self._folder, store_file.LOST_A_FILE)  # with the new cure
        self._fault = str(error)
        log.error("taking no new jobs: %s", error)

    def _rescue(self) -> bool:
        """Save what we still have open and would lose at our exit. Return whether that worked."""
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
