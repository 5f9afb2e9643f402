"""The interface of a URL scheme. docs/staging.md describes it for a site's own schemes."""

import errno
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gass.errors import TEMPORARY_ERRORS, TransferError
from gass.files import is_partial, partial_name, with_execute_bits
from gram.locations import Url, child_of, parent_of

if TYPE_CHECKING:
    from gass.access import StorageAccess

MAX_FILES = 250_000
NOT_A_FOLDER = "the path is a file, not a folder; remove the / at its end"

_ONE_READ_BYTES = 1 << 18


@dataclass(frozen=True, kw_only=True)
class Entry:
    """What a server reports about a file or folder."""

    size: int | None = None
    is_folder: bool = False
    is_executable: bool = False
    version: str = ""  # differs whenever the file has changed
    modified: float | None = None

    @property
    def _exact_version(self) -> str:
        """The version if it guarantees identical bytes, or else ""."""
        return self.version


@dataclass(frozen=True, kw_only=True)
class FileStat(Entry):
    """An `Entry` with the extra details that the built-in schemes report."""

    mode: int | None = None
    is_stream: bool = False  # a pipe or a device: its data cannot be read twice
    tick: float = 1.0  # two changes within this many seconds may have the same version
    is_unique: bool = False  # no other file has this version, under any URL
    is_weak: bool = False  # its bytes may differ under the same version, so it is never resumed
    is_link: bool = False  # a folder that a listing shows in place of a link to it

    @property
    def _exact_version(self) -> str:
        return "" if self.is_weak else self.version


@dataclass(frozen=True)
class OpenDownload:
    """An open download, whose chunks start at `offset`."""

    entry: Entry
    offset: int
    chunks: Iterator[bytes]


