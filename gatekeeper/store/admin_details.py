"""The details of services and jobs that `gramway admin` and the status page both show."""

import json
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from gatekeeper.config.settings import Settings
from gatekeeper.store.job_rows import original_request
from gatekeeper.store.records import Records
from gram.job_json import Json
from gram.states import LIFECYCLE_ORDER
from jobmanager.model.job import Job

# These are keys of the result of `job_details`, and of each entry in its "audit" list.
JOB_FIELDS = (
    *("job", "name", "identity", "account", "service", "project", "count", "folder"),
    *("request", "refused_order"),
)
AUDIT_COLUMNS = ("time", "decision", "action", "identity", "address", "reason")

# A shell adds this to the number of the signal that killed a program.
_SIGNAL_EXIT_BASE = 128


def with_job_counts(services: list[Json], records: Records) -> list[Json]:
    """Add counts of jobs to the services of a health report, and removed services with jobs."""
    counts, failed = records.counts(), records.failed_counts()
    removed = [
        {"name": name, "scheduler": None, "status": "removed", "reason": None, "drained": False}
        for name in sorted({name for name, _ in counts} - {service["name"] for service in services})
    ]

    def with_counts(service: Json) -> Json:
        name = service["name"]
        jobs = {state.name: counts.get((name, state), 0) for state in LIFECYCLE_ORDER}
        return service | {"jobs": jobs, "total": sum(jobs.values()), "failed": failed.get(name, 0)}

    return list(map(with_counts, [*services, *removed]))


def done_but_failed(service: Json) -> int:
    """Return how many of a service's DONE jobs have exited non-zero."""
    return int(service["failed"] - service["jobs"]["FAILED"])


def job_details(settings: Settings, records: Records, job: Job, live: Json) -> Json:
    """Return all the details of one job. `live` comes from the gatekeeper, if it is running."""
    audit, error = [], None
    try:
        audit = list(_audit_entries(settings.audit_log, job.id))
    except OSError as cause:
        error = f"cannot read {settings.audit_log}: {cause.strerror}"
    request = original_request(records.database, job.id)
    return records.as_json(job, live | {"request": request, "audit": audit, "audit_error": error})


def _audit_entries(log: Path, job_id: int) -> Iterator[Json]:
    if not log.is_file():  # Reading a pipe or a terminal would never end.
        return
    job_field = f'"job": {job_id},'.encode()
    with log.open("rb") as file:
        for line in (line for line in file if job_field in line):
            with suppress(ValueError):
                yield json.loads(line)


def grouped_audit_entries(details: Json) -> Iterator[tuple[Json, int]]:
    """Yield the first of each series of similar audit entries, and the number of its repeats."""
    for _, (first, *repeats) in groupby(
        details["audit"], itemgetter("action", "identity", "decision")
    ):
        yield first, len(repeats)


def reason_of(details: Json) -> str:
    """Return a job's reason, which for a DONE job that has failed starts with its exit code."""
    reason, code = details["reason"] or "", details["exit_code"]
    if not (details["failed"] and details["state"] == "DONE"):
        return reason
    failure = f"the job failed with exit code {code}"
    with suppress(ValueError):
        failure += f", which stands for {signal.Signals(code - _SIGNAL_EXIT_BASE).name}"
    return f"{failure}; {reason}" if reason else failure
