"""The storage for each scheme, and keeping connections for the next file."""

import importlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Self

from gass.access import Access
from gass.local import Local
from gass.plugins import load_plugin
from gass.storage import Storage, TransferError
from gass.web import Web
from gram.locations import FILE_SCHEME, Url

# Imported when they are first needed.
_REMOTE = {"ftp": "gass.ftp:Ftp", "gsiftp": "gass.gridftp:GridFtp", "sftp": "gass.sftp:Sftp"}

Maker = Callable[[], Storage]


class Storages:
    """Any thread may use it."""

    def __init__(self, access: Access, own: Mapping[str, Maker] = {}) -> None:
        """`own` serve URLs with no host, which no rule concerns."""
        self.access = access
        self._own = {FILE_SCHEME: Local, **own}
        self._idle: defaultdict[object, list[Storage]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def use(self, url: Url) -> Iterator[Storage]:
        with self._lock:
            idle = self._idle[url.scheme, url.host, url.port, url.user, url.password]
            storage = idle.pop() if idle else None
        if storage is None:
            storage = self._maker(url)()
            storage._access = self.access
        try:
            yield storage
        except BaseException:
            _close(storage)  # it may be in the middle of something
            raise
        idle.append(storage)

    def _maker(self, url: Url) -> Maker:
        if not url.host:
            return self._own[url.scheme]
        self.access.rules.check(url)
        if plugin := self.access.rules.plugins.get(url.scheme):
            return load_plugin(plugin)
        if url.scheme not in _REMOTE:
            return Web
        module, _, name = _REMOTE[url.scheme].partition(":")
        try:
            maker: Maker = getattr(importlib.import_module(module), name)
        except ImportError as error:
            raise TransferError(f"{url.scheme} cannot be used here ({error})") from None
        return maker

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for idle in self._idle.values():
            while idle:
                _close(idle.pop())


def _close(storage: Storage) -> None:
    with suppress(OSError):
        storage.close()
