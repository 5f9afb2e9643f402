"""The `gramway admin status` command."""

from argparse import Namespace

from gatekeeper.admin.socket_client import await_gatekeeper, call
from gatekeeper.admin.state_access import records_of
from gatekeeper.store.admin_details import done_but_failed, with_job_counts
from gram.job_json import Json
from gram.states import LIFECYCLE_ORDER
from gramway._cli import display
from gramway._cli.flags import JSON, site_command
from gramway._cli.reporting import print_json

_USUAL_STATES = ("PENDING", "ACTIVE", "DONE", "FAILED")  # others are shown if they have jobs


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
        notes = service["reason"], f"{failed} of the DONE jobs failed" if failed else ""
        rows.append(
            [service["name"], service["status"], *map(str, counts), "; ".join(filter(None, notes))]
        )
    return display.columns(rows, is_cut=False)
