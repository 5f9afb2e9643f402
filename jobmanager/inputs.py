"""The record of a job's staged inputs, by which they are told from the files that it has made."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from jobmanager.disk import Entry, LocalDisk
from jobmanager.workspace import Workspace

_COARSEST_SECONDS = 2  # the step in which the least exact disks count a file's time


class Inputs:
    """If the record is missing or damaged, every file counts as made by the job."""

    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._versions: dict[str, list[float]] = {}
        self.program = space.executable  # the file that the job runs
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(space.inputs.read_bytes())
            self._versions, self.program = dict(record["files"]), Path(record["program"])

    def is_unchanged(self, path: Path, entry: Entry) -> bool:
        """Return True if the file is an input that the job has left as it was."""
        space, version = self._space, self._versions.get(os.path.normpath(path))
        if version and entry.is_file and space.assignment.job.is_batch and not space.is_remote:
            with suppress(OSError):  # opening a file makes NFS ask its server about it
                space.disk.reader(path).close()
            entry = space.disk.entry(path) or entry
        return version == [entry.size, entry.modified]


def record_inputs(space: Workspace, staged: Iterable[Path]) -> None:
    """Note the size and time of each staged file, once all of them are in place."""
    program = _place_program(space)
    by_folder = defaultdict(set)
    for path in [*staged, *([program] if program != space.executable else [])]:
        by_folder[path.parent].add(path.name)
    entries = {
        folder / name: entry
        for folder, names in by_folder.items()
        for name, entry in space.disk.entries(folder).items()
        if name in names
    }
    newest = max((each.modified for each in entries.values()), default=0)
    versions = {}
    for path, entry in entries.items():
        modified = entry.modified
        # A change that the job makes at once could otherwise leave the time as it is.
        if entry.is_file and modified > newest - _COARSEST_SECONDS:
            with suppress(OSError):
                space.disk.set_modified(path, earlier := int(modified) - _COARSEST_SECONDS)
                modified = earlier
        versions[os.path.normpath(path)] = [entry.size, modified]
    record = json.dumps({"files": versions, "program": str(program)})
    LocalDisk(space.job_id).write(space.inputs, [record.encode()], 0o600)


def _place_program(space: Workspace) -> Path:
    """Copy a fetched program into a fresh directory, since scripts look for files beside them.

    If an input with other content has its name, the program runs from the cache.
    """
    description, disk = space.description, space.disk
    if not (description.is_fresh and space.is_fetched(description.executable)):
        return space.executable
    place = description.directory / space.executable.name
    if entry := disk.entry(place):
        pairs = zip_longest(disk.read(place), disk.read(space.executable))
        if not entry.is_file or any(ours != theirs for ours, theirs in pairs):
            return space.executable
        disk.remove(place)  # it may be a link into the cache
    disk.write(place, disk.read(space.executable), 0o700)
    return place
