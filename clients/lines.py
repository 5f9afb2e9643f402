"""Files that people write a line at a time, and pointing at one of their lines."""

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
    for number, text in enumerate(source.text.split("\n"), start=1):
        yield Line(source.name, number, text.strip())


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
