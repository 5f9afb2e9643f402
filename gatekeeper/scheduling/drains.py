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


def is_disk_full(site: Settings) -> bool:
    """What is left is for the jobs that we have already promised to run."""
    folders = [site.state_folder] if site.shared else [site.state_folder, site.jobs_folder]
    disks = (
        shutil.disk_usage(next(filter(Path.exists, [each, *each.parents]))) for each in folders
    )
    return any(disk.free <= reserve_of(disk.total, site.min_free_megabytes) for disk in disks)


def obstacle_to(site: Settings, service: str, store_fault: str) -> str | None:
    """Why it takes no new jobs."""
    if store_fault:
        return STORE_IS_UNUSABLE
    if (reason := drained_because(site, service)) is not None:
        return f"{service} takes no new jobs for now{reason and f' ({reason})'}; try later"
    return DISK_IS_FULL if is_disk_full(site) else None


def drained_because(site: Settings, service: str) -> str | None:
    with suppress(FileNotFoundError), open(_file(site, service), "rb") as file:
        return printable(file.read(1000).decode(errors="replace").strip())
    return None


def drain(site: Settings, service: str, reason: str) -> None:
    """A site can be drained before it is first served."""
    site.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with whole_file(Path(_file(site, service)), "admin", 0o644) as file:
        file.write(reason.encode(errors="replace"))


def reopen(site: Settings, service: str) -> None:
    Path(_file(site, service)).unlink(missing_ok=True)


def _file(site: Settings, service: str) -> str:
    return f"{site.state_folder}/drained.{service}"
