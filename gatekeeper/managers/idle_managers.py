"""Managers that are done with a job, and wait a short time for another.

A fork of Python, with the pages that it then copies, costs more than all the rest of a short job.
A manager has seen its jobs' proxies, so it serves only one identity, under one account.
"""

from gatekeeper.managers.manager_link import ManagerLink
from gatekeeper.net.reactor import Reactor, Timer, cancel
from jobmanager.model.job import Job

_MAX_IDLE = 16  # Each has about 7 MB of memory that it does not share.
_LIFE_SECONDS = 60.0  # With this limit, a change to an account's groups soon takes effect.


class IdleManagers:
    def __init__(self, reactor: Reactor, seconds: float) -> None:
        self._reactor, self._seconds = reactor, seconds
        self._timers: dict[ManagerLink, Timer] = {}  # the longest idle first

    def take(self, job: Job) -> ManagerLink | None:
        """Return an idle manager of the job's identity and account, if there is one."""
        owner = job.spec.identity, job.spec.account
        for link in reversed(self._timers):
            if (link.job.spec.identity, link.job.spec.account) == owner and not link.is_lost:
                cancel(self._timers.pop(link))
                return link
        return None

    def keep_or_close(self, link: ManagerLink) -> None:
        left = min(self._seconds, link.forked_at + _LIFE_SECONDS - self._reactor.seconds())
        if not link.is_free or left <= 0:
            link.close()
            return
        self._timers[link] = self._reactor.callLater(left, self._close, link)
        if len(self._timers) > _MAX_IDLE:
            self._close(next(iter(self._timers)))

    def _close(self, link: ManagerLink) -> None:
        cancel(self._timers.pop(link))
        link.close()
