"""One manager's work on one job: the state and the helpers that its steps share."""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

from adapters.errors import Unavailable
from gass.meter import ProgressMeter
from gram.errors import Code, GramError
from gram.locations import local_path
from gram.moved import Moved
from gram.states import State
from gram.usage import Usage
from jobmanager.actions.progress import read_progress
from jobmanager.link import Link, StartWaiting
from jobmanager.model.job import Job
from jobmanager.model.lifecycle import Event
from jobmanager.model.protocol import Wait
from jobmanager.model.reports import DIED_AT_BARRIER, Report
from jobmanager.staging.stage_out import FileSync
from jobmanager.staging.streams import StreamCopiers
from jobmanager.staging.transfers import Transfers
from jobmanager.workspace.barrier import arrived_hosts, has_exited_process
from jobmanager.workspace.file_watcher import FileWatcher
from jobmanager.workspace.layout import Workspace

if TYPE_CHECKING:
    from jobmanager.runners.rules import Rules

_ARRIVAL_SECONDS = 0.5
_DEFAULT_LOG_PATTERN = "gram_$(DATE).log"
_DEFAULT_LOG_LEVELS = frozenset({"FATAL", "ERROR", "WARN", "INFO"})


def is_past(deadline: float | None) -> bool:
    return deadline is not None and time.time() >= deadline


