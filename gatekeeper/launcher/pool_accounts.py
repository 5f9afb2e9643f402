"""The accounts of a pool, and the files that a holder may have left in one."""

import filecmp
import itertools
import os
import pwd
import stat
from pathlib import Path

from gatekeeper.config.mapping import Targets
from gatekeeper.config.settings import Settings
from gatekeeper.launcher.accounts import Account, uid_of

SKELETON = Path("/etc/skel")  # what a new account's home starts with


def accounts_in(pool: str, targets: Targets) -> list[str]:
    """Return the accounts of a pool, in order. This may block on a slow user database."""
    # A directory server often lists no accounts, but still finds each by its name.
    numbered = itertools.takewhile(uid_of, (f"{pool}{number:03}" for number in itertools.count(1)))
    names = {*numbered, *(entry.pw_name for entry in pwd.getpwall())}
    members = (name for name in names if targets.pool_of(name) == pool)
    return sorted(members, key=lambda name: (len(name), name))


def folders_of(account: Account, settings: Settings) -> list[Path]:
    """Return the folders that belong to an account alone."""
    return [account.home, *map(account.expand, [settings.jobs_folder, settings.cache_folder])]


def first_leftover(account: Account, settings: Settings) -> str:
    """Return a file in an account's folders that a new account lacks, or "". Run as the account.

    Root's files do not count, since an admin has put them there. Nor do those of an SSH
    connection, which a query of the scheduler leaves under an account that is only borrowed.
    """
    connection_files = str(account.expand(settings.jobs_folder) / ".ssh-")
    for top in filter(os.path.exists, folders_of(account, settings)):
        unreadable: list[OSError] = []
        for folder, folders, files in os.walk(top, onerror=unreadable.append):
            for path in (Path(folder, name) for name in (*files, *folders)):
                status = path.lstat()
                is_left = status.st_uid != 0 and not stat.S_ISDIR(status.st_mode)
                is_left &= bool(status.st_size) or not str(path).startswith(connection_files)
                if is_left and not _is_from_skeleton(path, account.home):
                    return str(path)
        if unreadable:
            return str(unreadable[0].filename)
    return ""


def check_empty(account: Account, settings: Settings) -> None:
    """Raise `ValueError` if the account holds files that may be someone's."""
    if path := first_leftover(account, settings):
        raise ValueError(f"it holds files, such as {path!a}")


def mark_as_leased(account: Account, _: Settings) -> None:
    """Leave a file that keeps the account from being leased again, even if its lease is lost."""
    (folder := account.home / ".gramway").mkdir(0o700, exist_ok=True)
    (folder / "leased").touch(0o600)


def _is_from_skeleton(path: Path, home: Path) -> bool:
    if not path.is_relative_to(home):
        return False
    original = SKELETON / path.relative_to(home)
    if path.is_symlink():
        return original.is_symlink() and path.readlink() == original.readlink()
    return original.is_file() and filecmp.cmp(path, original, shallow=False)
