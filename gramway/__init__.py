"""gramway, a grid job gateway. Its public interface is `__all__`, here and in `rsl` and `peers`.

with gramway.connect("site.example.org/jobmanager-slurm") as site:
    job = site.submit("&(executable=/bin/date)")
    print(job.wait().exit_code, job.output())
"""

import importlib
from typing import TYPE_CHECKING

from gram import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from adapters.base import Adapter, BatchJob, Phase, Sighting
    from adapters.commands import Command, Reply
    from adapters.errors import Refused, Unavailable
    from gass.storage import Entry, Storage
    from gram.errors import GramError as Error
    from gram.locations import Url
    from gram.moved import Moved
    from gram.queues import Queue
    from gram.tasks import TaskCounts, TaskState, TaskStatus
    from gram.usage import Usage
    from gramway import peers, rsl
    from gramway._coallocation import Coallocation, Subjob, coallocate
    from gramway._functions.executor import Executor
    from gramway._job import FileInfo, Job, State, Status
    from gramway._site import Site, as_finished, batch_script, connect, local

__all__ = [
    "Adapter",
    "BatchJob",
    "Coallocation",
    "Command",
    "Entry",
    "Error",
    "Executor",
    "FileInfo",
    "Job",
    "Moved",
    "Phase",
    "Queue",
    "Refused",
    "Reply",
    "Sighting",
    "Site",
    "State",
    "Status",
    "Storage",
    "Subjob",
    "TaskCounts",
    "TaskState",
    "TaskStatus",
    "Unavailable",
    "Url",
    "Usage",
    "__version__",
    "as_finished",
    "batch_script",
    "coallocate",
    "connect",
    "local",
    "peers",
    "rsl",
]

_MODULES = {
    **dict.fromkeys(["FileInfo", "Job", "State", "Status"], "gramway._job"),
    **dict.fromkeys(["Site", "as_finished", "batch_script", "connect", "local"], "gramway._site"),
    **dict.fromkeys(["Entry", "Storage"], "gass.storage"),
    **dict.fromkeys(["Coallocation", "Subjob", "coallocate"], "gramway._coallocation"),
    **dict.fromkeys(["TaskCounts", "TaskState", "TaskStatus"], "gram.tasks"),
    "Executor": "gramway._functions.executor",
    "Moved": "gram.moved",
    "Url": "gram.locations",
}


def __getattr__(name: str) -> object:
    """Import a public name on first use, since every command imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'gramway' has no attribute {name!r}")
    if name in ("rsl", "peers"):
        return importlib.import_module(f"gramway.{name}")
    if name == "Error":
        return importlib.import_module("gram.errors").GramError
    return getattr(importlib.import_module(_MODULES.get(name, "adapters.base")), name)
