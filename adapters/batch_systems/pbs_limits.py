"""The test of whether a job that PBS has refused at a limit can ever be accepted.

PBS says "would exceed" both when other jobs have used up a limit and when the job alone is over it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from adapters.base import BatchJob
from adapters.units import megabytes_in, seconds_in

_LETTERS = {"user": "u", "group": "g", "project": "p"}


class PbsLimit(NamedTuple):
    """The limit that an error message of qsub names."""

    entity: str  # as PBS writes it, such as `u:ada`, `g:PBS_GENERIC` or `o:PBS_ALL`
    resource: str  # empty for a limit on the number of jobs
    queue: str  # empty for a limit of the whole server
    counts_only_waiting_jobs: bool

    def is_exceeded_by(self, job: BatchJob, settings: Mapping[str, str]) -> bool:
        """True only if the job alone is surely over this limit. `settings` has its value."""
        kind = "queued_jobs_threshold" if self.counts_only_waiting_jobs else "max_queued"
        entries = settings.get(f"{kind}_res.{self.resource}" if self.resource else kind, "")
        if not (match := re.search(rf"\[{re.escape(self.entity)}=([^]]*)]", entries)):
            return False
        # Both functions also parse plain numbers.
        parse = megabytes_in if self.resource == "mem" else seconds_in
        maximum, requested = parse(match[1]), _amounts(job).get(self.resource)
        return maximum is not None and requested is not None and requested > maximum


def limit_in(message: str) -> PbsLimit | None:
    """Return the limit that an error message of qsub names, if any."""
    if not (match := re.search(r"(would exceed|Maximum number of jobs)[^;]*", message)):
        return None
    text, entity = match[0], "o:PBS_ALL"
    if generic := re.search(r"per-(user|group|project)", text):
        entity = f"{_LETTERS[generic[1]]}:PBS_GENERIC"
    elif named := re.search(r"(user|group|project) ([^\s']+)", text):
        entity = f"{_LETTERS[named[1]]}:{named[2]}"
    resource, queue = (re.search(rf"{word} ([^\s']+)", text) for word in ("resource", "queue"))
    return PbsLimit(
        entity, resource[1] if resource else "", queue[1] if queue else "", "'Q'" in text
    )


def _amounts(job: BatchJob) -> dict[str, float | None]:
    """Return the least that a job adds to the count of each kind of limit."""
    return {
        "": 1,
        "ncpus": job.count,
        "mpiprocs": job.count,
        "nodect": job.host_count,
        "mem": job._megabytes and job._megabytes * job.count,
        "ngpus": job.gpus and job.gpus * (job.host_count or 1),
        "walltime": job.wall_seconds,
        **job.licenses,
    }
