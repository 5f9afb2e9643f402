"""The selection of a job's result files, and the action that sends them to its owner."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from adapters.directives import as_word
from gass.files import CHUNK_BYTES, MAX_DEPTH, is_partial
from gass.storage import MAX_FILES, too_many_files
from gram.errors import Code, GramError
from gram.locations import is_pattern, local_path, matches
from gram.results import EVERYTHING
from gram.script_outputs import as_file_pattern, result_name
from jobmanager.link import Link, json_line
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.disk import DiskEntry
from jobmanager.workspace.failures import cause
from jobmanager.workspace.input_record import InputRecord
from jobmanager.workspace.layout import Workspace

_READ_AHEAD_FILES = 64


class ResultItem(NamedTuple):
    """A file or folder among the results, or the reason why one cannot be sent."""

    name: str  # the name or pattern that has selected it
    path: str  # its path in the owner's folder
    source: Path
    entry: DiskEntry | None = None
    error: str = ""
    is_missing: bool = False
    is_input: bool = False
    may_leave: bool = False  # True if its name or a link may lead out of the job's directory
    depth: int = 0  # how many folders lie between it and what the name has selected

    @property
    def is_small_file(self) -> bool:
        return self.entry is not None and self.entry.is_file and self.entry.size <= CHUNK_BYTES


class ResultFiles:
    """The files in a job's directory, without the inputs that the job has not changed."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._disk = workspace, workspace.disk
        self._inputs = InputRecord(workspace)
        self._directory = workspace.description.directory

    def default_names(self) -> Mapping[str, Path]:
        """Return the names to fetch if the owner gives none, each with its path."""
        workspace, named = self._workspace, self._workspace.description.results
        named = {**named, **self._script_outputs()}
        if workspace.own_directory and not named:
            return {EVERYTHING: self._directory}
        if named and not workspace.job.has_unsent_files:
            return named
        return {**named, **self.staged_out_names()}

    def _script_outputs(self) -> dict[str, Path]:
        """Return the results that are a batch script's output files, with this job's id in them."""
        description = self._workspace.description
        known = {
            **self._workspace.output_fields,
            "u": self._workspace.host.user,
            "x": (description.resources.name and as_word(description.resources.name)) or "",
        }
        return {
            result_name(pattern): local_path(
                as_file_pattern(pattern, known), self._directory, self._workspace.home
            )
            for pattern in description.resources.script_outputs
            if result_name(pattern) in description.results
        }

    def staged_out_names(self) -> Mapping[str, Path]:
        sources = (pair.source for pair in self._workspace.description.stage_out)
        return {str(path): path for path in sources if isinstance(path, Path)}

    def new_files(self) -> Iterator[Path]:
        """Yield each file or link that the job has made or changed in a directory of its own.

        A folder that cannot be listed is yielded too, since it may hold such files.
        """
        for path, entry in self._own_tree():
            if not entry or not self._is_disposable(path, entry):
                yield path

    def count_others(self, selected: Iterable[ResultItem]) -> int:
        """Count the files that the job has made, and that are not among those selected."""
        paths = {os.path.normpath(item.source) for item in selected if not item.error}
        return sum(os.path.normpath(path) not in paths for path in self.new_files())

    def remove_inputs(self) -> bool:
        """Remove unchanged inputs and empty folders. Return True if the directory is then gone."""
        tree = [(path, entry) for path, entry in self._own_tree() if entry]
        disposable = [(path, entry) for path, entry in tree if self._is_disposable(path, entry)]
        self._disk.remove_each(
            files=[path for path, entry in disposable if not entry.is_folder],
            folders=[path for path, entry in disposable if entry.is_folder],
        )
        with suppress(OSError):
            return not self._workspace.own_directory or self._disk.remove_if_empty(self._directory)
        return False

    def fetched(
        self, names: Iterable[str] | None, *, folders: bool
    ) -> tuple[list[Path], list[Path]]:
        """Return the files that the names select in the job's own directory, and its folders."""
        selected = {item.source for item in self.select(names, folders=folders) if not item.error}
        tree = [(path, entry) for path, entry in self._own_tree() if entry]
        files = [path for path, entry in tree if path in selected and not entry.is_folder]
        return files, [*(path for path, entry in tree if entry.is_folder), self._directory]

    def _is_disposable(self, path: Path, entry: DiskEntry) -> bool:
        """True for an unchanged input, and for a folder, pipe, socket or device."""
        return not (entry.is_file or entry.is_link) or self._inputs.is_unchanged(path, entry)

    def _own_tree(self) -> Iterator[tuple[Path, DiskEntry | None]]:
        return self._tree(self._directory, 0) if self._workspace.own_directory else iter(())

    def _tree(self, folder: Path, depth: int) -> Iterator[tuple[Path, DiskEntry | None]]:
        """Yield each folder after its contents, and follow no link."""
        try:
            entries = self._listing(folder, depth)
        except OSError:
            yield folder, None
            return
        for name, entry in entries.items():
            if entry.is_folder:
                yield from self._tree(folder / name, depth + 1)
            yield folder / name, entry

    def _listing(self, folder: Path, depth: int) -> dict[str, DiskEntry]:
        """Return a folder's entries in order. A missing folder has none."""
        if depth > MAX_DEPTH:
            raise OSError(f"the folder is more than {MAX_DEPTH} folders deep")
        with suppress(FileNotFoundError):
            entries = dict(sorted(self._disk.entries(folder).items()))
            if self._workspace.own_directory:  # All of it is going to be listed.
                inner = (name for name, entry in entries.items() if entry.is_folder)
                self._disk.preload_folders(folder / name for name in inner)
            return entries
        return {}

    def select(self, names: Iterable[str] | None, *, folders: bool = True) -> list[ResultItem]:
        """List the files and folders that the names select, always in the same order.

        Only a name that the job's request has may lead out of the job's directory.
        """
        requested, selected = self.default_names(), dict[tuple[str, str], ResultItem]()
        for name in requested if names is None else names:
            source = requested.get(name, self._directory / name)
            may_leave = name in requested and source != self._directory
            path = "" if name.rstrip("/") in (".", "..", "~") else source.name
            top = ResultItem(name, path, source, may_leave=may_leave)
            for item in islice(self._select_name(top, folders), MAX_FILES + 1):
                selected.setdefault((os.path.normpath(item.source), item.path), item)
            if len(selected) > MAX_FILES:
                raise GramError(Code.STAGING_OUT, f"cannot fetch the results: {too_many_files()}")
        return list(selected.values())

    def _select_name(self, top: ResultItem, folders: bool) -> Iterator[ResultItem]:
        source = top.source
        if not top.may_leave and not self._is_inside(source):
            yield top._replace(error="the path is outside the job's directory")
        elif source == self._directory or top.path in ("", ".."):
            contents = self._select_contents(top._replace(path=""), folders)
            yield from (item for item in contents if not (item.entry and item.entry.is_folder))
        elif not (entry := self._disk.entry(source)):
            if is_pattern(source.name):
                yield from self._select_pattern(top)
            else:
                yield top._replace(error="the file was not found", is_missing=True)
        elif entry.is_folder:
            yield from self._select_entry(top, entry)
        elif entry.is_file:
            yield top._replace(entry=entry, is_input=self._inputs.is_unchanged(source, entry))
        else:
            yield top._replace(error="the path is neither a file nor a folder")

    def _select_pattern(self, pattern: ResultItem) -> Iterator[ResultItem]:
        folder, entries = pattern.source.parent, {}
        try:
            with suppress(NotADirectoryError):
                entries = self._listing(folder, 0)
        except OSError as error:
            yield pattern._replace(error=cause(error))
            return
        names = [name for name in entries if matches(name, pattern.source.name)]
        if not names:
            yield pattern._replace(error="no file matches the pattern", is_missing=True)
        for name in names:
            item = pattern._replace(path=name, source=folder / name)
            yield from self._select_entry(item, entries[name])

    def _select_contents(self, folder: ResultItem, folders: bool = True) -> Iterator[ResultItem]:
        try:
            entries = self._listing(folder.source, folder.depth)
        except OSError as error:
            yield folder._replace(error=cause(error))
            return
        for name, entry in entries.items():
            path = os.path.join(folder.path, name)
            item = folder._replace(path=path, source=folder.source / name, depth=folder.depth + 1)
            yield from self._select_entry(item, entry, folders)

    def _select_entry(
        self, item: ResultItem, entry: DiskEntry, folders: bool = True
    ) -> Iterator[ResultItem]:
        if is_partial(item.source.name) or self._inputs.is_unchanged(item.source, entry):
            return
        target = self._target_of(item.source, item.may_leave) if entry.is_link else entry
        if target and target.is_file:
            yield item._replace(entry=target)
        elif target and target.is_folder and folders:
            yield item._replace(entry=target)
            yield from self._select_contents(item)

    def _target_of(self, link: Path, may_leave: bool) -> DiskEntry | None:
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
        except OSError:  # SFTP cannot resolve a path whose folder is missing.
            return not self._disk.entry(path.parent)


