"""The action that lists or clears an identity's part of its account's cache."""

from pathlib import Path

from gass.cache import Cache
from gram.errors import Code
from gram.job_json import format_iso_time
from gram.locations import local_path
from jobmanager.link import Link
from jobmanager.workspace.failures import failing_as


def list_or_clear_cache(link: Link, *, clears: bool, url: str | None, folder: str | None) -> None:
    spec, megabytes = link.job.spec, link.assignment.staging.cache_megabytes
    root = local_path(folder, Path(spec.home), Path(spec.home)) if folder else Path(spec.cache)
    cache = Cache(root, spec.identity, link.job.id, megabytes)
    with failing_as(Code.CACHE_UNUSABLE, f"cannot use the cache {root}"):
        removed, items = cache.clear(url) if clears else [], cache.items()
    entries = []
    for item in items:
        used = format_iso_time(item.used_at)
        entries.append({"url": item.url, "size": item.size, "used": used, "jobs": item.jobs})
    link.send_json_reply({"entries": entries, "limit": megabytes << 20, "removed": len(removed)})
