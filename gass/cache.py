"""An account's cache of staged files.

    v1/content/SHA256        one read-only copy; its time of access is that of its last use
    v1/sources/KEY           which content a URL gave, and a lock for whoever fetches it
    v1/jobs/JOB/SLOT/NAME    a job's file; if it is shared, a hard link to that content
    v1/jobs/JOB/links        the links that the job has made to such files
    v1/named/IDENTITY/NAME   files that jobs have put under x-gass-cache URLs

The link count says whether content is in use, so there is no index to repair.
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
class Source:
    identity: str
    url: str
    version: str
    began_at: float  # its fetch
    content: str
    stamp: list[int]  # of the content, which a job might write to after all

    @classmethod
    def read(cls, file: TextIO) -> Self | None:
        with suppress(ValueError, TypeError):
            return cls(**json.load(file))
        return None

    def write(self, file: TextIO) -> None:
        file.truncate(0)
        file.write(json.dumps(vars(self)))
        file.flush()


class Item(NamedTuple):
    url: str
    size: int
    used_at: float
    jobs: int  # that are using it
    files: tuple[Path, ...]


class Cache:
    def __init__(self, root: Path, identity: str, job_id: int, megabytes: int) -> None:
        self.identity = identity
        self._top, self._most_bytes = root / "v1", megabytes << 20
        self._content, self._sources = self._top / "content", self._top / "sources"
        self._ours = self._top / "jobs" / str(job_id)
        self._named = self._top / "named" / _hashed(identity)[:16]
        self._crowded = self._top / "crowded"  # there while a trim is due

    def entry(self, slot: str, name: str) -> Path:
        """Where the job's file will be. It keeps its name, which some programs look at."""
        usable = name not in ("", ".", "..") and len(os.fsencode(name)) < 256 and "\0" not in name
        return self._ours / _hashed(slot)[:16] / (name if usable else "file")

    def named(self, name: str) -> Path:
        return self._named / name

    def prepare(self) -> None:
        for folder in (self._top.parent, self._top, self._ours.parent, self._named.parent):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self._content, self._sources, self._ours):
            folder.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def source(self, *key: str) -> Iterator[TextIO]:
        """Its record, which we have to ourselves."""
        path = self._sources / _hashed(repr([self.identity, *key]))
        while True:
            with path.open("a+") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # or it was cleared away while we waited
                    file.seek(0)
                    yield file
                    return

    def take(self, source: Source, entry: Path) -> Path | None:
        """Have the job use the content, if it is still there as it was."""
        content = self._content / Path(source.content).name
        with self._locked(), suppress(OSError):
            if _stamp(content) == source.stamp:
                _use(content, entry)
                return content
        return None

    def pool(self, entry: Path) -> tuple[Path, list[int]]:
        """Offer a fetched file to others. Returns where its bytes are, and their stamp."""
        entry.chmod(_READ_AND_RUN)
        content = self._content / _digest(entry, syncs=True)
        twin = None
        with suppress(OSError):
            twin = _stamp(content)
            twin = twin if _digest(content) == content.name else None
        with self._locked(), suppress(OSError):  # without hard links, the job has its own copy
            is_sound = content.exists() and (  # another job may have just brought the same
                _stamp(content) == twin or _digest(content) == content.name
            )
            if not is_sound:
                content.unlink(missing_ok=True)
                os.link(entry, content)
                self._crowded.touch()
            _use(content, entry)
            return content, _stamp(content)
        return entry, []

    def link(self, link: Path, target: Path) -> None:
        """It lasts for as long as any job is using the target."""
        with self._locked():
            if os.path.lexists(link) and not link.is_symlink():
                raise FileExistsError(errno.EEXIST, "a real file has that name; move it away")
            with (self._ours / "links").open("ab") as links:
                links.write(bytes(link) + b"\0")
            spare = link.with_name(f".gramway-{self._ours.name}.part")
            spare.unlink(missing_ok=True)
            spare.symlink_to(target)
            spare.replace(link)

    def release(self) -> None:
        """Drop the job's entries, and its links to content that no job is using."""
        if not self._ours.exists():
            return
        with self._locked():
            links = []
            with suppress(FileNotFoundError):
                links = os.fsdecode((self._ours / "links").read_bytes()).split("\0")[:-1]
            for slot in (each for each in self._ours.iterdir() if each.is_dir()):
                shutil.rmtree(slot, ignore_errors=True)
            for link in filter(Path.is_symlink, map(Path, links)):
                is_unused = not link.exists() or (
                    link.stat().st_nlink == 1 and link.readlink().parent == self._content
                )
                if is_unused and link.readlink().is_relative_to(self._top):
                    link.unlink()
            shutil.rmtree(self._ours, ignore_errors=True)
        self.trim()

    def trim(self) -> None:
        """Evict what no job is using, the longest unused first, until the rest fits."""
        if not self._crowded.exists():
            return
        with self._locked():
            found = [(path.stat(), path) for path in self._content.iterdir()]
            size, count = sum(status.st_size for status, _ in found), len(found)
            for status, path in sorted(found, key=lambda each: each[0].st_atime_ns):
                if status.st_nlink == 1 and (size > self._most_bytes or count > MAX_ENTRIES):
                    path.unlink()
                    size, count = size - status.st_size, count - 1
            if size <= self._most_bytes and count <= MAX_ENTRIES:
                self._crowded.unlink(missing_ok=True)
            if len(records := list(self._sources.iterdir())) > 2 * MAX_ENTRIES:
                for record in sorted(records, key=os.path.getmtime)[:-MAX_ENTRIES]:
                    _remove_record(record)

    def items(self) -> list[Item]:
        """The identity's own, the last used first."""
        found: dict[str, Item] = {}
        for record in self._sources.glob("*"):
            with suppress(OSError), record.open() as file:
                if (source := Source.read(file)) and source.identity == self.identity:
                    status = (content := self._content / Path(source.content).name).stat()
                    files = (
                        (*found[content.name].files, record)
                        if content.name in found
                        else (content, record)
                    )
                    jobs = status.st_nlink - 1
                    found[content.name] = Item(
                        source.url, status.st_size, status.st_atime, jobs, files
                    )
        for path in filter(Path.is_file, self._named.rglob("*")):
            status, url = path.stat(), f"{CACHE_SCHEME}://{path.relative_to(self._named)}"
            found[url] = Item(url, status.st_size, status.st_mtime, 0, (path,))
        return sorted(found.values(), key=lambda item: -item.used_at)

    def clear(self, url: str | None = None) -> list[Item]:
        """Remove the identity's fetched files, or the named files at a URL. Gives what went."""
        if not self._top.exists():
            return []
        with self._locked():
            gone = [item for item in self.items() if not item.jobs and _is_meant(item.url, url)]
            for first, *records in (item.files for item in gone):
                first.unlink(missing_ok=True)
                for record in records:
                    _remove_record(record)
            for folder, _, _ in os.walk(self._named, topdown=False):
                with suppress(OSError):
                    os.rmdir(folder)
        return gone

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self._top / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _is_meant(url: str, wanted: str | None) -> bool:
    """A named file may be the only copy, so it goes only when it is asked for."""
    if wanted is None:
        return not url.startswith(CACHE_SCHEME)
    return url == wanted or url.startswith(wanted.rstrip("/") + "/")


def _use(content: Path, entry: Path) -> None:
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
        if syncs:  # its record must not outlast its bytes when the power fails
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hashed(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
