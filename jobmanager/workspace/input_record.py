"""The record of a job's staged inputs, by which they are told from the files that it has made."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from jobmanager.workspace.disk import Entry, LocalDisk
from jobmanager.workspace.layout import Workspace

# Some disks count a file's time in whole seconds or in twos, and so does SFTP.
_COARSE_STEP_SECONDS, _FINE_STEP_SECONDS = 2.0, 2e-6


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
        return version == _version_of(entry)


def record_inputs(space: Workspace, staged: Iterable[Path]) -> None:
    """Note the size and time of each staged file, once all of them are in place."""
    program = _place_program(space)
    paths = {*staged, *([program] if program != space.executable else [])}
    entries = _entries_of(space, paths)
    if any(each.modified % 1 for each in entries.values()):
        _set_back(space, entries, _FINE_STEP_SECONDS)
    elif space.own_directory:
        _set_back(space, entries, _COARSE_STEP_SECONDS)
    else:  # `make` would take a new input for older than the results of an earlier job
        paths = set()
    versions = {
        os.path.normpath(path): _version_of(entry)
        for path, entry in _entries_of(space, paths).items()
    }
    record = json.dumps({"files": versions, "program": str(program)})
    LocalDisk(space.job_id).write(space.inputs, [record.encode()], 0o600)


def _version_of(entry: Entry) -> list[float]:
    return [entry.size, entry.modified, entry.changed]


def _entries_of(space: Workspace, paths: set[Path]) -> dict[Path, Entry]:
    return {
        folder / name: entry
        for folder in {each.parent for each in paths}
        for name, entry in space.disk.entries(folder).items()
        if folder / name in paths
    }


def _set_back(space: Workspace, entries: dict[Path, Entry], step: float) -> None:
    """Give each file a slightly earlier time, which no other file of its size has.

    Its time then changes if the job writes to it at once, or renames another input over it.
    """
    earliest: dict[int, float] = {}
    for path, entry in sorted(entries.items(), key=lambda pair: -pair[1].modified):
        if entry.is_file:
            time = min(entry.modified, earliest.get(entry.size, entry.modified)) - step
            earliest[entry.size] = time
            with suppress(OSError):
                space.disk.set_modified(path, time)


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
