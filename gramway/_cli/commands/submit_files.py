"""The code of `gramway submit` and `gramway run` for an HTCondor submit file."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from clients.broker.bulk_submitter import BulkRequest, BulkSubmitter, TrackedJob
from clients.condor.arrays import as_array
from clients.condor.statements import SubmitContext, read_statements
from clients.condor.submit_file import bulk_requests_of
from clients.jobs.handover import (
    await_handover,
    held_back_notice,
    is_cluster,
    restarts_need_this_machine,
)
from clients.jobs.https_job import HttpsJob, status_in
from clients.results import pending
from clients.results.fetch import FetchOptions
from clients.results.user_log import log_submission
from clients.terminal.command import interrupt_on_sigterm, print_error
from clients.terminal.exit_status import as_exit_status
from clients.terminal.progress import Notify
from clients.transport.user import User
from gram.contacts import THIS_MACHINE, JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.states import State
from gram.tasks import counts_in
from gramway._cli.commands.fetch import fetch_exit_status, open_fetcher
from gramway._cli.job_request import check_no_flags, extra_relations
from gramway._cli.lookup import has_no_site, named_site, site_for, user_and_site
from gramway._cli.reporting import print_json, report_end, warn
from gramway._cli.tasks import report_tasks
from rsl.source import SourceText


def bulk_requests_in(source: SourceText, cluster: int, **options: Any) -> list[BulkRequest]:
    """Return the jobs that a submit file queues. `options` are fields of `SubmitContext`."""
    context = SubmitContext(
        folder=Path.cwd(), cluster=cluster, file=source.name, before={}, after={}, **options
    )
    bulk_requests = list(bulk_requests_of(read_statements(source), context, print_error))
    if not bulk_requests:
        raise GramError(
            Code.EMPTY_REQUEST, f"{source.name} queues no job; check its queue statement"
        )
    return bulk_requests


def _bulk_requests(args: Namespace, source: SourceText) -> list[BulkRequest]:
    hint = "put those settings in the file, or use -x"
    check_no_flags(Namespace(**vars(args) | {"relations": ""}), "a submit file", hint)
    jobs = bulk_requests_in(source, pending.next_cluster(), relations=tuple(extra_relations(args)))
    # The broker would share separate jobs among the sites of an index.
    has_one_site = jobs[0].site or named_site(args) or has_no_site(args)
    return [array] if has_one_site and (array := as_array(jobs)) else jobs


def submit_all(args: Namespace, source: SourceText) -> int:
    """Submit the file's jobs, print their contacts, and wait until they have their inputs."""
    bulk_requests, failure = _bulk_requests(args, source), 0
    with bulk_submitter(args, User.from_environment(), None, print_error, stays=False) as submitter:
        accepted = []
        for tracked in submitter.send(list(map(submitter.plan, bulk_requests))):
            failure = _record_submission(tracked) or failure
            if tracked.job:
                submitter.watch(tracked)
                accepted.append(tracked)
                if not args.json:
                    print(*_contacts_of(tracked.job), sep="\n")
        for tracked in _jobs_reaching(
            submitter, accepted, lambda state: state not in (State.UNSUBMITTED, State.STAGE_IN)
        ):
            if tracked.job and tracked.job.fields["error_code"]:
                failure = (
                    report_end(status_in(tracked.job.fields), f"job {tracked.label}") or failure
                )
        handles = [tracked.job for tracked in accepted if tracked.job]
        _hand_over([job for job in handles if is_cluster(job.contact.host) or job.has_tasks])
        _warn_of_restarts(accepted)
    if args.json:
        print_json(
            [
                job.fields | {"id": contact.full_id, "job": str(contact)}
                for job in handles
                for contact in _contacts_of(job)
            ]
        )
    return failure


def _contacts_of(job: HttpsJob) -> list[JobContact]:
    """Return a contact for each of the file's jobs that this job runs."""
    counts = counts_in(job.fields)
    return list(map(job.contact.of_task, range(counts.total))) if counts else [job.contact]


def _hand_over(jobs: list[HttpsJob]) -> None:
    """Wait until the schedulers have the jobs, and say how many still wait."""
    for job in jobs:
        await_handover(job)
        if notice := held_back_notice(job.fields):
            warn(notice)
    statuses = (status_in(job.fields) for job in jobs if is_cluster(job.contact.host))
    if count := sum(not (status.scheduler_id or status.state.is_final) for status in statuses):
        warn(f"{count:,} job(s) are not in the scheduler yet; this machine must be on to send them")


