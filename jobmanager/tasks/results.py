"""Finding the files that a job has made, and sending them to its owner."""

import json
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gass.files import is_partial
from gass.http import CHUNK_BYTES
from gass.storage import MAX_DEPTH, MAX_FILES, too_many_files
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.locations import is_pattern, matches
from gram.results import EVERYTHING
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.disk import Entry
from jobmanager.workspace.failures import cause
from jobmanager.workspace.input_record import Inputs
from jobmanager.workspace.layout import Workspace


class Found(NamedTuple):
    """A file or folder among the results, or the reason why one cannot be sent."""

    name: str  # the name or pattern that has selected it
    path: str  # its path in the owner's folder
    source: Path
    entry: Entry | None = None
    error: str = ""
    is_missing: bool = False
    is_input: bool = False


class ResultFiles:
    """The files in a job's directory, less the inputs that the job has not changed.

    In its methods, `may_leave` says that a name or a link may lead out of that directory.
    """

    def __init__(self, space: Workspace) -> None:
        self._space, self._disk, self._inputs = space, space.disk, Inputs(space)
        self._directory = space.description.directory

    def default_names(self) -> Mapping[str, Path]:
        """Return the names to fetch if the owner gives none, each with its path."""
        space, named = self._space, self._space.description.results
        if space.own_directory and not named:
            return {EVERYTHING: self._directory}
        if named and not space.assignment.job.has_unsent_files:
            return named
        return {**named, **self.staged_out_names()}

    def staged_out_names(self) -> Mapping[str, Path]:
        sources = (each.source for each in self._space.description.stage_out)
        return {str(each): each for each in sources if isinstance(each, Path)}

    def made(self) -> Iterator[Path]:
        """Yield each file or link that the job has made or changed in a directory of its own.

        A folder that cannot be listed is yielded too, since it may hold such files.
        """
        for path, entry in self._own_tree():
            is_data = not entry or entry.is_file or stat.S_ISLNK(entry.mode)
            if is_data and not (entry and self._inputs.is_unchanged(path, entry)):
                yield path

    def count_others(self, selected: Iterable[Found]) -> int:
        """Count the files that the job has made, and that are not among those selected."""
        paths = {os.path.normpath(each.source) for each in selected if not each.error}
        return sum(os.path.normpath(each) not in paths for each in self.made())

    def remove_inputs(self) -> bool:
        """Remove unchanged inputs and empty folders. Return True if the directory is then gone."""
        for path, entry in self._own_tree():
            with suppress(OSError):
                if entry and entry.is_folder:
                    self._disk.remove_if_empty(path)
                elif entry and (_is_special(entry) or self._inputs.is_unchanged(path, entry)):
                    self._disk.remove(path)
        with suppress(OSError):
            return not self._space.own_directory or self._disk.remove_if_empty(self._directory)
        return False

    def _own_tree(self) -> Iterator[tuple[Path, Entry | None]]:
        return self._tree(self._directory, 0) if self._space.own_directory else iter(())

    def _tree(self, folder: Path, depth: int) -> Iterator[tuple[Path, Entry | None]]:
        """Yield each folder after its contents, and follow no link."""
        try:
            entries = self._listing(folder, depth)
        except FileNotFoundError:
            return
        except OSError:
            yield folder, None
            return
        for name, entry in entries.items():
            if entry.is_folder:
                yield from self._tree(folder / name, depth + 1)
            yield folder / name, entry

    def _listing(self, folder: Path, depth: int) -> dict[str, Entry]:
        if depth > MAX_DEPTH:
            raise OSError(f"it is more than {MAX_DEPTH} folders deep")
        return dict(sorted(self._disk.entries(folder).items()))

    def select(self, names: Iterable[str] | None, *, folders: bool = True) -> list[Found]:
        """List what the names stand for, in an order that is the same each time.

        Only a name that the job's request has may lead out of the job's directory.
        """
        requested, selected = self.default_names(), dict[tuple[str, str], Found]()
        for name in requested if names is None else names:
            source = requested.get(name, self._directory / name)
            may_leave = name in requested and source != self._directory
            for each in islice(self._named(name, source, may_leave, folders), MAX_FILES + 1):
                selected.setdefault((os.path.normpath(each.source), each.path), each)
            if len(selected) > MAX_FILES:
                raise GramError(
                    Code.STAGING_OUT, f"the results cannot be fetched: {too_many_files()}"
                )
        return list(selected.values())

    def _named(self, name: str, source: Path, may_leave: bool, folders: bool) -> Iterator[Found]:
        top = Found(name, "" if name.rstrip("/") in (".", "..", "~") else source.name, source)
        if not may_leave and not self._is_inside(source):
            yield top._replace(error="it is outside the job's directory")
        elif source == self._directory or top.path in ("", ".."):
            inner = self._contents(top._replace(path=""), may_leave, 0, folders=folders)
            yield from (each for each in inner if not (each.entry and each.entry.is_folder))
        elif entry := self._disk.entry(source):
            if entry.is_folder:
                yield from self._expanded(top, entry, may_leave, 0)
            elif entry.is_file:
                yield top._replace(entry=entry, is_input=self._inputs.is_unchanged(source, entry))
            else:
                yield top._replace(error="it is neither a file nor a folder")
        elif is_pattern(source.name):
            yield from self._matching(top, may_leave)
        else:
            yield top._replace(error="there is no such file", is_missing=True)

    def _matching(self, pattern: Found, may_leave: bool) -> Iterator[Found]:
        folder, entries = pattern.source.parent, {}
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                entries = self._listing(folder, 0)
        except OSError as error:
            yield pattern._replace(error=cause(error))
            return
        if not (names := [name for name in entries if matches(name, pattern.source.name)]):
            yield pattern._replace(error="nothing there matches it", is_missing=True)
        for name in names:
            found = Found(pattern.name, name, folder / name)
            yield from self._expanded(found, entries[name], may_leave, 0)

    def _contents(
        self, folder: Found, may_leave: bool, depth: int, *, folders: bool = True
    ) -> Iterator[Found]:
        try:
            entries = self._listing(folder.source, depth)
        except FileNotFoundError:
            return
        except OSError as error:
            yield folder._replace(error=cause(error))
            return
        for name, entry in entries.items():
            inner = Found(folder.name, os.path.join(folder.path, name), folder.source / name)
            yield from self._expanded(inner, entry, may_leave, depth + 1, folders=folders)

    def _expanded(
        self, found: Found, entry: Entry, may_leave: bool, depth: int, *, folders: bool = True
    ) -> Iterator[Found]:
        source = found.source
        if is_partial(source.name) or self._inputs.is_unchanged(source, entry):
            return
        target = self._target_of(source, may_leave) if stat.S_ISLNK(entry.mode) else entry
        if target and target.is_file:
            yield found._replace(entry=target)
        elif target and target.is_folder and folders:
            yield found._replace(entry=target)
            yield from self._contents(found, may_leave, depth)

    def _target_of(self, link: Path, may_leave: bool) -> Entry | None:
        """Return what a link leads to, or None if the link must not be followed."""
        with suppress(OSError):
            parent, real = self._disk.real_path(link.parent), self._disk.real_path(link)
            is_loop = parent.is_relative_to(real)
            if not is_loop and (may_leave or self._is_inside(link)):
                return self._disk.entry(link)
        return None

    def _is_inside(self, path: Path) -> bool:
        try:
            return self._disk.real_path(path).is_relative_to(self._disk.real_path(self._directory))
        except OSError:  # SFTP cannot resolve a path whose folder is missing
            return not self._disk.entry(path.parent)


