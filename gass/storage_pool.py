"""The storage class for each scheme, and a pool of open connections."""

import pkgutil
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import cast

from gass.access import StorageAccess
from gass.errors import TransferError
from gass.schemes.local import LocalStorage
from gass.schemes.plugins import load_plugin
from gass.schemes.web import WebStorage
from gass.storage import Storage
from gram.locations import FILE_SCHEME, Url

# These classes are imported when they are first needed.
_REMOTE = {
    "ftp": "gass.schemes.ftp:FtpStorage",
    "gsiftp": "gass.schemes.gridftp:GridFtpStorage",
    "sftp": "gass.schemes.sftp:SftpStorage",
}

_Factory = Callable[[], Storage]


class StoragePool(AbstractContextManager["StoragePool"]):
    """A thread-safe pool of storage connections."""

    def __init__(self, access: StorageAccess, local_schemes: Mapping[str, _Factory] = {}) -> None:
        """Make an empty pool. `local_schemes` serve URLs with no host, to which no rule applies."""
        self.access = access
        self._local_schemes = {FILE_SCHEME: LocalStorage, **local_schemes}
        self._idle: defaultdict[object, list[Storage]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def use(self, url: Url) -> Iterator[Storage]:
        """Yield a connection for the URL, and keep it for reuse unless there was an error."""
        with self._lock:
            idle = self._idle[url.scheme, url.host, url.port, url.user, url.password]
            storage = idle.pop() if idle else None
        if storage is None:
            storage = self._factory_for(url)()
            storage._access = self.access
        try:
            yield storage
        except BaseException:
            _close(storage)  # The connection may be in the middle of a request.
            raise
        idle.append(storage)

    def _factory_for(self, url: Url) -> _Factory:
        if not url.host:
            return self._local_schemes[url.scheme]
        self.access.rules.check(url)
        if plugin := self.access.rules.plugins.get(url.scheme):
            return load_plugin(plugin)
        if url.scheme not in _REMOTE:
            return WebStorage

        try:
            return cast(_Factory, pkgutil.resolve_name(_REMOTE[url.scheme]))
        except ImportError as error:
            raise TransferError(f"{url.scheme} cannot be used here ({error})") from None

    def __exit__(self, *_: object) -> None:
        for idle in self._idle.values():
            while idle:
                _close(idle.pop())


def _close(storage: Storage) -> None:
    with suppress(OSError):
        storage.close()
