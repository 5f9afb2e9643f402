"""Telling a command's user which results have stayed at a site, and how to get them."""

import os
from typing import Self

from clients.jobs.https_job import ApiJob, results_in
from clients.results import pending
from clients.terminal.progress import Tell
from gram.contacts import JobContact
from rsl.errors import printable


class Leftovers:
    """At the end of its `with` block it prints one line for each kind, for all jobs together."""

    def __init__(self, tell: Tell, *, is_private: bool = False) -> None:
        """A private site ends with its command, but it has run its jobs on this machine."""
        self._tell, self._is_private = tell, is_private
        self._unfetched: dict[JobContact, str] = {}
        self._incomplete: dict[JobContact, str] = {}
        self._passed_over: dict[JobContact, str] = {}
        self._followed: set[JobContact] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_private:
            self._tell_of_folders()
            for contact in self._followed:
                pending.forget(contact)
        else:
            self._tell_of_jobs()

    def expect(self, job: ApiJob, *, is_resumable: bool = False) -> None:
        """Count a job as unfetched until `note` is called for it, in case we are interrupted.

        If the command `is_resumable` and the site stays, its next run fetches the job instead.
        """
        self._followed.add(job.contact)
        if self._is_private or not is_resumable:
            self._unfetched[job.contact] = results_in(job.facts).directory

    def note(self, job: ApiJob, *, is_incomplete: bool = False) -> None:
        """Note what is left of a job that has ended. `is_incomplete` says that a fetch failed."""
        results = results_in(job.facts)
        self._unfetched.pop(job.contact, None)
        if results.has_files:
            kind = self._incomplete if is_incomplete else self._unfetched
            kind[job.contact] = results.directory
        elif results.has_other_files:
            self._passed_over[job.contact] = results.directory

    def _tell_of_jobs(self) -> None:
        if self._passed_over:
            contact, directory = next(iter(self._passed_over.items()))
            self._tell(
                f"other files of {_some(self._passed_over)} stay at the site until the job "
                f"expires, in {printable(directory)}; see: gramway ls {contact}"
            )
        if self._unfetched:
            which = next(iter(self._unfetched)) if len(self._unfetched) == 1 else "--all"
            self._tell(f"the site keeps the results that have not come; run: gramway fetch {which}")
        if self._incomplete:
            self._tell(
                f"the site keeps the files of {_some(self._incomplete)} for gramway fetch, get "
                f"or clean; see: gramway ls {next(iter(self._incomplete))}"
            )

    def _tell_of_folders(self) -> None:
        left = self._incomplete | self._unfetched | self._passed_over
        if folders := {job: path for job, path in left.items() if path and os.path.isdir(path)}:
            first = printable(next(iter(folders.values())))
            self._tell(f"the files of {_some(folders)} are in {first}")


def _some(jobs: dict[JobContact, str]) -> str:
    """Return words for the first job, whose folder or contact the message gives."""
    first = f"job {str(next(iter(jobs)).second)[:8]}"
    return f"{first}, like those of {len(jobs) - 1:,} more jobs," if len(jobs) > 1 else first
