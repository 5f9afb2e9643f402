"""`gramway submit` and `run` with an HTCondor submit file."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from clients.condor.statements import Setting, read_statements
from clients.condor.submit_file import orders_of
from clients.condor.user_log import log_submission
from clients.globus.reporting import as_exit_status
from clients.jobs.bulk_submitter import Dispatch, Order, Ticket
from clients.jobs.https_job import status_in
from clients.results import pending
from clients.terminal.command import complain, interrupt_on_sigterm
from clients.transport.user import User
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.states import State
from gramway._cli.fetch_commands import fetcher
from gramway._cli.naming import print_json, site_for
from gramway._cli.submit_commands import (
    check_no_flags,
    conclude,
    extra_relations,
    is_unplaced,
    somewhere,
)
from rsl.source import Source
from rsl.tree import Request


def orders_in(
    source: Source, cluster: int, *, checks_files: bool = True, more: tuple[Request, ...] = ()
) -> list[Order]:
    setting = Setting(folder=Path.cwd(), cluster=cluster, file=source.name, before={}, after={})
    if not (
        orders := list(
            orders_of(
                read_statements(source), setting, complain, checks_files=checks_files, more=more
            )
        )
    ):
        raise GramError(
            Code.EMPTY_REQUEST, f"{source.name} queues no job; check its queue statement"
        )
    return orders


def _orders(given: Namespace, source: Source) -> list[Order]:
    check_no_flags(
        Namespace(**vars(given) | {"relations": ""}),
        "a submit file",
        "put what they say in it, or use -x",
    )
    return orders_in(source, pending.next_cluster(), more=tuple(extra_relations(given)))


def submit(given: Namespace, source: Source) -> int:
    orders, failure = _orders(given, source), 0
    with _dispatch(given, User.from_environment(), None, stays=False) as dispatch:
        taken = []
        for ticket in dispatch.send(list(map(dispatch.plan, orders))):
            failure = _admit(ticket) or failure
            if ticket.job:
                dispatch.watch(ticket)
                taken.append(ticket)
                if not given.json:
                    print(ticket.job.contact)
        for ticket in _as_they_reach(
            dispatch, taken, lambda state: state not in (State.UNSUBMITTED, State.STAGE_IN)
        ):
            if ticket.job and ticket.job.facts["error_code"]:
                failure = conclude(status_in(ticket.job.facts), f"job {ticket.label}") or failure
    if given.json:
        print_json([each.job.facts for each in taken if each.job])
    return failure


def run(given: Namespace, source: Source) -> int:
    orders = _orders(given, source)
    interrupt_on_sigterm()
    may_be_private = not any(each.site for each in orders)
    with (
        fetcher(is_private=may_be_private and is_unplaced(given)) as results,
        somewhere(given, may_be_private=may_be_private) as (user, usual),
        _dispatch(given, user, usual, stays=True) as dispatch,
    ):
        tickets = list(map(dispatch.plan, orders))
        statuses = dict.fromkeys(tickets, 0)
        try:
            for ticket in dispatch.send(tickets):
                statuses[ticket] = _admit(ticket)
                if ticket.job:
                    results.leftovers.expect(ticket.job)
                    dispatch.watch(ticket)
            for ticket in _as_they_reach(dispatch, tickets, lambda state: state.is_final):
                assert ticket.job
                status = conclude(status_in(ticket.job.facts), whose := f"job {ticket.label}")
                failure = results.fetch_if_done(ticket.job, whose)
                statuses[ticket] = status or failure
        except KeyboardInterrupt:
            for job in (each.job for each in tickets[::-1] if each.job):
                with suppress(GramError):
                    if not State[job.facts["state"]].is_final:
                        job.cancel()
            raise
    return next(filter(None, statuses.values()), 0)


def _dispatch(
    given: Namespace, user: User, usual: ServiceContact | None, *, stays: bool
) -> Dispatch:
    return Dispatch(
        user,
        lambda order: site_for(given, usual, order.site),
        complain,
        explains=given.explain,
        stays=stays,
    )


def _admit(ticket: Ticket) -> int:
    if ticket.job and ticket.outputs:
        pending.remember(ticket.job.contact, ticket.outputs)
        log_submission(ticket.outputs, ticket.job)
    if not ticket.error:
        return 0
    complain(f"gramway: job {ticket.label}: {ticket.error}")
    return 0 if ticket.error.code == Code.DRY_RUN else as_exit_status(ticket.error.code)


def _as_they_reach(
    dispatch: Dispatch, tickets: Iterable[Ticket], has_reached: Callable[[State], bool]
) -> Iterator[Ticket]:
    changed = [each for each in tickets if each.job]
    left, reached = set(changed), deque[Ticket]()
    while True:
        for ticket in changed:
            if ticket.job and has_reached(State[ticket.job.facts["state"]]):
                left.remove(ticket)
                dispatch.leave(ticket)
                reached.append(ticket)
        # A result must not replace an input that another job has yet to get.
        while reached and not dispatch.is_reading_files:
            yield reached.popleft()
        if not left:
            return
        changed = [news] if isinstance(news := dispatch.next_news(), Ticket) else []
