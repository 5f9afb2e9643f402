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
    tasks: int = MAX_TASKS
    max_calls: float = math.inf  # A task with more would ask for more time than its queue allows.

    @classmethod
    def like(cls, job: Job, attributes: Mapping[str, Any], workers: int | None) -> Self:
        """Return the chunks that suit the service and the queue of a job with these attributes."""
        name, services = job.last_status.service, []
        with suppress(GramError):
            services = job._job.api.call("GET", "/info", service=name)["services"]
        for service in (service for service in services if service["name"] == name):
            queues = service["queues"]
            named = [queue for queue in queues if queue["name"] == attributes.get("queue")]
            defaults = [queue for queue in queues if queue["is_default"]]
            queue: Json = next(iter(named or defaults), {"limits": {}})
            workers = (workers or queue.get("cpus")) if service["scheduler"] == "fork" else None
            calls_that_fit = [
                queue["limits"][limit] / float(attributes[key]) / int(attributes.get("pack") or 1)
                for key, limit in TIME_LIMITS.items()
                if float(attributes.get(key) or 0) and limit in queue["limits"]
            ]
            tasks = min(_TASKS_PER_FORK_WORKER * (workers or MAX_TASKS), MAX_TASKS)
            return cls(tasks, min(calls_that_fit, default=math.inf))
        return cls()

    def size_for(self, calls: int) -> int:
        return max(1, int(min(math.ceil(calls / self.tasks), self.max_calls)))
