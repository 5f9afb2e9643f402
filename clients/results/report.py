"""The report that tells a user which results are still at a site, and how to fetch them."""

import os
from typing import Self

from clients.jobs.https_job import HttpsJob, results_in
from clients.results import pending
from clients.terminal.progress import Notify
from gram.contacts import JobContact
from rsl.errors import printable


class UnfetchedReport:
    """A report that prints a line for each kind of unfetched result when its `with` block ends."""

    def __init__(self, notify: Notify, *, is_private: bool = False) -> None:
        """Set `is_private` for a site that runs jobs on this machine and ends with the command."""
        self._notify, self._is_private = notify, is_private
        self._unfetched: dict[JobContact, str] = {}
        self._incomplete: dict[JobContact, str] = {}
        self._not_requested: dict[JobContact, str] = {}
        self._followed: set[JobContact] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_private:
            self._report_folders()
            for contact in self._followed:
                pending.remove(contact)
        else:
            self._report_jobs()

    def add(self, job: HttpsJob, *, is_resumable: bool = False) -> None:
        """Count a job as unfetched until `record_end`, in case the command is interrupted.

        If the command `is_resumable` and the site keeps running, its next run fetches the job
        instead.
        """
        self._followed.add(job.contact)
        if self._is_private or not is_resumable:
            self._unfetched[job.contact] = results_in(job.fields).directory

    def record_end(self, job: HttpsJob, *, is_incomplete: bool = False) -> None:
        """Record what remains of an ended job. `is_incomplete` means that a fetch failed."""
        results = results_in(job.fields)
        self._unfetched.pop(job.contact, None)
        if results.has_files:
            kind = self._incomplete if is_incomplete else self._unfetched
            kind[job.contact] = results.directory
        elif results.has_other_files:
            self._not_requested[job.contact] = results.directory

    def _report_jobs(self) -> None:
        if self._not_requested:
            contact, directory = next(iter(self._not_requested.items()))
            self._notify(
                f"other files of {_job_phrase(self._not_requested)} stay at the site until "
                f"the job expires, in {printable(directory)}; see: gramway ls {contact}"
            )
        if self._unfetched:
            which = next(iter(self._unfetched)) if len(self._unfetched) == 1 else "--all"
            self._notify(f"the site keeps the unfetched results; run: gramway fetch {which}")
        if self._incomplete:
            self._notify(
                f"the site keeps the files of {_job_phrase(self._incomplete)} for gramway fetch, "
                f"get or clean; see: gramway ls {next(iter(self._incomplete))}"
            )

    def _report_folders(self) -> None:
        remaining = self._incomplete | self._unfetched | self._not_requested
        if folders := {job: path for job, path in remaining.items() if os.path.isdir(path)}:
            first = printable(next(iter(folders.values())))
            self._notify(f"the files of {_job_phrase(folders)} are in {first}")


def _job_phrase(jobs: dict[JobContact, str]) -> str:
    """Describe the jobs by the first one, whose folder or contact the message gives."""
    first = f"job {str(next(iter(jobs)).job_id)[:8]}"
    return f"{first}, like those of {len(jobs) - 1:,} more jobs," if len(jobs) > 1 else first
