"""Readers of the `[applications.NAME]` and `[confined]` sections of gramway.toml."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from adapters.service import Service
from gatekeeper.config import values as checked
from gatekeeper.config.applications import NEVER_ALLOWED, Application
from gatekeeper.config.policy import ServicePolicy
from gatekeeper.config.policy_sections import check_defaults, with_own_rules
from gatekeeper.config.source import SettingsSource
from gram.attributes import KNOWN_BY_CANONICAL
from gram.contacts import DEFAULT_SERVICE, SERVICE_NAME, find_service
from gram.resources import JobType
from gsi.names import Fields, fields
from rsl.errors import did_you_mean, quoted
from rsl.tree import canonical


def _patterns(value: object) -> tuple[str, ...]:
    patterns = checked.texts(value)
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"has {quoted(pattern)}, which is not a valid regular expression: {error}"
            ) from None
    return patterns


def _progress(value: object) -> tuple[str, ...]:
    if not all(re.compile(pattern).groupindex for pattern in _patterns(value)):
        raise ValueError("needs a named group in each pattern, as in '(?P<percent>\\d+)% done'")
    return _patterns(value)


def _setup(value: object) -> str:
    return checked.shell_code("\n".join(checked.texts(value)) if isinstance(value, list) else value)


def _executable(value: object) -> str:
    text = checked.text(value)
    if not text.startswith("/"):
        raise ValueError("takes the program's full path")
    return text


_VALUE_CHECKS: dict[str, Callable[[object], object]] = {
    "executable": _executable,
    "service": checked.text,
    "job_type": partial(checked.one_of, list(JobType)),
    "setup": _setup,
    "progress": _progress,
    "arguments": _patterns,
    "attributes": checked.texts,
}
KEYS = (*_VALUE_CHECKS, "defaults", "ceilings")

_Services = Mapping[str, tuple[Service, ServicePolicy]]


def read_applications(
    source: SettingsSource, services: _Services, default_service: str
) -> dict[str, Application]:

    applications: dict[str, Application] = {}
    for name in source.entries:
        if not re.fullmatch(SERVICE_NAME, name) or name.lower() in applications:
            source.refuse("an application needs a unique name of letters and digits", name)
        section = source.section(name).normalize_keys(KEYS)
        applications[name.lower()] = _read_application(section, name, services, default_service)
    return applications


def _read_application(
    source: SettingsSource, name: str, services: _Services, default_service: str
) -> Application:
    """Read one application's section. Of its ceiling and its service's, the lower applies."""
    if "executable" not in source.entries:
        source.refuse(f'{name} has no executable; add executable = "/full/path"', name)
    values = source.check_all(_VALUE_CHECKS)
    written = values.pop("service", DEFAULT_SERVICE).lower()
    written = default_service if written == DEFAULT_SERVICE else written
    service_name = find_service(written, services)
    if not service_name:
        source.refuse(
            f"there is no service {quoted(written)}; use {', '.join(services)}", "service"
        )
    service, inherited = services[service_name]
    policy = with_own_rules(source, inherited)
    lowest = {
        key: min(ceiling, inherited.ceilings.get(key, ceiling))
        for key, ceiling in policy.ceilings.items()
    }
    policy = replace(policy, ceilings={**inherited.ceilings, **lowest})
    check_defaults(source, service, policy)
    known = KNOWN_BY_CANONICAL | {canonical(added): added for added in policy.added}
    for attribute in values.get("attributes", ()):
        if canonical(attribute) not in known:
            hint = did_you_mean(attribute, known.values())
            source.refuse(f"unknown attribute {quoted(attribute)}{hint}", "attributes")
        if known[canonical(attribute)] in NEVER_ALLOWED:
            source.refuse(
                f"{attribute} would let a job escape the confinement; remove it", "attributes"
            )
    return Application(name=name.lower(), service=service_name, policy=policy, **values)


def read_confined(
    source: SettingsSource, applications: Mapping[str, Application], issuer_urls: Collection[str]
) -> dict[Fields, tuple[str, ...]]:
    """Return the applications that each confined identity may run.

    Each key must look like an identity, since a key that matches nobody leaves a user unconfined.
    """

    confined: dict[Fields, tuple[str, ...]] = {}
    for written in source.entries:
        identity = written.strip()
        is_listed = identity.partition(",")[0] in issuer_urls
        if not re.fullmatch(".+,.+" if is_listed else r"/[\w.]+=.*", identity):
            example = '"/O=Example/CN=Full Name" = ["application"]'
            source.refuse(f"write {example}, or an issuer's url, a comma and a subject", written)
        names = tuple(name.lower() for name in source.check(written, checked.texts))
        for name in (name for name in names if name not in applications):
            hint = did_you_mean(name, applications) or "; define it under [applications]"
            source.refuse(f"unknown application {quoted(name)}{hint}", written)
        confined[fields(identity)] = confined.get(fields(identity), ()) + names
    return confined
