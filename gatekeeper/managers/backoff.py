"""What to make of a job whose managers, one after another, leave it as it was."""

from typing import NamedTuple

from gram.states import State
from jobmanager.model.columns import changed_columns
from jobmanager.model.job import Job
from jobmanager.model.protocol import Rest

BEFORE_QUEUE = (State.UNSUBMITTED, State.STAGE_IN)

_PATIENCE = 8  # deaths in a row, before a job that has not begun fails
_OUT_OF_REACH = 5  # and before any job is said to be out of our reach
_LONG_REST_SECONDS = 3.0
_BARRIER_SECONDS = 5.0  # other sites hold their nodes idle for as long as we look away
_NO_STEP = {"revision", "sequence", "staged_in", "staged_out", "transfer_error", "progress"}


class Streak(NamedTuple):
    turns: int = 0
    deaths: int = 0  # those at its end in which the manager died with nothing to show
    furthest: int = 0  # that any of those got with the job's transfers

    def after(
        self,
        before: Job,
        job: Job,
        rest: Rest | None,
        watched: int | None,
        now: float,
        *,
        has_reported: bool = False,
    ) -> "Streak":
        """A long rest paces itself, and a pause on top could overshoot the job's time limit."""
        if rest is None:
            return self._after_death(before, job, has_reported)
        if job.revision != before.revision:
            return NO_STREAK
        is_long = (rest.until or now) - now >= _LONG_REST_SECONDS
        if is_long and rest.revision == job.revision and watched is None:
            return NO_STREAK
        return Streak(self.turns + 1)

    def _after_death(self, before: Job, job: Job, has_reported: bool) -> "Streak":
        """A transfer that starts over has new figures each time, but only a record is headway."""
        if changed_columns(job, before).keys() - _NO_STEP:
            return NO_STREAK
        if has_reported and job.is_with_adapter:  # it got at the job, and had only to watch it
            return Streak(self.turns + 1)
        furthest = max(self.furthest, _how_far(before))
        if (reached := _how_far(job)) > furthest:
            return Streak(furthest=reached)
        return Streak(self.turns + 1, self.deaths + 1, furthest)

    def pause(self, job: Job) -> float:
        """Managers that keep achieving nothing, and ask to be back soon, come ever more slowly."""
        if (turns := self.deaths or self.turns) < 2:
            return 0
        seconds = min(0.05 * 2.0**turns, 10) if turns < 40 else 60
        return min(seconds, _BARRIER_SECONDS) if job.is_at_barrier and not self.deaths else seconds

    @property
    def is_out_of_reach(self) -> bool:
        return self.deaths >= _OUT_OF_REACH

    def fails(self, job: Job) -> bool:
        return self.deaths >= _PATIENCE and job.state in BEFORE_QUEUE


NO_STREAK = Streak()


def _how_far(job: Job) -> int:
    figures = {State.STAGE_IN: job.status.staged_in, State.STAGE_OUT: job.status.staged_out}
    moved = figures.get(job.state)
    return moved.bytes + moved.files if moved else 0
