"""The rules for which of this machine's files a site may read and write."""

import enum
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from clients.jobs.private_keys import holds_key, keys_in
from gass.console import Console
from gram.arrays import (
    MAX_TASK_TRANSFERS,
    TOO_MANY_TRANSFERS,
    Array,
    fill,
    fill_url,
    has_placeholder,
    read_array,
    with_braces,
)
from gram.attributes import Attributes, plain_texts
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
from rsl.tree import Boolean, Literal, Request, is_multi, relations, walk

if TYPE_CHECKING:
    from gass.server import FileServer
    from gass.snapshots import InputSnapshot

_CLIENT_URL = "https://client.invalid:1"
_MAX_LISTED_KEYS = 10

_READERS = {
    "executable": Code.STAGING_EXECUTABLE,
    "stdin": Code.STAGING_STDIN,
    "containerimage": Code.STAGING_IN,
    "filestagein": Code.STAGING_IN,
    "filestageinshared": Code.STAGING_IN,
}
_WRITERS = {
    "stdout": Code.OPENING_STDOUT,
    "stderr": Code.OPENING_STDERR,
    "filestageout": Code.STAGING_OUT,
    "filesyncout": Code.STAGING_OUT,
}


class FileAccess(enum.Enum):
    """How much access to this machine's files a command gives the site."""

    NONE = enum.auto()
    NAMED = enum.auto()  # read or write only the files that the request stages
    READ = enum.auto()  # read any file
    WRITE = enum.auto()  # read or write any file


class _Permission:
    """The files and folders that the site may read, or those that it may write."""

    def __init__(self, *, follows_links: bool) -> None:
        """`follows_links` is for inputs. A link among outputs must not give access elsewhere."""
        self.allows_others = False
        self._follows_links = follows_links
        self._files: set[str] = set()
        self._folders: dict[Path, set[str]] = {}  # name patterns by folder; "" matches all

    def add_file(self, path: Path) -> None:
        self._files.add(os.path.realpath(path))

    def add_folder(self, path: Path, pattern: str = "") -> None:
        self._folders.setdefault(self._normalize(path), set()).add(pattern)

    def allows(self, path: Path) -> bool:
        # A job has only a limited proxy, so it must not be able to read a stronger credential.
        is_named = os.path.realpath(path) in self._files
        return is_named or ((self.allows_others or self._is_inside(path)) and not holds_key(path))

    def allows_folder(self, path: Path) -> bool:
        return self.allows_others or self._normalize(path) in self._folders or self._is_inside(path)

    def _is_inside(self, path: Path) -> bool:
        place = self._normalize(path)
        return "" in self._folders.get(place, ()) or any(
            not pattern or matches(step.name, pattern)
            for step in (place, *place.parents)
            for pattern in self._folders.get(step.parent, ())
        )

    def _normalize(self, path: Path) -> Path:
        is_literal = self._follows_links and ".." not in path.parts
        return path if is_literal else Path(os.path.realpath(path))


