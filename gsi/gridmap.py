"""The grid-mapfile, which says what accounts an identity may use, and the ban list."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from common.text import decode
from gsi.files import FileCache, write_durably
from gsi.names import Fields, fields

log = logging.getLogger(__name__)

Reader = Callable[[Path], bytes]

_ACCOUNT = r"[^\s,\"#/=]+"
_QUOTED_NAME = r'"\s*(?P<quoted>/(?:[^"\\]|\\.)*)"'
_ENTRY = re.compile(
    rf"""(?: {_QUOTED_NAME} \s* | (?P<bare>/\S+) \s+ )
         (?P<accounts>{_ACCOUNT}(?:\s*,\s*{_ACCOUNT})*) \s*,?\s* (?:\#.*)?""",
    re.VERBOSE,
)
_TYPOGRAPHIC = re.compile("[\u2018-\u201e]")


class GridMap:
    """Changes to the file count at once. A bad line is logged and costs only itself."""

    def __init__(self, path: Path, read: Reader = Path.read_bytes) -> None:
        self.path = path
        self._cache = FileCache(lambda path: _read_map(path, read))

    def accounts(self, identity: str) -> list[str]:
        """The default account first; none for a stranger. Raises `OSError`."""
        return self._cache.get(self.path).get(fields(identity), [])

    def knows(self, name: Fields) -> bool:
        return name in self._cache.get(self.path)

    def all_accounts(self) -> Counter[str]:
        """Each with the number of identities that may use it."""
        return Counter(name for names in self._cache.get(self.path).values() for name in set(names))


class BanList:
    """One identity on a line, with or without quotes. No file means no bans."""

    def __init__(self, path: Path, read: Reader = Path.read_bytes) -> None:
        self.path = path
        self._cache = FileCache(lambda path: _read_bans(path, read))

    def __contains__(self, identity: str) -> bool:
        return fields(identity) in self.all()

    def all(self) -> set[Fields]:
        try:
            return self._cache.get(self.path)
        except FileNotFoundError:
            return set()

    def without(self, identity: str) -> str:
        """The file's text, less the lines that can be meant for nobody else."""
        lines = _text(self.path, self.path.read_bytes()).splitlines(keepends=True)
        return "".join(each for each in lines if fields(identity) not in _readings(each.strip()))


def entry(identity: str, account: str) -> str:
    escaped = identity.replace('"', '\\"')
    return f'"{escaped}" {account}'.rstrip() + "\n"


def is_writable(identity: str) -> bool:
    """Whether a line that is made for it is read back as the same."""
    found = re.fullmatch(_QUOTED_NAME, entry(identity, "").strip())
    return found is not None and fields(found["quoted"]) == fields(identity)


def append(path: Path, identity: str, account: str) -> None:
    """Add a line for an identity, and leave the rest of the file as it is."""
    with path.open("r+b") as file:
        text = _text(path, file.read())
        start = "\n" if text and not text.endswith("\n") else ""
        file.write((start + entry(identity, account)).encode())


def remove(path: Path, identity: str) -> bool:
    """Take out an identity's lines and keep the others as they are. Return whether it had any."""
    lines = path.read_bytes().splitlines(keepends=True)
    kept = []
    for line in lines:
        found = _ENTRY.fullmatch(_text(path, line).strip())
        if not found or fields(found["quoted"] or found["bare"]) != fields(identity):
            kept.append(line)
    if kept != lines:
        write_durably(path.resolve(), b"".join(kept))
    return kept != lines


def _text(path: Path, data: bytes) -> str:
    """Decode leniently, so that a byte that is not UTF-8 spoils only its own line."""
    return decode(data, str(path), "replace")


def _lines(path: Path, read: Reader) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(map(str.strip, _text(path, read(path)).splitlines()), start=1):
        if line and not line.startswith("#"):
            if "\ufffd" in line:
                log.warning("%s:%d: this name cannot match; save the file as UTF-8", path, number)
            yield number, line


def _read_map(path: Path, read: Reader) -> dict[Fields, list[str]]:
    accounts: dict[Fields, list[str]] = {}
    for number, line in _lines(path, read):
        if found := _ENTRY.fullmatch(line):
            names = [name.strip() for name in found["accounts"].split(",")]
            accounts.setdefault(fields(found["quoted"] or found["bare"]), []).extend(names)
        elif _TYPOGRAPHIC.search(line):
            _ignore(path, number, 'it has typographic quotes; retype them as plain "')
        else:
            _ignore(path, number, 'write it as "/O=Example/CN=Full Name" account')
    return accounts


def _read_bans(path: Path, read: Reader) -> set[Fields]:
    banned = set()
    for number, line in _lines(path, read):
        banned |= (names := _banned_by(line))
        if not names:
            _ignore(path, number, 'write it as "/O=Example/CN=Full Name"')
    return banned


def _banned_by(line: str) -> set[Fields]:
    """A ban that is missed lets someone in, so a line may also be a grid-mapfile's."""
    return _readings(line) | ({fields(line.split()[0])} if line.startswith("/") else set())


def _readings(line: str) -> set[Fields]:
    if found := re.match(rf"{_QUOTED_NAME}|['\u2018\u201c](/.*)['\u2019\u201d]", line):
        return {fields(found[1] or found[2])}
    return {fields(line), fields(re.split(r"\s#", line)[0])} if line.startswith("/") else set()


def _ignore(path: Path, number: int, cure: str) -> None:
    log.warning("%s:%d: line ignored: %s", path, number, cure)
