"""The `gramway wait` command."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from clients.jobs.handle import JobHandle, wait_for_end
from clients.jobs.https_job import HttpsJob, over_https, results_in
from clients.results import pending
from clients.results.fetch import FetchOptions
from gram.job_json import Json
from gramway._cli import display
from gramway._cli.fetcher import fetch_exit_status, jobs_with_results, open_fetcher, unfetched_jobs
from gramway._cli.flags import JOBS, JSON, SITE, switch
from gramway._cli.lookup import JobFinder
from gramway._cli.reporting import client_command, print_jobs_as_json, report_end


@client_command(
    '"$job" 7319',
    SITE,
    JSON,
    JOBS,
    switch("--all", "wait for all of your jobs that have not ended or have files to fetch"),
)
def wait(args: Namespace) -> int:
    """Return the first non-zero exit status of a job, or else that of a failed fetch."""
    finder, statuses = JobFinder(args), []
    jobs: Sequence[JobHandle] = finder.jobs()
    failures = list[int]()
    if args.all:
        ended = (job for job in unfetched_jobs(finder, failures) if _wait_fetches_files(job))
        jobs = list({job.contact.job_id: job for job in (*ended, *jobs)}.values())
    names = ["the job"] if len(jobs) == 1 else [str(job.contact) for job in jobs]
    with open_fetcher() as results:
        line = results.line

        def show(number: int, job_status: Json) -> None:
            prefix = f"{number}/{len(jobs)} " if len(jobs) > 1 else ""
            line.draw(prefix + display.progress_of(job_status, line))

        for number, job in enumerate(jobs, start=1):
            statuses.append(wait_for_end(job, partial(show, number) if line else None))
            for part in jobs_with_results(over_https(job)):
                label = "" if len(jobs) == 1 and part is job else str(part.contact)
                fetched = results.fetch(
                    part, FetchOptions(with_files=_wait_fetches_files(part)), label
                )
                failures.append(fetch_exit_status(fetched))
        line.draw("")
        print_jobs_as_json(args, jobs)
        return next(filter(None, [*map(report_end, statuses, names), *failures]), 0)


def _wait_fetches_files(job: HttpsJob) -> bool:
    """True unless only `gramway fetch` downloads the job's files, such as those for a URL."""
    results = results_in(job.fields)
    return results.expects_fetch or not results.has_files or bool(pending.plan_of(job.contact))
