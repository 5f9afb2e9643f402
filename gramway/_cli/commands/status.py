"""The `gramway jobs` and `status` commands, which list a user's jobs and show their states."""

from argparse import Namespace

from clients.jobs.events import jobs_at
from gramway._cli import display
from gramway._cli.flags import JOB_FILTERS, JSON, SITE
from gramway._cli.lookup import JobFinder, named_job
from gramway._cli.reporting import client_command, job_command, print_json


@client_command("--state active", SITE, JSON, *JOB_FILTERS)
def jobs(args: Namespace) -> None:
    limit = args.limit if args.limit is not None or args.json else display.TABLE_ROWS + 1
    filters = {"state": args.state, "service": args.service or None, "name": args.name or None}
    filters["failed"] = args.failed or None
    rows = (row for api in JobFinder(args).apis for row in jobs_at(api, limit, **filters))
    newest = sorted(rows, key=lambda row: row["history"][0]["time"], reverse=True)[:limit]
    if args.json:
        print_json(newest)
    else:
        display.print_jobs(newest, None if args.limit is not None else display.TABLE_ROWS)


@job_command("", JSON)
def status(args: Namespace) -> None:
    job = named_job(args)
    job.status()
    print_json(job.fields) if args.json else print(display.job_details(job.fields))
