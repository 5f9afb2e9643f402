"""The jobs of the nodes that are in flight: sending them once, and learning each node's result."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from clients.broker.ranking import Choice
from clients.condor.dag.graph import Node
from clients.condor.dag.journal import Journal
from clients.condor.dag.node_files import orders_for
from clients.condor.dag.node_results import NodeResults
from clients.condor.user_log import log_submission
from clients.jobs.bulk_submitter import Dispatch, Ticket
from clients.jobs.https_job import ApiJob, status_in
from clients.jobs.submission import is_surely_refused
from clients.results import pending
from clients.results.fetch import Fetched, Options, fetch_results, was_fetched
from clients.results.plan import OutputPlan
from clients.results.report import Leftovers
from clients.terminal.progress import Tell, once_each
from clients.transport.retry import is_passing, patiently
from gass.relay import shown
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import Signal, State
from rsl.errors import printable
from rsl.parser import parse
from rsl.printer import unparse
from rsl.tree import Boolean

# As in DAGMan.
NOT_SUBMITTED, REMOVED = -1001, -1002

_FETCHES_AT_ONCE = 4
_WHILE_WE_WERE_AWAY = (Code.STAGING_EXECUTABLE, Code.STAGING_STDIN, Code.STAGING_IN)

Ended = Callable[[Node, int, str], None]  # with its result, and why if that is not 0


@dataclass
class _Flight:
    node: Node
    index: int
    is_adopted: bool = False  # from an earlier command
    has_same_inputs: bool = True  # as when that command submitted it


class NodeJobs:
    def __init__(
        self, dispatch: Dispatch, journal: Journal, tell: Tell, ended: Ended, leftovers: Leftovers
    ) -> None:
        self._dispatch, self._journal, self._tell, self._ended = (
            dispatch,
            journal,
            once_each(tell),
            ended,
        )
        self._flights: dict[Ticket, _Flight] = {}
        self._of_node: defaultdict[Node, set[Ticket]] = defaultdict(set)
        self._failures: dict[Node, tuple[int, str]] = {}
        self._unsent: list[Ticket] = []
        self._leftovers = leftovers
        self._results = NodeResults(journal)
        self._pool = ThreadPoolExecutor(_FETCHES_AT_ONCE)
        self.is_cancelling = False

    def add(self, node: Node) -> None:
        """Its jobs go out with the next `send`."""
        try:
            attempt = self._journal.of(node.name).attempt
            orders = orders_for(node, attempt, pending.next_cluster, self._tell)
            if not orders:
                raise node.line.fault(f"{node.file} queues no job")
            for order in orders:
                self._results.check_inputs(node, order.wanted.request)
            tickets = [self._dispatch.plan(each) for each in orders]
        except GramError as error:
            if is_passing(error):
                raise
            self._ended(node, NOT_SUBMITTED, f"it could not be submitted: {error}")
            return
        for ticket in tickets:
            self._dispatch.take_inputs(ticket)
        self._journal.note(node.name, jobs=list(map(_as_stored, tickets)))
        for index, ticket in enumerate(tickets):
            self._enlist(ticket, _Flight(node, index))
        self._unsent += tickets

    def resume(self, node: Node) -> None:
        stored = self._journal.of(node.name).jobs
        tickets = {index: _as_ticket(node, each) for index, each in enumerate(stored)}
        for index, ticket in tickets.items():
            self._enlist(ticket, _Flight(node, index, is_adopted=True))
        for index, ticket in tickets.items():
            if "result" in stored[index]:
                self._dispatch.news.put(partial(self._land, ticket, *stored[index]["result"]))
            elif not stored[index]["contact"]:
                self._unsent.append(ticket)
            else:
                self._adopt(ticket, stored[index])

    def _adopt(self, ticket: Ticket, stored: Json) -> None:
        contact = JobContact.parse(stored["contact"])
        try:
            self._dispatch.adopt(ticket, contact)
        except GramError as error:
            if error.code != Code.UNKNOWN_JOB:
                raise
            ticket.job = None
            self._land(ticket, REMOVED, f"the site has forgotten {contact}")
        else:
            self._flights[ticket].has_same_inputs = stored["inputs"] in (None, _inputs_key(ticket))
            self._expect(ticket)
            self._dispatch.watch(ticket)
            self.hear(ticket)

    def _expect(self, ticket: Ticket) -> None:
        """Remember where its results go, so that `gramway fetch` can bring them in our place."""
        assert ticket.job
        if ticket.outputs:
            pending.remember(ticket.job.contact, ticket.outputs)
        self._leftovers.expect(ticket.job, is_resumable=True)

    def _enlist(self, ticket: Ticket, flight: _Flight) -> None:
        self._flights[ticket] = flight
        self._of_node[flight.node].add(ticket)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self) -> None:
        """Raises `GramError` if a site is out of reach, or may or may not have taken a job."""
        tickets, self._unsent = self._unsent, []
        for ticket in self._dispatch.send(tickets, self._note_tries):
            if error := ticket.error:
                if not is_surely_refused(error) or is_passing(error):
                    raise error
                ticket.broker = None  # it has been counted off
                self._land(ticket, NOT_SUBMITTED, f"it could not be submitted: {error}")
                continue
            assert ticket.job
            if ticket.outputs:
                log_submission(ticket.outputs, ticket.job)
            self._expect(ticket)
            self._note(ticket, contact=str(ticket.job.contact))
            self._dispatch.watch(ticket)
            if self.is_cancelling or self._flights[ticket].node in self._failures:
                _cancel(ticket)
            self.hear(ticket)

    def _note_tries(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            flight = self._flights[ticket]
            if self._journal.of(flight.node.name).jobs[flight.index]["key"] != ticket.key:
                self._note(ticket, **_as_stored(ticket))
        self._journal.sync()

    def _note(self, ticket: Ticket, **changes: object) -> None:
        flight = self._flights[ticket]
        self._journal.note(flight.node.name, index=flight.index, job=changes)

    def hear(self, ticket: Ticket) -> None:
        """Its job has changed."""
        assert ticket.job
        if not (status := status_in(ticket.job.facts)).state.is_final:
            return
        flight, code = self._flights[ticket], status.failure_code
        was_adopted, flight.is_adopted = flight.is_adopted and not self.is_cancelling, False
        if was_adopted and code == Code.STAGING_OUT:
            with suppress(GramError):
                if not ticket.job.retry().state.is_final:
                    return
        self._dispatch.leave(ticket)
        if was_adopted and code in _WHILE_WE_WERE_AWAY and flight.has_same_inputs:  # it never ran
            pending.forget(ticket.job.contact)
            again = Ticket(ticket.label, ticket.choices, ticket.outputs)
            self._of_node[flight.node].remove(ticket)
            self._enlist(again, self._flights.pop(ticket))
            self._unsent.append(again)
        else:
            self._pool.submit(self._fetch, ticket, ticket.job, flight.node)

    def _fetch(self, ticket: Ticket, job: ApiJob, node: Node) -> None:
        """Fetch a job's results in a thread of the pool, and hand the outcome to the main one."""
        options = Options(
            plan=ticket.outputs,
            with_files=job.facts["state"] == State.DONE.name and ticket.outputs is not None,
            is_protected=partial(self._results.is_protected, node),
            on_arrival=partial(self._results.claim, node),
        )
        try:
            if node.below and was_fetched(job) and not pending.is_in_place(job.contact):
                pending.forget(job.contact)
                message = "another command has fetched its results, and put them elsewhere"
                fetched = Fetched(error=GramError(Code.STAGING_OUT, message))
            else:
                fetched = fetch_results(job, options)
        except GramError as error:
            self._dispatch.news.put(error)
        except Exception as error:  # noqa: BLE001 - or the workflow would wait for ever
            self._dispatch.news.put(
                GramError(Code.BAD_MESSAGE, f"cannot fetch {job.contact}: {error!r}")
            )
        else:
            self._dispatch.news.put(partial(self._conclude, ticket, job, fetched))

    def _conclude(self, ticket: Ticket, job: ApiJob, fetched: Fetched) -> None:
        status = status_in(job.facts)
        result, why = status.exit_code or 0, f"its job exited with {status.exit_code}"
        if status.state is State.FAILED:
            result, why = REMOVED, f"its job failed because {shown(status.reason)}"
        if fetched.error and not result:
            result, why = REMOVED, f"{fetched.error}; see {job.contact}"
        self._results.record(node := self._flights[ticket].node, fetched.places)
        for notice in fetched.notices:
            self._tell(f"{printable(node.name)}: {notice}")
        self._leftovers.note(job, is_incomplete=fetched.error is not None)
        self._land(ticket, result, why)

    def _land(self, ticket: Ticket, result: int, why: str) -> None:
        self._note(ticket, result=[result, why * bool(result)])
        node = self._flights.pop(ticket).node
        self._of_node[node].remove(ticket)
        if (job := ticket.job) and job.facts["two_phase"]:
            self._journal.sync()
            self._pool.submit(_commit_end, job)
        if result and node not in self._failures:
            self._failures[node] = result, why
            for other in self._of_node[node]:
                _cancel(other)
        if not self._of_node[node]:
            del self._of_node[node]
            self._ended(node, *self._failures.pop(node, (0, "")))

    def cancel_all(self) -> None:
        self.is_cancelling = True
        for ticket in self._flights:
            _cancel(ticket)

    def close(self, *, waits: bool) -> None:
        self._pool.shutdown(wait=waits, cancel_futures=not waits)


def _cancel(ticket: Ticket) -> None:
    if ticket.job and not status_in(ticket.job.facts).state.is_final:
        with suppress(GramError):  # its end is awaited all the same
            patiently(ApiJob(ticket.job.api, ticket.job.contact).cancel)


def _commit_end(job: ApiJob) -> None:
    with suppress(GramError):  # the site cleans up without it, only hours later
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


def _as_ticket(node: Node, stored: Json) -> Ticket:
    request = parse(stored["rsl"], len(stored["rsl"]))
    assert isinstance(request, Boolean)
    choice = Choice(ServiceContact.parse(stored["site"]), request)
    outputs = stored["outputs"] and OutputPlan(**stored["outputs"])
    return Ticket(node.name, [choice], outputs, key=stored["key"], may_be_there=True)
