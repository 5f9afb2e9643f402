"""All of a user's jobs at a gramway site: their list, and the stream of their changes."""

import json
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from clients.jobs.https_job import GRACE_SECONDS, RETRY_PAUSE_SECONDS, get_by_deadline
from clients.transport.https_client import Api
from clients.transport.retry import OUTAGE_SECONDS, is_temporary
from gram.errors import GramError
from gram.job_json import Json


def jobs_at(api: Api, most: int | None = None, **filters: object) -> Iterator[Json]:
    """The newest first."""
    page, left = None, most if most is not None else float("inf")
    while left > 0:
        answer = api.ask("GET", "/jobs", page=page, limit=min(left, 1000), **filters)
        yield from answer["jobs"]
        if (page := answer["next"]) is None:
            return
        left -= len(answer["jobs"])


def events_at(
    api: Api, after: int | None, is_wanted: Callable[[], bool] = lambda: True
) -> Iterator[Json]:
    """Each changed job's status, for ever. A broken connection is taken up where it stopped."""
    give_up_at = time.monotonic() + OUTAGE_SECONDS
    while is_wanted():
        try:
            with api.exchange(
                "GET", "/events", {"after": after}, {"Accept": "text/event-stream"}
            ) as answer:
                for fields in _events_in(answer.chunks()):
                    after, give_up_at = int(fields["id"]), time.monotonic() + OUTAGE_SECONDS
                    if "data" in fields:
                        yield json.loads(fields["data"])
        except GramError as error:
            if is_wanted() and (not is_temporary(error) or time.monotonic() > give_up_at):
                raise
        time.sleep(RETRY_PAUSE_SECONDS)


def changes_at(api: Api, after: int) -> list[Json]:
    """Those that `events_at` would give at once, as far as the site tells them in a moment."""
    changes, start = list[Json](), time.monotonic()
    try:
        while time.monotonic() < start + GRACE_SECONDS:
            if not (page := get_by_deadline(start, api, "/events", {"after": after}))["jobs"]:
                break
            changes += page["jobs"]
            after = page["cursor"]
    except GramError as error:
        if not is_temporary(error):
            raise
    return changes


def listen(api: Api, after: int, news: "queue.SimpleQueue[Any]") -> Callable[[], None]:
    """Put each event into `news`, and at last maybe a `GramError`. Returns what stops it."""
    is_wanted = threading.Event()
    is_wanted.set()

    def run() -> None:
        try:
            for facts in events_at(api, after, is_wanted.is_set):
                news.put(facts)
        except GramError as error:
            news.put(error)

    def stop() -> None:
        is_wanted.clear()
        api.retire()

    threading.Thread(target=run, daemon=True).start()
    return stop


def _events_in(chunks: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    rest = b""
    for chunk in chunks:
        *events, rest = (rest + chunk).split(b"\n\n")
        for event in events:
            with suppress(ValueError):
                yield dict(line.split(": ", 1) for line in event.decode().split("\n"))
