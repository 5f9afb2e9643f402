"""The role of a job as a subjob of a multi-request, and what it learns of the other subjobs."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gram.attributes import Attributes
from gram.errors import Code, GramError

MAX_LEASE_SECONDS = 3600
MAX_HOSTS_LENGTH = 100_000
MAX_WORLD_SIZE = 65_536

# The host of each process. A host that is repeated is written as `NAME*COUNT`.
_RUN = r"[A-Za-z0-9_.:-]{1,64}(?:\*[1-9][0-9]{0,6})?"
HOSTS = rf"{_RUN}(?: {_RUN})*"


@dataclass(frozen=True, kw_only=True)
class SubjobRole:
    """The role of a job in a multi-request. The defaults describe an ordinary job."""

    index: int = 0
    label: str = ""  # empty if the job is not a subjob
    has_barrier: bool = False
    lease_seconds: int = 0
    is_independent: bool = False  # each of its processes is hidden from the others


def read_role(attributes: Attributes) -> SubjobRole:
    index, label = "0", ""
    if "subjob" in attributes:
        index, label, *rest = [*attributes.texts("subjob"), ""]
        if rest != [""] or not re.fullmatch("[0-9]{1,6}", index) or not label:
            attributes.refuse("subjob", "takes an index and a label, as in (subjob=0 sea)")
    return SubjobRole(
        index=int(index),
        label=label,
        has_barrier=attributes.flag("barrier"),
        lease_seconds=read_lease(attributes) or 0,
        is_independent=attributes.choice("gram_my_job", "collective", "independent")
        == "independent",
    )


def read_lease(attributes: Attributes) -> int | None:
    seconds = attributes.whole_number("lease", minimum=1)
    if seconds and seconds > MAX_LEASE_SECONDS:
        attributes.refuse("lease", f"takes at most {MAX_LEASE_SECONDS} seconds")
    return seconds


def pack_hosts(hosts: Iterable[str]) -> str:
    names = (re.sub(r"[^A-Za-z0-9_.:-]", "_", host)[:64] or "unknown" for host in hosts)
    runs = ((host, len(list(run))) for host, run in itertools.groupby(names))
    return " ".join(f"{host}*{count}" if count > 1 else host for host, count in runs)


def host_runs(hosts: str) -> list[tuple[str, int]]:
    return [
        (host, int(count or 1)) for host, _, count in (run.partition("*") for run in hosts.split())
    ]


def size_of(hosts: str) -> int:
    return sum(count for _, count in host_runs(hosts))


@dataclass(frozen=True)
class World:
    """The subjobs that can exchange messages, by index. Ranks are numbered in order of index."""

    hosts: Mapping[int, str]
    is_relayed: bool  # a co-allocator keeps running to carry messages between them

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Self:
        return cls({row["index"]: row["hosts"] for row in json["subjobs"]}, json["relayed"])

    def to_json(self) -> dict[str, Any]:
        subjobs = [{"index": index, "hosts": hosts} for index, hosts in self.hosts.items()]
        return {"subjobs": subjobs, "relayed": self.is_relayed}

    @cached_property
    def ranks(self) -> dict[int, range]:
        ranks, first = {}, 0
        for index, hosts in sorted(self.hosts.items()):
            ranks[index] = range(first, first + size_of(hosts))
            first = ranks[index].stop
        return ranks

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks.values()))

    def check_size(self) -> None:
        if self.size > MAX_WORLD_SIZE:
            message = f"the subjobs have over {MAX_WORLD_SIZE:,} processes; make some independent"
            raise GramError(Code.TOO_LONG, message)
