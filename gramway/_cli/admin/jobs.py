"""The `gramway admin jobs` command."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace

from adapters.units import batches
from clients.terminal.command import print_error
from gatekeeper.admin.socket_client import call, settings_in_force
from gatekeeper.admin.state_access import records_of, service_to_filter_by
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.store.admin_details import reason_of
from gatekeeper.store.records import Filter, Records
from gram.job_json import Json
from gram.states import State
from gramway._cli import display
from gramway._cli.flags import JOB_FILTERS, JSON, flag, site_command
from gramway._cli.reporting import print_json

_PROGRESS_SECONDS = 4.0


@site_command(
    "--state active --identity ada",
    *JOB_FILTERS,
    flag("--identity IDENTITY", "list only jobs whose identity contains this text", default=""),
    flag("--id ID", "list only jobs with this contact, or whose id starts with this", default=""),
    JSON,
)
def jobs(args: Namespace) -> None:
    query = Filter(
        states=[State[name] for name in args.state],
        identity=args.identity,
        name=args.name,
        id=args.id,
        failed=args.failed,
    )
    limit = args.limit if args.limit is not None or args.json else display.TABLE_ROWS
    settings = settings_in_force(args.folder)
    with records_of(settings) as records:
        query = replace(query, service=service_to_filter_by(settings, records, args.service))
        times = _read_progress(settings, records, query, limit)
        with records.snapshot():
            matches = records.count(query)
            rows = [
                records.as_json(job, {"progress_read_at": times.get(str(job.id))})
                for job in records.jobs(query, limit)
            ]
    if args.json:
        print_json(rows)
        return
    display.print_jobs([row | {"reason": reason_of(row)} for row in rows], None, "identity")
    if len(rows) < matches:
        print_error(f"These are the newest {len(rows):,} of {matches:,} jobs; -n shows more.")


def _read_progress(settings: Settings, records: Records, query: Filter, limit: int | None) -> Json:
    """Make the site store the progress of the running matches. Return when each was read."""
    states = {State.ACTIVE, State.SUSPENDED}.intersection(query.states or State)
    running = records.jobs(replace(query, states=list(states)), limit) if states else []
    times: Json = {}
    with suppress(SiteError):  # The list must also work when the site is down or hangs.
        for batch in batches([job.id for job in running]):
            times |= call(settings, "read_progress", _PROGRESS_SECONDS, jobs=batch)
    return times
