"""The `gramway` commands that list, follow and steer jobs."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from clients.globus.reporting import as_exit_status
from clients.jobs.https_job import AnyJob, jobs_at
from clients.results import pending
from clients.terminal.command import complain
from gass.relay import shown
from gram.errors import Code, GramError
from gram.messages import Status
from gram.states import Signal, State
from gramway._cli import display
from gramway._cli.naming import (
    Namer,
    exits_with_gram_code,
    facts_of,
    live_job,
    named_job,
    print_all,
    print_json,
)

_TABLE_ROWS = 50
_CANCELS_AT_ONCE, _CANCELS_IN_MEMORY = 16, 1000


@exits_with_gram_code
def jobs(given: Namespace) -> int:
    most = given.most if given.most is not None or given.json else _TABLE_ROWS + 1
    filters = {"state": given.state, "service": given.service or None, "name": given.name or None}
    filters["failed"] = given.failed or None
    everywhere = (facts for api in Namer(given).apis for facts in jobs_at(api, most, **filters))
    found = sorted(everywhere, key=lambda each: each["history"][0]["time"], reverse=True)[:most]
    if given.json:
        print_json(found)
    else:
        display.print_jobs(found, None if given.most is not None else _TABLE_ROWS)
    return 0


@exits_with_gram_code
def status(given: Namespace) -> int:
    job = named_job(given)
    facts = facts_of(job, job.status())
    print_json(facts) if given.json else print(display.story(facts))
    return 0


@exits_with_gram_code
def cancel(given: Namespace) -> int:
    """One that cannot be cancelled keeps no other from it."""
    jobs, ends, failure = Namer(given).jobs(), [], 0
    is_alone = len(jobs) == 1
    if given.all:
        jobs.reverse()  # or each that ends would make room for one that waits
    for job, future in _side_by_side(jobs):
        whose = "the job" if is_alone else str(job.contact)
        try:
            ends += [(job, future.result())] * given.json
        except GramError as error:
            if is_alone:
                raise
            complain(f"gramway: {whose}: {error}")
            failure = failure or as_exit_status(error.code)
        else:
            if future.result().state is State.DONE:
                complain(f"gramway: {whose} had ended already")
    print_all(given, ends[::-1] if given.all else ends)
    return failure


def _side_by_side(jobs: list[AnyJob]) -> Iterator[tuple[AnyJob, Future[Status]]]:
    """It empties the list as it cancels, since a hundred thousand answers would fill the memory."""
    with ThreadPoolExecutor(_CANCELS_AT_ONCE) as pool:
        while some := jobs[:_CANCELS_IN_MEMORY]:
            del jobs[:_CANCELS_IN_MEMORY]
            yield from [(job, pool.submit(job.cancel)) for job in some]


def _order(given: Namespace, job: AnyJob, order: Callable[[], Status]) -> Status:
    status = order()
    if given.json:
        print_json(facts_of(job, status))
    return status


@exits_with_gram_code
def hold(given: Namespace) -> int:
    job = _at_gramway(given, "hold a job; try suspend")
    _order(given, job, partial(job.hold, given.before))
    return 0


@exits_with_gram_code
def release(given: Namespace) -> int:
    _order(given, job := _at_gramway(given, "hold a job; try resume"), job.release)
    return 0


@exits_with_gram_code
def clean(given: Namespace) -> int:
    _order(given, job := _at_gramway(given, "do that; try globus-job-clean"), job.clean)
    pending.finish(job.contact)
    return 0


@exits_with_gram_code
def suspend(given: Namespace) -> int:
    job = named_job(given)
    status = _order(given, job, partial(job.signal, Signal.SUSPEND, "suspend"))
    if status.state is not State.SUSPENDED:
        complain("gramway: the job is not running, and will not until it is resumed")
    return 0


@exits_with_gram_code
def resume(given: Namespace) -> int:
    _order(given, job := named_job(given), partial(job.signal, Signal.RESUME, "resume"))
    return 0


@exits_with_gram_code
def priority(given: Namespace) -> int:
    _order(
        given, job := named_job(given), partial(job.signal, Signal.PRIORITY, str(given.priority))
    )
    return 0


@exits_with_gram_code
def add_output(given: Namespace) -> int:
    job = live_job(given, "add an output to a job")
    _order(given, job, partial(job.add_output, given.path, given.url))
    return 0


@exits_with_gram_code
def retry(given: Namespace) -> int:
    job = live_job(given, "retry a stage-out")
    if (detail := job.status().detail) and shown(detail.destination) != detail.destination:
        message = "the command that was to take its files has gone; bring them with `gramway fetch`"
        raise GramError(Code.NOT_NOW, message)
    _order(given, job, job.retry)
    return 0


def _at_gramway(given: Namespace, wish: str) -> AnyJob:
    if not (job := named_job(given)).is_at_gramway:
        raise GramError(Code.NOT_IMPLEMENTED, f"only a gramway site can {wish}")
    return job
