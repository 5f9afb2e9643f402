"""Errors in RSL text, and helpers that put a user's text safely into a message."""

import re
from collections.abc import Collection, Iterable

MAX_LENGTH = 1 << 20  # of a request

_LONGEST_QUOTATION = 200

# `str.isprintable` also rejects no-break spaces, joiners, and emoji that are newer than Python.
_CONTROL_CHARACTER = (
    r"[\x00-\x1f\x7f-\x9f"
    r"\u2028\u2029"  # line and paragraph separators
    r"\u202a-\u202e\u2066-\u206f"  # these reorder or reshape the text that follows them
    r"\ud800-\udfff"  # bytes that were not UTF-8
    r"\ufeff\ufff9-\ufffb\ufffe\uffff]"  # byte order marks, annotations and noncharacters
)


class RslError(Exception):
    """An error in RSL text. `offset` is its position in the text, if it has one."""

    def __init__(self, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.offset = offset


class VariableError(RslError):
    """An error for a variable that is undefined, or whose definition is malformed."""


def is_plain_text(text: str) -> bool:
    """True if the text has no control character, line separator or bidirectional override."""
    return text.isprintable() or not re.search(_CONTROL_CHARACTER, text)


def printable(text: str) -> str:
    """Return the text with an escape in place of each character that is not plain text."""
    if text.isprintable():
        return text
    return re.sub(_CONTROL_CHARACTER, lambda match: _escaped(match[0]), text)


def _escaped(character: str) -> str:
    return ascii(character)[1:-1]


def quoted(text: str) -> str:
    """Return untrusted text in quotes for a one-line message, shortened and safe to print."""
    start = text[:_LONGEST_QUOTATION]
    shown = "".join(char if char.isprintable() else _escaped(char) for char in start)
    return f'"{shown}..."' if len(text) > _LONGEST_QUOTATION else f'"{shown}"'


def size(count: int) -> str:
    """Return a number of bytes as text, in MiB if it is a whole number of MiB."""
    return f"{count:,} bytes" if count % (1 << 20) else f"{count >> 20} MiB"


def too_long_message(limit: int) -> str:
    return f"the request is longer than {size(limit)}; stage large input as a file"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that suggests the most similar known word, or "" if none."""
    by_folded = {candidate.lower().replace("_", ""): candidate for candidate in known}
    folded = word[:_LONGEST_QUOTATION].lower().replace("_", "")
    import difflib

    nearest = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.7)
    return f"; did you mean {quoted(by_folded[nearest[0]])}?" if nearest else ""


def choice_hint(word: str, choices: Collection[str]) -> str:
    """Return the end of a message that suggests the most similar choice, or else lists them all."""
    return did_you_mean(word, choices) or f"; choose from {', '.join(choices)}"
