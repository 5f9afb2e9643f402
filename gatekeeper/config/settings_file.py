"""The reader of gramway.toml, which checks each value and builds a `Settings`."""

import re
import shutil
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from adapters.service import CONTAINER_RUNTIMES, ContainerSettings, OwnLogin, Service
from gatekeeper.config import values as checked
from gatekeeper.config.application_sections import read_applications, read_confined
from gatekeeper.config.mapping_sections import read_issuers, read_map
from gatekeeper.config.policy import ServicePolicy
from gatekeeper.config.policy_sections import read_facts
from gatekeeper.config.service_sections import read_service
from gatekeeper.config.settings import FILE_NAME, FORMAT, STANDARD_SERVICES, Origin, Settings
from gatekeeper.config.source import SettingsSource, text_of
from gatekeeper.config.staging_section import read_staging
from gatekeeper.errors import SiteError
from gram.contacts import DEFAULT_SERVICE, SERVICE_NAME, find_service
from gsi.tokens import audiences_of
from rsl.errors import quoted
from rsl.parser import MAX_DEPTH

GRID_SECURITY_PATHS = {
    "trust_folder": "certificates",
    "host_certificate": "hostcert.pem",
    "host_key": "hostkey.pem",
    "grid_mapfile": "grid-mapfile",
    "vomsdir": "vomsdir",
}
_SECTIONS = (
    "environment",
    "services",
    "applications",
    "confined",
    "staging",
    "facts",
    "issuers",
    "map",
)
_PER_ACCOUNT_PATHS = {"jobs_folder": "jobs", "cache_folder": "cache"}

# The lowest and highest value of each integer setting. The defaults are in `Settings`.
BOUNDS = {
    "lowest_uid": (1, 1 << 32),
    "fork_slots": (1, 1 << 20),
    "max_request_bytes": (1 << 10, 8 << 20),
    "max_expanded_bytes": (1 << 10, 8 << 20),
    "max_rsl_depth": (3, MAX_DEPTH),  # Deeper nesting could overflow Python's stack.
    "max_count": (1, 1 << 20),
    "max_chain_length": (2, 100),
    "max_unauthenticated": (1, 1 << 20),
    "max_connections": (1, 1 << 20),
    "max_jobs": (1, 1 << 30),
    "max_managers": (2, 1 << 20),
    "min_free_megabytes": (0, 1 << 30),
}
# A site that only its owner can reach sets these to their highest values.
SIZE_LIMITS = ("max_request_bytes", "max_expanded_bytes")


def load(folder: Path) -> Settings:
    """Read the settings of the site in a folder. Raises `SiteError`."""
    path = folder / FILE_NAME
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise SiteError(f"{folder} is not a site; make one with: gramway init {folder}") from None
    except OSError:
        pass  # Reading the file will report the error.
    return settings_from(folder, Origin(text_of(path, "run as the site's owner"), {}))


def _check_format(value: object) -> int:
    if checked.integer(1, 1 << 30, value) != FORMAT:
        raise ValueError(f"is {value}, but this gramway reads only {FORMAT}; upgrade gramway")
    return FORMAT


SCALARS: dict[str, Callable[[object], object]] = {
    "format": _check_format,
    "shared": checked.flag,
    "require_crls": checked.flag,
    "host": checked.host,
    "listen": checked.address,
    "port": partial(checked.integer, 1, 65535),
    "monitor_port": partial(checked.integer, 1, 65535),
    "default_service": checked.text,
    "log_format": partial(checked.one_of, ("text", "json")),
    "job_ports": checked.ports,
    "key_reuse_seconds": checked.non_negative,
    "idle_manager_seconds": checked.non_negative,
    "cancel_grace_seconds": checked.non_negative,
    "keep_days": checked.non_negative,
    "keep_results_days": checked.positive,
    "handshake_seconds": checked.positive,
    "request_seconds": checked.positive,
    "ssh_address": checked.text,
    "idle_seconds": checked.positive,
    "login_seconds": checked.positive,
    **{key: partial(checked.integer, *bounds) for key, bounds in BOUNDS.items()},
    **dict.fromkeys([*GRID_SECURITY_PATHS, *_PER_ACCOUNT_PATHS], checked.text),
    **dict.fromkeys(["grid_security", "ban_list", "state_folder", "audit_log"], checked.text),
}


