"""Reading gramway.toml, as people really write it, into checked values."""

import ipaddress
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from adapters.registry import ADAPTERS
from gatekeeper.errors import SiteError
from gatekeeper.settings import FILE_NAME, FORMAT, STANDARD_SERVICES, Settings
from gram.contacts import HOST, SERVICE_NAME
from gsi.files import read_text
from gsi.listener import port_range
from rsl.errors import did_you_mean, quoted
from rsl.parser import MAX_DEPTH

MAX_BYTES = 1 << 20

_GRID_SECURITY_PATHS = {
    "trust_folder": "certificates",
    "host_certificate": "hostcert.pem",
    "host_key": "hostkey.pem",
    "grid_mapfile": "grid-mapfile",
}
_ACCOUNTS_PATHS = {"jobs_folder": "jobs", "cache_folder": "cache"}

# The least and the most of each whole number. The defaults are in `Settings`.
_COUNTS = {
    "lowest_uid": (1, 1 << 32),
    "fork_slots": (1, 1 << 20),
    "max_request_bytes": (1 << 10, 8 << 20),
    "max_expanded_bytes": (1 << 10, 8 << 20),
    "max_rsl_depth": (3, MAX_DEPTH),  # any deeper could overflow Python's stack
    "max_count": (1, 1 << 20),
    "max_chain_length": (2, 100),
    "max_unauthenticated": (1, 1 << 20),
    "max_jobs": (1, 1 << 30),
    "max_managers": (2, 1 << 20),
    "min_free_megabytes": (0, 1 << 30),
}


def load(folder: Path) -> Settings:
    """Raises `SiteError`."""
    path = folder / FILE_NAME
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SiteError(f"{path} is longer than {MAX_BYTES >> 20} MiB; is it the right file?")
        text = read_text(path)
    except (FileNotFoundError, NotADirectoryError):
        raise SiteError(f"{folder} is not a site; make one with: gramway init {folder}") from None
    except OSError as error:
        raise SiteError(f"cannot read {path}: {error.strerror}; run as the site's owner") from None
    return _Reader(path, re.sub(r"\r\n?", "\n", text)).settings(folder.resolve())


def check_adapter(name: object) -> str:
    if not isinstance(name, str) or (folded := name.strip().lower()) not in ADAPTERS:
        raise ValueError(f"cannot be {quoted(str(name))}; choose from {', '.join(ADAPTERS)}")
    return folded


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable():
        raise ValueError('takes a line of text in quotes, "like this"')
    return value.strip()


def _host(value: object) -> str:
    text = _text(value)
    if not re.fullmatch(HOST, f"[{text}]" if ":" in text else text):
        raise ValueError("takes a host's name or address, with no port")
    return text


def _address(value: object) -> str:
    try:
        return str(ipaddress.ip_address(_text(value).lower().replace("localhost", "127.0.0.1")))
    except ValueError:
        raise ValueError('takes an IP address in quotes, such as "0.0.0.0" for all') from None


def _ports(value: object) -> range:
    try:
        return port_range(_text(value))
    except ValueError:
        raise ValueError('takes the lowest and highest port, as in "40000,40100"') from None


def _amount(value: object) -> float:
    with suppress(ValueError):
        if 0 <= (amount := float(str(value))) < 1e9:
            return amount
    raise ValueError("takes a number that is 0 or more, with no unit")


def _seconds(value: object) -> float:
    if not (seconds := _amount(value)):
        raise ValueError("takes a number above 0")
    return seconds


def _whole(least: int, most: int, value: object) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*", str(value)) or not least <= int(str(value)) <= most:
        raise ValueError(f"takes a number from {least} to {most}")
    return int(str(value))


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("takes true or false, with no quotes")
    return value


def _format(value: object) -> int:
    if _whole(1, 1 << 30, value) != FORMAT:
        raise ValueError(f"is {value}, but this gramway reads only {FORMAT}; upgrade gramway")
    return FORMAT


_SCALARS: dict[str, Callable[[object], object]] = {
    "format": _format,
    "shared": _flag,
    "host": _host,
    "listen": _address,
    "port": partial(_whole, 1, 65535),
    "job_ports": _ports,
    "key_reuse_seconds": _amount,
    "cancel_grace_seconds": _amount,
    "keep_days": _amount,
    "handshake_seconds": _seconds,
    "request_seconds": _seconds,
    **{key: partial(_whole, *bounds) for key, bounds in _COUNTS.items()},
    **dict.fromkeys([*_GRID_SECURITY_PATHS, *_ACCOUNTS_PATHS], _text),
    **dict.fromkeys(["grid_security", "ban_list", "state_folder", "audit_log"], _text),
}


