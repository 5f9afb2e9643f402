"""The decisions that a co-allocator makes, in a client or in the gatekeeper."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from duroc.request import StartType, SubjobTerms, Timing
from gram.errors import Code
from gram.subjob import World


@dataclass(frozen=True, kw_only=True)
class SubjobStatus:
    """The status of a subjob, as its co-allocator knows it."""

    terms: SubjobTerms
    hosts: str | None = None  # set when it reaches the barrier; empty if hidden from the others
    has_ended: bool = False
    failure_code: int = 0
    reason: str = ""
    exit_code: int = 0
    was_released: bool = False

    @property
    def is_awaited(self) -> bool:
        """True if the subjob is expected at the barrier and has not arrived yet."""
        return self.terms.start is not StartType.NONE and self.hosts is None and not self.has_ended


@dataclass(frozen=True)
class SubjobFailure:
    code: int
    reason: str


def fatal_failure(subjobs: Sequence[SubjobStatus]) -> SubjobFailure | None:
    """Return the failure that fails the whole request: of a strict subjob, or of all subjobs."""
    failed = [subjob for subjob in subjobs if subjob.failure_code]
    fatal = [subjob for subjob in failed if subjob.terms.start is StartType.STRICT]
    for subjob in fatal or (failed if len(failed) == len(subjobs) else []):
        return SubjobFailure(subjob.failure_code, f"{subjob.terms.label} failed: {subjob.reason}")
    return None


@dataclass
class Barrier:
    """The rules for when the subjobs are released, and when the wait for them times out."""

    timing: Timing
    began_at: float
    _strict_in_at: float | None = None

    def is_ready(self, subjobs: Sequence[SubjobStatus], now: float) -> bool:
        """True if the subjobs can be released.

        Loose subjobs are waited for only a little longer than the strict ones.
        """
        awaited = {subjob.terms.start for subjob in subjobs if subjob.is_awaited}
        has_arrivals = any(subjob.hosts is not None and not subjob.has_ended for subjob in subjobs)
        if StartType.STRICT in awaited or (awaited and not has_arrivals):
            self._strict_in_at = None
            return False
        self._strict_in_at = self._strict_in_at or now
        loose_until = min(self._loose_deadline(), self._deadline(subjobs))
        return now >= _not_before(subjobs) and not (awaited and now < loose_until)

    def timeout_failure(self, subjobs: Sequence[SubjobStatus], now: float) -> SubjobFailure | None:
        """Return a failure if the barrier has timed out."""
        if now < self._deadline(subjobs) or self.is_ready(subjobs, now):
            return None
        late = ", ".join(subjob.terms.label for subjob in subjobs if subjob.is_awaited)
        reason = f"{late} timed out before reaching the barrier; give a longer barrier_timeout"
        return SubjobFailure(Code.COMMIT_OVERDUE, reason)

    def next_change_time(self, subjobs: Sequence[SubjobStatus], now: float) -> float | None:
        """Return the next time at which the barrier may become ready or time out by itself."""
        times = self._deadline(subjobs), _not_before(subjobs), self._loose_deadline()
        return min((time for time in times if now < time < float("inf")), default=None)

    def _loose_deadline(self) -> float:
        return self._strict_in_at + self.timing.loose_seconds if self._strict_in_at else 0

    def _deadline(self, subjobs: Sequence[SubjobStatus]) -> float:
        start = max(self.began_at, _not_before(subjobs))
        return start + (self.timing.barrier_seconds or float("inf"))


def _not_before(subjobs: Sequence[SubjobStatus]) -> float:
    return max((subjob.terms.not_before for subjob in subjobs if not subjob.has_ended), default=0)


def world_of(subjobs: Iterable[SubjobStatus], *, is_relayed: bool) -> World:
    """Return the world: the subjobs that can exchange messages after the release."""
    visible = (subjob for subjob in subjobs if not (subjob.terms.is_hidden or subjob.has_ended))
    return World({job.terms.index: job.hosts for job in visible if job.hosts}, is_relayed)


def first_unsuccessful(subjobs: Iterable[SubjobStatus]) -> SubjobStatus | None:
    """Return the first subjob that failed or exited with an error. It decides the result.

    A loose subjob that ended before the release does not count.
    """
    counted = (job for job in subjobs if job.was_released or job.terms.start is not StartType.LOOSE)
    return next((subjob for subjob in counted if subjob.failure_code or subjob.exit_code), None)
