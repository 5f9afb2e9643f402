"""A call under another account, for the admin's commands, which may run as root."""

import logging
import multiprocessing
import pwd
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import become_job_account

T = TypeVar("T")


def run_as(entry: pwd.struct_passwd | None, function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a child process, under the given account if there is one.

    The child exits after that call, even if this process is killed, unlike a pool's worker.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def call() -> None:
        logging.disable()  # Every error that would be logged is also raised.
        receiver.close()
        try:
            if entry:
                become_job_account(entry)
            outcome: object = function(*arguments)
        except Exception as error:  # noqa: BLE001 - the parent raises it again
            outcome = error
        with suppress(BrokenPipeError):
            sender.send(outcome)

    with receiver:
        with sender:
            (child := multiprocessing.get_context("fork").Process(target=call)).start()
        try:
            outcome: T | Exception = receiver.recv()
        except EOFError:
            outcome = SiteError("a process of this command was killed; run the command again")
    child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
