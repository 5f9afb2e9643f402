"""Driving one job as far as it can go for now.

What to do next follows from the stored job alone, and every step is stored before its effect.
So a manager that takes over after a crash is just a manager.
"""

import os
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from adapters.base import Running
from adapters.registry import ADAPTERS
from gass.client import Client
from gram.errors import Code, GramError
from gram.locations import Url
from gram.states import Hold, State
from gsi.credential import Credential
from gsi.files import write_private
from gsi.trust import TrustFolder
from jobmanager import script, staging
from jobmanager.checks import STREAM_CODES
from jobmanager.cleanup import clean_up
from jobmanager.growth import Growth
from jobmanager.job import Files, Report
from jobmanager.joblog import JobLog
from jobmanager.lifecycle import Event
from jobmanager.link import Leave, Link
from jobmanager.streams import Feeds
from jobmanager.workspace import Workspace

_LINGER_SECONDS = 0.25  # many jobs end this soon, which saves forking a second manager
_FLUSH_SECONDS = 5.0  # for the last output of a job that has failed


class Manager:
    def __init__(self, link: Link, space: Workspace) -> None:
        self._link, self._space = link, space
        self._adapter = ADAPTERS[link.job.adapter]
        self._trust = TrustFolder(Path(link.assignment.trust_folder))
        self._log = JobLog(space)

    def run(self) -> None:
        try:
            self._space.lock()
        except OSError as error:
            self._do_without_folder(error)
        while self._link.job.needs_manager:
            try:
                self._next_step()()
            except GramError as error:
                self._report(
                    Report(failure_code=error.code, reason=str(error), detail=error.detail)
                )
        revision = self._link.job.revision
        if self._link.job.held_before is Hold.STAGE_OUT and not self._link.job.is_detached:
            self._link.attend(self._feeds.finish)  # the hold is for files, not for a watcher
        self._link.rest(revision)

    def _next_step(self) -> Callable[[], None]:
        job = self._link.job
        if job.is_doomed:
            return self._fail
        if job.has_amendments and not job.discard:
            return self._amend
        return {
            State.UNSUBMITTED: self._begin,
            State.STAGE_IN: self._stage_in,
            State.PENDING: self._submit,
            State.ACTIVE: self._watch,
            State.SUSPENDED: self._watch,
            State.STAGE_OUT: self._stage_out,
            State.DONE: self._clean_up,
            State.FAILED: self._clean_up,
        }[job.state]

    def _begin(self) -> None:
        self._report(Report(events=(Event.BEGUN,)))

    def _stage_in(self) -> None:
        with staging.failing_as(Code.IO, f"cannot prepare the job in {self._space.folder}"):
            self._install_proxy()
            self._link.attend(partial(staging.stage_in, self._space, self._client()))
            script.write_script(self._space)
        self._report(Report(events=(Event.QUEUED,)))

    def _submit(self) -> None:
        job = self._space.submission
        with staging.failing_as(Code.COULD_NOT_RUN, "the job could not be started"):
            if not (scheduler_id := self._adapter.find(job)):
                _check_no_reboot_since(self._link.job.cleared_at or 0)
                scheduler_id = self._adapter.submit(job)
        self._report(Report(events=(Event.STARTED,), scheduler_id=scheduler_id))

    def _watch(self) -> None:
        job, submission = self._link.job, self._space.submission
        seen = self._adapter.observe(submission, job.scheduler_id or "")
        if not isinstance(seen, Running):
            exit_code, sizes = script.read_exit_code(self._space), self._space.stream_sizes()
            self._report(Report(events=(Event.EXITED,), exit_code=exit_code, stream_sizes=sizes))
            return
        try:
            if seen.deadline and time.time() >= seen.deadline:
                raise GramError(
                    Code.SYSTEM_CANCELLED,
                    "it reached its limit of wall time; raise max_wall_time or max_time",
                )
            if not self._follow_wish_to_suspend(seen):
                self._wait_while_running(seen)
        finally:
            os.close(seen.ended)

    def _follow_wish_to_suspend(self, seen: Running) -> bool:
        """Returns whether anything changed. A manager may have died halfway through either."""
        job = self._link.job
        if job.wants_suspension:
            self._adapter.suspend(self._space.submission, job.scheduler_id or "")
        elif seen.is_suspended:
            self._adapter.resume(self._space.submission, job.scheduler_id or "")
        if job.wants_suspension == (job.state is State.SUSPENDED):
            return job.wants_suspension != seen.is_suspended
        self._report(Report(events=(Event.SUSPENDED if job.wants_suspension else Event.RESUMED,)))
        return True

    def _wait_while_running(self, job: Running) -> None:
        """Returns when there is news. With nothing to stream, the gatekeeper does the waiting."""
        link, revision = self._link, self._link.job.revision
        while link.assignment.may_stay and not link.job.is_detached and self._feeds.are_live:
            ended = self._growth.wait(link, [job.ended], job.deadline)
            self._feeds.wake()
            is_late = job.deadline is not None and time.time() >= job.deadline
            if ended or is_late or link.job.revision != revision:
                return
        ended = link.wait([job.ended], time.time() + _LINGER_SECONDS)
        if not ended and link.job.revision == revision:
            link.rest(revision, job.deadline, job.ended)
            raise Leave

    def _stage_out(self) -> None:
        undelivered = self._link.attend(self._feeds.finish)
        self._link.attend(partial(staging.stage_out, self._space, self._client()))
        remark = ""
        for feed in undelivered:
            remark = (
                f"its {feed.stream.name} could not be sent to {feed.destination} "
                f"({staging.cause(feed.error)}); fetch it with globus-job-get-output"
            )
            # A client that has gone away takes nothing from the job's success.
            if not (isinstance(feed.destination, Url) and feed.destination.is_console):
                raise GramError(STREAM_CODES[feed.stream.name], remark)
        self._report(Report(events=(Event.DELIVERED,), reason=remark))

    def _fail(self) -> None:
        job, submission = self._link.job, self._space.submission
        if job.is_with_adapter and (
            scheduler_id := job.scheduler_id or self._adapter.find(submission)
        ):
            self._adapter.cancel(submission, scheduler_id, self._link.assignment.grace_seconds)
        if job.is_cleared and not job.is_detached:
            self._feeds.finish(_FLUSH_SECONDS)
        self._report(Report(events=(Event.FAILED,), stream_sizes=self._space.stream_sizes()))

    def _amend(self) -> None:
        """Put a new proxy or new destinations into effect."""
        job = self._link.job
        if job.state.is_final:
            self._link.attend(self._feeds.finish)
        else:
            self._install_proxy()
            staging.write_remote_io_url(self._space)
        self._report(Report(amendments_applied=job.amendments))

    def _clean_up(self) -> None:
        self._report(Report(files=clean_up(self._space, self._link.job, self._log)))

    def _do_without_folder(self, error: OSError) -> None:
        """A job that has not started can fail. One that has must wait for its disk to return."""
        job = self._link.job
        if job.is_cleared:
            raise error
        if not job.state.is_final:
            reason = f"cannot make the job's folder {job.folder}: {staging.cause(error)}"
            self._report(Report(events=(Event.FAILED,), failure_code=Code.IO, reason=reason))
        self._report(Report(files=Files.GONE))

    def _install_proxy(self) -> None:
        write_private(self._space.proxy, self._link.proxy.encode())

    def _client(self) -> Client:
        proxy = Credential.from_pem(self._link.proxy.encode())
        return Client(proxy, self._link.job.identity, self._trust)

    @cached_property
    def _feeds(self) -> Feeds:
        return Feeds(self._space, self._client)

    @cached_property
    def _growth(self) -> Growth:
        return Growth({stream.file.parent for stream in self._space.streams if stream.copies})

    def _report(self, report: Report) -> None:
        self._log.write("TRACE", repr(report))
        self._link.report(report)
        job = self._link.job
        if report.scheduler_id:
            self._log.write("DEBUG", f"submitted to {job.service} as {report.scheduler_id}")
        if report.events:
            level = "ERROR" if job.state is State.FAILED else "INFO"
            exit_code = "" if job.exit_code is None else f" exit_code={job.exit_code}"
            self._log.write(level, f"{job.state.name}{exit_code} {job.reason}".rstrip())


def _check_no_reboot_since(moment: float) -> None:
    """A job's folder is not synced, so after a power cut it cannot show that the job never ran."""
    if moment < time.time() - time.clock_gettime(time.CLOCK_BOOTTIME):
        raise GramError(
            Code.MAYBE_SUBMITTED,
            "the host restarted just as it was starting, so it may have run; "
            "look for its effects before you submit it again",
        )
