"""The record of a job's staged inputs, which separates them from the files that it has made."""

import json
import os
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from jobmanager.workspace.disk import DiskEntry
from jobmanager.workspace.layout import Workspace

# Some disks store a file's time in steps of one or two seconds, and so does SFTP.
COARSE_STEP_SECONDS, _FINE_STEP_SECONDS = 2.0, 2e-6


class InputRecord:
    """The recorded inputs. If the record is missing or damaged, no file counts as an input."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._versions: dict[str, list[float]] = {}
        self.program = workspace.executable  # the file that the job runs
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(workspace.inputs.read_bytes())
            self._versions, self.program = dict(record["files"]), Path(record["program"])

    def is_unchanged(self, path: Path, entry: DiskEntry) -> bool:
        """Return True if the file is an input that the job has left as it was."""
        workspace, version = self._workspace, self._versions.get(os.path.normpath(path))
        if version and entry.is_file and workspace.job.is_batch and not workspace.is_remote:
            with suppress(OSError):  # Opening a file makes NFS ask its server about it.
                workspace.disk.reader(path).close()
            entry = workspace.disk.entry(path) or entry
        # An array's workers make large inputs read-only, and a restart unpacks all of them again.
        if version and (workspace.description.array or workspace.job.spec.may_restart):
            return version[:2] == _version_of(entry)[:2]
        return version == _version_of(entry)


def record_inputs(
    workspace: Workspace, staged: Iterable[Path], mirrored: Mapping[Path, DiskEntry]
) -> None:
    """Note the size and time of each staged file, once all of them are in place.

    The `mirrored` files need not be looked at, and most of them have a suitable time already.
    """
    program = _place_program(workspace)
    paths = {*staged, *([program] if program != workspace.executable else [])}
    unique = {(entry.size, entry.modified): path for path, entry in mirrored.items()}
    known = {path: mirrored[path] for path in unique.values() if path not in paths}
    paths |= mirrored.keys() - known.keys()
    entries = _entries_of(workspace, paths)
    if any(entry.modified % 1 for entry in entries.values()):
        _backdate(workspace, entries, _FINE_STEP_SECONDS, unique)
    elif workspace.own_directory:
        _backdate(workspace, entries, COARSE_STEP_SECONDS, unique)
    else:  # `make` would take a new input for older than the results of an earlier job.
        paths, known = set(), {}
    entries = known | _entries_of(workspace, paths)
    versions = {os.path.normpath(path): _version_of(entry) for path, entry in entries.items()}
    record = json.dumps({"files": versions, "program": str(program)})
    workspace.local_disk.write(workspace.inputs, [record.encode()], 0o600)


def _version_of(entry: DiskEntry) -> list[float]:
    return [entry.size, entry.modified, entry.changed]


def _entries_of(workspace: Workspace, paths: set[Path]) -> dict[Path, DiskEntry]:
    return {
        folder / name: entry
        for folder in {path.parent for path in paths}
        for name, entry in workspace.disk.entries(folder).items()
        if folder / name in paths
    }


def _backdate(
    workspace: Workspace,
    entries: dict[Path, DiskEntry],
    step: float,
    taken: Container[tuple[int, float]],
) -> None:
    """Give each file a slightly earlier time, which no other file of its size has.

    Its time then changes if the job writes to it at once, or renames another input over it.
    """
    earliest: dict[int, float] = {}
    for path, entry in sorted(entries.items(), key=lambda pair: -pair[1].modified):
        if entry.is_file:
            time = min(entry.modified, earliest.get(entry.size, entry.modified)) - step
            while (entry.size, time) in taken:
                time -= step
            earliest[entry.size] = time
            with suppress(OSError):
                workspace.disk.set_modified(path, time)


def _place_program(workspace: Workspace) -> Path:
    """Copy a fetched program into a fresh directory, since scripts look for files beside them.

    If an input with other content has its name, the program runs from the cache.
    """
    description, disk = workspace.description, workspace.disk
    if not (description.is_fresh and workspace.is_fetched(description.executable)):
        return workspace.executable
    target = description.directory / workspace.executable.name
    if entry := disk.entry(target):
        pairs = zip_longest(disk.read(target), disk.read(workspace.executable))
        if not entry.is_file or any(old != new for old, new in pairs):
            return workspace.executable
        disk.remove(target)  # The file may be a link into the cache.
    disk.write(target, disk.read(workspace.executable), 0o700)
    return target
