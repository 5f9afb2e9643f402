"""Putting one job's results in place on this machine, without overwriting anybody's work."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from clients.jobs.private_keys import holds_key
from clients.results import pending
from clients.results.changes import CHANGED, are_equal, free_name, has_changed, has_moved, notice_of
from gass.files import make_executable, whole_file
from gram.contacts import JobContact

_SYNCS_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What decides whether a file here may be replaced, and where a result goes if not."""

    top: Path  # the folder for the results
    submitted_at: float
    suffix: str  # for the name of a result whose own name is taken
    drops_copies: bool  # a result is not saved a second time if its place holds the same bytes
    is_protected: Callable[[Path], bool]
    on_arrival: Callable[[Path], object]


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
        is_there = os.path.exists(place) and stamp in (None, _stamp(place))
        return Path(place) if is_there else None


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
    """The files of one fetch. Its methods raise `OSError`.

    They get a place as a path that the user has `chosen`, and the `parts` that the site adds.
    """

    def __init__(self, journal: Journal, rules: Rules) -> None:
        self._journal, self._rules, self.suffix = journal, rules, rules.suffix
        self._has_moved: dict[Path, bool] = {}
        self.places: dict[Path, Path] = {}  # where each file has gone, by its planned path
        self.set_aside: list[str] = []  # a sentence for each that has got another name

    def has(self, name: str, chosen: Path, parts: list[str]) -> bool:
        """Return True if an earlier try has brought this file."""
        if place := self._journal.place_of(_key(name, chosen, parts)):
            self.places[chosen.joinpath(*parts)] = place
        return place is not None

    def make_folder(self, chosen: Path, parts: list[str]) -> Path:
        key = _key("", chosen, parts)
        if not (place := self._journal.place_of(key)):
            place = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
            if obstacle := self._obstacle(place, chosen, is_folder=True):
                place = self._aside(place, obstacle)
            self._is_in_moved_folder(place)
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
        key, planned = _key(name, chosen, parts), chosen.joinpath(*parts)
        place = wanted = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
        if obstacle := self._obstacle(place, chosen, is_folder=False):
            place = free_name(wanted, self.suffix)
        self._is_in_moved_folder(place)

        def rename(partial: str, target: str) -> None:
            # The choice comes last, since the user may save the file while we download it.
            with pending.locked("arrivals"):
                if copy := self._copy_of(Path(partial), wanted):
                    os.unlink(partial)
                    self.places[planned] = copy
                elif final := self._final_place(Path(partial), Path(target), is_expendable):
                    if obstacle:
                        self.set_aside.append(notice_of(wanted, obstacle, final))
                    self._journal.note(key, final, partial)
                    self._rules.on_arrival(final)
                    os.replace(partial, final)
                    self.places[planned] = final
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
        files = set(self.places.values())
        folders = {
            folder
            for parent in {each.parent for each in files}
            for folder in (parent, *parent.parents)
            if folder == parent or folder.is_relative_to(self._rules.top)
        }
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_sync, [*filter(Path.is_file, files), *folders]))

    def _obstacle(self, place: Path, chosen: Path, *, is_folder: bool) -> str:
        """Say what keeps a result from a place, whenever that was last changed."""
        is_hidden = chosen == self._rules.top != place and place.name.startswith(".")
        if is_hidden and place.parent == Path.home():  # programs act on such files by themselves
            return "would be a hidden file or folder in your home folder"
        if not os.path.lexists(place):
            return ""
        if place != chosen:
            if place.is_symlink():
                return "is a link here"
            if is_hidden:
                return "is a hidden file or folder here"
            if holds_key(place) or not (place.is_file() or place.is_dir()):
                return "is a private key or a special file here"
        if place.is_dir() != is_folder:
            return "is a folder here" if place.is_dir() else "is not a folder here"
        return ""

    def _is_in_moved_folder(self, place: Path) -> bool:
        """A folder is looked at once, before our own files change its times."""
        if (folder := place.parent) not in self._has_moved:
            is_ours = folder.is_relative_to(self._rules.top) and folder.is_dir()
            self._has_moved[folder] = is_ours and (
                has_moved(folder, self._rules.submitted_at) or self._is_in_moved_folder(folder)
            )
        return self._has_moved[folder]

    def _final_place(self, partial: Path, target: Path, is_expendable: bool) -> Path | None:
        """Return None to drop the file."""
        rules = self._rules
        is_taken = target.exists() and (
            has_changed(target, rules.submitted_at, partial)
            or self._is_in_moved_folder(target)
            or rules.is_protected(target)
        )
        if not is_taken:
            return target
        if is_expendable:
            return None
        return self._aside(target, CHANGED if rules.submitted_at else "exists")

    def _copy_of(self, partial: Path, target: Path) -> Path | None:
        """Return a file that is here already, and makes this one needless."""
        places = [target, Path(f"{target}.{self.suffix}")] if self._rules.drops_copies else []
        return next((each for each in places if are_equal(partial, each)), None)

    def _aside(self, place: Path, reason: str) -> Path:
        self.set_aside.append(notice_of(place, reason, other := free_name(place, self.suffix)))
        return other


def _key(name: str, chosen: Path, parts: list[str]) -> str:
    return f"{name}\0{chosen.joinpath(*parts)}"


def _sync(path: Path) -> None:
    with suppress(PermissionError):  # a folder may be writable, but not readable
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
