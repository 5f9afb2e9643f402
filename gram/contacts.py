"""The names of services and jobs."""

import re
from dataclasses import dataclass, replace
from typing import Self

from gram.errors import Code, GramError
from rsl.errors import quoted

DEFAULT_PORT = 2119
DEFAULT_SERVICE = "jobmanager"

_LABEL = r"[A-Za-z0-9_-]{1,63}"
HOST = rf"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>{_LABEL}(?:\.{_LABEL}){{0,16}}\.?))"
SERVICE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"

_SERVICE = re.compile(
    rf"(?:https://)?{HOST}(?::(?P<port>\d{{0,5}}))?"
    rf"(?:/(?P<service>{SERVICE_NAME}(?:@[\w.$-]+)?)?)?(?::(?P<subject>.+))?",
    re.ASCII,
)
_JOB = re.compile(
    rf"https://{HOST}:(?P<port>\d{{1,5}})/(?P<first>\d{{1,20}})/(?P<second>\d{{1,20}})/?"
    r"(?::(?P<subject>.+))?",
    re.ASCII,
)
_CALLBACK = re.compile(rf"https://{HOST}:(?P<port>\d{{1,5}})(?P<path>/[!-~]{{0,1000}})?", re.ASCII)


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _match(form: re.Pattern[str], text: str) -> re.Match[str] | None:
    found = form.fullmatch(text.strip())
    return found if found and 0 < int(found["port"] or DEFAULT_PORT) <= 65535 else None


@dataclass(frozen=True)
class ServiceContact:
    """`host[:port][/service][:subject]`."""

    host: str
    port: int = DEFAULT_PORT
    service: str = DEFAULT_SERVICE
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _match(_SERVICE, text)):
            raise GramError(
                Code.BAD_SERVICE_CONTACT,
                f"{quoted(text)} is not a contact; write host[:port][/service][:subject]",
            )
        return cls(
            found["host"] or found["ipv6"],
            int(found["port"] or DEFAULT_PORT),
            found["service"] or DEFAULT_SERVICE,
            found["subject"],
        )

    def __str__(self) -> str:
        suffix = f":{self.subject}" if self.subject else ""
        return f"{host_and_port(self.host, self.port)}/{self.service}{suffix}"

    def with_service(self, service: str) -> Self:
        """Return the contact of another service, under our account unless that names its own."""
        _, mark, account = self.service.partition("@")
        return replace(self, service=service if "@" in service else f"{service}{mark}{account}")


@dataclass(frozen=True)
class JobContact:
    """`https://host:port/NUMBER/NUMBER/`. On a gramway site: its own port, then the job's id."""

    host: str
    port: int
    first: int
    second: int
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _match(_JOB, text)):
            raise GramError(
                Code.BAD_JOB_CONTACT,
                f"{quoted(text)} is not a job contact; give the https://host:port/NUMBER/NUMBER/ "
                "that was printed when the job was submitted",
            )
        numbers = int(found["port"]), int(found["first"]), int(found["second"])
        return cls(found["host"] or found["ipv6"], *numbers, found["subject"])

    @property
    def path(self) -> str:
        return f"/{self.first}/{self.second}/"

    @property
    def gatekeeper_port(self) -> int | None:
        """Known only for a gramway site: stock's first number is far too large for a port."""
        return self.first if 0 < self.first <= 65535 else None

    def __str__(self) -> str:
        suffix = f":{self.subject}" if self.subject else ""
        return f"https://{host_and_port(self.host, self.port)}{self.path}{suffix}"


@dataclass(frozen=True)
class CallbackContact:
    """`https://host:port/path`, where a client listens for changes of state."""

    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := _match(_CALLBACK, text)):
            raise GramError(
                Code.CALLBACK_REFUSED,
                f"{quoted(text)} is not a callback contact; write https://host:port/",
            )
        return cls(found["host"] or found["ipv6"], int(found["port"]), found["path"] or "/")
