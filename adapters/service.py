"""The settings of one service. etc/gramway.toml explains each of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from gram.description import JobDescription

FORK = "fork"
CONTAINER_RUNTIMES = ("apptainer", "singularity")

Fact = str | float | bool | list[str]


class OwnLogin(NamedTuple):
    """The user's own SSH login, which is used by the site behind an `ssh://` address."""

    address: str
    folder: str  # It has the control socket, which the user's commands and the site share.
    idle_seconds: float  # how long the login is kept without use


@dataclass(frozen=True, kw_only=True)
class Ssh:
    """The settings for a scheduler on another host. `{account}` stands for the job's account."""

    host: str
    port: int = 22
    user: str = "{account}"
    key: str = ""
    known_hosts: str = "~/.ssh/known_hosts"
    home: str = ""
    jobs_folder: str = "~/.gramway/remote"
    scratch: str = ""
    own_login: OwnLogin | None = None  # This follows from the site's `ssh_address`.

    def user_for(self, account: str) -> str:
        return self.user.replace("{account}", account)


@dataclass(frozen=True, kw_only=True)
class ContainerSettings:
    """The settings for jobs that run in a container."""

    runtime: str = ""  # the command, such as apptainer; without one, the service runs no container
    options: Sequence[str] = ()
    binds: Sequence[str] = ()
    images: Sequence[str] = ("*",)  # patterns


@dataclass(frozen=True, kw_only=True)
class Service:
    """The settings that say how one of a site's services runs its jobs."""

    name: str
    adapter: str = FORK  # a built-in's name, a script's path, `python:...` or `perl:MODULE`
    ssh: Ssh | None = None
    container: ContainerSettings = ContainerSettings()
    options: Mapping[str, str] = field(default_factory=dict)
    command_environment: Mapping[str, str] = field(default_factory=dict)
    command_seconds: float = 60
    poll_seconds: float = 15
    lag_seconds: float = 30
    info_seconds: float = 30
    facts: Mapping[str, Fact] = field(default_factory=dict)
    mpi_launcher: str = "mpiexec -n {count}"
    launcher: str = ""
    directives: tuple[str, ...] = ()
    prologue: str = ""
    epilogue: str = ""
    licenses: tuple[str, ...] = ()
    check_files: bool = True
    #: The options of batch scripts that are passed on. None, as on a personal site, allows all.
    scheduler_options: tuple[str, ...] | None = None

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        lists = {name: tuple(value) for name, value in plain.items() if isinstance(value, list)}
        if ssh := plain["ssh"]:
            ssh = Ssh(**ssh | {"own_login": ssh["own_login"] and OwnLogin(*ssh["own_login"])})
        container = ContainerSettings(**plain["container"])
        return cls(**{**plain, **lists, "ssh": ssh, "container": container})

    def container_runtime(self, job: JobDescription) -> str:
        """Return the runtime for a job, or "". On a user's own cluster, a module may provide it."""
        may_load_one = self.uses_own_login and (job.modules or job.setup)
        return self.container.runtime or (CONTAINER_RUNTIMES[0] if may_load_one else "")

    @property
    def uses_own_login(self) -> bool:
        return bool(self.ssh and self.ssh.own_login)

    @property
    def signature(self) -> str:
        """The kind and host of the scheduler.

        This is stored with a job, because its scheduler id is valid only for the same signature.
        """
        kind = "script" if self.adapter.startswith("/") else self.adapter
        kind = "python" if kind.startswith("python:") else kind
        return f"{kind}@{self.ssh.host}" if self.ssh else kind
