"""Handing a job's kept output to the gatekeeper, which may not read the account's files."""

import os
from contextlib import suppress
from typing import BinaryIO

from gram.errors import Code, GramError
from gsi.framing import token
from jobmanager.growth import Growth
from jobmanager.link import Link
from jobmanager.protocol import Outcome
from jobmanager.staging import failing_as
from jobmanager.workspace import Stream, Workspace

_CHUNK_BYTES = 1 << 16


def send_output(
    link: Link, space: Workspace, *, stream: str, offset: int, lines: int | None, follow: bool
) -> None:
    """From `offset`, or the last `lines`; with `follow`, until the job ends."""
    wanted = space.stdout if stream == "stdout" else space.stderr
    _check_available(link, space, wanted)
    with failing_as(Code.IO, f"cannot read the job's {stream}"), suppress(FileNotFoundError):
        wanted.file.open("rb").close()
    link.send(Outcome())
    while follow and not wanted.file.exists() and not link.job.state.is_final:
        link.wait([])  # the file is there before the job's next step
    if wanted.file.exists():
        growth = Growth([space.folder]) if follow else None
        with wanted.file.open("rb", buffering=0) as file:
            file.seek(offset if lines is None else _start_of_last(lines, file))
            while growth and not link.job.state.is_final:
                _send_rest(link, file)
                growth.wait(link, [], None)
            _send_rest(link, file)
    link.send_bytes(token(b""))


def _check_available(link: Link, space: Workspace, stream: Stream) -> None:
    if link.job.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, "the job has been cleaned, and its output is gone")
    if not stream.kept and not (space.is_spooled(stream) and stream.file.exists()):
        places = ", ".join(map(str, stream.copies or [stream.file]))
        raise GramError(
            Code.OUTPUT_NOT_KEPT,
            f"the job's {stream.name} went to {places} and was not kept; "
            "submit with globus-job-submit or gramway submit to keep it",
        )


def _send_rest(link: Link, file: BinaryIO) -> None:
    """As far as the file reaches now: a job may write faster than we can send."""
    end = os.fstat(file.fileno()).st_size
    while file.tell() < end and (chunk := file.read(_CHUNK_BYTES)):
        link.send_bytes(token(chunk))


def _start_of_last(lines: int, file: BinaryIO) -> int:
    size = os.fstat(file.fileno()).st_size
    if not lines:
        return size
    end = size - 1  # a newline at the very end starts no line
    while end > 0:
        start = max(0, end - _CHUNK_BYTES)
        block = os.pread(file.fileno(), end - start, start)
        cut = len(block)
        while (cut := block.rfind(b"\n", 0, cut)) >= 0:
            if not (lines := lines - 1):
                return start + cut + 1
        end = start
    return 0
