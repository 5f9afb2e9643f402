"""The gatekeeper process.

Started by: the launcher, with a socket to it as standard input.
Runs as:    whoever serves the site.
Owns:       the ports, the timers and the store.
If killed:  job managers exit, jobs run on, and the launcher starts another.

This is the only module that touches Twisted's global reactor.
"""

import fcntl
import logging
import os
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.internet import reactor as global_reactor
from twisted.internet.error import ReactorNotRunning
from twisted.logger import STDLibLogObserver, globalLogBeginner

from gatekeeper import settings
from gatekeeper.access import Access
from gatekeeper.callbacks import Callbacks
from gatekeeper.commits import CommitDeadlines
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.errors import SiteError
from gatekeeper.gram_gate import Gate
from gatekeeper.gram_jobs import JobContacts
from gatekeeper.jobs import Jobs
from gatekeeper.keys import Keys
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.listeners import serve_on
from gatekeeper.logs import log_to_stderr
from gatekeeper.managers import Managers
from gatekeeper.reactor import Reactor, spawn
from gatekeeper.site import read_host_credential
from gatekeeper.store import Store
from gsi.errors import GsiError
from gsi.gridmap import GridMap
from gsi.listener import listen
from gsi.names import one_line
from gsi.tls import GatekeeperSession, new_context
from gsi.trust import TrustFolder
from jobmanager.job import Files, Job

log = logging.getLogger(__name__)

_EXPIRY_ROUND_SECONDS = (1.0, 3600.0)  # at least, at most


def main(reactor: Reactor, folder: Path) -> int:
    log_to_stderr()
    logging.getLogger("twisted").setLevel(logging.WARNING)
    observer: Any = STDLibLogObserver()
    globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
    _allow_many_descriptors()

    def stop() -> None:
        reactor.removeReader(launcher)
        with suppress(ReactorNotRunning):
            reactor.stop()

    launcher = LauncherLink(reactor, socket.socket(fileno=os.dup(sys.stdin.fileno())), stop)
    try:
        site = settings.load(folder)
        _await_predecessor(site)
        store = Store(reactor, site.state_folder)
        _start(reactor, site, store, launcher)
    except (SiteError, GsiError) as error:
        print(f"gramway: {error}", file=sys.stderr)
        return 1
    reactor.run()
    store.close()
    return 0


def _start(reactor: Reactor, site: settings.Settings, store: Store, launcher: LauncherLink) -> None:
    host = read_host_credential(site)
    context = new_context(host)
    trust = TrustFolder(site.trust_folder)
    access = Access(trust, GridMap(site.grid_mapfile))
    keys = Keys(reactor, site.key_reuse_seconds)
    managers = Managers(reactor, site, store, launcher)
    ports = ContactPorts(reactor, site, trust, store)
    jobs = Jobs(reactor, site, store, managers, ports, one_line(host.certificate.subject))
    contacts = JobContacts(access, keys, jobs)
    gate = Gate(site, access, keys, jobs, contacts)

    serve_on(reactor, _listen(site), lambda: GatekeeperSession(context), gate.serve)
    ports.start(contacts.serve)
    launcher.announce_ready(site.contact)

    keepers = [managers.observe, CommitDeadlines(reactor, store).observe]
    store.observers += [*keepers, _log_end]
    for job in store.unsettled():
        for observe in keepers:
            observe(job)
    Callbacks(reactor, trust, store).start()
    least, most = _EXPIRY_ROUND_SECONDS
    spawn(_expire_every(reactor, jobs, max(least, min(site.keep_days * 86400 / 10, most))))


def _listen(site: settings.Settings) -> socket.socket:
    try:
        return listen(site.listen, range(site.port, site.port + 1))
    except OSError as error:
        raise SiteError(
            f"cannot listen on {site.listen} port {site.port}: {os.strerror(error.errno or 0)}; "
            f"change `port` or `listen` in {site.folder / settings.FILE_NAME}"
        ) from None


async def _expire_every(reactor: Reactor, jobs: Jobs, seconds: float) -> None:
    try:
        await jobs.expire()
    finally:
        reactor.callLater(seconds, lambda: spawn(_expire_every(reactor, jobs, seconds)))


def _log_end(job: Job) -> None:
    if job.state.is_final and job.files is Files.IN_USE:
        log.info("job %d: %s, exit code %s %s", job.id, job.state.name, job.exit_code, job.reason)


def _await_predecessor(site: settings.Settings) -> None:
    """A gatekeeper whose launcher was killed needs a moment to leave. Ours is held for life."""
    lock = os.open(site.state_folder / "gatekeeper.lock", os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)


def _allow_many_descriptors() -> None:
    """Each running job holds one."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


sys.exit(main(global_reactor, Path(sys.argv[1])))
