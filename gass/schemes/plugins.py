"""Plugins that add a site's own URL schemes. They run only in managers, as the job's account."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

from gass.errors import TransferError
from gass.storage import Entry, Storage
from gram.locations import Url
from gram.site_code import load_class

ENTRY_POINTS = "gramway.schemes"


@cache
def load_plugin(name: str) -> Callable[[], Storage]:
    with _guard():
        return partial(_GuardedPlugin, load_class(name, Storage, ENTRY_POINTS))


class _GuardedPlugin(Storage):
    """A wrapper that makes a plugin's bug fail one transfer, and not the job's manager."""

    def __init__(self, plugin_class: type[Storage]) -> None:
        with _guard():
            self._plugin = plugin_class()

    @contextmanager
    def _calling(self, url: Url | None = None) -> Iterator[Storage]:
        if url and ".." in url.path.split("/"):
            raise TransferError('a path of this scheme cannot contain ".."')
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
        raise TypeError(f"the plugin returned {entry!r} in place of a gramway.Entry")
    return entry


@contextmanager
def _guard() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # noqa: BLE001 - a plugin can raise anything
        cause = f"{type(error).__name__}: {error}"
        raise TransferError(f"the URL's plugin failed ({cause}); tell the site's admin") from None
