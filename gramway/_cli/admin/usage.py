"""The `gramway admin usage` command."""

import csv
import re
import sys
from argparse import ArgumentTypeError, Namespace
from datetime import date

from gatekeeper.admin.socket_client import settings_in_force
from gatekeeper.admin.state_access import records_of
from gatekeeper.store import ledger
from gramway._cli import display
from gramway._cli.flags import JSON, flag, one_of, site_command, switch
from gramway._cli.reporting import print_json

_GROUPINGS = ("identity", "project", "service", "day", "month", "year")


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
        totals = ledger.totals(records.database, by, args.since, args.until)
    names = [*by, *(name.replace("seconds", "hours") for name in ledger.AMOUNTS)]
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