class _Reader:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text

    def settings(self, folder: Path) -> Settings:
        given = self._known(self._parse(), [*_SCALARS, "environment", "services"])
        values: dict[str, Any] = {
            key: self._checked(key, _SCALARS[key], value)
            for key, value in given.items()
            if key in _SCALARS
        }
        values.pop("format", None)
        self._resolve_paths(values, folder)
        return Settings(
            folder=folder,
            environment=self._environment(self._table("environment", given)),
            services=STANDARD_SERVICES | self._services(self._table("services", given)),
            **values,
        )

    def _resolve_paths(self, values: dict[str, Any], folder: Path) -> None:
        def resolve(key: str, default: Path) -> None:
            values[key] = folder / os.path.expanduser(values.get(key, default))

        resolve("grid_security", folder)
        for key, name in _GRID_SECURITY_PATHS.items():
            resolve(key, values["grid_security"] / name)
        del values["grid_security"]
        resolve("ban_list", folder / "ban-list")
        resolve("state_folder", folder / "state")
        resolve("audit_log", values["state_folder"] / "audit.log")
        for key, name in _ACCOUNTS_PATHS.items():
            if not values.get("shared"):
                resolve(key, folder / name)
            elif re.match(r"~/|/.*\{account}", text := values.get(key, f"~/.gramway/{name}")):
                values[key] = Path(text)
            else:
                cure = 'start it with "~/", or give a full path with {account} in it'
                self._refuse(f"{key} must differ for each account; {cure}", self._line_of(key))

    def _parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text)
        except RecursionError:
            raise SiteError(f"{self._path} nests too deep; is it the right file?") from None
        except ValueError as error:
            what, _, place = str(error).partition(" (at ")
            number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else None
            line = self._text.split("\n")[number - 1 if number else -1]
            if mark := re.search("[\u2018-\u201e]", line):
                self._refuse(f'{mark[0]} is a typographic quote; retype it as a plain "', number)
            if hidden := next(
                (each for each in line if each.isspace() and each not in " \t"), None
            ):
                self._refuse(f"retype the invisible {quoted(hidden)} as a plain blank", number)
            self._refuse(f'{what.lower()}; write each setting once, as name = "value"', number)

    def _known(self, table: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        """Keys count in any letter case, and with hyphens for underscores."""
        folded: dict[str, Any] = {}
        for written, value in table.items():
            key = written.lower().replace("-", "_")
            if key in folded:
                self._refuse(f"{key} is set twice; remove one", self._line_of(written))
            if key not in names:
                misplaced = "; move it above the first [section]" if key in _SCALARS else ""
                cure = misplaced or did_you_mean(key, names) or "; remove it"
                self._refuse(f"unknown setting {quoted(written)}{cure}", self._line_of(written))
            folded[key] = value
        return folded

    def _table(self, key: str, given: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(table := given.get(key, {}), dict):
            self._refuse(f"{key} must be a section, with its name in [ ]", self._line_of(key))
        return table

    def _environment(self, table: dict[str, Any]) -> dict[str, str]:
        for name, value in table.items():
            if name in _SCALARS:
                self._known({name: value}, [])
            if not name.isidentifier() or type(value) not in (str, int) or "\0" in str(value):
                self._refuse('write a variable as NAME = "value"', self._line_of(name))
        return {name: str(value) for name, value in table.items()}

    def _services(self, table: dict[str, Any]) -> dict[str, str]:
        services = {}
        for name in table:
            if not re.fullmatch(SERVICE_NAME, name) or name.lower() in services:
                message = "a service needs a name of its own, of letters, digits and hyphens"
                self._refuse(message, self._line_of(name))
            service = self._known(self._table(name, table), ["adapter"])
            if "adapter" not in service:
                self._refuse(f'{name} has no adapter; add adapter = "fork"', self._line_of(name))
            services[name.lower()] = self._checked(
                "adapter", check_adapter, service["adapter"], after=self._line_of(name) or 0
            )
        return services

    def _checked(
        self, key: str, check: Callable[[object], Any], value: object, after: int = 0
    ) -> Any:
        try:
            return check(value)
        except ValueError as error:
            self._refuse(f"{key} {error}", self._line_of(key, after))

    def _line_of(self, key: str, after: int = 0) -> int | None:
        """tomllib keeps no positions, so look for the key."""
        name = re.escape(key).replace("_", "[_-]")
        pattern = re.compile(rf"""[^#=]*?(?<![\w-]){name}["']?\s*[=.\]]""", re.IGNORECASE)
        lines = enumerate(self._text.split("\n"), start=1)
        return next(
            (number for number, line in lines if number > after and pattern.match(line)), None
        )

    def _refuse(self, message: str, line: int | None) -> NoReturn:
        raise SiteError(f"{self._path}{f':{line}' if line else ''}: {message}") from None
