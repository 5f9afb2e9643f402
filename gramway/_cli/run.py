"""The `gramway run` command."""

import json
import os
import sys
from argparse import Namespace

from clients.broker.placement import places_for, submitted
from clients.jobs import requests
from clients.jobs.defaults import is_fresh
from clients.jobs.file_grants import Files
from clients.jobs.https_job import over_https
from clients.jobs.stdin_forwarder import has_input
from clients.jobs.submission import Plan
from clients.terminal.command import print_error
from gram.errors import Code, GramError
from gramway._cli.flags import SITE_OR_PRIVATE, switch
from gramway._cli.job_request import REQUEST_FLAGS
from gramway._cli.lookup import has_no_site, user_and_site
from gramway._cli.reporting import client_command, report_end, warn
from gramway._cli.submission import (
    cancel_signals,
    explainer,
    handle_request,
    plan_outputs,
    remember_outputs,
    report_dry_run,
)
from rsl.tree import Boolean


@client_command(
    "-n 4 --in data.txt ./simulate",
    SITE_OR_PRIVATE,
    *REQUEST_FLAGS,
    switch("--prefix", "start each line of a subjob's output with the subjob's label"),
    switch("--no-stdin", "do not send this command's standard input to the job"),
    usage="gramway run [OPTION...] (-f FILE | PROGRAM [ARG...])",
)
def run(args: Namespace) -> int:
    return handle_request(args, _run_job, is_batch=False)


def _run_job(args: Namespace, request: Boolean) -> int:
    if has_no_site(args) and requests.has(request, "queue"):
        raise GramError(
            Code.BAD_QUEUE,
            "no site is named, so the job would run on this machine, which has no queues; "
            "name a site and its service with -r or $GRAMWAY_SITE",
        )
    outputs = plan_outputs(request)
    has_stdin = not (args.no_stdin or args.file == "-") and has_input(0)
    has_stdin &= not requests.has(request, "stdin")
    with user_and_site(args) as (user, site):
        plans = [
            Plan(
                contact=contact,
                request=site_request,
                files=Files.NAMED,
                consoles=(sys.stdout.fileno(), sys.stderr.fileno()),
                keyboard=0 if has_stdin else None,
                cancel_on=cancel_signals(args),
            )
            for contact, site_request in places_for(user, request, site, explainer(args))
        ]
        with submitted(user, plans, warn) as submission:
            if not submission.has_job:
                return report_dry_run(args)
            remember_outputs(submission, outputs)
            if has_stdin and not submission.takes_input and not os.isatty(0):
                warn("the job gets no stdin; forwarding it needs a gramway site and HTTPS")
            status = submission.follow()
        job = over_https(submission.job) if outputs or is_fresh(request) else None
        if job:
            from gramway._cli.fetcher import finish_run

            return finish_run(args, job, is_named=requests.has(request, "results"))
    if args.json:  # Stdout carries the job's output.
        print_error(json.dumps(submission.job.fields))
    return report_end(status)
