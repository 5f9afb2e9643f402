"""The decisions of a co-allocator, be it a client or a gatekeeper."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from duroc.request import Start, Terms, Timing
from gram.errors import Code
from gram.subjob import World


@dataclass(frozen=True, kw_only=True)
class Standing:
    """What is known of a subjob."""

    terms: Terms
    hosts: str | None = None  # once it has checked in; empty if it is to be no one's peer
    has_ended: bool = False
    failure_code: int = 0
    reason: str = ""
    exit_code: int = 0
    was_released: bool = False

    @property
    def is_awaited(self) -> bool:
        return self.terms.start is not Start.NONE and self.hosts is None and not self.has_ended


@dataclass(frozen=True)
class Failure:
    code: int
    reason: str


def failure_in(standings: Sequence[Standing]) -> Failure | None:
    """That which ends the whole request."""
    failed = [each for each in standings if each.failure_code]
    fatal = [each for each in failed if each.terms.start is Start.STRICT]
    for each in fatal or (failed if len(failed) == len(standings) else []):
        return Failure(each.failure_code, f"{each.terms.label} failed: {each.reason}")
    return None


@dataclass
class Barrier:
    timing: Timing
    began_at: float
    _strict_in_at: float | None = None

    def is_ready(self, standings: Sequence[Standing], now: float) -> bool:
        """Loose subjobs are waited for only a little longer than the strict ones."""
        awaited = [each for each in standings if each.is_awaited]
        is_anyone_in = any(each.hosts is not None and not each.has_ended for each in standings)
        if any(each.terms.start is Start.STRICT for each in awaited) or (
            awaited and not is_anyone_in
        ):
            self._strict_in_at = None
            return False
        self._strict_in_at = self._strict_in_at or now
        is_patient = now < min(
            self._strict_in_at + self.timing.loose_seconds, self._deadline(standings)
        )
        return now >= _not_before(standings) and not (awaited and is_patient)

    def overdue(self, standings: Sequence[Standing], now: float) -> Failure | None:
        if now < self._deadline(standings) or self.is_ready(standings, now):
            return None
        late = ", ".join(each.terms.label for each in standings if each.is_awaited)
        reason = f"{late} did not reach the barrier in time; give a longer barrier_timeout"
        return Failure(Code.COMMIT_OVERDUE, reason)

    def next_moment(self, standings: Sequence[Standing], now: float) -> float | None:
        """When its answers may change by themselves."""
        loose = self._strict_in_at + self.timing.loose_seconds if self._strict_in_at else 0
        moments = self._deadline(standings), _not_before(standings), loose
        return min((each for each in moments if now < each < float("inf")), default=None)

    def _deadline(self, standings: Sequence[Standing]) -> float:
        start = max(self.began_at, _not_before(standings))
        return start + (self.timing.barrier_seconds or float("inf"))


def _not_before(standings: Sequence[Standing]) -> float:
    return max((each.terms.not_before for each in standings if not each.has_ended), default=0)


def world_of(standings: Iterable[Standing], *, is_relayed: bool) -> World:
    """Those who will know of each other."""
    visible = (each for each in standings if not (each.terms.is_hidden or each.has_ended))
    return World({each.terms.index: each.hosts for each in visible if each.hosts}, is_relayed)


def decisive(standings: Iterable[Standing]) -> Standing | None:
    """The first that did not end well. A loose one that dropped out early has no say."""
    counted = (
        each for each in standings if each.was_released or each.terms.start is not Start.LOOSE
    )
    return next((each for each in counted if each.failure_code or each.exit_code), None)
