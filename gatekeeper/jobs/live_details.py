"""What only the running gatekeeper knows of jobs: their progress now, and what delays them."""

from collections.abc import Sequence
from contextlib import suppress

from gatekeeper.jobs.service import Jobs
from gatekeeper.scheduling.progress_poller import Sweeps
from gatekeeper.store.job_rows import NoSuchJob
from gram.job_json import Json, moment
from jobmanager.model.job import Job


async def live_facts(jobs: Jobs, sweeps: Sweeps, wanted: Sequence[Job]) -> dict[int, Json]:
    """Return each job's present status, by its id. A job that has just expired is left out."""
    times, facts = await sweeps.refresh_jobs(wanted), {}
    for job in wanted:
        read_at = moment(times[job.id]) if job.id in times else None
        with suppress(NoSuchJob):
            facts[job.id] = jobs.as_json(job.id) | {"progress_read_at": read_at}
    return facts
