"""`gramway admin backup` and `gramway admin restore`."""

import os
import shutil
import sqlite3
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from clients.terminal.command import interrupt_on_sigterm
from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, audit_action, records_of
from gatekeeper.config import served
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions
from gatekeeper.store import backups, latest_change, schema, store_file

_REPLACED = "replaced"  # the folder, in the state folder, for the store that a restore replaces


def admin_backup(given: Namespace) -> int:
    site, target = settings_in_force(given.folder), Path(given.file)
    if target.resolve().is_relative_to(site.state_folder.resolve()):
        raise SiteError(f"{target} is in the site's state folder; name a file elsewhere")
    if target.exists() and not _is_empty_or_a_backup(target):
        raise SiteError(f"{target} is there already, and is no backup; name another file")
    interrupt_on_sigterm()  # so that no copy is left behind
    try:
        # The copy is opened first, since the gatekeeper's account may not be able to reach it.
        with backups.new_backup(target) as copy, records_of(site) as records:
            store_file.check_pages(site.state_folder, records.database)  # or a good one is replaced
            try:
                count = backups.copy_store(records.database, copy)
            except sqlite3.OperationalError as error:  # which `records_of` would blame on the store
                raise _unwritable(target, error) from None
    except sqlite3.OperationalError as error:
        raise _unwritable(target, error) from None
    print(f"{target} holds {count:,} job(s), with their proxies: keep it secret.")
    return 0


def _unwritable(target: Path, error: sqlite3.Error) -> SiteError:
    return SiteError(f"cannot write {target}: {error}; name a file elsewhere")


def _is_empty_or_a_backup(path: Path) -> bool:
    return path.is_file() and (not path.stat().st_size or backups.is_backup(path))


def admin_restore(given: Namespace) -> int:
    site = settings_in_force(given.folder)
    folder = site.state_folder
    if given.file and given.empty:
        raise SiteError("name a backup or give --empty, but not both")
    permissions.make_state_folder(site, permissions.check(site))
    served.claim(site.folder)
    with ExitStack() as stack:
        named = stack.enter_context(Path(given.file).open("rb")) if given.file else None
        stack.enter_context(as_gatekeeper(site))
        if given.empty:
            _set_aside(folder)
            (folder / store_file.LOCK_NAME).unlink(missing_ok=True)
            count = 0
        else:
            count = _install(named or stack.enter_context(_rescued(folder)), folder)
        has_replaced = (folder / _REPLACED).exists()
    served.save(site)  # which notes whether there is a store
    audit_action(site, "restore")
    print(f"The site has {count:,} job(s), and will start none of them. Serve it again.")
    if has_replaced:
        print(f"What it had before is in {folder / _REPLACED}, which you may remove.")
    return 0


def _rescued(folder: Path) -> BinaryIO:
    try:
        return (folder / store_file.RESCUED_NAME).open("rb")
    except FileNotFoundError:
        cure = "name a file from gramway admin backup, or give --empty to start with no jobs"
        raise SiteError(f"the site has saved no copy of its own; {cure}") from None


def _install(source: BinaryIO, folder: Path) -> int:
    """Make a checked copy the site's store, and return the number of its jobs."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix="backup-") as copy:
        shutil.copyfileobj(source, copy)
        copy.flush()
        backups.mark(copy)
        try:
            with closing(sqlite3.connect(copy.name)) as database:
                if damage := store_file.damage_in(database):
                    raise sqlite3.DatabaseError(damage)
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if not 0 < version <= len(schema.MIGRATIONS):
                    raise sqlite3.DatabaseError("it is not from this gramway or an earlier one")
                count = backups.count_jobs(database)
        except sqlite3.Error as error:
            raise SiteError(f"{source.name} is no usable backup ({error}); name another") from None
        _set_aside(folder)
        os.link(copy.name, folder / schema.FILE_NAME)
    return count


def _set_aside(folder: Path) -> None:
    """Keep the old files, since a restore may be a mistake."""
    known = *store_file.NAMES, store_file.RESCUED_NAME, latest_change.NAME
    if names := [name for name in known if (folder / name).exists()]:
        (folder / _REPLACED).mkdir(mode=0o700, exist_ok=True)
        place = Path(tempfile.mkdtemp(dir=folder / _REPLACED, prefix=time.strftime("%Y-%m-%d-")))
        for name in names:
            (folder / name).rename(place / name)