class Storage:
    """A connection to one server, used by one thread at a time and closed after any error.

    Errors are `OSError`s. After a `ConnectionError` or a `TimeoutError`, the transfer is retried on
    a new connection.
    """

    _access: "StorageAccess"

    @property
    def proxy(self) -> bytes | None:
        """The job's proxy, as in a proxy file."""
        return credential.to_pem() if (credential := self._access.credential()) else None

    def stat(self, url: Url) -> Entry:
        """Return the entry for a URL, or raise `FileNotFoundError`.

        A file with no version is neither resumed nor reused.
        """
        return Entry()

    def read(self, url: Url, offset: int) -> Iterable[bytes]:
        raise TransferError(f"{url.scheme} URLs cannot be read here")

    def write(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        """Write a file atomically. If `chunks` raises, leave the destination as it was."""
        raise TransferError(f"{url.scheme} URLs cannot be written here")

    def list(self, folder: Url) -> Mapping[str, Entry]:
        raise TransferError(f"{folder.scheme} folders cannot be listed here; name each file")

    def make_folder(self, folder: Url) -> None:
        """Make a folder, unless it exists. Raise `FileNotFoundError` to have its parent made."""

    def close(self) -> None:
        """Close the connection, if there is one."""

    @contextmanager
    def _download(self, url: Url, offset: int = 0, version: str = "") -> Iterator[OpenDownload]:
        """Open a download at `offset` if the file still has `version`, or else at its start."""
        entry = self.stat(url)
        if entry.is_folder:
            raise folder_error()
        offset = offset if can_resume(entry, offset, version) else 0

        def chunks() -> Iterator[bytes]:
            yield from self.read(url, offset)
            if (entry.size or 0) > _ONE_READ_BYTES and is_rewritten(entry, self.stat(url)):
                raise ConnectionError("the file changed while it was being read")

        with closing(chunks()) as opened:  # type: ignore[type-var]
            yield OpenDownload(entry, offset, opened)

    def _upload(self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int) -> None:
        self.write(url, chunks, entry)

    def _partial_size(self, url: Url) -> int:
        """Return how many bytes of an interrupted upload can be reused."""
        return 0

    def _partial(self, url: Url) -> Url:
        """Return the URL of an upload's partial file."""
        return url

    def _abandon(self, url: Url) -> None:
        """Remove an upload's partial file."""

    def _check_inside(self, url: Url, folder: Url) -> None:
        """Raise if a symbolic link takes `url` out of the folder."""


class FileSystem(Storage):
    """A storage that can rename and append, so a file is written under a temporary name."""

    _renames_in: Url | None = None  # the last folder in which renaming was found to be allowed

    def stat(self, url: Url) -> FileStat:
        raise NotImplementedError

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        """Write chunks from `offset` on. Set `mode`, if it is given, as early as possible."""
        raise NotImplementedError

    def _change_mode(self, url: Url, mode: int) -> None:
        """Set a file's mode. Ignore a refusal, since not all storage keeps modes."""
        raise NotImplementedError

    def _rename(self, old: Url, new: Url) -> None:
        """Rename a file, or raise `PermissionError` if the server forbids that."""
        raise NotImplementedError

    def _remove(self, url: Url) -> None:
        raise NotImplementedError

    def _resolved(self, url: Url) -> Url:
        return url

    def _folder_id(self, folder: Url) -> str:
        """Return a text that is the same for all paths that lead to this folder, or else ""."""
        return ""

    def _link_target(self, link: Url) -> FileStat | None:
        """Return the status of what a link leads to, or None if the link makes a loop."""
        status = self.stat(link)
        return None if status.is_folder and self._is_loop(link) else status

    def _is_loop(self, link: Url) -> bool:
        """Return True if a link leads to one of its own parent folders."""
        target, folder = self._folder_id(link), link
        while target and (parent := parent_of(folder)).path != folder.path:
            folder = parent
            with suppress(FileNotFoundError, PermissionError, TransferError):
                if self._folder_id(folder) == target:
                    return True
        return False

    def _upload(self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int) -> None:
        """Write a partial file and rename it. A file that is replaced keeps its mode."""
        old = self._visible_status(url)
        if old and old.is_folder:
            raise TransferError("the destination is a folder; end its name with / or name a file")
        if old and old.is_stream:
            self._put(url, chunks, 0, None)
            return
        partial = self._partial(url)
        if offset or self._may_rename(partial):
            self._store(partial, chunks, entry, offset, old.mode if old else None)
            self._rename(partial, self._resolved(url))
        elif old:
            raise TransferError(
                "the destination exists and cannot be replaced safely, since the server forbids"
                " renaming (permission denied); remove that file, or use another name"
            )
        else:
            self._store_without_renaming(url, chunks, entry)

    def _store(
        self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int, old_mode: int | None
    ) -> None:
        """Write a file, check its size and set its mode."""
        self._put(url, chunks, offset, None if old_mode is None else old_mode | stat.S_IWUSR)
        new = self._visible_status(url) or FileStat()
        if None not in (entry.size, new.size) and new.size != entry.size:
            if is_partial(url.name):  # The next attempt must not resume from this file.
                self._remove(url)
            raise ConnectionError(f"only {new.size} of {entry.size} bytes have arrived")
        if entry.is_executable or old_mode is not None:
            mode = self._mode_of(url, new) if old_mode is None else old_mode
            mode = with_execute_bits(mode) if entry.is_executable else mode
            if mode != new.mode:
                self._change_mode(url, mode)

    def _store_without_renaming(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        """Write a new file under its final name, and remove it again if that fails."""
        is_created = False

        def watched() -> Iterator[bytes]:
            nonlocal is_created
            is_created = True  # `_put` reads data only after the server has opened the file.
            yield from chunks

        try:
            self._store(url, watched(), entry, 0, None)
        except OSError as error:
            try:
                if is_created:
                    self.close()  # The removal needs a new connection.
                    self._remove(url)
            except OSError:
                raise TransferError(
                    f"{error.strerror or error}; an incomplete file may remain at the destination"
                    " and cannot be removed; ask the server's admin to remove it"
                ) from None
            raise

    def _may_rename(self, partial: Url) -> bool:
        """True if the server allows renames in the partial file's folder.

        This is tested before the file exists, since a drop box would not allow its removal either.
        """
        if parent_of(partial) != self._renames_in:
            try:
                self._rename(partial, partial)
            except PermissionError:
                return False
            except (FileNotFoundError, TransferError):
                pass
            self._renames_in = parent_of(partial)
        return True

    def _visible_status(self, url: Url) -> FileStat | None:
        """Return a file's status, or None if it is missing or the server will not show it."""
        with suppress(FileNotFoundError, PermissionError):
            return self.stat(url)
        return None

    def _mode_of(self, url: Url, status: FileStat) -> int:
        return 0o600 if status.mode is None else status.mode

    def _partial_size(self, url: Url) -> int:
        return (self._visible_status(self._partial(url)) or FileStat()).size or 0

    def _abandon(self, url: Url) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._remove(self._partial(url))

    def _partial(self, url: Url) -> Url:
        name = partial_name(url.path, self._access.writer)
        return child_of(parent_of(self._resolved(url)), name)


def skip_start(chunks: Iterable[bytes], count: int) -> Iterator[bytes]:
    """Yield the chunks without their first `count` bytes."""
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))


def can_resume(entry: Entry, offset: int, version: str) -> bool:
    return bool(version) and entry._exact_version == version and offset < (entry.size or 0)


def is_rewritten(before: Entry, after: Entry) -> bool:
    """True if a file has changed without growing. A file that grew counts as appended to."""
    return before.version != after.version and (after.size or 0) <= (before.size or 0)


def listed_status(look_up: Callable[[], FileStat | None]) -> FileStat | None:
    """Look up a name for a listing. Return None for what is left out, such as a broken link.

    A name that cannot be examined stays listed, so that only a copy which wants it fails.
    """
    try:
        status = look_up()
    except TEMPORARY_ERRORS:
        raise
    except OSError as error:
        return None if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) else FileStat()
    return None if status and status.is_stream else status


def folder_error() -> OSError:
    return IsADirectoryError(errno.EISDIR, "the path is a folder; name a file in it")


def too_many_files() -> OSError:
    return TransferError(f"there are more than {MAX_FILES:,} files; pack them in an archive")


def status_from(mode: int, size: int, modified: float, version: str, tick: float = 1.0) -> FileStat:
    is_file = stat.S_ISREG(mode)
    return FileStat(
        size=size if is_file else None,
        is_folder=stat.S_ISDIR(mode),
        is_executable=is_file and bool(mode & stat.S_IXUSR),
        version=version if is_file else "",
        modified=modified,
        mode=mode & 0o777,
        is_stream=not is_file and not stat.S_ISDIR(mode),
        tick=tick,
    )
