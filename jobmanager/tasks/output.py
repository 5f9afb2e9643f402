"""Handing a job's kept output to the gatekeeper, which may not read the account's files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from adapters.errors import Unavailable
from gram.errors import Code, GramError
from gram.states import State
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.disk import Disk, LocalDisk
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.layout import Stream, Workspace

_CHUNK_BYTES = 1 << 16
_LARGEST_FILE = 1 << 43  # ext4 refuses to seek much further


def send_output(
    link: Link, space: Workspace, *, stream: str, offset: int, lines: int | None, follow: bool
) -> None:
    """From `offset`, or the last `lines`; with `follow`, until the job ends."""
    wanted = space.stdout if stream == "stdout" else space.stderr
    _check_available(link, space, wanted)
    if follow:
        make_room_to_follow(link, space)
    here = LocalDisk(space.job_id)
    with failing_as(Code.IO, f"cannot read the job's {stream}"), suppress(FileNotFoundError):
        wanted.file.open("rb").close()
        _fetch(link, space)
        offset = offset if lines is None else start_of_last(lines, here, wanted.file)
    link.send(Outcome(offset=offset))
    while follow and not wanted.file.exists() and not link.job.state.is_final:
        link.wait([])  # the file is there before the job's next step
    growth = Growth([space.folder]) if follow else None
    with suppress(FileNotFoundError), wanted.file.open("rb", buffering=0) as file:
        file.seek(min(offset, _LARGEST_FILE))
        while growth and not link.job.state.is_final:
            link.send_pieces(_rest(file))
            growth.wait(link, [], None)
            with suppress(OSError, Unavailable):
                _fetch(link, space)
        link.send_pieces(_rest(file))
    link.end_pieces()


def make_room_to_follow(link: Link, space: Workspace) -> None:
    if not link.job.state.is_final and (refusal := space.host.reserve()):
        raise Unavailable(refusal)


def _fetch(link: Link, space: Workspace) -> None:
    if link.job.is_with_adapter:
        space.fetch_streams()


def _check_available(link: Link, space: Workspace, stream: Stream) -> None:
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    is_coming = link.job.state in (State.UNSUBMITTED, State.STAGE_IN)
    if not stream.kept and not (space.is_spooled(stream) and (is_coming or stream.file.exists())):
        places = ", ".join(map(str, stream.copies or [stream.file]))
        raise GramError(
            Code.OUTPUT_NOT_KEPT,
            f"the job's {stream.name} went to {places} and was not kept; "
            "submit with globus-job-submit or gramway submit to keep it",
        )


def _rest(file: BinaryIO) -> Iterator[bytes]:
    """As far as the file reaches now: a job may write faster than we can send."""
    end = os.fstat(file.fileno()).st_size
    while file.tell() < end and (chunk := file.read(_CHUNK_BYTES)):
        yield chunk


def start_of_last(lines: int, disk: Disk, path: Path) -> int:
    size = entry.size if (entry := disk.entry(path)) else 0
    if not lines:
        return size
    end = size - 1  # a newline at the very end starts no line
    while end > 0:
        start = max(0, end - _CHUNK_BYTES)
        block = next(disk.read(path, start), b"")[: end - start]
        cut = len(block)
        while (cut := block.rfind(b"\n", 0, cut)) >= 0:
            if not (lines := lines - 1):
                return start + cut + 1
        end = start
    return 0
