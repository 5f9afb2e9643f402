"""The ranking of the queues that could run a job."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from clients.broker.matcher import Requirement, ResolvedRequest, RuledOut, alternatives_of, resolve
from clients.broker.site_query import QueueOffer, query_sites
from clients.jobs.requests import uses_gass_url
from clients.terminal.progress import Notify
from clients.transport.index import IndexEntry, current_index
from clients.transport.retry import is_temporary
from clients.transport.user import User
from duroc.request import MAX_ALTERNATIVES, Alternative, SubjobRequest
from gram.contacts import ServiceContact
from gram.containers import SENT, is_allowed, is_in_registry
from gram.errors import Code, GramError
from gram.locations import is_url
from rsl.errors import printable
from rsl.printer import unparse
from rsl.tree import Boolean, Relation, Request

_REFRESH_SECONDS = 30.0
_MAX_REASONS = 8

_Fit = tuple[tuple[float, ...], QueueOffer, ResolvedRequest]  # The lowest sort key is the best.
_Rejection = tuple[str, str]  # a site or queue, and why it cannot run the job


@dataclass(frozen=True)
class BrokerRequest:
    """A job's request, with its preferences for the choice of a queue."""

    request: Request
    rank: Callable[[QueueOffer], float] | None = None  # higher is better; may raise `RuledOut`
    optional: tuple[Relation, ...] = ()  # sent only to services that support them

    @property
    def full_request(self) -> Request:
        operands = self.request.operands if isinstance(self.request, Boolean) else (self.request,)
        return Boolean("&", (*operands, *self.optional))


@dataclass(frozen=True)
class SiteChoice:
    """A service that can run a job, and the request to send to it."""

    contact: ServiceContact
    request: Boolean
    offer: QueueOffer | None = None
    count: int = 1
    unsupported: tuple[Relation, ...] = ()  # the optional relations that were left out

    def __str__(self) -> str:
        return str(self.offer or self.contact)


