"""Copying one file between any two storages: resumed, checked, and whole or not at all."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

from gass.journal import Journal, Step
from gass.local import STDOUT
from gass.meter import Meter
from gass.retry_policy import Effort, Patience, Stopped
from gass.storage import (
    CannotResume,
    Download,
    Entry,
    Status,
    Storage,
    TransferError,
    exact_version,
)
from gass.storages import Storages
from gram.checksums import Checksum, Digest, new_digest
from gram.locations import Url, is_console, parent_of, spelt_out

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Transfer:
    source: Url
    destination: Url
    checksum: Checksum | None = None
    is_executable: bool = False  # if not, the source may still say that it is
    size: int | None = None  # as a listing gave it
    inside: Url | None = None  # the folder that a listing has put it in

    @property
    def origin(self) -> str:
        """A copy that was made without the checksum is not this one."""
        return f"{spelt_out(self.source)} {self.checksum or ''}"


class NoFile(OSError):
    """The source is missing or is a folder. Its name may mean several files."""

    def __init__(self, error: OSError) -> None:
        super().__init__(*error.args)
        self.is_folder = isinstance(error, IsADirectoryError)


@dataclass(frozen=True)
class Copier:
    """Its methods raise `OSError`, once trying again has been given up."""

    storages: Storages
    patience: Patience
    journal: Journal = field(default_factory=Journal)
    meter: Meter = field(default_factory=Meter)

    def ask(self, url: Url, question: Callable[[Storage], T]) -> T:
        def once(_: Effort) -> T:
            with self.storages.use(url) as storage:
                return question(storage)

        return self.patience.persist(once, self.meter, url)

    def make_folder(self, folder: Url) -> None:
        try:
            self.ask(folder, lambda storage: storage.make_folder(folder))
        except FileNotFoundError:
            if (parent := parent_of(folder)).path == folder.path:
                raise
            self.make_folder(parent)
            self.ask(folder, lambda storage: storage.make_folder(folder))

    def checksum(self, url: Url, algorithm: str) -> Checksum:
        return self.ask(url, lambda storage: Checksum.of(algorithm, storage.read(url, 0)))

    def copy(self, transfer: Transfer, counted_as: Url | None = None) -> Entry:
        """Returns what the source was when it was read."""
        ends, share = (transfer.source, transfer.destination), counted_as or transfer.destination
        try:
            return self.patience.persist(
                lambda effort: _Try(self, transfer, effort, share).run(), self.meter, *ends
            )
        except OSError:
            if (
                step := self.journal.step(transfer.origin, transfer.destination)
            ) and not step.is_done:
                self.abandon(transfer.destination)
            raise

    def abandon(self, destination: Url) -> None:
        """Remove what an unfinished copy has left, if its server will have that now."""
        with suppress(OSError), self.storages.use(destination) as storage:
            storage._abandon(destination)
        self.journal.forget(destination)


@dataclass
class _Try:
    copier: Copier
    transfer: Transfer
    effort: Effort
    share: Url
    position: int = 0

    def run(self) -> Entry:
        copier, destination = self.copier, self.transfer.destination
        step = copier.journal.step(self.transfer.origin, destination)
        if not (entry := self._as_copied(step) if step and step.is_done else None):
            try:
                entry = self._connect_and_copy(step)
            except CannotResume:
                entry = self._connect_and_copy(Step(self.transfer.origin, "", is_done=False))
            copier.journal.note(self.transfer.origin, destination, entry.version, is_done=True)
        copier.meter.note(self.share, entry.size or self.position, None, is_done=True)
        return entry

    def _as_copied(self, step: Step) -> Entry | None:
        """The source, if an earlier manager has done the work."""
        storages, transfer = self.copier.storages, self.transfer
        with suppress(FileNotFoundError):
            with storages.use(transfer.source) as reader:
                entry = reader.stat(transfer.source)
            with suppress(PermissionError), storages.use(transfer.destination) as writer:
                if writer.stat(transfer.destination).size not in (None, entry.size):
                    return None
            return entry if step.version and entry.version == step.version else None
        return None

    def _connect_and_copy(self, step: Step | None) -> Entry:
        use, transfer = self.copier.storages.use, self.transfer
        with use(transfer.source) as reader, use(transfer.destination) as writer:
            return self._copy(reader, writer, step)

    def _copy(self, reader: Storage, writer: Storage, step: Step | None) -> Entry:
        source, destination = self.transfer.source, self.transfer.destination
        if self.transfer.inside:
            writer._check_inside(destination, self.transfer.inside)
        version = step.version if step and not step.is_done else ""
        kept, is_open = writer._kept(destination) if version else 0, False
        try:
            with reader._download(source, kept, version) as download:
                entry = download.entry
                is_stream = isinstance(entry, Status) and entry.is_stream
                self.effort.is_repeatable = not (is_stream or _cannot_be_rewritten(destination))
                if step and not step.is_done and not download.offset:
                    writer._abandon(destination)  # before the journal could vouch for it
                self.copier.journal.note(
                    self.transfer.origin, destination, exact_version(entry), is_done=False
                )
                chunks = self._checked(download)
                first = next(chunks, b"")  # an empty file is refused before it is made
                is_open = True
                wanted = replace(
                    entry, is_executable=entry.is_executable or self.transfer.is_executable
                )
                writer._upload(
                    destination, chain([first] * bool(first), chunks), wanted, download.offset
                )
                return entry
        except (FileNotFoundError, IsADirectoryError) as error:
            if not is_open:
                raise NoFile(error) from None
            if isinstance(error, FileNotFoundError):
                cure = "make it, or end the destination with / to have it made"
                raise TransferError(
                    f"there is no folder {parent_of(destination)}; {cure}"
                ) from None
            raise

    def _checked(self, download: Download) -> Iterator[bytes]:
        """It raises before a file that is wrong could pass for whole, so its end is held back."""
        size, self.position, last = download.entry.size, download.offset, b""
        digest = self._digest_so_far(download.offset)
        for chunk in download.chunks:
            if self.copier.patience.stop.is_set():
                raise Stopped("it was stopped")
            self.position += len(chunk)
            if size is not None and self.position > size:
                raise self._afresh(ConnectionError("the file grew while it was being read"))
            if digest:
                digest.update(chunk)
            self.effort.reach(self.position)
            self.copier.meter.note(self.share, self.position, size or self.transfer.size)
            if self.position == size:
                last += chunk
            else:
                yield chunk
        if self.position < (least := (self.transfer.size or 0) if size is None else size):
            raise ConnectionError(
                f"the transfer was cut short, at {self.position} of {least} bytes"
            )
        self._verify(digest, download)
        yield from [last] * bool(last)

    def _digest_so_far(self, offset: int) -> Digest | None:
        if not (checksum := self.transfer.checksum):
            return None
        digest, destination = new_digest(checksum.algorithm), self.transfer.destination
        if offset:
            near = self.transfer.source if destination.host else destination
            with self.copier.storages.use(near) as storage:
                for chunk in storage.read(
                    near if near is not destination else storage._partial(near), 0
                ):
                    digest.update(chunk[:offset])
                    if not (offset := max(0, offset - len(chunk))) and not near.host:
                        break  # a server's connection must be read to its end
        return digest

    def _verify(self, digest: Digest | None, download: Download) -> None:
        wanted = self.transfer.checksum
        if digest and wanted and (found := digest.hexdigest()) != wanted.value:
            words = f"its {wanted.algorithm} is {found}, not {wanted.value}"
            if download.offset:
                raise self._afresh(ConnectionError(words))
            raise TransferError(f"{words}; correct the checksum, or the file")

    def _afresh(self, error: OSError) -> OSError:
        self.copier.journal.note(self.transfer.origin, self.transfer.destination, "", is_done=False)
        return error


def _cannot_be_rewritten(url: Url) -> bool:
    return is_console(url) or (not url.host and url.path == STDOUT)
