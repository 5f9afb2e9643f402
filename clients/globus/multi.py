"""Running a multi-request for a command, and saying how each subjob fares."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from clients.broker.placement import with_places
from clients.coallocation.coallocator import Coallocator
from clients.coallocation.subjob import UNREAD, Common, Member, Phase
from clients.globus.reporting import as_exit_status
from clients.jobs import requests
from clients.jobs.file_grants import Files
from clients.jobs.submission import Plan, Until
from clients.terminal.command import print_error, program
from clients.transport.index import has_index
from clients.transport.user import User
from duroc.barrier import SubjobFailure
from duroc.request import split
from gass.relay import format_urls
from gram.contacts import ServiceContact
from gram.errors import GramError
from rsl.errors import printable
from rsl.source import SourceText
from rsl.tree import Boolean, Request

_SILENT_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Manner:
    site: ServiceContact | None = None  # for subjobs that name none
    is_batch: bool = False
    files: Files = Files.NAMED
    shows_output: bool = True
    labels_output: bool = False
    is_quiet: bool = True
    explains: bool = False
    dry_run: bool = False
    full_proxy: bool = False
    cancel_on: Sequence[signal.Signals] = (signal.SIGINT,)

    def plan_for(self, contact: ServiceContact, request: Boolean, label: str) -> Plan:
        has_console = self.shows_output and not self.is_batch
        serves = self.files is not Files.NAMED or requests.uses_gass_url(request)
        return Plan(
            contact=contact,
            request=request if has_console else requests.with_kept_streams(request),
            until=Until.STAGED_IN if self.is_batch else Until.ENDED,
            files=self.files if serves else Files.NONE,
            consoles=(sys.stdout.fileno(), sys.stderr.fileno()) if has_console else None,
            prefix=f"{label}: " * self.labels_output,
            dry_run=self.dry_run,
            full_proxy=self.full_proxy,
        )


def coallocate(user: User, request: Request, manner: Manner, source: SourceText) -> Coallocator:
    """Returns at the request's end or, in batch mode, after its release. Raises `GramError`."""
    multi = split(request)
    if has_index() and not manner.site:
        multi = with_places(user, multi, print_error if manner.explains else None)
    dry_run = manner.dry_run or multi.whole.flag("dry_run")
    manner = replace(manner, dry_run=dry_run)
    common = Common(user, multi.timing, manner.plan_for, manner.site, stays=not manner.is_batch)
    group = Coallocator(common, multi)
    common.on_detour = _tell_of_detour
    if not manner.is_quiet and not dry_run:
        common.on_change = partial(_tell_of_step, group)
    try:
        with _interrupting_on(manner.cancel_on):
            group.start()
            group.release()
            if manner.is_batch and not group.failure:
                group.await_staging()
                group.leave()
            if not manner.is_batch:
                group.await_outcome()
    except KeyboardInterrupt:
        if not manner.cancel_on and group.is_released:
            raise
        group.abort()
    if group.failure:
        _await_cancels(group)
    for member in group.members:
        _explain(member, source)
    if group.failure:
        print_error(f"{program()}: the request failed, because {format_urls(group.failure.reason)}")
    return group


def _tell_of_step(group: Coallocator, member: Member) -> None:
    try:
        print(printable(f"{member.terms.label}: {member.phase}"))
    except OSError:  # as in `| head`
        group.abort(UNREAD)


def _tell_of_detour(member: Member, why: SubjobFailure) -> None:
    with suppress(OSError):
        print_error(
            f"{member.terms.label}: trying its next alternative, because {format_urls(why.reason)}"
        )


def _await_cancels(group: Coallocator) -> None:
    if not group.await_end(_SILENT_SECONDS):
        for member in (each for each in group.members if each.job and not each.is_settled):
            contact = member.job and member.job.contact
            print_error(f"{member.terms.label}: still cancelling {contact}; Ctrl-C stops waiting")
        group.await_end()


@contextmanager
def _interrupting_on(signals: Sequence[signal.Signals]) -> Iterator[None]:
    heeded = (each for each in signals if signal.getsignal(each) != signal.SIG_IGN)
    before = {each: signal.signal(each, signal.default_int_handler) for each in heeded}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)


def _explain(member: Member, source: SourceText) -> None:
    label, subjob_status, error = member.terms.label, member.subjob_status, member.error
    if error and error.offset is not None and source.text:
        print_error(source.locate(GramError(error.code, f"{label}: {error}"), error.offset))
    elif error and member.dropped and member.job:
        print_error(f"{label}: {error}")
    elif member.phase is Phase.FAILED:
        print_error(f"{label}: failed, because {format_urls(subjob_status.reason)}")
    elif subjob_status.exit_code:
        print_error(f"{label}: exited with {subjob_status.exit_code}")


def run_multi(user: User, request: Request, manner: Manner, source: SourceText) -> int:
    return conclude_multi(coallocate(user, request, manner, source), manner)


def conclude_multi(
    group: Coallocator, manner: Manner, show: Callable[[object], None] = print
) -> int:
    """In batch mode, prints the contact of each subjob that takes part."""
    if manner.is_batch and not group.failure:
        for member in group.members:
            if member.job and member.phase is not Phase.FAILED:
                show(member.job.contact)
        return 0
    return as_exit_status(group.exit_status) if group.exit_status else 0
