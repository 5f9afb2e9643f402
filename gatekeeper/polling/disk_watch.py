"""The watch on free space. Below the reserve, it stops the job whose kept output grows fastest.

Checking free space is cheap, and is done more often as less is left. Only a manager can see
a job's files, so output is measured only on a disk that is below its reserve and still filling.
"""

import logging
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.polling.polls import Poller
from gatekeeper.store.errors import try_to_store
from gram.errors import Code
from gram.states import State
from jobmanager.actions.kept_output import STREAMS, reserve_of
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action, Observation

log = logging.getLogger(__name__)

T = TypeVar("T")

_FASTEST_BYTES_PER_SECOND = 4 << 30  # the highest rate at which a disk is expected to fill
_MIN_GAP_SECONDS, _MAX_GAP_SECONDS = 0.05, 30.0
_TIMEOUT_SECONDS = 2.0  # After this, the watch goes on without the folder that hangs.
_LEAST_GROWTH = 1 / 16  # of the reserve; a job that writes less is not why the disk is filling
_EARLY_MEASUREMENTS = 3  # These are always taken when a disk falls below its reserve.
_FLOOD_SECONDS = 10.0  # A stream that would use up the reserve this soon is a flood.


class _JobsFolder(NamedTuple):
    account: str
    path: str


class _Space(NamedTuple):
    device: int
    free: int
    reserve: int


class _Growth(NamedTuple):
    size: int
    job_id: int
    stream: str
    is_flood: bool


@dataclass
class _LowDisk:
    """What is known of a disk since it fell below its reserve."""

    sudden_loss: int  # of free space, since the last check that found enough
    free: int | None = None  # the free space when its jobs were last measured
    measurements: int = 0
    # This has the size and time of the first measurement of each job's stream.
    first: dict[tuple[int, str], tuple[int, float]] = field(default_factory=dict)

    def needs_measuring(self, space: _Space) -> bool:
        """Return True if the disk has lost enough space to need another measurement."""
        if self.free is None or self.measurements < _EARLY_MEASUREMENTS:
            return True
        self.free = max(self.free, space.free)
        return self.free - space.free > min(space.reserve * _LEAST_GROWTH, self.free / 2)

    def growths(
        self, jobs: Mapping[int, Observation], reserve: int, now: float
    ) -> Iterator[_Growth]:
        """Yield how much each stream has grown since it was first measured."""
        for job_id, seen in jobs.items():
            # A job may fill the disk before it can be seen to grow.
            was_too_fast = seen.has_lost_output and self.measurements <= _EARLY_MEASUREMENTS
            for stream, size in zip(STREAMS, seen.stream_sizes, strict=True):
                first_size, first_time = self.first.setdefault((job_id, stream), (size, now))
                if was_too_fast and size >= max(reserve, self.sudden_loss / 2):
                    yield _Growth(size, job_id, stream, is_flood=True)
                else:
                    is_flood = size - first_size >= reserve * (now - first_time) / _FLOOD_SECONDS
                    yield _Growth(size - first_size, job_id, stream, is_flood)


class _ParallelQuery(Generic[T]):
    """A query of many jobs' folders at once. It skips a folder whose file server hangs."""

    def __init__(self, reactor: Reactor, query: Callable[[_JobsFolder], Awaitable[T]]) -> None:
        self._reactor, self._query = reactor, query
        self._pending: set[_JobsFolder] = set()
        self._results: dict[_JobsFolder, T] = {}

    async def results(self, places: Iterable[_JobsFolder]) -> dict[_JobsFolder, T]:
        """Return the results that come in time, and those that were late for the last call."""
        queries = [self._run_one(place) for place in places if place not in self._pending]
        all_done = Deferred[Any]().addTimeout(_TIMEOUT_SECONDS, self._reactor)
        DeferredList(list(map(Deferred.fromCoroutine, queries))).chainDeferred(all_done)
        with suppress(TimedOut):
            await all_done
        results, self._results = self._results, {}
        return results

    async def _run_one(self, place: _JobsFolder) -> None:
        self._pending.add(place)
        try:
            # The wait comes first, because `_results` may be replaced during it.
            result = await self._query(place)
            self._results[place] = result
        finally:
            self._pending.remove(place)


