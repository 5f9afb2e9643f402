"""Stopping the job whose kept output grows fastest, when its disk is below the reserve.

Looking at free space is cheap, and is done more often as less is left. Only a manager can see
a job's files, so output is measured only on a disk that is below its reserve and still filling.
"""

import logging
import os
import shutil
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.config.settings import Settings
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.model.job import Job
from jobmanager.model.protocol import Seen, Task
from jobmanager.tasks.kept_output import STREAMS, reserve_of

log = logging.getLogger(__name__)

T = TypeVar("T")

_FASTEST_BYTES_PER_SECOND = 4 << 30  # at which a disk is expected to fill
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.05, 30.0
_ANSWER_SECONDS = 2.0  # then the watch goes on without that account's folder
_LEAST_GROWTH = 1 / 16  # of the reserve; a job that writes less is not why the disk is filling
_EARLY_MEASUREMENTS = 3  # that are taken in any case when a disk falls below its reserve
_FLOOD_SECONDS = 10.0  # a stream that would use up the reserve this soon is a flood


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

    sudden_loss: int  # of free space, between the last look that found enough and the next
    free: int | None = None  # when its jobs were last measured
    measurements: int = 0
    first: dict[tuple[int, str], tuple[int, float]] = field(default_factory=dict)  # size and time

    def needs_measuring(self, space: _Space) -> bool:
        """Return True if it has lost enough space since the last measurement to need another."""
        if self.free is None or self.measurements < _EARLY_MEASUREMENTS:
            return True
        self.free = max(self.free, space.free)
        return self.free - space.free > min(space.reserve * _LEAST_GROWTH, self.free / 2)

    def growths(self, jobs: Mapping[int, Seen], reserve: int, now: float) -> Iterator[_Growth]:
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
    """A query of many jobs' folders at once. It goes on without one whose file server hangs."""

    def __init__(self, reactor: Reactor, ask: Callable[[_JobsFolder], Deferred[T]]) -> None:
        self._reactor, self._ask = reactor, ask
        self._unanswered: set[_JobsFolder] = set()
        self._answers: dict[_JobsFolder, T] = {}

    async def answers(self, places: Iterable[_JobsFolder]) -> dict[_JobsFolder, T]:
        """Return those that come in time, and those that were too late for the last call."""
        asked = [self._note_answer(each) for each in places if each not in self._unanswered]
        all_done = Deferred[Any]().addTimeout(_ANSWER_SECONDS, self._reactor)
        DeferredList(list(map(Deferred.fromCoroutine, asked))).chainDeferred(all_done)
        with suppress(TimedOut):
            await all_done
        answers, self._answers = self._answers, {}
        return answers

    async def _note_answer(self, place: _JobsFolder) -> None:
        self._unanswered.add(place)
        try:
            answer = await self._ask(place)
            self._answers[place] = answer
        finally:
            self._unanswered.remove(place)


class DiskWatch:
    def __init__(self, reactor: Reactor, site: Settings, store: Store, managers: Managers) -> None:
        self._reactor, self._site, self._store, self._managers = reactor, site, store, managers
        self._running: dict[_JobsFolder, dict[int, str]] = {}  # each job's folder
        self._spaces = _ParallelQuery(reactor, self._space_at)
        self._sizes = _ParallelQuery(reactor, self._measure)
        self._last_free: dict[int, int] = {}  # this and the next are by device
        self._low_disks: dict[int, _LowDisk] = {}
        self._timer: Timer | None = None
        self._is_looking = False

    def observe(self, job: Job) -> None:
        place = _JobsFolder(job.spec.account, os.path.dirname(job.spec.folder))
        if job.state is State.ACTIVE and not (job.is_group or job.is_failing):
            if place not in self._running and not self._is_looking:
                self._plan(_QUICKEST_SECONDS)
            self._running.setdefault(place, {})[job.id] = job.spec.folder
        elif place in self._running:
            self._running[place].pop(job.id, None)

    def _plan(self, seconds: float) -> None:
        cancel(self._timer)
        self._timer = self._reactor.callLater(seconds, lambda: spawn(self._turn()))

    async def _turn(self) -> None:
        self._running = {place: jobs for place, jobs in self._running.items() if jobs}
        if not self._running:  # what we know of the disks will be out of date
            self._last_free.clear()
            self._low_disks.clear()
        places, start, margin = list(self._running), self._reactor.seconds(), 0
        self._is_looking = True
        try:
            margin = await self._look(places)
        finally:
            self._is_looking = False
            if self._running:
                has_newcomers = len(self._running) > len(places)
                seconds = 0 if has_newcomers else margin / _FASTEST_BYTES_PER_SECOND
                took = self._reactor.seconds() - start  # it is to rest at least as long
                self._plan(min(max(seconds, took, _QUICKEST_SECONDS), _SLOWEST_SECONDS))

    async def _look(self, places: list[_JobsFolder]) -> int:
        """Return the least space that any disk has above its reserve."""
        on_disk: defaultdict[int, dict[_JobsFolder, _Space]] = defaultdict(dict)
        for place, space in (await self._spaces.answers(places)).items():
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
            if (disk := self._low_disks.setdefault(device, _LowDisk(loss))).needs_measuring(space):
                await self._stop_fastest(disk, space, spaces)
        return min(margins, default=0)

    async def _stop_fastest(
        self, disk: _LowDisk, space: _Space, places: Iterable[_JobsFolder]
    ) -> None:
        if not (answers := await self._sizes.answers(filter(self._running.get, places))):
            return
        disk.free, disk.measurements = space.free, disk.measurements + 1
        jobs = {job_id: seen for news, _ in answers.values() for job_id, seen in news.items()}
        fastest = max(disk.growths(jobs, space.reserve, self._reactor.seconds()), default=None)
        if fastest and fastest.size >= space.reserve * _LEAST_GROWTH:
            disk.first.clear()
            log.warning("job %d: stopping it, as it is filling the disk", fastest.job_id)
            with suppress(NoSuchJob, sqlite3.Error):  # a later turn will see the same
                await self._store.change(fastest.job_id, partial(_stopped, fastest))

    def _space_at(self, place: _JobsFolder) -> Deferred[_Space]:
        """Look in a new thread, since one that hangs would be lost to the reactor's pool."""
        answer: Deferred[_Space] = Deferred()

        def look() -> None:
            space = _space_near(Path(place.path), self._site.min_free_megabytes)
            self._reactor.callFromThread(answer.callback, space)

        threading.Thread(target=look, daemon=True).start()
        return answer

    def _measure(self, place: _JobsFolder) -> Deferred[tuple[dict[int, Seen], str]]:
        jobs = dict(self._running[place])
        return Deferred.fromCoroutine(self._managers.survey(Task.OUTPUT_SIZES, jobs))


def _space_near(folder: Path, reserve_megabytes: int) -> _Space:
    """Go by the nearest folder that we may see, since an account's own are closed to us."""
    for each in (folder, *folder.parents):
        with suppress(OSError):
            disk = shutil.disk_usage(each)
            return _Space(each.stat().st_dev, disk.free, reserve_of(disk.total, reserve_megabytes))
    return _Space(0, 0, 0)


def _stopped(growth: _Growth, job: Job) -> Job:
    if job.state is not State.ACTIVE or job.is_failing:
        return job
    reason = f"its {growth.stream} was filling the site's disk, so it was stopped"
    if growth.is_flood:
        job = job.with_status(flooded_stream=growth.stream)
        reason += ", and the end of that output may be cut off"
    return job.with_failure(
        Code.IO, f"{reason}; have it write less, and free space with `gramway clean`"
    )
