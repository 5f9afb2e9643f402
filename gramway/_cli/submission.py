"""The steps that `run`, `submit` and `rerun` share."""

import json
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from clients.broker.placement import places_for, submitted
from clients.globus.reporting import as_exit_status
from clients.jobs import requests
from clients.jobs.defaults import with_required_queue
from clients.jobs.file_grants import Files
from clients.jobs.https_job import HttpsJob
from clients.jobs.submission import Plan, Submission, Until
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.results.user_log import log_submission
from clients.terminal.command import print_error
from clients.transport.user import User
from gram.contacts import ServiceContact
from gram.errors import GramError
from gram.messages import Status
from gram.request_text import contact_in, is_submit_file, parse_request
from gram.states import Hold, State
from gramway._cli.job_request import build_request, check_no_flags
from gramway._cli.lookup import has_no_site, named_site, required_site, user_and_site
from gramway._cli.reporting import print_json, report_end, warn
from rsl.source import SourceText
from rsl.tree import Boolean, Request, is_multi


def handle_request(
    args: Namespace, handle_job: Callable[[Namespace, Boolean], int], *, is_batch: bool
) -> int:
    """Read the request of `run`, or with `is_batch` of `submit`, and return the exit status.

    A single job goes to `handle_job`. An error in the file of `-f` is shown with its position.
    """
    source = SourceText("", "") if args.file is None else SourceText.read(args.file)
    if is_submit_file(source.text):
        from gramway._cli.submit_files import run_all, submit_all

        return submit_all(args, source) if is_batch else run_all(args, source)
    try:
        base = Boolean("&", ()) if args.file is None else parse_request(source.text)
        args.site = args.site if args.site is not None else contact_in(source.text) or None
        if not is_multi(base):
            return handle_job(args, build_request(args, base))
        hint = 'put those settings in the file, outside the "+" if they are for every subjob'
        check_no_flags(args, "a multi-request", hint)
        if is_batch and args.site is not None:
            request = with_required_queue(requests.for_one_site(base))
            return submit_job(args, required_site(args), request, None)
        return _coallocate(args, base, source, is_batch=is_batch)
    except GramError as error:
        if error.offset is None or args.json or not source.text:
            raise
        print_error(source.locate(error, error.offset))
        return as_exit_status(error.code)


def plan_outputs(request: Boolean) -> OutputPlan | None:
    """Plan where the job's results go, and fail early if that plan could not be saved."""
    if plan := OutputPlan.of(request):
        pending.folder()
    return plan


def remember_outputs(submission: Submission, outputs: OutputPlan | None) -> None:
    if outputs and submission.job.is_at_gramway:
        pending.save(submission.job.contact, outputs)


def explainer(args: Namespace) -> Callable[[str], None] | None:
    """Return the function that prints the broker's reasons, or None without `--explain`."""
    return print_error if getattr(args, "explain", False) else None


def cancel_signals(args: Namespace) -> tuple[signal.Signals, ...]:
    """Return the signals that cancel the job. A private site does not outlive its terminal."""
    return (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if has_no_site(args) else []))


def submit_job(
    args: Namespace, site: ServiceContact | None, request: Boolean, outputs: OutputPlan | None
) -> int:
    """Submit a job, print its contact, and wait until it needs no more files from this machine."""
    user, serves_files = User.from_environment(), requests.uses_gass_url(request)
    plans = [
        Plan(
            contact=contact,
            request=requests.with_kept_streams(site_request),
            until=Until.STAGED_IN if serves_files else Until.ACCEPTED,
            files=Files.NAMED if serves_files else Files.NONE,
        )
        for contact, site_request in places_for(user, request, site, explainer(args))
    ]
    with submitted(user, plans, warn) as submission:
        if not submission.has_job:
            return report_dry_run(args)
        remember_outputs(submission, outputs)
        if outputs and outputs.log and isinstance(submission.job, HttpsJob):
            log_submission(outputs, submission.job)
        if not args.json:
            print(submission.job.contact)
        reached = submission.follow(_warn_if_held)
        if args.json:
            submission.job.status()
            print_json(submission.job.fields)
    return report_end(reached) if reached.state is State.FAILED else 0


def _warn_if_held(status: Status) -> None:
    if status.held_before is Hold.STAGE_IN:
        warn("the job is held, and this command waits to send it your files")


def report_dry_run(args: Namespace) -> int:
    warn("the dry run passed; nothing was run")
    if args.json:
        print_json({"dry_run": True})
    return 0


def _coallocate(args: Namespace, request: Request, source: SourceText, *, is_batch: bool) -> int:
    """Co-allocate a multi-request from this machine, and return the exit status."""
    from clients.globus.multi import Manner, coallocate, conclude_multi
    from duroc.request import split

    manner = Manner(
        is_batch=is_batch, labels_output=not is_batch and args.prefix, explains=args.explain
    )
    contacts = [choice.contact for job in split(request).subjobs for choice in job.alternatives]
    with ExitStack() as stack:
        if is_batch or any(contact[:1] not in ("", "/") for contact in contacts):
            user, site = User.from_environment(), named_site(args)
        else:
            user, site = stack.enter_context(user_and_site(args))
        manner = replace(manner, site=site, cancel_on=cancel_signals(args))
        assert isinstance(request, Boolean)
        group = coallocate(user, with_required_queue(request), manner, source)
    if not args.json:
        return conclude_multi(group, manner)
    from gramway._coallocation import as_subjob

    subjobs = [vars(as_subjob(member)) for member in group.members]
    print_json(subjobs) if is_batch else print_error(json.dumps(subjobs))
    return conclude_multi(group, manner, show=lambda _: None)
