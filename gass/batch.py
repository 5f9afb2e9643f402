"""From pairs that may name folders and patterns to single files, copied side by side."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from gass.copier import Copier, NoFile, Transfer
from gass.files import is_partial
from gass.retry_policy import Stopped
from gass.storage import MAX_DEPTH, MAX_FILES, Entry, TransferError, too_many_files
from gram.locations import Url, as_folder, child_of, is_folder, is_pattern, matches, parent_of
from rsl.errors import quoted

T = TypeVar("T")


class Failure(NamedTuple):
    transfer: Transfer
    error: OSError

    def __str__(self) -> str:
        cause = self.error.strerror or self.error
        return f"cannot copy {self.transfer.source} to {self.transfer.destination}: {cause}"


@dataclass(frozen=True)
class _Folder:
    pair: Transfer
    pattern: str = ""
    depth: int = 0


class Batch:
    def __init__(
        self,
        copier: Copier,
        copy: Callable[[Transfer], object] | None = None,
        *,
        keeps_going: bool = False,
        recurses: bool = True,
    ) -> None:
        """`copy` deals with one file, in place of the copier's own way."""
        self._copier, self._copy = copier, copy or copier.copy
        self._keeps_going, self._recurses = keeps_going, recurses
        self._failures: list[Failure] = []
        self._folders: list[_Folder] = []
        self._files: list[Transfer] = []
        self._sources: dict[Url, Url] = {}
        self._count = 0

    def run(self, pairs: Iterable[Transfer]) -> list[Failure]:
        """As if one after the other: a pair may read, or replace, what an earlier one wrote."""
        group: list[Transfer] = []
        read, written = _Region(), _Region()
        for pair in pairs:
            try:
                source, destination = _reach_of(pair)
            except TransferError as error:
                self._fail(pair, error)
                continue
            if source in written or destination in written or destination in read:
                self._run_together(group)
                group, read, written = [], _Region(), _Region()
            group.append(pair)
            read.add(source)
            written.add(destination)
        self._run_together(group)
        return self._failures

    def _fail(self, pair: Transfer, error: OSError) -> None:
        self._failures.append(Failure(pair, error.with_traceback(None)))
        if not self._keeps_going:
            self._copier.patience.stop.set()

    def _run_together(self, pairs: list[Transfer]) -> None:
        self._folders = [_Folder(pair) for pair in pairs if is_folder(pair.source)]
        singles = [pair for pair in pairs if not is_folder(pair.source)]
        into = {pair.destination: pair for pair in singles if is_folder(pair.destination)}
        self._each(list(into.values()), lambda pair: self._copier.make_folder(pair.destination))
        self._files = singles
        while self._folders or self._files:
            while self._folders:
                folders, self._folders = self._folders, []
                self._each(folders, self._open)
            files, self._files = list(filter(self._may_arrive, self._files)), []
            for each in files:
                self._copier.meter.note(_named(each).destination, 0, each.size)
            self._each(files, self._copy_or_expand)

    def _may_arrive(self, pair: Transfer) -> bool:
        """Only a pair that names the very file may replace what another has brought."""
        other = self._sources.setdefault(_named(pair).destination, pair.source)
        if pair.inside and other != pair.source:
            self._fail(pair, TransferError(f"{other} has that place already; rename one"))
        return other == pair.source or not pair.inside

    def _copy_or_expand(self, pair: Transfer) -> None:
        named = _named(pair)
        try:
            self._copy(named)
        except NoFile as error:
            may_be_several = not pair.checksum and not pair.inside
            if may_be_several and error.is_folder:
                self._folders.append(_Folder(named))
            elif may_be_several and is_pattern(pair.source.name):
                self._folders.append(_Folder(pair, pair.source.name))
            elif may_be_several and "*" in parent_of(pair.source).path:
                raise TransferError("only the last part of a path can be a pattern") from None
            else:
                raise
            self._copier.meter.drop(named.destination)

    def _open(self, folder: _Folder) -> None:
        pair = folder.pair
        source = parent_of(pair.source) if folder.pattern else as_folder(pair.source)
        destination, top = as_folder(pair.destination), pair.inside or as_folder(pair.destination)
        if folder.depth > MAX_DEPTH:
            raise TransferError(f"it is over {MAX_DEPTH} folders deep; is there a loop of links?")
        entries = self._copier.ask(source, lambda storage: storage.list(source))
        chosen = _chosen(entries, folder.pattern)
        self._count += len(chosen)
        if self._count > MAX_FILES:
            self._copier.patience.stop.set()
            raise too_many_files()
        if pair.inside:
            self._copier.ask(destination, lambda storage: storage._check_inside(destination, top))
        self._copier.make_folder(destination)
        for name, entry in chosen.items():
            ends = child_of(source, name), child_of(destination, name)
            inner = Transfer(*ends, None, entry.is_executable, entry.size, top)
            if not entry.is_folder:
                self._files.append(inner)
            elif self._recurses and as_folder(inner.source) != top:  # not the copy itself
                self._folders.append(_Folder(inner, depth=folder.depth + 1))

    def _each(self, items: Sequence[T], work: Callable[[T], object]) -> None:
        stop, remaining = self._copier.patience.stop, iter(items)
        surprises: list[BaseException] = []

        def run() -> None:
            for item in remaining:
                if stop.is_set():
                    return
                try:
                    with suppress(Stopped):
                        work(item)
                except OSError as error:
                    pair = item.pair if isinstance(item, _Folder) else item
                    assert isinstance(pair, Transfer)
                    self._fail(pair, error)
                except BaseException as error:  # noqa: BLE001 - raised again below
                    surprises.append(error)
                    stop.set()

        count = min(len(items), self._copier.storages.access.rules.transfers_at_once)
        threads = [threading.Thread(target=run, daemon=True) for _ in range(count - 1)]
        for thread in threads:
            thread.start()
        run()
        for thread in threads:
            thread.join()
        for surprise in surprises:
            raise surprise


def _named(pair: Transfer) -> Transfer:
    """A file that goes into a folder keeps its name."""
    if is_folder(pair.source) or not is_folder(pair.destination):
        return pair
    return replace(pair, destination=child_of(pair.destination, _safe(pair.source.name)))


def _chosen(entries: Mapping[str, Entry], pattern: str) -> dict[str, Entry]:
    chosen = {
        _safe(name): entry
        for name, entry in sorted(entries.items())
        if not is_partial(name) and (not pattern or matches(name, pattern))
    }
    if pattern and not chosen:
        raise TransferError(f"nothing there matches {quoted(pattern)}")
    return chosen


def _safe(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\0" in name:
        raise TransferError(f"{quoted(name)} cannot be the name of a file in a folder")
    return name


def _reach_of(pair: Transfer) -> tuple[Url, Url]:
    """The most that it may read and write."""
    if is_pattern(pair.source.name) and not is_folder(pair.source):
        return parent_of(pair.source), pair.destination
    return pair.source, _named(pair).destination


class _Region:
    """Files and folders. It has a place that is one of them, lies in one, or holds one."""

    def __init__(self) -> None:
        self._places: set[object] = set()
        self._folders: set[object] = set()

    def add(self, url: Url) -> None:
        self._folders.update(way := self._way_to(url))
        self._places.add(way[-1])

    def __contains__(self, url: Url) -> bool:
        way = self._way_to(url)
        return way[-1] in self._folders or not self._places.isdisjoint(way)

    @staticmethod
    def _way_to(url: Url) -> list[object]:
        parts = (url.scheme, url.host, url.port, *filter(None, url.path.split("/")))
        return [parts[:end] for end in range(3, len(parts) + 1)]
