"""The reading of the attributes that name files."""

import os
import re
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from gram.attributes import Attributes, plain_texts
from gram.checksums import Checksum
from gram.errors import Code
from gram.locations import (
    CACHE_SCHEME,
    CacheUrl,
    Location,
    Url,
    is_url,
    local_path,
    names_folder,
    parse_url,
)
from rsl.errors import quoted
from rsl.tree import Sequence, Value

MAX_DESTINATIONS = 16

_WILDCARD_HINT = "only its last part may have wildcards"
_NOWHERE = Path(os.devnull)


@dataclass(frozen=True)
class _TransferOptions:
    _: KW_ONLY
    checksum: Checksum | None = None
    # A `Path` drops a trailing slash, so these two fields record it.
    from_folder: bool = False
    into_folder: bool = False


@dataclass(frozen=True)
class StageIn(_TransferOptions):
    source: Location
    destination: Path


@dataclass(frozen=True)
class StageOut(_TransferOptions):
    source: Path | CacheUrl
    destination: Location


class FileAttributes:
    """A reader of a request's file attributes, which resolves paths in the job's directory."""

    def __init__(self, attributes: Attributes, home: Path, start: Path) -> None:
        self.attributes, self._refuse, self._home = attributes, attributes.refuse, home
        self.directory = start
        self.directory = self.path("directory", attributes.text("directory") or ".")

    def location(self, name: str, text: str) -> Location:
        if not text:
            self._refuse(name, "has an empty file name; give one")
        try:
            return parse_url(text) if is_url(text) else local_path(text, self.directory, self._home)
        except ValueError as error:
            self._refuse(name, error)

    def path(self, name: str, text: str) -> Path:
        location = self.location(name, text)
        if not isinstance(location, Path):
            self._refuse(name, f"needs a path at the site in place of {quoted(text)}")
        return location

    def one_file(self, name: str, text: str) -> Location:
        if text.endswith("/") and is_url(text):
            self._refuse(name, "names a folder; remove the / at its end, or name a file")
        return self._check_cache_name(name, self.location(name, text))

    def _check_cache_name(self, name: str, location: Location) -> Location:
        """Return the location, but refuse a cache URL that is neither a stream nor a safe path."""
        if isinstance(location, CacheUrl) and not (
            location.job_stream or is_safe_path(location.key)
        ):
            hint = f"write {CACHE_SCHEME}://NAME, with no empty part and no .."
            self._refuse(name, f"cannot use {quoted(location.name)}; {hint}")
        return location

    def executable(self) -> Location:
        if (text := self.attributes.text("executable")) is None:
            problem = "is missing; add one such as (executable=/bin/date)"
            self._refuse("executable", problem, Code.EXECUTABLE_NOT_GIVEN)
        return self.one_file("executable", text)

    def checksum_of(self, kind: str, source: Location) -> Checksum | None:
        name = f"{kind}_checksum"
        if (text := self.attributes.text(name)) is None:
            return None
        if not isinstance(source, Url):
            self._refuse(name, f"is for a fetched {kind}; remove it, or give {kind} a URL")
        return self._checksum(name, text)

    def _checksum(self, name: str, text: str) -> Checksum:
        try:
            return Checksum.parse(text)
        except ValueError as error:
            self._refuse(name, error)

    def stream(self, name: str) -> tuple[Location, ...]:
        """Return the destinations of stdout or stderr.

        The value is `destination`, `x-gass-cache-URL tag`, or several of those in parentheses.
        """
        values = self.attributes.values(name)
        groups = [value.values if isinstance(value, Sequence) else values for value in values]
        if len(groups) > MAX_DESTINATIONS:
            self._refuse(name, f"has more than {MAX_DESTINATIONS} destinations; use fewer")
        destinations = dict.fromkeys(self._destination(name, group) for group in groups)
        if f"pbs_{name}" in self.attributes:  # PBS gets the site's copy when the job has ended.
            destinations[CacheUrl(f"{CACHE_SCHEME}://{name}")] = None
        return tuple(destination for destination in destinations if destination != _NOWHERE)

    def _destination(self, name: str, values: tuple[Value, ...]) -> Location:
        if texts := plain_texts(values):
            location = self.location(name, texts[0])
            if isinstance(location, Url):
                location = self.one_file(name, texts[0])
            if location == Path("/dev", name):  # Nobody reads that at the site, so keep the output.
                location = CacheUrl(f"{CACHE_SCHEME}://{name}")
            if len(texts) == 1 or (len(texts) == 2 and is_url(texts[0])):
                return location
        self._refuse(
            name, f"takes one destination, or several as in ({name}=(one)(two)); quote any spaces"
        )

    def _url(self, name: str, text: str) -> Location:
        if not is_url(text):
            self._refuse(
                name,
                f"needs a URL in place of {quoted(text)}; "
                "write $(GLOBUSRUN_GASS_URL)/path for a file of yours, file:/path for the site's",
            )
        return self._check_cache_name(name, self.location(name, text))

    def _transfers(self, name: str, example: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
        for value in self.attributes.values(name):
            texts = plain_texts(value.values) if isinstance(value, Sequence) else None
            if not texts or len(texts) not in (2, 3):
                self._refuse(name, f"takes pairs, as in ({name}={example})")
            source, destination, *rest = texts
            checksum = self._checksum(name, rest[0]) if rest else None
            if checksum and source.endswith("/"):
                self._refuse(name, "has a checksum for a folder; give one for each file")
            flags = {"from_folder": names_folder(source), "into_folder": names_folder(destination)}
            yield source, destination, {"checksum": checksum, **flags}

    def stage_in(self, name: str) -> tuple[StageIn, ...]:
        return tuple(
            StageIn(self._url(name, url), self.path(name, path), **options)
            for url, path, options in self._transfers(name, "(URL path)")
        )

    def stage_out(self) -> tuple[StageOut, ...]:
        name, transfers = "file_stage_out", []
        for path, url, options in self._transfers(name, "(path URL)"):
            source = self.location(name, path)
            source = source if isinstance(source, CacheUrl) else self.path(name, path)
            transfers.append(StageOut(source, self._output_url(name, url), **options))
        return tuple(transfers)

    def _output_url(self, name: str, text: str) -> Location:
        location = self._url(name, text)
        if isinstance(location, CacheUrl) and location.job_stream:
            self._refuse(name, "cannot write to a job's stream; give another name")
        return location

    def sync_out(self) -> tuple[StageOut, ...]:
        name = "file_sync_out"
        pairs = self.attributes.pairs(name, '("*.ckpt" URL)')
        if len(pairs) > MAX_DESTINATIONS:
            self._refuse(name, f"has more than {MAX_DESTINATIONS} patterns; use fewer")
        for pattern, _ in pairs:
            if re.search(r"[*?[].*/", pattern):
                self._refuse(name, f"cannot use {quoted(pattern)}; {_WILDCARD_HINT}")
        return tuple(
            StageOut(self.path(name, pattern), self._output_url(name, url))
            for pattern, url in pairs
        )

    def results(self) -> dict[str, Path]:
        texts = self.attributes.texts("results")
        for text in texts:
            if "*" in os.path.dirname(text.rstrip("/")):
                self._refuse("results", f"cannot use {quoted(text)}; {_WILDCARD_HINT}")
        return {text: self.path("results", text) for text in texts}

    def clean_up(self) -> tuple[Path, ...]:
        texts = self.attributes.texts("file_clean_up")
        return tuple(self.path("file_clean_up", text) for text in texts if not text.endswith("/"))

    def clean_up_folders(self) -> tuple[Path, ...]:
        name, folders = "file_clean_up", []
        for text in (text for text in self.attributes.texts(name) if text.endswith("/")):
            path = self.path(name, text)
            folders.append(path)
            if self.directory not in path.parents or ".." in path.relative_to(self.directory).parts:
                problem = f"cannot remove the folder {quoted(text)}"
                self._refuse(name, f"{problem}; name one inside the job's directory")
        return tuple(folders)


def is_safe_path(name: str) -> bool:
    """True if a relative path has no part that is empty, `.` or `..`."""
    return not {"", ".", ".."}.intersection(name.removesuffix("/").split("/"))
