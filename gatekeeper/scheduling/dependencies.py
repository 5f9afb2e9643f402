"""Jobs that wait for other jobs.

They wait here, and not in a scheduler, each of which gets it wrong in its own way: Slurm takes a
job that it has forgotten for a success, and Grid Engine any end. None knows of stage-out, or of
jobs at another service.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.store.errors import retry_until_stored
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.model.job import Job


class Dependencies:
    """All of this is rebuilt from the store at a start."""

    def __init__(self, reactor: Reactor, store: Store) -> None:
        self._reactor, self._store = reactor, store
        self._awaited: dict[int, dict[int, bool]] = {}  # for each, whether it must succeed
        self._waiters: defaultdict[int, set[int]] = defaultdict(set)

    def observe(self, job: Job) -> None:
        if not job.awaits_other_jobs:
            for other in self._awaited.pop(job.id, {}):
                self._waiters.get(other, set()).discard(job.id)
        elif job.id not in self._awaited:
            self._begin(job)
        if job.state.is_final:
            for waiter in self._waiters.pop(job.id, ()):
                self._settle(waiter, job.id, job)

    def _begin(self, job: Job) -> None:
        awaited = dict.fromkeys(job.control.runs_after, False)
        self._awaited[job.id] = awaited | dict.fromkeys(job.control.depends_on, True)
        for other_id in list(self._awaited[job.id]):
            other = None  # if it has expired, we saw it end well long ago
            with suppress(NoSuchJob):
                other = self._store.job(other_id)
            if other and not other.state.is_final:
                self._waiters[other_id].add(job.id)
            else:
                self._settle(job.id, other_id, other)

    def _settle(self, job_id: int, other_id: int, other: Job | None) -> None:
        must_succeed = self._awaited[job_id].pop(other_id)
        if other and must_succeed and (other.state is State.FAILED or other.status.exit_code):
            outcome = (
                "failed" if other.state is State.FAILED else f"exited with {other.status.exit_code}"
            )
            reason = f"it depends on {other.spec.contact}, which {outcome}"
            spawn(self._change(job_id, lambda job: job.with_failure(Code.SYSTEM_CANCELLED, reason)))
            self._awaited[job_id][other_id] = True  # so that the rest can never free it
        elif not self._awaited[job_id]:
            spawn(self._change(job_id, lambda job: job.with_control(depends_on=(), runs_after=())))

    async def _change(self, job_id: int, edit: Callable[[Job], Job]) -> None:
        await retry_until_stored(self._reactor, job_id, lambda: self._store.change(job_id, edit))
