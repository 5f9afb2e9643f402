"""globus-job-run and globus-job-submit: run a job that flags describe, in place of RSL."""

from clients.globus.job_line import OPTIONS_HELP, JobLine
from clients.globus.reporting import run_job
from clients.jobs import requests
from clients.jobs.submission import RunOptions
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
    return _main(arguments, purpose, is_batch=False)


def submit_main(arguments: list[str]) -> int:
    purpose = "Start a program at a site and print the job's contact. The site keeps its output."
    return _main(arguments, purpose, is_batch=True)


def _main(arguments: list[str], purpose: str, *, is_batch: bool) -> int:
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
    if "-dumprsl" in line.modes:
        print(pretty(requests.with_kept_streams(request) if is_batch else request))
        return 0
    options = RunOptions(is_batch=is_batch, labels_output="-prefix" in line.modes)
    if line.modes & {"-dryrun", "-verify"}:
        if status := _run(line, request, options._replace(dry_run=True)):
            return status
        print_error("Dryrun successful")
    return 0 if "-dryrun" in line.modes else _run(line, request, options)


def _run(line: JobLine, request: Boolean, options: RunOptions) -> int:
    if line.clauses:
        from clients.globus.multi import run_multi

        return run_multi(User.from_environment(), request, options, SourceText("", ""))
    plan = options.plan_for(contact_named(line.contact or ""), request)
    return run_job(User.from_environment(), [plan], line.extra, quiet=True)
