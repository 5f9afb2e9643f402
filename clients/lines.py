"""Files that people write a line at a time, and pointing at one of their lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gram.errors import Code, GramError
from rsl.errors import printable
from rsl.source import Source


class Line(NamedTuple):
    file: str
    number: int
    text: str  # with no blanks around it

    def says(self, message: str) -> str:
        return f"{printable(self.file)}:{self.number}: {message}"

    def fault(self, message: str, code: int = Code.BAD_RSL) -> GramError:
        return GramError(code, self.says(message))


def lines_of(source: Source) -> Iterator[Line]:
    for number, text in enumerate(re.split(r"\r\n?|\n", source.text), start=1):
        line = Line(source.name, number, text.strip().lstrip("\ufeff"))
        if "\0" in text:
            raise line.fault("this is not text, as it holds a NUL; save it as UTF-8")
        yield line


def statements_of(source: Source) -> Iterator[Line]:
    """With no comments or empty lines. A line that ends with a backslash goes on in the next."""
    begun: list[Line] = []
    for line in (*lines_of(source), Line(source.name, 0, "")):
        if line.text.startswith("#"):
            continue
        begun.append(line._replace(text=line.text.removesuffix("\\")))
        if not line.text.endswith("\\"):
            if text := "".join(each.text for each in begun).strip():
                yield begun[0]._replace(text=text)
            begun = []