class Broker:
    """The broker, which chooses queues for jobs. Use it from one thread only.

    It counts the jobs that it has placed, so that many jobs are spread over the queues.
    """

    def __init__(
        self, user: User, site: ServiceContact | None, explain: Notify | None = None
    ) -> None:
        """Query `site`, or every site in the index if `site` is None."""
        self.user, self._explain, self._is_named = user, explain, site is not None
        self._listings = [IndexEntry.of(site)] if site else list(current_index().values())
        self._explained: set[_Rejection] = set()
        self._has_chosen = False
        self._refresh()

    def _refresh(self) -> None:
        self._queried_at = math.inf
        self._reports = query_sites(self.user, self._listings, long_timeout=self._is_named)
        self._placed, self._queried_at = Counter[QueueOffer](), time.monotonic()

    def choices(self, wanted: BrokerRequest, label: str = "") -> list[SiteChoice]:
        """Return the suitable queues, the best first, and count the job as placed in the first.

        Raises `GramError` if no queue is suitable.
        """
        alternatives = alternatives_of(wanted.request)
        if time.monotonic() > self._queried_at + _REFRESH_SECONDS:
            # Refresh in the background, so that a site that is down delays no job.
            self._queried_at = math.inf
            threading.Thread(target=self._refresh, daemon=True).start()
        fits, reasons = self._fits(alternatives, wanted)
        if not fits and self._has_chosen:  # The sites' reports may be out of date.
            self._refresh()
            fits, reasons = self._fits(alternatives, wanted)
        self._has_chosen = True
        if not fits:
            raise self._no_site_error(reasons)
        fits.sort(key=lambda fit: fit[0])
        if self._explain:
            lines = [_describe_fit(fit, "chosen" if fit is fits[0] else "suitable") for fit in fits]
            lines += [_explanation(*reason) for reason in reasons if reason not in self._explained]
            for line in lines:
                self._explain(f"{label}: {line}" if label else line)
            self._explained.update(reasons)
        choices = [_choice(offer, resolved, wanted.optional) for _, offer, resolved in fits]
        self.count(choices[0], +1)
        return choices

    def _fits(
        self, alternatives: list[list[Requirement]], wanted: BrokerRequest
    ) -> tuple[list[_Fit], list[_Rejection]]:
        """Return each service's first suitable queue, and the reasons for rejecting others."""
        reasons, fits = self._unavailable_sites(), list[_Fit]()
        for number, needs in enumerate(alternatives):
            prefix = f"alternative {number + 1}: " if len(alternatives) > 1 else ""
            for queues in self._services(needs):
                for offer in queues:
                    try:
                        resolved, rank = self._match(needs, wanted, offer)
                    except RuledOut as reason:
                        reasons.append((str(offer), f"{prefix}{reason}"))
                    else:
                        load = self._load(offer, resolved.count)
                        key = bool(offer.service_error), -rank, load > 1, number, load
                        fits.append((key, offer, resolved))
                        break
        return fits, reasons

    def _match(
        self, needs: Sequence[Requirement], wanted: BrokerRequest, offer: QueueOffer
    ) -> tuple[ResolvedRequest, float]:
        if offer.closed:
            raise RuledOut(offer.closed)
        for need in needs:
            name, is_exact = need.relation.name, need.relation.operator == "="
            if name == "application" and not need.is_met_by(list(offer.applications)):
                raise RuledOut(f"it does not offer {need}")
            if name == "containerimage" and need.texts:
                _check_image(need, offer)
            if name == "queue" and is_exact and offer.scheduler == "fork" and not self._is_named:
                raise RuledOut("it has no queues")
        return resolve(needs, offer), wanted.rank(offer) if wanted.rank else 0

    @property
    def temporary_error(self) -> GramError | None:
        """Return the error of a site that is only temporarily unavailable, if there is one."""
        errors = (report.error for report in self._reports)
        return next((error for error in errors if error and is_temporary(error)), None)

    def count(self, choice: SiteChoice, sign: int) -> None:
        """Count a job as placed in a queue (`sign` is +1), or as gone from it (-1)."""
        if choice.offer:
            self._placed[choice.offer] += sign * choice.count

    def place_subjob(self, subjob: SubjobRequest) -> SubjobRequest:
        """Return the subjob with sites chosen for the alternatives that name no site."""
        alternatives: list[Alternative] = []
        for is_named, group in groupby(subjob.alternatives, lambda option: bool(option.contact)):
            if is_named:
                alternatives += group
                continue
            requests = tuple(option.request for option in group)
            offset = requests[0].offset
            wanted = BrokerRequest(Boolean("|", requests, offset=offset))
            for choice in self.choices(wanted, subjob.terms.label):
                alternatives.append(Alternative(str(choice.contact), choice.request, offset))
        return replace(subjob, alternatives=tuple(alternatives[:MAX_ALTERNATIVES]))

    def _unavailable_sites(self) -> list[_Rejection]:
        return [
            (report.listing.name, str(report.error or "it has no such service"))
            for report in self._reports
            if not any(offer.is_general_purpose for offer in report.offers)
        ]

    def _services(self, needs: Sequence[Requirement]) -> Iterator[list[QueueOffer]]:
        """Yield each service's queues. The default comes first, as others are for special needs."""
        named = {need.relation.name: need for need in needs}
        application = named.get("application")
        for report in self._reports:
            offers = [
                offer
                for offer in report.offers
                if application and application.is_met_by(list(offer.applications))
            ]
            offers = offers or [offer for offer in report.offers if offer.is_general_purpose]
            for _, group in groupby(offers, lambda offer: offer.contact):
                queues = sorted(group, key=lambda offer: not offer.queue.is_default)
                with_names = [offer for offer in queues if offer.queue.name]
                yield with_names if with_names and "queue" in named else queues

    def _load(self, offer: QueueOffer, count: int) -> float:
        """Return the share of a queue's CPUs in demand. A queue of unknown size counts as full."""
        queue, placed = offer.queue, self._placed[offer]
        cpus = min(offer.facts.get("cpus", 0), queue.total_slots or math.inf)
        if not cpus:
            return 1 + max(0, placed) + count
        busy = 0 if queue.free_slots is None else (queue.total_slots or 0) - queue.free_slots
        return float(max(0, busy + (queue.waiting_jobs or 0) + placed) + count) / float(cpus)

    def _no_site_error(self, reasons: list[_Rejection]) -> GramError:
        errors = [report.error for report in self._reports]
        if self._is_named and errors[0]:
            return errors[0]
        lines = []
        if self._explain:
            for reason in reasons:
                self._explain(_explanation(*reason))
        else:
            lines = [f"{name}: {cause}" for name, cause in reasons[:_MAX_REASONS]]
            if len(reasons) > _MAX_REASONS:
                lines.append(f"and {len(reasons) - _MAX_REASONS} more, which --explain shows")
        head = "no site can run the job; request less, or see `gramway info`"
        code = Code.CANNOT_CONNECT if all(errors) else Code.UNSUPPORTED_VALUE
        return GramError(code, "\n  ".join([head, *lines]))


def _check_image(need: Requirement, offer: QueueOffer) -> None:
    if not offer.images:
        raise RuledOut("it has no container runtime")
    text = need.texts[0].removeprefix("file://")
    is_sent = uses_gass_url(need.relation) or (is_url(text) and not is_in_registry(text))
    if not is_allowed(SENT if is_sent else text, offer.images):
        raise RuledOut(printable(f"it runs only the images {', '.join(offer.images)}"))


def _describe_fit(fit: _Fit, verdict: str) -> str:
    """Return the line that `--explain` prints for a suitable queue."""
    (_, rank, _, _, load), offer, resolved = fit
    figures = [f"rank {-rank:g}" if rank else "", f"load {load:.0%} with this job"]
    details = ", ".join(filter(None, [*figures, offer.service_error]))
    decided = "".join(f"({unparse(relation)})" for relation in resolved.decided)
    text = f"{offer}: {verdict}: count {resolved.count}, {details}"
    return f"{text}; with {decided}" if decided else text


def _explanation(name: str, cause: str) -> str:
    return f"{name}: ruled out: {cause}"


def _choice(
    offer: QueueOffer, resolved: ResolvedRequest, optional: tuple[Relation, ...]
) -> SiteChoice:
    supported = tuple(relation for relation in optional if offer.accepts(relation.name))
    unsupported = tuple(relation for relation in optional if relation not in supported)
    request = Boolean("&", (*supported, *resolved.request.operands))
    return SiteChoice(offer.contact, request, offer, resolved.count, unsupported)
