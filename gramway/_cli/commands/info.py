"""The `gramway info` command, which shows the services, queues and free slots of sites."""

from argparse import Namespace
from dataclasses import replace

from clients.broker.site_query import QueueOffer, SiteReport, query_sites, resolve_service_name
from clients.settings import default_site
from clients.terminal.exit_status import as_exit_status
from clients.transport.index import IndexEntry, current_index, entry_named, has_index
from clients.transport.user import User
from gram.errors import Code, GramError
from gramway._cli import display
from gramway._cli.flags import INDEX, JSON, flag, one_of, switch
from gramway._cli.lookup import required_site
from gramway._cli.reporting import client_command, print_json, warn
from rsl.errors import printable

_HEADING = "SITE SERVICE QUEUE SLOTS FREE WAITING HOSTS MEMORY MINUTES ARCH OPSYS"


@client_command(
    "--index sites.txt",
    flag("-r SITE", "a site to show, the same as SITE"),
    one_of(
        JSON,
        switch("--ldif", "print the result as LDIF, in the GLUE 2.0 schema"),
        switch("--rdf", "print the result as JSON-LD, in the terms of GLUE 2.0"),
    ),
    INDEX,
    flag(
        "SITE",
        "a site to show (default: all sites of the index, or else $GRAMWAY_SITE)",
        dest="sites",
        nargs="*",
    ),
)
def info(args: Namespace) -> int:
    """Show the sites. The command fails only if no site replies."""
    reports = list(map(_only_named_service, query_sites(User.from_environment(), _listings(args))))
    if args.json:
        print_json(list(map(_as_json, reports)))
    elif args.ldif:
        from clients.broker.ldif import as_ldif

        print(as_ldif(reports), end="")
    elif args.rdf:
        from gram.json_ld import as_json_ld

        sites = ((report.listing.contact, report.info) for report in reports if report.info)
        print_json(as_json_ld(sites))
    elif offers := [offer for report in reports for offer in report.offers]:
        print(display.columns([_HEADING.split(), *map(_row, offers)]))
        for note in dict.fromkeys(note for offer in offers for note in _notes(offer)):
            print(printable(note))
    errors = [(report.listing.name, report.error) for report in reports if report.error]
    for name, error in errors:
        warn(f"{name}: {error}")
    return as_exit_status(errors[0][1].code) if len(errors) == len(reports) else 0


def _listings(args: Namespace) -> list[IndexEntry]:
    if names := [*args.sites, *filter(None, [args.site])]:
        return list(map(entry_named, names))
    if has_index():
        return list(current_index().values())
    required_site(args)
    return [entry_named(default_site())]


def _only_named_service(report: SiteReport) -> SiteReport:
    """Reduce a report to one service, if the site's contact names a service."""
    if not (report.info and report.listing.names_service):
        return report
    name = resolve_service_name(report.listing, report.info)
    services = [service for service in report.info["services"] if service["name"] == name]
    if not services:
        return SiteReport(report.listing, error=GramError(Code.UNKNOWN_SERVICE))
    offers = [offer for offer in report.offers if offer.is_general_purpose]
    return replace(report, info={**report.info, "services": services}, offers=offers)


def _as_json(report: SiteReport) -> object:
    error = report.error and {"code": report.error.code, "message": str(report.error)}
    return {
        **(report.info or {}),
        "site": report.listing.name,
        "contact": str(report.listing.contact),
        "error": error,
    }


def _row(offer: QueueOffer) -> list[str]:
    mark = "*" if offer.queue.is_default else ""
    queue = offer.queue.name + mark if offer.queue.name else "-"
    names = "totalslots", "freeslots", "waitingjobs", "hosts", "memory"
    figures = (offer.facts.get(name, "-") for name in names)
    minutes = f"{offer.limits['maxwalltime']:.15g}" if "maxwalltime" in offer.limits else "-"
    system = (offer.facts.get(name, "-") for name in ("arch", "opsys"))
    return list(map(str, [offer.site, offer.contact.service, queue, *figures, minutes, *system]))


def _notes(offer: QueueOffer) -> list[str]:
    pairs = (
        f"{name}={','.join(value) if isinstance(value, list) else value}"
        for name, value in offer.added_facts.items()
    )
    applications = f"applications: {', '.join(offer.applications)}" if offer.applications else ""
    images = f"container images: {', '.join(offer.images)}" if offer.images else ""
    notes = [offer.closed, offer.service_error, applications, images, " ".join(pairs)]
    return [f"{offer.site}/{offer.contact.service}: {note}" for note in notes if note]
