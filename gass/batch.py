"""A batch of transfers, whose folders and patterns are expanded and copied in parallel."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from gass.copier import Copier, SourceNotAFile, Transfer
from gass.errors import TransferError
from gass.files import MAX_DEPTH, is_partial
from gass.retry_policy import TransferStopped
from gass.storage import MAX_FILES, Entry, too_many_files
from gram.locations import (
    Url,
    as_folder,
    child_of,
    is_excluded,
    is_folder,
    is_pattern,
    matches,
    parent_of,
)
from rsl.errors import quoted


class TransferFailure(NamedTuple):
    """A transfer that failed, with its error."""

    transfer: Transfer
    error: OSError

    def __str__(self) -> str:
        cause = self.error.strerror or self.error
        return f"cannot copy {self.transfer.source} to {self.transfer.destination}: {cause}"


@dataclass(frozen=True)
class _FolderToList:
    """A source folder that has yet to be listed."""

    pair: Transfer
    pattern: str = ""
    path: tuple[str, ...] = ()  # the folders that lead to it from the source that was named


T = TypeVar("T", Transfer, _FolderToList)


@dataclass
class Batch:
    """A set of transfers. The first failure stops the others, unless `keeps_going` is set."""

    _copier: Copier
    _copy: Callable[[Transfer], object] | None = None  # copies each file in place of `Copier.copy`
    keeps_going: bool = False
    recurses: bool = True
    excluded: Sequence[str] = ()  # patterns for the files and folders that a listing leaves out
    _failures: list[TransferFailure] = field(default_factory=list)
    _folders: list[_FolderToList] = field(default_factory=list)
    _files: list[Transfer] = field(default_factory=list)
    _sources: dict[Url, Url] = field(default_factory=dict)
    _entry_count: int = 0

    def run(self, pairs: Iterable[Transfer]) -> list[TransferFailure]:
        """Copy all pairs, and return the failures.

        The result is as if they were copied in order: a pair may read or replace what an earlier
        one wrote.
        """
        group: list[Transfer] = []
        read, written = _UrlSet(), _UrlSet()
        for pair in pairs:
            try:
                source, destination = _extent_of(pair)
            except TransferError as error:
                self._fail(pair, error)
                continue
            if source in written or destination in written or destination in read:
                self._run_group(group)
                group, read, written = [], _UrlSet(), _UrlSet()
            group.append(pair)
            read.add(source)
            written.add(destination)
        self._run_group(group)
        return self._failures

    def _fail(self, pair: Transfer, error: OSError) -> None:
        self._failures.append(TransferFailure(pair, error.with_traceback(None)))
        if not self.keeps_going:
            self._copier.retry_policy.stop.set()

    def _run_group(self, pairs: list[Transfer]) -> None:
        """Copy pairs that do not depend on each other."""
        self._folders = [_FolderToList(pair) for pair in pairs if is_folder(pair.source)]
        self._files = [pair for pair in pairs if not is_folder(pair.source)]
        to_folders = {pair.destination: pair for pair in self._files if is_folder(pair.destination)}
        self._in_parallel(
            list(to_folders.values()), lambda pair: self._copier.make_folder(pair.destination)
        )
        while self._folders or self._files:
            while self._folders:
                folders, self._folders = self._folders, []
                self._in_parallel(folders, self._expand_folder)
            files, self._files = list(filter(self._claim_destination, self._files)), []
            for file in files:
                self._copier.meter.update(_with_file_name(file).destination, 0, file.size)
            self._in_parallel(files, self._copy_or_expand)

    def _claim_destination(self, pair: Transfer) -> bool:
        """True unless a file from a listing would replace one that came from another source.

        In that case the pair is recorded as failed.
        """
        other = self._sources.setdefault(_with_file_name(pair).destination, pair.source)
        if pair.inside and other != pair.source:
            self._fail(pair, TransferError(f"{other} has the same destination; rename one of them"))
        return other == pair.source or not pair.inside

    def _copy_or_expand(self, pair: Transfer) -> None:
        """Copy a file. If the source turns out to be a folder or a pattern, queue its listing."""
        named = _with_file_name(pair)
        try:
            (self._copy or self._copier.copy)(named)
        except SourceNotAFile as error:
            may_be_several = not pair.checksum and not pair.inside
            if may_be_several and error.is_folder:
                self._folders.append(_FolderToList(named))
            elif may_be_several and is_pattern(pair.source.name):
                self._folders.append(_FolderToList(pair, pair.source.name))
            elif may_be_several and "*" in parent_of(pair.source).path:
                raise TransferError("only the last part of a path can be a pattern") from None
            else:
                raise
            self._copier.meter.remove(named.destination)

    def _expand_folder(self, folder: _FolderToList) -> None:
        """List a source folder, make its destination, and queue the files and folders in it."""
        pair = folder.pair
        source = parent_of(pair.source) if folder.pattern else as_folder(pair.source)
        destination, top = as_folder(pair.destination), pair.inside or as_folder(pair.destination)
        selected = _list_folder(self._copier, source, folder.path, folder.pattern, self.excluded)
        self._entry_count += len(selected)
        if self._entry_count > MAX_FILES:
            self._copier.retry_policy.stop.set()
            raise too_many_files()
        if pair.inside:
            self._copier.call(destination, lambda storage: storage._check_inside(destination, top))
        self._copier.make_folder(destination)
        for name, entry in selected.items():
            urls = child_of(source, name), child_of(destination, name)
            child = Transfer(*urls, None, entry.is_executable, entry.size, top)
            if not entry.is_folder:
                self._files.append(child)
            elif self.recurses and as_folder(child.source) != top:  # Skip the copy itself.
                self._folders.append(_FolderToList(child, path=(*folder.path, name)))

    def _in_parallel(self, items: Sequence[T], work: Callable[[T], object]) -> None:
        """Call `work` for each item on several threads, and record each `OSError` as a failure."""
        stop, remaining = self._copier.retry_policy.stop, iter(items)
        unexpected_errors: list[BaseException] = []

        def run() -> None:
            for item in remaining:
                if stop.is_set():
                    return
                try:
                    with suppress(TransferStopped):
                        work(item)
                except OSError as error:
                    self._fail(item.pair if isinstance(item, _FolderToList) else item, error)
                except BaseException as error:  # noqa: BLE001 - raised again below
                    unexpected_errors.append(error)
                    stop.set()

        count = min(len(items), self._copier.storages.access.rules.transfers_at_once)
        threads = [threading.Thread(target=run, daemon=True) for _ in range(count - 1)]
        for thread in threads:
            thread.start()
        run()
        for thread in threads:
            thread.join()
        for unexpected in unexpected_errors:
            raise unexpected


def _with_file_name(pair: Transfer) -> Transfer:
    """Return the pair with the file's name added, if its destination is a folder."""
    if is_folder(pair.source) or not is_folder(pair.destination):
        return pair
    return replace(pair, destination=child_of(pair.destination, _checked_name(pair.source.name)))


