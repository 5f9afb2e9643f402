"""Reading a GRAM5 installation's files. None of them is run."""

import os
import re
import shlex
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from gatekeeper.config.text import text_of
from gatekeeper.errors import SiteError

WHERE_IT_IS = "name GRAM5's gatekeeper settings, or the folder above its etc"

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
_MAX_VALUE = 4096  # or variables made of each other could fill the memory

_WORD = re.compile(
    r"""(?:[^\S\n]|\\\n)*(?:#[^\n]*|((?:[^\s'"\\;]|\\.?|'[^']*'|"(?:[^"\\]|\\.)*")+|;|\n)|\Z)""",
    re.DOTALL,
)
_CLOSERS = {"if": "fi", "case": "esac", "(": ")"} | dict.fromkeys(["for", "while", "until"], "done")
_JOINERS = ("&&", "||", "|")
_BEFORE_A_COMMAND = (";", "then", "else", "do", "{", "(", *_JOINERS)
_HERE_DOCUMENT = re.compile(r"(?<!<)<<-?\s*['\"]?([A-Za-z_]\w*)")
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.ASCII | re.DOTALL)
_EXPANSION = re.compile(r"\$(\w+)|\$\{(\w+)\}|[$`]", re.ASCII)

Note = Callable[[str], object]


@dataclass(frozen=True)
class Installation:
    root: Path  # "/", or a folder that holds a copy
    settings_file: Path | None
    borrowed: list[Path] = field(default_factory=list)  # from this host, as the copy lacks them

    @classmethod
    def at(cls, place: Path) -> "Installation":
        if place.is_file():
            return cls(Path("/"), place.absolute())
        if not place.is_dir():
            raise SiteError(f"there is no {place}; {WHERE_IT_IS}")
        bare = cls(place.absolute(), None)
        found = bare.first(
            "etc/default/globus-gatekeeper",
            "etc/sysconfig/globus-gatekeeper",
            "etc/globus-gatekeeper.conf",
        )
        return cls(bare.root, found, bare.borrowed)

    def first(self, *names: str) -> Path | None:
        return next(filter(Path.exists, (self.followed(self.root / name) for name in names)), None)

    def place(self, text: str) -> Path:
        """Of a path that one of its files names."""
        return self.first(text.lstrip("/")) or self._of_this_host(Path(text))

    def followed(self, path: Path) -> Path:
        """In a copy, a link to a full path means the file that was copied, and not this host's."""
        for _ in range(_MAX_LINKS if self.root != Path("/") else 0):
            if not path.is_symlink():
                break
            text = os.readlink(path)
            if text[0] != "/":
                path = path.parent / text
            elif not os.path.lexists(path := self.root / text.lstrip("/")):
                return self._of_this_host(Path(text))
        return path

    def _of_this_host(self, path: Path) -> Path:
        if path.exists() and not path.absolute().is_relative_to(self.root):
            self.borrowed.append(path)
        return path

    def gatekeeper(self, note: Note) -> dict[str, str]:
        """By the names of the init script's variables, less their common start."""
        if not self.settings_file:
            return {}
        if any(words[0][0] == "-" for _, words in _lines(self.settings_file)):
            pairs = flags_in(words_of(self.settings_file))
            return {_FLAGS.get(flag, flag): value for flag, value in pairs}
        given = variables_in(self.settings_file, note)
        return {name.removeprefix(_PREFIX): each for name, each in given.items()}


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Those that have words, which keep their quotes. Each may run on, as in a shell."""
    text = text_of(path, "restore it, or run this as root") + "\n\n"
    words, at, number, first = list[str](), 0, 1, 1
    while at < len(text):
        if not (found := _WORD.match(text, at)):
            raise SiteError(f"{path}:{number}: a quote is not closed; close it")
        at, number = found.end(), number + found[0].count("\n")
        if found[1] != "\n":
            words += filter(None, [found[1]])
        elif not (words and words[-1] in _JOINERS):
            if words:
                yield first, words
            words, first = [], number
    if words:
        yield first, words


def _unquoted(word: str) -> str:
    return "".join(shlex.split(word.replace("\\\n", "") + " ")).strip()


def words_of(path: Path) -> list[str]:
    return list(filter(None, (_unquoted(word) for _, line in _lines(path) for word in line)))


def variables_in(path: Path, note: Note) -> dict[str, str]:
    """In upper case, without those that are empty. A line that does more than assign is noted."""
    variables: dict[str, str] = {}
    awaited: list[str] = []
    for number, words in _lines(path):
        if not awaited:
            with suppress(ValueError):
                variables |= _assigned(words, variables)
                continue
        note(f"{path}:{number}: {' '.join(words)}: only a shell could tell what this line does")
        _follow_blocks(words, awaited)
    return {name.upper(): value for name, value in variables.items() if value}


def _follow_blocks(words: list[str], awaited: list[str]) -> None:
    """`awaited` holds the word that will close each block that is open."""
    for before, word in pairwise([";", *words]):
        if word.endswith("{"):
            awaited.append("}")
        elif before in _BEFORE_A_COMMAND and word in _CLOSERS:
            awaited.append(_CLOSERS[word])
        elif before in _BEFORE_A_COMMAND and awaited[-1:] == [word]:
            awaited.pop()
    awaited += _HERE_DOCUMENT.findall(" ".join(words))


def _assigned(words: list[str], known: dict[str, str]) -> dict[str, str]:
    """Raises `ValueError`."""
    if "=" in words[1:2] or (len(words) == 2 and "=" in (words[0][-1], words[1][0])):
        words = ["".join(words)]  # as the schedulers' files may have it
    found: dict[str, str] = {}
    is_export = False
    for word in words:
        if word in (";", "export"):
            is_export = word == "export"
        elif assignment := _ASSIGNMENT.fullmatch(word):
            found[assignment[1]] = _expanded(assignment[2], known, found)
        elif not (is_export and word.isidentifier()):
            raise ValueError(word)
    return found


def _expanded(word: str, *scopes: dict[str, str]) -> str:
    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if (value := ChainMap(*reversed(scopes)).get(name)) is None or len(value) > _MAX_VALUE:
            raise ValueError(word)
        return value

    text = _unquoted(word)
    return text if word.startswith("'") else _EXPANSION.sub(value_of, text)


def flags_in(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in pairwise([*words, "-"]):
        if word.startswith("-"):
            yield word.lower(), "" if following.startswith("-") else following
