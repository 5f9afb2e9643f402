"""RVF files, in which Globus sites say which attributes a service takes."""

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
class Line:
    place: str  # FILE:NUMBER
    value: str


def _grammar() -> pp.ParserElement:
    """A quoted value may span lines. Any other runs to the end of its own, and may be empty."""
    in_quotes = pp.Regex(r'"(?:\\"|[^"])*"(?=[^\S\n]*(#|\n|\Z))')
    in_quotes.set_parse_action(lambda found: found[0][1:-1].replace('\\"', '"'))
    plain = pp.Regex(r'(?:(?:"[^"\n]*"|[^"#\n])*)(?=#|\n|\Z)')
    value = pp.Suppress(pp.Regex(r"[^\S\n]*:[^\S\n]*")) + (in_quotes | plain)
    line = pp.Group(pp.Located(pp.Word(pp.alphas + "_-") + value))
    gap = pp.Suppress(pp.Regex(r"\s+|#.*"))
    return pp.ZeroOrMore(gap | line).leave_whitespace().parse_with_tabs()


def records(path: Path, text: str) -> Iterator[dict[str, Line]]:
    """Each starts at an `Attribute` line, and has its lines by key. Raises `SiteError`."""
    record: dict[str, Line] = {}
    for key, line in _lines(path, text):
        if key == "Attribute" and record:
            yield record
            record = {}
        if key != "Attribute" and not record:
            raise SiteError(f"{line.place}: {key} belongs to no attribute; start with Attribute:")
        record[key] = line
    yield from [record] * bool(record)


def _lines(path: Path, text: str) -> Iterator[tuple[str, Line]]:
    try:
        found = _grammar().parse_string(text, parse_all=True)
    except pp.ParseException as error:
        hint = 'write lines as "Key: value", and close each quote'
        raise SiteError(
            f"{path}:{error.lineno}: cannot read {quoted(error.line)}; {hint}"
        ) from None
    known, number, counted = {key.lower(): key for key in _KEYS}, 1, 0
    for start, (key, value), _ in found:
        number, counted = number + text.count("\n", counted, start), start
        if (folded := key.lower().replace("_", "").replace("-", "")) not in known:
            hint = did_you_mean(key, _KEYS) or f"; use {', '.join(_KEYS)}"
            raise SiteError(f"{path}:{number}: unknown key {quoted(key)}{hint}")
        yield known[folded], Line(f"{path}:{number}", value.strip())
