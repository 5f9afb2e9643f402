"""The watch with which a manager waits until a job's files grow."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import inotify_simple  # noqa: F401 - the launcher loads it once, for all the managers that it forks

from common.linux import FolderWatch
from jobmanager.link import Link

_NETWORK_DISK_SECONDS = 1.0  # inotify misses what other hosts write.
_FIRST_SECONDS = 0.2  # Many jobs are short, so the first checks of such a disk come sooner.
_NO_INOTIFY_SECONDS = 0.05  # An account has a limited number of inotify instances.
_BATCH_SECONDS = 0.005  # Otherwise each small write would wake the manager.


class FileWatcher:
    """A watch on the files in some folders.

    Closing an inotify instance takes milliseconds, so a process keeps one until it exits.
    """

    shared: ClassVar[FolderWatch | None] = None

    def __init__(self, folders: Iterable[Path]) -> None:
        self._inotify = None
        self._woken_at, self._made_at = 0.0, time.monotonic()
        self._is_new = True
        with suppress(OSError):
            inotify = FileWatcher.shared = FileWatcher.shared or FolderWatch()
            inotify.watch_only(folders)
            self._inotify = inotify

    def wait(self, link: Link, descriptors: list[int], until: float | None) -> list[int]:
        """Wait as `Link.wait` does, but also return when a file may have grown."""
        if self._is_new:  # A file may have grown before the watch began.
            self._is_new = False
            return link.wait(descriptors, time.time())
        age = time.monotonic() - self._made_at
        pause = min(max(age / 10, _FIRST_SECONDS), _NETWORK_DISK_SECONDS)
        pause = pause if self._inotify else _NO_INOTIFY_SECONDS
        until = min(until or float("inf"), time.time() + pause)
        if not self._inotify:
            return link.wait(descriptors, until)
        if (quiet_seconds := self._woken_at + _BATCH_SECONDS - time.monotonic()) > 0:
            return link.wait(descriptors, time.time() + quiet_seconds)
        watch_fd = self._inotify.fileno()
        ready = link.wait([watch_fd, *descriptors], until)
        if watch_fd in ready:
            self._inotify.discard_events()
            self._woken_at = time.monotonic()
        return [descriptor for descriptor in ready if descriptor != watch_fd]
