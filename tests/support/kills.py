"""Helpers that kill a site's processes at each point at which a step is stored."""

import json
import sqlite3
from contextlib import closing
from itertools import count

from clients.transport.retry import with_retries
from support.processes import eventually


def kill_at_every_point(site, watch, victims, scenario):
    """Run `scenario` once for each point at which to kill. Return the number of points."""
    counter = site.plan.with_suffix(".count")
    for point in count(1):
        counter.write_bytes(b"")
        site.plan.write_text(json.dumps({"watch": watch, "victims": victims, "point": point}))
        job = scenario(point)
        eventually(lambda: are_all_jobs_cleaned_up(site) and not site.managers())
        site.plan.unlink()
        with_retries(job.status)
        if counter.stat().st_size < point:
            return point - 1


def are_all_jobs_cleaned_up(site):
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        return not store.execute("SELECT * FROM jobs WHERE files = 'in use'").fetchall()
