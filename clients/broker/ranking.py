"""Ranking the places that could run a job."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from clients.broker.matcher import Ground, Need, RuledOut, ground, ways_of
from clients.broker.site_query import Offer, survey
from clients.terminal.progress import Tell
from clients.transport.index import Listing, current_index
from clients.transport.retry import is_passing
from clients.transport.user import User
from duroc.request import MAX_ALTERNATIVES, Alternative, Subjob
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request

_FRESH_SECONDS = 30.0
_MOST_REASONS = 8


_Fit = tuple[tuple[float, ...], Offer, Ground]  # the lowest of the first is the best


@dataclass(frozen=True)
class Wanted:
    request: Request
    rank: Callable[[Offer], float] | None = None  # the higher, the better; raises `RuledOut`
    wishes: tuple[Relation, ...] = ()  # for services that take them

    @property
    def whole(self) -> Request:
        operands = self.request.operands if isinstance(self.request, Boolean) else (self.request,)
        return Boolean("&", (*operands, *self.wishes))


@dataclass(frozen=True)
class Choice:
    contact: ServiceContact
    request: Boolean
    offer: Offer | None = None
    count: int = 1
    unmet: tuple[Relation, ...] = ()  # of the wishes

    def __str__(self) -> str:
        return str(self.offer or self.contact)


class Broker:
    """It counts the jobs that it has placed, so that a sweep spreads. For one thread."""

    def __init__(
        self, user: User, site: ServiceContact | None, explain: Tell | None = None
    ) -> None:
        """With no `site`, it chooses from the index."""
        self.user, self._explain, self._is_named = user, explain, site is not None
        self._listings = [Listing.of(site)] if site else list(current_index().values())
        self._told: set[str] = set()
        self._has_chosen = False
        self._survey()

    def _survey(self) -> None:
        self._asked_at = math.inf
        self._reports = survey(self.user, self._listings, is_patient=self._is_named)
        self._placed, self._asked_at = Counter[Offer](), time.monotonic()

    def choices(self, wanted: Wanted, label: str = "") -> list[Choice]:
        """The best first, which is taken to be used. Raises `GramError` if there is none."""
        ways = ways_of(wanted.request)
        if time.monotonic() > self._asked_at + _FRESH_SECONDS:
            self._asked_at = math.inf  # meanwhile, a site that is down holds up nobody
            threading.Thread(target=self._survey, daemon=True).start()
        fits, reasons = self._fits(ways, wanted)
        if not fits and self._has_chosen:  # what we know may be out of date
            self._survey()
            fits, reasons = self._fits(ways, wanted)
        self._has_chosen = True
        if not fits:
            raise self._refusal(reasons)
        fits.sort(key=lambda each: each[0])
        if self._explain:
            lines = [self._account(*each, is_first=each is fits[0]) for each in fits]
            for line in (*lines, *(each for each in reasons if each not in self._told)):
                self._explain(f"{label}: {line}" if label else line)
            self._told.update(reasons)
        choices = [_choice(offer, found, wanted.wishes) for _, offer, found in fits]
        self.count(choices[0], +1)
        return choices

    def _fits(self, ways: list[list[Need]], wanted: Wanted) -> tuple[list[_Fit], list[str]]:
        reasons, fits = self._absentees(), list[_Fit]()
        for number, way in enumerate(ways):
            which = f"alternative {number + 1}: " * (len(ways) > 1)
            for queues in self._services(way):
                for offer in queues:
                    try:
                        found, rank = self._matched(way, wanted, offer)
                    except RuledOut as reason:
                        reasons.append(f"{offer}: ruled out: {which}{reason}")
                    else:
                        load = self._load(offer, found.count)
                        fits.append(
                            ((bool(offer.trouble), -rank, load > 1, number, load), offer, found)
                        )
                        break
        return fits, reasons

    def _matched(self, way: Sequence[Need], wanted: Wanted, offer: Offer) -> tuple[Ground, float]:
        if offer.closed:
            raise RuledOut(offer.closed)
        for need in way:
            name, is_exact = need.relation.name, need.relation.operator == "="
            if name == "application" and not need.is_met_by(list(offer.applications)):
                raise RuledOut(f"it does not offer {need}")
            if name == "queue" and is_exact and offer.scheduler == "fork" and not self._is_named:
                raise RuledOut("it has no queues")
        return ground(way, offer), wanted.rank(offer) if wanted.rank else 0

    @property
    def absentee(self) -> GramError | None:
        """The fault of a site that may yet come back."""
        return next(
            (each.error for each in self._reports if each.error and is_passing(each.error)), None
        )

    def count(self, choice: Choice, sign: int) -> None:
        """A job has gone there, or has left."""
        if choice.offer:
            self._placed[choice.offer] += sign * choice.count

    def placed(self, subjob: Subjob) -> Subjob:
        """With places for those of its alternatives that name none."""
        alternatives: list[Alternative] = []
        for is_named, some in groupby(subjob.alternatives, lambda each: bool(each.contact)):
            if is_named:
                alternatives += some
                continue
            ways = tuple(each.request for each in some)
            wanted = Wanted(Boolean("|", ways, offset=ways[0].offset))
            for each in self.choices(wanted, subjob.terms.label):
                alternatives.append(Alternative(str(each.contact), each.request, ways[0].offset))
        return replace(subjob, alternatives=tuple(alternatives[:MAX_ALTERNATIVES]))

    def _absentees(self) -> list[str]:
        unknown = "it has no such service"
        return [
            f"{each.listing.name}: ruled out: {each.error or unknown}"
            for each in self._reports
            if not any(offer.is_usual for offer in each.offers)
        ]

    def _services(self, way: Sequence[Need]) -> Iterator[list[Offer]]:
        """The queues of each. Its default comes first, since others are for special needs."""
        named = {each.relation.name: each for each in way}
        application = named.get("application")
        for report in self._reports:
            offers = [
                each
                for each in report.offers
                if application and application.is_met_by(list(each.applications))
            ]
            for _, some in groupby(
                offers or [each for each in report.offers if each.is_usual],
                lambda each: each.contact,
            ):
                queues = sorted(some, key=lambda each: not each.queue.is_default)
                yield [each for each in queues if each.queue.name or "queue" not in named] or queues

    def _load(self, offer: Offer, count: int) -> float:
        """The share of its CPUs that would be wanted. One that does not say counts as full."""
        queue, placed = offer.queue, self._placed[offer]
        if not (cpus := min(offer.facts.get("cpus", 0), queue.total_slots or math.inf)):
            return 1 + max(0, placed) + count
        busy = (queue.total_slots or 0) - (
            queue.total_slots or 0 if queue.free_slots is None else queue.free_slots
        )
        return float(max(0, busy + (queue.waiting_jobs or 0) + placed) + count) / float(cpus)

    def _account(
        self, key: tuple[float, ...], offer: Offer, found: Ground, *, is_first: bool
    ) -> str:
        _, rank, _, _, load = key
        grounds = [f"rank {-rank:g}"] * bool(rank) + [f"load {load:.0%} with this job"]
        grounds += [offer.trouble] * bool(offer.trouble)
        decided = "".join(f"({unparse(each)})" for each in found.decided)
        verdict = "chosen" if is_first else "would do"
        told = f"{offer}: {verdict}: count {found.count}, {', '.join(grounds)}"
        return f"{told}; with {decided}" if decided else told

    def _refusal(self, reasons: list[str]) -> GramError:
        errors = [each.error for each in self._reports]
        if self._is_named and errors[0]:
            return errors[0]
        shown = reasons if self._explain else reasons[:_MOST_REASONS]
        lines = [each.replace(": ruled out", "", 1) for each in shown]
        lines += [f"and {len(reasons) - len(shown)} more, which --explain shows"] * (
            shown != reasons
        )
        if self._explain:
            for reason in reasons:
                self._explain(reason)
            lines = []
        head = "no site can run the job; ask for less, or see `gramway info`"
        code = Code.CANNOT_CONNECT if all(errors) else Code.UNSUPPORTED_VALUE
        return GramError(code, "\n  ".join([head, *lines]))


def _choice(offer: Offer, found: Ground, wishes: tuple[Relation, ...]) -> Choice:
    met = tuple(each for each in wishes if offer.accepts(each.name))
    unmet = tuple(each for each in wishes if each not in met)
    return Choice(
        offer.contact, Boolean("&", (*met, *found.request.operands)), offer, found.count, unmet
    )
