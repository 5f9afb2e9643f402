"""The `gramway admin job` command."""

from argparse import Namespace
from contextlib import suppress

from gatekeeper.admin.socket_client import NotServing, call, settings_in_force
from gatekeeper.admin.state_access import records_of
from gatekeeper.store.admin_details import (
    AUDIT_COLUMNS,
    JOB_FIELDS,
    grouped_audit_entries,
    job_details,
)
from gramway._cli import display
from gramway._cli.flags import JOB, JSON, site_command
from gramway._cli.reporting import print_json
from rsl.errors import printable


@site_command("7319", JOB, JSON)
def job(args: Namespace) -> None:
    settings, live = settings_in_force(args.folder), {}
    with records_of(settings) as records:
        record = records.job(args.job)
        with suppress(NotServing):
            live = call(settings, "status", job=record.id)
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
