"""gramway.toml, read into checked values."""

import ipaddress
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from adapters.registry import ADAPTERS
from gatekeeper.errors import SiteError
from gram.contacts import DEFAULT_PORT, DEFAULT_SERVICE, HOST, SERVICE_NAME, host_and_port
from gsi.files import read_text
from gsi.listener import port_range
from rsl.errors import did_you_mean, quoted

FILE_NAME = "gramway.toml"
FORMAT = 1
MAX_BYTES = 1 << 20

STANDARD_SERVICES = {DEFAULT_SERVICE: "fork", f"{DEFAULT_SERVICE}-fork": "fork"}

_DEFAULT_PATHS = {
    "trust_folder": "certificates",
    "host_certificate": "hostcert.pem",
    "host_key": "hostkey.pem",
    "grid_mapfile": "grid-mapfile",
    "state_folder": "state",
    "jobs_folder": "jobs",
    "cache_folder": "cache",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/site.md says what each one means."""

    folder: Path
    host: str = "localhost"
    listen: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    job_ports: range | None = None
    trust_folder: Path
    host_certificate: Path
    host_key: Path
    grid_mapfile: Path
    state_folder: Path
    jobs_folder: Path
    cache_folder: Path
    key_reuse_seconds: float = 3600
    cancel_grace_seconds: float = 5
    keep_days: float = 7
    environment: dict[str, str] = field(default_factory=dict)
    services: Mapping[str, str]  # the adapter of each

    @property
    def contact(self) -> str:
        return host_and_port(self.host, self.port)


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


def _port(value: object) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,5}\s*", str(value)) or not 0 < int(str(value)) <= 65535:
        raise ValueError("takes a number from 1 to 65535")
    return int(str(value))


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


def _format(value: object) -> int:
    if value != FORMAT:
        raise ValueError(f"is {value}, but this gramway reads only {FORMAT}; upgrade gramway")
    return FORMAT


_SCALARS: dict[str, Callable[[object], object]] = {
    "format": _format,
    "host": _host,
    "listen": _address,
    "port": _port,
    "job_ports": _ports,
    "key_reuse_seconds": _amount,
    "cancel_grace_seconds": _amount,
    "keep_days": _amount,
    **dict.fromkeys(_DEFAULT_PATHS, _text),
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
        for key, default in _DEFAULT_PATHS.items():
            values[key] = folder / Path(values.get(key, default)).expanduser()
        return Settings(
            folder=folder,
            environment=self._environment(self._table("environment", given)),
            services=STANDARD_SERVICES | self._services(self._table("services", given)),
            **values,
        )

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
