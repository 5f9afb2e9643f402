"""The grid-mapfile, which lists the accounts that each identity may use, and the ban list."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from common.text import decode
from gsi.files import FileCache, write_durably
from gsi.names import TOKEN_IDENTITY, Fields, fields

log = logging.getLogger(__name__)

FileReader = Callable[[Path], bytes]

IDENTITY_HINT = 'write it as "/O=Example/CN=Full Name" or "https://iam.example.org,SUBJECT"'

_ACCOUNT = r"[^\s,\"#/=]+"
_QUOTED_NAME = r'"\s*(?P<quoted>/(?:[^"\\]|\\.)*)"'
_ENTRY = re.compile(
    rf"""(?: {_QUOTED_NAME} \s* | (?P<bare>/\S+) \s+ )
         (?P<accounts>{_ACCOUNT}(?:\s*,\s*{_ACCOUNT})*) \s*,?\s* (?:\#.*)?""",
    re.VERBOSE,
)
_OTHERWISE_QUOTED = "['\u2018\u201c]((?:/|https://).*)['\u2019\u201d]"
_NAME_STARTS = "/", "https://"  # for a certificate, and for a token
_TYPOGRAPHIC = re.compile("[\u2018-\u201e]")


class _Accounts(NamedTuple):
    """The content of a grid-mapfile."""

    by_name: dict[Fields, list[str]]
    counts: Counter[str]  # of the identities that may use each account


class GridMap:
    """A grid-mapfile. Changes apply at once. An invalid line is logged and skipped."""

    def __init__(self, path: Path, read: FileReader = Path.read_bytes) -> None:
        self.path = path
        self._cache = FileCache(lambda path: _read_map(path, read))

    def accounts(self, identity: str) -> list[str]:
        """Return the identity's accounts, if any, with the default one first. Raise `OSError`."""
        return self._cache.get(self.path).by_name.get(fields(identity), [])

    def has_name(self, name: Fields) -> bool:
        return name in self._cache.get(self.path).by_name

    def all_accounts(self) -> Counter[str]:
        """Return each account or pool, with the number of identities that may use it."""
        return self._cache.get(self.path).counts


class BanList:
    """A file with one banned identity on each line, quoted or not. No file means no bans."""

    def __init__(
        self, path: Path, read: FileReader = Path.read_bytes, expand: Callable[[str], str] = str
    ) -> None:
        """`expand` turns the short form of an identity on a line into its full form."""
        self.path, self._expand = path, expand
        self._cache = FileCache(lambda path: _read_bans(path, read, expand))

    def __contains__(self, identity: str) -> bool:
        return fields(identity) in self.all()

    def all(self) -> set[Fields]:
        try:
            return self._cache.get(self.path)
        except FileNotFoundError:
            return set()

    def without(self, identity: str) -> str:
        """Return the file's text without the lines that clearly name this identity."""
        lines = _decode(self.path, self.path.read_bytes()).splitlines(keepends=True)
        return "".join(
            line
            for line in lines
            if fields(identity) not in _possible_names(self._expand(line.strip()))
        )


def entry(identity: str, account: str) -> str:
    escaped = identity.replace('"', '\\"')
    return f'"{escaped}" {account}'.rstrip() + "\n"


def is_writable(identity: str) -> bool:
    """True if a grid-mapfile line for the identity would be read back as the same identity."""
    if re.fullmatch(TOKEN_IDENTITY, identity, re.ASCII):  # It can be only in the ban list.
        return True
    match = re.fullmatch(_QUOTED_NAME, entry(identity, "").strip())
    return match is not None and fields(match["quoted"]) == fields(identity)


def append(path: Path, identity: str, account: str) -> None:
    """Add a line for an identity, and leave the rest of the file as it is."""
    with path.open("r+b") as file:
        text = _decode(path, file.read())
        start = "\n" if text and not text.endswith("\n") else ""
        file.write((start + entry(identity, account)).encode())


def remove(path: Path, identity: str) -> bool:
    """Remove an identity's lines, and leave the others unchanged. Return True if it had any."""
    lines = path.read_bytes().splitlines(keepends=True)
    kept = [line for line in lines if _name_in(_decode(path, line)) != fields(identity)]
    if kept != lines:
        write_durably(path.resolve(), b"".join(kept))
    return kept != lines


def _name_in(line: str) -> Fields | None:
    match = _ENTRY.fullmatch(line.strip())
    return fields(match["quoted"] or match["bare"]) if match else None


def _decode(path: Path, data: bytes) -> str:
    """Decode leniently, so that a byte that is not UTF-8 spoils only its own line."""
    return decode(data, str(path), "replace")


def _lines(path: Path, read: FileReader) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(map(str.strip, _decode(path, read(path)).splitlines()), start=1):
        if line and not line.startswith("#"):
            if "\ufffd" in line:
                log.warning("%s:%d: this name cannot match; save the file as UTF-8", path, number)
            yield number, line


def _read_map(path: Path, read: FileReader) -> _Accounts:
    accounts: dict[Fields, list[str]] = {}
    for number, line in _lines(path, read):
        if match := _ENTRY.fullmatch(line):
            names = [name.strip() for name in match["accounts"].split(",")]
            accounts.setdefault(fields(match["quoted"] or match["bare"]), []).extend(names)
        elif _TYPOGRAPHIC.search(line):
            _warn_ignored(path, number, 'the line has typographic quotes; retype them as plain "')
        else:
            _warn_ignored(path, number, 'write it as "/O=Example/CN=Full Name" account')
    return _Accounts(accounts, Counter(name for names in accounts.values() for name in set(names)))


def _read_bans(path: Path, read: FileReader, expand: Callable[[str], str]) -> set[Fields]:
    banned = set()
    for number, line in _lines(path, read):
        names = _banned_by(expand(line))
        banned |= names
        if not names:
            _warn_ignored(path, number, IDENTITY_HINT)
    return banned


def _banned_by(line: str) -> set[Fields]:
    """Return every name that a line may ban, also if it is written as a grid-mapfile line.

    The line is read generously, because a ban that is missed would let the user in.
    """
    first_word = {fields(line.split()[0])} if line.startswith(_NAME_STARTS) else set()
    return _possible_names(line) | first_word


def _possible_names(line: str) -> set[Fields]:
    if match := re.match(rf"{_QUOTED_NAME}|{_OTHERWISE_QUOTED}", line):
        return {fields(match[1] or match[2])}
    if match := re.match(r'"\s*(https://.*?)"(?:[\s#,;]|$)', line):
        return {fields(match[1]), fields(match[1].replace('\\"', '"'))}
    is_name = line.startswith(_NAME_STARTS)
    return {fields(line), fields(re.split(r"\s#", line)[0])} if is_name else set()


def _warn_ignored(path: Path, number: int, hint: str) -> None:
    log.warning("%s:%d: line ignored: %s", path, number, hint)