def send_results(
    link: Link, workspace: Workspace, *, names: list[str] | None, folders: bool, skip: int
) -> None:
    """Send a line of JSON with the totals, and then one for each entry, before its bytes.

    The owner has the first `skip` entries already, so their bytes are left out.
    """
    if link.job.control.discard:
        raise GramError(Code.OUTPUT_NOT_KEPT, link.job.why_nothing_is_kept)
    with workspace.disk.cached():
        _send_selected(link, workspace, names, folders, skip)


def _send_selected(
    link: Link, workspace: Workspace, names: list[str] | None, folders: bool, skip: int
) -> None:
    files = ResultFiles(workspace)
    selected = files.select(names, folders=folders)
    sizes = [item.entry.size for item in selected if item.entry and item.entry.is_file]
    totals = {"files": len(sizes), "bytes": sum(sizes), "others": files.count_others(selected)}
    link.send(Outcome())
    send_chunks(link, chain([json_line(totals)], chunks_of(workspace, selected, skip)))


def send_chunks(link: Link, chunks: Iterable[bytes]) -> None:
    pending = bytearray()  # Many small files share one piece.
    for chunk in chunks:
        pending += chunk
        if len(pending) >= CHUNK_BYTES:
            link.send_pieces([bytes(pending)])
            pending.clear()
    link.send_pieces([bytes(pending)])
    link.end_pieces()


