"""`gramway wait`."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from clients import expected
from clients.api_job import AnyJob, ApiJob
from clients.commands.frame import complain
from clients.commands.reporting import as_exit_status
from clients.homecoming import Homecoming, Unfetched, let_go
from clients.progress import ProgressLine
from clients.watch import wait_for_end
from gram.errors import Code, GramError
from gram.job_json import Json
from gramway import _display
from gramway._naming import Namer, exits_with_gram_code, print_all
from gramway._submit_commands import conclude


@exits_with_gram_code
def wait(given: Namespace) -> int:
    """The exit status is that of the first job that has one."""
    namer, missing, ends = Namer(given), [], []
    jobs: Sequence[AnyJob] = namer.jobs()
    if given.all:
        jobs = list({job.contact.second: job for job in (*_unfetched(namer), *jobs)}.values())
    with ProgressLine(sys.stderr) as line:

        def show(number: int, facts: Json) -> None:
            prefix = f"{number}/{len(jobs)} " * (len(jobs) > 1)
            line.draw(prefix + _display.progress_of(facts, line))

        def tell(text: str) -> None:
            line.draw("")
            complain(f"gramway: {text}")

        for number, job in enumerate(jobs, start=1):
            ends.append(wait_for_end(job, partial(show, number) if line else None))
            missing.append(bring_home(job, tell) if isinstance(job, ApiJob) else 0)
    print_all(given, list(zip(jobs, ends, strict=True)))
    names = ["the job"] if len(jobs) == 1 else [str(job.contact) for job in jobs]
    return next(filter(None, [*map(conclude, ends, names), *missing]), 0)


def _unfetched(namer: Namer) -> Iterator[ApiJob]:
    """A site may know itself by another name than we do, so its port must do to find it."""
    for contact in expected.all_expected():
        for api in (each for each in namer.apis if each.site.port == contact.gatekeeper_port):
            try:
                (job := ApiJob(api, contact)).status()
            except GramError as error:
                if error.code not in (Code.UNKNOWN_JOB, Code.NOT_THE_OWNER):
                    raise
                if error.code == Code.UNKNOWN_JOB and api.site.host == contact.host:
                    complain(f"gramway: {contact} has expired, and its outputs with it")
                    expected.forget(contact)
            else:
                yield job


def bring_home(job: ApiJob, tell: Callable[[str], object]) -> int:
    """Of a job that has ended. Gives an exit status."""
    if not (stored := expected.expected_of(job.contact)):
        if job.facts["held_before"] and job.facts["state"] == "DONE":
            tell(f"nothing of {job.contact} is expected here; it is held, for `gramway get`")
        return 0
    try:
        Homecoming(**stored).fetch(job, spares=tell)
    except Unfetched as error:
        expected.expect(job.contact, vars(error.left))
        tell(f"{job.contact}: {error}; wait again, or use gramway get and clean")
        return as_exit_status(error.code)
    expected.forget(job.contact)
    let_go(job)
    return 0
