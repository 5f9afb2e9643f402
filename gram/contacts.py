"""The contacts (addresses) of services, jobs and callbacks."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from gram.errors import Code, GramError
from rsl.errors import quoted

DEFAULT_PORT = 2119
DEFAULT_SERVICE = "jobmanager"

_LABEL = r"[A-Za-z0-9_-]{1,63}"
HOST = rf"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>{_LABEL}(?:\.{_LABEL}){{0,16}}\.?))"
SERVICE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"

# These are compiled at their first use, since most commands need only one or two.
_SERVICE = (
    rf"(?:https://)?{HOST}(?::(?P<port>\d{{0,5}}))?"
    rf"(?:/(?P<service>{SERVICE_NAME}(?:@[\w.$-]+)?)?)?(?::(?P<subject>.+))?"
)
_JOB = (
    rf"https://{HOST}:(?P<port>\d{{1,5}})/(?P<site_port>\d{{1,20}})/(?P<job_id>\d{{1,20}})/?"
    r"(?::(?P<subject>.+))?"
)
_CALLBACK = rf"https://{HOST}:(?P<port>\d{{1,5}})(?P<path>/[!-~]{{0,1000}})?"


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def find_service(name: str, services: Collection[str]) -> str:
    """Return the service that a lower-case name means, with or without "jobmanager-", or ""."""
    return next((full for full in (name, f"{DEFAULT_SERVICE}-{name}") if full in services), "")


def _match(pattern: str, text: str, code: Code, problem: str) -> re.Match[str]:
    """Match a contact with a valid port, or raise a `GramError` that quotes it before `problem`."""
    match = re.fullmatch(pattern, text.strip(), re.ASCII)
    if not match or not 0 < int(match["port"] or DEFAULT_PORT) <= 65535:
        raise GramError(code, f"{quoted(text)} {problem}")
    return match


@dataclass(frozen=True)
class ServiceContact:
    """The address of a service: `host[:port][/service][:subject]`."""

    host: str
    port: int = DEFAULT_PORT
    service: str = DEFAULT_SERVICE
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        problem = "is not a contact; write host[:port][/service][:subject]"
        match = _match(_SERVICE, text, Code.BAD_SERVICE_CONTACT, problem)
        return cls(
            match["host"] or match["ipv6"],
            int(match["port"] or DEFAULT_PORT),
            match["service"] or DEFAULT_SERVICE,
            match["subject"],
        )

    def __str__(self) -> str:
        suffix = f":{self.subject}" if self.subject else ""
        return f"{host_and_port(self.host, self.port)}/{self.service}{suffix}"

    def with_service(self, service: str) -> Self:
        """Return the contact of another service. Keep the `@account` unless `service` has one."""
        _, mark, account = self.service.partition("@")
        return replace(self, service=service if "@" in service else f"{service}{mark}{account}")


@dataclass(frozen=True)
class JobContact:
    """The address of a job: `https://host:port/SITE_PORT/JOB_ID/`.

    On a stock site, the two numbers in the path only identify the job, and neither is a port.
    """

    host: str
    port: int  # where GRAM requests about the job are sent
    site_port: int  # the port of the gatekeeper
    job_id: int
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        problem = (
            "is not a job contact; give the https://host:port/NUMBER/NUMBER/ "
            "that was printed when the job was submitted"
        )
        match = _match(_JOB, text, Code.BAD_JOB_CONTACT, problem)
        numbers = int(match["port"]), int(match["site_port"]), int(match["job_id"])
        return cls(match["host"] or match["ipv6"], *numbers, match["subject"])

    @property
    def path(self) -> str:
        return f"/{self.site_port}/{self.job_id}/"

    @property
    def gatekeeper_port(self) -> int | None:
        """The port of a gramway site, or None for a stock site, whose number is far too large."""
        return self.site_port if 0 < self.site_port <= 65535 else None

    def __str__(self) -> str:
        suffix = f":{self.subject}" if self.subject else ""
        return f"https://{host_and_port(self.host, self.port)}{self.path}{suffix}"


@dataclass(frozen=True)
class CallbackContact:
    """The address at which a client listens for state changes: `https://host:port/path`."""

    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        problem = "is not a callback contact; write https://host:port/"
        match = _match(_CALLBACK, text, Code.CALLBACK_REFUSED, problem)
        return cls(match["host"] or match["ipv6"], int(match["port"]), match["path"] or "/")
