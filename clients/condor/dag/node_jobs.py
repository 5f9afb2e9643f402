"""The code that submits and follows the jobs of a DAG's active nodes."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from clients.broker.bulk_submitter import BulkSubmitter, TrackedJob
from clients.broker.ranking import SiteChoice
from clients.condor.dag.graph import DagNode
from clients.condor.dag.journal import DagJournal
from clients.condor.dag.node_files import bulk_requests_for
from clients.condor.dag.node_results import NodeResults
from clients.jobs.https_job import BEFORE_QUEUE, HttpsJob, status_in
from clients.jobs.site_session import is_surely_refused
from clients.results import pending
from clients.results.fetch import FetchOptions, FetchOutcome, fetch_results, was_fetched
from clients.results.plan import OutputPlan
from clients.results.report import UnfetchedReport
from clients.results.user_log import log_submission
from clients.terminal.progress import Notify, without_repeats
from clients.transport.retry import is_temporary, with_retries
from gass.relay import format_urls
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import Signal, State
from rsl.errors import printable
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean

# DAGMan gives a node these results.
NOT_SUBMITTED, REMOVED = -1001, -1002

_MAX_PARALLEL_FETCHES = 4
# A job fails with these codes if no command was running to serve its input files.
_STAGE_IN_ERRORS = (Code.STAGING_EXECUTABLE, Code.STAGING_STDIN, Code.STAGING_IN)
_IDLE_STATES = (*BEFORE_QUEUE, State.PENDING.name)


class NodeObserver(Protocol):
    """The part of the runner that is told how far each node has come."""

    def is_halted(self, node: DagNode) -> bool:
        """True if the node must not go on, so that its jobs are cancelled."""

    def on_jobs_started(self, node: DagNode) -> None:
        """Note that none of the node's jobs waits at its site any more."""

    def on_jobs_ended(self, node: DagNode, result: int, reason: str) -> None:
        """Take the result of the node's jobs, with the reason if it is not 0."""


@dataclass
class _NodeJob:
    """One job of a node, from its planning until its result is recorded."""

    node: DagNode
    index: int
    is_adopted: bool = False  # whether an earlier command submitted the job
    has_same_inputs: bool = True  # whether its inputs are unchanged since then


