"""The `gramway run`, `submit` and `rerun` commands, which submit jobs."""

import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from clients.broker.placement import places_for, submitted
from clients.jobs import requests
from clients.jobs.defaults import is_fresh, with_required_queue
from clients.jobs.file_grants import FileAccess
from clients.jobs.handover import held_back_notice, is_cluster, needs_of_this_machine
from clients.jobs.https_job import HttpsJob, over_https
from clients.jobs.proxy_warning import proxy_warning
from clients.jobs.stdin_forwarder import has_input
from clients.jobs.submission import JobPlan, RunOptions, Submission, Until
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.terminal.command import print_error
from clients.terminal.exit_status import as_exit_status
from clients.terminal.progress import ProgressLine
from clients.transport.user import User
from gram.batch_script import NO_SYSTEM
from gram.contacts import JobContact, ServiceContact, is_ssh
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.messages import Status
from gram.request_text import contact_in, is_submit_file, parse_request
from gram.states import Hold, State
from gramway._cli.after import NO_PARENTS, Parents, find_parents
from gramway._cli.flags import HOLD_STEPS, JSON, SITE, SITE_OR_PRIVATE, flag, hold_step, switch
from gramway._cli.job_file import is_script, read_job_file
from gramway._cli.job_flags import REQUEST_FLAGS
from gramway._cli.job_request import build_request, check_no_flags, with_default_flags
from gramway._cli.lookup import (
    has_no_site,
    named_https_job,
    named_site,
    required_site,
    site_for,
    user_and_site,
)
from gramway._cli.reporting import client_command, job_command, print_json, report_end, warn
from gramway._cli.site_flags import default_flags
from gramway._cli.unsent_files import unsent_file_hint
from rsl.errors import printable
from rsl.source import SourceText
from rsl.tree import Boolean, Request, assignment, is_multi

_NAMED_FILES = 20


@client_command(
    "-n 4 --in data.txt ./simulate",
    SITE_OR_PRIVATE,
    *REQUEST_FLAGS,
    switch("--prefix", "start each line of a subjob's output with the subjob's label"),
    switch("--no-stdin", "do not send this command's standard input to the job"),
    usage="gramway run [OPTION...] (-f FILE | PROGRAM [ARG...])",
)
def run(args: Namespace) -> int:
    exit_status = _handle_request(args, _run_job, is_batch=False)
    has_failed_by_itself = 0 < exit_status < 128  # It has not been ended by a signal.
    if has_failed_by_itself and not args.json and (hint := unsent_file_hint(args)):
        warn(hint)
    return exit_status


def _run_job(args: Namespace, request: Boolean, parents: Parents) -> int:
    request = parents.added_to(request)
    if has_no_site(args) and requests.has(request, "queue"):
        raise GramError(
            Code.BAD_QUEUE,
            "no site is named, so the job would run on this machine, which has no queues; "
            "name a site and its service with -r or $GRAMWAY_SITE",
        )
    outputs = _plan_outputs(request)
    has_stdin = not (args.no_stdin or args.file == "-") and has_input(0)
    has_stdin &= not (requests.has(request, "stdin") or requests.is_array(request))
    with user_and_site(args) as (user, site):
        plans = [
            JobPlan(
                contact=contact,
                request=site_request,
                files=FileAccess.NAMED,
                consoles=(sys.stdout.fileno(), sys.stderr.fileno()),
                stdin=0 if has_stdin else None,
                cancel_on=_cancel_signals(args),
            )
            for contact, site_request in places_for(user, request, site, _explainer(args))
        ]
        with submitted(user, plans, warn) as submission:
            if not submission.has_job:
                return _report_dry_run(args)
            _after_acceptance(submission, outputs, parents)
            if has_stdin and not submission.takes_input and not os.isatty(0):
                warn("the job gets no stdin; forwarding it needs a gramway site and HTTPS")
            with _naming(submission.job.contact):
                status = submission.follow(watcher_for=_array_watcher(submission))
        job = over_https(submission.job) if outputs or is_fresh(request) else None
        if job:
            from gramway._cli.commands.fetch import finish_run

            with _naming(job.contact):
                return finish_run(args, job, is_named=requests.has(request, "results"))
    if args.json:  # Stdout carries the job's output.
        print_error(json.dumps(submission.job.fields))
    return report_end(status)


@contextmanager
def _naming(job: JobContact) -> Iterator[None]:
    """Say how to get back to a job if the user's login ends while the command follows it."""
    try:
        yield
    except GramError as error:
        if error.code != Code.NOT_AUTHORIZED:
            raise
        hint = f"the site keeps the job and its results, so then run: gramway wait {job}"
        raise GramError(error.code, f"{error}; {hint}") from None


