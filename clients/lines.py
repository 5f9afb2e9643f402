"""The lines of a file that a person wrote, with their positions for error messages."""

from collections.abc import Iterator
from typing import NamedTuple

from gram.errors import Code, GramError
from rsl.errors import printable
from rsl.source import SourceText


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str  # without leading or trailing spaces

    def locate(self, message: str) -> str:
        """Return the message with `file:line: ` before it, in a form that is safe to print."""
        return printable(f"{self.file}:{self.number}: {message}")

    def error(self, message: str, code: int = Code.BAD_RSL) -> GramError:
        return GramError(code, self.locate(message))


def lines_of(source: SourceText) -> Iterator[SourceLine]:
    for number, text in enumerate(source.text.split("\n"), start=source.first_line):
        yield SourceLine(source.name, number, text.strip())


def statements_of(source: SourceText) -> Iterator[SourceLine]:
    """Yield the lines that are not comments or empty. A final backslash continues a line."""
    parts: list[SourceLine] = []
    for line in (*lines_of(source), SourceLine(source.name, 0, "")):
        if line.text.startswith("#"):
            continue
        parts.append(line._replace(text=line.text.removesuffix("\\")))
        if not line.text.endswith("\\"):
            if text := "".join(part.text for part in parts).strip():
                yield parts[0]._replace(text=text)
            parts = []
