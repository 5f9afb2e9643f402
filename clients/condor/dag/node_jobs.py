"""The jobs of a DAG's active nodes."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from clients.broker.bulk_submitter import BulkSubmitter, Ticket
from clients.broker.ranking import SiteChoice
from clients.condor.dag.graph import DagNode
from clients.condor.dag.journal import DagJournal
from clients.condor.dag.node_files import orders_for
from clients.condor.dag.node_results import NodeResults
from clients.jobs.https_job import HttpsJob, status_in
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

OnNodeEnd = Callable[[DagNode, int, str], None]  # takes the result, and the reason if it is not 0


@dataclass
class _NodeJob:
    """One job of a node, from its planning until its result is recorded."""

    node: DagNode
    index: int
    is_adopted: bool = False  # whether an earlier command submitted the job
    has_same_inputs: bool = True  # whether its inputs are unchanged since then


class NodeJobs:
    """Submits each job exactly once, fetches its results, and reports each node's result."""

    def __init__(
        self,
        submitter: BulkSubmitter,
        journal: DagJournal,
        notify: Notify,
        on_end: OnNodeEnd,
        unfetched: UnfetchedReport,
    ) -> None:
        self._submitter, self._journal = submitter, journal
        self._notify, self._on_end = without_repeats(notify), on_end
        self._node_jobs: dict[Ticket, _NodeJob] = {}
        self._tickets_by_node: defaultdict[DagNode, set[Ticket]] = defaultdict(set)
        self._failures: dict[DagNode, tuple[int, str]] = {}
        self.unsent: list[Ticket] = []  # the planned jobs, which `send` submits
        self._unfetched = unfetched
        self._results = NodeResults(journal)
        self._pool = ThreadPoolExecutor(_MAX_PARALLEL_FETCHES)
        self.is_cancelling = False

    def add(self, node: DagNode) -> None:
        """Plan a node's jobs. The next call of `send` submits them."""
        try:
            attempt = self._journal.record_of(node.name).attempt
            orders = orders_for(node, attempt, self._notify)
            if not orders:
                raise node.line.error(f"{node.file} queues no job")
            for order in orders:
                self._results.check_inputs(node, order.wanted.request)
            tickets = [self._submitter.plan(order) for order in orders]
        except GramError as error:
            if is_temporary(error):
                raise
            self._on_end(node, NOT_SUBMITTED, f"it could not be submitted: {error}")
            return
        for index, ticket in enumerate(tickets):
            self._submitter.take_inputs(ticket)
            self._track(ticket, _NodeJob(node, index))
        self._journal.update(node.name, jobs=list(map(_as_stored, tickets)))
        self.unsent += tickets

    def resume(self, node: DagNode) -> None:
        """Continue with the jobs that an earlier command recorded for a node."""
        stored = self._journal.record_of(node.name).jobs
        tickets = {index: _as_ticket(node, job) for index, job in enumerate(stored)}
        for index, ticket in tickets.items():
            self._track(ticket, _NodeJob(node, index, is_adopted=True))
        for index, ticket in tickets.items():
            if "result" in stored[index]:
                self._submitter.news.put(
                    partial(self._finish_job, ticket, *stored[index]["result"])
                )
            elif not stored[index]["contact"]:
                self.unsent.append(ticket)
            else:
                self._adopt(ticket, stored[index])

    def _adopt(self, ticket: Ticket, stored: Json) -> None:
        contact = JobContact.parse(stored["contact"])
        try:
            self._submitter.adopt(ticket, contact)
        except GramError as error:
            if error.code != Code.UNKNOWN_JOB:
                raise
            ticket.job = None
            self._finish_job(ticket, REMOVED, f"the site no longer knows {contact}")
        else:
            node_job = self._node_jobs[ticket]
            node_job.has_same_inputs = stored["inputs"] in (None, _inputs_key(ticket))
            self._save_pending(ticket)
            self._submitter.watch(ticket)
            self.on_update(ticket)

    def _save_pending(self, ticket: Ticket) -> None:
        """Save the job's output plan, so that `gramway fetch` can also fetch its results."""
        assert ticket.job
        if ticket.outputs:
            pending.save(ticket.job.contact, ticket.outputs)
        self._unfetched.add(ticket.job, is_resumable=True)

    def _track(self, ticket: Ticket, node_job: _NodeJob) -> None:
        self._node_jobs[ticket] = node_job
        self._tickets_by_node[node_job.node].add(ticket)

    def send(self) -> None:
        """Submit the planned jobs.

        Raises `GramError` if a site is unreachable, or if it is unknown whether a site took a job.
        """
        tickets, self.unsent = self.unsent, []
        for ticket in self._submitter.send(tickets, self._record_attempts):
            if error := ticket.error:
                if not is_surely_refused(error) or is_temporary(error):
                    raise error
                ticket.broker = None  # The broker has already stopped counting this job.
                self._finish_job(ticket, NOT_SUBMITTED, f"it could not be submitted: {error}")
                continue
            assert ticket.job
            if ticket.outputs:
                log_submission(ticket.outputs, ticket.job)
            self._save_pending(ticket)
            self._update_journal(ticket, contact=str(ticket.job.contact))
            self._submitter.watch(ticket)
            if self.is_cancelling or self._node_jobs[ticket].node in self._failures:
                _cancel(ticket)
            self.on_update(ticket)

    def _record_attempts(self, tickets: list[Ticket]) -> None:
        """Write each submission's key to the journal before the request is sent."""
        for ticket in tickets:
            node_job = self._node_jobs[ticket]
            stored = self._journal.record_of(node_job.node.name).jobs[node_job.index]
            if stored["key"] != ticket.key:
                self._update_journal(ticket, **_as_stored(ticket))
        self._journal.sync()

    def _update_journal(self, ticket: Ticket, **changes: object) -> None:
        node_job = self._node_jobs[ticket]
        self._journal.update(node_job.node.name, index=node_job.index, job=changes)

    def on_update(self, ticket: Ticket) -> None:
        """Handle a change of a job's status. If the job has ended, start fetching its results."""
        assert ticket.job
        status = status_in(ticket.job.fields)
        if not status.state.is_final:
            return
        node_job, code = self._node_jobs[ticket], status.failure_code
        was_adopted, node_job.is_adopted = node_job.is_adopted and not self.is_cancelling, False
        if was_adopted and code == Code.STAGING_OUT:
            with suppress(GramError):
                if not ticket.job.retry().state.is_final:
                    return
        self._submitter.leave(ticket)
        if was_adopted and code in _STAGE_IN_ERRORS and node_job.has_same_inputs:
            # The job never ran, so it is safe to submit it again.
            pending.remove(ticket.job.contact)
            new_ticket = Ticket(ticket.label, ticket.choices, ticket.outputs)
            self._tickets_by_node[node_job.node].remove(ticket)
            self._track(new_ticket, self._node_jobs.pop(ticket))
            self.unsent.append(new_ticket)
        else:
            self._pool.submit(self._fetch, ticket, ticket.job, node_job.node)

    def _fetch(self, ticket: Ticket, job: HttpsJob, node: DagNode) -> None:
        """Fetch a job's results in a pool thread, and pass the outcome to the main thread."""
        options = FetchOptions(
            plan=ticket.outputs,
            with_files=job.fields["state"] == State.DONE.name and ticket.outputs is not None,
            is_protected=partial(self._results.is_protected, node),
            on_arrival=partial(self._results.claim, node),
        )
        try:
            if node.child_links and was_fetched(job) and not pending.is_in_place(job.contact):
                pending.remove(job.contact)
                message = "another command has fetched its results, and put them elsewhere"
                fetched = FetchOutcome(error=GramError(Code.STAGING_OUT, message))
            else:
                fetched = fetch_results(job, options)
        except GramError as error:
            self._submitter.news.put(error)
        except Exception as error:  # noqa: BLE001 - otherwise the DAG would wait forever
            self._submitter.news.put(
                GramError(Code.BAD_MESSAGE, f"cannot fetch {job.contact}: {error!r}")
            )
        else:
            self._submitter.news.put(partial(self._on_fetched, ticket, job, fetched))

    def _on_fetched(self, ticket: Ticket, job: HttpsJob, fetched: FetchOutcome) -> None:
        status = status_in(job.fields)
        result, reason = status.exit_code or 0, f"its job exited with {status.exit_code}"
        if status.state is State.FAILED:
            result, reason = REMOVED, f"its job failed because {format_urls(status.reason)}"
        if fetched.error and not result:
            result, reason = REMOVED, f"{fetched.error}; see {job.contact}"
        node = self._node_jobs[ticket].node
        self._results.record(node, fetched.places)
        for notice in fetched.notices:
            self._notify(f"{printable(node.name)}: {notice}")
        self._unfetched.record_end(job, is_incomplete=fetched.error is not None)
        self._finish_job(ticket, result, reason)

    def _finish_job(self, ticket: Ticket, result: int, reason: str) -> None:
        """Record a job's result. A failure cancels the node's other jobs."""
        self._update_journal(ticket, result=[result, reason if result else ""])
        node = self._node_jobs.pop(ticket).node
        self._tickets_by_node[node].remove(ticket)
        if ticket.job and ticket.job.fields["two_phase"]:
            self._journal.sync()
            self._pool.submit(_commit_end, ticket.job)
        if result and node not in self._failures:
            self._failures[node] = result, reason
            for other in self._tickets_by_node[node]:
                _cancel(other)
        if not self._tickets_by_node[node]:
            del self._tickets_by_node[node]
            self._on_end(node, *self._failures.pop(node, (0, "")))

    def cancel_all(self) -> None:
        self.is_cancelling = True
        for ticket in self._node_jobs:
            _cancel(ticket)

    def close(self, *, waits: bool) -> None:
        self._pool.shutdown(wait=waits, cancel_futures=not waits)


