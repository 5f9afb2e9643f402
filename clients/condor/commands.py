"""One job's commands, as typed values. Each fault names its line."""

import math
import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from typing import NoReturn, TypeVar

from clients.condor.macros import Macro, Macros, number_in
from clients.lines import Line
from rsl.errors import did_you_mean, quoted

T = TypeVar("T")

SPELLINGS = {
    "arguments": ("args",),
    "environment": ("env",),
    "input": ("stdin",),
    "output": ("stdout",),
    "error": ("stderr",),
    "initialdir": ("initial_dir", "iwd"),
    "log": ("userlog",),
    "priority": ("prio",),
    "rank": ("preferences",),
    "machine_count": ("node_count",),
    "java_vm_args": ("java_vm_arguments",),
    "batch_name": ("jobbatchname",),
}


class Commands:
    def __init__(self, macros: Macros, queue: Line) -> None:
        self.macros, self._queue = macros, queue

    def _key(self, name: str) -> str | None:
        """Most can be written as their ClassAd attribute is, with no underscores."""
        keys = name, name.replace("_", ""), *SPELLINGS.get(name, ())
        return next(
            (key for key in keys if key in self.macros.own or key in self.macros.table), None
        )

    def __contains__(self, name: str) -> bool:
        return self._key(name) is not None

    def line(self, name: str) -> Line:
        macro = self.macros.table.get(self._key(name) or "")
        return macro.line if macro else self._queue

    def refuse(self, name: str, complaint: object) -> NoReturn:
        raise self.line(name).fault(f"{name} {complaint}")

    def text(self, name: str) -> str:
        text = self.macros.get(key) if (key := self._key(name)) else ""
        if mark := _typographic_quote_in(text):
            self.refuse(
                name,
                f"has the typographic quote {mark}; type a straight \" or ' in its place, or, "
                "if you mean that character, put it inside \"'...'\"",
            )
        return text

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        try:
            return reader(text) if (text := self.text(name)) else None
        except ValueError as error:
            self.refuse(name, error)

    def choice(self, name: str, *choices: str) -> str:
        """The first is the default."""
        if (text := self.text(name).lower() or choices[0]) not in choices:
            cure = did_you_mean(text, choices) or f"; choose from {', '.join(choices)}"
            self.refuse(name, f"cannot be {quoted(text)}{cure}")
        return text

    def flag(self, name: str, *, default: bool = False) -> bool:
        if not self.text(name):
            return default
        return self.choice(name, "true", "false", "yes", "no", "t", "f", "1", "0")[0] in "ty1"

    def whole(self, name: str) -> int | None:
        return self.read(name, lambda text: int(number_in(text)))

    def megabytes(self, name: str, unit: str) -> int | None:
        return self.read(name, lambda text: _megabytes(text, unit))

    def files(self, name: str) -> list[str]:
        return [each.strip() for each in self.text(name).strip('"').split(",") if each.strip()]

    def starting(self, prefix: str) -> Iterator[Macro]:
        return (each for key, each in self.macros.table.items() if key.startswith(prefix))

    def environment(self) -> dict[str, str]:
        wanted = re.split(r"[\s,;]+", self.text("getenv").lower())
        patterns = ["*" if each in ("true", "yes") else each for each in wanted]
        ours = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatch(name.lower(), each) for each in patterns)
            and not any(fnmatch(name.lower(), each[1:]) for each in patterns if each[:1] == "!")
            and not re.match(r"X509_|GRAMWAY_|(?:HOME|LOGNAME|USER|PWD)$", name)  # the site's own
        }
        return ours | self.own_environment()

    def own_environment(self) -> dict[str, str]:
        """Return the variables that the file itself sets."""
        return self.read("environment", _variables) or {}


def _typographic_quote_in(text: str) -> str:
    """Return the first that starts a word or a value, as a word processor would have put it."""
    if text.isascii():
        return ""
    # What straight quotes group is plain text: '...' in the new syntax, and else "...".
    outside = re.sub(r"'[^']*'" if re.match(r'"', text) else r'"[^"]*"', "_", text)
    found = re.search(r'(?:^|[\s=,;"(])([\u2018-\u201f\u00ab\u00bb])', outside)
    return found[1] if found else ""


def words_in(text: str) -> list[str]:
    """In the new syntax if it starts with a quote, and else in the old."""
    if not text.startswith('"'):
        if re.search(r'(?<!\\)"', text):
            raise ValueError(
                'has a bare "; write \\", or put all in "..." and group words with \'...\''
            )
        return re.findall(r"\S+", text.replace('\\"', '"'), re.ASCII)
    if not (found := re.fullmatch(r'"((?:[^"]|"")*+)"', text)):
        raise ValueError('has a stray "; write "" for one inside the outer pair')
    if (inner := found[1].replace('""', '"')).count("'") % 2:
        raise ValueError("has a ' that is not closed; write '' for one inside '...'")
    words = re.findall(r"(?:[^\s']|'[^']*')+", inner, re.ASCII)
    return [
        re.sub(r"'((?:[^']|'')*)'", lambda part: part[1].replace("''", "'"), each) for each in words
    ]


def _variables(text: str) -> dict[str, str]:
    entries = words_in(text) if text.startswith('"') else filter(str.strip, re.split("[;\n]", text))
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name.strip() or not equals:
            raise ValueError(f"has {quoted(entry)}; write NAME=VALUE")
        variables[name.strip()] = value
    return variables


def _megabytes(text: str, unit: str) -> int:
    found = re.fullmatch(r"(?i)(\d{1,15}(?:\.\d*)?)\s*(?:([kmgt])(?:i?b|eg|ig)?)?", text, re.ASCII)
    try:
        number = float(found[1]) if found else number_in(text)
    except ValueError:
        raise ValueError(f"is {quoted(text)}; give a constant size, such as 512M or 2G") from None
    power = "kmgt".index(((found and found[2]) or unit).lower()) - 1
    return max(0, math.ceil(number * 1024.0**power))
