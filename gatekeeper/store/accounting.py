"""The resources that jobs have used. A deleted job's usage is added to a total for its day."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gram.states import State
from gram.usage import Usage

KEYS = ("day", "identity", "project", "service")
AMOUNTS = ("jobs", "failed", "wall_seconds", "slot_seconds", "cpu_seconds")

Totals = dict[tuple[str, ...], list[float]]

_ADD = (
    f"INSERT INTO usage VALUES ({', '.join('?' * len(KEYS + AMOUNTS))}) "
    f"ON CONFLICT ({', '.join(KEYS)}) DO UPDATE SET "
    + ", ".join(f"{name} = {name} + excluded.{name}" for name in AMOUNTS)
)


def add_to_daily_totals(
    database: sqlite3.Connection, condition: str, values: Sequence[object]
) -> None:
    """Add the usage of the matching jobs. Call this in the transaction that deletes them."""
    totals = _summed(_rows(database, condition, values))
    database.executemany(_ADD, ((*key, *amounts) for key, amounts in totals.items()))


def totals(database: sqlite3.Connection, by: Sequence[str], first: str, last: str) -> Totals:
    """Return the usage from the `first` day to the `last`, both included and in UTC.

    `by` names what to group by: any of `KEYS`, "month" or "year".
    """
    with database:
        database.execute("BEGIN")  # Otherwise a job that expires now could count twice, or never.
        rows = [*database.execute("SELECT * FROM usage"), *_rows(database, "ended_at NOT NULL", [])]

    def regrouped(row: Sequence[Any]) -> tuple[Any, ...]:
        keys = dict(zip(KEYS, row, strict=False)) | {"month": row[0][:7], "year": row[0][:4]}
        return *(keys[name] for name in by), *row[len(KEYS) :]

    return dict(sorted(_summed(regrouped(row) for row in rows if first <= row[0] <= last).items()))


def _rows(
    database: sqlite3.Connection, condition: str, values: Sequence[object]
) -> Iterator[tuple[Any, ...]]:
    query = (
        "SELECT accepted_at, ended_at, identity, project, service, state, count, usage FROM jobs "
        f"WHERE ({condition}) AND NOT is_helper AND plan = ''"
    )
    for accepted_at, ended_at, *keys, state, count, text in database.execute(query, values):
        day, used = time.strftime("%Y-%m-%d", time.gmtime(ended_at)), Usage.parse(text)
        # The job itself can write its wall time, so the time is capped.
        wall = min(used.wall_seconds or 0, max(0, ended_at - accepted_at))
        yield day, *keys, 1, state == State.FAILED, wall, wall * count, used.cpu_seconds or 0


def _summed(rows: Iterator[tuple[Any, ...]]) -> Totals:
    sums: Totals = defaultdict(lambda: [0] * len(AMOUNTS))
    for row in rows:
        key = row[: -len(AMOUNTS)]
        sums[key] = [a + b for a, b in zip(sums[key], row[-len(AMOUNTS) :], strict=True)]
    return sums