class FileGrants:
    """The local files that a site may read and write, and the server that enforces this."""

    def __init__(
        self,
        consoles: Mapping[Path, Console] = {},
        warn: Callable[[str], object] = lambda _: None,
        snapshot_named: Callable[[str], "InputSnapshot | None"] = lambda _: None,
    ) -> None:
        """`warn` reports private keys that are not sent, and results that get other names."""
        self._consoles, self._warn, self._snapshot_named = consoles, warn, snapshot_named
        self._keys: set[Path] = set()
        self._submitted_at: dict[Path, float] = {}  # by path, for the last job that writes it
        self._renaming = threading.Lock()
        self._read, self._write = _Permission(follows_links=True), _Permission(follows_links=False)

    def add(self, request: Request, files: FileAccess, *, stays: bool, checks: bool = True) -> None:
        """Grant access to a request's files. Raise `GramError` if a transfer is sure to fail.

        `stays` is True if the command stays until the job ends, and so can receive its outputs.
        """
        keys: list[Path] = []
        exclusions = [item.values for item in relations(request) if item.name == "stageinexclude"]
        excluded = plain_texts(exclusions[-1] if exclusions else ()) or []
        for file in named_files(request):
            if file.attribute in _READERS:
                keys += keys_in(*file.as_source, excluded)
                if checks:
                    file.check_readable(allowed=files is not FileAccess.NONE)
                self._allow_reading(file)
            elif file.attribute in _WRITERS and file.path not in self._consoles:
                if checks:
                    file.check_writable(
                        allowed=files in (FileAccess.NAMED, FileAccess.WRITE), stays=stays
                    )
                self._allow_writing(file)
                if file.attribute == "filestageout":
                    self._submitted_at[Path(os.path.realpath(file.path))] = time.time()
        self._read.allows_others |= files in (FileAccess.READ, FileAccess.WRITE)
        self._write.allows_others |= files is FileAccess.WRITE
        self._withhold([key for key in keys if key not in self._keys])

    def _withhold(self, keys: list[Path]) -> None:
        self._keys.update(keys)
        if names := [str(key) for key in keys if self._is_withheld(key)]:
            listed, others = ", ".join(names[:_MAX_LISTED_KEYS]), len(names) - _MAX_LISTED_KEYS
            more = f" and {others:,} more" if others > 0 else ""
            self._warn(
                f"tokens and private keys are not sent: {printable(listed)}{more}; "
                "to send one, name it as an input by itself"
            )

    def _is_withheld(self, path: Path) -> bool:
        return path in self._keys and not self._read.allows(path)

    def _allow_reading(self, file: "_LocalFile") -> None:
        if os.path.isdir(file.path):
            self._read.add_folder(file.path)
        else:
            self._read.add_file(file.path)
            if file.is_pattern:
                self._read.add_folder(file.path.parent, file.path.name)

    def _allow_writing(self, file: "_LocalFile") -> None:
        path = file.path
        if file.takes_folder or file.pattern:
            self._write.add_folder(path, file.pattern)
        if file.has_slash and file.source_name:
            self._write.add_folder(path, "/")  # No name matches "/", so it can only be created.
            path /= file.source_name
        if not file.takes_folder and not os.path.isdir(path):
            self._write.add_file(path)
        if file.source_name and not os.path.exists(path):  # The source may be a folder.
            self._write.add_folder(path)

    def _put_in_place(self, partial_name: str, target_name: str) -> None:
        """Give a received file its name, but keep a local file that changed after submission."""
        from clients.jobs.local_changes import CHANGED, are_equal, free_name, has_changed, notice_of

        partial, target = Path(partial_name), Path(os.path.realpath(target_name))
        since = max(self._submitted_at.get(path, 0) for path in (target, *target.parents))
        with self._renaming:
            is_changed = since and target.exists() and has_changed(target, since, partial)
            is_kept = is_changed and not are_equal(partial, target)
            place = free_name(target, "new") if is_kept else target
            os.replace(partial, place)
        if is_kept:
            self._warn(printable(notice_of(target, CHANGED, place)))

    def serve(self, channel: TlsChannel) -> None:
        self._server.serve(channel)

    @cached_property
    def _server(self) -> "FileServer":
        from gass.server import FileServer  # A late import starts the job sooner.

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
    """List the local files that the request stages in, for `SnapshotStore.take`."""
    return [file.as_source for file in named_files(request) if file.attribute in _READERS]


def is_url_for_the_job(request: Request) -> bool:
    """True if the job's own program gets the client's URL, for example in an argument."""
    for_transfers = (*_READERS, *_WRITERS, "rslsubstitution")
    return any(attribute not in for_transfers for attribute, _, _ in _mentions(request))