def _warn_of_restarts(accepted: list[TrackedJob]) -> None:
    """Say once what jobs at SSH sites cannot do while this machine is off."""
    sentences = (
        restarts_need_this_machine(tracked.choices[0].request, tracked.job.fields["service"])
        for tracked in accepted
        if tracked.job and is_cluster(tracked.job.contact.host)
    )
    for sentence in filter(None, dict.fromkeys(sentences)):
        warn(sentence)


def run_all(args: Namespace, source: SourceText) -> int:
    """Run the file's jobs, fetch their results, and return the first non-zero exit status."""
    bulk_requests = _bulk_requests(args, source)
    interrupt_on_sigterm()
    may_be_private = all(bulk.site in ("", THIS_MACHINE) for bulk in bulk_requests)
    with (
        open_fetcher(is_private=may_be_private and has_no_site(args)) as fetcher,
        user_and_site(args, may_be_private=may_be_private) as (user, default_site),
        bulk_submitter(args, user, default_site, print_error) as submitter,
    ):
        tracked_jobs = list(map(submitter.plan, bulk_requests))
        statuses = dict.fromkeys(tracked_jobs, 0)
        try:
            for tracked in submitter.send(tracked_jobs):
                statuses[tracked] = _record_submission(tracked)
                if tracked.job:
                    fetcher.unfetched.add(tracked.job)
                    submitter.watch(tracked)
            for tracked in _jobs_reaching(submitter, tracked_jobs, lambda state: state.is_final):
                assert tracked.job
                label = f"job {tracked.label}"
                status = report_end(status_in(tracked.job.fields), label)
                # The files of a failed job may be half written, so they stay at the site.
                is_done = tracked.job.fields["state"] == State.DONE.name or tracked.job.has_tasks
                report_tasks(tracked.job, label, can_rerun=False)
                fetched = fetcher.fetch(
                    tracked.job, FetchOptions(with_files=is_done, is_attached=True), label
                )
                statuses[tracked] = status or fetch_exit_status(fetched)
        except KeyboardInterrupt:
            for job in (tracked.job for tracked in tracked_jobs[::-1] if tracked.job):
                with suppress(GramError):
                    if not State[job.fields["state"]].is_final:
                        job.cancel()
            raise
    return next(filter(None, statuses.values()), 0)


def bulk_submitter(
    args: Namespace,
    user: User,
    default_site: ServiceContact | None,
    notify: Notify,
    *,
    stays: bool = True,
    outage_seconds: float = 0,
    relay_name: str | None = None,
) -> BulkSubmitter:
    """Return a submitter that follows `-r` and `--explain`."""

    def site_of(bulk: BulkRequest) -> ServiceContact | None:
        return site_for(args, default_site, bulk.site)

    return BulkSubmitter(
        user,
        site_of,
        notify,
        explains=args.explain,
        stays=stays,
        outage_seconds=outage_seconds,
        relay_name=relay_name,
    )


def _record_submission(tracked: TrackedJob) -> int:
    """Save a submitted job's output plan, or print its error. Return an exit status."""
    if tracked.job and tracked.outputs:
        pending.save(tracked.job.contact, tracked.outputs)
        log_submission(tracked.outputs, tracked.job)
    if not tracked.error:
        return 0
    if tracked.error.code == Code.DRY_RUN:
        warn(f"job {tracked.label}: the dry run passed; nothing was run")
        return 0
    warn(f"job {tracked.label}: {tracked.error}")
    return as_exit_status(tracked.error.code)


def _jobs_reaching(
    submitter: BulkSubmitter,
    tracked_jobs: Iterable[TrackedJob],
    has_reached: Callable[[State], bool],
) -> Iterator[TrackedJob]:
    """Yield each job once `has_reached` is true for its state."""
    changed = [tracked for tracked in tracked_jobs if tracked.job]
    waiting, reached = set(changed), deque[TrackedJob]()
    while True:
        for tracked in changed:
            if tracked.job and has_reached(State[tracked.job.fields["state"]]):
                waiting.remove(tracked)
                submitter.unwatch(tracked)
                reached.append(tracked)
        # A result must not replace an input that another job has yet to get.
        while reached and not submitter.is_reading_files:
            yield reached.popleft()
        if not waiting:
            return
        event = submitter.next_event()
        changed = [event] if isinstance(event, TrackedJob) else []
