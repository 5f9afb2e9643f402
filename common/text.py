"""The one way in which a file that a person wrote becomes text."""

import errno
import io
from pathlib import Path
from typing import Literal

Errors = Literal["strict", "surrogateescape", "replace"]


class NotText(OSError):
    """A file is not UTF-8 text. Code that handles an unreadable file handles this too."""

    def __init__(self, name: object, cause: str) -> None:
        super().__init__(errno.EILSEQ, f"it is not UTF-8 text ({cause}); save it as UTF-8", name)

    def __str__(self) -> str:
        return str(self.strerror)


def decode(data: bytes, name: object, errors: Errors = "strict") -> str:
    """Return a file's UTF-8 text, with Unix line ends and without a byte order mark.

    `errors` is as for `bytes.decode`. "surrogateescape" keeps the bytes of a file name as they are.
    """
    if b"\0" in data:
        raise NotText(name, "it has NUL bytes, as UTF-16 does")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NotText(name, f"line {line} has the byte 0x{error.object[error.start]:X}") from None


def read_text(path: Path, errors: Errors = "strict") -> str:
    return decode(path.read_bytes(), str(path), errors)
