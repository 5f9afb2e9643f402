"""Readers of the `[issuers.NAME]` and `[[map]]` sections of gramway.toml."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gatekeeper.config import values as checked
from gatekeeper.config.mapping import Issuer, MapEntry
from gatekeeper.config.source import SettingsSource
from gram.contacts import SERVICE_NAME
from gsi.names import ISSUER_URL, plain_fqan
from rsl.errors import did_you_mean, quoted


def _matching(pattern: str, problem: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if not re.fullmatch(pattern, text := checked.text(value), re.ASCII):
            raise ValueError(problem)
        return text

    return check


def _some_texts(value: object) -> tuple[str, ...]:
    if not (texts := checked.texts(value)):
        raise ValueError("cannot be empty; remove it to get the default")
    return texts


_account = _matching(r"\w[\w.@$-]*", "takes the name of an account, with no dot before it")

ISSUER_CHECKS: dict[str, Callable[[object], object]] = {
    "url": _matching(ISSUER_URL, 'takes the "iss" of its tokens, as in "https://iam.example.org"'),
    "audience": _some_texts,
    "accept_wildcard": checked.flag,
    "client_id": checked.text,
    "scopes": lambda value: tuple(" ".join(_some_texts(value)).split()),
    **dict.fromkeys(["groups_claim", "keys_file", "ca_file"], checked.text),
}
ENTRY_CHECKS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(["issuer", "subject"], checked.text),
    "group": _matching(r"[^*]+", 'takes one group with no wildcard, as in "/cms"'),
    "scope": _matching(r"\S+", "takes one scope"),
    "fqan": _matching(r"/[^*]+", 'takes one FQAN with no wildcard, as in "/cms/Role=pilot"'),
    "account": _account,
    "pool": _matching(r"\w[\w.-]*", 'takes the start of its accounts\' names, as "cms" for cms001'),
}


def read_issuers(source: SettingsSource, folder: Path, audience: list[str]) -> dict[str, Issuer]:
    """Return the issuers by name. `audience` is the default, which names the site."""
    issuers: dict[str, Issuer] = {}
    for name in source.entries:
        if not re.fullmatch(SERVICE_NAME, name) or name.lower() in issuers:
            source.refuse("an issuer needs a unique name of letters, digits and hyphens", name)
        section = source.section(name).normalize_keys(ISSUER_CHECKS)
        values = {"audience": tuple(audience), **section.check_all(ISSUER_CHECKS)}
        if "url" not in values:
            source.refuse(f'{name} has no url; add url = "https://iam.example.org"', name)
        if any(other.url == values["url"] for other in issuers.values()):
            section.refuse("another issuer has this url; merge the two sections", "url")
        for key in values.keys() & {"keys_file", "ca_file"}:
            values[key] = folder / section.expand_home(str(values[key]))
        issuers[name.lower()] = Issuer(name=name.lower(), **values)
    return issuers


def read_map(
    source: SettingsSource, issuers: Mapping[str, Issuer], *, is_shared: bool
) -> Iterator[MapEntry]:
    for section in source.sections("map"):
        section = section.normalize_keys(ENTRY_CHECKS)
        values = section.check_all(ENTRY_CHECKS)
        if problem := _problem_in(values, is_shared):
            section.refuse(f"this [[map]] entry {problem}", "map")
        if (name := values.get("issuer", "").lower()) and name not in issuers:
            hint = did_you_mean(name, issuers) or "; give the NAME of an [issuers.NAME] section"
            section.refuse(f"unknown issuer {quoted(name)}{hint}", "issuer")
        values |= {"issuer": issuers.get(name), "fqan": plain_fqan(values.get("fqan", ""))}
        yield MapEntry(**values)


def _problem_in(values: Mapping[str, Any], is_shared: bool) -> str:
    """Return what makes an entry match nobody or everybody, or else ""."""
    if ("account" in values) == ("pool" in values):
        return "needs either an account or a pool"
    if "pool" in values and not is_shared:
        return "has a pool, which only a shared site can use; name your own account"
    if "issuer" in values:
        return "has an issuer and an fqan; use group for tokens" if "fqan" in values else ""
    if values.keys() & {"group", "scope"} or not values.get("subject", "/").startswith("/"):
        return "is for tokens, so it needs an issuer"
    return "" if values.keys() & {"subject", "fqan"} else "needs an issuer, a subject or an fqan"
