"""The `gramway` commands that control a job, such as `cancel`, `hold` and `suspend`."""

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from clients.jobs.events import cancel_jobs_at
from clients.jobs.handle import JobHandle
from clients.jobs.storage_token import read_storage_token
from clients.results import pending
from clients.terminal.exit_status import as_exit_status
from gass.relay import format_urls
from gram.contacts import is_ssh
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import Hold, Signal, State
from gramway._cli.flags import HOLD_STEPS, JOBS, JSON, SITE, flag, hold_step, switch
from gramway._cli.lookup import JobFinder, has_no_site, named_https_job, named_job
from gramway._cli.reporting import client_command, job_command, print_jobs_as_json, print_json, warn

_CANCELS_AT_ONCE, _CANCEL_BATCH_SIZE = 16, 1000


@client_command(
    '"$job" 7319', SITE, JSON, JOBS, switch("--all", "cancel all of your jobs that have not ended")
)
def cancel(args: Namespace) -> int:
    """Cancel the jobs. A failure for one job does not stop the others."""
    # With a default site, --all must not reach the jobs at every other cluster.
    finder = JobFinder(args, covers_ssh_sites=has_no_site(args) if args.all else None)
    is_bulk = args.all and not (args.jobs or args.json)
    cancelled = _cancel_in_bulk(finder) if is_bulk else set()
    jobs, results, failure = finder.jobs(), [], 0
    is_only_job = len(jobs) == 1 and not args.all
    if args.all:
        jobs.reverse()  # Newest first, or each cancelled job would let a waiting job start.
    for job, future in _cancel_in_parallel(jobs):
        label = "the job" if is_only_job else str(job.contact)
        try:
            status = future.result()
        except GramError as error:
            if is_only_job:
                raise
            warn(f"{label}: {error}")
            failure = failure or as_exit_status(error.code)
        else:
            if args.json:
                results.append(job)
            if status.state is State.DONE:
                warn(f"{label} had ended already")
            else:
                cancelled.add(str(job.contact))
                pending.unmark(job.contact, pending.Mark.UNREPORTED)
    if is_bulk:
        print(f"Cancelled {len(cancelled):,} job{'' if len(cancelled) == 1 else 's'}.")
    print_jobs_as_json(args, results[::-1] if args.all else results)
    return failure


def _cancel_in_bulk(finder: JobFinder) -> set[str]:
    """Cancel all jobs with few requests, and return their contacts.

    The caller finds what is left, and reports any errors.
    """
    cancelled = set[str]()
    for api in finder.apis:
        with suppress(GramError):
            cancelled.update(cancel_jobs_at(api))
    for contact in pending.all_marked(pending.Mark.UNREPORTED):
        if str(contact) in cancelled:
            pending.unmark(contact, pending.Mark.UNREPORTED)
    return cancelled


def _cancel_in_parallel(jobs: list[JobHandle]) -> Iterator[tuple[JobHandle, Future[Status]]]:
    """Yield each job with the future of its cancellation.

    The list is emptied meanwhile, since a hundred thousand replies would fill the memory.
    """
    with ThreadPoolExecutor(_CANCELS_AT_ONCE) as pool:
        while batch := jobs[:_CANCEL_BATCH_SIZE]:
            del jobs[:_CANCEL_BATCH_SIZE]
            yield from [(job, pool.submit(job.cancel)) for job in batch]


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


@job_command(
    "--storage-token storage.jwt",
    JSON,
    flag(
        "--storage-token FILE",
        "give the job the token in FILE, and retry its stage-out if that has failed",
        type=Path,
    ),
)
def renew(args: Namespace) -> None:
    if args.storage_token:
        job = named_https_job(args, "give a job a token")
        _report(args, job, job.renew_storage_token(read_storage_token(args.storage_token)))
        return
    if (handle := named_job(args)).user.token or is_ssh(handle.contact.host):
        message = "the job has no proxy, and needs none; for storage, add --storage-token"
        raise GramError(Code.RENEWAL_FAILED, message)
    handle.renew()
    _report(args, handle, handle.status())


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
