"""Which of this machine's files a command lets the site read and write."""

import enum
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clients.jobs.private_keys import holds_key, keys_in
from gass.console import Console
from gram.errors import Code, GramError
from gram.locations import (
    Url,
    decode_path,
    is_pattern,
    is_url,
    matches,
    names_folder,
    parse_url,
    served_path,
)
from gram.substitutions import GASS_URL, SCRATCH, placeholder_variables
from gsi.channel import TlsChannel
from rsl.errors import RslError, printable
from rsl.evaluate import evaluate
from rsl.tree import Literal, Request, is_multi, relations, walk

if TYPE_CHECKING:
    from gass.server import FileServer
    from gass.snapshots import InputSnapshot

_OUR_URL = "https://client.invalid:1"
_MOST_NAMED = 10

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
    "filesyncout": Code.STAGING_OUT,
}


class Files(enum.Enum):
    NONE = enum.auto()
    NAMED = enum.auto()  # read or write just those that the request stages
    READ = enum.auto()
    WRITE = enum.auto()


class _Permission:
    def __init__(self, *, follows_links: bool) -> None:
        """A link in a folder of input is there to be read. One among outputs leads nowhere."""
        self.others = False
        self._follows_links = follows_links
        self._files: set[str] = set()
        self._folders: dict[Path, set[str]] = {}  # with the patterns of its names; "" is all

    def add_file(self, path: Path) -> None:
        self._files.add(os.path.realpath(path))

    def add_folder(self, path: Path, pattern: str = "") -> None:
        folder = self._place(path)
        self._folders[folder] = self._folders.get(folder, set()) | {pattern}

    def allows(self, path: Path) -> bool:
        # A job has only a limited proxy, and must not be able to help itself to something better.
        is_named = os.path.realpath(path) in self._files
        return is_named or ((self.others or self._is_inside(path)) and not holds_key(path))

    def allows_folder(self, path: Path) -> bool:
        return self.others or self._place(path) in self._folders or self._is_inside(path)

    def _is_inside(self, path: Path) -> bool:
        place = self._place(path)
        return "" in self._folders.get(place, ()) or any(
            not pattern or matches(step.name, pattern)
            for step in (place, *place.parents)
            for pattern in self._folders.get(step.parent, ())
        )

    def _place(self, path: Path) -> Path:
        is_literal = self._follows_links and ".." not in path.parts
        return path if is_literal else Path(os.path.realpath(path))


class Grants:
    def __init__(
        self,
        consoles: Mapping[Path, Console] = {},
        tell: Callable[[str], object] = lambda _: None,
        snapshot_named: Callable[[str], "InputSnapshot | None"] = lambda _: None,
    ) -> None:
        """`tell` hears of private keys that are not sent, and results that get other names."""
        self._consoles, self._tell, self._snapshot_named = consoles, tell, snapshot_named
        self._keys: set[Path] = set()
        self._submitted_at: dict[Path, float] = {}  # of the last job that stages out to each place
        self._renaming = threading.Lock()
        self._read, self._write = _Permission(follows_links=True), _Permission(follows_links=False)

    def add(self, request: Request, files: Files, *, stays: bool, checks: bool = True) -> None:
        """Raises `GramError` for a transfer that is bound to fail: better now than later."""
        keys: list[Path] = []
        for each in named_files(request):
            if each.attribute in _READERS:
                keys += keys_in(*each.as_source)
                if checks:
                    each.check_readable(allowed=files is not Files.NONE)
                self._offer(each)
            elif each.attribute in _WRITERS and each.path not in self._consoles:
                if checks:
                    each.check_writable(allowed=files in (Files.NAMED, Files.WRITE), stays=stays)
                self._accept(each)
                if each.attribute == "filestageout":
                    self._submitted_at[Path(os.path.realpath(each.path))] = time.time()
        self._read.others |= files in (Files.READ, Files.WRITE)
        self._write.others |= files is Files.WRITE
        self._withhold([each for each in keys if each not in self._keys])

    def _withhold(self, keys: list[Path]) -> None:
        self._keys.update(keys)
        if names := [str(each) for each in keys if self._is_withheld(each)]:
            more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
            self._tell(
                f"private keys are not sent: {printable(', '.join(names[:_MOST_NAMED]))}{more}; "
                "to send one, name it as an input by itself"
            )

    def _is_withheld(self, path: Path) -> bool:
        return path in self._keys and not self._read.allows(path)

    def _offer(self, named: "_Named") -> None:
        if os.path.isdir(named.path):
            self._read.add_folder(named.path)
        else:
            self._read.add_file(named.path)
            if named.is_pattern:
                self._read.add_folder(named.path.parent, named.path.name)

    def _accept(self, named: "_Named") -> None:
        path = named.path
        if named.takes_folder or named.pattern:
            self._write.add_folder(path, named.pattern)
        if named.has_slash and named.source_name:
            self._write.add_folder(path, "/")  # which no name matches: it may only be made
            path /= named.source_name
        if not named.takes_folder and not os.path.isdir(path):
            self._write.add_file(path)
        if named.source_name and not os.path.exists(path):  # it may turn out to be a folder
            self._write.add_folder(path)

    def _put_in_place(self, partial_name: str, target_name: str) -> None:
        """Spare a file that has changed since the submission, as a fetch does."""
        from clients.jobs import local_changes

        partial, target = Path(partial_name), Path(os.path.realpath(target_name))
        since = max(self._submitted_at.get(each, 0) for each in (target, *target.parents))
        with self._renaming:
            is_taken = (
                since and target.exists() and local_changes.has_changed(target, since, partial)
            )
            is_spared = is_taken and not local_changes.are_equal(partial, target)
            place = local_changes.free_name(target, "new") if is_spared else target
            os.replace(partial, place)
        if is_spared:
            self._tell(printable(local_changes.notice_of(target, local_changes.CHANGED, place)))

    def serve(self, channel: TlsChannel) -> None:
        self._server.serve(channel)

    @cached_property
    def _server(self) -> "FileServer":
        from gass.server import FileServer  # only now, so that the job need not wait for it

        read, write = self._read, self._write
        return FileServer(
            read.allows,
            write.allows,
            self._consoles,
            read.allows_folder,
            write.allows_folder,
            is_withheld=self._is_withheld,
            snapshot_named=self._snapshot_named,
            put_in_place=self._put_in_place,
        )


