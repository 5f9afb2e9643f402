"""The start of a gatekeeper: it connects the parts, and resumes the jobs in the store."""

import os
import socket
from contextlib import suppress
from functools import partial

from gatekeeper.auth.audit import AuditLog
from gatekeeper.auth.authentication import Authenticator
from gatekeeper.auth.authorization import Authorizer
from gatekeeper.auth.delegations import Delegations
from gatekeeper.auth.host_credential import HostCredential
from gatekeeper.auth.open_requests import OpenRequests
from gatekeeper.auth.proxy_keys import ProxyKeys
from gatekeeper.coallocation.groups import Groups
from gatekeeper.coallocation.leases import Leases
from gatekeeper.config.settings import FILE_NAME, Settings
from gatekeeper.errors import SiteError
from gatekeeper.faces.admin_socket import AdminSocket
from gatekeeper.faces.gram.server import GramFace
from gatekeeper.faces.rest.api import RestFace
from gatekeeper.faces.rest.files import FileRoutes
from gatekeeper.faces.rest.info import InfoRoutes
from gatekeeper.faces.rest.jobs import JobRoutes
from gatekeeper.faces.rest.relays import Relays
from gatekeeper.faces.rest.submit import SubmitRoutes
from gatekeeper.faces.rest.tasks import ArrayRoutes, TaskRoutes
from gatekeeper.jobs.attendance import Attendance
from gatekeeper.jobs.callbacks import Callbacks
from gatekeeper.jobs.commits import CommitDeadlines
from gatekeeper.jobs.contact_ports import ContactPorts
from gatekeeper.jobs.expiry import expire_old_jobs
from gatekeeper.jobs.guard import Guard
from gatekeeper.jobs.health import Health
from gatekeeper.jobs.intake import Intake
from gatekeeper.jobs.orders import Orders
from gatekeeper.jobs.service import JobService
from gatekeeper.jobs.ssh_homes import SshHomes
from gatekeeper.jobs.task_service import TaskService
from gatekeeper.jobs.views import JobViews
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.managers.pool import Managers
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.listeners import Listeners
from gatekeeper.net.reactor import Reactor, spawn
from gatekeeper.net.waiters import Waiters
from gatekeeper.polling.disk_watch import DiskWatch
from gatekeeper.polling.polls import Polls
from gatekeeper.polling.progress_poller import ProgressPoller
from gatekeeper.polling.start_failures import StartFailures
from gatekeeper.scheduling.dependencies import Dependencies, ParentFolders
from gatekeeper.scheduling.quotas import JobQuota
from gatekeeper.scheduling.slots import Slots
from gatekeeper.scheduling.withheld_jobs import WithheldJobs
from gatekeeper.store.store import Store
from gsi.listener import listen
from gsi.tls import GatekeeperSession
from gsi.trust import TrustFolder


