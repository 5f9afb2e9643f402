"""The `gramway admin` commands that show the state of a site and its jobs."""

import csv
import re
import sys
from argparse import ArgumentTypeError, Namespace
from dataclasses import replace
from datetime import date

from adapters.units import batches
from clients.terminal.command import print_error
from gatekeeper.admin.socket_client import NotServing, await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, records_of, service_to_filter_by
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.monitor.token import current_token, new_token
from gatekeeper.store import accounting
from gatekeeper.store.admin_details import (
    AUDIT_COLUMNS,
    JOB_FIELDS,
    done_but_failed,
    grouped_audit_entries,
    job_details,
    reason_of,
    with_job_counts,
)
from gatekeeper.store.records import Filter, Records
from gram.job_json import Json
from gram.states import LIFECYCLE_ORDER, State
from gramway._cli import display
from gramway._cli.checklist import Checklist
from gramway._cli.flags import JOB, JOB_FILTERS, JSON, flag, one_of, site_command, switch
from gramway._cli.reporting import print_json
from rsl.errors import printable

_USUAL_STATES = ("PENDING", "ACTIVE", "DONE", "FAILED")  # others are shown if they have jobs
_REFRESH_SECONDS = 4.0
_REFRESH_JOBS = 250  # The gatekeeper does nothing else while it reads this many jobs.
_ONLY_STORED = "The site does not reply, so the states and reasons may be out of date."
_GROUPINGS = ("identity", "project", "service", "day", "month", "year")


@site_command("", JSON)
def status(args: Namespace) -> int:
    settings = await_gatekeeper(args.folder)
    with records_of(settings) as records:
        health = call(settings, "health")
        with records.snapshot():
            services = health["services"] = with_job_counts(health["services"], records)
    if args.json:
        print_json(health)
    else:
        print(": ".join([f"{settings.contact} is {health['status']}", *health["faults"]]))
        print(_services_table(services))
    return int(health["status"] != "ok")


def _services_table(services: list[Json]) -> str:
    in_use = {name for service in services for name, count in service["jobs"].items() if count}
    states = [state.name for state in LIFECYCLE_ORDER if state.name in (*_USUAL_STATES, *in_use)]
    rows = [["SERVICE", "HEALTH", *states, "TOTAL", "NOTE"]]
    for service in services:
        counts = [*(service["jobs"][name] for name in states), service["total"]]
        failed = done_but_failed(service)
        notes = service["reason"], f"{failed} DONE job(s) exited non-zero" if failed else ""
        rows.append(
            [service["name"], service["status"], *map(str, counts), "; ".join(filter(None, notes))]
        )
    return display.columns(rows, is_cut=False)


