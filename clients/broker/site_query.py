"""The site query, which asks sites in parallel what they offer."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from clients.transport.https_client import HttpsClient
from clients.transport.index import IndexEntry
from clients.transport.user import User
from gram.contacts import DEFAULT_SERVICE, ServiceContact, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.queues import Queue, queue_facts, read_queues, typed_facts
from gsi.errors import GsiError
from rsl.errors import printable
from rsl.tree import canonical

TIMEOUT_SECONDS = 5.0

# How long a site may wait for its scheduler before it replies.
_SCHEDULER_SECONDS, _LONG_SCHEDULER_SECONDS = 2, 60


@dataclass(frozen=True, kw_only=True, eq=False)
class QueueOffer:
    """An offer: what one queue of one service can provide to a job."""

    site: str
    contact: ServiceContact
    scheduler: str
    queue: Queue
    limits: Mapping[str, float]  # by canonical name, as are the next two fields
    attributes: frozenset[str] | None  # those that the service supports; None if unknown
    added_facts: Mapping[str, Any]  # the service's `facts` setting
    applications: tuple[str, ...]
    images: tuple[str, ...] = ()  # the patterns of the container images that the service runs
    is_general_purpose: bool  # whether it takes jobs that name no application
    service_error: str  # what is wrong with the service, or ""
    closed: str  # why the service takes no jobs, or ""

    def __str__(self) -> str:
        queue = f" queue {self.queue.name}" if self.queue.name else ""
        return printable(f"{self.site}/{self.contact.service}{queue}")

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        """Return the queue's properties, with those of the `facts` setting, by canonical name."""
        values = {
            "site": self.site,
            "service": self.contact.service,
            "scheduler": self.scheduler,
            "applications": list(self.applications),
            **self.added_facts,
        }
        return queue_facts(self.queue, values)

    def accepts(self, name: str) -> bool:
        return self.attributes is None or name in self.attributes


@dataclass
class SiteReport:
    """The result of querying one site: its description and offers, or an error."""

    listing: IndexEntry
    info: Json | None = None
    error: GramError | None = None
    offers: list[QueueOffer] = field(default_factory=list)


def query_sites(
    user: User, listings: Sequence[IndexEntry], *, long_timeout: bool = False
) -> list[SiteReport]:
    """Query sites in parallel. This takes at most one time-out, however many sites are down."""
    seconds = _LONG_SCHEDULER_SECONDS if long_timeout else _SCHEDULER_SECONDS
    timeout = TIMEOUT_SECONDS - _SCHEDULER_SECONDS + seconds
    timed_out = GramError(
        Code.CANNOT_CONNECT, f"the query timed out after {timeout:g} s; tell the site's admin"
    )
    reports = [SiteReport(listing, error=timed_out) for listing in listings]

    missing_credentials = []
    for report in reports:
        try:
            report.error = _log_in(user, report.listing.contact) or report.error
        except GsiError as error:  # The user may have logged in at the other sites.
            report.error = GramError(Code.NOT_AUTHORIZED, str(error))
            missing_credentials.append(error)
    if reports and len(missing_credentials) == len(reports):
        raise missing_credentials[0]

    def ask(index: int) -> None:
        if reports[index].error is timed_out:
            reports[index] = _query_site(user, listings[index], seconds)

    threads = [threading.Thread(target=ask, args=[n], daemon=True) for n in range(len(listings))]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(reports)


def _log_in(user: User, contact: ServiceContact) -> GramError | None:
    """Log in before the time-out starts, since a person may have to answer. Return any error."""
    try:
        if is_ssh(contact.host):
            from clients.ssh.site import ssh_site

            ssh_site(contact.host).log_in()
        user.at(contact.host, contact.port)
    except GramError as error:
        return error
    return None


def _query_site(user: User, listing: IndexEntry, seconds: int) -> SiteReport:
    api = HttpsClient(user, listing.contact)
    service, _, account = listing.contact.service.partition("@")
    try:
        query = {"account": account or None, "service": service if listing.names_service else None}
        info = api.call("GET", "/info", seconds=seconds, **query)
        return SiteReport(listing, info, offers=list(_offers(listing, info)))
    except GramError as error:
        return SiteReport(listing, error=error)
    except (KeyError, TypeError, ValueError, AttributeError):
        return SiteReport(
            listing, error=GramError(Code.BAD_MESSAGE, "the site's description is invalid")
        )
    finally:
        api.retire()


def resolve_service_name(listing: IndexEntry, info: Json) -> str:
    """Return the site's name for the service in a contact, which may be the default service."""
    name = listing.contact.service.partition("@")[0].lower()
    defaults = (str(service["name"]) for service in info["services"] if service.get("is_default"))
    return next(defaults, name) if name == DEFAULT_SERVICE else name


def _offers(listing: IndexEntry, info: Json) -> Iterator[QueueOffer]:
    """Yield an offer for each queue of each service.

    Brokered jobs should not run on a cluster's head node. So a fork service is general-purpose only
    if the contact names it, or if the site has no batch service.
    """
    batch = [service["name"] for service in info["services"] if service["scheduler"] != "fork"]
    general = [resolve_service_name(listing, info)] if listing.names_service or not batch else batch
    for service in info["services"]:
        name = str(service["name"])
        attributes = frozenset(map(canonical, service["attributes"]))
        for queue, limits in read_queues(service):
            yield QueueOffer(
                site=listing.name,
                contact=listing.contact.with_service(name),
                scheduler=str(service["scheduler"]),
                queue=queue,
                limits=limits,
                attributes=attributes if service["measured"] else None,
                added_facts=typed_facts(service["facts"]),
                applications=tuple(
                    str(app["name"]) for app in info["applications"] if app["service"] == name
                ),
                images=tuple(map(str, service.get("images", ()))),
                is_general_purpose=name in general,
                service_error=printable(service["trouble"] or ""),
                closed=printable(service["closed"] or ""),
            )
