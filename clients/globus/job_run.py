"""globus-job-run and globus-job-submit: a job from a command line, with no RSL to write."""

import sys
from collections.abc import Callable
from dataclasses import replace

from clients.globus.job_line import OPTIONS_HELP, JobLine
from clients.globus.reporting import run_job
from clients.jobs import requests
from clients.jobs.file_grants import Files
from clients.jobs.submission import Plan, Until
from clients.terminal.command import print_error, program, version
from clients.transport.index import contact_named
from clients.transport.user import User
from rsl.errors import RslError
from rsl.printer import pretty
from rsl.source import SourceText
from rsl.tree import Boolean

_HELP = """\
usage: {program} [-dumprsl|-dryrun|-verify] CONTACT [OPTION...] [-l|-s] PROGRAM [ARG...]
       {program} [OPTION...] [-args ARG...] -: CONTACT [OPTION...] PROGRAM [ARG...] -: ...

{purpose}

{options}

example:
  {program} site.example.org -np 2 -s ./simulate --steps 100"""


def run_main(arguments: list[str]) -> int:
    purpose = "Run a program at a site, show its output as it comes, and exit with its status."
    return _main(arguments, purpose, Until.ENDED)


def submit_main(arguments: list[str]) -> int:
    purpose = "Start a program at a site and print the job's contact. The site keeps its output."
    return _main(arguments, purpose, Until.STAGED_IN)


def _main(arguments: list[str], purpose: str, until: Until) -> int:
    line = JobLine()
    line.read(arguments)
    if line.modes & {"-help", "-usage", "-h"}:
        print(_HELP.format(program=program(), purpose=purpose, options=OPTIONS_HELP))
        return 0
    if line.modes & {"-version", "-versions"}:
        print(version())
        return 0
    try:
        request = line.request() if line.clauses else requests.as_one_job(line.request())
    except RslError as error:
        print_error(line.extra.locate(error, error.offset))
        return 1
    if line.clauses and "-dumprsl" not in line.modes:
        return _run_clauses(request, line.modes, until)
    if until is not Until.ENDED:
        request = requests.with_kept_streams(request)
    if "-dumprsl" in line.modes:
        print(pretty(request))
        return 0
    plan = Plan(
        contact=contact_named(line.contact or ""),
        request=request,
        until=until,
        files=Files.NAMED if requests.uses_gass_url(request) else Files.NONE,
        consoles=(sys.stdout.fileno(), sys.stderr.fileno()) if until is Until.ENDED else None,
    )
    user = User.from_environment()

    def run(dry_run: bool) -> int:
        return run_job(user, [replace(plan, dry_run=dry_run)], line.extra, quiet=True)

    return _verify_and_run(run, line.modes)


def _run_clauses(request: Boolean, modes: set[str], until: Until) -> int:
    from clients.globus.multi import Manner, run_multi

    user = User.from_environment()
    manner = Manner(is_batch=until is not Until.ENDED, labels_output="-prefix" in modes)

    def run(dry_run: bool) -> int:
        return run_multi(user, request, replace(manner, dry_run=dry_run), SourceText("", ""))

    return _verify_and_run(run, modes)


def _verify_and_run(run: Callable[[bool], int], modes: set[str]) -> int:
    """Do a dry run, the real run, or both, as the flags say. `run(True)` is the dry run."""
    if modes & {"-dryrun", "-verify"}:
        if status := run(True):
            return status
        print_error("Dryrun successful")
    return 0 if "-dryrun" in modes else run(False)
