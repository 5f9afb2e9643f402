"""The `gramway cancel` command."""

from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from clients.globus.reporting import as_exit_status
from clients.jobs.handle import JobHandle
from gram.errors import GramError
from gram.messages import Status
from gram.states import State
from gramway._cli.flags import JOBS, JSON, SITE, switch
from gramway._cli.lookup import JobFinder
from gramway._cli.reporting import client_command, print_jobs_as_json, warn

_CANCELS_AT_ONCE, _CANCEL_BATCH_SIZE = 16, 1000


@client_command(
    '"$job" 7319', SITE, JSON, JOBS, switch("--all", "cancel all of your jobs that have not ended")
)
def cancel(args: Namespace) -> int:
    """Cancel the jobs. A failure for one job does not stop the others."""
    jobs, results, failure = JobFinder(args).jobs(), [], 0
    is_only_job = len(jobs) == 1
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
    print_jobs_as_json(args, results[::-1] if args.all else results)
    return failure


def _cancel_in_parallel(jobs: list[JobHandle]) -> Iterator[tuple[JobHandle, Future[Status]]]:
    """Yield each job with the future of its cancellation.

    The list is emptied meanwhile, since a hundred thousand replies would fill the memory.
    """
    with ThreadPoolExecutor(_CANCELS_AT_ONCE) as pool:
        while batch := jobs[:_CANCEL_BATCH_SIZE]:
            del jobs[:_CANCEL_BATCH_SIZE]
            yield from [(job, pool.submit(job.cancel)) for job in batch]
