"""The `gramway wait` and `fetch` commands, and the download of results, which `run` uses too."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from clients.jobs.handle import JobHandle, wait_for_end
from clients.jobs.https_job import HttpsJob, over_https, results_in, status_in
from clients.results import pending
from clients.results.fetch import FetchOptions, FetchOutcome, fetch_results
from clients.results.live_output import stream_if_running
from clients.results.plan import OutputPlan
from clients.results.report import UnfetchedReport
from clients.terminal.command import print_error
from clients.terminal.exit_status import as_exit_status
from clients.terminal.progress import ProgressLine
from clients.transport.retry import with_retries
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import Status
from gram.moved import Moved
from gram.states import State
from gramway._cli import display
from gramway._cli.flags import JOBS, JSON, SITE, flag, switch
from gramway._cli.lookup import JobFinder, has_no_site, require_https
from gramway._cli.outstanding_jobs import unfetched_jobs, unreported_jobs
from gramway._cli.reporting import client_command, print_jobs_as_json, report_end, warn
from gramway._cli.tasks import ArrayWatcher, report_tasks
from rsl.errors import printable

_DRAW_SECONDS = 0.5


class ResultFetcher:
    """A downloader of results, which reports its progress and errors on stderr."""

    def __init__(self, line: ProgressLine, unfetched: UnfetchedReport) -> None:
        self.line, self.unfetched = line, unfetched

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

        self.unfetched.add(job)
        fetched = fetch_results(job, replace(options, on_progress=draw))
        self.line.draw("")
        return fetched

    def report(self, job: HttpsJob, fetched: FetchOutcome, label: str = "") -> None:
        for text in [*fetched.notices, *filter(None, [fetched.error])]:
            warn(f"{label}: {text}" if label else text)
        self.unfetched.record_end(job, is_incomplete=fetched.error is not None)


@contextmanager
def open_fetcher(*, is_private: bool = False) -> Iterator[ResultFetcher]:
    """Yield a fetcher, and at the end report the results that are still at the site."""
    unfetched = UnfetchedReport(warn, is_private=is_private)
    with unfetched, ProgressLine(sys.stderr) as line:
        yield ResultFetcher(line, unfetched)


def fetch_exit_status(fetched: FetchOutcome) -> int:
    return as_exit_status(fetched.error.code) if fetched.error else 0


def finish_run(args: Namespace, job: HttpsJob, *, is_named: bool) -> int:
    """Fetch the results of a job that `run` has waited for, and return the exit status.

    If the user has named no results, the files of a job that is DONE are discarded.
    """
    job = HttpsJob(job.api.clone(), job.contact)  # The submission has closed its connections.
    status, fetched = with_retries(job.status), FetchOutcome()
    is_done = status.state is State.DONE
    with open_fetcher(is_private=has_no_site(args)) as fetcher:
        fetcher.unfetched.add(job)
        try:
            if is_named:
                fetched = fetcher.fetch_quietly(
                    job, FetchOptions(with_files=is_done or job.has_tasks, is_attached=True)
                )
            else:
                with_retries(partial(job.collect, ["files"] if is_done else []))
                if not results_in(job.fields).has_files:
                    pending.finish(job.contact)
        finally:
            if args.json:  # Stdout carries the job's output.
                print_error(json.dumps(job.fields))
        fetcher.report(job, fetched)
        failure = fetch_exit_status(fetched)
        has_failed_tasks = report_tasks(job, is_private=has_no_site(args))
        if failure and is_done and status.exit_code and not has_failed_tasks:
            warn(f"the program had exited with {status.exit_code}")
        code = report_end(status)
        return code if status.state is State.FAILED else failure or code


def _jobs_with_results(job: HttpsJob | None) -> list[HttpsJob]:
    """Return the job's subjobs if it has any, and otherwise the job itself."""
    if not job:
        return []
    subjobs = [HttpsJob(job.api, JobContact.parse(row["job"])) for row in job.fields["subjobs"]]
    for subjob in subjobs:
        with_retries(subjob.status)
    return subjobs or [job]


def _jobs_to_fetch(
    finder: JobFinder, fetcher: ResultFetcher, failures: list[int]
) -> list[HttpsJob]:
    """List the unfetched jobs. One whose missing result has been reported gets only a reminder."""
    jobs = []
    for job in unfetched_jobs(finder, failures):
        was_reported = pending.is_marked(job.contact, pending.Mark.LACKS_RESULTS)
        if was_reported and results_in(job.fields).has_files:
            fetcher.unfetched.record_end(job, is_incomplete=True)
        else:
            jobs.append(job)
    return jobs


def _report_outcome(job: JobHandle, status: Status, label: str, *, prints_exit_code: bool) -> int:
    """Say so if a job has not succeeded, and return the exit status for the job."""
    pending.unmark(job.contact, pending.Mark.UNREPORTED)
    has_failed_tasks = isinstance(job, HttpsJob) and report_tasks(
        job, label.removeprefix("the job")
    )
    if (
        prints_exit_code
        and not has_failed_tasks
        and status.state is State.DONE
        and status.exit_code
    ):
        warn(f"{label} exited with {status.exit_code}")
    return report_end(status, label)