def start(reactor: Reactor, settings: Settings, store: Store, launcher: LauncherLink) -> None:
    """Create every part of the gatekeeper, and listen on its ports."""
    host = HostCredential(settings, partial(launcher.read_file, settings))
    trust = TrustFolder(
        settings.trust_folder, settings.max_chain_length, require_crls=settings.require_crls
    )
    authorizer = Authorizer(reactor, settings, trust, launcher)
    audit = AuditLog(settings.audit_log)
    withheld = WithheldJobs(reactor, store, authorizer)
    keys = ProxyKeys(reactor, trust, settings.key_reuse_seconds)

    slots = Slots(reactor, store, settings.fork_slots, withheld)
    quota = JobQuota(settings.max_jobs)
    relays = Relays(reactor)
    managers = Managers(reactor, settings, store, launcher, slots, relays.address)
    changes, progress = Waiters(reactor), ProgressPoller(reactor, settings, store, managers)
    polls = Polls(reactor, settings, store, managers)
    managers.poll_soon = polls.poll_soon
    callbacks = Callbacks(reactor, settings, trust, store)
    listeners = Listeners(reactor, settings)
    ports = ContactPorts(reactor, settings, trust, store, listeners)
    leases = Leases(reactor, store)

    guard = Guard(settings, store, authorizer, OpenRequests(reactor, authorizer), audit)
    orders = Orders(settings, store, changes, managers)
    intake = Intake(
        reactor,
        settings,
        store,
        guard,
        orders,
        callbacks,
        ports,
        quota,
        host,
        SshHomes(settings, store, managers),
    )
    views = JobViews(store, managers, polls, progress, withheld)
    jobs = JobService(
        *(reactor, settings, store, guard, intake, orders, managers),
        *(progress, changes, callbacks, ports, leases, views),
    )

    authenticator = Authenticator(reactor, settings, trust, authorizer)
    tasks = TaskService(jobs)
    routes = [
        SubmitRoutes(jobs, Delegations(reactor, keys)),
        JobRoutes(jobs),
        FileRoutes(jobs, relays),
        ArrayRoutes(tasks),
        InfoRoutes(jobs, slots, Waiters(reactor)),
    ]
    gram = GramFace(listeners.unauthenticated, authenticator, keys, jobs)
    attendance = None
    if settings.ssh_address:
        attendance = Attendance(reactor, settings, polls, managers, launcher.stop_site)
        polls.is_wanted = attendance.is_needed
    rest = RestFace(
        listeners.unauthenticated, authenticator, jobs, routes, TaskRoutes(tasks), attendance
    )
    parent_folders = ParentFolders(store)

    async def serve(connection: SecureConnection) -> None:
        await (rest.serve if connection.is_http else gram.serve_gatekeeper_port)(connection)

    listeners.serve(_listen(settings), lambda: GatekeeperSession(host.context()), serve)
    ports.start(gram.serve_contact_port)

    start_failures = StartFailures(reactor, store, polls)
    store.on_change.append(start_failures.observe_change)
    managers.on_delay = start_failures.observe_delay
    health = Health(settings, host, authenticator, authorizer, store, polls, start_failures)
    AdminSocket(jobs, health, launcher).listen()
    if settings.monitor_port:
        from gatekeeper.faces.monitor.metrics import Metrics
        from gatekeeper.faces.monitor.server import Monitor

        metrics = Metrics(settings, host, trust)
        store.on_change.append(metrics.count_change)
        audit.on_decision = metrics.count_request
        Monitor(reactor, settings, views, health, metrics).listen()

    # These observers keep state in memory, so at the start they are shown every unsettled job.
    stateful = [
        slots.observe,  # gives a waiting job a slot, and takes it back
        quota.observe,  # counts each identity's jobs
        managers.observe,  # starts a manager, or notifies the job's running manager
        polls.observe,  # lists the jobs to ask each scheduler about
        Dependencies(store).observe,  # frees or fails the jobs that wait for this one
        parent_folders.observe,  # delays the clean-up of the jobs that this one depends on
        *([attendance.observe] if attendance else []),  # notes whether the site is still needed
        DiskWatch(reactor, settings, store, managers).observe,  # lists jobs whose output may grow
        leases.observe,  # starts and stops a subjob's lease
        Groups(reactor, store, managers).observe,  # takes a group's next step
        CommitDeadlines(reactor, store).observe,  # fails a job whose commit is late
    ]
    store.observers += [*stateful, callbacks.observe]  # Callbacks send new states to GRAM clients.
    # Watchers are also notified of new progress values, which managers do not need.
    store.progress_observers += [
        progress.observe,  # lists the running jobs whose progress can be read
        lambda job: changes.notify(job.id, job.spec.identity, value=job),  # wakes waiting requests
    ]
    for job in store.open_jobs():
        for observe in [*stateful, progress.observe]:
            observe(job)
    slots.open()
    parent_folders.open()
    if attendance:
        attendance.open()
    callbacks.resume()
    spawn(expire_old_jobs(reactor, orders, ports))
    spawn(_announce_ready(store, launcher))


async def _announce_ready(store: Store, launcher: LauncherLink) -> None:
    await store.maintenance.reserve_space()
    with suppress(OSError):  # If the launcher has exited, this process is about to stop too.
        launcher.announce_ready()


def _listen(settings: Settings) -> socket.socket:
    try:
        return listen(settings.listen, range(settings.port, settings.port + 1))
    except OSError as error:
        raise SiteError(
            f"cannot listen on {settings.listen} port {settings.port}: "
            f"{os.strerror(error.errno or 0)}; "
            f"change `port` or `listen` in {settings.folder / FILE_NAME}"
        ) from None
