"""The text of gramway.toml, as people really write it, and pointing at a line of it."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from gatekeeper.config.settings import Origin
from gatekeeper.errors import SiteError
from rsl.errors import did_you_mean, quoted

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """Its methods raise `SiteError`."""

    _path: Path
    _origin: Origin
    _topmost: Collection[str]  # the settings that belong above every section
    _start: int = 1  # the line from which keys are looked for

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._origin.text)
        except RecursionError:
            raise SiteError(f"{self._path} nests too deep; is it the right file?") from None
        except ValueError as error:
            what, _, place = str(error).partition(" (at ")
            number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else None
            line = self._origin.text.split("\n")[number - 1 if number else -1]
            if mark := re.search("[\u2018-\u201e]", line):
                self._refuse_at(f'{mark[0]} is a typographic quote; retype it as a plain "', number)
            if hidden := next(
                (each for each in line if each.isspace() and each not in " \t"), None
            ):
                self._refuse_at(f"retype the invisible {quoted(hidden)} as a plain blank", number)
            self._refuse_at(f'{what.lower()}; write each setting once, as name = "value"', number)

    def known(self, table: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """Keys count in any letter case, and with hyphens for underscores."""
        folded: dict[str, Any] = {}
        for written, value in table.items():
            key = written.lower().replace("-", "_")
            if key in folded:
                self.refuse(f"{key} is set twice; remove one", written)
            if key not in names:
                misplaced = "; move it above the first [section]" if key in self._topmost else ""
                hint = misplaced or did_you_mean(key, names) or "; remove it"
                self.refuse(f"unknown setting {quoted(written)}{hint}", written)
            folded[key] = value
        return folded

    def table(self, key: str, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(table := given.get(key, {}), dict):
            self.refuse(f"{key} must be a section, with its name in [ ], or a table in {{ }}", key)
        return table

    def variables(self, table: dict[str, Any]) -> dict[str, str]:
        for name, value in table.items():
            is_name = name.isascii() and name.isidentifier()
            if not is_name or type(value) not in (str, int) or "\0" in str(value):
                self.refuse('write a variable as NAME = "value"', name)
        return {name: str(value) for name, value in table.items()}

    def checked(self, key: str, check: Callable[[object], Any], value: object) -> Any:
        try:
            return check(value)
        except ValueError as error:
            self.refuse(f"{key} {error}", key)

    def found(self, kind: str, name: str, look: Callable[[str], T]) -> T:
        """Every look outside the text goes through this, and is taken only once."""
        if (key := f"{kind} {name}") not in self._origin.found:
            self._origin.found[key] = look(name)
        answer: T = self._origin.found[key]
        return answer

    def expanded(self, path: str) -> str:
        """A `~` is the home of whoever serves the site, and not the gatekeeper's."""
        return self.found("path", path, os.path.expanduser) if path.startswith("~") else path

    def after(self, key: str) -> Self:
        """For the keys of a section."""
        return replace(self, _start=self._line_of(key) or self._start)

    def refuse(self, message: str, key: str) -> NoReturn:
        self._refuse_at(message, self._line_of(key))

    def _line_of(self, key: str) -> int | None:
        """tomllib keeps no positions, so look for the key."""
        name = re.escape(key).replace("_", "[_-]")
        pattern = re.compile(rf"""(?:[^#=]*?|[^#]*[{{,]\s*)(?<![\w-]){name}["']?\s*[=.\]]""", re.I)
        lines = enumerate(self._origin.text.split("\n")[self._start - 1 :], start=self._start)
        return next((number for number, line in lines if pattern.match(line)), None)

    def _refuse_at(self, message: str, line: int | None) -> NoReturn:
        raise SiteError(f"{self._path}{f':{line}' if line else ''}: {message}") from None
