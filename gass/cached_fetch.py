"""The fetch of a file through the cache. Jobs share one download, and never get an old version."""

import math
import time
from contextlib import suppress
from pathlib import Path

from gass.cache import Cache, SourceRecord
from gass.copier import Copier, Transfer
from gass.relay import format_urls
from gass.storage import Entry, FileStat
from gram.locations import Url, unmasked_text

_OLD_SECONDS = 86400.0  # more than the error of any server's clock
# For each server, a lower bound on how far its clock is ahead of the local monotonic clock.
_CLOCKS: dict[object, float] = {}


def fetch_once(cache: Cache, copier: Copier, transfer: Transfer, counted_as: Url) -> Path:
    """Put the source at the job's cache entry, and return the path of the shared content.

    The transfer's destination is that entry.
    """
    source, entry, requested_at = transfer.source, Path(transfer.destination.path), time.time()
    latest = Entry()
    with suppress(OSError):  # The fetch will report the error.
        latest = copier.stat(source)
    start_at = settled_at(source, latest)
    with cache.source(source_name(source, latest), str(transfer.checksum)) as record_file:
        cached = SourceRecord.read(record_file)
        is_fresh = cached and _is_fresh(cached, latest, requested_at, bool(transfer.checksum))
        if cached and is_fresh and (content := cache.reuse(cached, entry)):
            copier.meter.update(counted_as, 0, 0, is_done=True)
            return content
        time.sleep(max(0, start_at - time.monotonic()))
        entry.parent.mkdir(exist_ok=True)
        began_at, fetched = time.time(), copier.copy(transfer, counted_as)
        content, stamp = cache.add_content(entry)
        is_stream = isinstance(fetched, FileStat) and fetched.is_stream
        if fetched.version == latest.version or not (latest.version or is_stream):
            SourceRecord(
                identity=cache.identity,
                url=format_urls(str(source)),
                version=latest.version,
                began_at=0.0 if is_stream else began_at,
                content=content.name,
                stamp=stamp,
            ).write(record_file)
        return content


def source_name(source: Url, latest: Entry) -> str:
    """Each command serves its files under a different URL, so a unique version is a better name."""
    is_unique = isinstance(latest, FileStat) and latest.is_unique
    return latest.version if is_unique else unmasked_text(source)


def _is_fresh(cached: SourceRecord, latest: Entry, requested_at: float, has_checksum: bool) -> bool:
    """True if the cached content is current.

    If the source has no version, that needs a checksum or a fetch that began after the request.
    """
    if latest.version:
        return cached.version == latest.version
    return has_checksum or requested_at <= cached.began_at <= time.time()


def settled_at(source: Url, entry: Entry) -> float:
    """Return the monotonic time after which any change to the file gives a new version.

    Many servers report times only to the second.
    """
    now = time.monotonic()
    if not entry.version or (entry.modified or math.inf) < time.time() - _OLD_SECONDS:
        return now
    if entry.modified is None:  # An ETag may be derived from the time.
        return now + 1.1 * entry.tick if isinstance(entry, FileStat) else now
    server, tick = (source.host, source.port), entry.tick if isinstance(entry, FileStat) else 1.0
    # The server's clock has reached this file's time, so older files there need no wait.
    ahead = _CLOCKS.get(server, -math.inf)
    if entry.modified <= time.time():
        ahead = _CLOCKS[server] = max(ahead, entry.modified - now)
    return min(entry.modified - ahead, now) + 1.1 * tick