def _is_special(entry: Entry) -> bool:
    """Return True for a pipe, a socket or a device, none of which holds data."""
    return not (entry.is_file or entry.is_folder or stat.S_ISLNK(entry.mode))


def send_results(
    link: Link, space: Workspace, *, names: list[str] | None, folders: bool, skip: int
) -> None:
    """Send a line of JSON with the totals, and then one for each entry, before its bytes.

    The owner has the first `skip` entries already, so their bytes are left out.
    """
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    files = ResultFiles(space)
    selected = files.select(names, folders=folders)
    sizes = [each.entry.size for each in selected if each.entry and each.entry.is_file]
    totals = {"files": len(sizes), "bytes": sum(sizes), "others": files.count_others(selected)}
    link.send(Outcome())
    pending = bytearray(_line(totals))  # small files go many to a piece
    for number, found in enumerate(selected):
        for chunk in _chunks_of(space, found, is_skipped=number < skip):
            pending += chunk
            if len(pending) >= CHUNK_BYTES:
                link.send_pieces([bytes(pending)])
                pending.clear()
    link.send_pieces([bytes(pending)])
    link.end_pieces()


def _chunks_of(space: Workspace, found: Found, *, is_skipped: bool) -> Iterator[bytes]:
    head: Json = {"name": found.name, "path": found.path}
    if not found.entry:
        kind = "missing" if found.is_missing else "error"
        yield _line(head | {"kind": kind, "error": found.error})
        return
    if found.entry.is_folder:
        yield _line(head | {"kind": "folder"})
        return
    if is_skipped:
        yield _line(head | {"kind": "skipped", "size": found.entry.size})
        return
    try:
        file = space.disk.reader(found.source)
    except OSError as error:
        yield _line(head | {"kind": "error", "error": cause(error)})
        return
    with closing(file):
        file.seek(0, os.SEEK_END)
        left, is_program = file.tell(), bool(found.entry.mode & stat.S_IXUSR)
        file.seek(0)
        details = {"kind": "file", "size": left, "executable": is_program, "input": found.is_input}
        yield _line(head | details)
        while left:
            if not (chunk := file.read(min(left, CHUNK_BYTES))):
                raise OSError(f"{found.source} has shrunk")  # the owner's command asks again
            left -= len(chunk)
            yield chunk


def _line(fields: Json) -> bytes:
    return json.dumps(fields).encode() + b"\n"
