"""The clean-up of many jobs that have never run, and have no files outside their folders."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from jobmanager.link import Link
from jobmanager.model.protocol import Observation, Outcome
from jobmanager.workspace.disk import LocalDisk
from jobmanager.workspace.layout import open_lock


def remove_folders(link: Link, *, jobs: list[str]) -> None:
    """Remove each of these folders, and report those that are gone."""
    disk = LocalDisk(link.job.id)
    for index, folder in enumerate(map(Path, jobs)):
        # A manager from before a restart may still write there. Its job then gets its own manager.
        with suppress(OSError), open(open_lock(folder), "rb", buffering=0) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.close()  # On NFS, an open file would keep the folder.
            disk.remove_tree(folder)
        if not os.path.lexists(folder):
            link.send(Observation(index))
    link.send(Outcome())
