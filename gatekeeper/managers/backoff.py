"""The back-off for a job whose managers, one after another, make no progress."""

from typing import NamedTuple

from common.retry import Backoff
from gram.states import State
from jobmanager.model.columns import changed_columns
from jobmanager.model.job import Job
from jobmanager.model.protocol import Wait

BEFORE_QUEUE = (State.UNSUBMITTED, State.STAGE_IN)

_DEATHS_TO_FAIL = 8  # in a row, after which a job that has not been queued fails
_DEATHS_TO_BE_UNREACHABLE = 5  # in a row, after which any job counts as unreachable
_PAUSES = Backoff(0.05, 10)
_LONG_WAIT_SECONDS = 3.0
_BARRIER_SECONDS = 5.0  # the longest pause at a barrier, where other sites' nodes stand idle
_NOT_A_STEP = {"revision", "sequence", "staged_in", "staged_out", "transfer_error", "progress"}


class ManagerBackoff(NamedTuple):
    """The count of a job's latest managers that have made no progress."""

    runs: int = 0
    deaths: int = 0  # how many of the last runs ended with the manager's death
    furthest: int = 0  # the furthest that a manager which died got with the job's transfers

    def after(
        self,
        before: Job,
        job: Job,
        wait: Wait | None,
        watched: int | None,
        now: float,
        has_reported: bool = False,
    ) -> "ManagerBackoff":
        """Return the back-off after one more manager. `wait` is None if that manager died."""
        if wait is None:
            return self._after_death(before, job, has_reported)
        is_routine_check = job.is_array and not wait.delay
        if job.revision != before.revision or is_routine_check:
            return NO_BACKOFF
        # A long wait needs no pause, and an added pause could overshoot the job's time limit.
        is_long = (wait.until or now) - now >= _LONG_WAIT_SECONDS
        if is_long and wait.revision == job.revision and watched is None:
            return NO_BACKOFF
        return ManagerBackoff(self.runs + 1)

    def _after_death(self, before: Job, job: Job, has_reported: bool) -> "ManagerBackoff":
        if changed_columns(job, before).keys() - _NOT_A_STEP:
            return NO_BACKOFF
        if has_reported and job.is_with_adapter:  # It reached the job, and only had to watch it.
            return ManagerBackoff(self.runs + 1)
        # A transfer that starts over reports new figures each time. Only a new best is progress.
        furthest = max(self.furthest, _amount_staged(before))
        if _amount_staged(job) > furthest:
            return ManagerBackoff(furthest=_amount_staged(job))
        return ManagerBackoff(self.runs + 1, self.deaths + 1, furthest)

    def pause(self, job: Job) -> float:
        """Return the minimum number of seconds before the job's next manager may start."""
        runs = self.deaths or self.runs
        if runs < 2:
            return 0
        seconds = _PAUSES.pause(runs) if runs < 40 else 60
        return min(seconds, _BARRIER_SECONDS) if job.is_at_barrier and not self.deaths else seconds

    @property
    def is_unreachable(self) -> bool:
        return self.deaths >= _DEATHS_TO_BE_UNREACHABLE

    def fails(self, job: Job) -> bool:
        """True if the job must fail now. A job that may be running never does."""
        return self.deaths >= _DEATHS_TO_FAIL and job.state in BEFORE_QUEUE


NO_BACKOFF = ManagerBackoff()


def _amount_staged(job: Job) -> int:
    figures = {State.STAGE_IN: job.status.staged_in, State.STAGE_OUT: job.status.staged_out}
    staged = figures.get(job.state)
    return staged.bytes + staged.files if staged else 0