class ManagerRun:
    """The link, the workspace and the transfers of one manager's work on a job."""

    def __init__(self, link: Link, workspace: Workspace) -> None:
        self.link, self.workspace = link, workspace
        self.transfers = Transfers(workspace, link)
        # The rules do not apply to a job that was found to have ended, until it changes again.
        self.revision_without_rules: int | None = None
        self._destinations = [place for stream in workspace.streams for place in stream.copies]

    @property
    def job(self) -> Job:
        return self.link.job.on_current_clock()

    @property
    def deadline(self) -> float | None:
        """The time at which a running job reaches its `max_wall_time`, if it has one."""
        job, limit = self.job, self.workspace.resources.wall_seconds
        if not limit or job.state is not State.ACTIVE or job.status.started_at is None:
            return None
        return job.status.started_at + limit

    @property
    def follows_rules(self) -> bool:
        return self.job.follows_rules and self.revision_without_rules != self.job.revision

    def rules(self) -> "Rules":
        from jobmanager.runners.rules import Rules  # Few jobs need the ClassAd parser.

        return Rules(self.job, self.workspace.description)

    def until_next_rule(self, until: float | None) -> float | None:
        """Return `until`, or the time at which one of the job's rules applies if that is sooner."""
        times = until, self.rules().next_time() if self.follows_rules else None
        return min(filter(None, times), default=None)

    @cached_property
    def stream_copiers(self) -> StreamCopiers:
        return StreamCopiers(self.transfers)

    @cached_property
    def sync(self) -> FileSync:
        return FileSync(self.transfers)

    def progress(self) -> dict[str, str]:
        patterns = self.link.assignment.progress_patterns
        return read_progress(self.workspace.disk, self.workspace.run_folder, patterns)

    @property
    def has_files_to_send(self) -> bool:
        return bool(self.workspace.stage_out or self.workspace.description.sync_out)

    def report_exit(self, exit_code: int, usage: Usage, reason: str = "") -> None:
        """Report the job's exit. With nothing to send, the same report takes it to its end."""
        started = [Event.STARTED] if self.job.state is State.PENDING else []
        delivered = [] if self.has_files_to_send or self._destinations else [Event.DELIVERED]
        self.report(
            Report(
                events=(*started, Event.EXITED, *delivered),
                exit_code=exit_code,
                reason=reason,
                stream_sizes=self.workspace.stream_sizes(),
                progress=self.progress(),
                usage=usage,
            )
        )

    @cached_property
    def _watcher(self) -> FileWatcher:
        folders = {stream.file.parent for stream in self.workspace.streams if stream.copies}
        if self.job.spec.has_barrier and not self.workspace.is_remote:
            folders.add(self.workspace.run_folder / "arrived")
        return FileWatcher(folders)

    @property
    def can_stream(self) -> bool:
        """True if this manager may stay while the job runs, and has work to do meanwhile."""
        may_send = self.link.assignment.may_stay and not self.job.control.is_detached
        has_work = self.job.is_at_barrier or bool(self.workspace.description.sync_out)
        return may_send and (has_work or self.stream_copiers.are_running)

    def stream_output(self, ended: list[int], deadline: float | None) -> Iterator[None]:
        """Send output as it is written, and yield after each round.

        Stop when the job is updated, a descriptor in `ended` is readable, or the deadline passes.
        """
        revision = self.job.revision  # It is read first, since any report can bring an update.
        if self.job.is_batch:
            self.link.report(Report())  # This clears a delay that an earlier manager has reported.
        self.link.report_alive()
        deadline = self.until_next_rule(deadline)
        ends_at = time.monotonic() + (deadline - time.time() if deadline else math.inf)
        while self.can_stream and self.job.revision == revision:
            self.workspace.fetch_streams()
            self.stream_copiers.wake()
            self.sync.start()
            self.report_arrival()
            yield
            seconds_left = ends_at - time.monotonic()
            if self.job.revision != revision or seconds_left <= 0:
                return
            if self._watcher.wait(self.link, ended, time.time() + seconds_left):
                return

    def report_arrival(self) -> None:
        """Report the hosts of a subjob's processes, once they are all at its barrier."""
        if not self.job.is_at_barrier or (self.job.control.world and self.job.status.hosts):
            return
        if has_exited_process(self.workspace):
            if not self.workspace.resources.requeue:
                raise GramError(Code.SYSTEM_CANCELLED, DIED_AT_BARRIER)
        elif not self.job.status.hosts and (hosts := arrived_hosts(self.workspace)):
            self.report(Report(hosts=hosts))

    def transfer(self, work: Callable[[ProgressMeter], None]) -> Moved | None:
        """Run transfers and report their progress. Return the final figures, if there are any."""
        meter, last_report = ProgressMeter(), Report(moved=Moved())

        def report_progress() -> None:
            nonlocal last_report
            report = Report(moved=meter.moved, transfer_error=meter.retry_reason)
            if report != last_report:
                last_report = report
                self.link.report(report)

        try:
            self.link.run_cancellable(lambda: work(meter), report_progress)
        except GramError:
            report_progress()
            raise
        return meter.moved if meter.moved.total_files else None

    def return_job(
        self, until: float | None, watched: int | None = None, delay: str = ""
    ) -> NoReturn:
        """Return the job to the gatekeeper, which does the waiting. `delay` is the reason shown."""
        if self.job.is_at_barrier and not self.job.status.hosts:  # No event reports an arrival.
            until = min(until or math.inf, time.time() + _ARRIVAL_SECONDS)
        descriptor = None if watched is None else os.dup(watched)
        raise StartWaiting(Wait(self.job.revision, self.until_next_rule(until), delay), descriptor)

    def report(self, report: Report) -> None:
        self.log("TRACE", report)
        self.link.report(report)
        job = self.job
        if report.scheduler_id:
            self.log("DEBUG", f"submitted to {job.spec.service} as {report.scheduler_id}")
        if report.events:
            level = "ERROR" if job.state is State.FAILED else "INFO"
            exit_code = "" if job.status.exit_code is None else f" exit_code={job.status.exit_code}"
            self.log(level, f"{job.state.name}{exit_code} {job.status.reason}".rstrip())

    def log(self, level: str, message: object) -> None:
        """Write to the log that a request can ask for with `log_level` and `log_pattern`."""
        workspace, pattern = self.workspace, self.workspace.description.log_pattern
        levels = workspace.description.log_levels or (_DEFAULT_LOG_LEVELS if pattern else ())
        if level not in levels:
            return
        now, home, job = datetime.now(UTC), workspace.home, workspace.job
        names = {"DATE": f"{now:%Y%m%d}", "HOME": str(home), "LOGNAME": job.spec.account}
        pattern = pattern or _DEFAULT_LOG_PATTERN
        name = re.sub(r"\$\((\w+)\)", lambda match: names.get(match[1], match[0]), pattern)
        line = f"{now:%Y-%m-%dT%H:%M:%SZ} {level} job={job.id} {ascii(str(message))[1:-1]}\n"
        with suppress(OSError, Unavailable):  # A log that cannot be written does not fail the job.
            workspace.disk.append(local_path(name, home, home), [line.encode()])
