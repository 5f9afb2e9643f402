"""The launcher's main loop, which `gramway serve` runs.

Started by: `gramway serve`, from systemd or a terminal. For a private site, `private_site.py`.
Runs as:    root on a shared site, and otherwise the user who serves the site.
Owns:       the site's lock, and the settings in force. It has no reactor, threads, network or keys.
Does:       starts the gatekeeper, restarts it when it dies, and starts a reload on SIGHUP.
Requests:   the gatekeeper may ask it to fork a job manager for a mapped account, to check such an
            account, to open one of four files, or to reload. See `_handle_request`.
If killed:  the gatekeeper and the managers exit, and jobs keep running.

The launcher never reads a user's request, a certificate or a user's file, so its children inherit
no secret. `__init__.py` lists the code from other folders that runs as root.
"""

import gc
import logging
import os
import pwd
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from adapters.descriptors import readable
from common import linux
from gass.access import proxy_variables
from gatekeeper.config import settings_file
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher import children, permissions, pool_accounts, protocol, served
from gatekeeper.launcher.accounts import CLEAN_ENVIRONMENT, become, own_account
from gatekeeper.logs import log_to_stderr
from gsi.gridmap import GridMap
from jobmanager import process as manager_process

log = logging.getLogger(__name__)

_RESTART_PAUSE_SECONDS = 1.0
_STOP_SECONDS = 10.0

_CHILDREN: dict[str, children.Main] = {
    protocol.FORK_MANAGER: children.run_manager,
    protocol.CHECK_EXPIRY: children.report_expiry,
    protocol.CHECK_EMPTY: partial(children.run_as_account, pool_accounts.check_empty),
    protocol.MARK_AS_LEASED: partial(children.run_as_account, pool_accounts.mark_as_leased),
}


def serve(folder: Path, stop_descriptor: int | None = None) -> int:
    """Serve a site, and return the exit status.

    The site stops on SIGTERM or SIGINT, or when `stop_descriptor` becomes readable.
    """
    settings, gatekeeper_account = _load_and_check(folder)
    permissions.check_state_is_kept(settings)
    permissions.make_state_folder(settings, gatekeeper_account)
    served.claim(settings.folder)
    return _Launcher(settings, gatekeeper_account, stop_descriptor).run()


def _load_and_check(folder: Path) -> tuple[Settings, pwd.struct_passwd | None]:
    settings = settings_file.load(folder)
    # This comes first, so that the permissions of the modules that it imports are checked too.
    manager_process.preload(settings.services.values())
    return settings, permissions.check(settings)


