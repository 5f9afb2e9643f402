"""The text of an admin's files, and access to gramway.toml with errors that name a line."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from common.text import NotText, read_text
from gatekeeper.config.settings import Origin
from gatekeeper.errors import SiteError
from rsl.errors import did_you_mean, quoted

T = TypeVar("T")

MAX_BYTES = 1 << 20


def text_of(path: Path, hint: str) -> str:
    """Return a file's text. Raises `SiteError`, which has `hint` if the file cannot be opened."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SiteError(f"{path} is longer than {MAX_BYTES >> 20} MiB; is it the right file?")
        return read_text(path)
    except NotText as error:
        raise SiteError(f"cannot read {path}: {error.strerror}") from None
    except OSError as error:
        raise SiteError(f"cannot read {path}: {error.strerror}; {hint}") from None


def rvf_text(path: str | Path) -> str:
    return text_of(Path(path), "correct the setting rvf")


@dataclass(frozen=True)
class SettingsSource:
    """gramway.toml, or one section of it. Its methods raise `SiteError` with a line number."""

    _path: Path
    _origin: Origin
    _top_level_keys: Collection[str]  # the settings that belong above every section
    _start: int = 1  # the line at which the search for a key starts
    entries: dict[str, Any] = field(default_factory=dict)  # the values, by key

    def parse(self) -> Self:
        """Return the source with the entries of the whole text."""
        try:
            return replace(self, entries=tomllib.loads(self._origin.text))
        except RecursionError:
            raise SiteError(f"{self._path} is nested too deeply; is it the right file?") from None
        except ValueError as error:
            cause, _, position = str(error).partition(" (at ")
            match = re.match(r"line (\d+)", position)
            number = int(match[1]) if match else None
            line = self._origin.text.split("\n")[number - 1 if number else -1]
            if mark := re.search("[\u2018-\u201e]", line):
                self._refuse_at(f'{mark[0]} is a typographic quote; retype it as a plain "', number)
            if hidden := re.search(r"[^\S \t]", line):
                self._refuse_at(
                    f"retype the invisible {quoted(hidden[0])} as a plain space", number
                )
            self._refuse_at(f'{cause.lower()}; write each setting once, as name = "value"', number)

    def normalize_keys(self, names: Iterable[str]) -> Self:
        """Return a copy with its keys in lower case and with `_` for `-`. Refuse unknown keys."""
        normalized: dict[str, Any] = {}
        for written, value in self.entries.items():
            key = written.lower().replace("-", "_")
            if key in normalized:
                self.refuse(f"{key} is set twice; remove one", written)
            if key not in names:
                hint = did_you_mean(key, names) or "; remove it"
                if key in self._top_level_keys:
                    hint = "; move it above the first [section]"
                self.refuse(f"unknown setting {quoted(written)}{hint}", written)
            normalized[key] = value
        return replace(self, entries=normalized)

    def table(self, key: str) -> Self:
        """Return the table under a key, which is empty if the key is missing."""
        table = self.entries.get(key, {})
        if not isinstance(table, dict):
            self.refuse(f"{key} must be a section, with its name in [ ], or a table in {{ }}", key)
        return replace(self, entries=table)

    def variables(self) -> dict[str, str]:
        """Return the entries as environment variables, after checking their names and values."""
        for name, value in self.entries.items():
            is_name = name.isascii() and name.isidentifier()
            if not is_name or type(value) not in (str, int) or "\0" in str(value):
                self.refuse('write a variable as NAME = "value"', name)
        return {name: str(value) for name, value in self.entries.items()}

    def check(self, key: str, check: Callable[[object], Any]) -> Any:
        """Return `check` of the key's value. A `ValueError` is reported at the line of the key."""
        try:
            return check(self.entries[key])
        except ValueError as error:
            self.refuse(f"{key} {error}", key)

    def check_all(self, checks: Mapping[str, Callable[[object], object]]) -> dict[str, Any]:
        """Return the checked value of each entry that has a check."""
        return {key: self.check(key, checks[key]) for key in self.entries if key in checks}

    def look_up(self, kind: str, name: str, find: Callable[[str], T]) -> T:
        """Return `find(name)`, and record the result in the settings' origin.

        Every look-up outside the text must use this, so that the saved copy gives the same
        settings.
        """
        key = f"{kind} {name}"
        if key not in self._origin.found:
            self._origin.found[key] = find(name)
        result: T = self._origin.found[key]
        return result

    def expand_home(self, path: str) -> str:
        """Expand `~` to the home of the user who serves the site, which is not the gatekeeper's."""
        return self.look_up("path", path, os.path.expanduser) if path.startswith("~") else path

    def section(self, key: str) -> Self:
        """Return the table under a key, as a source that searches from the line of that key."""
        return replace(self.table(key), _start=self._line_of(key) or self._start)

    def sections(self, key: str) -> Iterator[Self]:
        """Yield each `[[key]]` table, as a source that searches from the line of its heading."""
        tables = self.entries.get(key, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            self.refuse(f"start each entry of {key} with [[{key}]], in two brackets", key)
        lines = enumerate(self._origin.text.split("\n"), start=1)
        starts = (
            number for number, line in lines if re.match(rf"(?i)\s*\[\[\W*{key}\W*\]\]", line)
        )
        for table in tables:
            yield replace(self, entries=table, _start=next(starts, self._start))

    def refuse(self, message: str, key: str) -> NoReturn:
        self._refuse_at(message, self._line_of(key))

    def _line_of(self, key: str) -> int | None:
        """Return the number of the line that sets a key. tomllib keeps no positions, so search."""
        name = re.escape(key).replace("_", "[_-]")
        pattern = re.compile(rf"""(?:[^#=]*?|[^#]*[{{,]\s*)(?<![\w-]){name}["']?\s*[=.\]]""", re.I)
        lines = enumerate(self._origin.text.split("\n")[self._start - 1 :], start=self._start)
        return next((number for number, line in lines if pattern.match(line)), None)

    def _refuse_at(self, message: str, line: int | None) -> NoReturn:
        raise SiteError(f"{self._path}{f':{line}' if line else ''}: {message}") from None
