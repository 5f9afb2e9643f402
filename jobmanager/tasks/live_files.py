"""Errands in a job's directory, and nowhere else: listing, reading and writing its files."""

import json
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from gass.http import CHUNK_BYTES
from gram.errors import Code, GramError
from gram.job_json import format_iso_time
from gram.states import State
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.tasks.output import make_room_to_follow, start_of_last
from jobmanager.workspace.disk import Disk, Entry, Reader
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.layout import Workspace
from rsl.errors import quoted

_BEGINNING_SECONDS = 5.0  # for a job that has only just been submitted to get its directory
_LAST_TIME = 253402300799  # the end of the year 9999


def list_folder(link: Link, space: Workspace, *, path: str) -> None:
    real = _confined(link, space, path)
    with failing_as(Code.STAGING_OUT, f"cannot list {quoted(path)}"):
        entry = space.disk.entry(real)
        if entry and not entry.is_folder and path.endswith("/"):
            raise OSError("it is a file; remove the / at its end")
        found = {real.name: entry} if entry and not entry.is_folder else space.disk.entries(real)
        entries = [
            _described(space.disk, real / name, entry) for name, entry in sorted(found.items())
        ]
    link.send(Outcome())
    link.send_pieces([json.dumps({"entries": entries}).encode() + b"\n"])
    link.end_pieces()


def _described(disk: Disk, path: Path, entry: Entry) -> dict[str, object]:
    target = disk.entry(path) if stat.S_ISLNK(entry.mode) else entry
    if target and target is not entry and path.is_relative_to(disk.real_path(path)):
        target = None  # it leads round in a circle
    return {
        "name": path.name,
        "kind": _kind(entry),
        "leads_to": _kind(target) if target else "other",
        "executable": bool(target and target.is_file and target.mode & stat.S_IXUSR),
        "size": entry.size,
        "modified": format_iso_time(min(max(entry.modified, 0), _LAST_TIME)),
    }


def _kind(entry: Entry) -> str:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    return kinds.get(stat.S_IFMT(entry.mode), "other")


def read_file(
    link: Link, space: Workspace, *, path: str, offset: int, lines: int | None, follow: bool
) -> None:
    if follow:
        make_room_to_follow(link, space)
    disk, real, file = space.disk, _confined(link, space, path), None
    with failing_as(Code.STAGING_OUT, f"cannot read {quoted(path)}"):
        if disk.entry(real) or not follow or link.job.state.is_final:
            file = _opened(disk, real)
        if lines is not None:
            offset = start_of_last(lines, disk, real)
    link.send(Outcome(offset=offset))
    growth = Growth([] if space.is_remote else [real.parent]) if follow else None
    while True:
        is_last = not growth or link.job.state.is_final
        try:
            # Anew each time, since the job may have put another file, or a link, in its place.
            earlier, file = file, _opened(disk, _confined(link, space, path))
            if earlier:
                earlier.close()
        except (GramError, OSError):  # the one that we hold outlasts a clean-up
            if is_last and not file:
                raise
        if file:
            file.seek(0, os.SEEK_END)
            offset = 0 if growth and file.tell() < offset else offset  # it has been begun anew
            offset += link.send_pieces(_between(offset, file.tell(), file))
        if not growth or is_last:
            break
        growth.wait(link, [], None)
    link.end_pieces()


def _opened(disk: Disk, path: Path) -> Reader:
    _check_plain(disk.entry(path))
    return disk.reader(path)


def _between(start: int, end: int, file: Reader) -> Iterator[bytes]:
    """A job may write faster than we can send."""
    file.seek(min(start, end))
    while start < end and (chunk := file.read(min(end - start, CHUNK_BYTES))):
        start += len(chunk)
        yield chunk


def write_file(link: Link, space: Workspace, *, path: str, is_executable: bool) -> None:
    real = _confined(link, space, path)
    with failing_as(Code.STAGING_IN, f"cannot write {quoted(path)}"):
        if entry := space.disk.entry(real):
            _check_plain(entry)
        elif not space.disk.entry(real.parent):
            raise OSError("its folder does not exist")
        link.send(Outcome())
        space.disk.write(real, link.pieces(), 0o700 if is_executable else None)
    link.send(Outcome())


def _check_plain(entry: Entry | None) -> None:
    if not entry:
        raise OSError("there is no such file; `gramway ls` shows those that there are")
    if not entry.is_file:
        raise OSError(
            "it is a folder; name a file, or `gramway get` it with a / to a folder"
            if entry.is_folder
            else "it is no plain file"
        )


def _confined(link: Link, space: Workspace, path: str) -> Path:
    """With every link resolved."""
    disk, directory = space.disk, space.description.directory
    deadline = time.time() + _BEGINNING_SECONDS
    while not disk.entry(directory):
        if link.job.state not in (State.UNSUBMITTED, State.STAGE_IN) or time.time() > deadline:
            when = "no longer" if link.job.state.is_final else "not yet"
            raise GramError(
                Code.OUTPUT_NOT_KEPT, f"the job's directory {directory} is {when} there"
            )
        link.wait([], deadline)
    with failing_as(Code.STAGING_OUT, f"cannot find {quoted(path)}"):
        top, real = disk.real_path(directory), disk.real_path(directory / path)
    as_written = Path(os.path.normpath(directory / path))
    if not real.is_relative_to(top) or not as_written.is_relative_to(os.path.normpath(directory)):
        message = f"{quoted(path)} leads out of the job's directory, {directory}; name a file in it"
        raise GramError(Code.NOT_THE_OWNER, message)
    return real