class _LocalFile(NamedTuple):
    """A file or folder on this machine that a request names."""

    attribute: str
    path: Path
    has_slash: bool
    source: str  # for an output, its path at the site; otherwise ""

    @property
    def is_pattern(self) -> bool:
        may_be_pattern = self.attribute.startswith("filestagein")
        return may_be_pattern and is_pattern(self.path.name) and not os.path.exists(self.path)

    @property
    def as_source(self) -> tuple[Path, str]:
        """Return the file or folder to read, and the pattern for that folder's names or ""."""
        return (self.path.parent, self.path.name) if self.is_pattern else (self.path, "")

    @property
    def takes_folder(self) -> bool:
        return bool(self.source) and names_folder(self.source)

    @property
    def source_name(self) -> str:
        return "" if self.takes_folder else os.path.basename(self.source)

    @property
    def pattern(self) -> str:
        is_selective = is_pattern(self.source_name) or self.attribute == "filesyncout"
        return self.source_name if is_selective else ""

    def check_readable(self, *, allowed: bool) -> None:
        if not allowed:
            problem = "may not be read by the site; globusrun needs -s"
        elif self.is_pattern:
            names = os.listdir(self.path.parent) if os.access(self.path.parent, os.R_OK) else []
            if any(matches(name, self.path.name) for name in names):
                return
            problem = "matches nothing on this machine; check the pattern"
        elif os.path.isdir(self.path) and not self.attribute.startswith("filestagein"):
            problem = "is a folder; name a file in it"
        elif self.has_slash and os.path.isfile(self.path):
            problem = "is not a folder; remove the / after its name"
        elif not os.access(self.path, os.R_OK):
            problem = "is not found or not readable on this machine; check its name and permissions"
        else:
            return
        raise GramError(_READERS[self.attribute], f"{self.path} {problem}")

    def check_writable(self, *, allowed: bool, stays: bool) -> None:
        is_folder = bool(self.source) and (self.has_slash or self.takes_folder or self.pattern)
        places = [self.path, *self.path.parents][: None if is_folder else 2]
        place = next(filter(os.path.exists, places), self.path)
        if not stays:
            problem = (
                "would arrive after this command ends; wait for the job, or leave it at the site"
            )
        elif not allowed:
            problem = "may not be written by the site; globusrun needs -w"
        elif (self.has_slash or self.takes_folder) and os.path.isfile(place):
            problem = "is not a folder here; name another"
        elif os.path.isdir(self.path) and not is_folder:
            problem = "is a folder here; name a file" + (
                ", or end it with /" if self.source else ""
            )
        elif not os.access(place, os.W_OK):
            problem = "cannot be written here; check its folder and permissions"
        else:
            return
        raise GramError(_WRITERS[self.attribute], f"{self.path} {problem}")


def named_files(request: Request) -> Iterator[_LocalFile]:
    """Yield the files on this machine that a request names."""
    array = array_in(request)
    for attribute, text, before in _mentions(request):
        url = None
        with suppress(ValueError):  # The site will report an invalid URL.
            url = parse_url(text) if text.startswith(_CLIENT_URL + "/") else None
        if isinstance(url, Url):
            source = before if attribute in ("filestageout", "filesyncout") else ""
            source = decode_path(source) if is_url(source) else source
            places = _for_each_task(array, url.target, source) if array else [(url.target, source)]
            for target, name in places:
                yield _LocalFile(attribute, served_path(target), text.endswith("/"), name)


def array_in(request: Request) -> Array | None:
    """Return the array that a request describes. The site reports any error in it."""
    own = tuple(item for item in relations(request) if item.name in ("array", "each"))
    with suppress(GramError):
        return read_array(Attributes(Boolean("&", own))) if own else None
    return None


def _for_each_task(array: Array, target: str, source: str) -> Iterator[tuple[str, str]]:
    varies = has_placeholder(with_braces(target)) or has_placeholder(source)
    if varies and len(array) > MAX_TASK_TRANSFERS:
        raise GramError(Code.BAD_FILE_STAGE_IN, f"the array {TOO_MANY_TRANSFERS}")
    for text in map(array.input_of, array.indices) if varies else [""]:
        yield fill_url(target, text), fill(source, text)


def _mentions(request: Request) -> Iterator[tuple[str, str, str]]:
    """Yield each text that holds the client's URL: its attribute, the text, and the text before."""
    try:
        evaluated = evaluate(
            request, {**placeholder_variables(), SCRATCH: "/", GASS_URL: _CLIENT_URL}
        )
    except RslError:
        return  # The site will report the error.
    last = {relation.name: relation for relation in relations(evaluated)}
    for relation in relations(evaluated) if is_multi(request) else last.values():
        texts = [node.text for node in walk(relation) if isinstance(node, Literal)]
        for before, text in pairwise(["", *texts]):
            if _CLIENT_URL in text:
                yield relation.name, text, before
