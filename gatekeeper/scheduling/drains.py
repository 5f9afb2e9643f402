"""Why a service takes no new jobs: a full disk, a bad store, or a file with its admin's reason."""

import shutil
from contextlib import suppress
from pathlib import Path

from gass.files import whole_file
from gatekeeper.config.settings import Settings
from jobmanager.tasks.kept_output import reserve_of
from rsl.errors import printable

DISK_IS_FULL = "the site's disk is full, so it takes no new jobs; tell its admin"
ALL_ARE_DRAINED = "every service is drained; run gramway admin reopen"
STORE_IS_UNUSABLE = "the site's store of jobs is unusable, so it takes no new jobs; tell its admin"


def is_disk_full(settings: Settings) -> bool:
    """What is left is for the jobs that we have already promised to run."""
    folders = [settings.state_folder] if settings.shared else [settings.state_folder, settings.jobs_folder]
    disks = (
        shutil.disk_usage(next(filter(Path.exists, [each, *each.parents]))) for each in folders
    )
    return any(disk.free <= reserve_of(disk.total, settings.min_free_megabytes) for disk in disks)


def obstacle_to(settings: Settings, service: str, store_fault: str) -> str | None:
    """Why it takes no new jobs."""
    if store_fault:
        return STORE_IS_UNUSABLE
    if (reason := drained_because(settings, service)) is not None:
        return f"{service} takes no new jobs for now{reason and f' ({reason})'}; try later"
    return DISK_IS_FULL if is_disk_full(settings) else None


def drained_because(settings: Settings, service: str) -> str | None:
    with suppress(FileNotFoundError), open(_file(settings, service), "rb") as file:
        return printable(file.read(1000).decode(errors="replace").strip())
    return None


def drain(settings: Settings, service: str, reason: str) -> None:
    """A site can be drained before it is first served."""
    settings.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with whole_file(Path(_file(settings, service)), "admin", 0o644) as file:
        file.write(reason.encode(errors="replace"))


def reopen(settings: Settings, service: str) -> None:
    Path(_file(settings, service)).unlink(missing_ok=True)


def _file(settings: Settings, service: str) -> str:
    return f"{settings.state_folder}/drained.{service}"
