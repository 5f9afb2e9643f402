"""What makes a job one subjob of a multi-request, and what it learns of the others."""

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

# The host of each process, with a run of one host as `NAME*COUNT`.
_RUN = r"[A-Za-z0-9_.:-]{1,64}(?:\*[1-9][0-9]{0,6})?"
HOSTS = rf"{_RUN}(?: {_RUN})*"


@dataclass(frozen=True, kw_only=True)
class Part:
    index: int = 0
    label: str = ""  # empty for a job that is no subjob
    has_barrier: bool = False
    lease_seconds: int = 0
    is_solitary: bool = False  # each of its processes is hidden from the others


def read_part(given: Attributes) -> Part:
    index, label = "0", ""
    if "subjob" in given:
        index, label, *rest = [*given.texts("subjob"), ""]
        if rest != [""] or not re.fullmatch("[0-9]{1,6}", index) or not label:
            given.refuse("subjob", "takes an index and a label, as in (subjob=0 sea)")
    return Part(
        index=int(index),
        label=label,
        has_barrier=given.flag("barrier"),
        lease_seconds=read_lease(given) or 0,
        is_solitary=given.choice("gram_my_job", "collective", "independent") == "independent",
    )


def read_lease(given: Attributes) -> int | None:
    if ((seconds := given.whole_number("lease", least=1)) or 0) > MAX_LEASE_SECONDS:
        given.refuse("lease", f"takes at most {MAX_LEASE_SECONDS} seconds")
    return seconds


def pack_hosts(hosts: Iterable[str]) -> str:
    tidy = (re.sub(r"[^A-Za-z0-9_.:-]", "_", host)[:64] or "unknown" for host in hosts)
    runs = ((host, len(list(run))) for host, run in itertools.groupby(tidy))
    return " ".join(host + f"*{count}" * (count > 1) for host, count in runs)


def host_runs(hosts: str) -> list[tuple[str, int]]:
    return [
        (host, int(count or 1)) for host, _, count in (run.partition("*") for run in hosts.split())
    ]


def size_of(hosts: str) -> int:
    return sum(count for _, count in host_runs(hosts))


@dataclass(frozen=True)
class World:
    """The subjobs that know of each other, by index. Ranks run through them in that order."""

    hosts: Mapping[int, str]
    is_relayed: bool  # whether a co-allocator stays, to carry messages between them

    @classmethod
    def from_json(cls, json: Mapping[str, Any]) -> Self:
        return cls({each["index"]: each["hosts"] for each in json["subjobs"]}, json["relayed"])

    def to_json(self) -> dict[str, Any]:
        subjobs = [{"index": index, "hosts": hosts} for index, hosts in self.hosts.items()]
        return {"subjobs": subjobs, "relayed": self.is_relayed}

    @cached_property
    def ranks(self) -> dict[int, range]:
        ranks, first = {}, 0
        for index, hosts in sorted(self.hosts.items()):
            ranks[index] = range(first, first := first + size_of(hosts))
        return ranks

    @property
    def size(self) -> int:
        return sum(map(len, self.ranks.values()))

    def check_size(self) -> None:
        if self.size > MAX_WORLD_SIZE:
            message = f"the subjobs have over {MAX_WORLD_SIZE:,} processes; make some independent"
            raise GramError(Code.TOO_LONG, message)
