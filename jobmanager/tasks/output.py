"""The task that sends a job's kept output to the gatekeeper, which may not read those files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from adapters.errors import Unavailable
from gass.http import CHUNK_BYTES
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.disk import Disk
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.layout import Stream, Workspace

_BLOCK_BYTES = 1 << 16  # how much is read at a time when lines are counted from the end


def send_output(
    link: Link, workspace: Workspace, *, stream: str, offset: int, lines: int | None, follow: bool
) -> None:
    """Send a stream from `offset`, or its last `lines`. With `follow`, go on until the job ends."""
    output = workspace.stdout if stream == "stdout" else workspace.stderr
    _check_available(link, workspace, output)
    if follow:
        reserve_for_following(link, workspace)
    with failing_as(Code.IO, f"cannot read the job's {stream}"), suppress(FileNotFoundError):
        output.file.open("rb").close()
        _fetch(link, workspace)
        offset = (
            offset if lines is None else start_of_last(lines, workspace.local_disk, output.file)
        )
    link.send(Outcome(offset=offset))
    while follow and not output.file.exists() and not link.job.state.is_final:
        link.wait([])  # The file is made before the job's next step.
    watcher = Growth([workspace.folder]) if follow else None
    with suppress(FileNotFoundError), output.file.open("rb", buffering=0) as file:
        while watcher and not link.job.state.is_final:
            offset += link.send_pieces(read_from(offset, file))
            watcher.wait(link, [], None)
            with suppress(OSError, Unavailable):
                _fetch(link, workspace)
        link.send_pieces(read_from(offset, file))
    link.end_pieces()


def reserve_for_following(link: Link, workspace: Workspace) -> None:
    """Reserve an SSH channel to follow a file of a job that has not ended, if it needs one."""
    if not link.job.state.is_final and (refusal := workspace.host.reserve()):
        raise Unavailable(refusal)


def _fetch(link: Link, workspace: Workspace) -> None:
    if link.job.is_with_adapter:
        workspace.fetch_streams()


def _check_available(link: Link, workspace: Workspace, stream: Stream) -> None:
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    is_unprepared = link.job.state in (State.UNSUBMITTED, State.STAGE_IN)
    if not stream.kept and not (
        workspace.is_spooled(stream) and (is_unprepared or stream.file.exists())
    ):
        places = ", ".join(map(str, stream.copies or [stream.file]))
        hint = "submit with globus-job-submit or gramway submit to keep it"
        message = f"the job's {stream.name} went to {places} and was not kept; {hint}"
        raise GramError(Code.OUTPUT_NOT_KEPT, message)


def read_from(offset: int, file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's bytes only up to its present end, since a job may write faster than this."""
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(min(offset, end))
    while offset < end and (chunk := file.read(min(end - offset, CHUNK_BYTES))):
        offset += len(chunk)
        yield chunk


def start_of_last(lines: int, disk: Disk, path: Path) -> int:
    """Return the offset at which a file's last `lines` lines start."""
    size = disk.size(path)
    if not lines:
        return size
    end = size - 1  # A newline at the very end starts no line.
    while end > 0:
        start = max(0, end - _BLOCK_BYTES)
        block = disk.first_chunk(path, start)[: end - start]
        newline = len(block)
        while (newline := block.rfind(b"\n", 0, newline)) >= 0:
            if not (lines := lines - 1):
                return start + newline + 1
        end = start
    return 0