class NodeJobs:
    """The part that submits each job once, fetches its results, and reports each node's result."""

    def __init__(
        self,
        submitter: BulkSubmitter,
        journal: DagJournal,
        notify: Notify,
        observer: NodeObserver,
        unfetched: UnfetchedReport,
    ) -> None:
        self._submitter, self._journal = submitter, journal
        self._notify, self._observer = without_repeats(notify), observer
        self._node_jobs: dict[TrackedJob, _NodeJob] = {}
        self._jobs_by_node: defaultdict[DagNode, set[TrackedJob]] = defaultdict(set)
        self._idle_by_node: defaultdict[DagNode, set[TrackedJob]] = defaultdict(set)
        self._failures: dict[DagNode, tuple[int, str]] = {}
        self.unsent: list[TrackedJob] = []  # the planned jobs, which `send` submits
        self._unfetched = unfetched
        self._results = NodeResults(journal)
        self._pool = ThreadPoolExecutor(_MAX_PARALLEL_FETCHES)

    def counts(self, node: DagNode) -> tuple[int, int]:
        """Return how many of a node's jobs have not ended, and how many have not started."""
        return len(self._jobs_by_node.get(node, ())), len(self._idle_by_node.get(node, ()))

    def add(self, node: DagNode, macros: Mapping[str, int]) -> None:
        """Plan a node's jobs. The next call of `send` submits them."""
        try:
            bulk_requests = bulk_requests_for(node, macros, self._notify)
            for bulk in bulk_requests:
                self._results.check_inputs(node, bulk.broker_request.request)
            tracked_jobs = [self._submitter.plan(bulk) for bulk in bulk_requests]
        except GramError as error:
            if is_temporary(error):
                raise
            reason = f"its job could not be submitted: {error}"
            self._observer.on_jobs_ended(node, NOT_SUBMITTED, reason)
            return
        for index, tracked in enumerate(tracked_jobs):
            self._submitter.take_inputs(tracked)
            self._track(tracked, _NodeJob(node, index))
        self._journal.update(node.name, jobs=list(map(self._as_stored, tracked_jobs)))
        self.unsent += tracked_jobs

    def resume(self, node: DagNode) -> None:
        """Continue with the jobs that an earlier command recorded for a node."""
        stored = self._journal.record_of(node.name).jobs
        tracked_jobs = {index: _as_tracked_job(node, job) for index, job in enumerate(stored)}
        for index, tracked in tracked_jobs.items():
            self._track(tracked, _NodeJob(node, index, is_adopted=True))
        for index, tracked in tracked_jobs.items():
            if "result" in stored[index]:
                self._submitter.events.put(
                    partial(self._finish_job, tracked, *stored[index]["result"])
                )
            elif not stored[index]["contact"]:
                self._check_same_identity(tracked, stored[index])
                self.unsent.append(tracked)
            else:
                self._adopt(tracked, stored[index])

    def _as_stored(self, tracked: TrackedJob) -> Json:
        choice = tracked.choices[0]
        return {
            "key": tracked.key,
            "identity": self._submitter.identity_at(choice.contact),
            "site": str(choice.contact),
            "rsl": unparse(choice.request),
            "outputs": tracked.outputs and vars(tracked.outputs),
            "inputs": _inputs_key(tracked),
            "contact": None,
        }

    def _check_same_identity(self, tracked: TrackedJob, stored: Json) -> None:
        """A site recognizes a repeated submission only if it comes from the same identity."""
        site = tracked.choices[0].contact
        if (identity := self._submitter.identity_at(site)) != stored.get("identity", identity):
            raise GramError(
                Code.NOT_THE_OWNER,
                f"the job of {tracked.label} may have been submitted by {stored['identity']}, and "
                f"you are now {identity}; log in as before, so that it does not run twice",
            )

    def _adopt(self, tracked: TrackedJob, stored: Json) -> None:
        contact = JobContact.parse(stored["contact"])
        try:
            self._submitter.adopt(tracked, contact)
        except GramError as error:
            if error.code != Code.UNKNOWN_JOB:
                raise
            tracked.job = None
            self._finish_job(tracked, REMOVED, f"the site no longer has {contact}")
        else:
            node_job = self._node_jobs[tracked]
            node_job.has_same_inputs = stored["inputs"] in (None, _inputs_key(tracked))
            self._save_pending(tracked)
            self._submitter.watch(tracked)
            self.on_update(tracked)

    def _save_pending(self, tracked: TrackedJob) -> None:
        """Save the job's output plan, so that `gramway fetch` can also fetch its results."""
        assert tracked.job
        if tracked.outputs:
            pending.save(tracked.job.contact, tracked.outputs)
        self._unfetched.add(tracked.job, is_resumable=True)

    def _track(self, tracked: TrackedJob, node_job: _NodeJob) -> None:
        self._node_jobs[tracked] = node_job
        self._jobs_by_node[node_job.node].add(tracked)
        self._idle_by_node[node_job.node].add(tracked)

    def _end_idleness(self, tracked: TrackedJob) -> None:
        node = self._node_jobs[tracked].node
        if idle := self._idle_by_node.get(node):
            idle.discard(tracked)
            if not idle:
                del self._idle_by_node[node]
                self._observer.on_jobs_started(node)

    def send(self) -> None:
        """Submit the planned jobs.

        Raises `GramError` if a site is unreachable, or if it is unknown whether a site took a job.
        """
        tracked_jobs, self.unsent = self.unsent, []
        for tracked in self._submitter.send(tracked_jobs, self._record_attempts):
            if error := tracked.error:
                if not is_surely_refused(error) or is_temporary(error):
                    raise error
                tracked.broker = None  # The broker has already stopped counting this job.
                self._finish_job(tracked, NOT_SUBMITTED, f"its job could not be submitted: {error}")
                continue
            assert tracked.job
            if tracked.outputs:
                log_submission(tracked.outputs, tracked.job)
            self._save_pending(tracked)
            self._update_journal(tracked, contact=str(tracked.job.contact))
            self._submitter.watch(tracked)
            node = self._node_jobs[tracked].node
            if self._observer.is_halted(node) or node in self._failures:
                _cancel(tracked)
            self.on_update(tracked)

    def _record_attempts(self, tracked_jobs: list[TrackedJob]) -> None:
        """Write each submission's key to the journal before the request is sent."""
        for tracked in tracked_jobs:
            node_job = self._node_jobs[tracked]
            stored = self._journal.record_of(node_job.node.name).jobs[node_job.index]
            if stored["key"] != tracked.key:
                self._update_journal(tracked, **self._as_stored(tracked))
        self._journal.sync()

    def _update_journal(self, tracked: TrackedJob, **changes: object) -> None:
        node_job = self._node_jobs[tracked]
        self._journal.update(node_job.node.name, index=node_job.index, job=changes)

    def on_update(self, tracked: TrackedJob) -> None:
        """Handle a change of a job's status. If the job has ended, start fetching its results."""
        assert tracked.job
        status = status_in(tracked.job.fields)
        if status.state.name not in _IDLE_STATES:
            self._end_idleness(tracked)
        if not status.state.is_final:
            return
        node_job, code = self._node_jobs[tracked], status.failure_code
        was_adopted = node_job.is_adopted and not self._observer.is_halted(node_job.node)
        node_job.is_adopted = False
        if was_adopted and code == Code.STAGING_OUT:
            with suppress(GramError):
                if not tracked.job.retry().state.is_final:
                    return
        self._submitter.unwatch(tracked)
        if was_adopted and code in _STAGE_IN_ERRORS and node_job.has_same_inputs:
            # The job never ran, so it is safe to submit it again.
            pending.remove(tracked.job.contact)
            new_tracked = TrackedJob(tracked.label, tracked.choices, tracked.outputs)
            self._jobs_by_node[node_job.node].remove(tracked)
            self._track(new_tracked, self._node_jobs.pop(tracked))
            self.unsent.append(new_tracked)
        else:
            self._pool.submit(self._fetch, tracked, tracked.job, node_job.node)

    def _fetch(self, tracked: TrackedJob, job: HttpsJob, node: DagNode) -> None:
        """Fetch a job's results in a pool thread, and pass the outcome to the main thread."""
        options = FetchOptions(
            plan=tracked.outputs,
            with_files=job.fields["state"] == State.DONE.name and tracked.outputs is not None,
            is_protected=partial(self._results.is_protected, node),
            on_arrival=partial(self._results.claim, node),
        )
        try:
            if node.has_successor and was_fetched(job) and not pending.is_in_place(job.contact):
                pending.remove(job.contact)
                message = "another command has fetched its results, and put them elsewhere"
                fetched = FetchOutcome(error=GramError(Code.STAGING_OUT, message))
            else:
                fetched = fetch_results(job, options)
        except GramError as error:
            self._submitter.events.put(error)
        except Exception as error:  # noqa: BLE001 - otherwise the DAG would wait forever
            self._submitter.events.put(
                GramError(Code.BAD_MESSAGE, f"cannot fetch {job.contact}: {error!r}")
            )
        else:
            self._submitter.events.put(partial(self._on_fetched, tracked, job, fetched))

    def _on_fetched(self, tracked: TrackedJob, job: HttpsJob, fetched: FetchOutcome) -> None:
        status = status_in(job.fields)
        result, reason = status.exit_code or 0, f"its job exited with {status.exit_code}"
        if status.state is State.FAILED:
            result, reason = REMOVED, f"its job failed because {format_urls(status.reason)}"
        if fetched.error and not result:
            result, reason = REMOVED, f"{fetched.error}; see {job.contact}"
        node = self._node_jobs[tracked].node
        self._results.record(node, fetched.places)
        for notice in fetched.notices:
            self._notify(f"{printable(node.name)}: {notice}")
        self._unfetched.record_end(job, is_incomplete=fetched.error is not None)
        self._finish_job(tracked, result, reason)

    def _finish_job(self, tracked: TrackedJob, result: int, reason: str) -> None:
        """Record a job's result. A failure cancels the node's other jobs."""
        self._update_journal(tracked, result=[result, reason if result else ""])
        self._end_idleness(tracked)
        node = self._node_jobs.pop(tracked).node
        self._jobs_by_node[node].remove(tracked)
        if tracked.job and tracked.job.fields["two_phase"]:
            self._journal.sync()
            self._pool.submit(_commit_end, tracked.job)
        if result and node not in self._failures:
            self._failures[node] = result, reason
            self.cancel(node)
        if not self._jobs_by_node[node]:
            del self._jobs_by_node[node]
            self._observer.on_jobs_ended(node, *self._failures.pop(node, (0, "")))

    def cancel(self, node: DagNode) -> bool:
        """Cancel a node's jobs. Return True if it has any, so that their end is yet to come."""
        for tracked in self._jobs_by_node.get(node, ()):
            _cancel(tracked)
        return node in self._jobs_by_node

    def close(self, *, waits: bool) -> None:
        self._pool.shutdown(wait=waits, cancel_futures=not waits)


def _cancel(tracked: TrackedJob) -> None:
    if tracked.job and not status_in(tracked.job.fields).state.is_final:
        with suppress(GramError):  # The runner still waits for the job to end.
            with_retries(HttpsJob(tracked.job.api, tracked.job.contact).cancel)


def _commit_end(job: HttpsJob) -> None:
    with suppress(GramError):  # Without the signal, the site cleans up some hours later.
        job.signal(Signal.COMMIT_END)


def _inputs_key(tracked: TrackedJob) -> str | None:
    return tracked.inputs.key if tracked.inputs else None


def _as_tracked_job(node: DagNode, stored: Json) -> TrackedJob:
    request = parse(stored["rsl"], len(stored["rsl"]))
    assert isinstance(request, Boolean)
    choice = SiteChoice(ServiceContact.parse(stored["site"]), request)
    outputs = stored["outputs"] and OutputPlan(**stored["outputs"])
    return TrackedJob(node.name, [choice], outputs, key=stored["key"], may_exist=True)
