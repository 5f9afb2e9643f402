"""The part that lets an SSH site rest while nobody needs it.

Centres ban users who keep polling their scheduler. So polls pause while no client is connected and
no job needs this machine, and after `idle_seconds` of that the site stops. A client that arrives
after a pause waits until the jobs' states are up to date again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from gatekeeper.config.settings import Settings
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel
from gatekeeper.net.waiters import Waiters
from gatekeeper.polling.polls import Polls
from gram.ssh_site_files import OPEN_JOBS
from gram.states import State
from jobmanager.model.job import Job

_CATCH_UP_SECONDS = 60.0  # the longest that a client waits for it
_CHECK_SECONDS = 0.5


@dataclass
class Attendance:
    reactor: Reactor
    settings: Settings
    polls: Polls
    managers: Managers
    stop_site: Callable[[], None]
    _clients: int = 0
    _open: set[int] = field(default_factory=set)  # the jobs that still need the cluster
    _busy: set[int] = field(default_factory=set)  # those that also need this machine
    _ending: set[int] = field(default_factory=set)  # those whose outcome is being read
    _arrays: set[int] = field(default_factory=set)
    _timer: Timer | None = None

    def __post_init__(self) -> None:
        self._changes = Waiters(self.reactor)
        self._marker = self.settings.folder.parent / OPEN_JOBS

    def open(self) -> None:
        """Call this once every stored job has been observed."""
        self._update_marker()
        self._restart_timer()

    def is_needed(self) -> bool:
        """False while nobody waits for any job. A clean-up that is delayed can wait longer."""
        return bool(self._clients or self._busy - (self.managers.delays.keys() - self._open))

    def observe(self, job: Job) -> None:
        had_jobs = bool(self._open or self._busy)
        is_ending = job.is_with_adapter and job.has_left_scheduler and not job.is_array
        for jobs, belongs in [
            (self._open, not job.state.is_final),
            (self._busy, _needs_this_machine(job)),
            (self._ending, is_ending),
            (self._arrays, job.is_array and job.is_with_adapter),
        ]:
            jobs.add(job.id) if belongs else jobs.discard(job.id)
        if self._timer:
            if job.id not in self._arrays:  # Its tasks may keep ending for days.
                self._restart_timer()
            if had_jobs != bool(self._open or self._busy):
                self._update_marker()
        self._changes.notify(job.id)

    def add_client(self) -> None:
        """Count a client's connection. The client may have just logged in, so retry at once."""
        self._clients += 1
        if self._clients == 1:
            self.managers.retry_delayed()
        self.polls.resume()

    def remove_client(self) -> None:
        self._clients -= 1
        self._restart_timer()

    async def catch_up(self) -> None:
        """Wait for the polls that were put off, and for the outcomes of the jobs that had ended."""
        deadline = self.reactor.seconds() + _CATCH_UP_SECONDS
        await self.polls.await_resumed(_CATCH_UP_SECONDS)
        for job_id in list(self._arrays):
            await self.managers.refresh_array(job_id, max(0, deadline - self.reactor.seconds()))
        for job_id in list(self._ending):
            while job_id in self._ending and job_id not in self.managers.delays:
                if self.reactor.seconds() > deadline:
                    return
                await self._changes.wait(job_id, _CHECK_SECONDS)

    def _update_marker(self) -> None:
        """Tell commands whether they must log in to learn the state of any job."""
        self._marker.touch() if self._open or self._busy else self._marker.unlink(missing_ok=True)

    def _restart_timer(self) -> None:
        cancel(self._timer)
        self._timer = self.reactor.callLater(self.settings.idle_seconds, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        self._restart_timer() if self.is_needed() else self.stop_site()


def _needs_this_machine(job: Job) -> bool:
    """True unless the job could stay as it is, or go on in its scheduler, with the site stopped."""
    if job.state.is_final or job.is_failing or job.next_order:
        return job.needs_manager
    if job.held_before:
        return job.follows_rules and job.spec.needs_site
    sends_files = job.control.stages_out or job.spec.streams_out
    needs_watching = sends_files or job.spec.has_barrier or job.spec.adapter.startswith("fork@")
    needs_watching |= job.spec.needs_site or bool(job.status.interruption)
    needs_watching |= bool(job.status.tasks and job.status.tasks.held_back)
    return (
        needs_watching
        or not job.is_polled
        or job.has_left_scheduler
        or job.state is State.STAGE_OUT
    )
