"""The polls of the schedulers. One manager asks about all of an account's jobs at a service."""

from collections.abc import Callable
from dataclasses import dataclass, field

from common.retry import Backoff
from gatekeeper.config.settings import Settings
from gatekeeper.managers.pool import Managers
from gatekeeper.net.reactor import Reactor, Timer, cancel, spawn
from gatekeeper.net.waiters import Waiters
from gatekeeper.store.errors import try_to_store
from gatekeeper.store.store import Store
from jobmanager.model.job import Job
from jobmanager.model.protocol import Action
from jobmanager.model.reports import Report

_FIRST_SECONDS = 0.2  # No job starts sooner than this.
_SHORTEST_GAP_SECONDS = 1.0
_WATCHED_GAP_SECONDS = 0.5  # at an SSH site with one job, for which its user is likely waiting
_RETRY_SECONDS = 0.5  # A client may have logged in since a poll failed.
_MAX_TIME_SHARE = 0.25  # of all time for polls, and of a young job's age for a poll's lateness
_LONGEST_BACK_OFF = 4  # times poll_seconds

PollKey = tuple[str, str, str]  # the account, service and adapter of the jobs in one poll


@dataclass
class _PollGroup:
    """The jobs that one poll covers, and the timing of that poll."""

    longest_gap: float
    is_at_ssh_site: bool = False
    # The manager is given each job's scheduler id, folder, last phase and reason for that phase.
    jobs: dict[int, tuple[str, str, str, str]] = field(default_factory=dict)
    sent_orders: dict[int, object] = field(default_factory=dict)
    change_expected_at: float = 0  # when an order was last sent, or a manager asked for a poll
    polled_at: float = 0
    duration: float = 0  # of the last poll
    failures: int = 0
    error: str = ""
    is_polling: bool = False
    is_paused: bool = False  # A poll has been put off, since nobody was waiting for its result.
    is_resuming: bool = False  # That poll is under way.
    timer: Timer | None = None

    def due(self, now: float) -> float:
        """Return the time of the next poll. Polls get rarer as a change gets less likely."""
        quiet = max(0, self.polled_at - self.change_expected_at) * _MAX_TIME_SHARE
        is_watched = self.is_at_ssh_site and len(self.jobs) == 1
        shortest = _WATCHED_GAP_SECONDS if is_watched else _SHORTEST_GAP_SECONDS
        gap = max(shortest, quiet, self.duration / _MAX_TIME_SHARE)
        gaps = Backoff(min(gap, self.longest_gap), self.longest_gap * _LONGEST_BACK_OFF)
        earliest = now + min(_FIRST_SECONDS, self.longest_gap)
        return max(self.polled_at + gaps.pause(self.failures), earliest)


@dataclass
class Poller:
    """The base of the parts that poll jobs through managers, and store what those find."""

    reactor: Reactor
    settings: Settings
    store: Store
    managers: Managers


@dataclass
class Polls(Poller):
    """The part that times the polls of the schedulers."""

    is_wanted: Callable[[], bool] = lambda: True  # While this is false, polls are put off.
    _groups: dict[PollKey, _PollGroup] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._polled = Waiters(self.reactor)

    def resume(self) -> None:
        """Make each poll now that has been put off, has failed, or has not been made yet."""
        for key, group in list(self._groups.items()):
            has_failed = group.error and self.reactor.seconds() > group.polled_at + _RETRY_SECONDS
            if (group.is_paused or has_failed or not group.polled_at) and not group.is_polling:
                cancel(group.timer)
                group.is_resuming = True
                spawn(self._poll(key, group))

    async def await_resumed(self, seconds: float) -> None:
        for key in [key for key, group in self._groups.items() if group.is_resuming]:
            if key in self._groups and self._groups[key].is_resuming:
                await self._polled.wait(key, seconds)

    def observe(self, job: Job) -> None:
        group, status = self._groups.get(poll_key(job)), job.status
        if job.is_polled:
            if not group:
                service = self.settings.service_of(job)
                group = _PollGroup(
                    service.poll_seconds if service else 60, bool(self.settings.ssh_address)
                )
                self._groups[poll_key(job)] = group
            folder = job.spec.remote_folder or job.spec.folder
            scheduler_id = status.scheduler_id or ""
            group.jobs[job.id] = scheduler_id, folder, status.phase, status.phase_reason
            sent_orders = status.sent_hold, status.sent_suspend, status.sent_cancel_at
            if group.sent_orders.get(job.id) != sent_orders:
                group.sent_orders[job.id] = sent_orders
                self.poll_soon(job)
        elif group:
            group.jobs.pop(job.id, None)
            group.sent_orders.pop(job.id, None)

    def poll_soon(self, job: Job) -> None:
        """Poll the job's scheduler often for a while, because a change is likely."""
        if group := self._groups.get(poll_key(job)):
            group.change_expected_at = self.reactor.seconds()
            self._plan(poll_key(job), group)

    def error_for_job(self, job: Job) -> str:
        """Return why the last poll for the job failed, or ""."""
        group = self._groups.get(poll_key(job))
        return group.error if group and job.is_polled else ""

    def error_for_service(self, service: str) -> str:
        """Return why the last poll for any account at the service failed, or ""."""
        errors = (group.error for (_, name, _), group in self._groups.items() if name == service)
        return next(filter(None, errors), "")

    def has_others_like(self, job: Job) -> bool:
        """Return True if the job's account has jobs at the job's scheduler."""
        return poll_key(job) in self._groups and bool(self._groups[poll_key(job)].jobs)

    def _plan(self, key: PollKey, group: _PollGroup) -> None:
        now = self.reactor.seconds()
        if group.is_polling or (group.timer and group.timer.getTime() <= group.due(now)):
            return
        cancel(group.timer)
        delay = group.due(now) - now
        group.timer = self.reactor.callLater(delay, lambda: spawn(self._poll(key, group)))

    async def _poll(self, key: PollKey, group: _PollGroup) -> None:
        if not group.jobs:
            del self._groups[key]
            return
        group.timer, group.is_paused = None, not self.is_wanted()
        if group.is_paused:
            return
        group.is_polling, group.polled_at = True, self.reactor.seconds()
        try:
            asked = dict(group.jobs)
            updates, group.error = await self.managers.poll(Action.POLL, asked)
            group.duration = self.reactor.seconds() - group.polled_at
            group.failures = group.failures + 1 if group.error else 0
            reports = {
                job_id: Report(sighting=seen.sighting)
                for job_id, seen in updates.items()
                # A job that has been started again in the meantime has another scheduler id.
                if group.jobs.get(job_id, ("",))[0] == asked[job_id][0]
            }
            await try_to_store(map(self.store.apply, reports, reports.values()))
        finally:
            group.is_polling = group.is_resuming = False
            self._polled.notify(key)
            self._plan(key, group)


def poll_key(job: Job) -> PollKey:
    return job.spec.account, job.spec.service, job.spec.adapter
