"""The attributes for what a submit file's job requests from its scheduler."""

import math
import re
from collections.abc import Iterator

from clients.condor.commands import JobCommands
from rsl.tree import Literal, Relation, assignment, sequence

LOCAL_UNIVERSES = ("local", "scheduler")

_MAIL = {
    "never": (),
    "error": ("abort",),
    "complete": ("termination",),
    "always": ("termination", "abort"),
}


def resource_relations(
    commands: JobCommands, universe: str, megabytes: int | None
) -> Iterator[Relation]:
    limits = (commands.integer(f"allowed_{kind}_duration") for kind in ("job", "execute"))
    if seconds := min(filter(None, limits), default=0):
        yield assignment("max_wall_time", f"{seconds / 60:.4f}".rstrip("0").rstrip("."))
    cpus, machines = commands.integer("request_cpus") or 1, commands.integer("machine_count")
    if universe in LOCAL_UNIVERSES:  # HTCondor starts such a job at once, whatever it requests.
        return
    if queue := commands.text("batch_queue"):
        yield assignment("queue", queue)
    if universe in ("parallel", "mpi"):
        if not machines:
            commands.refuse("machine_count", f"is needed in the {universe} universe; add it")
        if cpus > 1:
            commands.refuse("request_cpus", "is not supported for several processes; remove it")
        yield assignment("count", str(machines))
        if universe == "mpi":
            yield assignment("job_type", "mpi")
    elif (cpus := max(cpus, machines or 1)) > 1:
        yield from (assignment("count", str(cpus)), assignment("host_count", "1"))
        yield assignment("job_type", "single")
    if megabytes:
        yield assignment("min_memory", str(math.ceil(megabytes / cpus)))
    if disk := commands.megabytes("request_disk", "k"):
        yield Relation("disk", ">=", (Literal(str(disk)),))
    if gpus := commands.integer("request_gpus"):
        yield assignment("gpus", str(gpus))
    others = set(commands.with_prefix("request_"))
    others -= {f"request_{name}" for name in ("cpus", "memory", "disk", "gpus")}
    counts = {name.removeprefix("request_"): commands.integer(name) for name in sorted(others)}
    if licenses := [sequence(name, str(count)) for name, count in counts.items() if count]:
        yield assignment("licenses", *licenses)
    if priority := commands.integer("priority"):  # Some schedulers can only lower a priority.
        yield Relation("priority", "<=" if priority > 0 else "=", (Literal(str(priority)),))


def optional_relations(commands: JobCommands) -> Iterator[Relation]:
    """Yield the relations that are sent only to a service that supports them."""
    if name := commands.text("batch_name").strip('"'):
        yield assignment("name", re.sub(r"[^\w.+-]|^(?=[^A-Za-z_])", "_", name, flags=re.ASCII))
    if group := commands.text("batch_project") or commands.text("accounting_group"):
        yield assignment("project", group)
    events = _MAIL[commands.choice("notification", *_MAIL)]
    address = commands.text("notify_user")
    if events and address:
        yield assignment("email_address", address)
        yield from (assignment(f"email_on_{event}", "yes") for event in events)
    elif events:
        commands.warn("notification", "notification has no effect; add notify_user")
