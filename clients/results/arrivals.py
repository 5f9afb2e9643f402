"""Putting one job's results in place on this machine, without overwriting anybody's work."""

import fcntl
import filecmp
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from clients.keys import holds_key
from clients.results import pending
from gass.files import make_executable, whole_file
from gass.local import TICK_SECONDS
from gram.contacts import JobContact

_SYNCS_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What decides whether a file here may be replaced, and where a result goes if not."""

    top: Path  # the folder for the results
    submitted_at: float
    suffix: str  # for the name of a result whose own name is taken
    is_repeat: bool  # the results have been fetched before, so equal files are the job's own
    is_protected: Callable[[Path], bool] = field(default=lambda _: False)


class Journal:
    """The results that have arrived, so that a fetch that was cut does not bring them again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: dict[str, tuple[str, list[int] | None]] = {}
        file.seek(0)
        for line in file:
            with suppress(ValueError):  # a crash has torn the line
                key, place, stamp = json.loads(line)
                self._entries[key] = place, stamp

    def __len__(self) -> int:
        return len(self._entries)

    def note(self, key: str, place: Path, file: str | None = None) -> None:
        """Note a result's place. `file` is what is about to be renamed to that place."""
        self._entries[key] = str(place), _stamp(file) if file else None
        self._file.write(b"\n" + json.dumps([key, *self._entries[key]]).encode())
        self._file.flush()

    def place_of(self, key: str) -> Path | None:
        """Return where a result has gone, unless it has since been changed or removed."""
        place, stamp = self._entries.get(key, ("", None))
        with suppress(OSError):
            if place and (_stamp(place) == stamp or stamp is None):
                return Path(place)
        return None


@contextmanager
def open_journal(job: JobContact) -> Iterator[Journal]:
    """Wait until no other command is fetching the job's results, and keep others out."""
    with pending.arrivals_file(job).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield Journal(file)


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Arrivals:
    """Its methods raise `OSError`. A place is a path of the user's, and the site's parts below."""

    def __init__(self, journal: Journal, rules: Rules) -> None:
        self._journal, self._rules = journal, rules
        self.files: dict[str, Path] = {}  # where each has gone
        self.set_aside: list[str] = []  # a sentence for each that has got another name

    def has(self, name: str, chosen: Path, parts: list[str]) -> bool:
        """Return True if an earlier try has brought this file."""
        if place := self._journal.place_of(key := _key(name, chosen, parts)):
            self.files[key] = place
        return place is not None

    def make_folder(self, chosen: Path, parts: list[str]) -> Path:
        key = _key("", chosen, parts)
        if not (place := self._journal.place_of(key)):
            place = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
            if obstacle := self._obstacle(place, is_folder=True, is_chosen=not parts):
                place = self._aside(place, obstacle)
            place.mkdir(exist_ok=True)
            self._journal.note(key, place)
        return place

    def save(
        self,
        name: str,
        chosen: Path,
        parts: list[str],
        chunks: Iterable[bytes],
        *,
        is_program: bool = False,
        is_expendable: bool = False,
    ) -> None:
        """Write a file. One that `is_expendable` is dropped if its place is taken."""
        key = _key(name, chosen, parts)
        place = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
        if obstacle := self._obstacle(place, is_folder=False, is_chosen=not parts):
            place = self._aside(place, obstacle)

        def rename(partial: str, target: str) -> None:
            # The choice comes last, since the user may save the file while we download it.
            with pending.locked("arrivals"):
                if final := self._final_place(Path(partial), Path(target), is_expendable):
                    self._journal.note(key, final, partial)
                    os.replace(partial, final)
                    self.files[key] = final
                else:
                    os.unlink(partial)

        with whole_file(place, self._rules.suffix, rename=rename) as file:
            file.writelines(chunks)
            if is_program:
                make_executable(file)
        if not place.is_file():  # a pipe or a device has had it
            self._journal.note(key, place)

    def sync(self) -> None:
        """Get all on disk, since the site is about to delete its own copies."""
        files = set(self.files.values())
        folders = {
            folder
            for parent in {each.parent for each in files}
            for folder in (parent, *parent.parents)
            if folder == parent or folder.is_relative_to(self._rules.top)
        }
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_sync, [*filter(Path.is_file, files), *folders]))

    def _obstacle(self, place: Path, *, is_folder: bool, is_chosen: bool) -> str:
        """Say what keeps a result from a place, whenever that was last changed."""
        if not os.path.lexists(place):
            return ""
        if not is_chosen:
            if place.is_symlink():
                return "is a link here"
            if place.parent == self._rules.top and place.name.startswith("."):
                return "is a hidden file or folder here"
            if holds_key(place) or not (place.is_file() or place.is_dir()):
                return "is a private key or a special file here"
        if place.is_dir() != is_folder:
            return "is a folder here" if place.is_dir() else "is not a folder here"
        return ""

    def _final_place(self, partial: Path, target: Path, is_expendable: bool) -> Path | None:
        if not target.exists():
            return target
        if not (self._has_changed(target, partial) or self._rules.is_protected(target)):
            return target
        copies = target, Path(f"{target}.{self._rules.suffix}")
        if is_expendable or (self._rules.is_repeat and any(_same(partial, c) for c in copies)):
            return None
        reason = "has changed since the job was submitted" if self._rules.submitted_at else "exists"
        return self._aside(target, reason)

    def _has_changed(self, target: Path, partial: Path) -> bool:
        """Return True if the file has changed since the submission, by its own disk's clock."""
        before = time.time()
        os.utime(partial)
        now, after = partial.stat().st_ctime, time.time()
        ahead = max(0, now - after) + min(0, now - before + TICK_SECONDS)
        return target.stat().st_ctime - ahead > self._rules.submitted_at

    def _aside(self, place: Path, reason: str) -> Path:
        name = f"{place}.{self._rules.suffix}"
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        other = Path(next(each for each in names if not os.path.lexists(each)))
        self.set_aside.append(f"{place} {reason}, so the job's goes to {other.name}")
        return other


def _key(name: str, chosen: Path, parts: list[str]) -> str:
    return f"{name}\0{chosen.joinpath(*parts)}"


def _same(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def _sync(path: Path) -> None:
    with suppress(PermissionError):  # a folder may be writable, but not readable
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
