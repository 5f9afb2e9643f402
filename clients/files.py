"""Which of this machine's files a command lets the site read and write."""

import enum
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gass.console import Console
from gass.server import FileServer, served_path
from gram.errors import Code, GramError
from gram.locations import Url, parse_url
from gram.substitutions import GASS_URL, SCRATCH, stand_ins
from rsl.errors import RslError
from rsl.evaluate import evaluate
from rsl.tree import Literal, Request, relations, walk

_OUR_URL = "https://client.invalid:1"
_SNIFF_BYTES = 64 << 10

_READERS = {
    "executable": Code.STAGING_EXECUTABLE,
    "stdin": Code.STAGING_STDIN,
    "filestagein": Code.STAGING_IN,
    "filestageinshared": Code.STAGING_IN,
}
_WRITERS = {
    "stdout": Code.OPENING_STDOUT,
    "stderr": Code.OPENING_STDERR,
    "filestageout": Code.STAGING_OUT,
}


class Files(enum.Enum):
    NONE = enum.auto()
    NAMED = enum.auto()  # read or write just those that the request stages
    READ = enum.auto()
    WRITE = enum.auto()


class _Permission:
    """Links are resolved, so that no other name reaches a file that is not allowed."""

    def __init__(self, named: Collection[Path], *, others: bool) -> None:
        self._named, self._others = set(map(os.path.realpath, named)), others

    def __call__(self, path: Path) -> bool:
        # A job has only a limited proxy, and must not be able to help itself to something better.
        return os.path.realpath(path) in self._named or (self._others and not _holds_key(path))


def file_server(
    request: Request, files: Files, consoles: Mapping[Path, Console], *, stays: bool
) -> FileServer:
    """Raises `GramError` for a transfer that is bound to fail: better now than after the job."""
    named = list(_named_files(request))
    read = [each for each in named if each.attribute in _READERS]
    written = [each for each in named if each.attribute in _WRITERS and each.path not in consoles]
    for each in read:
        each.check_readable(allowed=files is not Files.NONE)
    for each in written:
        each.check_writable(allowed=files in (Files.NAMED, Files.WRITE), stays=stays)
    return FileServer(
        _Permission([each.path for each in read], others=files in (Files.READ, Files.WRITE)),
        _Permission([each.path for each in written], others=files is Files.WRITE),
        consoles,
    )


@dataclass(frozen=True)
class _Named:
    attribute: str
    path: Path

    def check_readable(self, *, allowed: bool) -> None:
        if not allowed:
            complaint = "may not be read by the site; globusrun needs -s"
        elif os.path.isdir(self.path):
            complaint = "is a folder; name the files in it"
        elif not os.access(self.path, os.R_OK):
            complaint = "cannot be read here; check its name and permissions"
        else:
            return
        raise GramError(_READERS[self.attribute], f"{self.path} {complaint}")

    def check_writable(self, *, allowed: bool, stays: bool) -> None:
        place = self.path if os.path.exists(self.path) else self.path.parent
        if not stays:
            complaint = "would come when nobody is here; wait for the job, or leave it at the site"
        elif not allowed:
            complaint = "may not be written by the site; globusrun needs -w"
        elif os.path.isdir(self.path) or not os.access(place, os.W_OK):
            complaint = "cannot be written here; check its folder and permissions"
        else:
            return
        raise GramError(_WRITERS[self.attribute], f"{self.path} {complaint}")


def _named_files(request: Request) -> Iterator[_Named]:
    try:
        evaluated = evaluate(request, {**stand_ins(), SCRATCH: "/", GASS_URL: _OUR_URL})
    except RslError:
        return  # the site will say what is wrong
    for relation in {relation.name: relation for relation in relations(evaluated)}.values():
        for node in walk(relation):
            if isinstance(node, Literal) and node.text.startswith(_OUR_URL + "/"):
                url = parse_url(node.text)
                if isinstance(url, Url) and "\0" not in url.path:
                    yield _Named(relation.name, served_path(url.target))


def _holds_key(path: Path) -> bool:
    if os.path.realpath(path).lower().endswith((".p12", ".pfx")):
        return True
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            return b"PRIVATE KEY-----" in file.read(_SNIFF_BYTES)
    return False