@site_command(
    "--state active --identity ada",
    *JOB_FILTERS,
    flag("--identity IDENTITY", "list only jobs whose identity contains this text", default=""),
    flag("--id ID", "list only jobs with this contact, or whose id starts with this", default=""),
    JSON,
)
def jobs(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    query = Filter(
        states=[State[name] for name in args.state],
        identity=settings.with_issuer_url(args.identity),
        name=args.name,
        id=args.id,
        failed=args.failed,
    )
    limit = args.limit if args.limit is not None or args.json else display.TABLE_ROWS
    with records_of(settings) as records:
        query = replace(query, service=service_to_filter_by(settings, records, args.service))
        live = _refresh(settings, records, query, limit)
        with records.snapshot():
            matches, rows = records.count(query), []
            for record in records.jobs(query, limit):
                read_at, delay = live.get(str(record.id), (None, ""))
                rows.append(records.as_json(record, {"progress_read_at": read_at}, delay))
    if args.json:
        print_json(rows)
        return
    display.print_jobs([row | {"reason": reason_of(row)} for row in rows], None, "identity")
    if len(rows) < matches:
        print_error(f"These are the newest {len(rows):,} of {matches:,} jobs; -n shows more.")


def _refresh(settings: Settings, records: Records, query: Filter, limit: int | None) -> Json:
    """Have the site store the listed jobs' progress, and return what only the site knows."""
    states = [state for state in query.states or State if not state.is_final]
    unfinished = records.jobs(replace(query, states=states), limit) if states else []
    live: Json = {}
    try:
        for batch in batches([job.id for job in unfinished], _REFRESH_JOBS):
            live |= call(settings, "refresh", _REFRESH_SECONDS, jobs=batch)
    except SiteError:  # The list must also work when the site is down or hangs.
        print_error(_ONLY_STORED)
    return live


@site_command("7319", JOB, JSON)
def job(args: Namespace) -> None:
    settings, live = settings_in_force(args.folder), {}
    with records_of(settings) as records:
        record = records.job(args.job)
        try:
            live = call(settings, "status", job=record.id)
        except NotServing:
            print_error(_ONLY_STORED)
        details = job_details(settings, records, record, live)
    if args.json:
        print_json(details)
        return
    rows = [[name.replace("_", " "), str(details[name])] for name in JOB_FIELDS if details[name]]
    print(display.columns(rows, is_cut=False))
    print(f"\n{display.job_details(details)}\n\nRequests, in the audit log:")
    for first, repeats in grouped_audit_entries(details):
        line = "  ".join(str(first[name]) for name in AUDIT_COLUMNS if first[name])
        print(f"  {printable(line)}" + (f" (and {repeats} more)" if repeats else ""))
    if details["audit_error"]:
        print(f"  {printable(details['audit_error'])}")


def _groupings(text: str) -> list[str]:
    keys = re.split(r"[,\s]+", text.strip().lower())
    if not {*keys} <= {*_GROUPINGS}:
        raise ArgumentTypeError(f"choose from {', '.join(_GROUPINGS)}")
    return keys


def _day(text: str) -> str:
    """Parse a date. The defaults "0" and "9" sort before and after every date."""
    try:
        return text if text in ("0", "9") else date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise ArgumentTypeError("write a date as 2031-05-04") from None


@site_command(
    "--by project,month --csv",
    flag(
        "--by KEY[,KEY]",
        f"group the totals by any of {', '.join(_GROUPINGS)} (default: identity)",
        type=_groupings,
        action="extend",
    ),
    flag("--since DATE", "the first day to count, in UTC", type=_day, default="0"),
    flag("--until DATE", "the last day to count, in UTC", type=_day, default="9"),
    one_of(switch("--csv", "print the result as CSV"), JSON),
)
def usage(args: Namespace) -> None:
    by = args.by or ["identity"]
    with records_of(settings_in_force(args.folder)) as records:
        totals = accounting.totals(records.database, by, args.since, args.until)
    names = [*by, *(name.replace("seconds", "hours") for name in accounting.AMOUNTS)]
    rows = [
        [*key, int(jobs), int(failed), *(round(value / 3600, 6) for value in seconds)]
        for key, (jobs, failed, *seconds) in totals.items()
    ]
    if args.json:
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    elif args.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [names, *(map(_csv_cell, row) for row in rows)]
        )
    else:
        cells = (
            [f"{value:,.2f}" if isinstance(value, float) else str(value) or "-" for value in row]
            for row in rows
        )
        print(display.columns([list(map(str.upper, names)), *cells], is_cut=False))


def _csv_cell(cell: object) -> object:
    """Format a cell so that a spreadsheet does not read a user's `=...` as a formula."""
    if isinstance(cell, float):
        return f"{cell:f}"
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell


@site_command("", switch("--new", "replace the token first, so that the old address stops working"))
def page(args: Namespace) -> None:
    settings = settings_in_force(args.folder)
    if not settings.monitor_port:
        raise SiteError(
            f"the page is off; set monitor_port in {settings.folder / FILE_NAME}, and reload"
        )
    with as_gatekeeper(settings):
        folder = settings.state_folder
        token = (not args.new and current_token(folder)) or new_token(folder)
    print(printable(f"http://127.0.0.1:{settings.monitor_port}/{token}/"))


@site_command(
    "",
    flag(
        "--account ACCOUNT",
        "the account that queries schedulers (default: the first mapped account)",
    ),
)
def check(args: Namespace) -> int:
    from gatekeeper.admin.site_check import SiteChecks  # This is slow to import.

    checklist = Checklist()
    return checklist.run(SiteChecks(args.folder, args.account, checklist.warn).steps())
