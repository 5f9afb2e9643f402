"""The launcher's lock on a site, and its saved copy of the settings in force."""

import json
import os
from contextlib import suppress
from pathlib import Path

from gass.files import atomic_write
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Origin, Settings
from gatekeeper.errors import SiteError
from gatekeeper.store import store_file

# Neither file is in the state folder, where the gatekeeper could leave a link for root to follow.
_LOCK, _COPY = "serve.lock", "served.json"
_FORMAT = 1


def claim(folder: Path) -> None:
    """Lock the site until this process exits. Raises `SiteError` if it is locked already."""
    lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        os.lockf(lock, os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        raise SiteError(
            f"{folder} is being served already; stop the running `gramway serve` first"
        ) from None


def is_claimed(folder: Path) -> bool:
    """True if another process has locked the site. An unreadable lock file gives False."""
    try:
        lock = os.open(folder / _LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        os.lockf(lock, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return True
    finally:
        os.close(lock)
    return False


def save(settings: Settings) -> None:
    """Write the copy of the settings, and record in it whether the site has a store yet."""
    path = settings.folder / _COPY
    copy = {"format": _FORMAT, **settings.origin._asdict()}
    if not store_file.has_or_had_store(settings.state_folder):
        copy["awaits_store"] = True
    data = json.dumps(copy, indent=1).encode()
    # An unchanged copy is not written again, since the disk may be full.
    if not (path.exists() and path.read_bytes() == data):
        with atomic_write(path, "launcher", 0o644) as file:
            file.write(data)


def load(folder: Path) -> Settings:
    """Return the saved settings, even if the admin's files have changed. Raises `SiteError`."""
    path = folder / _COPY
    try:
        copy = json.loads(path.read_bytes())
        origin = Origin(copy["text"], copy["found"]) if copy["format"] == _FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        origin = None
    if origin is None:
        raise SiteError(f"cannot use {path}; stop the site and serve it again, which rewrites it")
    return settings_file.settings_from(folder, origin)


def has_had_store(settings: Settings) -> bool:
    """Return True if the site was last served with a store in its present state folder."""
    with suppress(SiteError, OSError):
        is_same = load(settings.folder).state_folder == settings.state_folder
        return is_same and "awaits_store" not in json.loads((settings.folder / _COPY).read_bytes())
    return False
