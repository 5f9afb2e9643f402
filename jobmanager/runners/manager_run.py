"""One manager's turn at a job: what its steps have in common."""

import math
import os
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from gram.moved import Moved
from gram.states import State
from jobmanager.link import Link, Resting
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Rest
from jobmanager.model.reports import DIED_AT_BARRIER, Report
from jobmanager.staging.stage_out import results_of
from jobmanager.staging.streams import Feeds
from jobmanager.staging.sync import Sync
from jobmanager.staging.transfers import Transfers
from jobmanager.tasks.progress import read_progress
from jobmanager.workspace.barrier import arrivals, has_lost_a_process
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.job_log import JobLog
from jobmanager.workspace.layout import Workspace

_ARRIVAL_SECONDS = 0.5
_ROOM_SECONDS = (5.0, 60.0)  # between tries for room to stream: at first, and for an old job


class Shift:
    def __init__(self, link: Link, space: Workspace) -> None:
        self.link, self.space = link, space
        self.log = JobLog(space)
        self.transfers = Transfers(space, lambda: link.proxy)
        self._lack_of_room = ""

    @property
    def job(self) -> Job:
        return self.link.job.on_current_clock()

    @property
    def deadline(self) -> float | None:
        """The time at which a running job reaches its `max_wall_time`, if it has one."""
        job, limit = self.job, self.space.description.resources.wall_seconds
        if not limit or job.state is not State.ACTIVE or job.status.started_at is None:
            return None
        return job.status.started_at + limit

    @cached_property
    def feeds(self) -> Feeds:
        return Feeds(self.space, self.transfers)

    @cached_property
    def sync(self) -> Sync:
        return Sync(self.space, self.transfers)

    def progress(self) -> dict[str, str]:
        return read_progress(
            self.space.disk, self.space.there, self.link.assignment.progress_patterns
        )

    @property
    def has_files_to_send(self) -> bool:
        return bool(results_of(self.space) or self.space.description.sync_out)

    @property
    def on_exit(self) -> tuple[Event, ...]:
        """With nothing to send, one report can take the job to its end."""
        has_work = self.has_files_to_send or any(each.copies for each in self.space.streams)
        return (Event.EXITED,) if has_work else (Event.EXITED, Event.DELIVERED)

    @cached_property
    def _growth(self) -> Growth:
        folders = {stream.file.parent for stream in self.space.streams if stream.copies}
        is_watchable = self.job.spec.has_barrier and not self.space.is_remote
        return Growth([*folders, *[self.space.there / "arrived"] * is_watchable])

    @property
    def can_stream(self) -> bool:
        may_send = self.link.assignment.may_stay and not self.job.control.is_detached
        has_work = self.job.is_at_barrier or bool(self.space.description.sync_out)
        has_copies = any(stream.copies for stream in self.space.streams)
        has_room = may_send and (has_copies or has_work) and self._is_room_reserved
        return has_room and (self.feeds.are_live or has_work)

    @cached_property
    def _is_room_reserved(self) -> bool:
        """Over SSH we keep a channel, and so does each thread that uses the files there."""
        files = sum(isinstance(to, Path) for each in self.space.streams for to in each.copies)
        streams = 1 + files + bool(self.space.description.sync_out)
        self._lack_of_room = self.space.host.reserve(streams)
        return not self._lack_of_room

    def streaming(self, ended: list[int], deadline: float | None) -> Iterator[None]:
        """Send output as it comes, with a turn for the caller each time, until there is news."""
        revision = self.job.revision  # first, since any report can bring news
        if self.job.is_batch:
            self.link.report(Report())  # which takes back what an earlier manager said of a delay
        self.link.show_life()
        ends_at = time.monotonic() + (deadline - time.time() if deadline else math.inf)
        while self.can_stream and self.job.revision == revision:
            self.space.fetch_streams()
            self.feeds.wake()
            self.sync.keep_up()
            self.check_in()
            yield
            if self.job.revision != revision or (left := ends_at - time.monotonic()) <= 0:
                return
            if self._growth.wait(self.link, ended, time.time() + left):
                return

    def check_in(self) -> None:
        """Tell of a subjob's processes, once they are all at its barrier."""
        if not self.job.is_at_barrier or (self.job.control.world and self.job.status.hosts):
            return
        if has_lost_a_process(self.space):
            if not self.space.description.resources.requeue:
                raise GramError(Code.SYSTEM_CANCELLED, DIED_AT_BARRIER)
        elif not self.job.status.hosts and (hosts := arrivals(self.space)):
            self.report(Report(hosts=hosts))

    def move(self, work: Callable[[ProgressMeter], None]) -> Moved | None:
        """Do transfers, and keep the job's status up to date with them. Gives the last figures."""
        meter, told = ProgressMeter(), (Moved(), "")

        def tell() -> None:
            nonlocal told
            if (news := (meter.moved, meter.retry_reason)) != told:
                moved, trouble = told = news
                self.link.report(Report(moved=moved, transfer_error=trouble))

        try:
            self.link.attend(lambda: work(meter), tell)
        except GramError:
            tell()
            raise
        return meter.moved if meter.moved.total_files else None

    def rest(self, until: float | None, watched: int | None = None, delay: str = "") -> NoReturn:
        """Leave the waiting to the gatekeeper. `delay` tells the owner what is in the way."""
        if (
            self.job.is_at_barrier and not self.job.status.hosts
        ):  # no event will tell of its arrival
            until = min(until or float("inf"), time.time() + _ARRIVAL_SECONDS)
        if self._lack_of_room:
            until = min(until or float("inf"), self._next_try_for_room())
            if not self.job.is_at_barrier:  # it has neither yet
                delay = delay or f"its output and synced files must wait: {self._lack_of_room}"
        rest = Rest(self.job.revision, until, delay)
        raise Resting(rest, None if watched is None else os.dup(watched))

    def _next_try_for_room(self) -> float:
        now, (least, most) = time.time(), _ROOM_SECONDS
        age = now - (self.job.status.started_at or now)
        return now + min(max(age / 10, least), most)

    def report(self, report: Report) -> None:
        self.log.write("TRACE", report)
        self.link.report(report)
        job = self.job
        if report.scheduler_id:
            self.log.write("DEBUG", f"submitted to {job.spec.service} as {report.scheduler_id}")
        if report.events:
            level = "ERROR" if job.state is State.FAILED else "INFO"
            exit_code = "" if job.status.exit_code is None else f" exit_code={job.status.exit_code}"
            self.log.write(level, f"{job.state.name}{exit_code} {job.status.reason}".rstrip())
