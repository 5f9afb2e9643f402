"""The download of results, which `run`, `wait` and `fetch` share."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from clients.globus.reporting import as_exit_status
from clients.jobs.events import jobs_at
from clients.jobs.https_job import HttpsJob, results_in
from clients.results import pending
from clients.results.fetch import FetchOptions, FetchOutcome, fetch_results
from clients.results.report import UnfetchedReport
from clients.terminal.command import print_error
from clients.terminal.progress import ProgressLine
from clients.transport.retry import with_retries
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.moved import Moved
from gram.states import State
from gramway._cli.lookup import JobFinder, has_no_site
from gramway._cli.reporting import report_end, warn

_DRAW_SECONDS = 0.5


class ResultFetcher:
    """A downloader of results, which reports its progress and errors on stderr."""

    def __init__(self, line: ProgressLine, leftovers: UnfetchedReport) -> None:
        self.line, self.leftovers = line, leftovers

    def fetch(self, job: HttpsJob, options: FetchOptions, label: str = "") -> FetchOutcome:
        """Fetch and report. `label` names the job in messages, if the command has several jobs."""
        fetched = self.fetch_quietly(job, options)
        self.report(job, fetched, label)
        return fetched

    def fetch_quietly(self, job: HttpsJob, options: FetchOptions) -> FetchOutcome:
        """Fetch, and show only the progress. The caller passes the result to `report`."""
        drawn_at = time.monotonic()

        def draw(moved: Moved) -> None:
            nonlocal drawn_at
            if time.monotonic() > drawn_at + _DRAW_SECONDS:
                self.line.draw(f"fetching {self.line.transfer(job.contact, moved)}")
                drawn_at = time.monotonic()

        self.leftovers.add(job)
        fetched = fetch_results(job, replace(options, on_progress=draw))
        self.line.draw("")
        return fetched

    def report(self, job: HttpsJob, fetched: FetchOutcome, label: str = "") -> None:
        for text in [*fetched.notices, *filter(None, [fetched.error])]:
            warn(f"{label}: {text}" if label else text)
        self.leftovers.record_end(job, is_incomplete=fetched.error is not None)


@contextmanager
def open_fetcher(*, is_private: bool = False) -> Iterator[ResultFetcher]:
    """Yield a fetcher, and at the end report the results that are still at the site."""
    leftovers = UnfetchedReport(warn, is_private=is_private)
    with leftovers, ProgressLine(sys.stderr) as line:
        yield ResultFetcher(line, leftovers)


def fetch_exit_status(fetched: FetchOutcome) -> int:
    return as_exit_status(fetched.error.code) if fetched.error else 0


def finish_run(args: Namespace, job: HttpsJob, *, is_named: bool) -> int:
    """Fetch the results of a job that `run` has waited for, and return the exit status.

    If the user has named no results, the files of a job that is DONE are discarded.
    """
    job = HttpsJob(job.api.another(), job.contact)  # The submission has closed its connections.
    status, fetched = with_retries(job.status), FetchOutcome()
    is_done = status.state is State.DONE
    with open_fetcher(is_private=has_no_site(args)) as results:
        results.leftovers.add(job)
        try:
            if is_named:
                fetched = results.fetch_quietly(
                    job, FetchOptions(with_files=is_done, is_attached=True)
                )
            else:
                with_retries(partial(job.collect, ["files"] if is_done else []))
                if not results_in(job.fields).has_files:
                    pending.finish(job.contact)
        finally:
            if args.json:  # Stdout carries the job's output.
                print_error(json.dumps(job.fields))
        results.report(job, fetched)
        failure = fetch_exit_status(fetched)
        if failure and is_done and status.exit_code:
            warn(f"the program had exited with {status.exit_code}")
        code = report_end(status)
        return code if status.state is State.FAILED else failure or code


def jobs_with_results(job: HttpsJob | None) -> list[HttpsJob]:
    """Return the job's subjobs if it has any, and otherwise the job itself."""
    if not job:
        return []
    subjobs = [HttpsJob(job.api, JobContact.parse(row["job"])) for row in job.fields["subjobs"]]
    for subjob in subjobs:
        with_retries(subjob.status)
    return subjobs or [job]


def unfetched_jobs(finder: JobFinder, failures: list[int]) -> list[HttpsJob]:
    """List the jobs with files waiting at a site or a plan saved here, oldest first.

    An exit status is added to `failures` for each job that was deleted before it was fetched.
    """
    jobs = {}
    for api in finder.apis:
        for row in jobs_at(api, uncollected=True):
            if results_in(row).has_files or results_in(row).removed:
                jobs[row["id"]] = HttpsJob.of(api, row)
    for contact, plan in pending.all_plans():
        # A site may use another host name for itself than the client does, so match by port.
        apis = (api for api in finder.apis if api.site.port == contact.gatekeeper_port)
        for api in apis if str(contact.job_id) not in jobs else ():
            try:
                job = HttpsJob(api, contact)
                job.status()
                jobs[job.fields["id"]] = job
            except GramError as error:
                if error.code not in (Code.UNKNOWN_JOB, Code.NOT_THE_OWNER):
                    raise
                if error.code == Code.UNKNOWN_JOB and api.site.host == contact.host:
                    if plan.names or plan.stdout or plan.stderr:
                        warn(f"the site has deleted {contact}; its results were not fetched")
                        failures.append(error.code)
                    pending.remove(contact)
    return sorted(jobs.values(), key=lambda job: job.fields["history"][0]["time"])
