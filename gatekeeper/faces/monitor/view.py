"""The options in the status page's address, and the queries of the store that they need."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from urllib.parse import urlencode

from gatekeeper.errors import SiteError
from gatekeeper.store.admin_details import with_job_counts
from gatekeeper.store.records import Filter, Records
from gram.job_json import Json
from gram.states import State
from jobmanager.model.job import Job

ROWS = 50
SPANS = {"10 minutes": 600, "hour": 3600, "day": 86400, "week": 7 * 86400}
REFRESH_SECONDS = 10

_STEPS = 60
_CURSOR = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?)_([0-9]{1,15})")


class JobListing(NamedTuple):
    """One page of the jobs that match."""

    jobs: list[Job]
    matches: int = 0
    skipped: int = 0  # the matches that are on newer pages
    # This and `older` are values for `before` in the address. That of the newest page is "".
    newer: str | None = None
    older: str | None = None
    error: str = ""  # what is wrong with the filter


class OverviewData(NamedTuple):
    """All that the main status page shows."""

    now: float
    health: Json  # with the counts of each service's jobs
    counts_over_time: dict[str, list[int]]
    listing: JobListing
    jobs: list[Json]  # the details of the jobs in the listing


@dataclass(frozen=True)
class View:
    """The options in a page's address. An invalid value is treated as missing."""

    query: dict[str, str]
    span: str
    job_filter: Filter
    refresh_seconds: int  # 0 while it is paused
    is_list_only: bool  # True to leave out the services and the plots

    @classmethod
    def of(cls, query: dict[str, str]) -> Self:
        state = State.__members__.get(query.get("state", "").upper())
        cursor = _CURSOR.fullmatch(query.get("before", ""))
        texts = {key: query.get(key, "").strip() for key in ("service", "identity", "name", "id")}
        job_filter = Filter(
            states=[state] if state else [],
            failed=bool(query.get("failed")),
            before=(float(cursor[1]), int(cursor[2])) if cursor else None,
            **texts,
        )
        span, seconds = query.get("span", ""), re.fullmatch(r"[0-9]{1,5}", query.get("refresh", ""))
        return cls(
            query,
            span if span in SPANS else "hour",
            job_filter,
            int(seconds[0]) if seconds else REFRESH_SECONDS,
            query.get("view") == "jobs",
        )

    def address(self, **changes: str) -> str:
        """Return the relative address of this view with changes. An empty value is left out."""
        return "?" + urlencode(
            {key: value for key, value in (self.query | changes).items() if value}
        )

    def listing(self, records: Records) -> JobListing:
        """Return the requested page of jobs, with the cursors of the pages beside it."""
        all_pages = replace(self.job_filter, before=None)
        with records.snapshot():
            try:
                jobs = records.jobs(self.job_filter, ROWS)
            except SiteError as error:
                return JobListing([], error=str(error))
            matches = records.count(all_pages)
            skipped = matches - records.count(self.job_filter) if self.job_filter.before else 0
            newer = "" if skipped else None
            if skipped > ROWS:
                newer = _cursor(records.jobs(all_pages, 1, skip=skipped - ROWS - 1)[0])
        older = _cursor(jobs[-1]) if skipped + len(jobs) < matches else None
        return JobListing(jobs, matches, skipped, newer, older)

    def overview_data(
        self, records: Records, listing: JobListing, live: dict[int, Json], health: Json, now: float
    ) -> OverviewData:
        seconds, counts_over_time = SPANS[self.span], {}
        with records.snapshot():
            if not self.is_list_only:
                counts_over_time = records.counts_over_time(now - seconds, seconds / _STEPS, _STEPS)
            services = with_job_counts(health["services"], records)
            jobs = [records.as_json(job, live.get(job.id)) for job in listing.jobs]
        return OverviewData(now, health | {"services": services}, counts_over_time, listing, jobs)


def _cursor(job: Job) -> str:
    return f"{job.status.accepted_at!r}_{job.id}"
