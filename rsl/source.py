"""RSL as someone wrote it: where it came from, and how to point at a place in it."""

import json
import sys
from dataclasses import dataclass
from typing import BinaryIO, Self

from rsl.errors import RslError
from rsl.parser import MAX_LENGTH

_MAX_BYTES = 4 * MAX_LENGTH  # no encoding needs more for a request that the parser takes


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    @classmethod
    def read(cls, path: str) -> Self:
        """Read a file, or standard input for `-`."""
        if path == "-":
            return cls("<stdin>", _read_text(sys.stdin.buffer, "standard input"))
        try:
            with open(path, "rb") as file:
                return cls(path, _read_text(file, path))
        except OSError as error:
            raise RslError(f"cannot read {path}: {error.strerror}; check the name") from None

    def locate(self, message: object, offset: int | None) -> str:
        """Put `file:line:column: ` before a message."""
        if offset is None:
            return f"{self.name}: {message}"
        lines = self.text[:offset].replace("\r\n", "\n").replace("\r", "\n").split("\n")
        return f"{self.name}:{len(lines)}:{len(lines[-1]) + 1}: {message}"


def _read_text(file: BinaryIO, name: str) -> str:
    data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise RslError(f"{name} is longer than {MAX_LENGTH >> 20} MiB; is it really RSL?")
    try:
        # Bytes that are not UTF-8 may be a file's real name, so they pass through unchanged.
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise RslError(f"{name} is not text; save it as UTF-8") from None
