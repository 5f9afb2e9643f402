"""The `gramway submit` command."""

from argparse import Namespace

from clients.jobs import requests
from gram.states import Hold
from gramway._cli.flags import HOLD_STEPS, SITE, flag, hold_step, switch
from gramway._cli.job_request import REQUEST_FLAGS
from gramway._cli.lookup import site_for
from gramway._cli.reporting import client_command
from gramway._cli.submission import handle_request, plan_outputs, submit_job
from rsl.tree import Boolean, assignment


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
    return handle_request(args, _submit_with_flags, is_batch=True)


def _submit_with_flags(args: Namespace, request: Boolean) -> int:
    extra = [assignment("hold_state", *(step.word for step in args.hold))] if args.hold else []
    extra += [assignment("interactive", "yes")] if args.interactive else []
    site = site_for(args, None, "")
    return submit_job(args, site, requests.extended(request, *extra), plan_outputs(request))
