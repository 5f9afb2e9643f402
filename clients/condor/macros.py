"""A submit file's macros. Every command is one, and is expanded only when a job needs it."""

import os
import random
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from clients.condor.classad.evaluation import evaluate
from clients.condor.classad.syntax import parse
from clients.condor.classad.values import Value
from clients.lines import Line
from rsl.errors import quoted

MAX_EXPANSION = 1 << 20
MAX_DEPTH = 64

NAME = r"[\w.]+"

_OPENING = re.compile(
    r"\$(\$|ENV|INT|REAL|CHOICE|SUBSTR|RANDOM_CHOICE|RANDOM_INTEGER|BASENAME|DIRNAME|F[fpdnxqab]*|)\(",
    re.ASCII,
)


class Macro(NamedTuple):
    name: str  # as it was written
    text: str
    line: Line


class Macros:
    """Those of one job. Its methods raise `GramError`."""

    def __init__(self, table: Mapping[str, Macro], own: Mapping[str, str], used: set[str]) -> None:
        """`own` are such as Process, which hold no macros. `used` learns what was looked up."""
        self.table, self.own, self._used = table, own, used
        self._known: dict[str, str] = {}
        self._open: list[str] = []

    def get(self, name: str) -> str:
        """Empty if it is not defined."""
        self._used.add(key := name.lower())
        if key in self.own or key not in self.table:
            return self.own.get(key, "")
        if key not in self._known:
            macro = self.table[key]
            if key in self._open:
                raise macro.line.fault(f"{macro.name} leads back to itself; break the circle")
            if len(self._open) >= MAX_DEPTH:
                raise macro.line.fault(f"macros nest deeper than {MAX_DEPTH}; flatten them")
            self._open.append(key)
            self._known[key] = self.expand(macro.text, macro.line).strip()
            self._open.pop()
        return self._known[key]

    def expand(self, text: str, line: Line) -> str:
        try:
            return self._expand(text, line, 0)
        except RecursionError:
            raise line.fault(f"macros nest deeper than {MAX_DEPTH}; flatten them") from None
        except ValueError as error:
            raise line.fault(str(error)) from None

    def _expand(self, text: str, line: Line, depth: int) -> str:
        if depth > MAX_DEPTH:
            raise RecursionError
        pieces, start, size = [], 0, 0
        while (found := _OPENING.search(text, start)) and (end := _closing(text, found.end())):
            inner = self._expand(text[found.end() : end - 1], line, depth + 1)
            pieces += [text[start : found.start()], self._call(found[1], inner, line)]
            start, size = end, size + len(pieces[-1])
            if size > MAX_EXPANSION:
                raise ValueError(f"its macros add over {MAX_EXPANSION >> 20} MiB; use a file")
        return "".join([*pieces, text[start:]])

    def _call(self, function: str, inner: str, line: Line) -> str:
        name, colon, default = inner.partition(":")
        if function == "$":
            if inner.upper() == "DOLLARDOLLAR":
                return "$$"
            cure = "write a value, and choose the site with Requirements"
            raise ValueError(f"{quoted(f'$$({inner})')} cannot be honoured; {cure}")
        if function == "ENV":
            return os.environ.get(name, default if colon else "UNDEFINED")
        if function.startswith("F"):
            return _file_part(function[1:], self.get(inner.strip()))
        if function:
            words = [each.strip() for each in inner.split(",")]
            try:
                return _FUNCTIONS[function](self._value_of, *words)
            except (TypeError, IndexError, ValueError, OverflowError):
                raise ValueError(
                    f"{quoted(f'${function}({inner})')} has no value; check its arguments"
                ) from None
        if not re.fullmatch(NAME, name):
            return f"$({inner})"
        if name.lower() == "node" and name.lower() not in {*self.table, *self.own}:
            raise ValueError(
                "$(Node) cannot be honoured; a process finds its number in $GRAMWAY_RANK"
            )
        return "$" if name.lower() == "dollar" else self.get(name) or default

    def _value_of(self, word: str) -> str:
        return self.get(word) or word if re.fullmatch(NAME, word) else word


def with_earlier_self(name: str, text: str, earlier: Macro | None) -> str:
    """`path = $(path) more` adds to it."""
    itself = re.compile(rf"(?<!\$)\$\({re.escape(name)}(?::([^()]*))?\)", re.IGNORECASE)
    if earlier and len(earlier.text) * len(itself.findall(text)) > MAX_EXPANSION:
        raise earlier.line.fault(f"{name} grows to over {MAX_EXPANSION >> 20} MiB; use a file")
    return itself.sub(lambda found: (earlier.text if earlier else "") or found[1] or "", text)


def number_in(text: str) -> float:
    """Of a constant expression. Raises `ValueError`."""
    value: Value = int(text) if re.fullmatch("[0-9]{1,18}", text) else evaluate(parse(text))
    if not isinstance(value, int | float) or not abs(value) < 1e18:
        raise ValueError(f"is {quoted(text)}; give a number")
    return value


def _closing(text: str, start: int) -> int | None:
    depth = 1
    for found in re.compile("[()]").finditer(text, start):
        if not (depth := depth + (1 if found[0] == "(" else -1)):
            return found.end()
    return None


def _file_part(letters: str, path: str) -> str:
    path = path.strip('"')
    path = os.path.join(os.getcwd(), path) if "f" in letters else path
    folder, slash, name = path.rpartition("/")
    stem, dot, ending = name.rpartition(".") if "." in name else (name, "", "")
    last_folders = "/".join(folder.split("/")[-letters.count("d") :])
    start = last_folders if "d" in letters else folder if "p" in letters else None
    is_bare = "b" in letters and not {"n", "x"} & {*letters}
    text = "" if start is None else start + slash * (not is_bare)
    text += stem * ("n" in letters) + (dot * ("b" not in letters or "n" in letters) + ending) * (
        "x" in letters
    )
    text = text if {*"pdnx"} & {*letters} else path
    quote = ("'" if "a" in letters else '"') * ("q" in letters)
    return f"{quote}{text}{quote}"


def _formatted(form: str, number: float) -> str:
    if not re.fullmatch(r"[^%]*%[-+0 #]*\d{,2}(?:\.\d{,2})?[dioxXeEfgG][^%]*", form):
        raise ValueError
    return form % number


def _choices(look: Callable[[str], str], words: tuple[str, ...]) -> list[str]:
    return [each.strip() for each in look(words[0]).split(",")] if len(words) == 1 else list(words)


def _substr(look: Callable[[str], str], name: str, start: str, length: str = "") -> str:
    rest = look(name)[int(number_in(look(start))) :]
    return rest[: int(number_in(look(length)))] if length else rest


_FUNCTIONS: dict[str, Callable[..., str]] = {
    "INT": lambda look, name, form="%d": _formatted(form, int(number_in(look(name)))),
    "REAL": lambda look, name, form="%.16G": _formatted(form, number_in(look(name))),
    "CHOICE": lambda look, index, *rest: _choices(look, rest)[abs(int(number_in(look(index))))],
    "SUBSTR": _substr,
    "BASENAME": lambda look, name, ending="": _file_part("nx", look(name)).removesuffix(ending),
    "DIRNAME": lambda look, name: _file_part("p", look(name)),
    "RANDOM_CHOICE": lambda look, *words: random.choice(_choices(look, words)),
    "RANDOM_INTEGER": lambda _, least, most, step="1": str(
        random.randrange(int(least), int(most) + 1, int(step))
    ),
}
