"""The job manager process.

Started by: the launcher, with a fork and no exec, when the gatekeeper asks.
Runs as:    the job's account.
Owns:       the job's folder, for as long as it holds the lock there.
If killed:  the job runs on, and the gatekeeper asks for another manager.

It exits when there is nothing to do but wait, and as soon as the gatekeeper's socket closes.
"""

import socket
from contextlib import suppress

from gram.errors import GramError
from jobmanager.checks import check_dry_run
from jobmanager.link import Leave, Link
from jobmanager.manager import Manager
from jobmanager.output import send_output
from jobmanager.protocol import Outcome, Task
from jobmanager.workspace import Workspace
from rsl.parser import parse


def preload() -> None:
    """Do once, before any fork, what each manager would otherwise do for itself."""
    parse("&(executable=/bin/true)")
    "localhost".encode("idna")


def main(connection: socket.socket) -> None:
    with suppress(Leave):
        link = Link(connection)
        space = Workspace(link.assignment)
        if link.assignment.task is Task.MANAGE:
            Manager(link, space).run()
        else:
            _run_errand(link, space)


def _run_errand(link: Link, space: Workspace) -> None:
    try:
        if link.assignment.task is Task.OUTPUT:
            send_output(link, space, **link.assignment.options)
        else:
            check_dry_run(space)
            link.send(Outcome())
    except GramError as error:
        link.send(Outcome(error.code, str(error)))
