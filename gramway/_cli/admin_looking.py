"""The `gramway admin` commands that look. They read the store, so most work while it is down."""

import csv
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace

from adapters.units import batches
from clients.terminal.command import complain
from gatekeeper.admin.facts import (
    ABOUT_A_JOB,
    AUDIT_COLUMNS,
    audit_runs,
    done_but_failed,
    job_facts,
    reason_of,
    with_job_counts,
)
from gatekeeper.admin.socket_client import NotServing, await_gatekeeper, call, settings_in_force
from gatekeeper.admin.state_access import as_gatekeeper, records_of, service_to_filter_by
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.monitor.token import current_token, new_token
from gatekeeper.store import ledger
from gatekeeper.store.records import Filter, Records
from gram.job_json import Json
from gram.states import LIFECYCLE_ORDER, State
from gramway._cli import display
from gramway._cli.naming import print_json
from rsl.errors import printable

_TABLE_ROWS = 50
_PROGRESS_SECONDS = 4.0
_USUAL_STATES = ("PENDING", "ACTIVE", "DONE", "FAILED")  # the others are shown if they have jobs


def admin_status(given: Namespace) -> int:
    with records_of(site := await_gatekeeper(given.folder)) as records:
        health = call(site, "health")
        with records.snapshot():
            services = health["services"] = with_job_counts(health["services"], records)
    if given.json:
        print_json(health)
    else:
        print(": ".join([f"{site.contact} is {health['status']}", *health["faults"]]))
        print(_services_table(services))
    return int(health["status"] != "ok")


def _services_table(services: list[Json]) -> str:
    states = [
        state.name
        for state in LIFECYCLE_ORDER
        if state.name in _USUAL_STATES or any(each["jobs"][state.name] for each in services)
    ]
    rows = [["SERVICE", "HEALTH", *states, "TOTAL", "NOTE"]]
    for each in services:
        counts = [*(each["jobs"][name] for name in states), each["total"]]
        failed = done_but_failed(each)
        notes = each["reason"], f"{failed} of the DONE jobs failed" if failed else ""
        rows.append(
            [each["name"], each["status"], *map(str, counts), "; ".join(filter(None, notes))]
        )
    return display.columns(rows, is_cut=False)


def admin_jobs(given: Namespace) -> int:
    wanted = Filter(
        states=[State[name] for name in given.state],
        identity=given.identity,
        name=given.name,
        id=given.id,
        failed=given.failed,
    )
    most = given.most if given.most is not None or given.json else _TABLE_ROWS
    with records_of(site := settings_in_force(given.folder)) as records:
        wanted = replace(wanted, service=service_to_filter_by(site, records, given.service))
        times = _read_progress(site, records, wanted, most)
        with records.snapshot():
            matches = records.count(wanted)
            found = [
                records.as_json(job, {"progress_read_at": times.get(str(job.id))})
                for job in records.jobs(wanted, most)
            ]
    if given.json:
        print_json(found)
        return 0
    display.print_jobs([each | {"reason": reason_of(each)} for each in found], None, "identity")
    if len(found) < matches:
        complain(f"These are the newest {len(found):,} of {matches:,} jobs; -n shows more.")
    return 0


def _read_progress(site: Settings, records: Records, wanted: Filter, most: int | None) -> Json:
    """Have the site store the progress of the matches that run, and return when each was read."""
    states = {State.ACTIVE, State.SUSPENDED}.intersection(wanted.states or State)
    running = records.jobs(replace(wanted, states=list(states)), most) if states else []
    times: Json = {}
    with suppress(SiteError):  # the list is wanted most when the site is down or hangs
        for some in batches([job.id for job in running]):
            times |= call(site, "read_progress", _PROGRESS_SECONDS, jobs=some)
    return times


def admin_job(given: Namespace) -> int:
    site, live = settings_in_force(given.folder), {}
    with records_of(site) as records:
        job = records.job(given.job)
        with suppress(NotServing):
            live = call(site, "status", job=job.id)
        facts = job_facts(site, records, job, live)
    if given.json:
        print_json(facts)
        return 0
    about = [[name.replace("_", " "), str(facts[name])] for name in ABOUT_A_JOB if facts[name]]
    print(display.columns(about, is_cut=False))
    print(f"\n{display.story(facts)}\n\nRequests, in the audit log:")
    for first, more in audit_runs(facts):
        words = "  ".join(str(first[name]) for name in AUDIT_COLUMNS if first[name])
        print(f"  {printable(words)}" + (f" (and {more} more)" if more else ""))
    if facts["audit_error"]:
        print(f"  {printable(facts['audit_error'])}")
    return 0


def admin_usage(given: Namespace) -> int:
    by = given.by or ["identity"]
    with records_of(settings_in_force(given.folder)) as records:
        totals = ledger.totals(records.database, by, given.since, given.until)
    names = [*by, *(name.replace("seconds", "hours") for name in ledger.AMOUNTS)]
    rows = [
        [*key, int(jobs), int(failed), *(round(each / 3600, 6) for each in seconds)]
        for key, (jobs, failed, *seconds) in totals.items()
    ]
    if given.json:
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    elif given.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [names, *(map(_inert, row) for row in rows)]
        )
    else:
        cells = (
            [f"{each:,.2f}" if isinstance(each, float) else str(each) or "-" for each in row]
            for row in rows
        )
        print(display.columns([list(map(str.upper, names)), *cells], is_cut=False))
    return 0


def _inert(cell: object) -> object:
    """A spreadsheet would take a user's `=...` for a formula."""
    if isinstance(cell, float):
        return f"{cell:f}"
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip()[:1] in tuple("=+-@") else cell


def admin_page(given: Namespace) -> int:
    site = settings_in_force(given.folder)
    if not site.monitor_port:
        raise SiteError(
            f"the page is off; set monitor_port in {site.folder / FILE_NAME}, and reload"
        )
    with as_gatekeeper(site):
        token = (not given.new and current_token(site.state_folder)) or new_token(site.state_folder)
    print(printable(f"http://127.0.0.1:{site.monitor_port}/{token}/"))
    return 0
