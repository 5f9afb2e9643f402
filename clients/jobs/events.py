"""Functions that list a user's jobs at a gramway site, and follow their changes."""

import json
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from clients.jobs.https_job import GRACE_SECONDS, RETRY_PAUSE_SECONDS, get_by_deadline
from clients.transport.https_client import HttpsClient
from clients.transport.retry import OUTAGE_SECONDS, is_temporary
from gram.errors import GramError
from gram.job_json import Json


def jobs_at(api: HttpsClient, limit: int | None = None, **filters: object) -> Iterator[Json]:
    """Yield the status of each of the user's jobs, the newest first."""
    page, left = None, limit if limit is not None else float("inf")
    while left > 0:
        response = api.call("GET", "/jobs", page=page, limit=min(left, 1000), **filters)
        yield from response["jobs"]
        if (page := response["next"]) is None:
            return
        left -= len(response["jobs"])


def events_at(api: HttpsClient, after: int | None) -> Iterator[Json]:
    """Yield the status of each job that changes, until `api` is retired.

    If the connection breaks, the stream resumes where it stopped.
    """
    give_up_at, headers = time.monotonic() + OUTAGE_SECONDS, {"Accept": "text/event-stream"}
    while not api.is_retired:
        try:
            with api.exchange("GET", "/events", {"after": after}, headers) as response:
                for fields in _events_in(response.chunks()):
                    after, give_up_at = int(fields["id"]), time.monotonic() + OUTAGE_SECONDS
                    if "data" in fields:
                        yield json.loads(fields["data"])
        except GramError as error:
            if not api.is_retired and (not is_temporary(error) or time.monotonic() > give_up_at):
                raise
        time.sleep(RETRY_PAUSE_SECONDS)


def changes_at(api: HttpsClient, after: int) -> list[Json]:
    """Return the changes since the cursor `after`, as many as the site sends in a short time."""
    changes, start = list[Json](), time.monotonic()
    try:
        while time.monotonic() < start + GRACE_SECONDS:
            page = get_by_deadline(start, api, "/events", {"after": after})
            if not page["jobs"]:
                break
            changes += page["jobs"]
            after = page["cursor"]
    except GramError as error:
        if not is_temporary(error):
            raise
    return changes


def listen(api: HttpsClient, after: int, events: "queue.SimpleQueue[Any]") -> None:
    """Put each event into a queue, until `api` is retired. A `GramError` is the last entry."""

    def run() -> None:
        try:
            for fields in events_at(api, after):
                events.put(fields)
        except GramError as error:
            events.put(error)

    threading.Thread(target=run, daemon=True).start()


def _events_in(chunks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    rest = b""
    for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            with suppress(ValueError):
                yield dict(line.split(": ", 1) for line in event.decode().split("\n"))
