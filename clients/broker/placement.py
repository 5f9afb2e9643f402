"""Where a command sends one request: to the site that it names, or to a broker's choices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from clients.jobs import requests
from clients.jobs.submission import Plan, Submission
from clients.terminal.progress import Notify
from clients.transport.https_client import prefers_https
from clients.transport.index import IndexEntry
from clients.transport.user import User
from gram.attributes import KNOWN_BY_CANONICAL
from gram.contacts import ServiceContact
from gram.errors import GramError
from rsl.tree import Boolean, Request, is_exact, is_multi, relations

if TYPE_CHECKING:
    from duroc.request import MultiRequest


def places_for(
    user: User, request: Request, site: ServiceContact | None, explain: Notify | None = None
) -> list[tuple[ServiceContact, Boolean]]:
    """The best first. With no `site`, they are from the index. Raises `GramError`."""
    if site and not needs_broker(user, request, site):
        return [(site, requests.for_one_site(request))]
    from clients.broker.ranking import Broker, BrokerRequest

    choices = Broker(user, site, explain).choices(BrokerRequest(request))
    return [(each.contact, each.request) for each in choices]


def needs_broker(user: User, request: Request, site: ServiceContact) -> bool:
    """A name that is no attribute of ours may be one of the site's own, or else a fact."""
    if is_multi(request) or not is_exact(request):
        return not is_multi(request)
    unknown = {each.name for each in relations(request)} - KNOWN_BY_CANONICAL.keys()
    return bool(unknown) and prefers_https(user) and not unknown.isdisjoint(_facts_at(user, site))


@lru_cache(maxsize=16)
def _facts_at(user: User, site: ServiceContact) -> frozenset[str]:
    from clients.broker.site_query import query_sites

    (report,) = query_sites(user, [IndexEntry.of(site)])
    return frozenset(
        name for each in report.offers if each.is_general_purpose for name in ("os", *each.facts)
    )


def with_places(user: User, multi: "MultiRequest", explain: Notify | None = None) -> "MultiRequest":
    """From the index, for subjobs that name no site."""
    if all(each.contact for subjob in multi.subjobs for each in subjob.alternatives):
        return multi
    from clients.broker.ranking import Broker

    return replace(
        multi, subjobs=tuple(map(Broker(user, None, explain).place_subjob, multi.subjobs))
    )


@contextmanager
def submitted(user: User, plans: Sequence[Plan], tell: Notify) -> Iterator[Submission]:
    """By the first plan that works. It moves on only if there is surely no job."""
    for plan in plans:
        with Submission(user, plan) as submission:
            try:
                submission.submit()
            except GramError as error:
                if plan is plans[-1] or not submission.may_try_elsewhere:
                    raise
                tell(f"trying the next choice, as {plan.contact} refused: {error}")
                continue
            yield submission
            return
