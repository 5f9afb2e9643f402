"""`gramway wait` and `gramway fetch`, and how `run` ends."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from clients.globus.reporting import as_exit_status
from clients.jobs.https_job import AnyJob, ApiJob, jobs_at, over_https, results_in, status_in
from clients.jobs.watch import wait_for_end
from clients.results import pending
from clients.results.fetch import Fetched, Options, fetch_results
from clients.results.report import Leftovers
from clients.terminal.command import complain
from clients.terminal.progress import ProgressLine
from clients.transport.retry import patiently
from gram.contacts import JobContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.moved import Moved
from gram.states import State
from gramway._cli import display
from gramway._cli.naming import Namer, as_live, exits_with_gram_code, print_all
from gramway._cli.submit_commands import conclude, is_unplaced
from rsl.errors import printable

_DRAW_SECONDS = 0.5


class Fetcher:
    """It fetches results for a command, and tells the user about them on stderr."""

    def __init__(self, line: ProgressLine, leftovers: Leftovers) -> None:
        self.line, self.leftovers = line, leftovers

    def fetch(self, job: ApiJob, options: Options, whose: str = "") -> Fetched:
        """`whose` names the job in messages, if the command has several."""
        fetched = self.fetch_quietly(job, options)
        self.report(job, fetched, whose)
        return fetched

    def fetch_quietly(self, job: ApiJob, options: Options) -> Fetched:
        """Show only the progress. The caller passes what this returns to `report`."""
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

    def report(self, job: ApiJob, fetched: Fetched, whose: str = "") -> None:
        for text in [*fetched.notices, *([fetched.error] if fetched.error else [])]:
            complain(f"gramway: {whose}: {text}" if whose else f"gramway: {text}")
        self.leftovers.note(job, is_incomplete=fetched.error is not None)

    def fetch_if_done(self, job: ApiJob, whose: str = "") -> int:
        """Fetch for a command that has waited for its job, and return an exit status for that.

        The files of a job that has failed may be half written, so they stay at the site.
        """
        is_done = job.facts["state"] == State.DONE.name
        return _exit_status(self.fetch(job, Options(with_files=is_done, has_stayed=True), whose))


@contextmanager
def fetcher(*, is_private: bool = False) -> Iterator[Fetcher]:
    leftovers = Leftovers(lambda text: complain(f"gramway: {text}"), is_private=is_private)
    with leftovers, ProgressLine(sys.stderr) as line:
        yield Fetcher(line, leftovers)


def _exit_status(fetched: Fetched) -> int:
    return as_exit_status(fetched.error.code) if fetched.error else 0


def end_run(given: Namespace, job: ApiJob, *, is_named: bool) -> int:
    """Deal with the files of a job that `run` has stayed with, and return the exit status.

    If the user has named no results, the files of a job that is DONE are passed over.
    """
    job = ApiJob(job.api.another(), job.contact)  # the submission has closed its connections
    status, fetched = patiently(job.status), Fetched()
    is_done = status.state is State.DONE
    with fetcher(is_private=is_unplaced(given)) as results:
        results.leftovers.expect(job)
        try:
            if is_named:
                fetched = results.fetch_quietly(job, Options(with_files=is_done, has_stayed=True))
            else:
                patiently(partial(job.collect, ["files"] if is_done else []))
                if not results_in(job.facts).has_files:
                    pending.finish(job.contact)
        finally:
            if given.json:  # stdout is the job's
                complain(json.dumps(job.facts))
        results.report(job, fetched)
        if (failure := _exit_status(fetched)) and is_done and status.exit_code:
            complain(f"gramway: the program had exited with {status.exit_code}")
        code = conclude(status)
        return code if status.state is State.FAILED else failure or code


@exits_with_gram_code
def wait(given: Namespace) -> int:
    """The exit status is that of the first job that has one, or else that of a failed fetch."""
    namer, ends = Namer(given), []
    jobs: Sequence[AnyJob] = namer.jobs()
    failures = list[int]()
    if given.all:
        ended = (job for job in _unfetched(namer, failures) if _is_for_wait(job))
        jobs = list({job.contact.second: job for job in (*ended, *jobs)}.values())
    names = ["the job"] if len(jobs) == 1 else [str(job.contact) for job in jobs]
    with fetcher() as results:
        line = results.line

        def show(number: int, facts: Json) -> None:
            prefix = f"{number}/{len(jobs)} " if len(jobs) > 1 else ""
            line.draw(prefix + display.progress_of(facts, line))

        for number, job in enumerate(jobs, start=1):
            ends.append(wait_for_end(job, partial(show, number) if line else None))
            for each in _with_files(over_https(job)):
                whose = "" if len(jobs) == 1 and each is job else str(each.contact)
                fetched = results.fetch(each, Options(with_files=_is_for_wait(each)), whose)
                failures.append(_exit_status(fetched))
        line.draw("")
        print_all(given, list(zip(jobs, ends, strict=True)))
        return next(filter(None, [*map(conclude, ends, names), *failures]), 0)


def _is_for_wait(job: ApiJob) -> bool:
    """Return False for files that come only with `gramway fetch`, such as those for a URL."""
    results = results_in(job.facts)
    return results.expects_fetch or not results.has_files or bool(pending.plan_of(job.contact))


def _with_files(job: ApiJob | None) -> list[ApiJob]:
    """Return the job, or its subjobs if it only stands for those."""
    if not job:
        return []
    subjobs = [ApiJob(job.api, JobContact.parse(each["job"])) for each in job.facts["subjobs"]]
    for each in subjobs:
        patiently(each.status)
    return subjobs or [job]


@exits_with_gram_code
def fetch(given: Namespace) -> int:
    """One job whose results cannot be fetched keeps no other's from coming."""
    namer, failures = Namer(given), list[int]()
    if given.all and not given.jobs:
        jobs = [job for job in _unfetched(namer, failures) if State[job.facts["state"]].is_final]
    else:
        jobs = [as_live(over_https(job) or job, "keep results to fetch") for job in namer.jobs()]
    with fetcher() as results:
        for job in jobs:
            whose = str(job.contact) if len(jobs) > 1 else ""
            try:
                if not (state := job.status().state).is_final:
                    cure = "`gramway wait` waits for it and fetches its results"
                    raise GramError(Code.NOT_NOW, f"the job is still {state.name}; {cure}")
                for each in _with_files(job):
                    failures.append(_fetch_one(given, results, each, whose))
            except GramError as error:
                if not whose:
                    raise
                complain(f"gramway: {whose}: {error}")
                failures.append(as_exit_status(error.code))
        if given.all and not (jobs or given.json):
            print("No job has files waiting.")
    print_all(given, [(job, status_in(job.facts)) for job in jobs])
    return next(filter(None, failures), 0)