def list_tree(copier: Copier, top: Url, excluded: Sequence[str]) -> dict[str, Entry]:
    """Return all that a copy of a folder would hold, by relative path. Raises `OSError`."""
    tree: dict[str, Entry] = {}
    folders: list[tuple[str, ...]] = [()]
    for path in folders:
        source = as_folder(child_of(top, "/".join(path)))
        for name, entry in _list_folder(copier, source, path, "", excluded).items():
            tree["/".join((*path, name))] = entry
            folders += [(*path, name)] if entry.is_folder else []
        if len(tree) > MAX_FILES:
            raise too_many_files()
    return tree


def _list_folder(
    copier: Copier, source: Url, path: tuple[str, ...], pattern: str, excluded: Sequence[str]
) -> dict[str, Entry]:
    """Return the entries that match the pattern, or all if it is "", without partial files."""
    if len(path) > MAX_DEPTH:
        raise TransferError(f"the source is over {MAX_DEPTH} folders deep; check its links")
    entries = copier.call(source, lambda storage: storage.list(source))
    selected = {
        _checked_name(name): entry
        for name, entry in sorted(entries.items())
        if not is_partial(name) and (not pattern or matches(name, pattern))
    }
    if pattern and not selected:
        raise TransferError(f"no file in the folder matches {quoted(pattern)}")
    return {
        name: entry
        for name, entry in selected.items()
        if not is_excluded((*path, name), excluded, is_folder=entry.is_folder)
    }


def _checked_name(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise TransferError(f"{quoted(name)} is an invalid file name")
    return name


def _extent_of(pair: Transfer) -> tuple[Url, Url]:
    """Return the URLs that cover all that a pair may read and write."""
    if is_pattern(pair.source.name) and not is_folder(pair.source):
        return parent_of(pair.source), pair.destination
    return pair.source, _with_file_name(pair).destination


class _UrlSet:
    """A set of files and folders. A URL is `in` it if it equals, is inside or contains one."""

    def __init__(self) -> None:
        self._members: set[object] = set()
        self._folders: set[object] = set()

    def add(self, url: Url) -> None:
        prefixes = self._prefixes_of(url)
        self._folders.update(prefixes)
        self._members.add(prefixes[-1])

    def __contains__(self, url: Url) -> bool:
        prefixes = self._prefixes_of(url)
        return prefixes[-1] in self._folders or not self._members.isdisjoint(prefixes)

    @staticmethod
    def _prefixes_of(url: Url) -> list[object]:
        parts = (url.scheme, url.host, url.port, *filter(None, url.path.split("/")))
        return [parts[:end] for end in range(3, len(parts) + 1)]
