"""Functions that list a user's jobs at a gramway site, and follow their changes."""

import json
import queue
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from clients.jobs.https_job import GRACE_SECONDS, RETRY_PAUSE_SECONDS, get_by_deadline
from clients.transport.https_client import HttpsClient
from clients.transport.retry import OUTAGE_SECONDS, is_temporary
from gram.contacts import SHORT_ID
from gram.errors import Code, GramError
from gram.job_json import Json
from gram.states import State
from rsl.errors import quoted

_MAX_NAMESAKES = 1000


def jobs_at(api: HttpsClient, limit: int | None = None, **filters: object) -> Iterator[Json]:
    """Yield the status of each of the user's jobs, the newest first."""
    page, left = None, limit if limit is not None else float("inf")
    while left > 0:
        response = api.call("GET", "/jobs", page=page, limit=min(left, 1000), **filters)
        yield from response["jobs"]
        if (page := response["next"]) is None:
            return
        left -= len(response["jobs"])


def cancel_jobs_at(api: HttpsClient) -> Iterator[str]:
    """Cancel all of the user's jobs. Yield the contact of each, though it may not have ended."""
    page = None
    while True:
        response = api.call("POST", "/cancellations", page=page)
        yield from response["cancelled"]
        if (page := response["next"]) is None:
            return


def is_job_name(text: str) -> bool:
    """True if a text that stands for a job is neither a contact nor a number."""
    is_id = text.strip().isdigit() or re.fullmatch(SHORT_ID, text.strip())
    return bool(text.strip()) and not (is_id or re.search(r"://|:\d+/", text))


def job_named(name: str, apis: Sequence[HttpsClient]) -> tuple[HttpsClient, Json]:
    """Return the one unfinished job with this name, or else the newest. Raises `GramError`."""
    found = [(api, row) for api in apis for row in jobs_at(api, _MAX_NAMESAKES, name=name)]
    unfinished = [pair for pair in found if not State[pair[1]["state"]].is_final]
    if len(unfinished) > 1:
        ids = ", ".join(row["id"][:8] for _, row in unfinished[:5])
        message = f"several unfinished jobs have the name {quoted(name)}; give an id, such as {ids}"
        raise GramError(Code.BAD_JOB_CONTACT, message)
    if not found and (task := re.fullmatch(r"(.+)_([0-9]{1,9})", name)):
        with suppress(GramError):
            api, array = job_named(task[1], apis)
            return api, api.call("GET", f"/jobs/{array['id']}_{task[2]}")
    if not found:
        hint = "wait, fetch and cancel take --all" if name == "all" else "see gramway jobs"
        message = f"{quoted(name)} is not a job contact, and no job has that name; {hint}"
        raise GramError(Code.BAD_JOB_CONTACT, message)
    return max(unfinished or found, key=lambda pair: pair[1]["history"][0]["time"])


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
