"""`gramway run` and `submit`, and the commands for a job that exists."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from functools import wraps

from clients import requests
from clients.commands.frame import complain
from clients.commands.reporting import as_exit_status, exit_status
from clients.files import Files
from clients.job import RemoteJob
from clients.submission import Plan, Submission, Until
from clients.user import User
from clients.watch import wait_for_end
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import Hold, Signal, State
from gram.substitutions import parse_request
from rsl.source import Source
from rsl.tree import Boolean, assignment

_Command = Callable[[Namespace], int]


def _exits_with_gram_code(command: _Command) -> _Command:
    @wraps(command)
    def guarded(given: Namespace) -> int:
        try:
            return command(given)
        except GramError as error:
            complain(f"gramway: {error}")
            return as_exit_status(error.code)

    return guarded


@_exits_with_gram_code
def run(given: Namespace) -> int:
    words = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not words:
        raise GramError(Code.EXECUTABLE_NOT_GIVEN, "name a program, as in: gramway run /bin/date")
    program, *arguments = words
    is_ours = program.startswith(("./", "../"))
    executable = requests.our_file(program) if is_ours else requests.with_predefined_names(program)
    relations = [assignment("executable", executable)]
    if arguments:
        relations.append(assignment("arguments", *map(requests.with_predefined_names, arguments)))
    with _site_to_run_at(given) as (user, contact):
        plan = Plan(
            contact=contact,
            request=Boolean("&", tuple(relations)),
            files=Files.NAMED,
            consoles=(sys.stdout.fileno(), sys.stderr.fileno()),
            cancel_on=(signal.SIGINT, signal.SIGTERM)
            + (() if _named_site(given) else (signal.SIGHUP,)),
        )
        with Submission(user, plan) as submission:
            submission.submit()
            return _conclude(submission.follow())


def _named_site(given: Namespace) -> ServiceContact | None:
    text = given.site if given.site is not None else os.environ.get("GRAMWAY_SITE") or None
    return None if text is None else ServiceContact.parse(text)


def _site_to_run_at(given: Namespace) -> AbstractContextManager[tuple[User, ServiceContact]]:
    if contact := _named_site(given):
        return nullcontext((User.from_environment(), contact))
    from gramway._private_site import private_site

    return private_site()


@_exits_with_gram_code
def submit(given: Namespace) -> int:
    source = Source.read(given.file)
    try:
        request = requests.with_kept_streams(requests.as_one_job(parse_request(source.text)))
        if given.hold:
            steps = assignment("hold_state", *(step.word for step in given.hold))
            request = requests.extended(request, steps)
        return _submit(given, request)
    except GramError as error:
        if error.offset is None:
            raise
        complain(source.locate(error, error.offset))
        return as_exit_status(error.code)


def _submit(given: Namespace, request: Boolean) -> int:
    if not (contact := _named_site(given)):
        raise GramError(Code.BAD_SERVICE_CONTACT, "name a site with -r, or set GRAMWAY_SITE")
    serves_files = requests.uses_gass_url(request)
    plan = Plan(
        contact=contact,
        request=request,
        until=Until.STAGED_IN if serves_files else Until.ACCEPTED,
        files=Files.NAMED if serves_files else Files.NONE,
    )
    with Submission(User.from_environment(), plan) as submission:
        if (job := submission.submit()) is None:
            complain("gramway: the dry run passed; nothing was run")
            return 0
        print(job)
        reached = submission.follow(_mention_hold)
    return _conclude(reached) if reached.state is State.FAILED else 0


@_exits_with_gram_code
def status(given: Namespace) -> int:
    job = _job(given)
    seen = job.status()
    history = [(state.name, datetime.fromtimestamp(time, UTC)) for state, time in seen.history]
    if given.json:
        steps = [{"state": name, "time": at.isoformat("T", "milliseconds")} for name, at in history]
        facts: dict[str, object] = {
            "job": str(job.contact),
            "state": seen.state.name,
            "exit_code": seen.exit_code,
            "error_code": seen.failure_code or None,
            "reason": seen.reason or None,
            "held_before": seen.held_before.word if seen.held_before else None,
            "progress": {},
            "history": steps,
        }
        print(json.dumps(facts, indent=2))
        return 0
    exit_code = "" if seen.exit_code is None else f", exit code {seen.exit_code}"
    print(f"{seen.state.name}{exit_code}{f': {seen.reason}' if seen.reason else ''}")
    if seen.held_before and seen.state.is_final:
        print(f"  held before {seen.held_before.word}")
    for name, at in history:
        print(f"  {at.astimezone():%Y-%m-%d %H:%M:%S}  {name}")
    return 0


@_exits_with_gram_code
def wait(given: Namespace) -> int:
    return _conclude(wait_for_end(_job(given)))


@_exits_with_gram_code
def cancel(given: Namespace) -> int:
    if _job(given).cancel().state is State.DONE:
        complain("gramway: the job had ended already")
    return 0


@_exits_with_gram_code
def hold(given: Namespace) -> int:
    _job_at_gramway(given).hold(given.before)
    return 0


@_exits_with_gram_code
def release(given: Namespace) -> int:
    _job_at_gramway(given).release()
    return 0


@_exits_with_gram_code
def suspend(given: Namespace) -> int:
    if _job(given).signal(Signal.SUSPEND, "suspend").state is not State.SUSPENDED:
        complain("gramway: the job is not running, and will not until it is resumed")
    return 0


@_exits_with_gram_code
def resume(given: Namespace) -> int:
    _job(given).signal(Signal.RESUME, "resume")
    return 0


def _mention_hold(status: Status) -> None:
    if status.held_before is Hold.STAGE_IN:
        complain("gramway: the job is held, and this command waits to give it your files")


def _job_at_gramway(given: Namespace) -> RemoteJob:
    if not (job := _job(given)).is_at_gramway:
        raise GramError(Code.NOT_IMPLEMENTED, "only a gramway site can hold a job; try suspend")
    return job


def _job(given: Namespace) -> RemoteJob:
    contact = JobContact.parse(given.job)
    return RemoteJob(User.from_environment(), contact)


def _conclude(status: Status) -> int:
    if status.state is State.FAILED:
        complain(f"gramway: the job failed because {status.reason}")
    return exit_status(status)
