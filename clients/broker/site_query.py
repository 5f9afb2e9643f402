"""Asking sites, side by side, what they offer."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from clients.transport.https_client import Api
from clients.transport.index import Listing
from clients.transport.user import User
from gram.contacts import DEFAULT_SERVICE, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.queues import Queue, read_queue
from rsl.errors import printable
from rsl.tree import canonical

TIMEOUT_SECONDS = 5.0

_SCHEDULER_SECONDS, _PATIENT_SECONDS = 2, 60


@dataclass(frozen=True, kw_only=True, eq=False)
class Offer:
    """One queue of one service."""

    site: str
    contact: ServiceContact
    scheduler: str
    queue: Queue
    limits: Mapping[str, float]  # this and the next two are by canonical name
    attributes: frozenset[str] | None  # None if it could not say
    added_facts: Mapping[str, Any]
    applications: tuple[str, ...]
    is_usual: bool  # whether jobs go there that name no application
    trouble: str
    closed: str

    def __str__(self) -> str:
        queue = f" queue {self.queue.name}" * bool(self.queue.name)
        return printable(f"{self.site}/{self.contact.service}{queue}")

    @cached_property
    def facts(self) -> Mapping[str, Any]:
        """By canonical name. What is not known is left out."""
        figures = {
            **{
                name: each
                for name, each in vars(self.queue).items()
                if name not in ("name", "is_default")
            },
            "site": self.site,
            "service": self.contact.service,
            "scheduler": self.scheduler,
            "applications": list(self.applications),
            "cpus": self.queue.cpus or self.queue.total_slots,
            **self.added_facts,
        }
        return {canonical(name): each for name, each in figures.items() if each not in (None, "")}

    def accepts(self, name: str) -> bool:
        return self.attributes is None or name in self.attributes


@dataclass
class Report:
    listing: Listing
    info: Json | None = None
    error: GramError | None = None
    offers: list[Offer] = field(default_factory=list)


def survey(user: User, listings: Sequence[Listing], *, is_patient: bool = False) -> list[Report]:
    """However many sites are down, this takes one time-out."""
    seconds = _PATIENT_SECONDS if is_patient else _SCHEDULER_SECONDS
    timeout = TIMEOUT_SECONDS - _SCHEDULER_SECONDS + seconds
    late = GramError(Code.CANNOT_CONNECT, f"it gave no answer in {timeout:g} s; tell its admin")
    reports = [Report(each, error=late) for each in listings]

    def ask(index: int) -> None:
        reports[index] = _report(user, listings[index], seconds)

    threads = [threading.Thread(target=ask, args=[n], daemon=True) for n in range(len(listings))]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return list(reports)


def _report(user: User, listing: Listing, seconds: int) -> Report:
    api = Api(user, listing.contact)
    service, _, account = listing.contact.service.partition("@")
    try:
        query = {"account": account or None, "service": service if listing.names_service else None}
        info = api.ask("GET", "/info", seconds=seconds, **query)
        return Report(listing, info, offers=list(_offers(listing, info)))
    except GramError as error:
        return Report(listing, error=error)
    except (KeyError, TypeError, ValueError, AttributeError):
        return Report(listing, error=GramError(Code.BAD_MESSAGE, "we cannot read its description"))
    finally:
        api.retire()


def service_meant(listing: Listing, info: Json) -> str:
    """Return the site's own name for the service in a contact, which may mean its default."""
    name = listing.contact.service.partition("@")[0].lower()
    defaults = (str(each["name"]) for each in info["services"] if each.get("is_default"))
    return next(defaults, name) if name == DEFAULT_SERVICE else name


def _offers(listing: Listing, info: Json) -> Iterator[Offer]:
    """A cluster's head node is no place for brokered jobs, so fork is usual only if it is all."""
    batch = [each["name"] for each in info["services"] if each["scheduler"] != "fork"]
    usual = [service_meant(listing, info)] if listing.names_service or not batch else batch
    for service in info["services"]:
        name = str(service["name"])
        attributes = frozenset(map(canonical, service["attributes"]))
        for queue in service["queues"] or [{"is_default": True, "limits": {}}]:
            known = {key: queue[key] for key in queue.keys() & vars(Queue())}
            yield Offer(
                site=listing.name,
                contact=listing.contact.with_service(name),
                scheduler=str(service["scheduler"]),
                queue=read_queue(known),
                limits={canonical(key): float(each) for key, each in queue["limits"].items()},
                attributes=attributes if service["measured"] else None,
                added_facts=_sound(service["facts"]),
                applications=tuple(
                    str(each["name"]) for each in info["applications"] if each["service"] == name
                ),
                is_usual=name in usual,
                trouble=printable(service["trouble"] or ""),
                closed=printable(service["closed"] or ""),
            )


def _sound(facts: Json) -> Json:
    figures = {name: facts[name] for name in facts.keys() & {"memory", "disk", "cpus", "hosts"}}
    others = {
        name: each if isinstance(each, str | int | float) else list(map(str, each))
        for name, each in facts.items()
    }
    return others | {name: int(each) for name, each in figures.items()}
