"""`gramway info`."""

import os
from argparse import Namespace
from dataclasses import replace

from clients.broker.ldif import as_ldif
from clients.broker.site_query import Offer, Report, service_meant, survey
from clients.globus.reporting import as_exit_status
from clients.terminal.command import complain
from clients.transport.index import Listing, current_index, has_index, listing_named
from clients.transport.user import User
from gram.errors import Code, GramError
from gramway._cli.display import columns
from gramway._cli.naming import exits_with_gram_code, print_json, required_site
from rsl.errors import printable

_HEADING = "SITE SERVICE QUEUE SLOTS FREE WAITING HOSTS MEMORY MINUTES ARCH OPSYS"


@exits_with_gram_code
def info(given: Namespace) -> int:
    """It fails only if no site answers."""
    reports = list(map(_narrowed, survey(User.from_environment(), _listings(given))))
    if given.json:
        print_json(list(map(_as_json, reports)))
    elif given.ldif:
        print(as_ldif(reports), end="")
    elif offers := [offer for each in reports for offer in each.offers]:
        print(columns([_HEADING.split(), *map(_row, offers)]))
        for note in dict.fromkeys(note for offer in offers for note in _notes(offer)):
            print(printable(note))
    errors = [(each.listing.name, each.error) for each in reports if each.error]
    for name, error in errors:
        complain(f"gramway: {name}: {error}")
    return as_exit_status(errors[0][1].code) if len(errors) == len(reports) else 0


def _listings(given: Namespace) -> list[Listing]:
    if names := [*given.sites, *filter(None, [given.site])]:
        return list(map(listing_named, names))
    if has_index():
        return list(current_index().values())
    required_site(given)
    return [listing_named(os.environ["GRAMWAY_SITE"])]


def _narrowed(report: Report) -> Report:
    """To its one service, if its contact names that."""
    if not (report.info and report.listing.names_service):
        return report
    name = service_meant(report.listing, report.info)
    if not (services := [each for each in report.info["services"] if each["name"] == name]):
        return Report(report.listing, error=GramError(Code.UNKNOWN_SERVICE))
    offers = [each for each in report.offers if each.is_usual]
    return replace(report, info={**report.info, "services": services}, offers=offers)


def _as_json(report: Report) -> object:
    error = report.error and {"code": report.error.code, "message": str(report.error)}
    return {
        **(report.info or {}),
        "site": report.listing.name,
        "contact": str(report.listing.contact),
        "error": error,
    }


def _row(offer: Offer) -> list[str]:
    queue = offer.queue.name + "*" * offer.queue.is_default if offer.queue.name else "-"
    figures = (
        offer.facts.get(name, "-")
        for name in ("totalslots", "freeslots", "waitingjobs", "hosts", "memory")
    )
    minutes = f"{offer.limits['maxwalltime']:.15g}" if "maxwalltime" in offer.limits else "-"
    system = (offer.facts.get(name, "-") for name in ("arch", "opsys"))
    return [
        offer.site,
        offer.contact.service,
        queue,
        *map(str, figures),
        minutes,
        *map(str, system),
    ]


def _notes(offer: Offer) -> list[str]:
    facts = (
        f"{name}={','.join(each) if isinstance(each, list) else each}"
        for name, each in offer.added_facts.items()
    )
    notes = [
        offer.closed,
        offer.trouble,
        f"applications: {', '.join(offer.applications)}" * bool(offer.applications),
        " ".join(facts),
    ]
    return [f"{offer.site}/{offer.contact.service}: {note}" for note in notes if note]
