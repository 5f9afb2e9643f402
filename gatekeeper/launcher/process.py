"""The launcher: the process that `gramway serve` becomes.

Runs as:    root on a shared site, and otherwise whoever serves it.
Owns:       the site's lock, and the settings in force. It has no reactor, threads, network or keys.
Does:       start the gatekeeper, start it again when it dies, and fork job managers for it.
If killed:  the gatekeeper and the managers exit, and jobs run on.

It never sees RSL, a certificate or a user's file, so what it forks inherits no secret.
All that the gatekeeper may ask of it is in `_obey`.
"""

import gc
import logging
import os
import pwd
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from adapters.descriptors import readable
from common import linux
from gatekeeper.config import served, settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions
from gatekeeper.launcher.accounts import EXPIRED, become, has_expired, job_account, own_account
from gatekeeper.launcher.protocol import (
    CHECK_EXPIRY,
    FORK_MANAGER,
    MAX_MESSAGE_BYTES,
    OK,
    OPEN,
    OPENABLE,
    READY,
    RELOAD,
)
from gatekeeper.logs import log_to_stderr
from gsi.gridmap import GridMap
from jobmanager import process as manager_process

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_RESTART_PAUSE_SECONDS = 1.0
_STOP_SECONDS = 10.0
CLEAN_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LC_CTYPE": "C.UTF-8"}

_Work = Callable[[str, socket.socket], None]  # of a child, given an account and its connection


def serve(folder: Path, lifeline: int | None = None) -> int:
    """Serve until SIGTERM or SIGINT comes, or `lifeline` turns readable. Return the exit status."""
    settings, keeper = _checked(folder)
    permissions.check_state_is_kept(settings)
    permissions.make_state_folder(settings, keeper)
    served.claim(settings.folder)
    return _Launcher(settings, keeper, lifeline).run()


def _checked(folder: Path) -> tuple[Settings, pwd.struct_passwd | None]:
    settings = settings_file.load(folder)
    manager_process.preload(settings.services.values())  # first, so that what it imports is checked too
    return settings, permissions.check(settings)


