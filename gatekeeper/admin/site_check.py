"""The steps of `gramway admin check`. Each returns a summary, or raises an error."""

import os
import pwd
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path

from adapters.commands import LocalShell, Shell
from adapters.errors import Refused, Unavailable
from adapters.scheduler import Scheduler
from adapters.service import FORK, Service
from adapters.ssh.shell import SshShell
from adapters.tags import tag_of
from gass.files import can_make_files_in
from gatekeeper.admin.certificate_check import CertificateChecks, reading
from gatekeeper.admin.run_as import run_as
from gatekeeper.admin.socket_client import NotServing, call, settings_in_force
from gatekeeper.admin.state_access import leases_of
from gatekeeper.auth.key_sets import current_keys
from gatekeeper.ca.key_pairs import read_pair
from gatekeeper.config import settings_file
from gatekeeper.config.drains import ALL_ARE_DRAINED, drain_reason, is_disk_full
from gatekeeper.config.mapping import Issuer, Targets
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.jobs.admission import Admitted, sample_job
from gatekeeper.launcher import accounts, permissions
from gatekeeper.launcher.accounts import Account, acting_as_owner_of, job_account, own_account
from gatekeeper.launcher.pool_accounts import accounts_in, first_leftover
from gatekeeper.logs import warnings_to
from gatekeeper.store import store_file
from gatekeeper.store.records import open_records
from gram.errors import GramError
from gram.steps import Steps
from gsi.gridmap import GridMap
from gsi.listener import listen
from rsl.errors import quoted


