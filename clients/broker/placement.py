"""The choice of a site for one request: the site that the command names, or a broker's choices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

from clients.jobs import requests
from clients.jobs.submission import JobPlan, Submission
from clients.terminal.progress import Notify
from clients.transport.https_client import prefers_https
from clients.transport.index import IndexEntry, has_index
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
    """Return the sites to try, the best first, each with its request. Raises `GramError`.

    With no `site`, they come from the index.
    """
    if site and not needs_broker(user, request, site):
        return [(site, requests.for_one_site(request))]
    from clients.broker.ranking import Broker, BrokerRequest

    choices = Broker(user, site, explain).choices(BrokerRequest(request))
    return [(choice.contact, choice.request) for choice in choices]


def needs_broker(user: User, request: Request, site: ServiceContact) -> bool:
    """True if the broker must resolve the request before it can go to `site`.

    An unknown attribute may be one that the site defines, or a requirement on a site's property.
    """
    if is_multi(request) or not is_exact(request):
        return not is_multi(request)
    unknown = {relation.name for relation in relations(request)} - KNOWN_BY_CANONICAL.keys()
    return bool(unknown and prefers_https(user, site) and unknown & _fact_names(user, site))


@lru_cache(maxsize=16)
def _fact_names(user: User, site: ServiceContact) -> frozenset[str]:
    """Return the names of the `facts` that a site reports to the broker."""
    from clients.broker.site_query import query_sites

    (report,) = query_sites(user, [IndexEntry.of(site)])
    offers = (offer for offer in report.offers if offer.is_general_purpose)
    return frozenset(name for offer in offers for name in ("os", *offer.facts))


def with_places(user: User, multi: "MultiRequest", explain: Notify | None = None) -> "MultiRequest":
    """Choose sites from the index, if there is one, for the subjobs that name no site."""
    contacts = (option.contact for subjob in multi.subjobs for option in subjob.alternatives)
    if not has_index() or all(contacts):
        return multi
    from clients.broker.ranking import Broker

    broker = Broker(user, None, explain)
    return replace(multi, subjobs=tuple(map(broker.place_subjob, multi.subjobs)))


@contextmanager
def submitted(user: User, plans: Sequence[JobPlan], notify: Notify) -> Iterator[Submission]:
    """Submit with the first plan that works. Try the next plan only if no job was created."""
    for plan in plans:
        with Submission(user, plan) as submission:
            try:
                submission.submit()
            except GramError as error:
                if plan is plans[-1] or not submission.may_try_elsewhere:
                    raise
                notify(f"trying the next choice, as {plan.contact} refused: {error}")
                continue
            yield submission
            return
