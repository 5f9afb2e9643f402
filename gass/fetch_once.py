"""Fetching a file through the cache: once for all who want it, and never stale."""

import math
import time
from contextlib import suppress
from pathlib import Path

from gass.cache import Cache, Source
from gass.copier import Copier, Transfer
from gass.relay import shown
from gass.storage import Entry, Status
from gram.locations import Url, spelt_out

_OLD_SECONDS = 86400.0  # more than any server's clock is wrong by
_CLOCKS: dict[object, float] = {}  # how far each server's is at least ahead of our monotonic one


def fetch_once(cache: Cache, copier: Copier, transfer: Transfer, counted_as: Url) -> Path:
    """The destination is the job's entry. Returns the place that all its users share."""
    source, entry, wanted_at = transfer.source, Path(transfer.destination.path), time.time()
    seen = Entry()
    with suppress(OSError):  # the fetch itself will say what is wrong
        seen = copier.ask(source, lambda storage: storage.stat(source))
    settled_at = _settled_at(source, seen)
    # Each command serves its files under a URL of its own.
    name = seen.version if isinstance(seen, Status) and seen.is_unique else spelt_out(source)
    with cache.source(name, str(transfer.checksum)) as record:
        known = Source.read(record)
        is_fresh = known and _is_fresh(known, seen, wanted_at, bool(transfer.checksum))
        if known and is_fresh and (content := cache.take(known, entry)):
            copier.meter.note(counted_as, 0, 0, is_done=True)
            return content
        time.sleep(max(0, settled_at - time.monotonic()))
        entry.parent.mkdir(exist_ok=True)
        began_at, got = time.time(), copier.copy(transfer, counted_as)
        content, stamp = cache.pool(entry)
        is_stream = isinstance(got, Status) and got.is_stream
        if got.version == seen.version or not (seen.version or is_stream):
            Source(
                identity=cache.identity,
                url=shown(str(source)),
                version=seen.version,
                began_at=began_at * (not is_stream),
                content=content.name,
                stamp=stamp,
            ).write(record)
        return content


def _is_fresh(known: Source, seen: Entry, wanted_at: float, has_checksum: bool) -> bool:
    """With no version to go by, only a fetch that began after we asked is sure to be."""
    if seen.version:
        return known.version == seen.version
    return has_checksum or wanted_at <= known.began_at <= time.time()


def _settled_at(source: Url, seen: Entry) -> float:
    """When a change is sure to give another version: many servers tell times to the second."""
    now = time.monotonic()
    if not seen.version or (seen.modified or math.inf) < time.time() - _OLD_SECONDS:
        return now
    if seen.modified is None:  # an ETag may well be made of one
        return now + 1.1 * seen.tick if isinstance(seen, Status) else now
    server, tick = (source.host, source.port), seen.tick if isinstance(seen, Status) else 1.0
    # A file's time shows that the server's clock has come so far, which settles the older ones.
    ahead = _CLOCKS.get(server, -math.inf)
    if seen.modified <= time.time():
        ahead = _CLOCKS[server] = max(ahead, seen.modified - now)
    return min(seen.modified - ahead, now) + 1.1 * tick
