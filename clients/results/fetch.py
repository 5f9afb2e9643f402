"""The fetching of results, for a job that has ended and for an array's tasks as they end."""

import time
from collections.abc import Callable
from contextlib import suppress

from clients.jobs.https_job import HttpsJob, results_in
from clients.results import pending
from clients.results.job_fetch import FetchOptions, FetchOutcome, JobFetcher
from clients.results.task_fetch import TaskFetcher
from clients.results.writer import open_journal
from clients.transport.retry import with_retries
from gram.errors import GramError
from gram.job_json import Json

__all__ = ["EarlyFetcher", "FetchOptions", "FetchOutcome", "fetch_results", "was_fetched"]

_EARLY_FETCH_SECONDS = 1.0  # the shortest time between two fetches while an array runs


def was_fetched(job: HttpsJob) -> bool:
    """True if a command or program has fetched files of the job, and none remain to fetch."""
    results = results_in(job.fields)
    return results.expects_fetch and not results.has_files and bool(job.fields["staged_out"])


def fetch_results(job: HttpsJob, options: FetchOptions) -> FetchOutcome:
    """Fetch all that can be fetched. Raises `GramError` only if the site cannot be reached.

    A later call fetches only what this one did not. The job's status is updated.
    """
    results = results_in(job.fields)
    has_files = results.has_files or (job.has_tasks and results.expects_fetch)
    has_work = options.is_explicit or has_files or results.removed
    if not (has_work or pending.plan_of(job.contact)):
        return FetchOutcome()
    with open_journal(pending.arrivals_file(job.contact)) as journal:
        with_retries(job.status)  # Another command may have fetched the results meanwhile.
        return (TaskFetcher if job.has_tasks else JobFetcher)(job, journal, options).run()


class EarlyFetcher:
    """A fetcher of a running array's results. The fetch at the job's end reports any errors."""

    def __init__(self, job: HttpsJob, notify: Callable[[str], object]) -> None:
        self._job, self._notify = HttpsJob(job.api, job.contact, job.fields), notify
        self._cursor = self._ended = 0
        self._next_at = 0.0

    def update(self, fields: Json) -> None:
        """Fetch if the array's status shows that more tasks have ended."""
        ended = fields["tasks"]["done"] + fields["tasks"]["failed"]
        if ended == self._ended or time.monotonic() < self._next_at:
            return
        self._job.fields, self._ended = fields, ended
        with suppress(GramError):
            fetched = fetch_results(self._job, FetchOptions(after=self._cursor, is_early=True))
            self._cursor = fetched.cursor
            for notice in fetched.notices:
                self._notify(notice)
        self._next_at = time.monotonic() + _EARLY_FETCH_SECONDS
