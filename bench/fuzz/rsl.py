"""The target for RSL text, through to a job's description."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gram.attributes import ATTRIBUTES, Attributes
from gram.description import describe
from gram.errors import GramError
from gram.request_text import parse_request
from gram.substitutions import placeholder_variables, substitute
from rsl.printer import pretty, unparse
from rsl.tree import Request

_SYMBOLS = placeholder_variables()


def read_as_site(request: Request) -> None:
    """Check that a request survives printing, and that a site describes it or refuses it."""
    for text in (unparse(request), pretty(request)):
        assert parse_request(text, len(text)) == request
    with suppress(GramError):
        describe(Attributes(substitute(request, _SYMBOLS, 1)), Path("/"), 1)


def fuzz(data: bytes) -> None:
    try:
        request = parse_request(data.decode(errors="surrogateescape"))
    except GramError:
        return
    read_as_site(request)


def seeds() -> Iterator[bytes]:
    cases = Path(__file__).parents[2] / "tests/cases/rsl.jsonl"
    yield from (json.loads(line)["rsl"].encode() for line in cases.read_bytes().splitlines())
    for name in ATTRIBUTES:
        for value in ("1", '"1\x1e"', "yes", "(https://h:1/a b)", "file:/a", "x-gass-cache://a t"):
            yield f"&(executable=a)({name}={value})".encode()
