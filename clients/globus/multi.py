"""Running a multi-request for a command, and reporting on each subjob."""

import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from clients.broker.placement import with_places
from clients.coallocation.coallocator import Coallocator
from clients.coallocation.subjob import OUTPUT_UNREAD, SharedState, SubjobDriver, SubjobPhase
from clients.jobs.submission import RunOptions, catching_signals
from clients.terminal.command import print_error, program
from clients.terminal.exit_status import as_exit_status
from clients.transport.user import User
from duroc.barrier import SubjobFailure
from duroc.request import split
from gass.relay import format_urls
from gram.errors import GramError
from rsl.errors import printable
from rsl.source import SourceText
from rsl.tree import Request

_SILENT_SECONDS = 3.0


def coallocate(
    user: User, request: Request, options: RunOptions, source: SourceText
) -> Coallocator:
    """Run a request until it ends or, in batch mode, until its release. Raises `GramError`."""
    multi = split(request)
    if not options.site:
        multi = with_places(user, multi, print_error if options.explains else None)
    options = options._replace(dry_run=options.dry_run or multi.whole.flag("dry_run"))
    shared = SharedState(
        user, multi.timing, options.plan_for, options.site, stays=not options.is_batch
    )
    group = Coallocator(shared, multi)
    shared.on_retry = _print_retry
    if not options.is_quiet and not options.dry_run:
        shared.on_change = partial(_print_phase, group)
    try:
        with catching_signals(options.cancel_on, signal.default_int_handler):
            group.start()
            group.release()
            if not options.is_batch:
                group.await_outcome()
            elif not group.failure:
                group.detach_when_staged()
    except KeyboardInterrupt:
        if not options.cancel_on and group.is_released:
            raise
        group.abort()
    if group.failure:
        _await_cancels(group)
    for subjob in group.subjobs:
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
        for subjob in group.subjobs:
            if subjob.job and not subjob.is_settled:
                notice = f"still cancelling {subjob.job.contact}; Ctrl-C stops waiting"
                print_error(f"{subjob.terms.label}: {notice}")
        group.await_end()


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


def run_multi(user: User, request: Request, options: RunOptions, source: SourceText) -> int:
    return conclude_multi(coallocate(user, request, options, source), options)


def conclude_multi(
    group: Coallocator, options: RunOptions, show: Callable[[object], None] = print
) -> int:
    """Return the exit status. In batch mode, first print the contact of each started subjob."""
    if options.is_batch and not group.failure:
        for subjob in group.subjobs:
            if subjob.job and subjob.phase is not SubjobPhase.FAILED:
                show(subjob.job.contact)
        return 0
    return as_exit_status(group.exit_status) if group.exit_status else 0
