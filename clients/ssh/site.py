"""An SSH site as a command sees it: a login, and a personal site that is started when needed."""

import fcntl
import getpass
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import gram
from clients.settings import SiteSettings, user_settings
from clients.ssh import login
from clients.state import make_state_folder, state_folder
from gass.files import atomic_write
from gram import ssh_site_files as files
from gram.contacts import THIS_MACHINE, ServiceContact, is_ssh, ssh_destination
from gram.errors import Code, GramError
from gsi.credential import Credential, read_public, read_secret
from gsi.ssh import SshLogin
from gsi.trust import TrustFolder

_MAX_LOG_BYTES = 1 << 20
_START_SECONDS, _CHECK_SECONDS = 30.0, 0.05


@cache
def ssh_site(address: str) -> "SshSite":
    return (LocalSite if address == THIS_MACHINE else SshSite)(address)


def known_addresses() -> list[str]:
    """Return the address of each SSH site that the user has used on this machine."""
    sites = (state_folder() / "ssh").glob(f"*/{files.SITE}")
    return sorted(f"ssh://{unquote(site.parent.name)}" for site in sites)


class SshSite:
    """The site behind one address. Any thread may use it. Its methods raise `GramError`."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.folder = make_state_folder("ssh") / quote(address.removeprefix("ssh://"), safe="@")
        self.folder.mkdir(0o700, exist_ok=True)
        self._login = SshLogin.of_user(*ssh_destination(address))
        self._is_logged_in = self._has_tried_login = self._is_up_to_date = False

    @cached_property
    def settings(self) -> SiteSettings:
        sections = (item for item in user_settings().sites.items() if is_ssh(item[0]))
        own = (
            section for name, section in sections if ServiceContact.parse(name).host == self.address
        )
        return next(own, SiteSettings())

    # The login

    def log_in(self) -> None:
        """Log in, once for each process. If the login is lost later, jobs wait for the next one."""
        self._has_tried_login = True
        if not self._is_logged_in:
            login.log_in(self._login, self.folder, self.address, self.settings.login_minutes * 60)
            self._is_logged_in = True

    def try_to_log_in(self) -> None:
        """Log in, or else warn. The site can still report what it knew."""
        try:
            if not self._has_tried_login:
                self.log_in()
        except GramError as error:
            print(f"gramway: {error}", file=sys.stderr)

    def log_out(self) -> None:
        """Stop the site, and end gramway's login. A master of the user's own is left alone."""
        with self._start_lock():
            self._stop()
        self._login.control(self.folder, "exit", self._login.socket_name)

    # The cluster

    def cluster(self, *, asks_again: bool = False) -> dict[str, Any]:
        """Return what the cluster has said about itself. Ask it if that is missing or outdated."""
        path, scratch = self.folder / files.CLUSTER, self.settings.scratch
        known = _read_json(path)
        if known and known["scratch_setting"] == scratch and not asks_again:
            return known
        from adapters.service import OwnLogin
        from clients.ssh.cluster import describe_cluster

        self.log_in()
        own_login = OwnLogin(self.address, str(self.folder), self.settings.login_minutes * 60)
        cluster = {"format": files.FORMAT, **describe_cluster(own_login, scratch)}
        # A scheduler that is missing for a moment may still have jobs.
        cluster["schedulers"] += [
            name for name in known.get("schedulers", ()) if name not in cluster["schedulers"]
        ]
        with atomic_write(path, os.getpid(), 0o600) as file:
            file.write(json.dumps(cluster).encode())
        self._is_up_to_date = False
        return cluster

    # The personal site

    @cached_property
    def credentials(self) -> tuple[Credential, TrustFolder]:
        """The certificate with which commands log in to the site, and the site's CA."""
        self.port()
        pair = read_public(self.folder / files.CERTIFICATE) + read_secret(self.folder / files.KEY)
        return Credential.from_pem(pair), TrustFolder(self.folder / files.TRUST_FOLDER)

    def port(self) -> int:
        """Return the site's port. Start it, or restart it after an upgrade or a new setting."""
        if (self.folder / files.OPEN_JOBS).exists():
            self.try_to_log_in()
        with self._start_lock():
            running = self._running()
            if not (running and self._is_up_to_date):
                plan = self._plan()
                if not running or running["plan"] != plan:
                    self._stop()
                    running = self._start(plan)
            self._is_up_to_date = True  # Two versions of gramway must not keep restarting the site.
            return int(running["port"])

    def _plan(self) -> dict[str, Any]:
        return {
            "address": self.address,
            "cluster": self.cluster(),
            "idle_seconds": self.settings.idle_minutes * 60,
            "login_seconds": self.settings.login_minutes * 60,
            "code": [gram.VERSION, gram.__file__, os.stat(gram.__file__).st_mtime_ns],
        }

    @contextmanager
    def _start_lock(self) -> Iterator[None]:
        with (self.folder / files.START_LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _running(self) -> dict[str, Any]:
        """Return what a running site has written about itself, or {} if the site is stopped."""
        path, deadline = self.folder / files.RUNNING, time.monotonic() + _START_SECONDS
        while _is_locked(path):
            if state := _read_json(path):
                return state
            if time.monotonic() > deadline:
                raise self._start_error()
            time.sleep(_CHECK_SECONDS)  # The command that was starting the site has been killed.
        return {}

    def _stop(self) -> None:
        if running := self._running():
            with suppress(ProcessLookupError):
                os.kill(running["pid"], signal.SIGTERM)
            with (self.folder / files.RUNNING).open() as file:
                fcntl.flock(file, fcntl.LOCK_SH)

    def _start(self, plan: dict[str, Any]) -> dict[str, Any]:
        log, module = self.folder / files.LOG, "gatekeeper.admin.ssh_site"
        (self.folder / files.RUNNING).write_text("")
        is_long = log.exists() and log.stat().st_size > _MAX_LOG_BYTES
        with log.open("wb" if is_long else "ab") as log_file:
            site = subprocess.Popen(
                [sys.executable, "-P", "-m", module, self.folder, json.dumps(plan)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log_file,
                cwd="/",
                env=unattended_environment(),
                start_new_session=True,
            )
        assert site.stdout
        with site.stdout:
            is_ready = site.stdout.readline()
        site.returncode = 0  # It outlives this process, so nothing waits for it.
        if not (is_ready and (running := self._running())):
            raise self._start_error()
        return running

    def _start_error(self) -> GramError:
        log = self.folder / files.LOG
        cause = log.read_text(errors="replace").strip().rpartition("\n")[2]
        message = f"the site for {self.address} did not start on this machine ({cause}); see {log}"
        return GramError(Code.SITE_FAULT, message)


class LocalSite(SshSite):
    """The site for a submit file's local jobs. Unlike a private site, it outlives its command."""

    def log_in(self) -> None:
        """Do nothing, since the jobs run on this machine."""

    def cluster(self, *, asks_again: bool = False) -> dict[str, Any]:
        home = str(Path.home())
        return {"user": getpass.getuser(), "home": home, "schedulers": [], "scratch": ""}


def unattended_environment() -> dict[str, str]:
    """Return the variables for a process in the background, whose `ssh` must open no window."""
    variables = {name: value for name, value in os.environ.items() if name != "SSH_ASKPASS"}
    return variables | {"SSH_ASKPASS_REQUIRE": "never"}


def _is_locked(path: Path) -> bool:
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _read_json(path: Path) -> dict[str, Any]:
    """Return a file's values, or {} if it is missing or damaged, since it can be made again."""
    with suppress(OSError, ValueError, TypeError):
        values = dict(json.loads(path.read_bytes()))
        return values if values.get("format") == files.FORMAT else {}
    return {}
