"""A site's own scheme. Its code runs only in managers, as the job's account."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

from gass.storage import Entry, Storage, TransferError
from gram.locations import Url
from gram.site_code import class_named

ENTRY_POINTS = "gramway.schemes"


@cache
def load_plugin(name: str) -> Callable[[], Storage]:
    with _guard():
        return partial(_Guarded, class_named(name, Storage, ENTRY_POINTS))


class _Guarded(Storage):
    """A bug in it fails one transfer, with a reason, and not the job's manager."""

    def __init__(self, kind: type[Storage]) -> None:
        with _guard():
            self._plugin = kind()

    @contextmanager
    def _calling(self, url: Url | None = None) -> Iterator[Storage]:
        if url and ".." in url.path.split("/"):
            raise TransferError('a path of this scheme cannot hold ".."')
        self._plugin._access = self._access
        with _guard():
            yield self._plugin

    def stat(self, url: Url) -> Entry:
        with self._calling(url) as plugin:
            return _checked(plugin.stat(url))

    def read(self, url: Url, offset: int) -> Iterator[bytes]:
        with self._calling(url) as plugin:
            yield from (bytes(memoryview(chunk)) for chunk in plugin.read(url, offset))

    def write(self, url: Url, chunks: Iterable[bytes], entry: Entry) -> None:
        with self._calling(url) as plugin:
            plugin.write(url, chunks, entry)

    def list(self, folder: Url) -> Mapping[str, Entry]:
        with self._calling(folder) as plugin:
            return {str(name): _checked(entry) for name, entry in plugin.list(folder).items()}

    def make_folder(self, folder: Url) -> None:
        with self._calling(folder) as plugin:
            plugin.make_folder(folder)

    def close(self) -> None:
        with self._calling() as plugin:
            plugin.close()


def _checked(entry: object) -> Entry:
    if not isinstance(entry, Entry) or not isinstance(entry.size, int | None):
        raise TypeError(f"it gave {entry!r} in place of a gramway.Entry")
    return entry


@contextmanager
def _guard() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # noqa: BLE001 - it is not our code
        words = f"{type(error).__name__}: {error}"
        raise TransferError(
            f"the site's code for that scheme failed ({words}); tell its admin"
        ) from None