class _Launcher:
    def __init__(
        self, settings: Settings, keeper: pwd.struct_passwd | None, lifeline: int | None
    ) -> None:
        self._keeper = keeper
        self._take_up(settings)
        self._fallback: Settings | None = None  # until new settings have been served
        # One that is unmapped later keeps its place, so that its jobs can be seen to their end.
        self._accounts = set() if settings.shared else {own_account().name}
        self._is_ready = self._is_reloading = False
        self._signals, wakeup = linux.nonblocking_pipe()
        self._lifeline = [] if lifeline is None else [lifeline]
        signal.set_wakeup_fd(wakeup)
        for number in _SIGNALS:
            if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as after &
                signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps; sockets tell of deaths

    def _take_up(self, settings: Settings) -> None:
        """A gatekeeper that starts while the admin is editing must not read those files."""
        served.save(settings)
        log_to_stderr(settings.log_format)
        self._settings = settings
        self._gridmap = GridMap(settings.grid_mapfile, read=lambda path: self._safe(path).read_bytes())

    def run(self) -> int:
        control = self._start_gatekeeper()
        gc.freeze()  # so that no child's collector touches, and thereby copies, our pages
        has_served = False
        while self._attend(control):
            if not (has_served := has_served or self._is_ready):
                return 1  # it has said why
            pause = 0 if self._is_ready or self._fallback else _RESTART_PAUSE_SECONDS
            if self._fallback and not self._is_ready:
                self._take_up(self._fallback)
                self._fallback = None
                log.error("the new settings could not be served; going back to the old ones")
            elif not self._is_reloading:
                log.error("the gatekeeper has died; starting another")
            if self._is_told_to_stop([], pause):
                break
            control = self._start_gatekeeper()
        log.info("stopped; jobs run on")
        return 0

    def _start_gatekeeper(self) -> socket.socket:
        ours, theirs = linux.packet_socket_pair()
        with theirs:
            subprocess.Popen(
                [sys.executable, "-P", "-m", "gatekeeper", str(self._settings.folder)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                umask=0o077,
                start_new_session=True,  # Ctrl-C is for us, and we stop it in good order
                cwd="/" if self._keeper else None,
                env=CLEAN_ENVIRONMENT if self._keeper else None,
                preexec_fn=partial(become, self._keeper) if self._keeper else None,
            )
        self._is_ready = self._is_reloading = False
        return ours

    def _attend(self, control: socket.socket) -> bool:
        """Returns whether another gatekeeper is due, as opposed to our being told to stop."""
        with control:
            while not self._is_told_to_stop([control.fileno()]):
                if not self._receive(control, obey=True):
                    return True
                if self._is_reloading:
                    break
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            control.settimeout(_STOP_SECONDS)
            while self._receive(control, obey=False):
                pass
            return self._is_reloading

    def _is_told_to_stop(self, others: list[int], seconds: float | None = None) -> bool:
        """Wait for an order to stop, or for `others` to be readable. SIGHUP starts a reload."""
        while self._signals in (
            ready := readable([*others, self._signals, *self._lifeline], seconds)
        ):
            if set(os.read(self._signals, 64)) != {signal.SIGHUP}:
                return True
            self._start_reload()
        return any(each in ready for each in self._lifeline)

    def _start_reload(self) -> None:
        """Another process tries the new settings first, since that means reading the host's key."""
        module = "gatekeeper.admin.reload"
        command = [
            sys.executable,
            "-P",
            "-m",
            module,
            str(self._settings.folder),
            self._settings.log_format,
        ]
        try:
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        except OSError as error:
            log.error("cannot start a reload: %s", error.strerror)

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
            self._is_ready, self._fallback = True, None
            with suppress(OSError):
                served.save(self._settings)  # which now notes that there is a store
            with suppress(OSError):
                os.write(sys.stdout.fileno(), f"ready {self._settings.contact}\n".encode())
        elif verb == FORK_MANAGER and descriptors and self._is_mapped(argument):
            self._fork(self._run_manager, argument, descriptors[0])
        elif verb == CHECK_EXPIRY and descriptors and self._is_mapped(argument):
            self._fork(_answer_expiry, argument, descriptors[0])
        elif verb == OPEN and descriptors and argument in OPENABLE:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptors[0])) as answer:
                self._pass_on(getattr(self._settings, argument), answer)
        elif verb == RELOAD and descriptors:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptors[0])) as answer:
                answer.setblocking(False)
                answer.send(self._reload()[:MAX_MESSAGE_BYTES])
        else:
            log.error("the launcher refused the gatekeeper's request %r", message)

    def _reload(self) -> bytes:
        """Settings that are unusable leave the old gatekeeper at work."""
        old = self._settings
        try:
            settings, _ = _checked(old.folder)
            permissions.check_change(old, settings)
            self._take_up(settings)
        except (SiteError, OSError) as error:
            log.error("keeping the old settings: %s", error)
            return os.fsencode(str(error))
        log.info("taking up new settings")
        self._is_reloading, self._fallback = True, old
        return OK

    def _is_mapped(self, account: str) -> bool:
        if self._settings.shared and account not in self._accounts:
            with suppress(OSError, SiteError):
                self._accounts |= self._gridmap.all_accounts().keys() & {account}
        return account in self._accounts

    def _safe(self, path: Path) -> Path:
        if self._settings.shared:
            permissions.check_only_root_writes(path)
        return path

    def _pass_on(self, path: Path, answer: socket.socket) -> None:
        """The file is opened, and never read."""
        answer.setblocking(False)
        try:
            file = self._safe(path).open("rb")
        except OSError as error:
            answer.send(os.fsencode(f"cannot read {path}: {error.strerror}; restore it"))
        except SiteError as error:
            answer.send(os.fsencode(str(error)))
        else:
            with file:
                socket.send_fds(answer, [OK], [file.fileno()])

    def _fork(self, work: _Work, account: str, connection: int) -> None:
        # Until the child has its own handlers, a signal to it would pass for one to us.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            if os.fork() == 0:
                self._run_child(work, account, connection)
        except OSError as error:
            log.error("cannot fork a job manager: %s", error.strerror)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _run_child(self, work: _Work, account: str, connection: int) -> NoReturn:
        try:
            _leave_launcher_behind(connection)
            log_to_stderr(self._settings.log_format)
            work(account, socket.socket(fileno=3))
        except Exception:
            log.exception("a job manager for %s has crashed", account)
        finally:
            os._exit(0)

    def _run_manager(self, account: str, connection: socket.socket) -> None:
        if self._settings.shared:
            become(job_account(account, self._settings.lowest_uid))
            os.environ.clear()
            os.environ.update(CLEAN_ENVIRONMENT)
            os.umask(0o077)
        manager_process.main(connection)


def _answer_expiry(account: str, connection: socket.socket) -> None:
    """This runs in a child, since the user database may be slow and holds password hashes."""
    with suppress(ConnectionError):
        connection.send(EXPIRED.encode() if has_expired(account) else OK)


def _leave_launcher_behind(connection: int) -> None:
    """Keep only the connection, as descriptor 3, and the log, as descriptor 4.

    No program that a manager starts inherits either. The log may be root's terminal.
    """
    signal.set_wakeup_fd(-1)
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    os.dup2(connection, 3, inheritable=False)
    os.dup2(2, 4, inheritable=False)
    os.dup2(0, 2)
    os.closerange(5, os.sysconf("SC_OPEN_MAX"))
    sys.stderr = open(4, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    os.setsid()
    os.chdir("/")
    # Jobs would inherit whatever is ignored here. Python restores the first two itself.
    unchangeable = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGKILL, signal.SIGSTOP}
    for number in set(signal.Signals) - unchangeable:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    linux.set_process_name("gramway-manager")
