"""globus-job-status, -cancel, -clean and -get-output: commands for a job that exists."""

import sys
from argparse import Namespace
from collections.abc import Iterable

from clients.globus.reporting import print_status
from clients.jobs import kept_output
from clients.jobs.handle import JobHandle
from clients.jobs.https_job import open_job
from clients.terminal.command import GlobusFlagParser, UsageError, program, whole_number
from clients.transport.index import contact_named
from clients.transport.user import User
from gram.contacts import JobContact, ServiceContact
from gram.messages import OutputRequest
from gram.states import State


def _flags(description: str, *, asks: bool = False, runs_a_job: bool = False) -> GlobusFlagParser:
    flags = GlobusFlagParser(
        description, f"{program()} https://site.example.org:40001/2119/731905528114920/"
    )
    flags.add_argument("job", metavar="JOB", help="the contact that globus-job-submit printed")
    if asks:
        flags.switch("-f", "-force", help_text="do not ask first")
        flags.switch("-q", "-quiet", help_text="-f, and print nothing")
    if runs_a_job:
        help_text = "at a stock Globus site, the fork service to use; by default the job's host"
        flags.option("-r", "-resource", metavar="CONTACT", help_text=help_text)
    return flags


def _job(given: Namespace) -> JobHandle:
    contact = JobContact.parse(given.job)
    return open_job(User.from_environment(), contact)


def _site(given: Namespace) -> ServiceContact | None:
    return contact_named(given.resource) if given.resource else None


def _is_confirmed(given: Namespace, action: str) -> bool:
    if given.force or given.quiet:
        return True
    print(f"Are you sure you want to {action} the job now (Y/N) ?")
    if sys.stdin.buffer.readline(100).strip().lower().startswith(b"y"):
        return True
    print(f"\nThe {action} operation was NOT performed.\n")
    return False


def status_main(arguments: list[str]) -> int:
    given = _flags("Print a job's state, or ERROR if it cannot be learned.").parse(arguments)
    return print_status(User.from_environment(), given.job)


def cancel_main(arguments: list[str]) -> int:
    given = _flags("End a job. Its output is kept.", asks=True).parse(arguments)
    job = _job(given)
    if not _is_confirmed(given, "cancel"):
        return 1
    outcome = "The job had ended already" if job.cancel().state is State.DONE else "Job canceled"
    if not given.quiet:
        print(f"\n{outcome}.\nNOTE: Its output stays at the site until globus-job-clean.\n")
    return 0


def clean_main(arguments: list[str]) -> int:
    description = "End a job if it still runs, and delete the output that the site keeps."
    given = _flags(description, asks=True, runs_a_job=True).parse(arguments)
    job, site = _job(given), _site(given)
    if not given.force and not given.quiet:
        print("WARNING: This ends the job if it still runs, and deletes its output at the site.")
    if not _is_confirmed(given, "cleanup"):
        return 1
    kept_output.clean(job, site)
    if not given.quiet:
        print("\nCleanup successful.\n")
    return 0


def get_output_main(arguments: list[str]) -> int:
    flags = _flags("Print what a job has written so far.", runs_a_job=True)
    flags.switch("-out", help_text="its stdout (the default)")
    flags.switch("-err", help_text="its stderr")
    flags.option("-t", "-tail", metavar="N", parse=whole_number, help_text="only the last N lines")
    flags.option(
        "-f", "-follow", metavar="N", parse=whole_number, help_text="-t, then on to the end"
    )
    given = flags.parse(arguments)
    if given.out and given.err:
        raise UsageError("give -out or -err, not both")
    if given.tail is not None and given.follow is not None:
        raise UsageError("give -tail or -follow, not both")
    follow = given.follow is not None
    stream, lines = "stderr" if given.err else "stdout", given.follow if follow else given.tail
    wanted = OutputRequest(stream, lines=lines, follow=follow)
    for job in kept_output.writers(_job(given)):
        print_output(kept_output.read(job, _site(given), wanted))
    return 0


def print_output(pieces: Iterable[bytes]) -> None:
    for data in pieces:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
