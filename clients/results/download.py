"""The parser of the response in which a site sends a job's result files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from gram.errors import Code, GramError
from gram.job_json import Json

_MAX_LINE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class ResultEntry:
    """The header of one file or folder in the response."""

    name: str  # the name or pattern that selected the entry
    path: str
    kind: str  # file, folder, skipped, missing or error; for an array also task or stream
    size: int
    is_program: bool
    is_input: bool  # whether it is an input that the job did not change
    error: str
    task: Json  # the status of a task


class ResultsResponse:
    """A response that is being read. Its methods raise `GramError`."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._buffer, self._bytes_left = chunks, bytearray(), 0
        totals = self._line() or {}
        try:
            self.files, self.bytes, self.others = (
                int(totals[name]) for name in ("files", "bytes", "others")
            )
            self.cursor = int(totals.get("cursor", 0))
        except (KeyError, TypeError, ValueError):
            raise _malformed() from None

    def entries(self) -> Iterator[ResultEntry]:
        """Yield each entry. File content that the caller does not read is skipped."""
        count = 0
        while (fields := self._line()) is not None:
            try:
                entry = ResultEntry(
                    **{name: str(fields[name]) for name in ("name", "path", "kind")},
                    size=max(0, int(fields.get("size", 0))),
                    is_program=bool(fields.get("executable")),
                    is_input=bool(fields.get("input")),
                    error=str(fields.get("error", "")),
                    task=dict(fields.get("task", {})),
                )
            except (KeyError, TypeError, ValueError):
                raise _malformed() from None
            self._bytes_left = entry.size if entry.kind in ("file", "stream") else 0
            count += entry.kind in ("file", "skipped", "error")
            yield entry
            for _ in self.content():
                pass
        if count < self.files:
            raise _malformed()

    def content(self) -> Iterator[bytes]:
        """Yield the bytes of the current entry."""
        while self._bytes_left:
            if not (self._buffer or self._fill()):
                raise _malformed()
            chunk = bytes(self._buffer[: self._bytes_left])
            del self._buffer[: self._bytes_left]
            self._bytes_left -= len(chunk)
            yield chunk

    def _line(self) -> Json | None:
        while (end := self._buffer.find(b"\n")) < 0:
            if len(self._buffer) > _MAX_LINE_BYTES or not self._fill():
                if self._buffer:
                    raise _malformed()
                return None
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError, RecursionError):
            raise _malformed() from None

    def _fill(self) -> bool:
        chunk = next(filter(None, self._chunks), b"")
        self._buffer += chunk
        return bool(chunk)


def _malformed() -> GramError:
    return GramError(Code.BAD_MESSAGE, "the site sent malformed results; tell its admin")
