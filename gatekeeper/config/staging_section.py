"""The reader of the `[staging]` section of gramway.toml."""

import ipaddress
import os
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

from gass.rules import BUILT_IN_SCHEMES, StagingRules
from gass.schemes.plugins import ENTRY_POINTS
from gatekeeper.config import values as checked
from gatekeeper.config.source import SettingsSource
from gram.locations import SCHEME_NAME
from gram.site_code import split_class
from rsl.errors import choice_hint, quoted


def read_staging(section: SettingsSource, folder: Path) -> StagingRules:
    checks: dict[str, Callable[[object], object]] = {
        "hosts": _hosts,
        "denied_hosts": _hosts,
        "own_ports": checked.port_list,
        "transfers_at_once": partial(checked.integer, 1, 64),
        "stall_seconds": checked.positive,
        "retry_seconds": checked.non_negative,
        "cache_megabytes": partial(checked.integer, 0, 1 << 36),
    }
    source = section.normalize_keys([*checks, "schemes", "plugins"])
    table = source.table("plugins")
    plugins: dict[str, str] = {}
    for written in table.entries:
        name = written.lower()
        if not re.fullmatch(SCHEME_NAME, name) or name in (*BUILT_IN_SCHEMES, *plugins):
            source.refuse("a scheme needs a unique name of letters and digits", written)
        plugins[name] = table.check(written, partial(_plugin, source, folder))
    checks["schemes"] = partial(_schemes, [*BUILT_IN_SCHEMES, *plugins])
    values = source.check_all(checks)
    if "denied_hosts" in values:
        values["denied_hosts"] += tuple(StagingRules.denied_hosts)
    return StagingRules(plugins=plugins, **values)


def _schemes(known: list[str], value: object) -> tuple[str, ...]:
    names = tuple(item.lower().rstrip(":/") for item in checked.texts(value))
    for name in (name for name in names if name not in known):
        raise ValueError(f"cannot hold {quoted(name)}{choice_hint(name, known)}")
    return names


def _hosts(value: object) -> tuple[str, ...]:
    return tuple(_host(item.lower().rstrip(".")) for item in checked.texts(value))


def _host(text: str) -> str:
    """Return a host pattern, address or network in its normal form."""
    try:
        return str(ipaddress.ip_network(text.replace("[", "").replace("]", ""), strict=False))
    except ValueError:
        is_numeric = re.fullmatch(r"[0-9*.]*[0-9][0-9*.]*", text)
        if re.fullmatch(r"[a-z0-9*_.-]+", text) and not is_numeric:
            return text
    forms = '"store.example.org", "*.example.org" or "10.1.0.0/16"'
    raise ValueError(f"cannot hold {quoted(text)}; write {forms}, with no port")


def _plugin(source: SettingsSource, folder: Path, value: object) -> str:
    text = checked.text(value).removeprefix("python:")
    return source.look_up("plugin", text, partial(_find_plugin, folder))


def _find_plugin(folder: Path, text: str) -> str:
    """Return a plugin as an absolute `FILE[:CLASS]`, or as the name of an entry point."""
    file, name = split_class(text)
    path = folder / os.path.expanduser(file)
    if path.is_file():
        try:
            # This checks the syntax, and runs none of the code.
            compile(path.read_bytes(), path, "exec")
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"names {path}, which cannot be loaded: {error}") from None
        return f"{os.path.abspath(path)}{':' if name else ''}{name}"
    if text in entry_points(group=ENTRY_POINTS).names:
        return text
    raise ValueError(f"names {path}, which is neither a file nor an entry point; correct the path")