class _Launcher:
    """The supervisor of the gatekeeper, and the handler of its requests."""

    def __init__(
        self, settings: Settings, run_as: pwd.struct_passwd | None, stop_descriptor: int | None
    ) -> None:
        self._run_as = run_as  # the gatekeeper's account, or None on a personal site
        self._use_settings(settings)
        # The old settings are kept until a gatekeeper has started with the new ones.
        self._fallback: Settings | None = None
        # An unmapped account stays allowed, so that its jobs can be managed until they end.
        self._allowed_accounts = set() if settings.shared else {own_account().name}
        self._is_ready = self._is_reloading = False
        self._signals, wakeup = linux.nonblocking_pipe()
        self._stop_descriptors = [] if stop_descriptor is None else [stop_descriptor]
        signal.set_wakeup_fd(wakeup)
        for number in children.LAUNCHER_SIGNALS:
            # A shell ignores SIGINT for a command that it starts with &. Keep that so.
            if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        # The kernel reaps the children. A closed socket shows that a child has died.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def _use_settings(self, settings: Settings) -> None:
        """Make these the settings in force.

        Each new gatekeeper reads the saved copy, since the admin may be editing the files.
        """
        served.save(settings)
        log_to_stderr(settings.log_format)
        self._settings = settings
        self._gridmap = GridMap(
            settings.grid_mapfile, read=lambda path: self._checked_path(path).read_bytes()
        )

    def run(self) -> int:
        """Keep a gatekeeper running until the site is stopped, and return the exit status."""
        control = self._start_gatekeeper()
        # This keeps a child's garbage collector from touching, and so copying, the shared pages.
        gc.freeze()
        has_served = False
        while self._serve_gatekeeper(control):
            has_served = has_served or self._is_ready
            if not has_served:
                return 1  # The gatekeeper has logged the cause.
            pause = 0 if self._is_ready or self._fallback else _RESTART_PAUSE_SECONDS
            if self._fallback and not self._is_ready:
                self._use_settings(self._fallback)
                self._fallback = None
                log.error("the new settings could not be served; going back to the old ones")
            elif not self._is_reloading:
                log.error("the gatekeeper has died; starting another")
            if self._wait_for_stop([], pause):
                break
            control = self._start_gatekeeper()
        log.info("stopped; jobs keep running")
        return 0

    def _start_gatekeeper(self) -> socket.socket:
        """Start a gatekeeper, and return the socket on which it sends its requests."""
        launcher_end, gatekeeper_end = linux.packet_socket_pair()
        # The gatekeeper reaches the issuers of tokens through the web proxy that staging uses.
        web_proxies = proxy_variables() | proxy_variables(self._settings.environment)
        with gatekeeper_end:
            subprocess.Popen(
                [sys.executable, "-P", "-m", "gatekeeper", str(self._settings.folder)],
                stdin=gatekeeper_end.fileno(),
                stdout=subprocess.DEVNULL,
                umask=0o077,
                # Ctrl-C must reach only the launcher, which then stops the gatekeeper cleanly.
                start_new_session=True,
                cwd="/" if self._run_as else None,
                env={**(CLEAN_ENVIRONMENT if self._run_as else os.environ), **web_proxies},
                preexec_fn=partial(become, self._run_as) if self._run_as else None,
            )
        self._is_ready = self._is_reloading = False
        return launcher_end

    def _serve_gatekeeper(self, control: socket.socket) -> bool:
        """Handle one gatekeeper's requests until it exits. Return False if the site is to stop."""
        with control:
            while not self._wait_for_stop([control.fileno()]):
                if not self._receive(control, handle=True):
                    return True
                if self._is_reloading:
                    break
            with suppress(OSError):
                control.shutdown(socket.SHUT_WR)
            control.settimeout(_STOP_SECONDS)
            while self._receive(control, handle=False):
                pass
            return self._is_reloading

    def _wait_for_stop(self, descriptors: list[int], seconds: float | None = None) -> bool:
        """Return True if the site is to stop, or False when a descriptor is readable or time is up.

        SIGHUP starts a reload, and the wait goes on.
        """
        while self._signals in (
            ready := readable([*descriptors, self._signals, *self._stop_descriptors], seconds)
        ):
            if set(os.read(self._signals, 64)) != {signal.SIGHUP}:
                return True
            self._start_reload()
        return any(descriptor in ready for descriptor in self._stop_descriptors)

    def _start_reload(self) -> None:
        """Start a process that tests the new settings, and then requests the reload.

        The test reads the host's key, which the launcher must never hold in its memory.
        """
        arguments = [str(self._settings.folder), self._settings.log_format]
        command = [sys.executable, "-P", "-m", "gatekeeper.admin.reload", *arguments]
        try:
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        except OSError as error:
            log.error("cannot start a reload: %s", error.strerror)

    def _receive(self, control: socket.socket, *, handle: bool) -> bool:
        """Read one request, and carry it out if `handle` is set. Return False at end of file."""
        try:
            message, descriptors, _, _ = socket.recv_fds(control, protocol.MAX_MESSAGE_BYTES, 1)
        except OSError:
            return False
        if message and handle:
            self._handle_request(message, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        return bool(message)

    def _handle_request(self, message: bytes, descriptors: list[int]) -> None:
        """Check and carry out one request. The gatekeeper is not trusted."""
        verb, _, argument = message.decode(errors="replace").partition(" ")
        if verb == protocol.READY:
            self._is_ready, self._fallback = True, None
            with suppress(OSError):
                served.save(self._settings)  # The copy now records that there is a store.
            with suppress(OSError):
                os.write(sys.stdout.fileno(), f"ready {self._settings.contact}\n".encode())
        elif verb in _CHILDREN and descriptors and self._is_mapped(argument):
            children.fork(_CHILDREN[verb], self._settings, argument, descriptors[0])
        elif verb == protocol.OPEN and descriptors and argument in protocol.OPENABLE:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptors[0])) as reply:
                self._send_open_file(getattr(self._settings, argument), reply)
        elif verb == protocol.RELOAD and descriptors:
            with suppress(OSError), socket.socket(fileno=os.dup(descriptors[0])) as reply:
                reply.setblocking(False)
                reply.send(self._reload()[: protocol.MAX_MESSAGE_BYTES])
        else:
            log.error("the launcher refused the gatekeeper's request %r", message)

    def _reload(self) -> bytes:
        """Load new settings, and return the reply. If they are invalid, the old ones stay."""
        old = self._settings
        try:
            settings, _ = _load_and_check(old.folder)
            permissions.check_change(old, settings)
            self._use_settings(settings)
        except (SiteError, OSError) as error:
            log.error("keeping the old settings: %s", error)
            return os.fsencode(str(error))
        log.info("loading new settings")
        self._is_reloading, self._fallback = True, old
        return protocol.OK

    def _is_mapped(self, account: str) -> bool:
        if self._settings.shared and account not in self._allowed_accounts:
            with suppress(OSError, SiteError):
                targets = self._settings.targets_with(self._gridmap)
                if account in targets.accounts or targets.pool_of(account):
                    self._allowed_accounts.add(account)
        return account in self._allowed_accounts

    def _checked_path(self, path: Path) -> Path:
        """Return the path. On a shared site, first check that only root can change the file."""
        if self._settings.shared:
            permissions.check_only_root_writes(path)
        return path

    def _send_open_file(self, path: Path, reply: socket.socket) -> None:
        """Open a file and send its descriptor, or else the error. The launcher never reads it."""
        reply.setblocking(False)
        try:
            file = self._checked_path(path).open("rb")
        except OSError as error:
            reply.send(os.fsencode(f"cannot read {path}: {error.strerror}; restore it"))
        except SiteError as error:
            reply.send(os.fsencode(str(error)))
        else:
            with file:
                socket.send_fds(reply, [protocol.OK], [file.fileno()])