@client_command(
    '"$job" 7319',
    SITE,
    JSON,
    JOBS,
    switch("--all", "wait for all of your jobs that you have not yet waited for or fetched"),
)
def wait(args: Namespace) -> int:
    """Return the first non-zero exit status of a job, or else that of a failed fetch."""
    finder, statuses = JobFinder(args), []
    jobs: Sequence[JobHandle] = finder.jobs()
    failures = list[int]()
    with open_fetcher() as fetcher:
        line = fetcher.line
        if args.all:
            unfetched = filter(_wait_fetches_files, _jobs_to_fetch(finder, fetcher, failures))
            jobs = [*unfetched, *unreported_jobs(finder), *jobs]
            jobs = list({job.contact.job_id: job for job in jobs}.values())
        is_only_job = len(jobs) == 1 and not args.all

        def show(number: int, job_status: Json) -> None:
            prefix = f"{number}/{len(jobs)} " if len(jobs) > 1 else ""
            line.draw(prefix + display.progress_of(job_status, line))

        for number, job in enumerate(jobs, start=1):
            statuses.append(_await_end(job, line, partial(show, number)))
            for part in _jobs_with_results(over_https(job)):
                label = "" if len(jobs) == 1 and part is job else str(part.contact)
                try:
                    options = FetchOptions(with_files=_wait_fetches_files(part))
                    fetched = fetcher.fetch(part, options, label)
                except GramError as error:
                    if not (label and error.code == Code.NOT_AUTHORIZED):
                        raise
                    fetched = FetchOutcome(error=error)  # The other jobs may have another account.
                    fetcher.report(part, fetched, label)
                failures.append(fetch_exit_status(fetched))
        line.draw("")
        print_jobs_as_json(args, jobs)
        codes = [
            _report_outcome(
                job,
                status,
                "the job" if is_only_job else str(job.contact),
                prints_exit_code=not is_only_job,
            )
            for job, status in zip(jobs, statuses, strict=True)
        ]
        return next(filter(None, [*codes, *failures]), 0)


def _await_end(job: JobHandle, line: ProgressLine, show: Callable[[Json], None]) -> Status:
    """Wait for a job. For an array, draw a bar, and fetch its tasks' results as they end."""

    def stream_and_show(job: HttpsJob, plan: OutputPlan, fields: Json) -> None:
        stream_if_running(job, plan)
        show(fields)

    def watcher() -> Callable[[Json], None] | None:
        if isinstance(job, HttpsJob) and job.fields["tasks"]:
            return ArrayWatcher(job, line).update
        if isinstance(job, HttpsJob) and (plan := pending.plan_of(job.contact)) and plan.streamed:
            stream_if_running(job, plan)
            return partial(stream_and_show, job, plan)
        return show if line else None

    return wait_for_end(job, watcher)


def _wait_fetches_files(job: HttpsJob) -> bool:
    """True unless only `gramway fetch` downloads the job's files, such as those for a URL."""
    results = results_in(job.fields)
    return results.expects_fetch or not results.has_files or bool(pending.plan_of(job.contact))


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
    with open_fetcher() as fetcher:
        if args.all and not args.jobs:
            jobs = list(filter(_has_ended, _jobs_to_fetch(finder, fetcher, failures)))
        else:
            action = "keep results to fetch"
            jobs = [require_https(over_https(job) or job, action) for job in finder.jobs()]
        for job in jobs:
            label = str(job.contact) if len(jobs) > 1 or args.all else ""
            try:
                status = job.status()
                if not (status.state.is_final or job.fields["tasks"]):
                    hint = "`gramway wait` waits for it and fetches its results"
                    raise GramError(Code.NOT_NOW, f"the job is still {status.state.name}; {hint}")
                for part in _jobs_with_results(job):
                    failures.append(_fetch_one(args, fetcher, part, label))
                name = label or "the job"
                if status.state.is_final:
                    _report_outcome(job, status, name, prints_exit_code=True)
            except GramError as error:
                if not label:
                    raise
                warn(f"{label}: {error}")
                failures.append(as_exit_status(error.code))
        if args.all and not (jobs or args.json):
            print("No job has files waiting.")
        if args.all:
            _report_other_jobs(finder)
    print_jobs_as_json(args, jobs)
    return next(filter(None, failures), 0)


def _has_ended(job: HttpsJob) -> bool:
    return State[job.fields["state"]].is_final


def _report_other_jobs(finder: JobFinder) -> None:
    """Name the jobs that have failed with nothing to fetch, and count those that have not ended."""
    for job in filter(_has_ended, unreported_jobs(finder)):
        _report_outcome(job, status_in(job.fields), str(job.contact), prints_exit_code=True)
    if count := len(finder.jobs()):
        jobs = "1 job has" if count == 1 else f"{count:,} jobs have"
        warn(f"{jobs} not ended yet; see: gramway jobs")


def _fetch_one(args: Namespace, fetcher: ResultFetcher, job: HttpsJob, label: str) -> int:
    plan = pending.last_plan_of(job.contact)
    fetched = fetcher.fetch(job, FetchOptions(plan=plan, to=args.to, is_explicit=True), label)
    if not args.json and (fetched.files or not fetched.error):
        print(printable(f"{job.fields['id']}: {display.fetch_summary(fetched.files, job.fields)}"))
    return fetch_exit_status(fetched)
