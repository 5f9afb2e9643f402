"""What to make of a job whose managers, one after another, leave it as it was."""

from typing import NamedTuple

from gram.states import State
from jobmanager.job import Job
from jobmanager.protocol import Rest

BEFORE_QUEUE = (State.UNSUBMITTED, State.STAGE_IN)

_PATIENCE = 8  # deaths in a row, before a job that has not begun fails
_OUT_OF_REACH = 5  # and before any job is said to be out of our reach
_LONG_REST_SECONDS = 3.0
_BARRIER_SECONDS = 5.0  # other sites hold their nodes idle for as long as we look away


class Streak(NamedTuple):
    turns: int = 0
    deaths: int = 0  # those at its end in which the manager left without a word

    def after(
        self, before: Job, job: Job, rest: Rest | None, watched: int | None, now: float
    ) -> "Streak":
        """A long rest paces itself, and a pause on top could overshoot the job's time limit."""
        if job.revision != before.revision:
            return NO_STREAK
        if rest is None:
            return Streak(self.turns + 1, self.deaths + 1)
        is_long = (rest.until or now) - now >= _LONG_REST_SECONDS
        if is_long and rest.revision == job.revision and watched is None:
            return NO_STREAK
        return Streak(self.turns + 1)

    def pause(self, job: Job) -> float:
        """Managers that keep achieving nothing, and ask to be back soon, come ever more slowly."""
        if self.turns < 2:
            return 0
        seconds = min(0.05 * 2.0**self.turns, 10) if self.turns < 40 else 60
        return min(seconds, _BARRIER_SECONDS) if job.is_at_barrier and not self.deaths else seconds

    @property
    def is_out_of_reach(self) -> bool:
        return self.deaths >= _OUT_OF_REACH

    def fails(self, job: Job) -> bool:
        return self.deaths >= _PATIENCE and job.state in BEFORE_QUEUE


NO_STREAK = Streak()