def _array_watcher(
    submission: Submission,
) -> Callable[[ProgressLine], Callable[[Json], None]] | None:
    job, request = submission.job, submission.plan.request
    if not (isinstance(job, HttpsJob) and job.has_tasks):
        return None
    from gramway._cli.tasks import ArrayWatcher

    return lambda line: ArrayWatcher(job, line, fetches=requests.has(request, "results")).update


@client_command(
    "-f job.rsl",
    SITE,
    *REQUEST_FLAGS,
    flag(
        "--hold [STEP]",
        f"hold the job before STEP: one of {HOLD_STEPS} (default: start); may be repeated",
        type=hold_step,
        const=Hold.START,
        action="append",
    ),
    switch("--interactive", "let the job read standard input from `gramway attach`"),
    usage="gramway submit [OPTION...] (-f FILE | PROGRAM [ARG...])",
)
def submit(args: Namespace) -> int:
    return _handle_request(args, _submit_with_flags, is_batch=True)


def _submit_with_flags(args: Namespace, request: Boolean, parents: Parents) -> int:
    extra = [assignment("hold_state", *(step.word for step in args.hold))] if args.hold else []
    extra += [assignment("interactive", "yes")] if args.interactive else []
    site, request = site_for(args, None, ""), parents.added_to(requests.extended(request, *extra))
    return _submit_job(args, site, request, _plan_outputs(request), parents)


@job_command(
    "",
    JSON,
    switch("--failed", "run only the tasks of an array that have failed or never started"),
    switch("--send-files", "send the local files that the job's request names"),
)
def rerun(args: Namespace) -> int:
    from clients.jobs.tasks import request_to_repeat

    job = named_https_job(args, "return a job's request")
    request, files = requests.for_rerun(job.request())
    # The names come from the site, which must not get a local file without the user's consent.
    plan = pending.last_plan_of(job.contact)
    if files and not (args.send_files or (plan and plan.has_sent_files(request))):
        names = printable(
            ", ".join(map(str, files[:_NAMED_FILES])) + (", ..." if files[_NAMED_FILES:] else "")
        )
        raise GramError(
            Code.STAGING_IN, f"the job used your {names}; to send that, add --send-files"
        )
    if not (wanted := request_to_repeat(job, request, only_failed=args.failed)):
        warn("nothing in the job has failed, so nothing is run")
        return 0
    if job.has_tasks and pending.plan_of(job.contact):
        from clients.results.fetch import FetchOptions, fetch_results

        # If these came later, they would take the places of the new tasks' results.
        for notice in fetch_results(job, FetchOptions()).notices:
            warn(notice)
    request = wanted
    # The names of the results come from the site too, unless a plan for them is saved here.
    outputs = pending.plan_for_rerun(job.contact, request) or (
        OutputPlan.for_unknown_job().for_rerun(job.contact, request)
        if _plan_outputs(request)
        else None
    )
    return _submit_job(args, job.api.site._replace(service=job.service), request, outputs)


def _handle_request(
    args: Namespace, handle_job: Callable[[Namespace, Boolean, Parents], int], *, is_batch: bool
) -> int:
    """Read the request of `run`, or with `is_batch` of `submit`, and return the exit status.

    A single job goes to `handle_job`. An error in the file of `-f` is shown with its position.
    """
    source = read_job_file(args)
    if is_submit_file(source.text) and not is_script(source.text):
        from gramway._cli.commands.submit_files import run_all, submit_all

        return submit_all(args, source) if is_batch else run_all(args, source)
    try:
        base, megabytes_per_cpu = _read_request(args, source)
        if not is_multi(base):
            parents = find_parents(args)
            return handle_job(args, _with_flags(args, base, megabytes_per_cpu), parents)
        hint = 'put those settings in the file, outside the "+" if they are for every subjob'
        check_no_flags(args, "a multi-request", hint)
        if is_batch and args.site is not None:
            request = with_required_queue(requests.for_one_site(base))
            return _submit_job(args, required_site(args), request, None)
        return _coallocate(args, base, source, is_batch=is_batch)
    except GramError as error:
        if error.offset is None or args.json or not source.text:
            raise
        print_error(source.locate(error, error.offset))
        return as_exit_status(error.code)


def _read_request(args: Namespace, source: SourceText) -> tuple[Request, int | None]:
    """Return the file's request, and the memory for each CPU if a batch script gives that."""
    if is_script(source.text):
        from clients.batch_scripts.reader import read_script

        service = site.service if (site := named_site(args)) else ""
        return read_script(
            source,
            print_error,
            service,
            is_plain=args.ignore_directives,
            is_array=bool(args.array or args.each),
        )
    request = Boolean("&", ()) if args.file is None else parse_request(source.text)
    args.site = args.site if args.site is not None else contact_in(source.text) or None
    return request, None


