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
from typing import Any, NamedTuple, TypeVar

from twisted.internet.defer import Deferred, DeferredList
from twisted.internet.defer import TimeoutError as TimedOut

from gatekeeper.managers import Managers
from gatekeeper.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.settings import Settings
from gatekeeper.stored.job_rows import NoSuchJob
from gatekeeper.stored.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.copying import replace
from jobmanager.job import Job
from jobmanager.kept_output import STREAMS, reserve_of
from jobmanager.protocol import Seen, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

_FASTEST_BYTES_PER_SECOND = 4 << 30  # at which a disk is expected to fill
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.05, 30.0
_ANSWER_SECONDS = 2.0  # then the watch goes on without that account's folder
_LEAST_GROWTH = 1 / 16  # of the reserve; a job that writes less is not why the disk is filling
_FLOOD_SECONDS = 10.0  # a stream that would use up the reserve this soon is a flood


class _Place(NamedTuple):
    account: str
    jobs_folder: str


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
    free: int | None = None  # when its jobs were last measured
    first: dict[tuple[int, str], tuple[int, float]] = field(default_factory=dict)  # size and time

    def growths(self, jobs: Mapping[int, Seen], reserve: int, now: float) -> Iterator[_Growth]:
        """Yield how much each stream has grown since it was first measured."""
        for job_id, seen in jobs.items():
            for stream, size in zip(STREAMS, seen.stream_sizes, strict=True):
                first_size, first_time = self.first.setdefault((job_id, stream), (size, now))
                if seen.has_lost_output and size >= reserve:  # it was too fast to be watched
                    yield _Growth(size, job_id, stream, is_flood=True)
                else:
                    is_flood = size - first_size >= reserve * (now - first_time) / _FLOOD_SECONDS
                    yield _Growth(size - first_size, job_id, stream, is_flood)


class DiskWatch:
    def __init__(self, reactor: Reactor, site: Settings, store: Store, managers: Managers) -> None:
        self._reactor, self._site, self._store, self._managers = reactor, site, store, managers
        self._running: dict[_Place, dict[int, str]] = {}  # each job's folder
        self._unanswered: set[_Place] = set()
        self._low_disks: dict[int, _LowDisk] = {}
        self._timer: Timer | None = None
        self._is_looking = False

    def observe(self, job: Job) -> None:
        place = _Place(job.account, os.path.dirname(job.folder))
        if job.state is State.ACTIVE and not (job.is_group or job.is_doomed):
            if place not in self._running and not self._is_looking:
                self._plan(_QUICKEST_SECONDS)
            self._running.setdefault(place, {})[job.id] = job.folder
        elif place in self._running:
            self._running[place].pop(job.id, None)

    def _plan(self, seconds: float) -> None:
        cancel(self._timer)
        self._timer = self._reactor.callLater(seconds, lambda: spawn(self._turn()))

    async def _turn(self) -> None:
        self._running = {place: jobs for place, jobs in self._running.items() if jobs}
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

    async def _look(self, places: list[_Place]) -> int:
        """Return the least space that any disk has above its reserve."""
        spaces = await self._answers(places, self._space_at)
        low: defaultdict[int, dict[_Place, _Space]] = defaultdict(dict)
        for place, space in spaces.items():
            if space.free < space.reserve:
                low[space.device][place] = space
        self._low_disks = {device: self._low_disks.get(device, _LowDisk()) for device in low}
        for device, on_it in low.items():
            await self._relieve(self._low_disks[device], min(on_it.values()), on_it)
        return min((space.free - space.reserve for space in spaces.values()), default=0)

    async def _relieve(self, disk: _LowDisk, space: _Space, places: Iterable[_Place]) -> None:
        least = space.reserve * _LEAST_GROWTH
        # Nothing grows on a disk that is quite full, but a job may have lost output since.
        is_filling = disk.free is None or disk.free - space.free >= min(least, disk.free / 2)
        if not is_filling and space.free:
            disk.free = max(disk.free or 0, space.free)
            return
        disk.free = space.free
        answers = await self._answers(filter(self._running.get, places), self._measure)
        jobs = {job_id: seen for news, _ in answers.values() for job_id, seen in news.items()}
        fastest = max(disk.growths(jobs, space.reserve, self._reactor.seconds()), default=None)
        if fastest and fastest.size >= least:
            disk.first.clear()
            log.warning("job %d: stopping it, as it is filling the disk", fastest.job_id)
            with suppress(NoSuchJob, sqlite3.Error):  # a later turn will see the same
                await self._store.change(fastest.job_id, partial(_stopped, fastest))

    async def _answers(
        self, places: Iterable[_Place], ask: Callable[[_Place], Deferred[T]]
    ) -> dict[_Place, T]:
        """Ask about all at once. One whose file server hangs is left out until it has answered."""
        answers: dict[_Place, T] = {}

        async def note_answer(place: _Place) -> None:
            self._unanswered.add(place)
            try:
                answers[place] = await ask(place)
            finally:
                self._unanswered.remove(place)

        asked = [note_answer(each) for each in places if each not in self._unanswered]
        all_done = Deferred[Any]().addTimeout(_ANSWER_SECONDS, self._reactor)
        DeferredList(list(map(Deferred.fromCoroutine, asked))).chainDeferred(all_done)
        with suppress(TimedOut):
            await all_done
        return dict(answers)

    def _space_at(self, place: _Place) -> Deferred[_Space]:
        """Look in a new thread, since one that hangs would be lost to the reactor's pool."""
        answer: Deferred[_Space] = Deferred()

        def look() -> None:
            space = _space_near(Path(place.jobs_folder), self._site.min_free_megabytes)
            self._reactor.callFromThread(answer.callback, space)

        threading.Thread(target=look, daemon=True).start()
        return answer

    def _measure(self, place: _Place) -> Deferred[tuple[dict[int, Seen], str]]:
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
    if job.state is not State.ACTIVE or job.is_doomed:
        return job
    reason = f"its {growth.stream} was filling the site's disk, so it was stopped"
    if growth.is_flood:
        job = replace(job, flooded_stream=growth.stream)
        reason += ", and the end of that output may be cut off"
    return job.doomed(Code.IO, f"{reason}; have it write less, and free space with `gramway clean`")
