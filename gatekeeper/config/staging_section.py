"""The `[staging]` section of gramway.toml."""

import ipaddress
import os
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from gass.plugins import ENTRY_POINTS
from gass.rules import BUILT_IN_SCHEMES, Rules
from gatekeeper.config import values as checked
from gatekeeper.config.source import Source
from gram.locations import SCHEME_NAME
from gram.site_code import split_class
from rsl.errors import did_you_mean, quoted


def read_staging(source: Source, table: dict[str, Any], folder: Path) -> Rules:
    checks: dict[str, Callable[[object], object]] = {
        "hosts": _hosts,
        "denied_hosts": _hosts,
        "own_ports": _ports,
        "transfers_at_once": partial(checked.whole, 1, 64),
        "stall_seconds": checked.seconds,
        "retry_seconds": checked.amount,
        "cache_megabytes": partial(checked.whole, 0, 1 << 36),
    }
    given = source.known(table, [*checks, "schemes", "plugins"])
    plugins: dict[str, str] = {}
    for written, value in source.table("plugins", given).items():
        name = written.lower()
        if not re.fullmatch(SCHEME_NAME, name) or name in (*BUILT_IN_SCHEMES, *plugins):
            source.refuse("a scheme needs a name of its own, of letters and digits", written)
        plugins[name] = source.checked(written, partial(_plugin, source, folder), value)
    checks["schemes"] = partial(_schemes, [*BUILT_IN_SCHEMES, *plugins])
    values = {key: source.checked(key, checks[key], given[key]) for key in given if key in checks}
    if "denied_hosts" in values:
        values["denied_hosts"] += tuple(Rules.denied_hosts)
    return Rules(plugins=plugins, **values)


def _schemes(known: list[str], value: object) -> tuple[str, ...]:
    names = tuple(each.lower().rstrip(":/") for each in checked.texts(value))
    for name in (name for name in names if name not in known):
        hint = did_you_mean(name, known) or f"; choose from {', '.join(known)}"
        raise ValueError(f"cannot hold {quoted(name)}{hint}")
    return names


def _ports(value: object) -> tuple[int, ...]:
    try:
        return tuple(
            checked.whole(1, 65535, each)
            for each in (value if isinstance(value, list) else [value])
        )
    except ValueError:
        raise ValueError("takes a list of ports, as in [443, 2811]") from None


def _hosts(value: object) -> tuple[str, ...]:
    return tuple(_host(each.lower().rstrip(".")) for each in checked.texts(value))


def _host(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text.replace("[", "").replace("]", ""), strict=False))
    except ValueError:
        if re.fullmatch(r"[a-z0-9*_.-]+", text) and not re.fullmatch(
            r"[0-9*.]*[0-9][0-9*.]*", text
        ):
            return text
    forms = '"store.example.org", "*.example.org" or "10.1.0.0/16"'
    raise ValueError(f"cannot hold {quoted(text)}; write {forms}, with no port")


def _plugin(source: Source, folder: Path, value: object) -> str:
    text = checked.text(value).removeprefix("python:")
    return source.found("plugin", text, partial(_find_plugin, folder))


def _find_plugin(folder: Path, text: str) -> str:
    file, name = split_class(text)
    if (path := folder / os.path.expanduser(file)).is_file():
        try:
            compile(path.read_bytes(), path, "exec")  # which runs none of it
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"names {path}, which cannot be loaded: {error}") from None
        return f"{os.path.abspath(path)}{name and ':'}{name}"
    if text in entry_points(group=ENTRY_POINTS).names:
        return text
    raise ValueError(f"names {path}, which is neither a file nor an entry point; correct the path")
