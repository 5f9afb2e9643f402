"""The reasons for a service to refuse new jobs: a drain, a full disk or an unusable store.

A service is drained while the state folder has a file `drained.SERVICE` with the admin's reason.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from gass.files import atomic_write
from gatekeeper.config.settings import Settings
from jobmanager.actions.kept_output import reserve_of
from rsl.errors import printable

DISK_IS_FULL = "the site's disk is full, so it takes no new jobs; tell its admin"
ALL_ARE_DRAINED = "every service is drained; run gramway admin reopen"
STORE_IS_UNUSABLE = "the site's job store is unusable, so it takes no new jobs; tell its admin"


def is_disk_full(settings: Settings) -> bool:
    """True if free space is down to the reserve, which is kept for jobs already accepted."""
    folders = [settings.state_folder, *([] if settings.shared else [settings.jobs_folder])]
    existing = (next(filter(Path.exists, [folder, *folder.parents])) for folder in folders)
    disks = map(shutil.disk_usage, existing)
    return any(disk.free <= reserve_of(disk.total, settings.min_free_megabytes) for disk in disks)


def refusal_reason(settings: Settings, service: str, store_error: str) -> str | None:
    """Return why a service refuses new jobs, or None if it accepts them."""
    if store_error:
        return STORE_IS_UNUSABLE
    if (reason := drain_reason(settings, service)) is not None:
        return f"{service} takes no new jobs for now{f' ({reason})' if reason else ''}; try later"
    return DISK_IS_FULL if is_disk_full(settings) else None


def drain_reason(settings: Settings, service: str) -> str | None:
    """Return the admin's reason for a drain, which may be "", or None if there is no drain."""
    with suppress(FileNotFoundError), open(_drain_file(settings, service), "rb") as file:
        return printable(file.read(1000).decode(errors="replace").strip())
    return None


def drain(settings: Settings, service: str, reason: str) -> None:
    """Make a service refuse new jobs. This also works before the site is first served."""
    settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(Path(_drain_file(settings, service)), "admin", 0o644) as file:
        file.write(reason.encode(errors="replace"))


def reopen(settings: Settings, service: str) -> None:
    Path(_drain_file(settings, service)).unlink(missing_ok=True)


def _drain_file(settings: Settings, service: str) -> str:
    return f"{settings.state_folder}/drained.{service}"
