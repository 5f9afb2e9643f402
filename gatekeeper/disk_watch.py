"""Stopping the job whose kept output grows fastest, when its disk is below the reserve.

Looking at free space is cheap, and is done more often as less is left. Only a manager can see
a job's files, so output is measured only on a disk that is below its reserve and still filling.
"""

import logging
import os
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from twisted.internet.defer import Deferred, gatherResults

from gatekeeper.managers import Managers
from gatekeeper.reactor import Reactor, Timer, cancel, in_thread, spawn
from gatekeeper.settings import Settings
from gatekeeper.stored.job_rows import NoSuchJob
from gatekeeper.stored.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.job import Job
from jobmanager.kept_output import reserve_of
from jobmanager.protocol import Seen, Task

log = logging.getLogger(__name__)

_FASTEST_BYTES_PER_SECOND = 4 << 30  # at which a disk is expected to fill
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.05, 30.0
_MOST_OF_THE_TIME = 0.5  # that looking and measuring may take
_LEAST_GROWTH = 1 / 16  # of the reserve; a job that writes less is not why the disk is filling
_REASON = (
    "its stdout and stderr were filling the site's disk, so it was stopped and their end may be "
    "missing; have it write less, and free the space with `gramway clean`"
)


class _Space(NamedTuple):
    device: int
    free: int
    reserve: int


@dataclass
class _LowDisk:
    free: int | None = None  # when its jobs were last measured
    first_sizes: dict[int, int] = field(default_factory=dict)


class DiskWatch:
    def __init__(self, reactor: Reactor, site: Settings, store: Store, managers: Managers) -> None:
        self._reactor, self._site, self._store, self._managers = reactor, site, store, managers
        # The folder of each running job, for each account and the folder that holds those.
        self._running: dict[tuple[str, str], dict[int, str]] = {}
        self._low_disks: dict[int, _LowDisk] = {}
        self._timer: Timer | None = None
        self._is_looking = False

    def observe(self, job: Job) -> None:
        key = job.account, os.path.dirname(job.folder)
        if job.state is State.ACTIVE and not (job.is_group or job.is_doomed):
            if key not in self._running and not self._is_looking:
                self._plan(_QUICKEST_SECONDS)
            self._running.setdefault(key, {})[job.id] = job.folder
        elif key in self._running:
            self._running[key].pop(job.id, None)

    def _plan(self, seconds: float) -> None:
        cancel(self._timer)
        self._timer = self._reactor.callLater(seconds, lambda: spawn(self._turn()))

    async def _turn(self) -> None:
        self._running = {key: jobs for key, jobs in self._running.items() if jobs}
        keys, start, margin = list(self._running), self._reactor.seconds(), 0
        self._is_looking = True
        try:
            margin = await self._look(keys)
        finally:
            self._is_looking = False
            if self._running:
                has_newcomers = len(self._running) > len(keys)
                seconds = 0 if has_newcomers else margin / _FASTEST_BYTES_PER_SECOND
                rest = (self._reactor.seconds() - start) * (1 / _MOST_OF_THE_TIME - 1)
                self._plan(min(max(seconds, rest, _QUICKEST_SECONDS), _SLOWEST_SECONDS))

    async def _look(self, keys: list[tuple[str, str]]) -> int:
        """Return the least space that any disk has above its reserve."""
        folders = [Path(folder) for _, folder in keys]
        # A home folder may be on a slow server.
        spaces = await in_thread(self._reactor, lambda: list(map(self._space_for, folders)))
        low: defaultdict[int, dict[tuple[str, str], _Space]] = defaultdict(dict)
        for key, space in zip(keys, spaces, strict=True):
            if space.free < space.reserve:
                low[space.device][key] = space
        self._low_disks = {device: self._low_disks.get(device, _LowDisk()) for device in low}
        for device, places in low.items():
            await self._relieve(self._low_disks[device], min(places.values()), places)
        return min((space.free - space.reserve for space in spaces), default=0)

    def _space_for(self, folder: Path) -> _Space:
        """Go by the nearest folder that we may see, since an account's own are closed to us."""
        for place in (folder, *folder.parents):
            with suppress(OSError):
                disk = shutil.disk_usage(place)
                reserve = reserve_of(disk.total, self._site.min_free_megabytes)
                return _Space(place.stat().st_dev, disk.free, reserve)
        return _Space(0, 0, 0)

    async def _relieve(
        self, disk: _LowDisk, space: _Space, keys: Iterable[tuple[str, str]]
    ) -> None:
        least = space.reserve * _LEAST_GROWTH
        # Nothing grows on a disk that is quite full, but a job may have lost output since.
        is_filling = disk.free is None or disk.free - space.free >= min(least, disk.free / 2)
        if not is_filling and space.free:
            disk.free = max(disk.free or 0, space.free)
            return
        disk.free, growth = space.free, {}
        for job_id, seen in (await self._measure(keys)).items():
            first_size = disk.first_sizes.setdefault(job_id, seen.output_bytes)
            was_too_fast = seen.has_lost_output and seen.output_bytes >= space.reserve
            growth[job_id] = seen.output_bytes - (0 if was_too_fast else first_size)
        if max(growth.values(), default=0) >= least:
            disk.first_sizes.clear()
            await self._stop(max(growth, key=growth.__getitem__))

    async def _measure(self, keys: Iterable[tuple[str, str]]) -> dict[int, Seen]:
        survey = partial(self._managers.survey, Task.OUTPUT_SIZES)
        surveys = [survey(dict(self._running[key])) for key in keys if self._running[key]]
        answers = await gatherResults(list(map(Deferred.fromCoroutine, surveys)))
        return {job_id: seen for news, _ in answers for job_id, seen in news.items()}

    async def _stop(self, job_id: int) -> None:
        log.warning("job %d: stopping it, since its kept output is filling the disk", job_id)
        with suppress(NoSuchJob, sqlite3.Error):  # the next turn will see the same
            await self._store.change(job_id, _stopped)


def _stopped(job: Job) -> Job:
    return job.doomed(Code.IO, _REASON) if job.state is State.ACTIVE else job
