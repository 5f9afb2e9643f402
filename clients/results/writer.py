"""The writing of one job's results on this machine, without overwriting anyone's work."""

import fcntl
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from clients.jobs.local_changes import (
    CHANGED,
    are_equal,
    free_name,
    has_changed,
    has_moved,
    notice_of,
    starts_with,
)
from clients.jobs.private_keys import holds_key
from clients.results import pending
from gass.files import atomic_write, make_executable

_MAX_PARALLEL_SYNCS = 8


class FetchJournal:
    """The results saved so far, so that a fetch that was interrupted need not repeat them."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._entries: dict[str, tuple[str, list[int] | None]] = {}
        self._saved: set[tuple[str, tuple[int, ...]]] = set()
        file.seek(0)
        for line in file:
            with suppress(ValueError):  # A crash may have cut the line short.
                key, place, stamp = json.loads(line)
                self._remember(key, place, stamp)

    def _remember(self, key: str, text: str, stamp: list[int] | None) -> None:
        self._entries[key] = text, stamp
        if stamp:
            self._saved.add((text, tuple(stamp)))

    def __len__(self) -> int:
        return len(self._entries)

    def record(self, key: str, place: Path, file: str | None = None) -> None:
        """Record a result's path. `file` is the temporary file that will be renamed to it."""
        self._append(key, str(place), _stamp(file) if file else None)

    def _append(self, key: str, text: str, stamp: list[int] | None) -> None:
        self._remember(key, text, stamp)
        self._file.write(b"\n" + json.dumps([key, *self._entries[key]]).encode())
        self._file.flush()

    def note(self, key: str) -> str | None:
        return self._entries[key][0] if key in self._entries else None

    def set_note(self, key: str, text: str) -> None:
        self._append(key, text, None)

    def has_saved(self, place: Path) -> bool:
        """True if the file at this path is a result, and has not changed since it was saved."""
        return place.is_file() and (str(place), tuple(_stamp(str(place)))) in self._saved

    def place_of(self, key: str) -> Path | None:
        """Return where a result was saved, unless it has since been changed or removed."""
        place, stamp = self._entries.get(key, ("", None))
        is_intact = os.path.exists(place) and stamp in (None, _stamp(place))
        return Path(place) if is_intact else None


@contextmanager
def open_journal(path: Path) -> Iterator[FetchJournal]:
    """Wait until no other command has the journal open, and keep others out."""
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield FetchJournal(file)


