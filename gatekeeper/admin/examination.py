"""What `gramway admin check` looks at. Each step says what it found, or raises its fault."""

import logging
import multiprocessing
import os
import pwd
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from adapters.commands import LocalShell, Shell
from adapters.errors import Unavailable
from adapters.scheduler import Scheduler
from adapters.service import FORK, Service
from adapters.ssh import SshShell
from gatekeeper import safety
from gatekeeper.accounts import acting_as_owner_of, become, check_account, job_account, own_account
from gatekeeper.admin.calling import NotServing, call, settings_in_force
from gatekeeper.admin.certificates import CertificateChecks, reading
from gatekeeper.config import settings_file
from gatekeeper.drains import is_disk_full
from gatekeeper.errors import SiteError
from gatekeeper.launcher import CLEAN_ENVIRONMENT
from gatekeeper.logs import warnings_to
from gatekeeper.settings import Settings
from gatekeeper.stored import schema
from gatekeeper.stored.records import open_records
from gram.steps import Steps
from gsi.gridmap import BanList, GridMap
from gsi.listener import listen

T = TypeVar("T")


class Examination:
    """Its steps raise `SiteError`, `GsiError` or `OSError`."""

    def __init__(self, folder: Path, account: str | None, warn: Callable[[str], object]) -> None:
        self._folder, self._account, self._warn = folder, account, warn

    def steps(self) -> Steps:
        yield "settings", self._settings
        yield "permissions", self._permissions
        yield "trust", self._trust
        yield "certificate", self._certificate
        yield "users", self._users
        yield "store", self._store
        yield "audit", self._audit
        yield "port", self._port
        for service in self._site.services.values():
            if service.signature != FORK:
                yield service.name, partial(self._scheduler, service)

    def rehearse_reload(self) -> Settings:
        """Tries what would leave the site of no use, and gives the new settings."""
        self._settings()
        self._permissions()
        site, old = self._site, settings_in_force(self._folder)
        safety.check_change(old, site)
        certificates = CertificateChecks(site, self._warn)
        certificates.ca_files()
        host = certificates.host()
        if (site.host, site.host_certificate) != (old.host, old.host_certificate):
            certificates.check_name(host)
        self._mapped()
        self._audit()
        self._port()
        return site

    def _settings(self) -> str:
        self._site = site = settings_file.load(self._folder)
        return f"a {'shared' if site.shared else 'personal'} site, with {', '.join(site.services)}"

    def _permissions(self) -> str:
        self._keeper = safety.check(self._site)
        return f"only {own_account().name} can change it"

    def _trust(self) -> str:
        return CertificateChecks(self._site, self._warn).trust()

    def _certificate(self) -> str:
        return CertificateChecks(self._site, self._warn).host_certificate()

    def _mapped(self) -> list[str]:
        site = self._site
        with warnings_to(self._warn):
            with reading(site.ban_list, "mend or remove it"):
                BanList(site.ban_list).all()
            with reading(site.grid_mapfile, "restore it"):
                return list(GridMap(site.grid_mapfile).all_accounts())

    def _users(self) -> str:
        site, self._usable = self._site, []
        for name in self._mapped():
            try:
                check_account(name, site.lowest_uid, shared=site.shared)
                self._usable.append(name)
            except ValueError as error:
                self._warn(f"{site.grid_mapfile} names {name}, but {error}; correct it")
        if not self._usable:
            raise SiteError(f"{site.grid_mapfile} lets nobody in; map an identity to an account")
        return f"{len(self._usable)} account(s) are mapped"

    def _store(self) -> str:
        site = self._site
        if is_disk_full(site):
            raise SiteError("the disk is so full that new jobs are refused; make room on it")
        if not (path := site.state_folder / schema.FILE_NAME).exists():
            return "none yet; serve makes it"
        with acting_as_owner_of(site.state_folder), open_records(site.state_folder) as records:
            if (verdict := records.database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise SiteError(f"{path} is damaged ({verdict}); restore it from a backup")
            count = sum(records.counts().values())
        return f"{count:,} job(s), with {shutil.disk_usage(path).free >> 20:,} MB free"

    def _audit(self) -> str:
        site = self._site
        is_to_come = site.audit_log.parent == site.state_folder and not os.path.lexists(
            site.audit_log
        )
        if not (is_to_come or _run_as(self._keeper, _can_append, site.audit_log)):
            name = self._keeper.pw_name if self._keeper else own_account().name
            raise SiteError(f"{name} cannot write {site.audit_log}; let it, or change audit_log")
        return str(site.audit_log)

    def _port(self) -> str:
        site, served = self._site, settings_in_force(self._folder)
        with suppress(NotServing):
            status = call(served, "health")["status"]
            self._check_ports(ours={served.port, served.monitor_port})
            if served.origin != site.origin:
                self._warn("it is being served with other settings; run gramway admin reload")
            return f"it is being served, and is {status}"
        self._check_ports(ours=set())
        return f"{site.port} is free; it is not being served"

    def _check_ports(self, ours: set[int | None]) -> None:
        site = self._site
        ports = [("port", site.listen, site.port), ("monitor_port", "127.0.0.1", site.monitor_port)]
        for key, address, port in ports:
            try:
                if port and port not in ours:
                    listen(address, range(port, port + 1)).close()
            except OSError as error:
                cure = f"stop what has it, or change {key}"
                raise SiteError(
                    f"port {port} cannot be had: {os.strerror(error.errno or 0)}; {cure}"
                ) from None

    def _scheduler(self, service: Service) -> str:
        """In a child, since an adapter is never run by root for a shared site."""
        name = self._account or self._usable[0]
        if name not in self._usable:
            raise SiteError(
                f"{name} is not mapped; give --account one of {', '.join(self._usable[:10])}"
            )
        entry = job_account(name, self._site.lowest_uid) if self._site.shared else None
        if trouble := _run_as(entry, _ask, service, name):
            cure = "check that the scheduler is up, and the service's command_environment"
            raise SiteError(f"its scheduler cannot be asked as {name}: {trouble}; {cure}")
        return f"its scheduler answers {name}"


def _run_as(entry: pwd.struct_passwd | None, function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _enter, (entry,)) as child:
        return child.submit(function, *arguments).result()


def _enter(entry: pwd.struct_passwd | None) -> None:
    logging.disable()  # whatever it would log is raised as well
    if entry:
        become(entry)
        os.environ.clear()
        os.environ.update(CLEAN_ENVIRONMENT)


def _can_append(path: Path) -> bool:
    path = Path(os.path.realpath(path))
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    return os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)


def _ask(service: Service, account: str) -> str:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        ssh, seconds = service.ssh, service.command_seconds
        shell: Shell = SshShell(ssh, account, Path(folder), seconds) if ssh else LocalShell()
        try:
            scheduler = Scheduler(service, shell, account, 0)
            scheduler.poll([])
            scheduler.queues()
        except Unavailable as error:
            return str(error)
    return ""
