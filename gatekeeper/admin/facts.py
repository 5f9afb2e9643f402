"""What `gramway admin` and the status page both tell of services and jobs."""

import json
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from gatekeeper.config.settings import Settings
from gatekeeper.store.records import Records
from gram.job_json import Json
from gram.states import LIFECYCLE_ORDER
from jobmanager.model.job import Job

# These are keys of `job_facts`, and of each entry in its "audit".
ABOUT_A_JOB = (
    *("job", "name", "identity", "account", "service", "project", "count", "folder"),
    *("request", "refused_order"),
)
AUDIT_COLUMNS = ("time", "decision", "action", "identity", "address", "reason")

_SIGNALLED = 128  # a shell adds this to the number of the signal that killed a program


def with_job_counts(services: list[Json], records: Records) -> list[Json]:
    """Add counts of jobs to the services of a health report, and removed services with jobs."""
    counts, failed = records.counts(), records.failed_counts()
    removed = [
        {"name": name, "scheduler": None, "status": "removed", "reason": None, "drained": False}
        for name in sorted({name for name, _ in counts} - {each["name"] for each in services})
    ]

    def counted(service: Json) -> Json:
        name = service["name"]
        jobs = {state.name: counts.get((name, state), 0) for state in LIFECYCLE_ORDER}
        return service | {"jobs": jobs, "total": sum(jobs.values()), "failed": failed.get(name, 0)}

    return list(map(counted, [*services, *removed]))


def done_but_failed(service: Json) -> int:
    """Return how many of a service's DONE jobs have exited non-zero."""
    return int(service["failed"] - service["jobs"]["FAILED"])


def job_facts(settings: Settings, records: Records, job: Job, live: Json) -> Json:
    """Return all that is told of one job. `live` is from the gatekeeper, if that is running."""
    audit, error = [], None
    try:
        audit = list(_audit_of(settings.audit_log, job.id))
    except OSError as cause:
        error = f"cannot read {settings.audit_log}: {cause.strerror}"
    more = {"request": records.request(job), "audit": audit, "audit_error": error}
    return records.as_json(job, live | more)


def _audit_of(log: Path, job_id: int) -> Iterator[Json]:
    if not log.is_file():  # reading a pipe or a terminal would never end
        return
    mark = f'"job": {job_id},'.encode()
    with log.open("rb") as file:
        for line in (each for each in file if mark in each):
            with suppress(ValueError):
                yield json.loads(line)


def audit_runs(facts: Json) -> Iterator[tuple[Json, int]]:
    """Yield the first of each run of like requests about a job, and how many more followed."""
    for _, (first, *more) in groupby(facts["audit"], itemgetter("action", "identity", "decision")):
        yield first, len(more)


def reason_of(facts: Json) -> str:
    """Return a job's reason, which for a DONE job that has failed starts with its exit code."""
    reason, code = facts["reason"] or "", facts["exit_code"]
    if not (facts["failed"] and facts["state"] == "DONE"):
        return reason
    failure = f"it failed with exit code {code}"
    with suppress(ValueError):
        failure += f", which stands for {signal.Signals(code - _SIGNALLED).name}"
    return f"{failure}; {reason}" if reason else failure
