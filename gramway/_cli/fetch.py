"""The `gramway fetch` command."""

from argparse import Namespace

from clients.globus.reporting import as_exit_status
from clients.jobs.https_job import HttpsJob, over_https
from clients.results import pending
from clients.results.fetch import FetchOptions
from gram.errors import Code, GramError
from gram.states import State
from gramway._cli import display
from gramway._cli.fetcher import (
    ResultFetcher,
    fetch_exit_status,
    jobs_with_results,
    open_fetcher,
    unfetched_jobs,
)
from gramway._cli.flags import JOBS, JSON, SITE, flag, switch
from gramway._cli.lookup import JobFinder, require_https
from gramway._cli.reporting import client_command, print_jobs_as_json, warn
from rsl.errors import printable


@client_command(
    "--all",
    SITE,
    JSON,
    JOBS,
    switch("--all", "fetch the results of all of your jobs that have files waiting"),
    flag("--to DIR", "the folder for the results (default: the folder that you submitted from)"),
)
def fetch(args: Namespace) -> int:
    """Fetch each job's results. A failure for one job does not stop the others."""
    finder, failures = JobFinder(args), list[int]()
    if args.all and not args.jobs:
        jobs = [
            job for job in unfetched_jobs(finder, failures) if State[job.fields["state"]].is_final
        ]
    else:
        jobs = [
            require_https(over_https(job) or job, "keep results to fetch") for job in finder.jobs()
        ]
    with open_fetcher() as results:
        for job in jobs:
            label = str(job.contact) if len(jobs) > 1 else ""
            try:
                state = job.status().state
                if not state.is_final:
                    hint = "`gramway wait` waits for it and fetches its results"
                    raise GramError(Code.NOT_NOW, f"the job is still {state.name}; {hint}")
                for part in jobs_with_results(job):
                    failures.append(_fetch_one(args, results, part, label))
            except GramError as error:
                if not label:
                    raise
                warn(f"{label}: {error}")
                failures.append(as_exit_status(error.code))
        if args.all and not (jobs or args.json):
            print("No job has files waiting.")
    print_jobs_as_json(args, jobs)
    return next(filter(None, failures), 0)


def _fetch_one(args: Namespace, results: ResultFetcher, job: HttpsJob, label: str) -> int:
    plan = pending.last_plan_of(job.contact)
    fetched = results.fetch(job, FetchOptions(plan=plan, to=args.to, is_explicit=True), label)
    if not args.json and (fetched.files or not fetched.error):
        print(printable(f"{job.fields['id']}: {display.fetch_summary(fetched.files, job.fields)}"))
    return fetch_exit_status(fetched)
