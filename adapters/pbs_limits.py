"""Whether a job that PBS has put off at a limit can ever be accepted.

PBS says "would exceed" when other jobs have used a limit up, and when the job alone is over it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from adapters.base import BatchJob
from adapters.units import megabytes_in, seconds_in

_LETTERS = {"user": "u", "group": "g", "project": "p"}


class Limit(NamedTuple):
    """The limit that a complaint of qsub names."""

    entity: str  # as PBS writes it, such as `u:ada`, `g:PBS_GENERIC` or `o:PBS_ALL`
    resource: str  # empty for a limit on the number of jobs
    queue: str  # empty for a limit of the whole server
    counts_only_waiting_jobs: bool

    def is_exceeded_by(self, job: BatchJob, settings: Mapping[str, str]) -> bool:
        """`settings` are those of the limit's queue or server. In doubt, this returns False."""
        kind = "queued_jobs_threshold" if self.counts_only_waiting_jobs else "max_queued"
        entries = settings.get(f"{kind}_res.{self.resource}" if self.resource else kind, "")
        if not (found := re.search(rf"\[{re.escape(self.entity)}=([^]]*)]", entries)):
            return False
        read = megabytes_in if self.resource == "mem" else seconds_in  # which reads numbers too
        most, asked = read(found[1]), _amounts(job).get(self.resource)
        return most is not None and asked is not None and asked > most


def limit_in(complaint: str) -> Limit | None:
    if not (found := re.search(r"(would exceed|Maximum number of jobs)[^;]*", complaint)):
        return None
    text, entity = found[0], "o:PBS_ALL"
    if general := re.search(r"per-(user|group|project)", text):
        entity = f"{_LETTERS[general[1]]}:PBS_GENERIC"
    elif named := re.search(r"(user|group|project) ([^\s']+)", text):
        entity = f"{_LETTERS[named[1]]}:{named[2]}"
    resource, queue = (re.search(rf"{word} ([^\s']+)", text) for word in ("resource", "queue"))
    return Limit(entity, resource[1] if resource else "", queue[1] if queue else "", "'Q'" in text)


def _amounts(job: BatchJob) -> dict[str, float | None]:
    """Return the least that a job counts for at each kind of limit."""
    megabytes = job.max_megabytes or job.min_megabytes
    return {
        "": 1,
        "ncpus": job.count,
        "mpiprocs": job.count,
        "nodect": job.host_count,
        "mem": megabytes and megabytes * job.count,
        "ngpus": job.gpus and job.gpus * (job.host_count or 1),
        "walltime": job.wall_seconds,
        **job.licenses,
    }
