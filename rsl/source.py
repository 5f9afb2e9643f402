"""The text of a user's file with the file's name, for messages that point to a line."""

import sys
from typing import NamedTuple, Self

from common.text import NotText, decode
from rsl.errors import MAX_LENGTH, RslError

_MAX_BYTES = 4 * MAX_LENGTH  # UTF-8 needs at most four bytes for a character.


class SourceText(NamedTuple):
    name: str
    text: str
    first_line: int = 1  # It is higher if the text is only a part of the file.

    @classmethod
    def read(cls, path: str, limit: int = _MAX_BYTES) -> Self:
        """Read a file, or standard input for `-`."""
        if path == "-":
            return cls.of("<stdin>", sys.stdin.buffer.read(limit + 1), limit)
        try:
            with open(path, "rb") as file:
                return cls.of(path, file.read(limit + 1), limit)
        except OSError as error:
            raise RslError(f"cannot read {path}: {error.strerror}; check the name") from None

    @classmethod
    def of(cls, name: str, data: bytes, limit: int = _MAX_BYTES) -> Self:
        if len(data) > limit:
            raise RslError(f"{name} is larger than {limit >> 20} MiB; is it the right file?")
        try:
            # Bytes that are not UTF-8 may be a file's real name, so they pass through unchanged.
            return cls(name, decode(data, name, "surrogateescape"))
        except NotText as error:
            raise RslError(f"cannot read {name}: {error.strerror}") from None

    def locate(self, message: object, offset: int | None) -> str:
        """Return the message with `file:line:column: ` before it."""
        if offset is None:
            return f"{self.name}: {message}"
        before = self.text[:offset]
        line, column = self.first_line + before.count("\n"), len(before) - before.rfind("\n")
        return f"{self.name}:{line}:{column}: {message}"
