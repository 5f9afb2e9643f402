"""Faults in RSL text."""

from collections.abc import Iterable

_LONGEST_QUOTATION = 200


class RslError(Exception):
    """A fault, with the offset in the text where it lies, if it lies at one place."""

    def __init__(self, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.offset = offset


class VariableError(RslError):
    """A request uses a variable that no scope defines, or has a malformed definition of one."""


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def quoted(text: str) -> str:
    """Someone's text, fit for a one-line message: short, with nothing invisible in it."""
    shown = printable(text[:_LONGEST_QUOTATION])
    return f'"{shown}..."' if len(text) > _LONGEST_QUOTATION else f'"{shown}"'


def size(count: int) -> str:
    return f"{count:,} bytes" if count % (1 << 20) else f"{count >> 20} MiB"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message that suggests the nearest known word, or "" if none is near."""
    by_folded = {candidate.lower().replace("_", ""): candidate for candidate in known}
    folded = word[:_LONGEST_QUOTATION].lower().replace("_", "")
    import difflib

    nearest = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.7)
    return f"; did you mean {quoted(by_folded[nearest[0]])}?" if nearest else ""
