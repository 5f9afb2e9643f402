"""Reading a `[services.NAME]` section of gramway.toml."""

import os
import re
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from adapters import registry
from adapters.base import Adapter
from adapters.directives import PLACEHOLDER
from adapters.perl import Perl
from adapters.service import FORK, Service, Ssh
from gatekeeper.config import values as checked
from gatekeeper.config.policy import Policy, Rule, read_rules
from gatekeeper.config.policy_sections import check_defaults, read_facts, with_own_rules
from gatekeeper.config.source import Source
from gatekeeper.config.text import rvf_text
from gram.attributes import ATTRIBUTES
from rsl.errors import did_you_mean
from rsl.tree import canonical

_PLAIN: dict[str, Callable[[object], object]] = {
    "command_seconds": checked.seconds,
    "poll_seconds": checked.seconds,
    "lag_seconds": checked.amount,
    "info_seconds": checked.amount,
    "mpi_launcher": checked.shell_code,
    "launcher": checked.shell_code,
    "prologue": checked.shell_code,
    "epilogue": checked.shell_code,
    "directives": checked.texts,
    "licenses": checked.texts,
    "check_files": checked.flag,
}
_TABLES = ("ssh", "options", "command_environment", "defaults", "ceilings", "facts")
KEYS = ("adapter", "rvf", *_PLAIN, *_TABLES)

_SSH: dict[str, Callable[[object], object]] = {
    **dict.fromkeys((field.name for field in fields(Ssh)), checked.text),
    "host": checked.host,
    "port": partial(checked.whole, 1, 65535),
}
_GLOBUS_RVF_FOLDERS = ("/usr/share/globus/globus_gram_job_manager", "/etc/globus/gram")


class ServiceReader:
    """Its methods raise `SiteError`."""

    def __init__(self, source: Source, folder: Path, name: str, table: dict[str, Any]) -> None:
        self._source, self._folder, self._name = source.after(name), folder, name
        self._given = self._source.known(table, KEYS)

    def read(self) -> tuple[Service, Policy]:
        source, given = self._source, self._given
        if "adapter" not in given:
            source.refuse(f'{self._name} has no adapter; add adapter = "fork"', self._name)
        adapter = source.checked("adapter", self._adapter, given["adapter"])
        values = {
            key: source.checked(key, _PLAIN[key], given[key]) for key in _PLAIN if key in given
        }
        if adapter == FORK:
            values.setdefault("lag_seconds", 0)
        for line in values.get("directives", ()):
            if adapter == FORK or adapter.startswith("perl:"):
                source.refuse(f"{adapter} reads no directives; use a prologue", "directives")
            if adapter.startswith("/") and not line.startswith("#"):
                source.refuse(
                    'for a script, write each directive whole, with its "#"', "directives"
                )
        kind = Perl if adapter.startswith("perl:") else registry.BUILT_IN.get(adapter)
        service = Service(
            name=self._name.lower(),
            adapter=adapter,
            ssh=self._ssh() if "ssh" in given else None,
            options=self._options(kind),
            command_environment=source.variables(source.table("command_environment", given)),
            facts=read_facts(source, given),
            **values,
        )
        policy = self._policy(adapter, kind)
        self._check_placeholders(service, policy)
        check_defaults(source, service, policy)
        return service, policy

    def _adapter(self, value: object) -> str:
        resolve = partial(registry.resolve, folder=self._folder)
        return self._source.found("adapter", checked.text(value), resolve)

    def _ssh(self) -> Ssh:
        source = self._source.after("ssh")
        given = source.known(source.table("ssh", self._given), _SSH)
        if "host" not in given:
            source.refuse('ssh has no host; add host = "login.example.org"', "ssh")
        values = {key: source.checked(key, _SSH[key], value) for key, value in given.items()}
        if values.get("key", "").endswith(".pub"):
            source.refuse("key is the private one; leave out .pub", "key")
        for key in {"key", "known_hosts"} & values.keys():
            if not values[key].startswith("~/"):  # which is each account's own
                values[key] = str(self._folder / values[key])
        for key, starts in [("home", ("/",)), ("jobs_folder", ("/", "~/"))]:
            if not values.get(key, "/").startswith(starts):
                source.refuse(f"{key} is on that host; start it with {' or '.join(starts)}", key)
        return Ssh(**values)

    def _options(self, kind: type[Adapter] | None) -> dict[str, str]:
        table = self._source.table("options", self._given)
        if kind:
            table = self._source.known(table, kind.default_options)
        options = {name.lower(): text for name, text in self._source.variables(table).items()}
        for name, choices in (kind._option_choices if kind else {}).items():
            if options.get(name, choices[0]) not in choices:
                self._source.refuse(f"{name} takes one of {', '.join(choices)}", name)
        return options

    def _policy(self, adapter: str, kind: type[Adapter] | None) -> Policy:
        source, given = self._source, self._given
        named = source.checked("rvf", checked.texts, given.get("rvf", []))
        files = [self._folder / source.expanded(name) for name in named]
        if kind is Perl:  # where Globus would look
            usual = (f"{folder}/{adapter[5:]}.rvf" for folder in _GLOBUS_RVF_FOLDERS)
            files = [
                Path(each) for each in usual if source.found("file", each, os.path.exists)
            ] + files
        own = {canonical(name): Rule(name) for name in (kind._attributes if kind else ())}
        is_one = bool(kind and kind._has_one_memory_figure)
        texts = [(each, source.found("rvf", str(each), rvf_text)) for each in files]
        policy = Policy(own | read_rules(texts), has_one_memory_figure=is_one, files=tuple(files))
        return with_own_rules(source, given, policy)

    def _check_placeholders(self, service: Service, policy: Policy) -> None:
        for key in ("launcher", "mpi_launcher"):
            if set(PLACEHOLDER.findall(getattr(service, key))) - {"count"}:
                self._source.refuse(f"{key} can hold {{count}}, but no other name", key)
        known = [*ATTRIBUTES, *policy.added]
        for name in re.findall(PLACEHOLDER, "\n".join(service.directives)):
            if canonical(name) not in map(canonical, known):
                hint = did_you_mean(name, known) or "; add it in an RVF file"
                self._source.refuse(f"{{{name}}} is no attribute{hint}", "directives")
