"""`gramway submit` and `run` with an HTCondor submit file."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clients import expected, requests
from clients.api_job import status_in
from clients.commands.frame import complain, interrupt_on_sigterm
from clients.commands.reporting import as_exit_status
from clients.condor.statements import Setting, read_statements
from clients.condor.submit_file import orders_of
from clients.condor.user_log import log_submission
from clients.dispatch import Dispatch, Order, Ticket
from clients.homecoming import let_go
from clients.user import User
from gram.contacts import ServiceContact
from gram.errors import Code, GramError
from gram.states import State
from gramway._naming import print_json, site_for
from gramway._submit_commands import check_no_flags, conclude, extra_relations, somewhere
from gramway._wait_command import bring_home
from rsl.source import Source
from rsl.tree import Boolean


def orders_in(source: Source, cluster: int, *, checks_files: bool = True) -> list[Order]:
    setting = Setting(folder=Path.cwd(), cluster=cluster, file=source.name, before={}, after={})
    if not (
        orders := list(
            orders_of(read_statements(source), setting, complain, checks_files=checks_files)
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
    more = extra_relations(given)
    return [
        replace(
            each,
            wanted=replace(
                each.wanted, request=requests.as_one_job(Boolean("&", (each.wanted.request, *more)))
            ),
        )
        for each in orders_in(source, expected.next_cluster())
    ]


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
    with (
        somewhere(given, may_be_private=not any(each.site for each in orders)) as (user, usual),
        _dispatch(given, user, usual, stays=True) as dispatch,
    ):
        tickets = list(map(dispatch.plan, orders))
        statuses = dict.fromkeys(tickets, 0)
        try:
            for ticket in dispatch.send(tickets):
                statuses[ticket] = _admit(ticket)
                if ticket.job:
                    dispatch.watch(ticket)
            for ticket in _as_they_reach(dispatch, tickets, lambda state: state.is_final):
                statuses[ticket] = _bring_home(ticket)
        except KeyboardInterrupt:
            for job in (each.job for each in tickets[::-1] if each.job):
                with suppress(GramError):
                    job.cancel()
                    expected.forget(job.contact)
                    let_go(job)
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
    if ticket.job and ticket.homecoming:
        expected.expect(ticket.job.contact, vars(ticket.homecoming))
        log_submission(ticket.homecoming, ticket.job)
    if not ticket.error:
        return 0
    complain(f"gramway: job {ticket.label}: {ticket.error}")
    return 0 if ticket.error.code == Code.DRY_RUN else as_exit_status(ticket.error.code)


def _as_they_reach(
    dispatch: Dispatch, tickets: Iterable[Ticket], has_reached: Callable[[State], bool]
) -> Iterator[Ticket]:
    changed = [each for each in tickets if each.job]
    left = set(changed)
    while True:
        for ticket in changed:
            if ticket.job and has_reached(State[ticket.job.facts["state"]]):
                left.remove(ticket)
                dispatch.leave(ticket)
                yield ticket
        if not left:
            return
        changed = [news] if isinstance(news := dispatch.next_news(), Ticket) else []


def _bring_home(ticket: Ticket) -> int:
    assert ticket.job
    status = conclude(status_in(ticket.job.facts), f"job {ticket.label}")
    missing = bring_home(ticket.job, lambda text: complain(f"gramway: {text}"))
    return status or missing
