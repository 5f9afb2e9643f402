"""The clean-up of many jobs that have never run, and have no files outside their folders."""

import os
from contextlib import suppress
from pathlib import Path

from jobmanager.link import Link
from jobmanager.model.protocol import Observation, Outcome
from jobmanager.workspace.disk import LocalDisk
from jobmanager.workspace.layout import lock_folder


def remove_folders(link: Link, *, jobs: list[str]) -> None:
    """Remove each of these folders, and report those that are gone."""
    disk = LocalDisk(link.job.id)
    for index, folder in enumerate(map(Path, jobs)):
        with suppress(OSError):
            os.close(lock_folder(folder))  # A manager from before a restart may still write there.
            disk.remove_tree(folder)
        if not os.path.lexists(folder):
            link.send(Observation(index))
    link.send(Outcome())
