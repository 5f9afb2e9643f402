"""The `gramway status` command."""

from argparse import Namespace

from gramway._cli import display
from gramway._cli.flags import JSON
from gramway._cli.lookup import named_job
from gramway._cli.reporting import job_command, print_json


@job_command("", JSON)
def status(args: Namespace) -> None:
    job = named_job(args)
    job.status()
    print_json(job.fields) if args.json else print(display.job_details(job.fields))
