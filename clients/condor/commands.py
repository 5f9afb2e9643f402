"""The submit commands of one job, as typed values. Each error names its line."""

import math
import os
import re
from collections.abc import Callable
from fnmatch import fnmatch
from typing import NoReturn, TypeVar

from clients.condor.known_commands import SPELLINGS
from clients.condor.macros import Macros, number_in
from clients.lines import SourceLine
from clients.terminal.progress import Notify
from rsl.errors import did_you_mean, quoted

T = TypeVar("T")

_SET_BY_SITE = r"X509_|BEARER_TOKEN|GRAMWAY_|(?:HOME|LOGNAME|USER|PWD)$"  # `getenv` skips these


class JobCommands:
    """The submit commands of one job. Its methods raise `GramError` for an invalid value."""

    def __init__(self, macros: Macros, queue: SourceLine, notify: Notify) -> None:
        self.macros, self._queue, self._notify = macros, queue, notify

    def _key(self, name: str) -> str | None:
        """Return the spelling of a command that the file uses, or None.

        Most commands can also be written like their ClassAd attribute, without underscores.
        """
        keys = name, name.replace("_", ""), *SPELLINGS.get(name, ())
        return next(filter(self.macros.is_defined, keys), None)

    def __contains__(self, name: str) -> bool:
        return self._key(name) is not None

    def line(self, name: str) -> SourceLine:
        macro = self.macros.table.get(self._key(name) or "")
        return macro.line if macro else self._queue

    def refuse(self, name: str, problem: object) -> NoReturn:
        raise self.line(name).error(f"{name} {problem}")

    def warn(self, name: str, message: str) -> None:
        self._notify(self.line(name).locate(message))

    def text(self, name: str) -> str:
        key = self._key(name)
        text = self.macros.get(key) if key else ""
        if mark := _typographic_quote_in(text):
            self.refuse(
                name,
                f"has the typographic quote {mark}; type a straight \" or ' in its place, or, "
                "if you mean that character, put it inside \"'...'\"",
            )
        return text

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        try:
            text = self.text(name)
            return reader(text) if text else None
        except ValueError as error:
            self.refuse(name, error)

    def choice(self, name: str, *choices: str) -> str:
        """Return the command's value, which must be one of `choices`. The first is the default."""
        text = self.text(name).lower() or choices[0]
        if text not in choices:
            hint = did_you_mean(text, choices) or f"; choose from {', '.join(choices)}"
            self.refuse(name, f"cannot be {quoted(text)}{hint}")
        return text

    def flag(self, name: str, *, default: bool = False) -> bool:
        if not self.text(name):
            return default
        return self.choice(name, "true", "false", "yes", "no", "t", "f", "1", "0")[0] in "ty1"

    def integer(self, name: str) -> int | None:
        return self.read(name, lambda text: int(number_in(text)))

    def megabytes(self, name: str, unit: str) -> int | None:
        return self.read(name, lambda text: _megabytes(text, unit))

    def files(self, name: str) -> list[str]:
        return [path.strip() for path in self.text(name).strip('"').split(",") if path.strip()]

    def with_prefix(self, prefix: str) -> list[str]:
        """Return the lower-case names of the commands that start with `prefix`."""
        return [key for key in self.macros.table if key.startswith(prefix)]

    def environment(self) -> dict[str, str]:
        """Return the variables that `getenv` copies, and those that the file sets."""
        requested = re.split(r"[\s,;]+", self.text("getenv").lower())
        patterns = ["*" if word in ("true", "yes") else word for word in requested]
        excluded = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
        inherited = {
            name: value
            for name, value in os.environ.items()
            if any(fnmatch(name.lower(), pattern) for pattern in patterns)
            and not any(fnmatch(name.lower(), pattern) for pattern in excluded)
            and not re.match(_SET_BY_SITE, name)
        }
        return inherited | self.own_environment()

    def own_environment(self) -> dict[str, str]:
        """Return the variables that the file itself sets."""
        return self.read("environment", _variables) or {}


def _typographic_quote_in(text: str) -> str:
    """Return the first curly quote that starts a word or value, as a word processor puts it."""
    if text.isascii():
        return ""
    # Text in straight quotes is not checked. The new syntax uses '...', and the old one "...".
    outside = re.sub(r"'[^']*'" if re.match(r'"', text) else r'"[^"]*"', "_", text)
    match = re.search(r'(?:^|[\s=,;"(])([\u2018-\u201f\u00ab\u00bb])', outside)
    return match[1] if match else ""


def split_arguments(text: str) -> list[str]:
    """Split arguments by HTCondor's new syntax if they start with a quote, else by the old."""
    if not text.startswith('"'):
        if re.search(r'(?<!\\)"', text):
            raise ValueError(
                'has an unescaped "; write \\", or put all in "..." and group words with \'...\''
            )
        return re.findall(r"\S+", text.replace('\\"', '"'), re.ASCII)
    if not (match := re.fullmatch(r'"((?:[^"]|"")*+)"', text)):
        raise ValueError('has an unpaired "; write "" for one inside the outer pair')
    inner = match[1].replace('""', '"')
    if inner.count("'") % 2:
        raise ValueError("has a ' that is not closed; write '' for one inside '...'")
    words = re.findall(r"(?:[^\s']|'[^']*')+", inner, re.ASCII)
    return [
        re.sub(r"'((?:[^']|'')*)'", lambda part: part[1].replace("''", "'"), word) for word in words
    ]


def _variables(text: str) -> dict[str, str]:
    is_quoted = text.startswith('"')
    entries = split_arguments(text) if is_quoted else filter(str.strip, re.split("[;\n]", text))
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name.strip() or not equals:
            raise ValueError(f"has {quoted(entry)}; write NAME=VALUE")
        variables[name.strip()] = value
    return variables


def _megabytes(text: str, unit: str) -> int:
    match = re.fullmatch(r"(?i)(\d{1,15}(?:\.\d*)?)\s*(?:([kmgt])(?:i?b|eg|ig)?)?", text, re.ASCII)
    try:
        number = float(match[1]) if match else number_in(text)
    except ValueError:
        raise ValueError(f"is {quoted(text)}; give a constant size, such as 512M or 2G") from None
    power = "kmgt".index(((match and match[2]) or unit).lower()) - 1
    return max(0, math.ceil(number * 1024.0**power))
