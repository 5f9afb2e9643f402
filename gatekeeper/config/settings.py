"""A site's settings, with their defaults."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from adapters.registry import ALIASES
from adapters.service import Fact, Service
from gass.rules import StagingRules
from gatekeeper.config.applications import Application
from gatekeeper.config.mapping import Issuer, MapEntry, Targets
from gatekeeper.config.policy import ServicePolicy
from gram.contacts import DEFAULT_PORT, DEFAULT_SERVICE, find_service, host_and_port
from gram.errors import Code, GramError
from gsi.gridmap import BanList, FileReader, GridMap
from gsi.names import Fields
from gsi.names import fields as name_fields
from gsi.trust import MAX_CHAIN_LENGTH
from jobmanager.model.job import Job
from rsl.errors import MAX_LENGTH, quoted
from rsl.evaluate import MAX_EXPANSION
from rsl.parser import MAX_DEPTH

FILE_NAME = "gramway.toml"
FORMAT = 1

# These services use fork, unless the site sets `default_service` or has sections of these names.
STANDARD_SERVICES = (DEFAULT_SERVICE, f"{DEFAULT_SERVICE}-fork")


class Origin(NamedTuple):
    """The inputs from which settings were read. Reading them again gives the same settings."""

    text: str  # the text of gramway.toml
    found: dict[str, Any]  # the results of `SettingsSource.look_up`, in JSON's types


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A site's settings. etc/gramway.toml says what each one means."""

    folder: Path
    origin: Origin = field(repr=False, compare=False)
    shared: bool = False
    lowest_uid: int = 1000
    host: str = "localhost"
    listen: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    job_ports: range | None = None
    trust_folder: Path
    require_crls: bool = False
    host_certificate: Path
    host_key: Path
    grid_mapfile: Path
    vomsdir: Path
    ban_list: Path
    state_folder: Path
    audit_log: Path
    # This and `cache_folder` may hold `~` or `{account}`; see `Account.expand`.
    jobs_folder: Path
    cache_folder: Path
    monitor_port: int | None = None
    log_format: str = "text"
    key_reuse_seconds: float = 3600
    idle_manager_seconds: float = 10
    cancel_grace_seconds: float = 5
    keep_days: float = 7
    keep_results_days: float | None = None
    fork_slots: int = 1024
    max_request_bytes: int = MAX_LENGTH
    max_expanded_bytes: int = MAX_EXPANSION
    max_rsl_depth: int = MAX_DEPTH
    max_count: int = 4096
    max_chain_length: int = MAX_CHAIN_LENGTH
    max_unauthenticated: int = 2000
    max_connections: int = 1000
    max_jobs: int = 200_000
    max_managers: int = 400
    min_free_megabytes: int = 512
    handshake_seconds: float = 20
    request_seconds: float = 60
    ssh_address: str = ""
    idle_seconds: float = 300
    login_seconds: float = 4 * 3600
    environment: dict[str, str] = field(default_factory=dict)
    facts: Mapping[str, Fact] = field(default_factory=dict)
    staging: StagingRules = field(default_factory=StagingRules)
    default_service: str = DEFAULT_SERVICE
    services: Mapping[str, Service]
    policies: Mapping[str, ServicePolicy]  # by the name of the service
    applications: Mapping[str, Application]
    confined: Mapping[Fields, tuple[str, ...]]
    issuers: Mapping[str, Issuer]
    map: tuple[MapEntry, ...]

    @property
    def contact(self) -> str:
        return host_and_port(self.host, self.port)

    def targets_with(self, gridmap: GridMap) -> Targets:
        return Targets.of([*gridmap.all_accounts(), *(entry.target for entry in self.map)])

    def with_issuer_url(self, text: str) -> str:
        """Replace the issuer's name in `NAME,SUBJECT`, which may be in quotes, by its URL."""
        match = re.match(r"(\W?)([\w.-]+)\s*,", text)
        issuer = self.issuers.get(match[2].lower()) if match else None
        return f"{match[1]}{issuer.url},{text[match.end() :]}" if match and issuer else text

    def bans(self, read: FileReader = Path.read_bytes) -> BanList:
        return BanList(self.ban_list, read, self.with_issuer_url)

    def staging_for(self, *, is_confined: bool) -> StagingRules:
        """Return the rules for a job. Only a personal site opens its own addresses to staging."""
        return replace(self.staging, guards_own_addresses=self.shared or is_confined)

    def max_workers_for(self, job: Job) -> int:
        """Return how many tasks of an array on fork may run at once."""
        application = self.applications.get(job.spec.application)
        policy = application.policy if application else self.policies.get(job.spec.service)
        cpus = min(self.max_count, policy.ceilings.get("count", math.inf) if policy else math.inf)
        return max(1, min(self.fork_slots, int(cpus) // job.spec.count))

    def service_of(self, job: Job) -> Service | None:
        """Return a job's service, or None if that no longer uses the scheduler that has the job."""
        service = self.services.get(job.spec.service)
        if service and service.signature == job.spec.adapter and not job.spec.is_helper:
            return service
        return None if job.is_batch else Service(name=job.spec.service)

    def service_named(self, name: str) -> str:
        """Return the site's own name for a service that a client names. Raises `GramError`."""
        if self.ssh_address:
            return self._ssh_service_named(name.lower().removeprefix(f"{DEFAULT_SERVICE}-"))
        if name.lower() == DEFAULT_SERVICE:
            return self.default_service
        if name.lower() not in self.services:
            message = (
                f"the site has no service {quoted(name)}; use one of {', '.join(self.services)}"
            )
            raise GramError(Code.UNKNOWN_SERVICE, message)
        return name.lower()

    def _ssh_service_named(self, name: str) -> str:
        """At an SSH site, each service has the name of its scheduler."""
        service = self.default_service if name == DEFAULT_SERVICE else ALIASES.get(name, name)
        service = "pbs" if service in ("openpbs", "torque") else service
        if service in self.services:
            return service
        what = "no scheduler" if name == DEFAULT_SERVICE else f"no scheduler {quoted(name)}"
        choices = " or ".join(f"{self.ssh_address}/{other}" for other in self.services)
        raise GramError(
            Code.UNKNOWN_SERVICE,
            f"the login at {self.ssh_address} has {what} on its PATH; use {choices}, where fork is "
            "the login node itself, or correct the PATH and run gramway check",
        )

    def service_by_short_name(self, name: str) -> str:
        """Return the full name of a service, given with or without "jobmanager-".

        This is for names that an admin types. Raises `GramError`.
        """
        return self.service_named(find_service(name.lower(), self.services) or name)

    def check_confinement(self, job: Job) -> None:
        """Raise `GramError` if a job's owner is confined but the job is not.

        Such a job runs in the account's home. It is a helper job, or is older than the confinement.
        """
        is_unconfined = job.spec.is_helper or not job.spec.is_confined
        if is_unconfined and self.confinement_of(job.spec.identity) is not None:
            message = (
                "you are confined to applications, and this job is not one; submit an application"
            )
            raise GramError(Code.NOT_THE_OWNER, message)

    def confinement_of(self, identity: str) -> tuple[str, ...] | None:
        """Return the applications that an identity may run, or None if it may run anything."""
        return self.confined.get(name_fields(identity)) if self.confined else None