def settings_from(folder: Path, origin: Origin) -> Settings:
    """Build settings from their text. Raises `SiteError`.

    Whatever has to be looked up in other files is added to `origin`.
    """
    source, folder = SettingsSource(folder / FILE_NAME, origin, SCALARS), folder.resolve()
    source = source.parse().normalize_keys([*SCALARS, *_SECTIONS])
    values = source.check_all(SCALARS)
    values.pop("format", None)
    _resolve_paths(source, values, folder)
    if values.get("monitor_port") == values.get("port", Settings.port):
        source.refuse("monitor_port is the same as port; choose another", "monitor_port")
    environment = source.table("environment")
    misplaced = {name: "" for name in environment.entries if name in SCALARS}
    replace(source, entries=misplaced).normalize_keys([])
    services = _read_services(source.table("services"), folder)
    if "default_service" in values:
        values["default_service"] = _default_service(source, values["default_service"], services)
    elif "ssh_address" not in values:
        standard = {name: (Service(name=name), ServicePolicy()) for name in STANDARD_SERVICES}
        services = standard | services
    services = {
        name: (_for_kind_of_site(service, source, values, folder), policy)
        for name, (service, policy) in services.items()
    }
    default_service = values.get("default_service", DEFAULT_SERVICE)
    applications = read_applications(source.section("applications"), services, default_service)
    audience = audiences_of(values.get("host", Settings.host), values.get("port", Settings.port))
    issuers = read_issuers(source.section("issuers"), folder, audience)
    return Settings(
        issuers=issuers,
        map=tuple(read_map(source, issuers, is_shared=values.get("shared", False))),
        applications=applications,
        confined=read_confined(
            source.section("confined"), applications, [item.url for item in issuers.values()]
        ),
        staging=read_staging(source.section("staging"), folder),
        facts=read_facts(source),
        folder=folder,
        origin=origin,
        environment=environment.variables(),
        services={name: service for name, (service, _) in services.items()},
        policies={name: policy for name, (_, policy) in services.items()},
        **values,
    )


def _resolve_paths(source: SettingsSource, values: dict[str, Any], folder: Path) -> None:
    """Make each path in `values` absolute, and fill in the defaults of those that are missing."""

    def resolve(key: str, default: Path) -> None:
        values[key] = folder / source.expand_home(str(values.get(key, default)))

    resolve("grid_security", folder)
    for key, name in GRID_SECURITY_PATHS.items():
        resolve(key, values["grid_security"] / name)
    del values["grid_security"]
    resolve("ban_list", folder / "ban-list")
    resolve("state_folder", folder / "state")
    resolve("audit_log", values["state_folder"] / "audit.log")
    for key, name in _PER_ACCOUNT_PATHS.items():
        if not values.get("shared"):
            resolve(key, folder / name)
        elif re.match(r"~/|/.*\{account}", text := values.get(key, f"~/.gramway/{name}")):
            values[key] = Path(text)
        else:
            hint = 'start it with "~/", or give a full path with {account} in it'
            source.refuse(f"{key} must differ for each account; {hint}", key)


def _read_services(
    source: SettingsSource, folder: Path
) -> dict[str, tuple[Service, ServicePolicy]]:
    services = {}
    for name in source.entries:
        if not re.fullmatch(SERVICE_NAME, name) or name.lower() in services:
            source.refuse("a service needs a unique name of letters, digits and hyphens", name)
        services[name.lower()] = read_service(source.section(name), name, folder)
    return services


def _for_kind_of_site(
    service: Service, source: SettingsSource, values: dict[str, Any], folder: Path
) -> Service:
    """Return a service with the settings that follow from the site being shared, or an SSH site."""
    if values.get("shared"):
        if "ssh_address" in values:
            source.refuse("only a personal site can use a user's own SSH login", "ssh_address")
        return replace(service, scheduler_options=service.scheduler_options or ())
    if service.ssh and (address := values.get("ssh_address")):
        seconds = values.get("login_seconds", Settings.login_seconds)
        own_login = OwnLogin(address, str(folder.parent), seconds)
        return replace(service, ssh=replace(service.ssh, own_login=own_login))
    if not (service.ssh or service.container.runtime):  # A personal site needs no setting for it.
        runtime = next(filter(None, map(shutil.which, CONTAINER_RUNTIMES)), "")
        return replace(service, container=ContainerSettings(runtime=runtime))
    return service


def _default_service(source: SettingsSource, written: str, services: Collection[str]) -> str:
    name = find_service(written.strip().lower(), services)
    if not name:
        hint = f"use {', '.join(services)}" if services else "add a [services] section for it"
        source.refuse(f"there is no service {quoted(written)}; {hint}", "default_service")
    if name != DEFAULT_SERVICE and DEFAULT_SERVICE in services:
        source.refuse(
            f"{DEFAULT_SERVICE} is another name for {name}; remove [services.{DEFAULT_SERVICE}]",
            "default_service",
        )
    return name
