"""globus-job-status, -cancel, -clean and -get-output: act on a job that has been submitted."""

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


def _flags(
    description: str, *, confirms: bool = False, uses_helper_job: bool = False
) -> GlobusFlagParser:
    flags = GlobusFlagParser(
        description, f"{program()} https://site.example.org:40001/2119/731905528114920/"
    )
    flags.add_argument("job", metavar="JOB", help="the contact that globus-job-submit printed")
    if confirms:
        flags.switch("-f", "-force", help_text="do not ask for confirmation")
        flags.switch("-q", "-quiet", help_text="like -f, and also print nothing")
    if uses_helper_job:
        help_text = "the fork service to use at a stock Globus site (default: the job's host)"
        flags.option("-r", "-resource", metavar="CONTACT", help_text=help_text)
    return flags


def _job(args: Namespace) -> JobHandle:
    contact = JobContact.parse(args.job)
    return open_job(User.from_environment(), contact)


def _site(args: Namespace) -> ServiceContact | None:
    return contact_named(args.resource) if args.resource else None


def _is_confirmed(args: Namespace, action: str, warning: str = "") -> bool:
    if args.force or args.quiet:
        return True
    print(f"{warning}Are you sure you want to {action} the job now (Y/N) ?")
    if sys.stdin.buffer.readline(100).strip().lower().startswith(b"y"):
        return True
    print(f"\nThe {action} operation was NOT performed.\n")
    return False


def status_main(arguments: list[str]) -> int:
    args = _flags("Print a job's state, or ERROR if the state is unavailable.").parse(arguments)
    return print_status(User.from_environment(), args.job)


def cancel_main(arguments: list[str]) -> int:
    args = _flags("Cancel a job. Its output is kept.", confirms=True).parse(arguments)
    job = _job(args)
    if not _is_confirmed(args, "cancel"):
        return 1
    outcome = "The job had ended already" if job.cancel().state is State.DONE else "Job canceled"
    if not args.quiet:
        print(f"\n{outcome}.\nNOTE: Its output stays at the site until globus-job-clean.\n")
    return 0


def clean_main(arguments: list[str]) -> int:
    description = "Cancel a job if it still runs, and delete the output that the site keeps."
    args = _flags(description, confirms=True, uses_helper_job=True).parse(arguments)
    job, site = _job(args), _site(args)
    warning = "WARNING: This ends the job if it still runs, and deletes its output at the site.\n"
    if not _is_confirmed(args, "cleanup", warning):
        return 1
    kept_output.clean(job, site)
    if not args.quiet:
        print("\nCleanup successful.\n")
    return 0


def get_output_main(arguments: list[str]) -> int:
    flags = _flags("Print what a job has written so far.", uses_helper_job=True)
    flags.switch("-out", help_text="print the job's stdout (the default)")
    flags.switch("-err", help_text="print the job's stderr")
    flags.option("-t", "-tail", metavar="N", parse=whole_number, help_text="only the last N lines")
    flags.option(
        "-f", "-follow", metavar="N", parse=whole_number, help_text="like -t, then keep following"
    )
    args = flags.parse(arguments)
    if args.out and args.err:
        raise UsageError("give -out or -err, not both")
    if args.tail is not None and args.follow is not None:
        raise UsageError("give -tail or -follow, not both")
    follow = args.follow is not None
    stream, lines = "stderr" if args.err else "stdout", args.follow if follow else args.tail
    request = OutputRequest(stream, lines=lines, follow=follow)
    for job in kept_output.writers(_job(args)):
        print_output(kept_output.read(job, _site(args), request))
    return 0


def print_output(pieces: Iterable[bytes]) -> None:
    for data in pieces:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