def chunks_of(workspace: Workspace, items: list[ResultItem], skip: int = 0) -> Iterator[bytes]:
    for number, item in enumerate(items):
        if number >= skip and (number - skip) % _READ_AHEAD_FILES == 0:
            upcoming = items[number : number + _READ_AHEAD_FILES]
            workspace.disk.preload_files(other.source for other in upcoming if other.is_small_file)
        yield from _chunks_of_item(workspace, item, is_skipped=number < skip)


def _chunks_of_item(workspace: Workspace, item: ResultItem, *, is_skipped: bool) -> Iterator[bytes]:
    """Yield the line of JSON that describes an item, and then the bytes if it is a file."""

    def header(kind: str, **details: object) -> bytes:
        return json_line({"name": item.name, "path": item.path, "kind": kind, **details})

    if not item.entry:
        yield header("missing" if item.is_missing else "error", error=item.error)
        return
    if item.entry.is_folder or is_skipped:
        yield header("folder") if item.entry.is_folder else header("skipped", size=item.entry.size)
        return
    try:
        file = workspace.disk.reader(item.source)
    except OSError as error:
        yield header("error", error=cause(error))
        return
    with file:
        file.seek(0, os.SEEK_END)
        remaining, is_program = file.tell(), bool(item.entry.mode & stat.S_IXUSR)
        file.seek(0)
        yield header("file", size=remaining, executable=is_program, input=item.is_input)
        while remaining:
            if not (chunk := file.read(min(remaining, CHUNK_BYTES))):
                raise OSError(f"{item.source} has shrunk")  # The client requests it again.
            remaining -= len(chunk)
            yield chunk
