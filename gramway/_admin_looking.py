"""The `gramway admin` commands that look. They read the store, so most work while it is down."""

import csv
import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress

from gatekeeper.admin.calling import NotServing, await_gatekeeper, call, settings_in_force
from gatekeeper.admin.reach import as_gatekeeper, check_service, records_of
from gatekeeper.errors import SiteError
from gatekeeper.monitor.token import current_token, new_token
from gatekeeper.settings import FILE_NAME, Settings
from gatekeeper.stored import ledger
from gatekeeper.stored.records import Filter
from gram.job_json import Json
from gram.states import State
from gramway import _display
from gramway._naming import print_json
from rsl.errors import printable

_TABLE_ROWS = 50


def admin_status(given: Namespace) -> int:
    with records_of(site := await_gatekeeper(given.folder)) as records:
        health, counts = call(site, "health"), records.counts()
    busy = {name for (name, state), count in counts.items() if count and not state.is_final}
    health["services"] += [
        {"name": name, "scheduler": None, "status": "removed", "reason": None, "drained": False}
        for name in sorted(busy - site.services.keys())
    ]
    for service in health["services"]:
        service["jobs"] = {state.name: counts.get((service["name"], state), 0) for state in State}
    if given.json:
        print_json(health)
    else:
        shown = "PENDING", "ACTIVE", "DONE", "FAILED"
        rows = (
            [
                each["name"],
                each["status"],
                *(str(each["jobs"][name]) for name in shown),
                each["reason"] or "",
            ]
            for each in health["services"]
        )
        print(": ".join([f"{site.contact} is {health['status']}", *health["faults"]]))
        print(_display.columns([["SERVICE", "HEALTH", *shown, "NOTE"], *rows]))
    return int(health["status"] != "ok")


def admin_jobs(given: Namespace) -> int:
    states = [State[name] for name in given.state]
    wanted = Filter(
        states=states,
        service=given.service,
        identity=given.identity,
        name=given.name,
        failed=given.failed,
    )
    most = given.most if given.most is not None or given.json else _TABLE_ROWS + 1
    with records_of(site := settings_in_force(given.folder)) as records:
        check_service(site, records, given.service)
        found = list(map(records.as_json, records.jobs(wanted, most)))
    if given.json:
        print_json(found)
    else:
        _display.print_jobs(found, None if given.most is not None else _TABLE_ROWS, "identity")
    return 0


def admin_job(given: Namespace) -> int:
    site = settings_in_force(given.folder)
    with records_of(site) as records:
        facts = records.as_json(job := records.job(given.job))
        with suppress(NotServing):
            facts |= call(site, "status", job=job.id)
        facts |= {"request": records.request(job), "audit": list(_audit_of(site, job.id))}
    if given.json:
        print_json(facts)
        return 0
    about = "job", "name", "identity", "account", "service", "project", "count", "folder", "request"
    print(
        _display.columns(
            [[name, str(facts[name])] for name in about if facts[name] != ""], is_cut=False
        )
    )
    print(f"\n{_display.story(facts)}\n\nRequests, in the audit log:")
    for _, same in itertools.groupby(
        facts["audit"], lambda each: (each["action"], each["identity"], each["decision"])
    ):
        first, *more = same
        words = [
            first[name] for name in ("time", "decision", "action", "identity", "address", "reason")
        ]
        print(
            "  "
            + printable("  ".join(map(str, filter(None, words))))
            + f" (and {len(more)} more)" * bool(more)
        )
    return 0


def _audit_of(site: Settings, job_id: int) -> Iterator[Json]:
    mark = f'"job": {job_id},'.encode()
    with suppress(FileNotFoundError), site.audit_log.open("rb") as file:
        for line in (each for each in file if mark in each):
            with suppress(ValueError):
                yield json.loads(line)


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
        print(_display.columns([list(map(str.upper, names)), *cells], is_cut=False))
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
