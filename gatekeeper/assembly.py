"""Putting a gatekeeper's parts together, and taking up the jobs that are in its store."""

import os
import socket
from contextlib import suppress
from functools import partial

from gatekeeper.auth.audit import Audit
from gatekeeper.auth.authorization import Access
from gatekeeper.auth.delegations import Delegations
from gatekeeper.auth.host_credential import Host
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.auth.proxy_keys import Keys
from gatekeeper.auth.withheld_jobs import WithheldJobs
from gatekeeper.coallocation.groups import Groups
from gatekeeper.coallocation.leases import Leases
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.admin_socket import AdminSocket
from gatekeeper.faces.gram.gatekeeper_port import Gate
from gatekeeper.faces.gram.job_port import JobContacts
from gatekeeper.faces.rest.api import Api
from gatekeeper.faces.rest.files import Moving
from gatekeeper.faces.rest.info import Informing
from gatekeeper.faces.rest.jobs import Steering
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.faces.rest.subjobs import Coallocating
from gatekeeper.faces.rest.submit import Submitting
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.changes import Changes
from gatekeeper.jobs.commits import CommitDeadlines
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.effects import Effects
from gatekeeper.jobs.expiry import expire_for_ever
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.service import Jobs
from gatekeeper.managers.launcher_link import LauncherLink
from gatekeeper.managers.pool import Managers
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Listeners
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.scheduling.dependencies import Dependencies
from gatekeeper.scheduling.disk_watch import DiskWatch
from gatekeeper.scheduling.polls import Polls
from gatekeeper.scheduling.progress_poller import Sweeps
from gatekeeper.scheduling.quotas import JobQuota
from gatekeeper.scheduling.slots import Slots
from gatekeeper.scheduling.start_failures import StartFailures
from gatekeeper.store.store import Store
from gsi.listener import listen
from gsi.tls import GatekeeperSession
from gsi.trust import TrustFolder


def start(reactor: Reactor, site: Settings, store: Store, launcher: LauncherLink) -> None:
    host = Host(site, partial(launcher.read_file, site))
    trust = TrustFolder(site.trust_folder, site.max_chain_length, require_crls=site.require_crls)
    access, audit = Access(reactor, site, trust, launcher), Audit(site.audit_log)
    open_requests, withheld = OpenRequests(reactor, access), WithheldJobs(reactor, access)
    keys = Keys(reactor, site.key_reuse_seconds)

    slots, quota = Slots(reactor, store, site.fork_slots, withheld), JobQuota(site.max_jobs)
    relays = Relays(reactor)
    managers = Managers(reactor, site, store, launcher, slots, relays.address)
    changes, sweeps = Changes(reactor), Sweeps(reactor, site, store, managers)
    polls = Polls(reactor, site, store, managers)
    managers.hurry_poll = polls.hurry
    effects, callbacks = Effects(reactor, store), Callbacks(reactor, site, trust, store)
    listeners = Listeners(reactor, site)
    ports = ContactPorts(reactor, site, trust, store, listeners)
    jobs = Jobs(site, store, effects, managers, polls, callbacks, ports, withheld)
    intake = Intake(reactor, site, store, jobs, managers, ports, quota, host, access)
    leases = Leases(reactor, store)

    contacts = JobContacts(host, listeners.lobby, access, open_requests, audit, keys, intake, jobs)
    gate = Gate(site, host, listeners.lobby, access, audit, keys, intake, contacts)
    delegations = Delegations(reactor, keys, trust, site.key_reuse_seconds)
    operations = [
        Submitting(reactor, site, host, access, audit, delegations, intake, jobs),
        Steering(reactor, store, jobs, intake, changes, sweeps, site.default_service),
        Coallocating(store, jobs, managers, leases),
        Moving(site, access, jobs, managers, relays),
        Informing(reactor, site, access, managers, slots, store),
    ]
    api = Api(reactor, site, listeners.lobby, access, open_requests, audit, jobs, operations)

    async def serve(connection: SecureConnection) -> None:
        await (api if connection.is_http else gate).serve(connection)

    listeners.serve(_listen(site), lambda: GatekeeperSession(host.context()), serve)
    ports.start(contacts.serve)

    start_failures = StartFailures(reactor, store, polls)
    store.on_change.append(start_failures.note_change)
    managers.on_delay = start_failures.note_delay
    health = Health(site, host, access, store, polls, start_failures)
    AdminSocket(reactor, site, store, jobs, sweeps, health, launcher).listen()
    if site.monitor_port:
        from gatekeeper.faces.monitor.metrics import Metrics
        from gatekeeper.faces.monitor.server import Monitor

        metrics = Metrics(site, host, trust)
        store.on_change.append(metrics.note_step)
        audit.on_decision = metrics.note_request
        Monitor(reactor, site, jobs, sweeps, health, metrics).listen()

    # These keep in memory what follows from the store, and so must see all of it first.
    keepers = [
        slots.observe,
        quota.observe,
        managers.observe,
        polls.observe,
        Dependencies(reactor, store).observe,
        DiskWatch(reactor, site, store, managers).observe,
        leases.observe,
        Groups(reactor, store, managers).observe,
        CommitDeadlines(reactor, store).observe,
    ]
    store.observers += [*keepers, callbacks.observe, effects.observe]
    store.watchers += [sweeps.observe, changes.observe]
    for job in store.unsettled():
        for observe in [*keepers, sweeps.observe]:
            observe(job)
    slots.open()
    callbacks.resume()
    spawn(expire_for_ever(reactor, site, store, effects, ports))
    spawn(_announce_ready(store, launcher))


async def _announce_ready(store: Store, launcher: LauncherLink) -> None:
    await store.make_room()
    with suppress(OSError):  # the launcher has gone, and we are about to stop
        launcher.announce_ready()


def _listen(site: Settings) -> socket.socket:
    try:
        return listen(site.listen, range(site.port, site.port + 1))
    except OSError as error:
        raise SiteError(
            f"cannot listen on {site.listen} port {site.port}: {os.strerror(error.errno or 0)}; "
            f"change `port` or `listen` in {site.folder / FILE_NAME}"
        ) from None
