"""Readers of a GRAM5 installation's files. Some are shell scripts, but none is ever run."""

import os
import re
import shlex
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from gatekeeper.config.source import text_of
from gatekeeper.errors import SiteError

LOCATION_HINT = "name GRAM5's gatekeeper settings, or the folder above its etc"

_FLAGS = {
    "-p": "PORT",
    "-port": "PORT",
    "-l": "LOG",
    "-logfile": "LOG",
    "-pidfile": "PIDFILE",
    "-grid_services": "GRID_SERVICES",
    "-gridmap": "GRIDMAP",
    "-x509_cert_dir": "CERT_DIR",
    "-x509_user_cert": "CERT_FILE",
    "-x509_user_key": "KEY_FILE",
}
_PREFIX = "GLOBUS_GATEKEEPER_"
_MAX_LINKS = 40
# Without a limit, variables that are made of each other could fill the memory.
_MAX_VALUE = 4096

# shlex cannot split these files. It drops the quotes that decide whether `$A` is expanded, takes
# the `#` in `a=x#y` for a comment, and does not join lines that end in a backslash.
_WORD = re.compile(
    r"""(?:[^\S\n]|\\\n)*(?:#[^\n]*|((?:[^\s'"\\;]|\\.?|'[^']*'|"(?:[^"\\]|\\.)*")+|;|\n)|\Z)""",
    re.DOTALL,
)
_BLOCK_ENDS = {"if": "fi", "case": "esac", "(": ")"} | dict.fromkeys(
    ["for", "while", "until"], "done"
)
_OPERATORS = ("&&", "||", "|")
_BEFORE_A_COMMAND = (";", "then", "else", "do", "{", "(", *_OPERATORS)
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?\s*['\"]?([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.ASCII | re.DOTALL)
_EXPANSION = re.compile(r"\$(\w+)|\$\{(\w+)\}|[$`]", re.ASCII)

_Warn = Callable[[str], object]


@dataclass(frozen=True)
class Installation:
    """The files of a GRAM5 installation, on this host or in a copy of another host's folders."""

    root: Path  # "/", or a folder that holds a copy
    settings_file: Path | None
    # These files are missing from the copy, so this host's are used.
    taken_from_host: list[Path] = field(default_factory=list)

    @classmethod
    def at(cls, path: Path) -> "Installation":
        """Return the installation, given its gatekeeper's settings file or its root folder."""
        if path.is_file():
            return cls(Path("/"), path.absolute())
        if not path.is_dir():
            raise SiteError(f"there is no {path}; {LOCATION_HINT}")
        installation = cls(path.absolute(), None)
        settings_file = installation.first_existing(
            "etc/default/globus-gatekeeper",
            "etc/sysconfig/globus-gatekeeper",
            "etc/globus-gatekeeper.conf",
        )
        return cls(installation.root, settings_file, installation.taken_from_host)

    def first_existing(self, *names: str) -> Path | None:
        return next(
            filter(Path.exists, (self.follow_links(self.root / name) for name in names)), None
        )

    def resolve(self, text: str) -> Path:
        """Return the file that a path in the installation's settings refers to."""
        return self.first_existing(text.lstrip("/")) or self._take_from_host(Path(text))

    def follow_links(self, path: Path) -> Path:
        """Follow symbolic links. In a copied installation, an absolute link stays in the copy."""
        for _ in range(_MAX_LINKS if self.root != Path("/") else 0):
            if not path.is_symlink():
                break
            text = os.readlink(path)
            if text[0] != "/":
                path = path.parent / text
            elif not os.path.lexists(path := self.root / text.lstrip("/")):
                return self._take_from_host(Path(text))
        return path

    def _take_from_host(self, path: Path) -> Path:
        if path.exists() and not path.absolute().is_relative_to(self.root):
            self.taken_from_host.append(path)
        return path

    def gatekeeper_settings(self, warn: _Warn) -> dict[str, str]:
        """Return the gatekeeper's settings, by the init script's names without their prefix."""
        if not self.settings_file:
            return {}
        if any(words[0][0] == "-" for _, words in _lines(self.settings_file)):
            pairs = flags_in(words_of(self.settings_file))
            return {_FLAGS.get(flag, flag): value for flag, value in pairs}
        variables = variables_in(self.settings_file, warn)
        return {name.removeprefix(_PREFIX): value for name, value in variables.items()}


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the words of each line that is not empty. Words keep their quotes.

    A line may continue on the next, as in a shell.
    """
    text = text_of(path, "restore it, or run this as root") + "\n\n"
    words, offset, number, first_number = list[str](), 0, 1, 1
    while offset < len(text):
        match = _WORD.match(text, offset)
        if not match:
            raise SiteError(f"{path}:{number}: a quote is not closed; close it")
        offset, number = match.end(), number + match[0].count("\n")
        if match[1] != "\n":
            words += filter(None, [match[1]])
        elif not (words and words[-1] in _OPERATORS):
            if words:
                yield first_number, words
            words, first_number = [], number
    if words:
        yield first_number, words


def _unquoted(word: str) -> str:
    return "".join(shlex.split(word.replace("\\\n", "") + " ")).strip()


def words_of(path: Path) -> list[str]:
    """Return all the words of a file, without their quotes."""
    return list(filter(None, (_unquoted(word) for _, line in _lines(path) for word in line)))


def variables_in(path: Path, warn: _Warn) -> dict[str, str]:
    """Return the non-empty variables that a shell file sets, with their names in upper case.

    `warn` is called for each line that does more than assign.
    """
    variables: dict[str, str] = {}
    open_blocks: list[str] = []
    for number, words in _lines(path):
        if not open_blocks:
            with suppress(ValueError):
                variables |= _assignments(words, variables)
                continue
        warn(f"{path}:{number}: {' '.join(words)}: only a shell could tell what this line does")
        _track_blocks(words, open_blocks)
    return {name.upper(): value for name, value in variables.items() if value}


def _track_blocks(words: list[str], open_blocks: list[str]) -> None:
    """Update `open_blocks`, which holds the closing word of each open block, for one line."""
    for previous, word in pairwise([";", *words]):
        if word.endswith("{"):
            open_blocks.append("}")
        elif previous in _BEFORE_A_COMMAND and word in _BLOCK_ENDS:
            open_blocks.append(_BLOCK_ENDS[word])
        elif previous in _BEFORE_A_COMMAND and open_blocks[-1:] == [word]:
            open_blocks.pop()
    open_blocks += _HERE_DOCUMENT.findall(" ".join(words))


def _assignments(words: list[str], known: dict[str, str]) -> dict[str, str]:
    """Return the variables that a line assigns. Raises `ValueError` if it does anything else."""
    if "=" in words[1:2] or (len(words) == 2 and "=" in (words[0][-1], words[1][0])):
        words = ["".join(words)]  # The schedulers' files may have spaces around `=`.
    assigned: dict[str, str] = {}
    is_export = False
    for word in words:
        if word in (";", "export"):
            is_export = word == "export"
        elif assignment := _ASSIGNMENT.fullmatch(word):
            assigned[assignment[1]] = _expanded(assignment[2], known, assigned)
        elif not (is_export and word.isidentifier()):
            raise ValueError(word)
    return assigned


def _expanded(word: str, *scopes: dict[str, str]) -> str:
    """Unquote a word and expand its variables. Raises `ValueError` if that needs a shell."""

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        value = ChainMap(*reversed(scopes)).get(name)
        if value is None or len(value) > _MAX_VALUE:
            raise ValueError(word)
        return value

    text = _unquoted(word)
    return text if word.startswith("'") else _EXPANSION.sub(value_of, text)


def flags_in(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag in lower case, with the value after it or ""."""
    for word, following in pairwise([*words, "-"]):
        if word.startswith("-"):
            yield word.lower(), "" if following.startswith("-") else following
