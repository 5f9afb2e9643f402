"""A parser of RVF files, in which Globus sites list the attributes that a service accepts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyparsing as pp

from gatekeeper.errors import SiteError
from rsl.errors import did_you_mean, quoted

_KEYS = (
    *("Attribute", "Description", "Publish", "Values", "Default"),
    *("ValidWhen", "RequiredWhen", "DefaultWhen"),
)


@dataclass(frozen=True)
class RvfLine:
    location: str  # FILE:NUMBER
    value: str


def _grammar() -> pp.ParserElement:
    """Return the grammar of an RVF file.

    A quoted value may span lines. Any other value runs to the end of its line, and may be empty.
    """
    in_quotes = pp.Regex(r'"(?:\\"|[^"])*"(?=[^\S\n]*(#|\n|\Z))')
    in_quotes.set_parse_action(lambda tokens: tokens[0][1:-1].replace('\\"', '"'))
    plain = pp.Regex(r'(?:(?:"[^"\n]*"|[^"#\n])*)(?=#|\n|\Z)')
    value = pp.Suppress(pp.Regex(r"[^\S\n]*:[^\S\n]*")) + (in_quotes | plain)
    line = pp.Group(pp.Located(pp.Word(pp.alphas + "_-") + value))
    gap = pp.Suppress(pp.Regex(r"\s+|#.*"))
    return pp.ZeroOrMore(gap | line).leave_whitespace().parse_with_tabs()


def records(path: Path, text: str) -> Iterator[dict[str, RvfLine]]:
    """Yield the lines of each attribute, by key. Raises `SiteError`.

    A record starts at an `Attribute` line.
    """
    record: dict[str, RvfLine] = {}
    for key, line in _lines(path, text):
        if key == "Attribute" and record:
            yield record
            record = {}
        if key != "Attribute" and not record:
            raise SiteError(
                f"{line.location}: {key} belongs to no attribute; start with Attribute:"
            )
        record[key] = line
    if record:
        yield record


def _lines(path: Path, text: str) -> Iterator[tuple[str, RvfLine]]:
    try:
        entries = _grammar().parse_string(text, parse_all=True)
    except pp.ParseException as error:
        hint = 'write lines as "Key: value", and close each quote'
        raise SiteError(
            f"{path}:{error.lineno}: cannot read {quoted(error.line)}; {hint}"
        ) from None
    known, number, counted_to = {key.lower(): key for key in _KEYS}, 1, 0
    for start, (key, value), _ in entries:
        number, counted_to = number + text.count("\n", counted_to, start), start
        normalized = key.lower().replace("_", "").replace("-", "")
        if normalized not in known:
            hint = did_you_mean(key, _KEYS) or f"; use {', '.join(_KEYS)}"
            raise SiteError(f"{path}:{number}: unknown key {quoted(key)}{hint}")
        yield known[normalized], RvfLine(f"{path}:{number}", value.strip())