def _stamp(path: str) -> list[int]:
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@dataclass(kw_only=True)
class ResultWriter:
    """The writer of the files of one fetch. Its methods raise `OSError`.

    They take a destination in two pieces: the path that the user has `chosen`, and the `parts`
    below it that the site adds.
    """

    journal: FetchJournal
    top: Path  # the folder for the results
    submitted_at: float  # a local file that has changed since then is not replaced
    suffix: str  # for the name of a result whose own name is taken
    drops_copies: bool  # whether to skip a result if an identical file is already there
    is_protected: Callable[[Path], bool]
    on_arrival: Callable[[Path], object]
    places: dict[Path, Path] = field(default_factory=dict)  # each file's path, by its planned path
    rename_notices: list[str] = field(default_factory=list)  # about files saved under other names
    _synced: set[Path] = field(default_factory=set)
    _has_moved: dict[Path, bool] = field(default_factory=dict)

    def has(self, name: str, chosen: Path, parts: list[str]) -> bool:
        """True if an earlier attempt has saved this file."""
        if place := self.journal.place_of(_key(name, chosen, parts)):
            self.places[chosen.joinpath(*parts)] = place
        return place is not None

    def make_folder(self, chosen: Path, parts: list[str]) -> Path:
        key = _key("", chosen, parts)
        if not (place := self.journal.place_of(key)):
            place = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
            if conflict := self._conflict(place, chosen, is_folder=True):
                place = self._choose_other_name(place, conflict)
            self._is_in_moved_folder(place)
            place.mkdir(exist_ok=True)
            self.journal.record(key, place)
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
        may_extend: bool = False,
    ) -> None:
        """Write a file. With `is_expendable`, drop the file if another one has its path.

        With `may_extend`, it replaces any file whose content it starts with.
        """
        key, planned = _key(name, chosen, parts), chosen.joinpath(*parts)
        place = preferred = self.make_folder(chosen, parts[:-1]) / parts[-1] if parts else chosen
        if conflict := self._conflict(place, chosen, is_folder=False):
            place = free_name(preferred, self.suffix)
        self._is_in_moved_folder(place)

        def rename(partial: str, target: str) -> None:
            # The name is chosen last, because the user may edit the file during the download.
            with pending.locked("arrivals"):
                if may_extend and starts_with(Path(partial), Path(target)):
                    os.unlink(target)
                if copy := self._copy_of(Path(partial), preferred):
                    os.unlink(partial)
                    self.places[planned] = copy
                elif final := self._final_place(Path(partial), Path(target), is_expendable):
                    if conflict:
                        self.rename_notices.append(notice_of(preferred, conflict, final))
                    self.journal.record(key, final, partial)
                    self.on_arrival(final)
                    os.replace(partial, final)
                    self.places[planned] = final
                else:
                    os.unlink(partial)

        with atomic_write(place, self.suffix, rename=rename) as file:
            file.writelines(chunks)
            if is_program:
                make_executable(file)
        if not place.is_file():  # The data went to a pipe or a device.
            self.journal.record(key, place)

    def sync(self) -> None:
        """Sync all files to disk, because the site is about to delete its own copies."""
        files = set(self.places.values()) - self._synced
        self._synced |= files
        folders = {
            folder
            for parent in {file.parent for file in files}
            for folder in (parent, *parent.parents)
            if folder == parent or folder.is_relative_to(self.top)
        }
        paths = [*filter(Path.is_file, files), *folders]
        with ThreadPoolExecutor(_MAX_PARALLEL_SYNCS) as pool:
            run_all = pool.map if len(files) > 1 else map  # Threads cost more than one file does.
            list(run_all(_sync, paths))

    def _conflict(self, place: Path, chosen: Path, *, is_folder: bool) -> str:
        """Return why a result may not be saved at a path, whatever that path's age, or ""."""
        is_hidden = chosen == self.top != place and place.name.startswith(".")
        if is_hidden and place.parent == Path.home():  # Programs act on such files at startup.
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
        """True if a folder above the path has been moved since the job was submitted.

        Each folder is checked only once, before writing results changes its times.
        """
        folder = place.parent
        if folder not in self._has_moved:
            is_inside = folder.is_relative_to(self.top) and folder.is_dir()
            self._has_moved[folder] = is_inside and (
                has_moved(folder, self.submitted_at) or self._is_in_moved_folder(folder)
            )
        return self._has_moved[folder]

    def _final_place(self, partial: Path, target: Path, is_expendable: bool) -> Path | None:
        """Return the path to give a downloaded file, or None to drop the file."""
        is_taken = target.exists() and (
            has_changed(target, self.submitted_at, partial)
            or self._is_in_moved_folder(target)
            or self.is_protected(target)
        )
        if not is_taken:
            return target
        if is_expendable:
            return None
        return self._choose_other_name(target, CHANGED if self.submitted_at else "exists")

    def _copy_of(self, partial: Path, target: Path) -> Path | None:
        """Return an existing file with the same content, which makes the download unnecessary."""
        places = [target, Path(f"{target}.{self.suffix}")] if self.drops_copies else []
        return next((place for place in places if are_equal(partial, place)), None)

    def _choose_other_name(self, place: Path, reason: str) -> Path:
        other = free_name(place, self.suffix)
        self.rename_notices.append(notice_of(place, reason, other))
        return other


def _key(name: str, chosen: Path, parts: list[str]) -> str:
    return f"{name}\0{chosen.joinpath(*parts)}"


def _sync(path: Path) -> None:
    with suppress(PermissionError):  # A folder may be writable but not readable.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