def _fetch_one(given: Namespace, results: Fetcher, job: ApiJob, whose: str) -> int:
    plan = pending.last_plan_of(job.contact)
    fetched = results.fetch(job, Options(plan=plan, to=given.to, is_explicit=True), whose)
    if not given.json and (fetched.files or not fetched.error):
        print(printable(f"{job.facts['id']}: {display.fetched(fetched.files, job.facts)}"))
    return _exit_status(fetched)


def _unfetched(namer: Namer, failures: list[int]) -> list[ApiJob]:
    """List the jobs that have files waiting at the sites or a plan here, the oldest first."""
    jobs = {}
    for api in namer.apis:
        for facts in jobs_at(api, uncollected=True):
            if results_in(facts).has_files or results_in(facts).removed:
                jobs[facts["id"]] = ApiJob.of(api, facts)
    for contact, plan in pending.all_plans():
        # A site may know itself by another name than we do, so its port must do to find it.
        apis = (each for each in namer.apis if each.site.port == contact.gatekeeper_port)
        for api in apis if str(contact.second) not in jobs else ():
            try:
                (job := ApiJob(api, contact)).status()
                jobs[job.facts["id"]] = job
            except GramError as error:
                if error.code not in (Code.UNKNOWN_JOB, Code.NOT_THE_OWNER):
                    raise
                if error.code == Code.UNKNOWN_JOB and api.site.host == contact.host:
                    if plan.names or plan.stdout or plan.stderr:
                        complain(f"gramway: the site has forgotten {contact}; nothing came here")
                        failures.append(error.code)
                    pending.forget(contact)
    return sorted(jobs.values(), key=lambda job: job.facts["history"][0]["time"])
