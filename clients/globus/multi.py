"""Running a multi-request for a command, and reporting on each subjob."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from clients.broker.placement import with_places
from clients.coallocation.coallocator import Coallocator
from clients.coallocation.subjob import OUTPUT_UNREAD, SharedState, SubjobDriver, SubjobPhase
from clients.globus.reporting import as_exit_status
from clients.jobs import requests
from clients.jobs.file_grants import Files
from clients.jobs.submission import Plan, Until
from clients.terminal.command import print_error, program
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
    """The options with which a command runs a multi-request."""

    site: ServiceContact | None = None  # the site for subjobs that name none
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
            prefix=f"{label}: " if self.labels_output else "",
            dry_run=self.dry_run,
            full_proxy=self.full_proxy,
        )


def coallocate(user: User, request: Request, options: Manner, source: SourceText) -> Coallocator:
    """Run a request until it ends or, in batch mode, until its release. Raises `GramError`."""
    multi = split(request)
    if not options.site:
        multi = with_places(user, multi, print_error if options.explains else None)
    dry_run = options.dry_run or multi.whole.flag("dry_run")
    options = replace(options, dry_run=dry_run)
    shared = SharedState(
        user, multi.timing, options.plan_for, options.site, stays=not options.is_batch
    )
    group = Coallocator(shared, multi)
    shared.on_retry = _print_retry
    if not options.is_quiet and not dry_run:
        shared.on_change = partial(_print_phase, group)
    try:
        with _interrupting_on(options.cancel_on):
            group.start()
            group.release()
            if options.is_batch and not group.failure:
                group.await_staging()
                group.detach()
            elif not options.is_batch:
                group.await_outcome()
    except KeyboardInterrupt:
        if not options.cancel_on and group.is_released:
            raise
        group.abort()
    if group.failure:
        _await_cancels(group)
    for subjob in group.members:
        _print_failure(subjob, source)
    if group.failure:
        print_error(f"{program()}: the request failed, because {format_urls(group.failure.reason)}")
    return group


def _print_phase(group: Coallocator, subjob: SubjobDriver) -> None:
    try:
        print(printable(f"{subjob.terms.label}: {subjob.phase}"))
    except OSError:  # The reader has gone, as in `| head`.
        group.abort(OUTPUT_UNREAD)


def _print_retry(subjob: SubjobDriver, failure: SubjobFailure) -> None:
    with suppress(OSError):
        reason = format_urls(failure.reason)
        print_error(f"{subjob.terms.label}: trying its next alternative, because {reason}")


def _await_cancels(group: Coallocator) -> None:
    if not group.await_end(_SILENT_SECONDS):
        for subjob in group.members:
            if subjob.job and not subjob.is_settled:
                label, contact = subjob.terms.label, subjob.job.contact
                print_error(f"{label}: still cancelling {contact}; Ctrl-C stops waiting")
        group.await_end()


@contextmanager
def _interrupting_on(signals: Sequence[signal.Signals]) -> Iterator[None]:
    """Have each of these signals raise `KeyboardInterrupt`, unless the process ignores it."""
    numbers = (number for number in signals if signal.getsignal(number) != signal.SIG_IGN)
    old_handlers = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def _print_failure(subjob: SubjobDriver, source: SourceText) -> None:
    label, status, error = subjob.terms.label, subjob.status, subjob.error
    if error and error.offset is not None and source.text:
        print_error(source.locate(GramError(error.code, f"{label}: {error}"), error.offset))
    elif error and subjob.dropped and subjob.job:
        print_error(f"{label}: {error}")
    elif subjob.phase is SubjobPhase.FAILED:
        print_error(f"{label}: failed, because {format_urls(status.reason)}")
    elif status.exit_code:
        print_error(f"{label}: exited with {status.exit_code}")


def run_multi(user: User, request: Request, options: Manner, source: SourceText) -> int:
    return conclude_multi(coallocate(user, request, options, source), options)


def conclude_multi(
    group: Coallocator, options: Manner, show: Callable[[object], None] = print
) -> int:
    """Return the exit status. In batch mode, first print the contact of each started subjob."""
    if options.is_batch and not group.failure:
        for subjob in group.members:
            if subjob.job and subjob.phase is not SubjobPhase.FAILED:
                show(subjob.job.contact)
        return 0
    return as_exit_status(group.exit_status) if group.exit_status else 0
