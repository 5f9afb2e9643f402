"""The contacts (addresses) of services, jobs and callbacks."""

import re
from collections.abc import Collection
from typing import NamedTuple, Self

from gram.errors import Code, GramError
from rsl.errors import quoted

DEFAULT_PORT = 2119
DEFAULT_SERVICE = "jobmanager"
SSH_PREFIX = "ssh://"
#: The site at this address runs jobs on the user's own machine, and needs no login.
THIS_MACHINE = f"{SSH_PREFIX}gramway.localhost"
SSH_SITE_PORT = 22  # It stands for the real port of an SSH site, which changes at each start.
LOGIN_NEEDED = "a new SSH login is needed; run `gramway login {site}` in a terminal"

_LABEL = r"[A-Za-z0-9_-]{1,63}"
HOST = rf"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>{_LABEL}(?:\.{_LABEL}){{0,16}}\.?))"
SHORT_ID = r"[0-9]{4,15}(?:_[0-9]{1,9})?"  # the first digits of a job's id, and maybe a task
SERVICE_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]*"

# These are compiled at their first use, since most commands need only one or two.
_SERVICE = (
    rf"(?:https://)?{HOST}(?::(?P<port>\d{{0,5}}))?"
    rf"(?:/(?P<service>{SERVICE_NAME}(?:@[\w.$-]+)?)?)?(?::(?P<subject>.+))?"
)
_JOB_ID = r"(?P<job_id>\d{1,20})(?:_(?P<task>\d{1,9}))?"
_JOB = (
    rf"https://{HOST}:(?P<port>\d{{1,5}})/(?P<site_port>\d{{1,20}})/{_JOB_ID}/?"
    r"(?::(?P<subject>.+))?"
)
_CALLBACK = rf"https://{HOST}:(?P<port>\d{{1,5}})(?P<path>/[!-~]{{0,1000}})?"


_SSH = rf"(?i:{SSH_PREFIX})(?:(?P<user>\w[\w.@+$-]{{,127}})@)?(?!-){HOST}(?::(?P<port>\d{{1,5}}))?"
_SSH_SERVICE = rf"(?P<address>{_SSH})(?:/(?P<service>[A-Za-z][\w-]*)?)?/?"
_SSH_JOB = rf"(?P<address>{_SSH})/{_JOB_ID}/?"


def is_ssh(text: str) -> bool:
    """True for the address of an SSH site or its job. The `host` of a contact has this form too."""
    return text.lstrip()[: len(SSH_PREFIX)].lower() == SSH_PREFIX


def ssh_destination(address: str) -> tuple[str, str, int]:
    """Return the user, host and port in an SSH site's address. Missing ones are "" and 0."""
    match = _match(_SSH, address, Code.BAD_SERVICE_CONTACT, "is not the address of an SSH site")
    return match["user"] or "", match["host"] or match["ipv6"], int(match["port"] or 0)


def _ssh_address(match: re.Match[str]) -> str:
    return SSH_PREFIX + match["address"][len(SSH_PREFIX) :]


def _task_in(match: re.Match[str]) -> int | None:
    return None if match["task"] is None else int(match["task"])


def host_and_port(host: str, port: int) -> str:
    if is_ssh(host):
        return host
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


class ServiceContact(NamedTuple):
    """The address of a service: `host[:port][/service][:subject]`.

    For `ssh://[USER@]HOST[:PORT][/SCHEDULER]`, `host` has all that comes before the scheduler.
    """

    host: str
    port: int = DEFAULT_PORT
    service: str = DEFAULT_SERVICE
    subject: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if is_ssh(text):
            problem = "is not an SSH site; write ssh://[USER@]HOST[:PORT][/SCHEDULER]"
            match = _match(_SSH_SERVICE, text, Code.BAD_SERVICE_CONTACT, problem)
            service = (match["service"] or DEFAULT_SERVICE).lower()
            return cls(_ssh_address(match), SSH_SITE_PORT, service)
        problem = "is not a contact; write host[:port][/service][:subject]"
        match = _match(_SERVICE, text, Code.BAD_SERVICE_CONTACT, problem)
        return cls(
            match["host"] or match["ipv6"],
            int(match["port"] or DEFAULT_PORT),
            match["service"] or DEFAULT_SERVICE,
            match["subject"],
        )

    def __str__(self) -> str:
        if is_ssh(self.host):
            service = self.service.partition("@")[0]
            return f"{self.host}/{service}".removesuffix(f"/{DEFAULT_SERVICE}")
        suffix = f":{self.subject}" if self.subject else ""
        return f"{host_and_port(self.host, self.port)}/{self.service}{suffix}"

    def with_service(self, service: str) -> Self:
        """Return the contact of another service. Keep the `@account` unless `service` has one."""
        _, mark, account = self.service.partition("@")
        return self._replace(service=service if "@" in service else f"{service}{mark}{account}")


class JobContact(NamedTuple):
    """The address of a job: `https://host:port/SITE_PORT/JOB_ID/`.

    On a stock site, the two numbers in the path only identify the job, and neither is a port.
    At an SSH site the address is `ssh://[USER@]HOST[:PORT]/JOB_ID/`. For a task of an array,
    `JOB_ID_INDEX` takes the place of the job's id.
    """

    host: str
    port: int  # where GRAM requests about the job are sent
    site_port: int  # the port of the gatekeeper
    job_id: int
    subject: str | None = None
    task: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if is_ssh(text):
            problem = "is not a job contact; give the ssh://HOST/NUMBER/ that was printed for it"
            match = _match(_SSH_JOB, text, Code.BAD_JOB_CONTACT, problem)
            numbers = SSH_SITE_PORT, SSH_SITE_PORT, int(match["job_id"])
            return cls(_ssh_address(match), *numbers, None, _task_in(match))
        problem = (
            "is not a job contact; give the https://host:port/NUMBER/NUMBER/ "
            "that was printed when the job was submitted"
        )
        match = _match(_JOB, text, Code.BAD_JOB_CONTACT, problem)
        numbers = int(match["port"]), int(match["site_port"]), int(match["job_id"])
        return cls(match["host"] or match["ipv6"], *numbers, match["subject"], _task_in(match))

    def of_task(self, index: int | None) -> Self:
        """Return the contact of a task of the same array, or with None that of the array."""
        return self._replace(task=index)

    @property
    def full_id(self) -> str:
        return str(self.job_id) if self.task is None else f"{self.job_id}_{self.task}"

    @property
    def path(self) -> str:
        return f"/{self.site_port}/{self.full_id}/"

    @property
    def gatekeeper_port(self) -> int | None:
        """The port of a gramway site, or None for a stock site, whose number is far too large."""
        return self.site_port if 0 < self.site_port <= 65535 else None

    def __str__(self) -> str:
        if is_ssh(self.host):
            return f"{self.host}/{self.full_id}/"
        suffix = f":{self.subject}" if self.subject else ""
        return f"https://{host_and_port(self.host, self.port)}{self.path}{suffix}"


class CallbackContact(NamedTuple):
    """The address at which a client listens for state changes: `https://host:port/path`."""

    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, text: str) -> Self:
        problem = "is not a callback contact; write https://host:port/"
        match = _match(_CALLBACK, text, Code.CALLBACK_REFUSED, problem)
        return cls(match["host"] or match["ipv6"], int(match["port"]), match["path"] or "/")
