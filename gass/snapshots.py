"""Input files as they were when a job was submitted, for a server that sends them later."""

import hashlib
import os
import re
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gass.files import MAX_DEPTH
from gass.relay import SNAPSHOT_PREFIX
from gass.schemes.local import listing_of, status_of
from gass.storage import FileStat
from gram.locations import matches

MAX_FILE_BYTES = 8 << 20
MAX_BYTES = 128 << 20


@dataclass(frozen=True)
class SavedEntry:
    """A file or folder in a snapshot. A file with no `content` is sent only if it is unchanged."""

    status: FileStat
    content: bytes | None = None
    entries: Mapping[str, "SavedEntry"] = field(default_factory=dict)

    def walk(self, path: Path) -> Iterator[tuple[Path, "SavedEntry"]]:
        yield path, self
        for name, entry in sorted(self.entries.items()):
            yield from entry.walk(path / name)

    @property
    def listing(self) -> dict[str, FileStat]:
        return {name: entry.sent_status for name, entry in self.entries.items()}

    @property
    def sent_status(self) -> FileStat:
        """The status to send. A copy's version is a hash, as two edits may share a timestamp."""
        if self.content is None:
            return self.status
        version = f"{hashlib.sha256(self.content).hexdigest()}-{self.status.mode}"
        return replace(self.status, size=len(self.content), version=version)


@dataclass(frozen=True)
class InputSnapshot:
    """The input files of one job, as they were at its submission."""

    key: str  # the same in a later process, if the files have not changed
    roots: Mapping[Path, SavedEntry]
    is_whole: bool  # True if the snapshot has a copy of every file

    @property
    def prefix(self) -> str:
        """The start of the path of each of the job's URLs."""
        return f"{SNAPSHOT_PREFIX}{self.key}"

    def find(self, path: Path) -> SavedEntry | None:
        for root in (parent for parent in (path, *path.parents) if parent in self.roots):
            saved: SavedEntry | None = self.roots[root]
            for name in path.relative_to(root).parts:
                saved = saved and saved.entries.get(name)
            if saved:
                return saved
        return None


def split_target(target: str) -> tuple[str, str]:
    """Split a request's target into the key of a snapshot, or else "", and the file's path."""
    match = re.fullmatch(rf"(?s){re.escape(SNAPSHOT_PREFIX)}([0-9a-f-]+)(/.*)", target)
    return (match[1], match[2]) if match else ("", target)


class SnapshotStore:
    """A thread-safe set of snapshots. Each stays for as long as other code refers to it."""

    def __init__(self) -> None:
        self._by_key = weakref.WeakValueDictionary[str, InputSnapshot]()
        self._latest = weakref.WeakValueDictionary[Path, SavedEntry]()  # so that jobs share copies
        self._lock, self._freed, self._used = threading.Lock(), list[int](), 0

    def get(self, key: str) -> InputSnapshot | None:
        return self._by_key.get(key)

    @property
    def used_bytes(self) -> int:
        with self._lock:
            return self._count_bytes()

    def take(self, sources: Iterable[tuple[Path, str]]) -> InputSnapshot | None:
        """Take a snapshot. Each source is a path with a pattern for the names in it, or ""."""
        roots: dict[Path, SavedEntry] = {}
        with self._lock:
            for path, pattern in sources:
                with suppress(OSError):  # The transfer will report the error.
                    if saved := self._save(path, status_of(path), 0, pattern):
                        earlier = roots.get(path, saved).entries
                        if earlier is not saved.entries:
                            saved = replace(saved, entries={**earlier, **saved.entries})
                        roots[path] = saved
            return self._register(roots) if roots else None

    def _register(self, roots: dict[Path, SavedEntry]) -> InputSnapshot:
        digest, is_whole = hashlib.sha256(), True
        for path, saved in (pair for root, top in roots.items() for pair in top.walk(root)):
            digest.update(os.fsencode(f"{path}\0{saved.status.version}\0"))
            is_whole &= saved.status.is_folder or saved.content is not None
        key = digest.hexdigest()[:32]
        while (existing := self._by_key.get(key)) and existing.roots != roots:
            key += "-0"  # A file was rewritten within one tick of its file system's clock.
        return self._by_key.setdefault(key, InputSnapshot(key, roots, is_whole))

    def _save(
        self, path: Path, status: FileStat, depth: int, pattern: str = ""
    ) -> SavedEntry | None:
        latest = self._latest.get(path)
        if status.is_folder:
            listing = listing_of(path) if depth <= MAX_DEPTH else {}
            children = {
                name: self._save(path / name, child, depth + 1) or SavedEntry(child)
                for name, child in listing.items()
                if not pattern or matches(name, pattern)
            }
            saved = SavedEntry(status, entries=children)
            return self._latest.setdefault(path, saved) if latest in (None, saved) else saved
        if not status.version:  # A pipe or a device is read only when the job requests it.
            return None
        if latest and latest.status == status:
            return latest
        is_settled = path.stat().st_ctime < time.time() - status.tick
        saved = SavedEntry(status, self._content_of(path, status.size or 0))
        self._used += len(saved.content or b"")
        # The finalizer may run in any thread at any moment, so it takes no lock.
        weakref.finalize(saved, self._freed.append, len(saved.content or b""))
        if is_settled:
            self._latest[path] = saved
        return saved

    def _content_of(self, path: Path, size: int) -> bytes | None:
        if size <= MAX_FILE_BYTES and self._count_bytes() + size <= MAX_BYTES:
            with suppress(OSError), path.open("rb") as file:
                return file.read(size)
        return None

    def _count_bytes(self) -> int:
        while self._freed:
            self._used -= self._freed.pop()
        return self._used
