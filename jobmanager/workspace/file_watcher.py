"""Waiting for files to grow."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import inotify_simple  # noqa: F401 - the launcher loads it once, for all the managers that it forks

from common.linux import FolderWatch
from jobmanager.link import Link

_NETWORK_DISK_SECONDS = 1.0  # inotify misses what other hosts write
_NO_INOTIFY_SECONDS = 0.05  # an account has only so many instances
_BATCH_SECONDS = 0.005  # a chatty job would otherwise wake us for each write


class Growth:
    """Closing an inotify instance takes milliseconds, so a process has one for all its life."""

    shared: ClassVar[FolderWatch | None] = None

    def __init__(self, folders: Iterable[Path]) -> None:
        self._inotify = None
        self._woken_at = 0.0
        self._is_new = True
        with suppress(OSError):
            inotify = Growth.shared = Growth.shared or FolderWatch()
            inotify.watch_only(folders)
            self._inotify = inotify

    def wait(self, link: Link, descriptors: list[int], until: float | None) -> list[int]:
        """As `Link.wait`, but also returns when a file may have grown."""
        if self._is_new:  # one may have, between the caller's look and our watch
            self._is_new = False
            return link.wait(descriptors, time.time())
        pause = _NETWORK_DISK_SECONDS if self._inotify else _NO_INOTIFY_SECONDS
        until = min(until or float("inf"), time.time() + pause)
        if not self._inotify:
            return link.wait(descriptors, until)
        if (quiet := self._woken_at + _BATCH_SECONDS - time.monotonic()) > 0:
            return link.wait(descriptors, time.time() + quiet)
        ours = self._inotify.fileno()
        ready = link.wait([ours, *descriptors], until)
        if ours in ready:
            self._inotify.discard_events()
            self._woken_at = time.monotonic()
        return [descriptor for descriptor in ready if descriptor != ours]
