"""`gramway run`, `submit` and `rerun`."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps

from clients.condor.user_log import log_submission
from clients.globus.reporting import as_exit_status, exit_status
from clients.jobs import requests
from clients.jobs.defaults import FRESH_DIRECTORY, is_fresh, with_defaults, with_required_queue
from clients.jobs.file_grants import Files
from clients.jobs.https_job import AnyJob, ApiJob, over_https
from clients.jobs.placement import places_for, submitted
from clients.jobs.stdin_forwarder import has_input
from clients.jobs.submission import Plan, Submission, Until
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.terminal.command import complain
from clients.transport.index import has_index
from clients.transport.user import User
from gass.relay import shown
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.messages import Status
from gram.request_text import is_submit_file, parse_request, site_in
from gram.states import Hold, State
from gramway._cli.naming import (
    Command,
    exits_with_gram_code,
    facts_of,
    live_job,
    named_site,
    print_json,
    required_site,
    site_for,
)
from gramway._cli.staging_flags import fetched, sent_program, staged_in, staged_out
from rsl.errors import printable, quoted
from rsl.source import Source
from rsl.tree import (
    Boolean,
    Literal,
    Relation,
    Request,
    Text,
    Value,
    assignment,
    is_multi,
    sequence,
)

_MULTI = (
    "a multi-request",
    'put what they say in the file, outside the "+" if it is for every subjob',
)


def _with_file(command: Callable[[Namespace, Request, Source], int]) -> Command:
    """Reads the request of `-f`, and shows the place of any fault in it."""

    @exits_with_gram_code
    @wraps(command)
    def with_file(given: Namespace) -> int:
        source = Source("", "") if given.file is None else Source.read(given.file)
        if is_submit_file(source.text):
            from gramway._cli import sweep_commands

            return int(getattr(sweep_commands, command.__name__)(given, source))
        try:
            base = Boolean("&", ()) if given.file is None else parse_request(source.text)
            given.site = given.site if given.site is not None else site_in(source.text) or None
            return command(given, base, source)
        except GramError as error:
            if error.offset is None or given.json or not source.text:
                raise
            complain(source.locate(error, error.offset))
            return as_exit_status(error.code)

    return with_file


@_with_file
def run(given: Namespace, base: Request, source: Source) -> int:
    if is_multi(base):
        return _coallocate(given, base, source, is_batch=False)
    request = _request(given, _open_ended(base))
    if is_unplaced(given) and requests.has(request, "queue"):
        raise GramError(
            Code.BAD_QUEUE,
            "no site is named, so the job would run on this machine, which has no queues; "
            "name a site and its service with -r or $GRAMWAY_SITE",
        )
    outputs = _plan_for(request)
    has_stdin = not (given.no_stdin or given.file == "-") and has_input(0)
    has_stdin &= not requests.has(request, "stdin")
    with somewhere(given) as (user, site):
        plans = [
            Plan(
                contact=contact,
                request=ground,
                files=Files.NAMED,
                consoles=(sys.stdout.fileno(), sys.stderr.fileno()),
                keyboard=0 if has_stdin else None,
                cancel_on=_fatal_signals(given),
            )
            for contact, ground in places_for(user, request, site, _explainer(given))
        ]
        with submitted(user, plans, _tell) as submission:
            if not submission.has_job:
                return _dry_run_passed(given)
            _remember(submission, outputs)
            if has_stdin and not submission.takes_input and not os.isatty(0):
                complain(
                    "gramway: the job gets no stdin; that needs a gramway site and its HTTPS face"
                )
            status = submission.follow()
        if (outputs or is_fresh(request)) and (job := over_https(submission.job)):
            from gramway._cli.fetch_commands import end_run

            return end_run(given, job, is_named=requests.has(request, "results"))
    if given.json:  # stdout is the job's
        complain(json.dumps(facts_of(submission.job, status)))
    return conclude(status)


def _plan_for(request: Boolean) -> OutputPlan | None:
    """Plan to fetch the job's results, and find out now if that could not be remembered."""
    if plan := OutputPlan.of(request):
        pending.folder()
    return plan


def _remember(submission: Submission, outputs: OutputPlan | None) -> None:
    if outputs and submission.job.is_at_gramway:
        pending.remember(submission.job.contact, outputs)


