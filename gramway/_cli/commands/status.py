"""The `gramway jobs` and `status` commands, which list a user's jobs and show their states."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from clients.jobs.events import jobs_at
from clients.jobs.https_job import HttpsJob
from clients.transport.https_client import HttpsClient
from clients.transport.retry import with_retries
from gram.contacts import host_and_port, is_ssh
from gram.job_json import Json
from gram.tasks import counts_in
from gramway._cli import display
from gramway._cli.flags import JOB_FILTERS, JSON, SITE, number_flag, one_of, switch
from gramway._cli.lookup import JobFinder, named_job
from gramway._cli.reporting import client_command, job_command, print_json

_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@client_command(
    "--state active",
    SITE,
    one_of(JSON, switch("--watch", "keep the list up to date, until you press Ctrl-C")),
    *JOB_FILTERS,
)
def jobs(args: Namespace) -> None:
    apis = JobFinder(args).apis
    if args.json:
        print_json(_newest_jobs(args, apis))
    elif args.watch:
        with suppress(KeyboardInterrupt):
            _watch(args, apis)
    else:
        _print_table(args, _newest_jobs(args, apis), apis)


def _newest_jobs(args: Namespace, apis: list[HttpsClient]) -> list[Json]:
    limit = args.limit if args.limit is not None or args.json else display.TABLE_ROWS + 1
    filters = {"state": args.state, "service": args.service or None, "name": args.name or None}
    filters["failed"] = args.failed or None
    rows: Iterator[Json] = (
        row | {"site": host_and_port(api.site.host, api.site.port)}
        for api in apis
        for row in jobs_at(api, limit, **filters)
    )
    return sorted(rows, key=lambda row: row["history"][0]["time"], reverse=True)[:limit]


def _print_table(args: Namespace, rows: list[Json], apis: list[HttpsClient]) -> None:
    shows_site = len(apis) > 1 or is_ssh(apis[0].site.host)
    limit = None if args.limit is not None else display.TABLE_ROWS
    display.print_jobs(rows, limit, *(["site"] if shows_site else []))


def _watch(args: Namespace, apis: list[HttpsClient]) -> None:
    """Redraw the list on a terminal. Elsewhere, print it again whenever a job has changed."""
    shown = None
    while True:
        rows = with_retries(partial(_newest_jobs, args, apis))
        if sys.stdout.isatty() or rows != shown:
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "" if shown is None else "\n", end="")
            _print_table(args, shown := rows, apis)
        time.sleep(_WATCH_SECONDS)


@job_command(
    "",
    JSON,
    number_flag(
        "-n N", "list at most N failed tasks of an array (default: 20)", dest="limit", default=20
    ),
)
def status(args: Namespace) -> None:
    job = named_job(args)
    job.status()
    if args.json:
        print_json(job.fields)
        return
    print(display.job_details(job.fields))
    counts = counts_in(job.fields)
    if isinstance(job, HttpsJob) and counts and (counts.failed or counts.never_started):
        from gramway._cli.tasks import failure_lines

        if lines := failure_lines(job, args.limit):
            print("Tasks that have not succeeded:", *lines, sep="\n")