class SiteChecks:
    """The checks of one site. They raise `SiteError`, `GsiError` or `OSError`."""

    def __init__(self, folder: Path, account: str | None, warn: Callable[[str], object]) -> None:
        self._folder, self._account, self._warn = folder, account, warn

    def steps(self) -> Steps:
        yield "settings", self._read_settings
        yield "permissions", self._permissions
        certificates = CertificateChecks(self._settings, self._warn)
        yield "trust", certificates.trust
        yield "certificate", certificates.host_certificate
        for issuer in self._settings.issuers.values():
            yield "issuer", partial(self._issuer, issuer)
        yield "users", self._users
        for pool in sorted(self._mapped.pools):
            yield "pool", partial(self._pool, pool)
        yield "store", self._store
        yield "folder", self._jobs_folder
        yield "audit", self._audit
        yield "port", self._port
        for service in self._settings.services.values():
            if service.signature != FORK:
                yield service.name, partial(self._scheduler, service)
        yield "health", self._health

    def check_reload(self) -> Settings:
        """Run the checks whose failure would make the site unusable. Return the new settings."""
        self._read_settings()
        self._permissions()
        settings, old = self._settings, settings_in_force(self._folder)
        permissions.check_change(old, settings)
        certificates = CertificateChecks(settings, self._warn)
        certificates.ca_files()
        host = read_pair(settings.host_certificate, settings.host_key)
        if (settings.host, settings.host_certificate) != (old.host, old.host_certificate):
            certificates.check_name(host)
        self._targets()
        for issuer in (issuer for issuer in settings.issuers.values() if issuer.keys_file):
            current_keys(settings, issuer)
        self._audit()
        self._port()
        return settings

    def _read_settings(self) -> str:
        self._settings = settings = settings_file.load(self._folder)
        kind = "shared" if settings.shared else "personal"
        return f"a {kind} site, with {', '.join(settings.services)}"

    def _permissions(self) -> str:
        self._gatekeeper = permissions.check(self._settings)
        return f"only {own_account().name} can change the site"

    def _issuer(self, issuer: Issuer) -> str:
        if not any(entry.issuer is issuer for entry in self._settings.map):
            self._warn(f"no [[map]] entry names {issuer.name}, so all its tokens are refused")
        count = len(current_keys(self._settings, issuer))
        return f"{issuer.url} has {count} key(s); its tokens must be for {issuer.audience[0]}"

    def _targets(self) -> Targets:
        settings = self._settings
        with warnings_to(self._warn):
            with reading(settings.ban_list, "fix or remove it"):
                settings.bans().all()
            with reading(settings.grid_mapfile, "restore it"):
                self._gridmap = GridMap(settings.grid_mapfile)
                return settings.targets_with(self._gridmap)

    def _users(self) -> str:
        settings, self._accounts = self._settings, []
        mapped = self._mapped = self._targets()
        leased = leases_of(settings).all
        listed = (name for name in self._gridmap.all_accounts() if name in mapped.accounts)
        in_pools = (name for pool in sorted(mapped.pools) for name in accounts_in(pool, mapped))
        for name in dict.fromkeys([*listed, *sorted(mapped.accounts), *in_pools]):
            try:
                accounts.check_account(name, settings.lowest_uid, shared=settings.shared)
                if name in mapped.accounts and name in leased:
                    raise ValueError("it is leased from a pool, so only its holder can use it")
                self._accounts.append(name)
            except ValueError as error:
                is_listed = name in self._gridmap.all_accounts()
                place = settings.grid_mapfile if is_listed else "a mapping"
                self._warn(f"{place} names {name}, but {error}; correct it")
        for (first, early), (second, late) in combinations(enumerate(settings.map, start=1), 2):
            if early.covers(late):
                self._warn(
                    f"[[map]] entry {first} ({early}) hides entry {second}; swap or merge them"
                )
        if any(entry.fqan for entry in settings.map) and not any(settings.vomsdir.glob("*/*.lsc")):
            self._warn(f"{settings.vomsdir} has no VO/HOST.lsc file, so no FQAN can be verified")
        if not self._accounts:
            raise SiteError(
                f"{settings.grid_mapfile} maps no usable account; map an identity to an account"
            )
        return f"{len(self._accounts)} account(s) are mapped"

    def _pool(self, pool: str) -> str:
        """Find the account that a new identity would get, as the gatekeeper does."""
        settings, leases = self._settings, leases_of(self._settings).all
        if not settings.shared:
            raise SiteError(f"only a shared site can use the pool {pool}; map your own account")
        if not (members := accounts_in(pool, self._mapped)):
            raise SiteError(f"the pool {pool} has no account; add {pool}001, {pool}002 and so on")
        free = [name for name in members if name not in leases and name in self._accounts]
        for name in free:
            entry = job_account(name, settings.lowest_uid)
            if not (
                left := run_as(entry, first_leftover, Account(name, Path(entry.pw_dir)), settings)
            ):
                break
            hint = "see gramway admin lease and end-lease"
            self._warn(f"{name} is not leased to anyone while it holds {quoted(left)}; {hint}")
        else:
            self._warn(f"no new user can get an account of {pool}; add accounts, or end leases")
        return f"{pool} has {len(members)} account(s), of which {len(free)} have no lease"

    def _store(self) -> str:
        settings = self._settings
        if is_disk_full(settings):
            raise SiteError("the disk is so full that new jobs are refused; free some space")
        permissions.check_state_is_kept(settings)
        folder = settings.state_folder
        if not store_file.has_or_had_store(folder):
            return "there is no store yet; gramway serve creates it"
        with suppress(NotServing):
            if error := call(settings, "check_store"):
                raise SiteError(error)
        with acting_as_owner_of(folder), open_records(folder) as records:
            store_file.check_pages(folder, records.database)
            (journal_mode,) = records.database.execute("PRAGMA journal_mode").fetchone()
            if journal_mode == "wal":  # A backup has another mode.
                store_file.check_latest_change(folder, records.database)
            count = sum(records.counts().values())
        return f"{count:,} job(s), with {shutil.disk_usage(folder).free >> 20:,} MB free"

    def _jobs_folder(self) -> str:
        entry, account = self._chosen_account()
        folder = account.expand(self._settings.jobs_folder)
        if not run_as(entry, can_make_files_in, folder):
            hint = "fix its permissions, or change jobs_folder"
            raise SiteError(f"the jobs' folder {folder} is not writable for {account.name}; {hint}")
        return f"{account.name} can write {folder}"

    def _audit(self) -> str:
        settings = self._settings
        path = settings.audit_log
        will_be_created = path.parent == settings.state_folder and not os.path.lexists(path)
        if not (will_be_created or run_as(self._gatekeeper, _can_append, path)):
            name = self._gatekeeper.pw_name if self._gatekeeper else own_account().name
            raise SiteError(f"{name} cannot write {path}; fix its permissions, or change audit_log")
        return str(path)

    def _port(self) -> str:
        settings, in_force = self._settings, settings_in_force(self._folder)
        with suppress(NotServing):
            status = call(in_force, "health")["status"]
            self._check_ports(own_ports={in_force.port, in_force.monitor_port})
            if in_force.origin != settings.origin:
                self._warn("the site is being served with other settings; run gramway admin reload")
            return f"the site is being served, and is {status}"
        self._check_ports(own_ports=set())
        return f"{settings.port} is free; the site is not being served"

    def _check_ports(self, own_ports: set[int | None]) -> None:
        settings = self._settings
        ports = [
            ("port", settings.listen, settings.port),
            ("monitor_port", "127.0.0.1", settings.monitor_port),
        ]
        for key, address, port in ports:
            try:
                if port and port not in own_ports:
                    listen(address, range(port, port + 1)).close()
            except OSError as error:
                hint = f"stop the program that uses it, or change {key}"
                raise SiteError(
                    f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; {hint}"
                ) from None

    def _chosen_account(self) -> tuple[pwd.struct_passwd | None, Account]:
        """Return the account to test jobs as, with its entry if root must switch to it."""
        name = self._account or self._accounts[0]
        if name not in self._accounts:
            raise SiteError(
                f"{name} is not mapped; give --account one of {', '.join(self._accounts[:10])}"
            )
        if not self._settings.shared:
            return None, own_account()
        entry = job_account(name, self._settings.lowest_uid)
        return entry, Account(name, Path(entry.pw_dir))

    def _scheduler(self, service: Service) -> str:
        """Query a service's scheduler. This uses a child, since root must never run an adapter."""
        (entry, account), sample = self._chosen_account(), None
        with suppress(GramError):  # The site's rules may require more attributes.
            sample = sample_job(self._settings, account, service.name, "&(executable=/bin/true)")
        if error := run_as(entry, _query_scheduler, service, account.name, sample):
            raise SiteError(error)
        return f"its scheduler replies to {account.name}"

    def _health(self) -> str:
        settings = settings_in_force(self._folder)
        with suppress(NotServing):
            health = call(settings, "health")
            failing = (service for service in health["services"] if service["status"] == "failing")
            reasons = (f"{service['name']}: {service['reason']}" for service in failing)
            if errors := [*health["faults"], *reasons]:
                raise SiteError(errors[0])
        if all(drain_reason(settings, name) is not None for name in settings.services):
            raise SiteError(ALL_ARE_DRAINED)
        return "no error is known"


def _can_append(path: Path) -> bool:
    path = Path(os.path.realpath(path))
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)


def _query_scheduler(service: Service, account: str, sample: Admitted | None) -> str:
    """Return an error message if the scheduler is down or would refuse the job, or else ""."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        ssh, seconds = service.ssh, service.command_seconds
        shell: Shell = SshShell(ssh, account, Path(folder), seconds) if ssh else LocalShell()
        try:
            scheduler = Scheduler(service, shell, account, 0)
            scheduler.poll([])
            scheduler.queues()
            if sample:
                job_folder = Path(sample.job.spec.remote_folder or sample.job.spec.folder)
                scheduler.dry_run(
                    scheduler.job(sample.description, job_folder, tag_of(sample.job.id, 1))
                )
        except Unavailable as error:
            hint = "check that the scheduler is up, and the service's command_environment"
            return f"its scheduler cannot be queried as {account}: {error}; {hint}"
        except Refused as error:
            hint = "fix the cause, or give the service `defaults` that the scheduler accepts"
            return f"its scheduler would refuse a plain job of {account}: {error}; {hint}"
    return ""
