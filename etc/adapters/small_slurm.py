"""A complete adapter as a Python class: the least that Slurm, or a new scheduler, needs.

gramway init ~/site --service small=python:etc/adapters/small_slurm.py
gramway adapter check ~/site small
"""

import math
from collections.abc import Collection

from gramway import Adapter, BatchJob, Command, Phase, Sighting

PHASES = {
    "PENDING": Phase.PENDING,
    "RUNNING": Phase.RUNNING,
    "COMPLETING": Phase.RUNNING,
    "SUSPENDED": Phase.SUSPENDED,
    "COMPLETED": Phase.ENDED,
    "FAILED": Phase.ENDED,  # in Slurm, any exit status but 0; gramway reads the status itself
    "CANCELLED": Phase.FAILED,
    "TIMEOUT": Phase.FAILED,
}


class SmallSlurm(Adapter):
    title = "Slurm"
    honours = ("queue",)
    directive_prefix = "#SBATCH"
    id_variable = "SLURM_JOB_ID"

    def submit_command(self, job: BatchJob) -> Command:
        words = ["sbatch", "--parsable", "--no-requeue", "--export=NONE", "--output=/dev/null"]
        words += [f"--job-name={job.tag}", "--nodes=1", f"--ntasks={job.count}"]
        if job.queue:
            words.append(f"--partition={job.queue}")
        if job.wall_seconds:
            words.append(f"--time={math.ceil(job.wall_seconds / 60)}")
        return Command(words, stdin=job.script)

    def poll(self, ids: Collection[str]) -> dict[str, Sighting]:
        lines = self._queue("%i|%T|%r|%j", "--states=all").splitlines()
        return {
            job_id: Sighting(PHASES.get(state, Phase.UNCHANGED), reason, tag=name)
            for job_id, state, reason, name in (line.split("|", 3) for line in lines)
        }

    def cancel(self, job_id: str) -> None:
        self.run("scancel", job_id)

    def find(self, job: BatchJob) -> str | None:
        return self._queue("%i", f"--name={job.tag}").strip() or None

    def _queue(self, layout: str, *filters: str) -> str:
        return self.run("squeue", "--me", "-h", "-o", layout, *filters).stdout
