"""Putting a gatekeeper's parts together, and taking up the jobs that are in its store."""

import os
import socket
from contextlib import suppress
from functools import partial

from gatekeeper.auth.audit import AuditLog
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.authorization import Authorizer
from gatekeeper.auth.delegations import Delegations
from gatekeeper.auth.host_credential import Host
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.auth.proxy_keys import Keys
from gatekeeper.coallocation.groups import Groups
from gatekeeper.coallocation.leases import Leases
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.admin_socket import AdminSocket
from gatekeeper.faces.gram.gatekeeper_port import GatekeeperPort
from gatekeeper.faces.gram.job_port import JobPort
from gatekeeper.faces.rest.api import RestFace
from gatekeeper.faces.rest.files import FileRoutes
from gatekeeper.faces.rest.info import InfoRoutes
from gatekeeper.faces.rest.jobs import JobRoutes
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.faces.rest.submit import SubmitRoutes
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.changes import Changes
from gatekeeper.jobs.commits import CommitDeadlines
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.effects import Effects
from gatekeeper.jobs.expiry import expire_for_ever
from gatekeeper.jobs.guard import Guard
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.service import JobService
from gatekeeper.jobs.views import JobViews
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.managers.pool import Managers
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Listeners
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.polling.disk_watch import DiskWatch
from gatekeeper.polling.polls import Polls
from gatekeeper.polling.progress_poller import ProgressPoller
from gatekeeper.polling.start_failures import StartFailures
from gatekeeper.scheduling.dependencies import Dependencies
from gatekeeper.scheduling.quotas import JobQuota
from gatekeeper.scheduling.slots import Slots
from gatekeeper.scheduling.withheld_jobs import WithheldJobs
from gatekeeper.store.store import Store
from gsi.listener import listen
from gsi.tls import GatekeeperSession
from gsi.trust import TrustFolder


def start(reactor: Reactor, site: Settings, store: Store, launcher: LauncherLink) -> None:
    host = Host(site, partial(launcher.read_file, site))
    trust = TrustFolder(site.trust_folder, site.max_chain_length, require_crls=site.require_crls)
    authorizer, audit = Authorizer(reactor, site, trust, launcher), AuditLog(site.audit_log)
    withheld = WithheldJobs(reactor, authorizer)
    keys = Keys(reactor, site.key_reuse_seconds)

    slots, quota = Slots(reactor, store, site.fork_slots, withheld), JobQuota(site.max_jobs)
    relays = Relays(reactor)
    managers = Managers(reactor, site, store, launcher, slots, relays.address)
    changes, sweeps = Changes(reactor), ProgressPoller(reactor, site, store, managers)
    polls = Polls(reactor, site, store, managers)
    managers.hurry_poll = polls.hurry
    effects, callbacks = Effects(reactor, store), Callbacks(reactor, site, trust, store)
    listeners = Listeners(reactor, site)
    ports = ContactPorts(reactor, site, trust, store, listeners)
    leases = Leases(reactor, store)

    guard = Guard(site, store, authorizer, OpenRequests(reactor, authorizer), audit)
    orders = Orders(site, store, effects, managers)
    intake = Intake(reactor, site, store, guard, orders, callbacks, ports, quota, host)
    jobs = JobService(
        *(reactor, site, store, guard, intake, orders, managers),
        *(sweeps, changes, callbacks, ports, leases),
    )
    views = JobViews(store, managers, polls, sweeps, withheld)

    authenticator = Authenticator(reactor, trust, authorizer)
    gram_parts = listeners.lobby, authenticator, trust, keys, jobs, views
    routes = [
        SubmitRoutes(jobs, views, Delegations(reactor, keys, trust, site.key_reuse_seconds)),
        JobRoutes(jobs, views),
        FileRoutes(jobs, relays),
        InfoRoutes(reactor, site, guard, managers, slots, store),
    ]
    gram = GatekeeperPort(*gram_parts)
    rest = RestFace(listeners.lobby, authenticator, jobs, views, routes)

    async def serve(connection: SecureConnection) -> None:
        await (rest if connection.is_http else gram).serve(connection)

    listeners.serve(_listen(site), lambda: GatekeeperSession(host.context()), serve)
    ports.start(JobPort(*gram_parts).serve)

    start_failures = StartFailures(reactor, store, polls)
    store.on_change.append(start_failures.note_change)
    managers.on_delay = start_failures.note_delay
    health = Health(site, host, authorizer, store, polls, start_failures)
    AdminSocket(reactor, site, store, orders, views, health, launcher).listen()
    if site.monitor_port:
        from gatekeeper.faces.monitor.metrics import Metrics
        from gatekeeper.faces.monitor.server import Monitor

        metrics = Metrics(site, host, trust)
        store.on_change.append(metrics.count_change)
        audit.on_decision = metrics.count_request
        Monitor(reactor, site, views, health, metrics).listen()

    # These keep in memory what follows from the store, so at the start they see every open job.
    stateful = [
        slots.observe,  # gives a waiting job a slot, and takes it back
        quota.observe,  # counts each identity's jobs
        managers.observe,  # starts a manager, or tells the present one of the change
        polls.observe,  # lists the jobs to ask each scheduler about
        Dependencies(reactor, store).observe,  # frees or fails the jobs that wait for this one
        DiskWatch(reactor, site, store, managers).observe,  # lists the jobs whose output may grow
        leases.observe,  # starts and stops a subjob's lease
        Groups(reactor, store, managers).observe,  # takes a group's next step
        CommitDeadlines(reactor, store).observe,  # fails a job whose commit is late
    ]
    store.observers += [
        *stateful,
        callbacks.observe,  # sends the new state to GRAM clients
        effects.observe,  # ends the wait of a request for its order's effect
    ]
    # These are also told of new progress, which no manager needs to know of.
    store.watchers += [
        sweeps.observe,  # lists the running jobs whose progress can be read
        changes.observe,  # wakes the HTTPS clients that wait for a change
    ]
    for job in store.unsettled():
        for observe in [*stateful, sweeps.observe]:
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
