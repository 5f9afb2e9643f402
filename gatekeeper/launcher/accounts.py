"""The Unix accounts that jobs run under, and the switch from root to one of them."""

import os
import pwd
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from common import linux

GATEKEEPER_ACCOUNT = "gramway"

EXPIRED = "the account has expired"

CLEAN_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LC_CTYPE": "C.UTF-8"}

_NOBODY_UIDS = (65534, 65535, (1 << 32) - 2, (1 << 32) - 1)


class SystemAccountError(ValueError):
    """An account's uid is below `lowest_uid`, or is that of `nobody`."""


@dataclass(frozen=True)
class Account:
    name: str
    home: Path

    def expand(self, setting: Path) -> Path:
        """Return a folder from the settings, with `~` and `{account}` filled in."""
        path = Path(str(setting).replace("{account}", self.name))
        return self.home.joinpath(*path.parts[1:]) if path.parts[0] == "~" else path


def own_account() -> Account:
    """Return this process's account, which runs all the jobs of a personal site.

    In a container the account may have no name.
    """
    try:
        entry = pwd.getpwuid(os.geteuid())
        name, home = entry.pw_name, entry.pw_dir
    except KeyError:
        name, home = f"uid{os.geteuid()}", "/"
    return Account(name, Path(os.environ.get("HOME") or home).absolute())


def job_account(name: str, lowest_uid: int) -> pwd.struct_passwd:
    """Return the entry of an account that a shared site may run jobs as, or raise `ValueError`."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise ValueError("there is no such account") from None
    if entry.pw_uid == 0 or entry.pw_gid == 0:
        raise ValueError("jobs never run as root, or with its group")
    if entry.pw_uid == uid_of(GATEKEEPER_ACCOUNT):
        raise ValueError("jobs never run as the gatekeeper")
    if entry.pw_uid < lowest_uid or entry.pw_uid in _NOBODY_UIDS:
        raise SystemAccountError("jobs never run as a system account")
    if not os.path.isabs(entry.pw_dir):
        raise ValueError("the account has no home folder")
    return entry


def check_account(name: str, lowest_uid: int, *, shared: bool) -> None:
    """Raise `ValueError`, with the reason, unless the site can run jobs as this account."""
    if shared:
        job_account(name, lowest_uid)
        if has_expired(name):
            raise ValueError(EXPIRED)
    elif name != own_account().name:
        raise ValueError(f"a personal site runs jobs only as {own_account().name}")


def has_expired(name: str) -> bool:
    """Return True if the account's expiry date has come. Only root can find that out.

    A locked or aged password does not count, since most grid accounts have no password.
    """
    command = ["getent", "shadow", "--", name]
    entry = subprocess.run(command, env={"PATH": os.defpath}, capture_output=True).stdout
    day = b"".join(entry.split(b":")[7:8])
    return day.isdigit() and int(day) <= time.time() // 86400


def uid_of(name: str) -> int | None:
    with suppress(KeyError):
        return pwd.getpwnam(name).pw_uid
    return None


def become(entry: pwd.struct_passwd) -> None:
    """Switch from root to an account, with no way back."""
    os.initgroups(entry.pw_name, entry.pw_gid)
    linux.set_ids(entry.pw_uid, entry.pw_gid)
    try:
        os.setuid(0)
    except PermissionError:
        return
    raise RuntimeError("the process could become root again after giving up root")


def become_job_account(entry: pwd.struct_passwd) -> None:
    """Switch from root to an account, and drop root's environment too."""
    become(entry)
    os.environ.clear()
    os.environ.update(CLEAN_ENVIRONMENT)


@contextmanager
def acting_as_owner_of(folder: Path) -> Iterator[None]:
    """Use the rights of a folder's owner for a while, if this process is root.

    The owner may have put links into the folder, which must not be followed with root's rights.
    """
    status = folder.stat()
    if os.geteuid() != 0 or status.st_uid == 0:
        yield
        return
    gid, groups = os.getegid(), os.getgroups()
    try:
        os.setgroups([])
        os.setegid(status.st_gid)
        os.seteuid(status.st_uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)
