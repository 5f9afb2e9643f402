"""The `gramway admin backup` command."""

import sqlite3
from argparse import Namespace
from pathlib import Path

from clients.terminal.command import interrupt_on_sigterm
from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import records_of
from gatekeeper.errors import SiteError
from gatekeeper.store import backups, store_file
from gramway._cli.flags import flag, site_command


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
