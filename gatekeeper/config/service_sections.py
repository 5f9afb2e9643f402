"""The reader of a `[services.NAME]` section of gramway.toml."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from adapters import registry
from adapters.base import Adapter
from adapters.directives import PLACEHOLDER
from adapters.perl import Perl
from adapters.service import FORK, ContainerSettings, Service, Ssh
from gatekeeper.config import values as checked
from gatekeeper.config.policy import AttributeRule, ServicePolicy, read_rules
from gatekeeper.config.policy_sections import check_defaults, read_facts, with_own_rules
from gatekeeper.config.source import SettingsSource, rvf_text
from gram.attributes import ATTRIBUTES
from rsl.errors import did_you_mean
from rsl.tree import canonical

_VALUE_CHECKS: dict[str, Callable[[object], object]] = {
    "command_seconds": checked.positive,
    "poll_seconds": checked.positive,
    "lag_seconds": checked.non_negative,
    "info_seconds": checked.non_negative,
    "mpi_launcher": checked.shell_code,
    "launcher": checked.shell_code,
    "prologue": checked.shell_code,
    "epilogue": checked.shell_code,
    "directives": checked.texts,
    "licenses": checked.texts,
    "check_files": checked.flag,
    "scheduler_options": checked.texts,
}
_TABLES = ("ssh", "container", "options", "command_environment", "defaults", "ceilings", "facts")
KEYS = ("adapter", "rvf", *_VALUE_CHECKS, *_TABLES)

_SSH_CHECKS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("user", "key", "known_hosts", "home", "jobs_folder", "scratch"), checked.text),
    "host": checked.host,
    "port": partial(checked.integer, 1, 65535),
}
_CONTAINER_CHECKS: dict[str, Callable[[object], object]] = {
    "runtime": checked.text,
    **dict.fromkeys(("options", "binds", "images"), checked.texts),
}
_GLOBUS_RVF_FOLDERS = ("/usr/share/globus/globus_gram_job_manager", "/etc/globus/gram")


def read_service(section: SettingsSource, name: str, folder: Path) -> tuple[Service, ServicePolicy]:
    """Read one service's section. Raises `SiteError`."""
    source = section.normalize_keys(KEYS)
    if "adapter" not in source.entries:
        source.refuse(f'{name} has no adapter; add adapter = "fork"', name)
    adapter = source.check("adapter", partial(_adapter, source, folder))
    values = source.check_all(_VALUE_CHECKS)
    if adapter == FORK:
        values.setdefault("lag_seconds", 0)
    for line in values.get("directives", ()):
        if adapter == FORK or adapter.startswith("perl:"):
            source.refuse(f"{adapter} reads no directives; use a prologue", "directives")
        if adapter.startswith("/") and not line.startswith("#"):
            source.refuse('for a script, write each directive in full, with its "#"', "directives")
    adapter_class = Perl if adapter.startswith("perl:") else registry.BUILT_IN.get(adapter)
    service = Service(
        name=name.lower(),
        adapter=adapter,
        ssh=_ssh(source.section("ssh"), folder) if "ssh" in source.entries else None,
        container=_container(source.section("container")),
        options=_options(source.table("options"), adapter_class),
        command_environment=source.table("command_environment").variables(),
        facts=read_facts(source),
        **values,
    )
    policy = _policy(source, folder, adapter, adapter_class or Adapter)
    _check_placeholders(source, service, policy)
    check_defaults(source, service, policy)
    return service, policy


def _adapter(source: SettingsSource, folder: Path, value: object) -> str:
    return source.look_up("adapter", checked.text(value), partial(registry.resolve, folder=folder))


def _ssh(section: SettingsSource, folder: Path) -> Ssh:
    source = section.normalize_keys(_SSH_CHECKS)
    if "host" not in source.entries:
        source.refuse('ssh has no host; add host = "login.example.org"', "ssh")
    values = source.check_all(_SSH_CHECKS)
    if values.get("key", "").endswith(".pub"):
        source.refuse("key must name the private key; leave out .pub", "key")
    for key in {"key", "known_hosts"} & values.keys():
        if not values[key].startswith("~/"):  # `~` is expanded later, for each account.
            values[key] = str(folder / values[key])
    for key, prefixes in [("home", ("/",)), ("scratch", ("/",)), ("jobs_folder", ("/", "~/"))]:
        if not values.get(key, "/").startswith(prefixes):
            source.refuse(
                f"{key} is a path on the SSH host; start it with {' or '.join(prefixes)}", key
            )
    return Ssh(**values)


def _container(section: SettingsSource) -> ContainerSettings:
    source = section.normalize_keys(_CONTAINER_CHECKS)
    if source.entries and "runtime" not in source.entries:
        source.refuse('container has no runtime; add runtime = "apptainer"', "container")
    return ContainerSettings(**source.check_all(_CONTAINER_CHECKS))


def _options(source: SettingsSource, adapter_class: type[Adapter] | None) -> dict[str, str]:
    if adapter_class:
        source = source.normalize_keys(adapter_class.default_options)
    options = {name.lower(): text for name, text in source.variables().items()}
    for name, choices in (adapter_class or Adapter)._option_choices.items():
        if options.get(name, choices[0]) not in choices:
            source.refuse(f"{name} takes one of {', '.join(choices)}", name)
    return options


def _policy(
    source: SettingsSource, folder: Path, adapter: str, adapter_class: type[Adapter]
) -> ServicePolicy:
    rvf_names = source.check_all({"rvf": checked.texts}).get("rvf", ())
    files = [folder / source.expand_home(name) for name in rvf_names]
    if adapter_class is Perl:  # Read the module's RVF files from where Globus would.
        paths = (f"{parent}/{adapter[5:]}.rvf" for parent in _GLOBUS_RVF_FOLDERS)
        present = (path for path in paths if source.look_up("file", path, os.path.exists))
        files = [*map(Path, present), *files]

    adapter_rules = {canonical(name): AttributeRule(name) for name in adapter_class._attributes}
    texts = [(path, source.look_up("rvf", str(path), rvf_text)) for path in files]
    policy = ServicePolicy(
        adapter_rules | read_rules(texts),
        has_one_memory_figure=adapter_class._has_one_memory_figure,
        files=tuple(files),
    )
    return with_own_rules(source, policy)


def _check_placeholders(source: SettingsSource, service: Service, policy: ServicePolicy) -> None:
    for key in ("launcher", "mpi_launcher"):
        if set(PLACEHOLDER.findall(getattr(service, key))) - {"count"}:
            source.refuse(f"{key} can hold {{count}}, but no other name", key)
    known = [*ATTRIBUTES, *policy.added]
    for name in re.findall(PLACEHOLDER, "\n".join(service.directives)):
        if canonical(name) not in map(canonical, known):
            hint = did_you_mean(name, known) or "; add it in an RVF file"
            source.refuse(f"{{{name}}} is not a known attribute{hint}", "directives")