@contextmanager
def somewhere(
    given: Namespace, *, may_be_private: bool = True
) -> Iterator[tuple[User, ServiceContact | None]]:
    """The site is None if the index is to give it, and a private one if nothing does."""
    if not (may_be_private and is_unplaced(given)):
        yield User.from_environment(), named_site(given)
        return
    from gramway._private_site import private_site

    with private_site() as (user, contact, _):
        yield user, contact


def is_unplaced(given: Namespace) -> bool:
    return not has_index() and not named_site(given)


def _open_ended(request: Request) -> Boolean:
    """One job, which may leave things to a broker."""
    is_choice = isinstance(request, Boolean) and request.operator == "|"
    return requests.as_one_job(Boolean("&", (request,)) if is_choice else request)


def _tell(text: str) -> None:
    complain(f"gramway: {text}")


def _explainer(given: Namespace) -> Callable[[str], None] | None:
    return complain if getattr(given, "explain", False) else None


def _fatal_signals(given: Namespace) -> tuple[signal.Signals, ...]:
    return (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * is_unplaced(given))


@_with_file
def submit(given: Namespace, base: Request, source: Source) -> int:
    if is_multi(base) and given.site is None:
        return _coallocate(given, base, source, is_batch=True)
    if is_multi(base):
        check_no_flags(given, *_MULTI)
        request = with_required_queue(requests.for_one_site(base))
        return _submit(given, required_site(given), request, None)
    request = _request(given, _open_ended(base))
    more = [assignment("hold_state", *(step.word for step in given.hold))] if given.hold else []
    more += [assignment("interactive", "yes")] * given.interactive
    site = site_for(given, None, "")
    return _submit(given, site, requests.extended(request, *more), _plan_for(request))


def _coallocate(given: Namespace, request: Request, source: Source, *, is_batch: bool) -> int:
    from clients.globus.multi import Manner, coallocate, conclude_multi
    from duroc.request import split

    manner = Manner(
        is_batch=is_batch, labels_output=not is_batch and given.prefix, explains=given.explain
    )
    check_no_flags(given, *_MULTI)
    contacts = [each.contact for subjob in split(request).subjobs for each in subjob.alternatives]
    with ExitStack() as stack:
        if manner.is_batch or any(contact[:1] not in ("", "/") for contact in contacts):
            user, site = User.from_environment(), named_site(given)
        else:
            user, site = stack.enter_context(somewhere(given))
        manner = replace(manner, site=site, cancel_on=_fatal_signals(given))
        assert isinstance(request, Boolean)
        group = coallocate(user, with_required_queue(request), manner, source)
    if not given.json:
        return conclude_multi(group, manner)
    from gramway._coallocation import as_subjob

    subjobs = [vars(as_subjob(member)) for member in group.members]
    print_json(subjobs) if manner.is_batch else complain(json.dumps(subjobs))
    return conclude_multi(group, manner, show=lambda _: None)


def check_no_flags(given: Namespace, what: str, cure: str) -> None:
    ours = {"site", "index", "explain", "json", "file", "prefix", "no_stdin", "implementation"}
    if any(value for name, value in vars(given).items() if name not in ours):
        raise GramError(Code.BAD_RSL, f"{what} takes no program and no job's flags; {cure}")


@exits_with_gram_code
def rerun(given: Namespace) -> int:
    job = live_job(given, "give a job's request back")
    request, files = requests.for_rerun(job.request())
    # The names come from the site, which must not help itself to any file of ours.
    if files and not given.send_files:
        names = printable(", ".join(map(str, files)))
        raise GramError(
            Code.STAGING_IN, f"the job used your {names}; to send that, add --send-files"
        )
    job.status()
    # The names of the results come from the site too, unless we have planned them ourselves.
    outputs = pending.plan_for_rerun(job.contact) or (
        OutputPlan.for_unknown_job() if _plan_for(request) else None
    )
    return _submit(given, replace(job.api.site, service=job.service), request, outputs)


