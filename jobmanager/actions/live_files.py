"""The actions that read a job's output, and list, read and write the files in its directory.

The gatekeeper may not open those files itself. No path may lead out of the job's directory.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from adapters.errors import Unavailable
from gass.files import CHUNK_BYTES
from gass.relay import format_urls
from gram.errors import Code, GramError
from gram.job_json import format_iso_time
from gram.states import State
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.disk import COPY_SECONDS, Disk, DiskEntry
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import FileWatcher
from jobmanager.workspace.layout import Stream, Workspace
from rsl.errors import quoted

_KEEP_COPY = 'mkdir -p "${1%/*}" && cp -pf "$0" "$1"'
_DIRECTORY_SECONDS = 5.0  # how long to wait for the directory of a job that was just submitted
_BLOCK_BYTES = 1 << 15  # how much is read at a time when lines are counted from the end
_LAST_TIME = 253402300799  # the end of the year 9999


def list_folder(link: Link, workspace: Workspace, *, path: str) -> None:
    disk, resolved = workspace.disk, _resolve_inside(link, workspace, path)
    with failing_as(Code.STAGING_OUT, f"cannot list {quoted(path)}"):
        entry = disk.entry(resolved)
        if not entry or entry.is_folder:
            entries = disk.entries(resolved)
        elif path.endswith("/"):
            raise OSError("the path is a file; remove the / at its end")
        else:
            entries = {resolved.name: entry}
        listing = [_entry_as_json(disk, resolved / name, entries[name]) for name in sorted(entries)]
    link.send_json_reply({"entries": listing})


def _entry_as_json(disk: Disk, path: Path, entry: DiskEntry) -> dict[str, object]:
    target = disk.entry(path) if entry.is_link else entry
    if target and target is not entry and path.is_relative_to(disk.real_path(path)):
        target = None  # The link makes a loop.
    return {
        "name": path.name,
        "kind": _kind(entry),
        "leads_to": _kind(target) if target else "other",
        "executable": bool(target and target.is_file and target.mode & stat.S_IXUSR),
        "size": entry.size,
        "modified": format_iso_time(min(max(entry.modified, 0), _LAST_TIME)),
    }


def _kind(entry: DiskEntry) -> str:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    return kinds.get(stat.S_IFMT(entry.mode), "other")


def read_file(
    link: Link, workspace: Workspace, *, path: str, offset: int, lines: int | None, follow: bool
) -> None:
    """Send a file from `offset`, or its last `lines`. With `follow`, go on until the job ends."""
    disk, resolved, file = workspace.disk, _resolve_inside(link, workspace, path), None
    with failing_as(Code.STAGING_OUT, f"cannot read {quoted(path)}"):
        if disk.entry(resolved) or not follow or link.job.state.is_final:
            file = _open_regular_file(disk, resolved)
        if lines is not None:
            offset = _start_of_last(lines, disk, resolved)
    link.send(Outcome(offset=offset))
    watcher = FileWatcher([] if workspace.is_remote else [resolved.parent]) if follow else None
    while True:
        is_last = not watcher or link.job.state.is_final
        try:
            # Open the file again, since the job may have replaced it with another file or a link.
            earlier, file = file, _open_regular_file(disk, _resolve_inside(link, workspace, path))
            if earlier:
                earlier.close()
        except (GramError, OSError):  # The open file can still be read after a clean-up.
            if is_last and not file:
                raise
        if file:
            file.seek(0, os.SEEK_END)
            if watcher and file.tell() < offset:  # The job has started the file again.
                offset = 0
            offset += link.send_pieces(_read_from(offset, file))
        if not watcher or is_last:
            break
        watcher.wait(link, [], None)
    link.end_pieces()


def _open_regular_file(disk: Disk, path: Path) -> BinaryIO:
    _check_regular_file(disk.entry(path))
    return disk.reader(path)


def write_file(link: Link, workspace: Workspace, *, path: str, is_executable: bool) -> None:
    resolved = _resolve_inside(link, workspace, path)
    with failing_as(Code.STAGING_IN, f"cannot write {quoted(path)}"):
        if entry := workspace.disk.entry(resolved):
            _check_regular_file(entry)
        elif not workspace.disk.entry(resolved.parent):
            raise OSError("its folder was not found")
        link.send(Outcome())
        workspace.disk.write(resolved, link.pieces(), 0o700 if is_executable else None)
        if link.job.spec.may_restart and workspace.own_directory:  # A restart would undo the write.
            inside = resolved.relative_to(workspace.disk.real_path(workspace.own_directory))
            workspace.disk.run(
                _KEEP_COPY, resolved, workspace.uploads / inside, seconds=COPY_SECONDS
            )
    link.send(Outcome())


def _check_regular_file(entry: DiskEntry | None) -> None:
    if not entry:
        raise OSError("the file was not found; `gramway ls` lists the job's files")
    if entry.is_folder:
        raise OSError("the path is a folder; name a file, or `gramway get` it with a / to a folder")
    if not entry.is_file:
        raise OSError("the path is not a regular file")


def _resolve_inside(link: Link, workspace: Workspace, path: str) -> Path:
    """Return a path with its links resolved. Raise `GramError` if it leaves the job's directory."""
    disk, directory = workspace.disk, workspace.description.directory
    deadline = time.time() + _DIRECTORY_SECONDS
    while not disk.entry(directory):
        if link.job.state not in (State.UNSUBMITTED, State.STAGE_IN) or time.time() > deadline:
            problem = "no longer exists" if link.job.state.is_final else "does not exist yet"
            raise GramError(Code.OUTPUT_NOT_KEPT, f"the job's directory {directory} {problem}")
        link.wait([], deadline)
    with failing_as(Code.STAGING_OUT, f"cannot find {quoted(path)}"):
        top, resolved = disk.real_path(directory), disk.real_path(directory / path)
    written = Path(os.path.normpath(directory / path))
    if not (resolved.is_relative_to(top) and written.is_relative_to(os.path.normpath(directory))):
        message = f"{quoted(path)} leads out of the job's directory, {directory}; name a file in it"
        raise GramError(Code.NOT_THE_OWNER, message)
    return resolved


