"""The log that a request can ask for with `log_level` and `log_pattern`."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from adapters.errors import Unavailable
from gram.locations import local_path
from jobmanager.workspace.layout import Workspace

_DEFAULT_PATTERN = "gram_$(DATE).log"
_DEFAULT_LEVELS = frozenset({"FATAL", "ERROR", "WARN", "INFO"})


class JobLog:
    def __init__(self, space: Workspace) -> None:
        pattern, levels = space.description.log_pattern, space.description.log_levels
        self._space = space
        self._pattern = pattern or _DEFAULT_PATTERN
        self._levels = levels or (_DEFAULT_LEVELS if pattern else frozenset())

    def write(self, level: str, message: object) -> None:
        if level not in self._levels:
            return
        now, home, job = datetime.now(UTC), self._space.home, self._space.assignment.job
        names = {"DATE": f"{now:%Y%m%d}", "HOME": str(home), "LOGNAME": job.spec.account}
        name = re.sub(r"\$\((\w+)\)", lambda found: names.get(found[1], found[0]), self._pattern)
        line = f"{now:%Y-%m-%dT%H:%M:%SZ} {level} job={job.id} {ascii(str(message))[1:-1]}\n"
        # A log that cannot be written is no reason to fail the job.
        path = local_path(name, home, home)
        with suppress(OSError, Unavailable), self._space.disk.appending(path) as append:
            append(line.encode())
