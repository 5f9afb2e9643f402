"""The grid-mapfile: which accounts an identity may use."""

import logging
import re
from pathlib import Path

from gsi.files import FileCache, read_text
from gsi.names import Fields, fields

log = logging.getLogger(__name__)

_ACCOUNT = r"[^\s,\"#/=]+"
_ENTRY = re.compile(
    rf"""(?: "\s*(?P<quoted>/(?:[^"\\]|\\.)*)" \s* | (?P<bare>/\S+) \s+ )
         (?P<accounts>{_ACCOUNT}(?:\s*,\s*{_ACCOUNT})*) \s*,?\s* (?:\#.*)?""",
    re.VERBOSE,
)


class GridMap:
    """Changes to the file count at once. A bad line is logged and costs only itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cache = FileCache(_read)

    def accounts(self, identity: str) -> list[str]:
        """The default account first; none for a stranger. Raises `OSError`."""
        return self._cache.get(self.path).get(fields(identity), [])


def entry(identity: str, account: str) -> str:
    escaped = identity.replace('"', '\\"')
    return f'"{escaped}" {account}\n'


def _read(path: Path) -> dict[Fields, list[str]]:
    accounts: dict[Fields, list[str]] = {}
    for number, line in enumerate(map(str.strip, read_text(path).splitlines()), start=1):
        if found := _ENTRY.fullmatch(line):
            names = [name.strip() for name in found["accounts"].split(",")]
            accounts.setdefault(fields(found["quoted"] or found["bare"]), []).extend(names)
        elif line and not line.startswith("#"):
            log.warning("%s:%d: line ignored: %s", path, number, _fault(line))
    return accounts


def _fault(line: str) -> str:
    if re.search("[\u2018-\u201e]", line):
        return 'it has typographic quotes; retype them as plain "'
    return 'write it as "/O=Example/CN=Full Name" account'