@dataclass
class DiskWatch(Poller):
    """The part that checks the disks of running jobs, and stops a job that is filling one."""

    def __post_init__(self) -> None:
        self._running: dict[_JobsFolder, dict[int, str]] = {}  # each job's folder
        self._spaces = _ParallelQuery(self.reactor, self._space_at)
        self._sizes = _ParallelQuery(self.reactor, self._measure)
        self._last_free: dict[int, int] = {}  # by device
        self._low_disks: dict[int, _LowDisk] = {}  # by device
        self._timer: Timer | None = None
        self._is_checking = False

    def observe(self, job: Job) -> None:
        place = _JobsFolder(job.spec.account, os.path.dirname(job.spec.folder))
        if job.state is State.ACTIVE and not (job.is_group or job.is_failing):
            if place not in self._running and not self._is_checking:
                self._plan(_MIN_GAP_SECONDS)
            self._running.setdefault(place, {})[job.id] = job.spec.folder
        elif place in self._running:
            self._running[place].pop(job.id, None)

    def _plan(self, seconds: float) -> None:
        cancel(self._timer)
        self._timer = self.reactor.callLater(seconds, lambda: spawn(self._check()))

    async def _check(self) -> None:
        self._running = {place: jobs for place, jobs in self._running.items() if jobs}
        if not self._running:  # What is known of the disks will be out of date.
            self._last_free.clear()
            self._low_disks.clear()
        places, start, margin = list(self._running), self.reactor.seconds(), 0
        self._is_checking = True
        try:
            margin = await self._check_disks(places)
        finally:
            self._is_checking = False
            if self._running:
                has_new_folders = len(self._running) > len(places)
                seconds = 0 if has_new_folders else margin / _FASTEST_BYTES_PER_SECOND
                duration = self.reactor.seconds() - start  # The pause is at least this long.
                self._plan(min(max(seconds, duration, _MIN_GAP_SECONDS), _MAX_GAP_SECONDS))

    async def _check_disks(self, places: list[_JobsFolder]) -> int:
        """Check each disk, and return the least space that any has above its reserve."""
        on_disk: defaultdict[int, dict[_JobsFolder, _Space]] = defaultdict(dict)
        for place, space in (await self._spaces.results(places)).items():
            on_disk[space.device][place] = space
        margins = []
        for device, spaces in on_disk.items():
            space = min(spaces.values())
            margins.append(space.free - space.reserve)
            if space.free >= space.reserve:
                self._low_disks.pop(device, None)
                self._last_free[device] = space.free
                continue
            loss = self._last_free.pop(device, space.free) - space.free
            disk = self._low_disks.setdefault(device, _LowDisk(loss))
            if disk.needs_measuring(space):
                await self._stop_fastest(disk, space, spaces)
        return min(margins, default=0)

    async def _stop_fastest(
        self, disk: _LowDisk, space: _Space, places: Iterable[_JobsFolder]
    ) -> None:
        results = await self._sizes.results(filter(self._running.get, places))
        if not results:
            return
        disk.free, disk.measurements = space.free, disk.measurements + 1
        jobs = {job_id: seen for sizes in results.values() for job_id, seen in sizes.items()}
        fastest = max(disk.growths(jobs, space.reserve, self.reactor.seconds()), default=None)
        if fastest and fastest.size >= space.reserve * _LEAST_GROWTH:
            disk.first.clear()
            log.warning(
                "job %d: stopping the job, because its output is filling the disk", fastest.job_id
            )
            await try_to_store([self.store.change(fastest.job_id, partial(_stopped, fastest))])

    def _space_at(self, place: _JobsFolder) -> Deferred[_Space]:
        """Read the free space in a new thread, so that a hang blocks none of the reactor's pool."""
        result: Deferred[_Space] = Deferred()

        def read() -> None:
            space = _space_near(Path(place.path), self.settings.min_free_megabytes)
            self.reactor.callFromThread(result.callback, space)

        threading.Thread(target=read, daemon=True).start()
        return result

    async def _measure(self, place: _JobsFolder) -> dict[int, Observation]:
        sizes, _ = await self.managers.poll(Action.OUTPUT_SIZES, dict(self._running[place]))
        return sizes


def _space_near(folder: Path, reserve_megabytes: int) -> _Space:
    """Return the space at the nearest accessible folder, since accounts' folders are private."""
    for path in (folder, *folder.parents):
        with suppress(OSError):
            disk = shutil.disk_usage(path)
            return _Space(path.stat().st_dev, disk.free, reserve_of(disk.total, reserve_megabytes))
    return _Space(0, 0, 0)


def _stopped(growth: _Growth, job: Job) -> Job:
    if job.state is not State.ACTIVE or job.is_failing:
        return job
    reason = f"the job was stopped, because its {growth.stream} was filling the site's disk"
    if growth.is_flood:
        job = job.with_status(flooded_stream=growth.stream)
        reason += ", and the end of that output may be cut off"
    hint = "make the job write less, and free space with `gramway clean`"
    return job.with_failure(Code.IO, f"{reason}; {hint}")
