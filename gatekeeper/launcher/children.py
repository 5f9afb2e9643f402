"""The children that the launcher forks: job managers, and checks of an account."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from common import linux
from gatekeeper.config.settings import Settings
from gatekeeper.launcher.accounts import (
    EXPIRED,
    Account,
    become_job_account,
    has_expired,
    job_account,
)
from gatekeeper.launcher.protocol import OK
from gatekeeper.logs import log_to_stderr
from jobmanager import process as manager_process

log = logging.getLogger(__name__)

LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Main = Callable[[Settings, str, socket.socket], None]


def fork(main: Main, settings: Settings, account: str, connection: int) -> None:
    """Run `main` in a child that is connected to the gatekeeper. The child starts as root."""
    # Until the child has reset its handlers, a signal to it would be taken for one to the launcher.
    signal.pthread_sigmask(signal.SIG_BLOCK, LAUNCHER_SIGNALS)
    try:
        if os.fork() == 0:
            try:
                _detach_from_launcher(connection)
                log_to_stderr(settings.log_format)
                main(settings, account, socket.socket(fileno=3))
            except Exception:
                log.exception("a job manager for %s has crashed", account)
            finally:
                os._exit(0)
    except OSError as error:
        log.error("cannot fork a job manager: %s", error.strerror)
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHER_SIGNALS)


def run_manager(settings: Settings, account: str, connection: socket.socket) -> None:
    """Give up root for the job's account, on a shared site, and then run a job manager."""
    if settings.shared:
        become_job_account(job_account(account, settings.lowest_uid))
        os.umask(0o077)
    manager_process.main(connection)


def report_expiry(_: Settings, account: str, connection: socket.socket) -> None:
    """Tell the gatekeeper whether an account has expired. This child stays root.

    It is a child because the user database may be slow, and holds password hashes.
    """
    with suppress(ConnectionError):
        connection.send(EXPIRED.encode() if has_expired(account) else OK)


def run_as_account(
    work: Callable[[Account, Settings], None],
    settings: Settings,
    name: str,
    connection: socket.socket,
) -> None:
    """Give up root for an account, do some work, and tell the gatekeeper of any error."""
    become_job_account(entry := job_account(name, settings.lowest_uid))
    try:
        work(Account(name, Path(entry.pw_dir)), settings)
        reply = OK
    except (ValueError, OSError) as error:
        reply = str(error)[:1000].encode(errors="replace")
    with suppress(ConnectionError):
        connection.send(reply)


def _detach_from_launcher(connection: int) -> None:
    """Close all but the connection (descriptor 3) and the log (descriptor 4), and reset signals.

    Programs that a manager starts inherit neither descriptor. The log may be root's terminal.
    """
    signal.set_wakeup_fd(-1)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    os.dup2(connection, 3, inheritable=False)
    os.dup2(2, 4, inheritable=False)
    os.dup2(0, 2)
    os.closerange(5, os.sysconf("SC_OPEN_MAX"))
    sys.stderr = open(4, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.setsid()
    os.chdir("/")
    # Jobs would inherit any signal that is ignored here. Python restores the first two itself.
    unchangeable = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGKILL, signal.SIGSTOP}
    for number in set(signal.Signals) - unchangeable:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    linux.set_process_name("gramway-manager")
