"""Sending many jobs to the sites that a broker picks, and hearing how they fare."""

import queue
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from clients.broker.placement import needs_broker
from clients.broker.ranking import Broker, BrokerRequest, SiteChoice
from clients.jobs import requests
from clients.jobs.defaults import with_defaults
from clients.jobs.events import listen
from clients.jobs.file_grants import Grants, sources_of
from clients.jobs.https_job import HttpsJob
from clients.jobs.input_holder import BEFORE_QUEUE
from clients.jobs.site_session import HttpsSession, is_surely_refused
from clients.results.plan import OutputPlan
from clients.terminal.progress import Notify, without_repeats
from clients.transport.https_client import Api
from clients.transport.retry import is_temporary, with_retries
from clients.transport.user import User
from gass.snapshots import InputSnapshot, SnapshotStore
from gram.contacts import JobContact, ServiceContact
from gram.errors import Code, GramError
from gsi.errors import GsiError
from rsl.tree import is_multi

T = TypeVar("T")

_TOGETHER = 100
_RENEW_WITHIN_SECONDS, _LOOK_SECONDS = 600, 60


@dataclass(frozen=True)
class Order:
    wanted: BrokerRequest
    label: str
    site: str = ""  # that its file names
    outputs: OutputPlan | None = None


@dataclass(eq=False)
class Ticket:
    """A job on its way to a site, or there."""

    label: str
    choices: list[SiteChoice]  # the first is the present one
    outputs: OutputPlan | None
    broker: Broker | None = None
    key: str = field(default_factory=lambda: secrets.token_hex(16))
    may_be_there: bool = False  # from an earlier command
    inputs: InputSnapshot | None = None  # until its job has them
    job: HttpsJob | None = None
    error: GramError | None = None


