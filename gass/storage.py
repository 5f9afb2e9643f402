"""What a URL scheme must be able to do. docs/staging.md is the contract for a site's own."""

import errno
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gass.files import is_partial, partial_name, with_execute_bits
from gram.locations import Url, child_of, parent_of

if TYPE_CHECKING:
    from gass.access import Access

MAX_FILES = 250_000
MAX_DEPTH = 64

_ONE_READ_BYTES = 1 << 18


class TransferError(OSError):
    """A fault that another try would not cure. Those that pass are `PASSING`."""


class CannotResume(TransferError):
    """The server refuses to continue a file from the middle, so the copy must start again."""


class TryLater(ConnectionError):
    """The server has said how long to wait before the next try."""

    def __init__(self, words: str, seconds: float) -> None:
        super().__init__(words)
        self.seconds = seconds


PASSING = (ConnectionError, TimeoutError)


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A file or folder, as far as its server tells."""

    size: int | None = None
    is_folder: bool = False
    is_executable: bool = False
    version: str = ""  # differs whenever the file has changed
    modified: float | None = None


@dataclass(frozen=True, kw_only=True)
class Status(Entry):
    """The more that our own schemes can tell."""

    mode: int | None = None
    is_stream: bool = False  # a pipe or a device: what has passed cannot be had again
    tick: float = 1.0  # two changes within so many seconds may give one version
    is_unique: bool = False  # no other file has this version, under whatever URL
    is_weak: bool = False  # its bytes may differ under the same version, so it is never resumed
    is_link: bool = False  # a folder that a listing shows in place of a link to it


@dataclass(frozen=True)
class Download:
    entry: Entry
    offset: int
    chunks: Iterator[bytes]


class Storage:
    """A connection to one server, used by one thread at a time and closed after any fault.

    Faults are `OSError`s. After a `ConnectionError` or a `TimeoutError`, another is tried.
    """

    _access: "Access"

    @property
    def proxy(self) -> bytes | None:
        """The job's proxy, as in a proxy file."""
        return credential.to_pem() if (credential := self._access.credential()) else None

    def stat(self, url: Url) -> Entry:
        """Raises `FileNotFoundError`. With no version, a file is neither resumed nor reused."""
        return Entry()

    def read(self, url: Url, offset: int) -> Iterable[bytes]:
        raise TransferError(f"{url.scheme} URLs cannot be read here")

    def write(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        """It must appear only when whole: if `chunks` raises, leave things as they were."""
        raise TransferError(f"{url.scheme} URLs cannot be written here")

    def list(self, folder: Url) -> Mapping[str, Entry]:
        raise TransferError(f"{folder.scheme} folders cannot be listed here; name each file")

    def make_folder(self, folder: Url) -> None:
        """It may be there already. `FileNotFoundError` asks for its parent to be made first."""

    def close(self) -> None:
        pass

    @contextmanager
    def _download(self, url: Url, offset: int = 0, version: str = "") -> Iterator[Download]:
        """From `offset` if the file still has that version, and else from its start."""
        if (entry := self.stat(url)).is_folder:
            raise a_folder()
        offset = offset if can_resume(entry, offset, version) else 0

        def chunks() -> Iterator[bytes]:
            yield from self.read(url, offset)
            if (entry.size or 0) > _ONE_READ_BYTES and is_rewritten(entry, self.stat(url)):
                raise ConnectionError("the file changed while it was being read")

        with closing(chunks()) as opened:  # type: ignore[type-var]
            yield Download(entry, offset, opened)

    def _upload(self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int) -> None:
        self.write(url, chunks, entry)

    def _kept(self, url: Url) -> int:
        """How much an upload that was cut short has left to build on."""
        return 0

    def _partial(self, url: Url) -> Url:
        """Where that is."""
        return url

    def _abandon(self, url: Url) -> None:
        """Remove it."""

    def _check_inside(self, url: Url, folder: Url) -> None:
        """Raise if a link leads it out of the folder."""


class FileSystem(Storage):
    """Storage with renames: a file is written under a passing name, and can be added to."""

    _renames_in: Url | None = None  # the last folder in which renaming was found to be allowed

    def stat(self, url: Url) -> Status:
        raise NotImplementedError

    def _put(self, url: Url, chunks: Iterable[bytes], offset: int, mode: int | None) -> None:
        """`mode` is to be set as soon as can be."""
        raise NotImplementedError

    def _change_mode(self, url: Url, mode: int) -> None:
        """Set a file's mode. A refusal is no fault, since not all storage keeps modes."""
        raise NotImplementedError

    def _rename(self, old: Url, new: Url) -> None:
        """Rename a file, or raise `PermissionError` if the server forbids that."""
        raise NotImplementedError

    def _remove(self, url: Url) -> None:
        raise NotImplementedError

    def _resolved(self, url: Url) -> Url:
        return url

    def _identity(self, folder: Url) -> str:
        """Return a text that is the same for all paths that lead to this folder, or else ""."""
        return ""

    def _link_target(self, link: Url) -> Status | None:
        """Return the status of what a link leads to, or None if the link makes a loop."""
        status = self.stat(link)
        return None if status.is_folder and self._is_loop(link) else status

    def _is_loop(self, link: Url) -> bool:
        """Return True if a link leads back to a folder on the way to it."""
        target, folder = self._identity(link), link
        while target and (parent := parent_of(folder)).path != folder.path:
            folder = parent
            with suppress(FileNotFoundError, PermissionError, TransferError):
                if self._identity(folder) == target:
                    return True
        return False

    def _upload(self, url: Url, chunks: Iterable[bytes], entry: Entry, offset: int) -> None:
        """A file that is replaced keeps its mode."""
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
        new = self._visible_status(url) or Status()
        if None not in (entry.size, new.size) and new.size != entry.size:
            if is_partial(url.name):  # so that the next try does not build on it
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
            is_created = True  # `_put` asks for data only after the server has opened the file
            yield from chunks

        try:
            self._store(url, watched(), entry, 0, None)
        except OSError as error:
            if is_created and not self._remove_after_fault(url):
                raise TransferError(
                    f"{error.strerror or error}; an incomplete file may remain at the destination"
                    " and cannot be removed; ask the server's admin to remove it"
                ) from None
            raise

    def _remove_after_fault(self, url: Url) -> bool:
        """Remove a file over a new connection, and return whether that worked."""
        try:
            self.close()
            self._remove(url)
        except OSError:
            return False
        return True

    def _may_rename(self, partial: Url) -> bool:
        """Ask before the part exists, since a drop box would not let us remove it either."""
        if (folder := parent_of(partial)) != self._renames_in:
            try:
                self._rename(partial, partial)
            except PermissionError:
                return False
            except (FileNotFoundError, TransferError):
                pass
            self._renames_in = folder
        return True

    def _visible_status(self, url: Url) -> Status | None:
        """Return None if the file is not there, or if the server will not show it."""
        with suppress(FileNotFoundError, PermissionError):
            return self.stat(url)
        return None

    def _mode_of(self, url: Url, status: Status) -> int:
        return 0o600 if status.mode is None else status.mode

    def _kept(self, url: Url) -> int:
        return (self._visible_status(self._partial(url)) or Status()).size or 0

    def _abandon(self, url: Url) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            self._remove(self._partial(url))

    def _partial(self, url: Url) -> Url:
        name = partial_name(url.path, self._access.writer)
        return child_of(parent_of(self._resolved(url)), name)


def can_resume(entry: Entry, offset: int, version: str) -> bool:
    return bool(version) and exact_version(entry) == version and offset < (entry.size or 0)


def exact_version(entry: Entry) -> str:
    """Return its version if that vouches for every byte, and else ""."""
    return "" if isinstance(entry, Status) and entry.is_weak else entry.version


def is_rewritten(before: Entry, after: Entry) -> bool:
    """One that has grown is taken to have been added to, as a log is."""
    return before.version != after.version and (after.size or 0) <= (before.size or 0)


def listed_status(look_up: Callable[[], Status | None]) -> Status | None:
    """Look up a name for a listing. Return None for what is left out, such as a broken link.

    A name that cannot be examined stays listed, so that only a copy which wants it fails.
    """
    try:
        status = look_up()
    except PASSING:
        raise
    except OSError as error:
        return None if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP) else Status()
    return None if status and status.is_stream else status


def a_folder() -> OSError:
    return IsADirectoryError(errno.EISDIR, "it is a folder; name a file in it")


def too_many_files() -> OSError:
    return TransferError(f"there are more than {MAX_FILES:,} files; pack them in an archive")


def status_from(mode: int, size: int, modified: float, version: str, tick: float = 1.0) -> Status:
    is_file = stat.S_ISREG(mode)
    return Status(
        size=size if is_file else None,
        is_folder=stat.S_ISDIR(mode),
        is_executable=is_file and bool(mode & stat.S_IXUSR),
        version=version if is_file else "",
        modified=modified,
        mode=mode & 0o777,
        is_stream=not is_file and not stat.S_ISDIR(mode),
        tick=tick,
    )


@contextmanager
def as_connection_faults() -> Iterator[None]:
    """For work on a socket alone, where "no route to host" and the like may pass too."""
    try:
        yield
    except (*PASSING, TransferError):
        raise
    except OSError as error:
        raise ConnectionError(f"the connection broke ({error.strerror or error})") from None
