"""Running a job for a Globus command, and reporting the result as stock Globus does."""

from collections.abc import Sequence
from contextlib import ExitStack

from clients.broker.placement import submitted
from clients.jobs.https_job import open_job
from clients.jobs.submission import JobPlan, Until
from clients.terminal.command import print_error
from clients.terminal.exit_status import as_exit_status, exit_status
from clients.transport.user import User
from gram.contacts import JobContact
from gram.errors import GramError, meaning
from gram.messages import Status
from gram.states import State
from rsl.source import SourceText


def run_job(user: User, plans: Sequence[JobPlan], source: SourceText, *, quiet: bool) -> int:
    """Run a job, and return its exit code, or GRAM's error code if it failed."""
    report = (lambda _: None) if quiet else print

    def report_state(status: Status) -> None:
        if status.held_before and not status.state.is_final:
            print_error(f"{contact}: {status.reason}")
        report(f"GLOBUS_GRAM_PROTOCOL_JOB_STATE_{status.state.name}")
        if status.state is State.DONE and status.exit_code is not None:
            report(f"exit code: {status.exit_code}")

    with ExitStack() as stack:
        try:
            submission = stack.enter_context(submitted(user, plans, print_error))
        except GramError as error:
            return submission_failed(error, source)
        plan, contact = submission.plan, submission.job.contact if submission.has_job else None
        report("globus_gram_client_callback_allow successful")
        if contact is None:
            if not quiet or not plan.dry_run:
                print_error("Dryrun successful")
            return 0
        report("GRAM Job submission successful")
        if plan.until is not Until.ENDED:
            print(contact)
        try:
            status = submission.follow(report_state)
        except GramError as error:
            return _failed("GRAM Job status", error.code, error)
    if status.state is State.FAILED:
        return _failed("GRAM Job", status.failure_code, status.reason)
    return exit_status(status) if plan.until is Until.ENDED else 0


def submission_failed(error: GramError, source: SourceText) -> int:
    if error.offset is None:
        return _failed("GRAM Job submission", error.code, error)
    print_error(source.locate(error, error.offset))
    return _failed("GRAM Job submission", error.code, meaning(error.code))


def _failed(what: str, code: int, reason: object) -> int:
    print_error(f"{what} failed because {reason} (error code {code})")
    return as_exit_status(code)


def print_status(user: User, contact: str) -> int:
    try:
        status = open_job(user, JobContact.parse(contact)).status()
    except GramError as error:
        print("ERROR")
        return _failed("GRAM Job status", error.code, error)
    print(status.state.name)
    if status.state is State.DONE and status.exit_code is not None:
        print(f"exit code: {status.exit_code}")
    if status.state is State.FAILED:
        _failed("GRAM Job", status.failure_code, status.reason)
    return 0
