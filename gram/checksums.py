"""Checksums in the form that a request uses: `sha256:HEX`."""

import hashlib
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

from rsl.errors import quoted

DIGITS = {"sha256": 64, "sha512": 128, "sha1": 40, "md5": 32, "adler32": 8}


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...
    def hexdigest(self) -> str: ...


@dataclass(frozen=True)
class Checksum:
    algorithm: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a checksum. The message of a `ValueError` is to follow the attribute's name."""
        name, _, value = (part.strip() for part in text.lower().partition(":"))
        name = name.replace("-", "")
        if (digits := DIGITS.get(name)) is None:
            hint = f"write it as sha256:HEX, or with {', '.join(list(DIGITS)[1:])}"
            raise ValueError(f"has {quoted(text)} in place of a checksum; {hint}")
        if name == "adler32" and value:  # Many tools drop its leading zeros.
            value = value.zfill(digits)
        if not re.fullmatch(f"[0-9a-f]{{{digits}}}", value):
            raise ValueError(f"has the checksum {quoted(text)}; {name} takes {digits} hex digits")
        return cls(name, value)

    @classmethod
    def of(cls, algorithm: str, chunks: Iterable[bytes]) -> Self:
        digest = new_digest(algorithm)
        for chunk in chunks:
            digest.update(chunk)
        return cls(algorithm, digest.hexdigest())

    def __str__(self) -> str:
        return f"{self.algorithm}:{self.value}"


def new_digest(algorithm: str) -> Digest:
    return _Adler32() if algorithm == "adler32" else hashlib.new(algorithm, usedforsecurity=False)


class _Adler32:
    _sum = zlib.adler32(b"")

    def update(self, data: bytes, /) -> None:
        self._sum = zlib.adler32(data, self._sum)

    def hexdigest(self) -> str:
        return f"{self._sum:08x}"
