"""The `gramway admin backup` and `restore` commands, which copy and replace the job store."""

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
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions, served
from gatekeeper.store import backups, schema, store_file
from gramway._cli.flags import flag, site_command, switch

_REPLACED = "replaced"  # the folder, in the state folder, for the store that a restore replaces


@site_command("jobs.backup", flag("FILE", "the file to write; an earlier backup there is replaced"))
def backup(args: Namespace) -> None:
    settings, target = settings_in_force(args.folder), Path(args.file)
    if target.resolve().is_relative_to(settings.state_folder.resolve()):
        raise SiteError(f"{target} is in the site's state folder; name a file elsewhere")
    if target.exists() and not _is_empty_or_a_backup(target):
        raise SiteError(f"{target} already exists, and is not a backup; name another file")
    interrupt_on_sigterm()  # The unfinished copy is then removed on SIGTERM too.
    try:
        # The copy is opened first, since the gatekeeper's account may not be able to reach it.
        with backups.new_backup(target) as copy, records_of(settings) as records:
            # A damaged store must not replace a good backup.
            store_file.check_pages(settings.state_folder, records.database)
            try:
                count = backups.copy_store(records.database, copy)
            except sqlite3.OperationalError as error:  # `records_of` would blame the store for it.
                raise _unwritable(target, error) from None
    except sqlite3.OperationalError as error:
        raise _unwritable(target, error) from None
    print(f"{target} holds {count:,} job(s), with their proxies: keep it secret.")


def _unwritable(target: Path, error: sqlite3.Error) -> SiteError:
    return SiteError(f"cannot write {target}: {error}; name a file elsewhere")


def _is_empty_or_a_backup(path: Path) -> bool:
    return path.is_file() and (not path.stat().st_size or backups.is_backup(path))


@site_command(
    "jobs.backup",
    flag("[FILE]", "the backup (default: the copy that the site saved when its store was removed)"),
    switch("--empty", "start again with no jobs"),
)
def restore(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    folder = settings.state_folder
    if args.file and args.empty:
        raise SiteError("name a backup or give --empty, but not both")
    permissions.make_state_folder(settings, permissions.check(settings))
    served.claim(settings.folder)
    with ExitStack() as stack:
        backup = stack.enter_context(Path(args.file).open("rb")) if args.file else None
        stack.enter_context(as_gatekeeper(settings))
        if args.empty:
            _set_aside(folder)
            (folder / store_file.LOCK_NAME).unlink(missing_ok=True)
            count = 0
        else:
            count = _install(backup or stack.enter_context(_open_rescued_copy(folder)), folder)
        has_replaced = (folder / _REPLACED).exists()
    served.save(settings)  # This records whether there is a store.
    audit_action(settings, "restore")
    print(f"The site has {count:,} job(s), and will start none of them. Serve it again.")
    if has_replaced:
        print(f"The previous store is in {folder / _REPLACED}, which you may remove.")


def _open_rescued_copy(folder: Path) -> BinaryIO:
    """Open the copy that the site saved when its store was removed."""
    try:
        return (folder / store_file.RESCUED_NAME).open("rb")
    except FileNotFoundError:
        hint = "name a file from gramway admin backup, or give --empty to start with no jobs"
        raise SiteError(f"the site has saved no copy of its own; {hint}") from None


def _install(source: BinaryIO, folder: Path) -> int:
    """Check a copy of the backup, make it the site's store, and return its number of jobs."""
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
            raise SiteError(
                f"{source.name} is not a usable backup ({error}); name another"
            ) from None
        _set_aside(folder)
        os.link(copy.name, folder / schema.FILE_NAME)
    return count


def _set_aside(folder: Path) -> None:
    """Move the present store's files to a new folder, since a restore may be a mistake."""
    known = *store_file.NAMES, store_file.RESCUED_NAME, store_file.LATEST_CHANGE_NAME
    if names := [name for name in known if (folder / name).exists()]:
        (folder / _REPLACED).mkdir(mode=0o700, exist_ok=True)
        destination = Path(
            tempfile.mkdtemp(dir=folder / _REPLACED, prefix=time.strftime("%Y-%m-%d-"))
        )
        for name in names:
            (folder / name).rename(destination / name)
