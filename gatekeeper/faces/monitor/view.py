"""What the status page's address asks for, and the queries of the store that answer it."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self
from urllib.parse import urlencode

from gatekeeper.admin.facts import with_job_counts
from gatekeeper.errors import SiteError
from gatekeeper.store.records import Filter, Records
from gram.job_json import Json
from gram.states import State
from jobmanager.model.job import Job

ROWS = 50
SPANS = {"10 minutes": 600, "hour": 3600, "day": 86400, "week": 7 * 86400}
REFRESH_SECONDS = 10

_STEPS = 60
_CURSOR = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?)_([0-9]{1,15})")


class Listing(NamedTuple):
    """One page of the jobs that match."""

    jobs: list[Job]
    matches: int = 0
    skipped: int = 0  # the matches that are on newer pages
    newer: str | None = None  # this and the next are values of `before`; the newest page has ""
    older: str | None = None
    error: str = ""  # what is wrong with the filter


class Facts(NamedTuple):
    now: float
    health: Json  # with the counts of each service's jobs
    course: dict[str, list[int]]
    listing: Listing
    jobs: list[Json]  # those of the listing


@dataclass(frozen=True)
class View:
    """What the address asks for. A value that makes no sense counts as none."""

    query: dict[str, str]
    span: str
    wanted: Filter
    refresh_seconds: int  # 0 while it is paused
    is_list_only: bool  # without the services and the plots

    @classmethod
    def of(cls, query: dict[str, str]) -> Self:
        state = State.__members__.get(query.get("state", "").upper())
        cursor = _CURSOR.fullmatch(query.get("before", ""))
        texts = {key: query.get(key, "").strip() for key in ("service", "identity", "name", "id")}
        wanted = Filter(
            states=[state] if state else [],
            failed=bool(query.get("failed")),
            before=(float(cursor[1]), int(cursor[2])) if cursor else None,
            **texts,
        )
        span, seconds = query.get("span", ""), re.fullmatch(r"[0-9]{1,5}", query.get("refresh", ""))
        return cls(
            query,
            span if span in SPANS else "hour",
            wanted,
            int(seconds[0]) if seconds else REFRESH_SECONDS,
            query.get("view") == "jobs",
        )

    def address(self, **changes: str) -> str:
        """Return the relative address of this view with changes. An empty value is left out."""
        return "?" + urlencode({key: each for key, each in (self.query | changes).items() if each})

    def listing(self, records: Records) -> Listing:
        all_pages = replace(self.wanted, before=None)
        with records.snapshot():
            try:
                jobs = records.jobs(self.wanted, ROWS)
            except SiteError as error:
                return Listing([], error=str(error))
            matches = records.count(all_pages)
            skipped = matches - records.count(self.wanted) if self.wanted.before else 0
            newer = "" if skipped else None
            if skipped > ROWS:
                newer = _cursor(records.jobs(all_pages, 1, skip=skipped - ROWS - 1)[0])
        older = _cursor(jobs[-1]) if skipped + len(jobs) < matches else None
        return Listing(jobs, matches, skipped, newer, older)

    def facts(
        self, records: Records, listing: Listing, live: dict[int, Json], health: Json, now: float
    ) -> Facts:
        seconds, course = SPANS[self.span], {}
        with records.snapshot():
            if not self.is_list_only:
                course = records.course(now - seconds, seconds / _STEPS, _STEPS)
            services = with_job_counts(health["services"], records)
            jobs = [records.as_json(job, live.get(job.id)) for job in listing.jobs]
        return Facts(now, health | {"services": services}, course, listing, jobs)


def _cursor(job: Job) -> str:
    return f"{job.status.accepted_at!r}_{job.id}"
