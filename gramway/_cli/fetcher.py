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
from clients.jobs.https_job import ApiJob
from clients.jobs.events import jobs_at
from clients.jobs.https_job import results_in
from clients.results import pending
from clients.results.fetch import Fetched, Options, fetch_results
from clients.results.report import Leftovers
from clients.terminal.command import complain
from clients.terminal.progress import ProgressLine
from clients.transport.retry import patiently
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.moved import Moved
from gram.states import State
from gramway._cli.lookup import JobFinder, has_no_site
from gramway._cli.reporting import report_end, warn

_DRAW_SECONDS = 0.5


class ResultFetcher:
    """A downloader of results, which reports its progress and errors on stderr."""

    def __init__(self, line: ProgressLine, leftovers: Leftovers) -> None:
        self.line, self.leftovers = line, leftovers

    def fetch(self, job: ApiJob, options: Options, label: str = "") -> Fetched:
        """Fetch and report. `label` names the job in messages, if the command has several jobs."""
        fetched = self.fetch_quietly(job, options)
        self.report(job, fetched, label)
        return fetched

    def fetch_quietly(self, job: ApiJob, options: Options) -> Fetched:
        """Fetch, and show only the progress. The caller passes the result to `report`."""
        drawn_at = time.monotonic()

        def draw(moved: Moved) -> None:
            nonlocal drawn_at
            if time.monotonic() > drawn_at + _DRAW_SECONDS:
                self.line.draw(f"fetching {self.line.transfer(job.contact, moved)}")
                drawn_at = time.monotonic()

        self.leftovers.expect(job)
        fetched = fetch_results(job, replace(options, on_progress=draw))
        self.line.draw("")
        return fetched

    def report(self, job: ApiJob, fetched: Fetched, label: str = "") -> None:
        for text in [*fetched.notices, *filter(None, [fetched.error])]:
            warn(f"{label}: {text}" if label else text)
        self.leftovers.note(job, is_incomplete=fetched.error is not None)


@contextmanager
def open_fetcher(*, is_private: bool = False) -> Iterator[ResultFetcher]:
    """Yield a fetcher, and at the end report the results that are still at the site."""
    leftovers = Leftovers(warn, is_private=is_private)
    with leftovers, ProgressLine(sys.stderr) as line:
        yield ResultFetcher(line, leftovers)


def fetch_exit_status(fetched: Fetched) -> int:
    return as_exit_status(fetched.error.code) if fetched.error else 0


def finish_run(args: Namespace, job: ApiJob, *, is_named: bool) -> int:
    """Fetch the results of a job that `run` has waited for, and return the exit status.

    If the user has named no results, the files of a job that is DONE are discarded.
    """
    job = ApiJob(job.api.another(), job.contact)  # The submission has closed its connections.
    status, fetched = patiently(job.status), Fetched()
    is_done = status.state is State.DONE
    with open_fetcher(is_private=has_no_site(args)) as results:
        results.leftovers.expect(job)
        try:
            if is_named:
                fetched = results.fetch_quietly(job, Options(with_files=is_done, has_stayed=True))
            else:
                patiently(partial(job.collect, ["files"] if is_done else []))
                if not results_in(job.facts).has_files:
                    pending.finish(job.contact)
        finally:
            if args.json:  # Stdout carries the job's output.
                complain(json.dumps(job.facts))
        results.report(job, fetched)
        failure = fetch_exit_status(fetched)
        if failure and is_done and status.exit_code:
            warn(f"the program had exited with {status.exit_code}")
        code = report_end(status)
        return code if status.state is State.FAILED else failure or code


def jobs_with_results(job: ApiJob | None) -> list[ApiJob]:
    """Return the job's subjobs if it has any, and otherwise the job itself."""
    if not job:
        return []
    subjobs = [ApiJob(job.api, JobContact.parse(row["job"])) for row in job.facts["subjobs"]]
    for subjob in subjobs:
        patiently(subjob.status)
    return subjobs or [job]


def unfetched_jobs(finder: JobFinder, failures: list[int]) -> list[ApiJob]:
    """List the jobs with files waiting at a site or a plan saved here, oldest first.

    An exit status is added to `failures` for each job that was deleted before it was fetched.
    """
    jobs = {}
    for api in finder.apis:
        for row in jobs_at(api, uncollected=True):
            if results_in(row).has_files or results_in(row).removed:
                jobs[row["id"]] = ApiJob.of(api, row)
    for contact, plan in pending.all_plans():
        # A site may use another host name for itself than the client does, so match by port.
        apis = (api for api in finder.apis if api.site.port == contact.gatekeeper_port)
        for api in apis if str(contact.second) not in jobs else ():
            try:
                job = ApiJob(api, contact)
                job.status()
                jobs[job.facts["id"]] = job
            except GramError as error:
                if error.code not in (Code.UNKNOWN_JOB, Code.NOT_THE_OWNER):
                    raise
                if error.code == Code.UNKNOWN_JOB and api.site.host == contact.host:
                    if plan.names or plan.stdout or plan.stderr:
                        warn(f"the site has deleted {contact}; its results were not fetched")
                        failures.append(error.code)
                    pending.forget(contact)
    return sorted(jobs.values(), key=lambda job: job.facts["history"][0]["time"])
