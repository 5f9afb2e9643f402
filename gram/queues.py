"""The queues of a scheduler, as an adapter reports them and as a site publishes them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from rsl.errors import did_you_mean, printable, quoted
from rsl.tree import canonical

MAX_QUEUES = 1000

_MAX_TEXT_LENGTH = 200
_TEXT_FIELDS = ("name", "arch", "opsys", "os_name", "os_version")
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64", "intel": "i686"}


class ComputeNode(NamedTuple):
    """A compute host that is up."""

    slots: int
    free_slots: int
    memory: float | None = None
    arch: str = ""
    opsys: str = ""


@dataclass(frozen=True, kw_only=True)
class Queue:
    """A queue of a scheduler. None or an empty text means that a value is not known.

    A queue without a name is for the jobs that name no queue.
    """

    name: str = ""
    is_default: bool = False
    total_slots: int | None = None
    free_slots: int | None = None
    waiting_jobs: int | None = None
    hosts: int | None = None
    cpus: int | None = None  # only if it differs from the number of slots
    memory: int | None = None  # megabytes of the largest host
    disk: int | None = None  # free megabytes where jobs run
    max_count: int | None = None
    max_wall_time: int | None = None  # minutes
    arch: str = ""
    opsys: str = ""
    os_name: str = ""  # such as debian; this and the next are as in /etc/os-release
    os_version: str = ""

    @classmethod
    def _of(cls, nodes: Iterable[ComputeNode], **overrides: Any) -> Self:
        nodes = list(nodes)
        totals: dict[str, Any] = {
            "total_slots": sum(node.slots for node in nodes),
            "free_slots": sum(max(0, node.free_slots) for node in nodes),
            "hosts": len(nodes),
            "memory": int(max((node.memory or 0 for node in nodes), default=0)) or None,
            "arch": _most_common(node.arch for node in nodes),
            "opsys": _most_common(node.opsys for node in nodes),
        }
        return cls(**totals | overrides)


def _most_common(texts: Iterable[str]) -> str:
    known = list(filter(None, texts))
    return max(sorted(set(known)), key=known.count, default="")


def read_queue(reported: Mapping[str, Any]) -> Queue:
    """Build a queue from untrusted values, which may all be text. Raise `ValueError`."""
    names = [field.name for field in fields(Queue)]
    values: dict[str, Any] = {}
    for name, value in reported.items():
        if name not in names:
            raise ValueError(f"a queue has no {quoted(name)}{did_you_mean(name, names)}")
        if name in _TEXT_FIELDS:
            values[name] = printable(str(value or "")[:_MAX_TEXT_LENGTH])
        elif name == "is_default":
            values[name] = str(value).lower() in ("true", "yes", "1")
        elif value not in (None, ""):
            values[name] = _whole_number(name, value)
    arch = values.get("arch", "").lower()
    values |= {"arch": _ARCHITECTURES.get(arch, arch), "opsys": values.get("opsys", "").lower()}
    return Queue(**values)


def _whole_number(name: str, value: Any) -> int:
    with suppress(TypeError, ValueError):
        if 0 <= float(value) < 1e15:
            return int(float(value))
    raise ValueError(f"a queue's {name} takes a number, not {quoted(str(value))}")


def read_queues(service: Mapping[str, Any]) -> Iterator[tuple[Queue, dict[str, float]]]:
    """Yield each queue in a service's description, with its limits by canonical name."""
    for queue in service["queues"] or [{"is_default": True, "limits": {}}]:
        known = {key: queue[key] for key in queue.keys() & vars(Queue())}
        limits = {canonical(key): float(limit) for key, limit in queue["limits"].items()}
        yield read_queue(known), limits


def queue_facts(queue: Queue, added: Mapping[str, Any]) -> dict[str, Any]:
    """Return a queue's known properties by canonical name. The added ones override its own."""
    values = {**vars(queue), "cpus": queue.cpus or queue.total_slots}
    del values["name"], values["is_default"]
    values |= added
    return {canonical(name): value for name, value in values.items() if value not in (None, "")}


def typed_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return a service's added facts, with each value converted to its expected type."""
    numbers = {name: facts[name] for name in facts.keys() & {"memory", "disk", "cpus", "hosts"}}
    others = {
        name: value if isinstance(value, str | int | float) else list(map(str, value))
        for name, value in facts.items()
    }
    return others | {name: int(value) for name, value in numbers.items()}
