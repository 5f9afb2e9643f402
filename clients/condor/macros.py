"""A submit file's macros. Every command is a macro, and is expanded only when a job needs it."""

import os
import random
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from clients.lines import SourceLine
from gram.classad.evaluation import evaluate
from gram.classad.syntax import parse
from gram.classad.values import Value
from rsl.errors import quoted

MAX_EXPANSION = 1 << 20
MAX_DEPTH = 64

NAME = r"[\w.]+"
NODE = "$(Node)"  # It stays in a parallel job's values until each process starts.

_OPENING = re.compile(
    r"\$(\$|ENV|INT|REAL|CHOICE|SUBSTR|RANDOM_CHOICE|RANDOM_INTEGER|BASENAME|DIRNAME|F[fpdnxqab]*|)\(",
    re.ASCII,
)


class Macro(NamedTuple):
    name: str  # in the letter case of the file
    text: str
    line: SourceLine


class Macros:
    """The macros of one job. Its methods raise `GramError`."""

    def __init__(self, table: Mapping[str, Macro], own: Mapping[str, str], used: set[str]) -> None:
        """Take the file's macros in `table`, and literal values such as Process in `own`.

        Each name that is looked up is added to `used`.
        """
        self.table, self.own, self._used = table, own, used
        self._expanded: dict[str, str] = {}
        self._expanding: list[str] = []

    def is_defined(self, key: str) -> bool:
        return key in self.own or key in self.table

    def get(self, name: str) -> str:
        """Return a macro's expanded text, or "" if the macro is not defined."""
        key = name.lower()
        self._used.add(key)
        if key in self.own or key not in self.table:
            return self.own.get(key, "")
        if key not in self._expanded:
            macro = self.table[key]
            if key in self._expanding:
                raise macro.line.error(f"{macro.name} refers to itself; remove the cycle")
            if len(self._expanding) >= MAX_DEPTH:
                raise macro.line.error(f"macros nest deeper than {MAX_DEPTH}; flatten them")
            self._expanding.append(key)
            self._expanded[key] = self.expand(macro.text, macro.line).strip()
            self._expanding.pop()
        return self._expanded[key]

    def expand(self, text: str, line: SourceLine) -> str:
        try:
            return self._expand(text, line, 0)
        except RecursionError:
            raise line.error(f"macros nest deeper than {MAX_DEPTH}; flatten them") from None
        except ValueError as error:
            raise line.error(str(error)) from None

    def _expand(self, text: str, line: SourceLine, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise RecursionError
        pieces, start, size = [], 0, 0
        while match := _OPENING.search(text, start):
            if not (end := _closing_position(text, match.end())):
                break
            inner = self._expand(text[match.end() : end - 1], line, depth + 1)
            pieces += [text[start : match.start()], self._call(match[1], inner, line)]
            start, size = end, size + len(pieces[-1])
            if size > MAX_EXPANSION:
                raise ValueError(f"its macros add over {MAX_EXPANSION >> 20} MiB; use a file")
        return "".join([*pieces, text[start:]])

    def _call(self, function: str, inner: str, line: SourceLine) -> str:
        """Return the value of `$FUNCTION(inner)`. The function is "" for a plain `$(name)`."""
        name, colon, default = inner.partition(":")
        if function == "$":
            if inner.upper() == "DOLLARDOLLAR":
                return "$$"
            hint = "write a value, and choose the site with Requirements"
            raise ValueError(f"{quoted(f'$$({inner})')} is not supported; {hint}")
        if function == "ENV":
            return os.environ.get(name, default if colon else "UNDEFINED")
        if function.startswith("F"):
            return _file_part(function[1:], self.get(inner.strip()))
        if function:
            arguments = [argument.strip() for argument in inner.split(",")]
            try:
                return _FUNCTIONS[function](self._value_of, *arguments)
            except (TypeError, IndexError, ValueError, OverflowError):
                raise ValueError(
                    f"{quoted(f'${function}({inner})')} has no value; check its arguments"
                ) from None
        if not re.fullmatch(NAME, name):
            return f"$({inner})"
        if name.lower() == "node" and not self.is_defined("node"):
            return NODE if self.get("universe").lower() in ("parallel", "mpi") else default
        return "$" if name.lower() == "dollar" else self.get(name) or default

    def _value_of(self, word: str) -> str:
        return self.get(word) or word if re.fullmatch(NAME, word) else word


def expand_self_reference(name: str, text: str, earlier: Macro | None) -> str:
    """Replace a macro's references to itself by its earlier text, as in `path = $(path) more`."""
    reference = re.compile(rf"(?<!\$)\$\({re.escape(name)}(?::([^()]*))?\)", re.IGNORECASE)
    if earlier and len(earlier.text) * len(reference.findall(text)) > MAX_EXPANSION:
        raise earlier.line.error(f"{name} grows to over {MAX_EXPANSION >> 20} MiB; use a file")
    return reference.sub(lambda match: (earlier.text if earlier else "") or match[1] or "", text)


def number_in(text: str) -> float:
    """Return the value of a constant numeric expression. Raises `ValueError`."""
    value: Value = int(text) if re.fullmatch("[0-9]{1,18}", text) else evaluate(parse(text))
    if not isinstance(value, int | float) or not abs(value) < 1e18:
        raise ValueError(f"is {quoted(text)}; give a number")
    return value


def _closing_position(text: str, start: int) -> int | None:
    """Return the position after the ")" that closes the "(" just before `start`, if any."""
    depth = 1
    for match in re.compile("[()]").finditer(text, start):
        depth += 1 if match[0] == "(" else -1
        if not depth:
            return match.end()
    return None


def _file_part(letters: str, path: str) -> str:
    """Return the parts of a path that the letters of HTCondor's `$F` function select."""
    path = path.strip('"')
    path = os.path.join(os.getcwd(), path) if "f" in letters else path
    folder, slash, name = path.rpartition("/")
    stem, dot, extension = name.rpartition(".") if "." in name else (name, "", "")
    last_folders = "/".join(folder.split("/")[-letters.count("d") :])
    start = last_folders if "d" in letters else folder if "p" in letters else None
    is_bare = "b" in letters and not {"n", "x"} & {*letters}
    text = "" if start is None else start if is_bare else start + slash
    text += stem if "n" in letters else ""
    if "x" in letters:
        text += extension if "b" in letters and "n" not in letters else dot + extension
    text = text if {*"pdnx"} & {*letters} else path
    quote = "" if "q" not in letters else "'" if "a" in letters else '"'
    return f"{quote}{text}{quote}"


def _formatted(template: str, number: float) -> str:
    if not re.fullmatch(r"[^%]*%[-+0 #]*\d{,2}(?:\.\d{,2})?[dioxXeEfgG][^%]*", template):
        raise ValueError
    return template % number


def _choices(lookup: Callable[[str], str], words: tuple[str, ...]) -> list[str]:
    """Return the arguments, or the items in the macro that a single argument names."""
    return list(map(str.strip, lookup(words[0]).split(",") if len(words) == 1 else words))


def _substr(lookup: Callable[[str], str], name: str, start: str, length: str = "") -> str:
    rest = lookup(name)[int(number_in(lookup(start))) :]
    return rest[: int(number_in(lookup(length)))] if length else rest


_FUNCTIONS: dict[str, Callable[..., str]] = {
    "INT": lambda lookup, name, template="%d": _formatted(template, int(number_in(lookup(name)))),
    "REAL": lambda lookup, name, template="%.16G": _formatted(template, number_in(lookup(name))),
    "CHOICE": lambda lookup, index, *rest: _choices(lookup, rest)[
        abs(int(number_in(lookup(index))))
    ],
    "SUBSTR": _substr,
    "BASENAME": lambda lookup, name, suffix="": _file_part("nx", lookup(name)).removesuffix(suffix),
    "DIRNAME": lambda lookup, name: _file_part("p", lookup(name)),
    "RANDOM_CHOICE": lambda lookup, *words: random.choice(_choices(lookup, words)),
    "RANDOM_INTEGER": lambda _, low, high, step="1": str(
        random.randrange(int(low), int(high) + 1, int(step))
    ),
}