def _with_flags(args: Namespace, base: Request, megabytes_per_cpu: int | None) -> Boolean:
    site = named_site(args)
    if defaults := default_flags(site):
        args = with_default_flags(args, defaults, base)
    if megabytes_per_cpu and args.cpus and not (args.memory or args.mem):
        args.memory = str(megabytes_per_cpu * args.cpus)
    request = build_request(args, base)
    if args.ignore_directives and site and is_ssh(site.host):  # Only such a site looks for them.
        return requests.extended(request, assignment("batch_system", NO_SYSTEM))
    return request


def _after_acceptance(submission: Submission, outputs: OutputPlan | None, parents: Parents) -> None:
    """Save what this machine must do for a new job later, and warn if the proxy expires first."""
    job, request = submission.job, submission.plan.request
    if outputs and job.is_at_gramway:
        pending.save(job.contact, outputs)
    parents.start_chain(job.contact)
    has_proxy = not (is_ssh(job.contact.host) or job.user.token)
    if has_proxy and (warning := proxy_warning(job.user.proxy, request)):
        warn(warning.format(job=job.contact))


def _plan_outputs(request: Boolean) -> OutputPlan | None:
    """Plan where the job's results go, and fail early if that plan could not be saved."""
    if plan := OutputPlan.of(request):
        pending.folder()
    return plan


def _explainer(args: Namespace) -> Callable[[str], None] | None:
    """Return the function that prints the broker's reasons, or None without `--explain`."""
    return print_error if getattr(args, "explain", False) else None


def _cancel_signals(args: Namespace) -> tuple[signal.Signals, ...]:
    """Return the signals that cancel the job. A private site does not outlive its terminal."""
    return (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if has_no_site(args) else []))


def _submit_job(
    args: Namespace,
    site: ServiceContact | None,
    request: Boolean,
    outputs: OutputPlan | None,
    parents: Parents = NO_PARENTS,
) -> int:
    """Submit a job, print its contact, and wait until it needs this command no more."""
    user, serves_files = User.from_environment(), requests.uses_gass_url(request)
    stays = serves_files or requests.is_array(request)  # An array may not fit its scheduler.
    plans = [
        JobPlan(
            contact=contact,
            request=requests.with_kept_streams(site_request),
            until=Until.STAGED_IN if stays or is_ssh(contact.host) else Until.ACCEPTED,
            files=FileAccess.NAMED if serves_files else FileAccess.NONE,
        )
        for contact, site_request in places_for(user, request, site, _explainer(args))
    ]
    with submitted(user, plans, warn) as submission:
        if not submission.has_job:
            return _report_dry_run(args)
        _after_acceptance(submission, outputs, parents)
        if submission.job.is_at_gramway and not outputs:
            with suppress(GramError, OSError):  # Such a job needs no writable home folder.
                pending.mark(submission.job.contact, pending.Mark.UNREPORTED)
        if outputs and outputs.log and isinstance(submission.job, HttpsJob):
            from clients.results.user_log import log_submission

            log_submission(outputs, submission.job)
        if not args.json:
            print(submission.job.contact)
        reached = submission.follow(_warn_if_held)
        if is_cluster((contact := submission.plan.contact).host):
            service = submission.job.fields.get("service", contact.service)
            for sentence in needs_of_this_machine(reached, request, service):
                warn(sentence)
        if notice := held_back_notice(submission.job.fields):
            warn(notice)
        if args.json:
            submission.job.status()
            print_json(submission.job.fields)
    if reached.state is not State.FAILED:
        return 0
    pending.unmark(submission.job.contact, pending.Mark.UNREPORTED)
    return report_end(reached)


def _warn_if_held(status: Status) -> None:
    if status.held_before is Hold.STAGE_IN:
        warn("the job is held, and this command waits to send it your files")


def _report_dry_run(args: Namespace) -> int:
    warn("the dry run passed; nothing was run")
    if args.json:
        print_json({"dry_run": True})
    return 0


def _coallocate(args: Namespace, request: Request, source: SourceText, *, is_batch: bool) -> int:
    """Co-allocate a multi-request from this machine, and return the exit status."""
    from clients.globus.multi import coallocate, conclude_multi
    from duroc.request import split

    options = RunOptions(
        is_batch=is_batch, labels_output=not is_batch and args.prefix, explains=args.explain
    )
    contacts = [choice.contact for job in split(request).subjobs for choice in job.alternatives]
    names_host = any(contact[:1] not in ("", "/") for contact in contacts)
    with user_and_site(args, may_be_private=not (is_batch or names_host)) as (user, site):
        options = options._replace(site=site, cancel_on=_cancel_signals(args))
        assert isinstance(request, Boolean)
        group = coallocate(user, with_required_queue(request), options, source)
    if not args.json:
        return conclude_multi(group, options)
    from gramway._coallocation import as_subjob

    subjobs = [vars(as_subjob(member)) for member in group.subjobs]
    print_json(subjobs) if is_batch else print_error(json.dumps(subjobs))
    return conclude_multi(group, options, show=lambda _: None)
