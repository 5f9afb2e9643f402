"""The copy of one file between any two storages. It is resumable, verified and atomic."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TypeVar

from gass.errors import CannotResume, TransferError
from gass.journal import CopyStep, TransferJournal
from gass.meter import ProgressMeter
from gass.retry_policy import RetryPolicy, RetryState, TransferStopped
from gass.schemes.local import STDOUT
from gass.storage import Entry, FileStat, OpenDownload, Storage
from gass.storage_pool import StoragePool
from gram.checksums import Checksum, Digest, new_digest
from gram.locations import Url, is_console, parent_of, unmasked_text

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Transfer:
    """A source and a destination, with what is known about the file."""

    source: Url
    destination: Url
    checksum: Checksum | None = None
    is_executable: bool = False  # True makes the copy executable even if the source is not
    size: int | None = None  # the size in the folder's listing
    inside: Url | None = None  # for a file from a listing, the folder that it must not leave

    @property
    def origin(self) -> str:
        """The source's key in the journal. A copy made without the checksum has another key."""
        return f"{unmasked_text(self.source)} {self.checksum or ''}"


class SourceNotAFile(OSError):
    """The source is missing or is a folder. Its name may be a pattern for several files."""

    def __init__(self, error: OSError) -> None:
        super().__init__(*error.args)
        self.is_folder = isinstance(error, IsADirectoryError)


@dataclass(frozen=True)
class Copier:
    """The copier of single files. Its methods retry, and raise `OSError` when they give up."""

    storages: StoragePool
    retry_policy: RetryPolicy
    journal: TransferJournal = field(default_factory=TransferJournal)
    meter: ProgressMeter = field(default_factory=ProgressMeter)

    def call(self, url: Url, operation: Callable[[Storage], T]) -> T:
        """Call `operation` with a connection to the URL's storage, and retry temporary errors."""

        def try_once(_: RetryState) -> T:
            with self.storages.use(url) as storage:
                return operation(storage)

        return self.retry_policy.run(try_once, self.meter, url)

    def make_folder(self, folder: Url) -> None:
        try:
            self.call(folder, lambda storage: storage.make_folder(folder))
        except FileNotFoundError:
            if parent_of(folder).path == folder.path:
                raise
            self.make_folder(parent_of(folder))
            self.call(folder, lambda storage: storage.make_folder(folder))

    def stat(self, url: Url) -> Entry:
        return self.call(url, lambda storage: storage.stat(url))

    def checksum(self, url: Url, algorithm: str) -> Checksum:
        return self.call(url, lambda storage: Checksum.of(algorithm, storage.read(url, 0)))

    def copy(self, transfer: Transfer, counted_as: Url | None = None) -> Entry:
        """Copy a file, and return the source's entry as it was when it was read.

        The meter counts the file under the URL `counted_as`, by default its destination.
        """
        urls, key = ((transfer.source, transfer.destination), counted_as or transfer.destination)
        try:
            return self.retry_policy.run(
                lambda state: _CopyAttempt(self, transfer, state, key).run(), self.meter, *urls
            )
        except OSError:
            step = self.journal.step(transfer.origin, transfer.destination)
            if step and not step.is_done:
                self.abandon(transfer.destination)
            raise

    def abandon(self, destination: Url) -> None:
        """Remove the partial file of an unfinished copy, if its server allows that now."""
        with suppress(OSError), self.storages.use(destination) as storage:
            storage._abandon(destination)
        self.journal.record(destination, None)


