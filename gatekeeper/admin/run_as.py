"""A call under another account, for the admin's commands, which may run as root."""

import logging
import multiprocessing
import pwd
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import TypeVar

from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import become_job_account

T = TypeVar("T")


def run_as(entry: pwd.struct_passwd | None, function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a child process, under the given account if there is one."""
    context = multiprocessing.get_context("fork")
    try:
        with ProcessPoolExecutor(1, context, _start_child, (entry,)) as child:
            return child.submit(function, *arguments).result()
    except BrokenExecutor:
        raise SiteError("a process of this command was killed; run the command again") from None


def _start_child(entry: pwd.struct_passwd | None) -> None:
    logging.disable()  # Every error that would be logged is also raised.
    if entry:
        become_job_account(entry)
