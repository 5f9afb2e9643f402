"""The job manager process.

Started by: the launcher, with a fork and no exec, when the gatekeeper asks.
Runs as:    the job's account.
Owns:       the job's folder, for as long as it holds the lock there.
If killed:  the job runs on, and the gatekeeper asks for another manager.

When there is nothing to do but wait, it gives the job back. If that job has left nothing in it,
it then offers to take another of the same owner's. It exits when the gatekeeper's socket closes.
"""

import importlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from adapters.errors import Unavailable
from adapters.service import Service
from adapters.tags import tag_of
from common import linux
from gram.errors import Code, GramError
from jobmanager.link import Leave, Link, Resting
from jobmanager.manager import Manager
from jobmanager.model.copying import replace
from jobmanager.model.protocol import Outcome, Task
from jobmanager.runners.scheduler import refusal_as_failure
from jobmanager.tasks import kept_output, live_files, messages
from jobmanager.tasks.cache import tend_cache
from jobmanager.tasks.live_input import take_input
from jobmanager.tasks.output import send_output
from jobmanager.tasks.poll import survey
from jobmanager.tasks.progress import sweep
from jobmanager.tasks.results import send_results
from jobmanager.tasks.service_info import describe_service
from jobmanager.workspace.checks import check_dry_run
from jobmanager.workspace.file_watcher import Growth
from jobmanager.workspace.layout import Workspace
from rsl.parser import parse


def preload(services: Iterable[Service]) -> None:
    """Do once, before any fork, what each manager would otherwise do for itself."""
    parse("&(executable=/bin/true)")
    "localhost".encode("idna")
    if any(service.ssh for service in services):
        importlib.import_module("jobmanager.workspace.sftp_disk")


def main(connection: socket.socket) -> None:
    with suppress(Leave):
        link = Link(connection)
        if link.assignment.task in _SURVEYS:
            _SURVEYS[link.assignment.task](link, **link.assignment.options)
        elif link.assignment.task is Task.MANAGE:
            _manage(link)
        else:
            _run_errand(link)
            link.await_hang_up()


def _manage(link: Link) -> NoReturn:
    while True:
        try:
            Manager(link, Workspace(link.assignment)).run()
        except Resting as resting:
            rest, watched = resting.rest, resting.watched
        is_free = _holds_only(link.fileno(), watched, Growth.shared and Growth.shared.fileno())
        link.send(replace(rest, is_free=is_free), watched)
        if not is_free:
            raise Leave
        if watched is not None:
            os.close(watched)
        with _reaping():
            link.await_assignment()


def _holds_only(*descriptors: object) -> bool:
    """A transfer that was given up, say, may have left a thread or a connection."""
    expected = 4 + sum(each is not None for each in descriptors)  # the three streams and the log
    with suppress(OSError):
        return threading.active_count() == 1 and linux.count_descriptors() == expected
    return False


@contextmanager
def _reaping() -> Iterator[None]:
    """Job scripts are our children, and nobody wants their exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    yield
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _run_errand(link: Link) -> None:
    assignment = link.assignment
    try:
        if assignment.task is Task.CACHE:
            tend_cache(link, **assignment.options)
        elif assignment.task is Task.DESCRIBE:
            describe_service(link)
        else:
            _ERRANDS[assignment.task](link, Workspace(assignment), **assignment.options)
    except GramError as error:
        link.refuse(error)
    except (Unavailable, OSError) as error:
        link.refuse(GramError(Code.NOT_NOW, f"the site cannot do that just now: {error}"))


def _dry_run(link: Link, space: Workspace) -> None:
    check_dry_run(space)
    if space.assignment.job.is_batch:
        with refusal_as_failure(scheduler := space.host.scheduler):
            scheduler.dry_run(
                scheduler.job(space.description, space.there, tag_of(space.job_id, 1))
            )
    link.send(Outcome())


_SURVEYS: dict[Task, Callable[..., None]] = {
    Task.POLL: survey,
    Task.PROGRESS: sweep,
    Task.OUTPUT_SIZES: kept_output.measure,
}
_ERRANDS: dict[Task, Callable[..., None]] = {
    Task.CHECK: _dry_run,
    Task.OUTPUT: send_output,
    Task.READ: live_files.read_file,
    Task.LIST: live_files.list_folder,
    Task.RESULTS: send_results,
    Task.WRITE: live_files.write_file,
    Task.INPUT: take_input,
    Task.COLLECT: messages.collect,
    Task.DELIVER: messages.deliver,
}