class BulkSubmitter:
    """For one thread. Its methods raise `GramError`."""

    def __init__(
        self,
        user: User,
        site: Callable[[Order], ServiceContact | None],
        tell: Notify,
        *,
        explains: bool = False,
        stays: bool = True,
        patience: float = 0,
        relay_name: str | None = None,
    ) -> None:
        """`site` gives None for the index. `patience` is for a last choice that is out of reach."""
        self._user, self._site = user, site
        self._tell, self._explain = without_repeats(tell), tell if explains else None
        self._stays, self._patience, self._relay_name = stays, patience, relay_name
        self.news: queue.SimpleQueue[Any] = queue.SimpleQueue()  # others may put their own in
        self._brokers: dict[ServiceContact | None, Broker] = {}
        self._sessions: dict[tuple[str, int], HttpsSession] = {}
        self._listening: dict[tuple[str, int], Api] = {}
        self._earliest: dict[tuple[str, int], int] = {}  # cursor, of the statuses that it has given
        self._watched: dict[str, Ticket] = {}
        self._snapshots = SnapshotStore()
        self._reading_files: set[Ticket] = set()  # whose inputs were too large to be copied
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def plan(self, order: Order) -> Ticket:
        """Nothing is sent."""
        site, wanted = self._site(order), order.wanted
        if site and not wanted.rank and not needs_broker(self._user, wanted.request, site):
            request = with_defaults(requests.for_one_site(wanted.request))
            return Ticket(order.label, [SiteChoice(site, request)], order.outputs)
        if is_multi(wanted.request):
            raise GramError(Code.BAD_RSL, 'a "+" goes to one site here; name that with -r')
        if site not in self._brokers:
            self._brokers[site] = Broker(self._user, site, self._explain)
        broker = self._brokers[site]

        def choose() -> list[SiteChoice]:
            try:
                return broker.choices(wanted, order.label)
            except GramError as error:
                is_unmatched = error.code in (Code.UNSUPPORTED_VALUE, Code.CANNOT_CONNECT)
                raise (
                    (broker.temporary_error or error) if self._patience and is_unmatched else error
                ) from None

        choices = self._with_retries(choose)
        choices = [replace(each, request=with_defaults(each.request)) for each in choices]
        return Ticket(order.label, choices, order.outputs, broker)

    def take_inputs(self, ticket: Ticket) -> None:
        """Keep the job's input files as they are now, unless that has been done."""
        if not ticket.inputs:
            ticket.inputs = self._snapshots.take(sources_of(ticket.choices[0].request))

    @property
    def is_reading_files(self) -> bool:
        """True while a job has yet to get an input that would be lost if it were changed now."""
        return bool(self._reading_files)

    def _with_retries(self, request: Callable[[], T]) -> T:
        try:
            return request()
        except GramError as error:
            if not (is_temporary(error) and self._patience):
                raise
            self._tell(f"waiting up to {self._patience / 60:g} minutes for a site: {error}")
        return with_retries(request, self._patience)

    def send(
        self, tickets: list[Ticket], before: Callable[[list[Ticket]], object] = lambda _: None
    ) -> Iterator[Ticket]:
        """Gives each, in order, with its job or its error. `before` is told of each try first."""
        for start in range(0, len(tickets), _TOGETHER):
            some = left = tickets[start : start + _TOGETHER]
            while left:
                for ticket in left:
                    self.take_inputs(ticket)
                before(left)
                groups = defaultdict(list)
                for ticket in left:
                    groups[ticket.choices[0].contact, ticket.may_be_there].append(ticket)
                for (contact, _), group in groups.items():
                    self._send_to(contact, group)
                left = [each for each in left if each.error and self._move_on(each)]
            yield from some

    def _send_to(self, contact: ServiceContact, tickets: list[Ticket]) -> None:
        session, asked = self._session(contact), {}
        for ticket in tickets:
            try:
                asked[ticket] = session.batch_job(
                    *(ticket.choices[0].request, contact.service, ticket.inputs, ticket.key),
                    stays=self._stays,
                    checks=not ticket.may_be_there,
                )
            except GramError as error:  # a file of ours, which no other site would mend
                ticket.error, ticket.choices = error, ticket.choices[:1]
        may_repeat = tickets[0].may_be_there
        seconds = (
            self._patience if may_repeat or any(len(each.choices) == 1 for each in asked) else 0
        )
        results = session.start_many(list(asked.values()), seconds, may_exist=may_repeat)
        for ticket, result in zip(asked, results, strict=True):
            self._settle(ticket, result)

    def _settle(self, ticket: Ticket, result: HttpsJob | GramError) -> None:
        if isinstance(result, GramError):
            ticket.error = result
            return
        ticket.job, ticket.error = result, None
        self._note_cursor(ticket.job)
        for wish in ticket.choices[0].unsupported:
            self._tell(f"{ticket.choices[0]} does not honour {wish.attribute}")

    def _move_on(self, ticket: Ticket) -> bool:
        assert ticket.error
        if not is_surely_refused(ticket.error):
            return False
        self.leave(ticket)
        if len(ticket.choices) == 1:
            return False
        self._tell(f"trying the next choice, as {ticket.choices.pop(0)} refused: {ticket.error}")
        ticket.key, ticket.may_be_there = secrets.token_hex(16), False
        if ticket.broker:
            ticket.broker.count(ticket.choices[0], +1)
        return True

    def adopt(self, ticket: Ticket, contact: JobContact) -> None:
        """A job that an earlier command sent."""
        session = self._session(ticket.choices[0].contact)
        self.take_inputs(ticket)
        session.batch_job(
            ticket.choices[0].request, "", ticket.inputs, checks=False
        )  # This serves its files.
        ticket.job = HttpsJob(session.api, contact)
        self._with_retries(ticket.job.status)
        self._note_cursor(ticket.job)

    def _note_cursor(self, job: HttpsJob) -> None:
        key, cursor = (job.api.site.host, job.api.site.port), int(job.fields["cursor"])
        self._earliest[key] = min(cursor, self._earliest.get(key, cursor))

    def watch(self, ticket: Ticket) -> None:
        """From the status that its job has."""
        assert ticket.job
        site = ticket.job.api.site
        self._watched[ticket.job.fields["job"]] = ticket
        self._release_inputs(ticket)
        if (site.host, site.port) not in self._listening:
            api = self._listening[site.host, site.port] = ticket.job.api.another()
            self._stack.callback(listen(api, self._earliest[site.host, site.port], self.news))

    def _release_inputs(self, ticket: Ticket) -> None:
        if ticket.job and ticket.job.fields["state"] not in BEFORE_QUEUE:
            ticket.inputs = None
        if ticket.inputs and not ticket.inputs.is_whole:
            self._reading_files.add(ticket)
        else:
            self._reading_files.discard(ticket)

    def leave(self, ticket: Ticket) -> None:
        if ticket.broker:
            ticket.broker.count(ticket.choices[0], -1)
        if ticket.job:
            self._watched.pop(ticket.job.fields["job"], None)

    def next_news(self) -> object:
        """A watched ticket whose job has changed, whatever another has put in, or else None."""
        self._renew_proxy()
        try:
            news = self.news.get(timeout=_LOOK_SECONDS)
        except queue.Empty:
            return None
        if isinstance(news, GramError):
            raise news
        if not isinstance(news, dict):
            return news
        ticket = self._watched.get(news["job"])
        if not (ticket and ticket.job and news["cursor"] >= ticket.job.fields["cursor"]):
            return None
        ticket.job.fields = news
        self._release_inputs(ticket)
        return ticket

    def _renew_proxy(self) -> None:
        """A workflow can outlast the proxy that it began with. Its owner may have made another."""
        if self._user.proxy.seconds_left > _RENEW_WITHIN_SECONDS:
            return
        with suppress(GsiError):
            if (user := User.from_environment()).proxy.expires > self._user.proxy.expires:
                self._user = user
                for broker in self._brokers.values():
                    broker.user = user
                for api in [
                    *self._listening.values(),
                    *(each.api for each in self._sessions.values()),
                ]:
                    api.user = user
                    api.close()

    def _session(self, contact: ServiceContact) -> HttpsSession:
        if (key := (contact.host, contact.port)) not in self._sessions:
            self._sessions[key] = HttpsSession(
                Api(self._user, contact),
                Grants({}, self._tell, self._snapshots.get),
                self._relay_name,
            )
            self._stack.callback(self._sessions[key].close)
        return self._sessions[key]