def _cancel(ticket: Ticket) -> None:
    if ticket.job and not status_in(ticket.job.fields).state.is_final:
        with suppress(GramError):  # The runner still waits for the job to end.
            with_retries(HttpsJob(ticket.job.api, ticket.job.contact).cancel)


def _commit_end(job: HttpsJob) -> None:
    with suppress(GramError):  # Without the signal, the site cleans up some hours later.
        job.signal(Signal.COMMIT_END)


def _inputs_key(ticket: Ticket) -> str | None:
    return ticket.inputs.key if ticket.inputs else None


def _as_stored(ticket: Ticket) -> Json:
    choice = ticket.choices[0]
    return {
        "key": ticket.key,
        "site": str(choice.contact),
        "rsl": unparse(choice.request),
        "outputs": ticket.outputs and vars(ticket.outputs),
        "inputs": _inputs_key(ticket),
        "contact": None,
    }


def _as_ticket(node: DagNode, stored: Json) -> Ticket:
    request = parse(stored["rsl"], len(stored["rsl"]))
    assert isinstance(request, Boolean)
    choice = SiteChoice(ServiceContact.parse(stored["site"]), request)
    outputs = stored["outputs"] and OutputPlan(**stored["outputs"])
    return Ticket(node.name, [choice], outputs, key=stored["key"], may_be_there=True)