@dataclass
class _CopyAttempt:
    """One attempt to copy a file."""

    copier: Copier
    transfer: Transfer
    state: RetryState
    key: Url  # under which the meter counts the file
    position: int = 0

    def run(self) -> Entry:
        step = self.copier.journal.step(self.transfer.origin, self.transfer.destination)
        entry = self._already_copied(step) if step and step.is_done else None
        if not entry:
            try:
                entry = self._connect_and_copy(step)
            except CannotResume:
                entry = self._connect_and_copy(CopyStep(self.transfer.origin, "", is_done=False))
            self._record(entry.version, is_done=True)
        self.copier.meter.update(self.key, entry.size or self.position, None, is_done=True)
        return entry

    def _already_copied(self, step: CopyStep) -> Entry | None:
        """Return the source's entry if an earlier manager has copied this version, or else None."""
        storages, transfer = self.copier.storages, self.transfer
        with suppress(FileNotFoundError):
            with storages.use(transfer.source) as reader:
                entry = reader.stat(transfer.source)
            with suppress(PermissionError), storages.use(transfer.destination) as writer:
                if writer.stat(transfer.destination).size not in (None, entry.size):
                    return None
            return entry if step.version and entry.version == step.version else None
        return None

    def _connect_and_copy(self, step: CopyStep | None) -> Entry:
        use, transfer = self.copier.storages.use, self.transfer
        with use(transfer.source) as reader, use(transfer.destination) as writer:
            return self._copy(reader, writer, step)

    def _copy(self, reader: Storage, writer: Storage, step: CopyStep | None) -> Entry:
        """Copy the data. Resume a partial file if the source still has the journal's version."""
        source, destination = self.transfer.source, self.transfer.destination
        if self.transfer.inside:
            writer._check_inside(destination, self.transfer.inside)
        version = step.version if step and not step.is_done else ""
        partial_size, is_source_open = writer._partial_size(destination) if version else 0, False
        try:
            with reader._download(source, partial_size, version) as download:
                entry = download.entry
                is_stream = isinstance(entry, FileStat) and entry.is_stream
                is_stdout = not destination.host and destination.path == STDOUT
                self.state.is_repeatable = not (is_stream or is_stdout or is_console(destination))
                if step and not step.is_done and not download.offset:
                    writer._abandon(destination)  # Remove old data before the journal is updated.
                self._record(entry._exact_version)
                chunks = self._verified_chunks(download)
                first = next(chunks, b"")  # A failure here leaves no empty destination file.
                is_source_open = True
                new_entry = replace(
                    entry, is_executable=entry.is_executable or self.transfer.is_executable
                )
                chunks = chain([first] if first else [], chunks)
                writer._upload(destination, chunks, new_entry, download.offset)
                return entry
        except (FileNotFoundError, IsADirectoryError) as error:
            if not is_source_open:
                raise SourceNotAFile(error) from None
            if isinstance(error, FileNotFoundError):
                raise TransferError(
                    f"the folder {parent_of(destination)} was not found; "
                    "make it, or end the destination with / to have it made"
                ) from None
            raise

    def _verified_chunks(self, download: OpenDownload) -> Iterator[bytes]:
        """Yield the download's chunks, and check its size and checksum.

        The last chunk waits for the checks, so that a wrong file never looks complete.
        """
        size, self.position, last = download.entry.size, download.offset, b""
        digest = self._digest_so_far(download.offset)
        for chunk in download.chunks:
            if self.copier.retry_policy.stop.is_set():
                raise TransferStopped("the transfer was stopped")
            self.position += len(chunk)
            if size is not None and self.position > size:
                self._record("")
                raise ConnectionError("the file grew while it was being read")
            if digest:
                digest.update(chunk)
            self.state.record_progress(self.position)
            self.copier.meter.update(self.key, self.position, size or self.transfer.size)
            if self.position == size:
                last += chunk
            else:
                yield chunk
        size = (self.transfer.size or 0) if size is None else size
        if self.position < size:
            raise ConnectionError(f"the transfer was cut short, at {self.position} of {size} bytes")
        self._verify(digest, download)
        yield from [last] if last else []

    def _digest_so_far(self, offset: int) -> Digest | None:
        """Return a digest of the first `offset` bytes, or None if no checksum is required."""
        if not (checksum := self.transfer.checksum):
            return None
        digest, destination = new_digest(checksum.algorithm), self.transfer.destination
        if offset:
            url = self.transfer.source if destination.host else destination
            with self.copier.storages.use(url) as storage:
                for chunk in storage.read(storage._partial(url) if url is destination else url, 0):
                    digest.update(chunk[:offset])
                    offset = max(0, offset - len(chunk))
                    if not offset and not url.host:
                        break  # Only a local file can be left before its end.
        return digest

    def _verify(self, digest: Digest | None, download: OpenDownload) -> None:
        expected = self.transfer.checksum
        if digest and expected and digest.hexdigest() != expected.value:
            cause = f"the file's {expected.algorithm} is {digest.hexdigest()}, not {expected.value}"
            if download.offset:
                self._record("")
                raise ConnectionError(cause)
            raise TransferError(f"{cause}; correct the checksum, or the file")

    def _record(self, version: str, *, is_done: bool = False) -> None:
        """Write a step to the journal. With no version, the next attempt cannot resume."""
        step = CopyStep(self.transfer.origin, version, is_done)
        self.copier.journal.record(self.transfer.destination, step)
