"""Listing and clearing an identity's part of its account's cache."""

import json
from pathlib import Path

from gass.cache import Cache
from gram.errors import Code
from gram.job_json import format_iso_time
from gram.locations import local_path
from jobmanager.link import Link
from jobmanager.model.protocol import Outcome
from jobmanager.workspace.failures import failing_as


def tend_cache(link: Link, *, clears: bool, url: str | None, folder: str | None) -> None:
    job, megabytes = link.job, link.assignment.staging.cache_megabytes
    root = (
        local_path(folder, Path(job.spec.home), Path(job.spec.home))
        if folder
        else Path(job.spec.cache)
    )
    cache = Cache(root, job.spec.identity, job.id, megabytes)
    with failing_as(Code.CACHE_UNUSABLE, f"cannot use the cache {root}"):
        removed, items = cache.clear(url) if clears else [], cache.items()
    entries = [
        {
            "url": item.url,
            "size": item.size,
            "used": format_iso_time(item.used_at),
            "jobs": item.jobs,
        }
        for item in items
    ]
    answer = {"entries": entries, "limit": megabytes << 20, "removed": len(removed)}
    link.send(Outcome())
    link.send_pieces([json.dumps(answer).encode() + b"\n"])
    link.end_pieces()
