"""Waiting jobs that do not start, because their owner is banned or may not act as their account.

They wait and do not fail, since a grid-mapfile may be wrong for a moment while it is rewritten.
"""

from collections.abc import Callable

from gatekeeper.auth.authorization import Authorizer
from gatekeeper.net.reactor import Reactor, pause, spawn
from gatekeeper.store.store import Store
from gram.errors import GramError
from jobmanager.model.job import Job

_CHECK_SECONDS = 2.0

_Owner = tuple[str, str]  # an identity and an account
_Rank = tuple[int, float]  # the order in which jobs get a slot


class WithheldJobs:
    """The withheld jobs of each owner, whose rights are checked again and again."""

    def __init__(self, reactor: Reactor, store: Store, authorizer: Authorizer) -> None:
        self._reactor, self._store, self._authorizer = reactor, store, authorizer
        self._withheld: dict[_Owner, tuple[str, dict[int, _Rank]]] = {}  # the reason, and the jobs
        self.on_release: Callable[[int], None] = lambda job_id: None

    async def withholds(self, job: Job) -> bool:
        """Return True if the job must not start now. `on_release` is called once it may."""
        owner = job.spec.identity, job.spec.account
        refusal = "" if owner in self._withheld else await self._refusal_of(owner)
        if refusal and owner not in self._withheld:
            self._withheld[owner] = refusal, {}
            spawn(self._await_rights(owner))
        if owner in self._withheld:
            self._withheld[owner][1][job.id] = -job.control.priority, job.status.accepted_at
        return owner in self._withheld

    def reason_for(self, job: Job) -> str:
        """Return why the job is withheld, or ""."""
        reason, _ = self._withheld.get((job.spec.identity, job.spec.account), ("", ()))
        return f"the job is not started, because {reason}" if reason and job.awaits_approval else ""

    async def _await_rights(self, owner: _Owner) -> None:
        await pause(self._reactor, _CHECK_SECONDS)
        while await self._refusal_of(owner):
            await pause(self._reactor, _CHECK_SECONDS)
        _, ranks = self._withheld.pop(owner)
        for job_id in sorted(ranks, key=ranks.__getitem__):
            self.on_release(job_id)

    async def _refusal_of(self, owner: _Owner) -> str:
        """Return why the identity may not use the account, or ""."""
        try:
            await self._authorizer.check_rights(self._store.caller(*owner), owner[1])
        except GramError as error:
            return str(error)
        return ""