def sources_of(request: Request) -> list[tuple[Path, str]]:
    """List this machine's files that the request stages in, as `Snapshots.take` wants them."""
    return [each.as_source for each in named_files(request) if each.attribute in _READERS]


def is_url_for_the_job(request: Request) -> bool:
    """Whether our URL goes into an argument or the like, for the job's own program to call."""
    return any(
        each.attribute not in (*_READERS, *_WRITERS, "rslsubstitution")
        for each in _mentions(request)
    )


@dataclass(frozen=True)
class _Named:
    attribute: str
    path: Path
    has_slash: bool
    source: str  # at the site, if this is where it is staged out to

    @property
    def is_pattern(self) -> bool:
        is_for_many = self.attribute.startswith("filestagein")
        return is_for_many and is_pattern(self.path.name) and not os.path.exists(self.path)

    @property
    def as_source(self) -> tuple[Path, str]:
        """The file or folder to read, with the pattern for that folder's names or else ""."""
        return (self.path.parent, self.path.name) if self.is_pattern else (self.path, "")

    @property
    def takes_folder(self) -> bool:
        return bool(self.source) and names_folder(self.source)

    @property
    def source_name(self) -> str:
        return "" if self.takes_folder else os.path.basename(self.source)

    @property
    def pattern(self) -> str:
        is_one = is_pattern(self.source_name) or self.attribute == "filesyncout"
        return self.source_name if is_one else ""

    def check_readable(self, *, allowed: bool) -> None:
        if not allowed:
            complaint = "may not be read by the site; globusrun needs -s"
        elif self.is_pattern:
            names = os.listdir(self.path.parent) if os.access(self.path.parent, os.R_OK) else []
            if any(matches(name, self.path.name) for name in names):
                return
            complaint = "matches nothing here; check the pattern"
        elif os.path.isdir(self.path) and not self.attribute.startswith("filestagein"):
            complaint = "is a folder; name a file in it"
        elif not os.access(self.path, os.R_OK):
            complaint = "cannot be read here; check its name and permissions"
        else:
            return
        raise GramError(_READERS[self.attribute], f"{self.path} {complaint}")

    def check_writable(self, *, allowed: bool, stays: bool) -> None:
        is_folder = bool(self.source) and (self.has_slash or self.takes_folder or self.pattern)
        places = [self.path, *self.path.parents][: None if is_folder else 2]
        place = next(filter(os.path.exists, places), self.path)
        if not stays:
            complaint = "would come when nobody is here; wait for the job, or leave it at the site"
        elif not allowed:
            complaint = "may not be written by the site; globusrun needs -w"
        elif (self.has_slash or self.takes_folder) and os.path.isfile(place):
            complaint = "is not a folder here; name another"
        elif os.path.isdir(self.path) and not is_folder:
            complaint = "is a folder here; name a file" + ", or end it with /" * bool(self.source)
        elif not os.access(place, os.W_OK):
            complaint = "cannot be written here; check its folder and permissions"
        else:
            return
        raise GramError(_WRITERS[self.attribute], f"{self.path} {complaint}")


def named_files(request: Request) -> Iterator[_Named]:
    for attribute, text, before in _mentions(request):
        url = None
        with suppress(ValueError):  # the site will say what is wrong
            url = parse_url(text) if text.startswith(_OUR_URL + "/") else None
        if isinstance(url, Url):
            is_output = attribute in ("filestageout", "filesyncout")
            source = decode_path(before) if is_url(before) else before
            yield _Named(attribute, served_path(url.target), text.endswith("/"), source * is_output)


class _Mention(NamedTuple):
    attribute: str
    text: str
    before: str  # the text before it


def _mentions(request: Request) -> Iterator[_Mention]:
    try:
        evaluated = evaluate(request, {**placeholder_variables(), SCRATCH: "/", GASS_URL: _OUR_URL})
    except RslError:
        return  # the site will say what is wrong
    last = {relation.name: relation for relation in relations(evaluated)}
    for relation in relations(evaluated) if is_multi(request) else last.values():
        texts = [node.text for node in walk(relation) if isinstance(node, Literal)]
        for before, text in pairwise(["", *texts]):
            if _OUR_URL in text:
                yield _Mention(relation.name, text, before)
