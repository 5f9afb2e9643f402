"""The settings of one service. etc/gramway.toml explains each of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

FORK = "fork"

Fact = str | float | bool | list[str]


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

    def user_for(self, account: str) -> str:
        return self.user.replace("{account}", account)

    def home_for(self, account: str, local_home: Path) -> Path:
        if self.home:
            return Path(self.home.replace("{account}", account))
        return local_home if self.user_for(account) == account else Path("/home", self.user)


@dataclass(frozen=True, kw_only=True)
class Service:
    """The settings that say how one of a site's services runs its jobs."""

    name: str
    adapter: str = FORK  # a built-in's name, a script's path, `python:...` or `perl:MODULE`
    ssh: Ssh | None = None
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

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        lists = {name: tuple(value) for name, value in plain.items() if isinstance(value, list)}
        return cls(**{**plain, **lists, "ssh": plain["ssh"] and Ssh(**plain["ssh"])})

    @property
    def signature(self) -> str:
        """The kind and host of the scheduler.

        This is stored with a job, because its scheduler id is valid only for the same signature.
        """
        kind = "script" if self.adapter.startswith("/") else self.adapter
        kind = "python" if kind.startswith("python:") else kind
        return f"{kind}@{self.ssh.host}" if self.ssh else kind
