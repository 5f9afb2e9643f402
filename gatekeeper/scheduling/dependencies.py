"""The dependencies between jobs, which make a job wait until others have ended.

They wait here and not in a scheduler, because each scheduler gets it wrong in its own way. Slurm
counts a job that it no longer lists as a success, and Grid Engine counts any end as one. No
scheduler knows of stage-out, or of jobs at another service.

An SSH site may be switched off, so there a job is chained to its parents in the scheduler if that
is possible. The scheduler only delays it, and its own script checks that the parents succeeded.
"""

from collections import defaultdict
from contextlib import suppress

from adapters.base import Adapter
from adapters.registry import BUILT_IN
from gatekeeper.net.reactor import spawn
from gatekeeper.store.job_rows import NoSuchJob
from gatekeeper.store.store import Store
from gram.errors import Code
from gram.states import State
from jobmanager.model.job import LOST_ID, Job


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
        elif job.status.scheduler_id:
            for waiter in self._waiters.get(job.id, ()):
                self._chain_if_possible(waiter)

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
        self._chain_if_possible(job.id)

    def _dependency_ended(self, job_id: int, other_id: int, other: Job | None) -> None:
        must_succeed = self._awaited[job_id].pop(other_id)
        change = self._store.change_with_retries
        if other and must_succeed and not other.has_succeeded:
            exit_code = other.status.exit_code
            failure = "failed" if other.state is State.FAILED else f"exited with {exit_code}"
            reason = f"the job depends on {other.spec.contact}, which {failure}"
            spawn(change(job_id, lambda job: job.with_failure(Code.SYSTEM_CANCELLED, reason)))
            self._awaited[job_id][other_id] = True  # Now the other dependencies cannot free it.
        elif not self._awaited[job_id]:
            spawn(change(job_id, lambda job: job.with_control(depends_on=(), runs_after=())))
        else:
            self._chain_if_possible(job_id)

    def _chain_if_possible(self, job_id: int) -> None:
        job, awaited = self._store.job(job_id), self._awaited[job_id]
        if job.spec.parents and awaited and not job.control.is_chained:
            with suppress(NoSuchJob):
                if all(_can_chain(job, self._store.job(other)) for other in awaited):
                    change = self._store.change_with_retries
                    spawn(change(job_id, lambda job: job.with_control(is_chained=True)))


def _can_chain(job: Job, parent: Job) -> bool:
    """True if the job's scheduler has the parent, and the parent needs nothing after its exit."""
    is_same = (job.spec.service, job.spec.adapter) == (parent.spec.service, parent.spec.adapter)
    is_listed = parent.status.scheduler_id not in (None, LOST_ID) and not parent.state.is_final
    can_wait = BUILT_IN.get(job.spec.adapter.partition("@")[0], Adapter)._chains_jobs
    has_work_after_exit = parent.control.stages_out or parent.is_array or parent.spec.may_restart
    return is_same and is_listed and can_wait and not has_work_after_exit


class ParentFolders:
    """The part that delays a job's clean-up until the jobs that name it as a parent have ended.

    They may read its exit record and its directory.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._children: defaultdict[int, set[int]] = defaultdict(set)
        self._to_check: set[int] | None = set()  # It is None once all stored jobs are observed.

    def open(self) -> None:
        parents, self._to_check = self._to_check or (), None
        for parent in parents:
            self._check(parent)

    def observe(self, job: Job) -> None:
        for parent in map(int, job.spec.parents):
            children = self._children[parent]
            children.discard(job.id) if job.state.is_final else children.add(job.id)
            self._check(parent)
        if job.control.has_dependents:
            self._check(job.id)

    def _check(self, parent: int) -> None:
        if self._to_check is not None:
            self._to_check.add(parent)
            return

        def edit(job: Job) -> Job:
            return job.with_control(has_dependents=bool(self._children.get(parent)))

        if not self._children.get(parent):
            self._children.pop(parent, None)
        with suppress(NoSuchJob):
            if edit(job := self._store.job(parent)) != job:
                spawn(self._store.change_with_retries(parent, edit))
