"""An account's cache of staged files.

    v1/content/SHA256        one read-only copy; its time of access is that of its last use
    v1/sources/KEY           the content that a URL returned; locked while the URL is fetched
    v1/jobs/JOB/SLOT/NAME    a job's file; if it is shared, a hard link to that content
    v1/jobs/JOB/links        the links that the job has made to such files
    v1/named/IDENTITY/NAME   files that jobs have put under x-gass-cache URLs

The link count says whether content is in use, so no index is needed.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TextIO

from gram.locations import CACHE_SCHEME

MAX_ENTRIES = 20_000

_READ_AND_RUN = 0o500


@dataclass(frozen=True, kw_only=True)
class SourceRecord:
    """The stored record of the content that a URL returned. Its field names are JSON keys."""

    identity: str
    url: str
    version: str
    began_at: float  # when the fetch began
    content: str
    stamp: list[int]  # the content's inode, size, time and mode, to detect a write by a job

    @classmethod
    def read(cls, file: TextIO) -> Self | None:
        with suppress(ValueError, TypeError):
            return cls(**json.load(file))
        return None

    def write(self, file: TextIO) -> None:
        file.truncate(0)
        file.write(json.dumps(vars(self)))
        file.flush()


class CacheItem(NamedTuple):
    """A cached file, as `gramway cache` lists it."""

    url: str
    size: int
    used_at: float
    jobs: int  # how many jobs are using the file
    files: tuple[Path, ...]


class Cache:
    """An account's cache, as one job of one identity uses it."""

    def __init__(self, root: Path, identity: str, job_id: int, megabytes: int) -> None:
        self.identity = identity
        self._top, self._max_bytes = root / "v1", megabytes << 20
        self._content, self._sources = self._top / "content", self._top / "sources"
        self._job_folder = self._top / "jobs" / str(job_id)
        self._named = self._top / "named" / _hashed(identity)[:16]
        self._trim_marker = self._top / "crowded"  # exists while a trim is needed

    def entry(self, slot: str, name: str) -> Path:
        """Return the path for a job's file. It ends in the file's name, which programs may need."""
        usable = name not in ("", ".", "..") and len(os.fsencode(name)) < 256 and "\0" not in name
        return self._job_folder / _hashed(slot)[:16] / (name if usable else "file")

    def named(self, name: str) -> Path:
        return self._named / name

    def prepare(self) -> None:
        for folder in (self._top.parent, self._top, self._job_folder.parent, self._named.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self._content, self._sources, self._job_folder):
            folder.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def source(self, *key: str) -> Iterator[TextIO]:
        """Open a source's record, and hold an exclusive lock on it."""
        path = self._sources / _hashed(repr([self.identity, *key]))
        while True:
            with path.open("a+") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # It may be deleted during the wait.
                    file.seek(0)
                    yield file
                    return

    def reuse(self, source: SourceRecord, entry: Path) -> Path | None:
        """Link the job's entry to cached content and return its path, or None if it has changed."""
        content = self._content / Path(source.content).name
        with self._locked(), suppress(OSError):
            if _stamp(content) == source.stamp:
                _link_entry(content, entry)
                return content
        return None

    def add_content(self, entry: Path) -> tuple[Path, list[int]]:
        """Add a fetched file to the shared content. Return the content's path and stamp."""
        entry.chmod(_READ_AND_RUN)
        content = self._content / _digest(entry, syncs=True)
        verified_stamp = None
        with suppress(OSError):
            verified_stamp = _stamp(content)
            verified_stamp = verified_stamp if _digest(content) == content.name else None
        with self._locked(), suppress(OSError):  # Without hard links, the job keeps its own copy.
            is_intact = content.exists() and (  # Another job may have just added it.
                _stamp(content) == verified_stamp or _digest(content) == content.name
            )
            if not is_intact:
                content.unlink(missing_ok=True)
                os.link(entry, content)
                self._trim_marker.touch()
            _link_entry(content, entry)
            return content, _stamp(content)
        return entry, []

    def link(self, link: Path, target: Path) -> None:
        """Make a symbolic link, which is kept for as long as any job is using its target."""
        with self._locked():
            if os.path.lexists(link) and not link.is_symlink():
                raise FileExistsError(errno.EEXIST, "a file with that name already exists; move it")
            with (self._job_folder / "links").open("ab") as links:
                links.write(bytes(link) + b"\0")
            temporary = link.with_name(f".gramway-{self._job_folder.name}.part")
            temporary.unlink(missing_ok=True)
            temporary.symlink_to(target)
            temporary.replace(link)

    def release(self) -> None:
        """Remove the job's entries, and its links to content that no job is using."""
        if not self._job_folder.exists():
            return
        with self._locked():
            links = []
            with suppress(FileNotFoundError):
                links = os.fsdecode((self._job_folder / "links").read_bytes()).split("\0")[:-1]
            for slot in (path for path in self._job_folder.iterdir() if path.is_dir()):
                shutil.rmtree(slot, ignore_errors=True)
            for link in filter(Path.is_symlink, map(Path, links)):
                is_unused = not link.exists() or (
                    link.stat().st_nlink == 1 and link.readlink().parent == self._content
                )
                if is_unused and link.readlink().is_relative_to(self._top):
                    link.unlink()
            shutil.rmtree(self._job_folder, ignore_errors=True)
        self.trim()

    def trim(self) -> None:
        """Delete unused content, least recently used first, until the cache fits its limits."""
        if not self._trim_marker.exists():
            return
        with self._locked():
            contents = [(path.stat(), path) for path in self._content.iterdir()]
            size, count = sum(status.st_size for status, _ in contents), len(contents)
            for status, path in sorted(contents, key=lambda content: content[0].st_atime_ns):
                if status.st_nlink == 1 and (size > self._max_bytes or count > MAX_ENTRIES):
                    path.unlink()
                    size, count = size - status.st_size, count - 1
            if size <= self._max_bytes and count <= MAX_ENTRIES:
                self._trim_marker.unlink(missing_ok=True)
            records = list(self._sources.iterdir())
            if len(records) > 2 * MAX_ENTRIES:
                for record in sorted(records, key=os.path.getmtime)[:-MAX_ENTRIES]:
                    _remove_record(record)

    def items(self) -> list[CacheItem]:
        """Return the identity's cached files, most recently used first."""
        items: dict[str, CacheItem] = {}
        for record in self._sources.glob("*"):
            with suppress(OSError), record.open() as file:
                if (source := SourceRecord.read(file)) and source.identity == self.identity:
                    content = self._content / Path(source.content).name
                    status, earlier = content.stat(), items.get(content.name)
                    files = (*earlier.files, record) if earlier else (content, record)
                    items[content.name] = CacheItem(
                        source.url, status.st_size, status.st_atime, status.st_nlink - 1, files
                    )
        for path in filter(Path.is_file, self._named.rglob("*")):
            status, url = path.stat(), f"{CACHE_SCHEME}://{path.relative_to(self._named)}"
            items[url] = CacheItem(url, status.st_size, status.st_mtime, 0, (path,))
        return sorted(items.values(), key=lambda item: -item.used_at)

    def clear(self, url: str | None = None) -> list[CacheItem]:
        """Remove and return the identity's unused fetched files, or its files under `url`."""
        if not self._top.exists():
            return []
        with self._locked():
            removed = [
                item for item in self.items() if not item.jobs and _should_clear(item.url, url)
            ]
            for first, *records in (item.files for item in removed):
                first.unlink(missing_ok=True)
                for record in records:
                    _remove_record(record)
            for folder, _, _ in os.walk(self._named, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return removed

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._top / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _should_clear(url: str, requested: str | None) -> bool:
    """True if `clear` should remove the file with this URL.

    A named file may be the only copy, so it is removed only if it is requested by URL.
    """
    if requested is None:
        return not url.startswith(CACHE_SCHEME)
    return url == requested or url.startswith(requested.rstrip("/") + "/")


def _link_entry(content: Path, entry: Path) -> None:
    if not (entry.exists() and entry.samefile(content)):
        entry.parent.mkdir(exist_ok=True)
        entry.unlink(missing_ok=True)
        os.link(content, entry)
    os.utime(content, ns=(time.time_ns(), content.stat().st_mtime_ns))


def _remove_record(record: Path) -> None:
    with suppress(OSError), record.open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record.unlink()


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode]


def _digest(path: Path, *, syncs: bool = False) -> str:
    with path.open("rb") as file:
        if syncs:  # After a power failure, a record must not describe data that was lost.
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
