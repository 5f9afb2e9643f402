"""The end of a pool account's lease. If it is interrupted, nobody gets the account."""

import fcntl
import os
import pwd
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gatekeeper.admin.run_as import run_as
from gatekeeper.admin.socket_client import call
from gatekeeper.admin.state_access import leases_of
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import Account, job_account
from gatekeeper.launcher.pool_accounts import SKELETON, first_leftover, folders_of
from gsi.gridmap import GridMap
from rsl.errors import quoted

SHARED_FOLDERS = (Path("/tmp"), Path("/var/tmp"), Path("/dev/shm"))

_CLEAN_SECONDS = 3600.0


def end_lease(settings: Settings, name: str, folders: Sequence[Path], *, discards: bool) -> str:
    """Empty an account and free it. Return who held it, or "". Raises `SiteError`.

    `folders` are other places where the account may own files. Without `discards`, an account with
    results that nobody has fetched is refused.
    """
    if os.geteuid():
        raise SiteError("only root can empty an account; run this as root")
    entry = pool_account(settings, name)
    account, places = Account(name, Path(entry.pw_dir)), [*SHARED_FOLDERS, *folders]
    with open(settings.folder / "end-lease.lock", "w", opener=partial(os.open, mode=0o600)) as lock:
        try:  # A second command could empty the account after someone new has leased it.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SiteError("another lease is being ended; wait for that command") from None
        holder: str = call(settings, "close_lease", _CLEAN_SECONDS, account=name, discards=discards)
        if left := run_as(entry, _empty, account, settings, places):
            hint = "remove it, and repeat this command; nobody gets the account until then"
            raise SiteError(f"{name} cannot delete {quoted(left)}; {hint}")
        call(settings, "free_lease", account=name)
    return holder


def pool_account(settings: Settings, name: str) -> pwd.struct_passwd:
    """Return the entry of an account that is in a pool or has a lease. Raises `SiteError`."""
    is_in_pool = settings.targets_with(GridMap(settings.grid_mapfile)).pool_of(name)
    if not (settings.shared and (is_in_pool or name in leases_of(settings).all)):
        raise SiteError(f"{quoted(name)} is not an account of a pool; see gramway admin leases")
    try:
        return job_account(name, settings.lowest_uid)
    except ValueError as error:
        raise SiteError(f"cannot use {name}, because {error}; correct that") from None


def _empty(account: Account, settings: Settings, shared: Sequence[Path]) -> str:
    """Make this process's account as it was when it was new. Return a file that is left, or "".

    It has only the account's rights, so a link that the holder has left gives it no other access.
    """
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # This reaches every other process of the account.
    _run("crontab", "-r")
    for line in _run("atq").splitlines():
        _run("atrm", line.split()[0])
    with suppress(OSError):
        account.home.chmod(0o700)
    tops = dict.fromkeys(map(os.path.realpath, [*folders_of(account, settings), *shared]))
    find = ["find", *tops, "-xdev", "-mindepth", "1", "-uid", str(os.getuid())]
    _run(*find, "-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";")
    _run(*find, "-delete")
    if left := _run(*find, "!", "-type", "d", "-print", "-quit").strip():
        return left
    with suppress(OSError):  # Root may own some of these files, or the home itself.
        shutil.copytree(SKELETON, account.home, symlinks=True, dirs_exist_ok=True)
        account.home.chmod(0o700)
    return first_leftover(account, settings)


def _run(*command: str) -> str:
    """Return a command's output. The host may lack it, and `find` meets folders it cannot read."""
    with suppress(FileNotFoundError):
        return os.fsdecode(subprocess.run(command, cwd="/", capture_output=True).stdout)
    return ""
