"""The `gramway` commands that send one control request to one job."""

from argparse import Namespace

from clients.jobs.handle import JobHandle
from clients.results import pending
from gass.relay import format_urls
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import Hold, Signal, State
from gramway._cli.flags import HOLD_STEPS, JSON, flag, hold_step
from gramway._cli.lookup import named_https_job, named_job
from gramway._cli.reporting import job_command, print_json, warn


@job_command(
    "",
    JSON,
    flag(
        "--before STEP",
        f"the step to wait before: one of {HOLD_STEPS} (default: start)",
        type=hold_step,
        default=Hold.START,
    ),
)
def hold(args: Namespace) -> None:
    job = _job_at_gramway(args, "hold a job; try suspend")
    _report(args, job, job.hold(args.before))


@job_command("", JSON)
def release(args: Namespace) -> None:
    job = _job_at_gramway(args, "hold a job; try resume")
    _report(args, job, job.release())


@job_command("", JSON)
def clean(args: Namespace) -> None:
    job = _job_at_gramway(args, "clean a job this way; try globus-job-clean")
    _report(args, job, job.clean())
    pending.finish(job.contact)


@job_command("", JSON)
def suspend(args: Namespace) -> None:
    if _send_signal(args, Signal.SUSPEND, "suspend").state is not State.SUSPENDED:
        warn("the job is not running, and will not start until it is resumed")


@job_command("", JSON)
def resume(args: Namespace) -> None:
    _send_signal(args, Signal.RESUME, "resume")


@job_command(
    "10",
    JSON,
    flag("NUMBER", "the new priority; a higher one starts earlier", dest="priority", type=int),
)
def priority(args: Namespace) -> None:
    _send_signal(args, Signal.PRIORITY, str(args.priority))


@job_command(
    "a.dat file:/data/a",
    JSON,
    flag("PATH", "the file's path in the job's directory"),
    flag("URL", "the URL to send the file to"),
)
def add_output(args: Namespace) -> None:
    job = named_https_job(args, "add an output to a job")
    _report(args, job, job.add_output(args.path, args.url))


@job_command("", JSON)
def retry(args: Namespace) -> None:
    job = named_https_job(args, "retry a stage-out")
    detail = job.status().detail
    if detail and format_urls(detail.destination) != detail.destination:
        message = "the command that was to receive the files has ended; use `gramway fetch`"
        raise GramError(Code.NOT_NOW, message)
    _report(args, job, job.retry())


def _send_signal(args: Namespace, signal: Signal, argument: str) -> Status:
    job = named_job(args)
    return _report(args, job, job.signal(signal, argument))


def _report(args: Namespace, job: JobHandle, status: Status) -> Status:
    """Print the job if `--json` was given, and return its status."""
    if args.json:
        print_json(job.fields)
    return status


def _job_at_gramway(args: Namespace, action: str) -> JobHandle:
    job = named_job(args)
    if not job.is_at_gramway:
        raise GramError(Code.NOT_IMPLEMENTED, f"only a gramway site can {action}")
    return job
