"""The dependencies between jobs, which make a job wait until others have ended.

They wait here and not in a scheduler, because each scheduler gets it wrong in its own way. Slurm
counts a job that it no longer lists as a success, and Grid Engine counts any end as one. No
scheduler knows of stage-out, or of jobs at another service.
"""

from collections import defaultdict
from contextlib import suppress

from gatekeeper.net.reactor import spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.model.job import Job


class Dependencies:
    """The record of which jobs wait for which. It is rebuilt from the store at each start."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # Each waiting job has the jobs that it waits for, and whether each of them must succeed.
        self._awaited: dict[int, dict[int, bool]] = {}
        self._waiters: defaultdict[int, set[int]] = defaultdict(set)

    def observe(self, job: Job) -> None:
        if not job.awaits_other_jobs:
            for other in self._awaited.pop(job.id, {}):
                self._waiters.get(other, set()).discard(job.id)
        elif job.id not in self._awaited:
            self._start_waiting(job)
        if job.state.is_final:
            for waiter in self._waiters.pop(job.id, ()):
                self._dependency_ended(waiter, job.id, job)

    def _start_waiting(self, job: Job) -> None:
        awaited = dict.fromkeys(job.control.runs_after, False)
        self._awaited[job.id] = awaited | dict.fromkeys(job.control.depends_on, True)
        for other_id in list(self._awaited[job.id]):
            other = None  # A job that has expired was seen to succeed long ago.
            with suppress(NoSuchJob):
                other = self._store.job(other_id)
            if other and not other.state.is_final:
                self._waiters[other_id].add(job.id)
            else:
                self._dependency_ended(job.id, other_id, other)

    def _dependency_ended(self, job_id: int, other_id: int, other: Job | None) -> None:
        must_succeed = self._awaited[job_id].pop(other_id)
        change = self._store.change_with_retries
        if other and must_succeed and (other.state is State.FAILED or other.status.exit_code):
            exit_code = other.status.exit_code
            failure = "failed" if other.state is State.FAILED else f"exited with {exit_code}"
            reason = f"the job depends on {other.spec.contact}, which {failure}"
            spawn(change(job_id, lambda job: job.with_failure(Code.SYSTEM_CANCELLED, reason)))
            self._awaited[job_id][other_id] = True  # Now the other dependencies cannot free it.
        elif not self._awaited[job_id]:
            spawn(change(job_id, lambda job: job.with_control(depends_on=(), runs_after=())))
