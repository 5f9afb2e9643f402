"""Reading the `[applications.NAME]` and `[confined]` sections of gramway.toml."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from adapters.service import Service
from gatekeeper.config import values as checked
from gatekeeper.config.applications import NEVER_ALLOWED, Application
from gatekeeper.config.policy import Policy
from gatekeeper.config.policy_sections import check_defaults, with_own_rules
from gatekeeper.config.source import Source
from gram.attributes import KNOWN_BY_CANONICAL
from gram.contacts import DEFAULT_SERVICE, SERVICE_NAME
from gram.resources import JobType
from gsi.names import Fields, fields
from rsl.errors import did_you_mean, quoted
from rsl.tree import canonical


def _patterns(value: object) -> tuple[str, ...]:
    for pattern in (patterns := checked.texts(value)):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(
                f"has {quoted(pattern)}, which is no regular expression: {error}"
            ) from None
    return patterns


def _progress(value: object) -> tuple[str, ...]:
    if not all(re.compile(pattern).groupindex for pattern in _patterns(value)):
        raise ValueError("needs a named group in each pattern, as in '(?P<percent>\\d+)% done'")
    return _patterns(value)


def _setup(value: object) -> str:
    return checked.shell_code("\n".join(checked.texts(value)) if isinstance(value, list) else value)


def _executable(value: object) -> str:
    if not (text := checked.text(value)).startswith("/"):
        raise ValueError("takes the program's full path")
    return text


_PLAIN: dict[str, Callable[[object], object]] = {
    "executable": _executable,
    "service": checked.text,
    "job_type": partial(checked.one_of, list(JobType)),
    "setup": _setup,
    "progress": _progress,
    "arguments": _patterns,
    "attributes": checked.texts,
}
KEYS = (*_PLAIN, "defaults", "ceilings")

_Services = Mapping[str, tuple[Service, Policy]]


def read_applications(
    source: Source, table: dict[str, Any], services: _Services, default_service: str
) -> dict[str, Application]:
    applications: dict[str, Application] = {}
    for name in table:
        if not re.fullmatch(SERVICE_NAME, name) or name.lower() in applications:
            source.refuse("an application needs a name of its own, of letters and digits", name)
        section = source.after(name)
        given = section.known(source.table(name, table), KEYS)
        applications[name.lower()] = _application(section, name, given, services, default_service)
    return applications


def _application(
    source: Source, name: str, given: dict[str, Any], services: _Services, default_service: str
) -> Application:
    if "executable" not in given:
        source.refuse(f'{name} has no executable; add executable = "/full/path"', name)
    values = {key: source.checked(key, _PLAIN[key], given[key]) for key in _PLAIN if key in given}
    written = values.pop("service", DEFAULT_SERVICE).lower()
    written = default_service if written == DEFAULT_SERVICE else written
    named = next(
        (each for each in (written, f"{DEFAULT_SERVICE}-{written}") if each in services), ""
    )
    if not named:
        source.refuse(
            f"there is no service {quoted(written)}; use {', '.join(services)}", "service"
        )
    service, inherited = services[named]
    policy = with_own_rules(source, given, inherited)
    lowest = {
        key: min(each, inherited.ceilings.get(key, each)) for key, each in policy.ceilings.items()
    }
    policy = replace(policy, ceilings={**inherited.ceilings, **lowest})
    check_defaults(source, service, policy)
    known = KNOWN_BY_CANONICAL | {canonical(each): each for each in policy.added}
    for attribute in values.get("attributes", ()):
        if canonical(attribute) not in known:
            hint = did_you_mean(attribute, known.values())
            source.refuse(f"unknown attribute {quoted(attribute)}{hint}", "attributes")
        if known[canonical(attribute)] in NEVER_ALLOWED:
            source.refuse(f"{attribute} would undo a confinement; remove it", "attributes")
    return Application(name=name.lower(), service=named, policy=policy, **values)


def read_confined(
    source: Source, table: dict[str, Any], applications: Mapping[str, Application]
) -> dict[Fields, tuple[str, ...]]:
    """A name that matches nobody would leave someone free, so each must look like an identity."""
    confined: dict[Fields, tuple[str, ...]] = {}
    for written, value in table.items():
        if not re.match(r"/[\w.]+=", identity := written.strip()):
            source.refuse('write "/O=Example/CN=Full Name" = ["application"]', written)
        names = tuple(name.lower() for name in source.checked(written, checked.texts, value))
        for name in (name for name in names if name not in applications):
            hint = did_you_mean(name, applications) or "; define it under [applications]"
            source.refuse(f"unknown application {quoted(name)}{hint}", written)
        confined[fields(identity)] = confined.get(fields(identity), ()) + names
    return confined