def send_output(
    link: Link, workspace: Workspace, *, stream: str, offset: int, lines: int | None, follow: bool
) -> None:
    """Send a stream from `offset`, or its last `lines`. With `follow`, go on until the job ends."""
    output = workspace.stdout if stream == "stdout" else workspace.stderr
    check_output_is_kept(link, workspace, output)
    with failing_as(Code.IO, f"cannot read the job's {stream}"), suppress(FileNotFoundError):
        output.file.open("rb").close()
        _fetch_streams(link, workspace)
        if lines is not None:
            offset = _start_of_last(lines, workspace.local_disk, output.file)
    link.send(Outcome(offset=offset))
    while follow and not output.file.exists() and not link.job.state.is_final:
        link.wait([])  # The file is made before the job's next step.
    watcher = FileWatcher([workspace.folder]) if follow else None
    with suppress(FileNotFoundError), output.file.open("rb", buffering=0) as file:
        while watcher and not link.job.state.is_final:
            offset += link.send_pieces(_read_from(offset, file))
            watcher.wait(link, [], None)
            with suppress(OSError, Unavailable):
                _fetch_streams(link, workspace)
        link.send_pieces(_read_from(offset, file))
    link.end_pieces()


def _fetch_streams(link: Link, workspace: Workspace) -> None:
    if link.job.is_with_adapter:
        workspace.fetch_streams()


def check_output_is_kept(link: Link, workspace: Workspace, stream: Stream) -> None:
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    is_unprepared = link.job.state in (State.UNSUBMITTED, State.STAGE_IN)
    has_copy = workspace.is_spooled(stream) and (is_unprepared or stream.file.exists())
    if not (stream.kept or has_copy):
        places = format_urls(", ".join(map(str, stream.copies or [stream.file])))
        hint = "submit with globus-job-submit or gramway submit to keep it"
        message = f"the job's {stream.name} went to {places} and was not kept; {hint}"
        raise GramError(Code.OUTPUT_NOT_KEPT, message)


def _read_from(offset: int, file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's bytes only up to its present end, since a job may write faster than this."""
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(min(offset, end))
    while offset < end and (chunk := file.read(min(end - offset, CHUNK_BYTES))):
        offset += len(chunk)
        yield chunk


def _start_of_last(lines: int, disk: Disk, path: Path) -> int:
    """Return the offset at which a file's last `lines` lines start."""
    return start_of_last_lines(lines, disk.size(path), partial(disk.first_chunk, path))


def start_of_last_lines(lines: int, size: int, block_at: Callable[[int], bytes]) -> int:
    if not lines:
        return size
    end = size - 1  # A newline at the very end starts no line.
    while end > 0:
        start = max(0, end - _BLOCK_BYTES)
        block = block_at(start)[: end - start]
        newline = len(block)
        while (newline := block.rfind(b"\n", 0, newline)) >= 0:
            if not (lines := lines - 1):
                return start + newline + 1
        end = start
    return 0
