"""The default size of the chunks of a `map`. A chunk is the calls that one task makes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from gram.errors import GramError
from gram.job_json import Json
from gramway._job import Job

# Starting Python costs far more than a short call, so a `map` has few tasks.
MAX_TASKS = 256
_TASKS_PER_FORK_WORKER = 8  # With fewer, the last task would often run alone for long.

#: Each attribute that limits a call's minutes, with the limit of a queue that it must keep to.
TIME_LIMITS = {
    "max_wall_time": "max_wall_time",
    "max_time": "max_wall_time",
    "max_cpu_time": "max_cpu_time",
}


@dataclass(frozen=True)
class DefaultChunks:
    """The rule for the size of chunks, if the caller gives none."""

    tasks: int = MAX_TASKS
    max_calls: float = math.inf  # A task with more would ask for more time than its queue allows.

    @classmethod
    def for_job(cls, job: Job, attributes: Mapping[str, Any], max_workers: int | None) -> Self:
        """Return the rule for the service and the queue of a job with these attributes."""
        scheduler, queue = _scheduler_and_queue(job, attributes.get("queue"))
        tasks = MAX_TASKS
        if scheduler == "fork" and (workers := max_workers or queue.get("cpus")):
            tasks = min(tasks, _TASKS_PER_FORK_WORKER * workers)
        limits, pack = queue.get("limits", {}), int(attributes.get("pack") or 1)
        calls_that_fit = (
            limits[limit] / minutes / pack
            for name, limit in TIME_LIMITS.items()
            if limit in limits and (minutes := float(attributes.get(name) or 0))
        )
        return cls(tasks, min(calls_that_fit, default=math.inf))

    def size_for(self, calls: int) -> int:
        return max(1, int(min(math.ceil(calls / self.tasks), self.max_calls)))


def _scheduler_and_queue(job: Job, queue_name: str | None) -> tuple[str, Json]:
    """Ask the site about a job's service. What the site does not tell is returned empty."""
    name = job.last_status.service
    with suppress(GramError):
        for service in job._job.api.call("GET", "/info", service=name)["services"]:
            if service["name"] == name:
                named = [queue for queue in service["queues"] if queue["name"] == queue_name]
                defaults = [queue for queue in service["queues"] if queue["is_default"]]
                return service["scheduler"], next(iter(named or defaults), {})
    return "", {}
