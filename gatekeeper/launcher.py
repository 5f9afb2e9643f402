"""The launcher: the process that `gramway serve` becomes.

Runs as:    whoever serves the site.
Owns:       the site's lock. It has no reactor, no threads, no network and no keys.
Does:       start the gatekeeper, start it again when it dies, and fork job managers for it.
If killed:  the gatekeeper and the managers exit, and jobs run on.

It never sees RSL, a certificate or a user's file, so what it forks inherits no secret.
All that the gatekeeper may say to it is in `_obey`.
"""

import fcntl
import gc
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gatekeeper import settings
from gatekeeper.accounts import own_account
from gatekeeper.errors import SiteError
from gatekeeper.launcher_protocol import FORK_MANAGER, MAX_MESSAGE_BYTES, READY
from gatekeeper.logs import log_to_stderr
from jobmanager import process

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_RESTART_PAUSE_SECONDS = 1.0
_STOP_SECONDS = 10.0


def serve(folder: Path, lifeline: int | None = None) -> int:
    """Serve until a signal comes or `lifeline` turns readable. Returns the exit status."""
    site = settings.load(folder)
    if site.folder.stat().st_mode & 0o077:
        raise SiteError(f"other accounts can get at the site's keys; run chmod 700 {site.folder}")
    log_to_stderr()
    site.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (site.state_folder / "launcher.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SiteError(f"{folder} is being served already; stop that first") from None
        return _Launcher(site, lifeline).run()


class _Launcher:
    def __init__(self, site: settings.Settings, lifeline: int | None) -> None:
        self._site = site
        self._account = own_account()
        self._is_ready = False
        signalled, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stoppers = [signalled] if lifeline is None else [signalled, lifeline]
        signal.set_wakeup_fd(wakeup)
        for number in _STOP_SIGNALS:
            if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps; sockets tell of deaths

    def run(self) -> int:
        control = self._start_gatekeeper()
        process.preload()
        gc.freeze()  # so that no child's collector touches, and thereby copies, our pages
        has_served = False
        while self._attend(control):
            if not (has_served := has_served or self._is_ready):
                return 1  # it has said why
            log.error("the gatekeeper has died; starting another")
            pause = 0 if self._is_ready else _RESTART_PAUSE_SECONDS
            if select.select(self._stoppers, [], [], pause)[0]:
                break
            control = self._start_gatekeeper()
        return 0

    def _start_gatekeeper(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            subprocess.Popen(
                [sys.executable, "-P", "-m", "gatekeeper", str(self._site.folder)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                umask=0o077,
                start_new_session=True,  # Ctrl-C is for us, and we stop it in good order
            )
        self._is_ready = False
        return ours

    def _attend(self, control: socket.socket) -> bool:
        """Returns whether the gatekeeper died, as opposed to our being told to stop."""
        with control:
            while select.select([control.fileno(), *self._stoppers], [], [])[0] == [
                control.fileno()
            ]:
                if not self._receive(control, obey=True):
                    return True
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            control.settimeout(_STOP_SECONDS)
            while self._receive(control, obey=False):
                pass
            return False

    def _receive(self, control: socket.socket, *, obey: bool) -> bool:
        try:
            message, descriptors, _, _ = socket.recv_fds(control, MAX_MESSAGE_BYTES, 1)
        except OSError:
            return False
        if message and obey:
            self._obey(message, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(message)

    def _obey(self, message: bytes, descriptors: list[int]) -> None:
        verb, _, argument = message.decode(errors="replace").partition(" ")
        if verb == READY:
            self._is_ready = True
            with suppress(OSError):
                os.write(sys.stdout.fileno(), f"ready {argument}\n".encode())
        elif verb == FORK_MANAGER and descriptors and argument == self._account.name:
            self._fork_manager(descriptors[0])
        else:
            log.error("the launcher refused the gatekeeper's request %r", message)

    def _fork_manager(self, connection: int) -> None:
        # Until the child has its own handlers, a signal to it would pass for one to us.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            if os.fork() == 0:
                _become_manager(connection)
        except OSError as error:
            log.error("cannot fork a job manager: %s", error.strerror)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _become_manager(connection: int) -> NoReturn:
    try:
        os.setsid()
        os.chdir("/")
        signal.set_wakeup_fd(-1)
        # Jobs would inherit whatever is ignored here.
        for number in (*_STOP_SIGNALS, signal.SIGQUIT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        os.dup2(connection, 3, inheritable=False)
        os.closerange(4, os.sysconf("SC_OPEN_MAX"))
        with suppress(OSError):
            Path("/proc/self/comm").write_text("gramway-manager")
        process.main(socket.socket(fileno=3))
    except Exception:
        log.exception("a job manager has crashed")
    finally:
        os._exit(0)


if __name__ == "__main__":  # a private site, which lives until its standard input closes
    sys.exit(serve(Path(sys.argv[1]), lifeline=sys.stdin.fileno()))