def _submit(
    given: Namespace, site: ServiceContact | None, request: Boolean, outputs: OutputPlan | None
) -> int:
    user, serves_files = User.from_environment(), requests.uses_gass_url(request)
    plans = [
        Plan(
            contact=contact,
            request=requests.with_kept_streams(ground),
            until=Until.STAGED_IN if serves_files else Until.ACCEPTED,
            files=Files.NAMED if serves_files else Files.NONE,
        )
        for contact, ground in places_for(user, request, site, _explainer(given))
    ]
    with submitted(user, plans, _tell) as submission:
        if not submission.has_job:
            return _dry_run_passed(given)
        _remember(submission, outputs)
        if outputs and outputs.log and isinstance(submission.job, ApiJob):
            log_submission(outputs, submission.job)
        if not given.json:
            print(submission.job.contact)
        reached = submission.follow(_mention_hold)
        if given.json:
            _print_facts(submission.job)
    return conclude(reached) if reached.state is State.FAILED else 0


def _print_facts(job: AnyJob) -> None:
    print_json(facts_of(job, job.status()))


def _dry_run_passed(given: Namespace) -> int:
    complain("gramway: the dry run passed; nothing was run")
    if given.json:
        print_json({"dry_run": True})
    return 0


def _request(given: Namespace, base: Boolean) -> Boolean:
    """Flags beat the file's relations, but add to its lists."""
    words = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not (words or given.app or base.operands):
        raise GramError(Code.EXECUTABLE_NOT_GIVEN, "name a program, as in: gramway run /bin/date")
    if words and base.operands:
        raise GramError(Code.BAD_EXECUTABLE, "give -f FILE or a program, not both")
    program, arguments = (
        (None, words) if given.app or not words else (_program(words[0], given.inputs), words[1:])
    )
    plain = {
        "executable": program,
        "application": given.app,
        "count": given.count,
        "host_count": given.hosts,
        "job_type": "mpi" if given.mpi else None,
        "queue": given.queue,
        "project": given.project,
        "name": given.name,
        "max_wall_time": given.time,
        "max_memory": given.memory,
        "directory": given.dir and requests.with_predefined_names(given.dir),
        "create_directory": "yes" if given.dir else None,
    }
    lists: dict[str, list[Value]] = {
        "arguments": list(map(requests.with_predefined_names, arguments)),
        "environment": list(map(_variable, given.env)),
        "file_stage_in": staged_in(given.inputs),
        "file_stage_out": staged_out(given.out),
        "results": list(map(Literal, fetched(given.out))),
    }
    added = [
        assignment(name, str(each) if isinstance(each, int) else each)
        for name, each in plain.items()
        if each is not None
    ]
    added += [
        assignment(name, *requests.values_of(base, name.replace("_", "")), *values)
        for name, values in lists.items()
        if values
    ]
    request = requests.extended(base, *added, *extra_relations(given))
    has_place = bool(base.operands) or requests.has(request, "directory")
    if (given.inputs or given.out) and not has_place:
        request = requests.extended(request, FRESH_DIRECTORY)
    return with_defaults(request)


def extra_relations(given: Namespace) -> list[Request]:
    if not given.relations.strip():
        return []
    return list(map(_placeless, requests.as_one_job(parse_request(f"&{given.relations}")).operands))


def _placeless(request: Request) -> Request:
    """A flag's relations have no place in the file."""
    if isinstance(request, Relation):
        return replace(request, offset=None)
    return Boolean(request.operator, tuple(map(_placeless, request.operands)))


def _program(word: str, inputs: list[str]) -> Text:
    if not word.startswith(("./", "../")):
        return requests.with_predefined_names(word)
    sent = sent_program(word, inputs)  # so that it runs beside the files of its folder
    return Literal(sent) if sent else requests.our_file(word)


def _variable(text: str) -> Value:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise GramError(Code.BAD_ENVIRONMENT, f"{quoted(name)} is not set here; write NAME=VALUE")
    return sequence(name, value if equals else os.environ[name])


def _mention_hold(status: Status) -> None:
    if status.held_before is Hold.STAGE_IN:
        complain("gramway: the job is held, and this command waits to give it your files")


def conclude(status: Status, whose: str = "the job") -> int:
    if status.state is State.FAILED:
        reason = shown(status.reason)
        before = f" (its program had exited with {status.exit_code})" if status.exit_code else ""
        complain(f"gramway: {whose} failed because {reason}{before}")
    return exit_status(status)
