"""Putting a gatekeeper's parts together, and taking up the jobs that are in its store."""

import os
import socket
from functools import partial

from gatekeeper.access import Access
from gatekeeper.audit import Audit
from gatekeeper.callbacks import Callbacks
from gatekeeper.commits import CommitDeadlines
from gatekeeper.contact_ports import ContactPorts
from gatekeeper.effects import Effects
from gatekeeper.errors import SiteError
from gatekeeper.expiry import expire_for_ever
from gatekeeper.gram_gate import Gate
from gatekeeper.gram_jobs import JobContacts
from gatekeeper.host import Host
from gatekeeper.intake import Intake
from gatekeeper.jobs import Jobs
from gatekeeper.keys import Keys
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.listeners import Listeners
from gatekeeper.managers import Managers
from gatekeeper.quotas import JobQuota
from gatekeeper.reactor import Reactor, spawn
from gatekeeper.settings import FILE_NAME, Settings
from gatekeeper.slots import Slots
from gatekeeper.store import Store
from gsi.listener import listen
from gsi.tls import GatekeeperSession
from gsi.trust import TrustFolder


def start(reactor: Reactor, site: Settings, store: Store, launcher: LauncherLink) -> None:
    read = partial(launcher.read_file, site)
    host = Host(site, read)
    trust = TrustFolder(site.trust_folder, site.max_chain_length)
    access, audit = Access(reactor, site, trust, read), Audit(site.audit_log)
    keys = Keys(reactor, site.key_reuse_seconds)

    slots, quota = Slots(reactor, store, site.fork_slots), JobQuota(site.max_jobs)
    managers = Managers(reactor, site, store, launcher, slots)
    effects, callbacks = Effects(reactor, store), Callbacks(reactor, trust, store)
    listeners = Listeners(reactor, site)
    ports = ContactPorts(reactor, site, trust, store, listeners)
    jobs = Jobs(site, store, effects, managers, callbacks, ports)
    intake = Intake(reactor, site, store, jobs, managers, ports, quota)

    contacts = JobContacts(host, listeners.lobby, access, audit, keys, intake, jobs)
    gate = Gate(site, host, listeners.lobby, access, audit, keys, intake, contacts)
    listeners.serve(_listen(site), lambda: GatekeeperSession(host.context()), gate.serve)
    ports.start(contacts.serve)

    # These keep in memory what follows from the store, and so must see all of it first.
    keepers = [
        slots.observe,
        quota.observe,
        managers.observe,
        CommitDeadlines(reactor, store).observe,
    ]
    store.observers += [*keepers, callbacks.observe, effects.observe]
    for job in store.unsettled():
        for observe in keepers:
            observe(job)
    slots.open()
    callbacks.resume()
    spawn(expire_for_ever(reactor, store, effects, ports, site.keep_days * 86400))
    launcher.announce_ready()


def _listen(site: Settings) -> socket.socket:
    try:
        return listen(site.listen, range(site.port, site.port + 1))
    except OSError as error:
        raise SiteError(
            f"cannot listen on {site.listen} port {site.port}: {os.strerror(error.errno or 0)}; "
            f"change `port` or `listen` in {site.folder / FILE_NAME}"
        ) from None
