"""Single steps of the store's schema. site/test_upgrade.py opens whole sites of old commits."""

import json
import sqlite3
from contextlib import closing

from gatekeeper.store.job_rows import select
from gatekeeper.store.schema import MIGRATIONS
from gram.moved import Moved

ACTIVE, FAILED, SUSPENDED = 2, 4, 16


def insert(store, table, **values):
    """Add a row. Each other column that needs a value gets 0."""
    query = 'SELECT name FROM pragma_table_info(?) WHERE "notnull" AND dflt_value IS NULL'
    row = {name: 0 for (name,) in store.execute(query, [table])} | values
    marks = ", ".join("?" for _ in row)
    store.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()])


def test_a_job_of_version_1_gets_its_start_time_and_is_no_helper_job():
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(MIGRATIONS[0])
        insert(store, "jobs", id=1, needs_slot=1, scheduler_id="7", cleared_at=1000)
        store.executescript(MIGRATIONS[1])
        assert store.execute("SELECT is_stand_in, started_at FROM jobs").fetchall() == [(0, 1000)]


def test_time_that_a_job_was_suspended_before_an_upgrade_still_does_not_count():
    """Since version 8, a job's start is moved later by the time for which it was suspended."""
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(";".join(MIGRATIONS[:7]))
        insert(store, "jobs", id=1, adapter="fork", state=ACTIVE, started_at=1000)
        for step, (state, time) in enumerate([(ACTIVE, 1000), (SUSPENDED, 1010), (ACTIVE, 4610)]):
            insert(store, "history", job=1, step=step, state=state, time=time)
        store.executescript(MIGRATIONS[7])
        assert store.execute("SELECT started_at, phase_since FROM jobs").fetchall() == [
            (4600, 4610)
        ]


def test_the_columns_of_version_8_become_typed_fields():
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(";".join(MIGRATIONS[:8]))
        failure = {"failed_kind": "stdout", "failed_source": 'a "b"', "failed_destination": "é"}
        common = {"state": FAILED, "files": "kept", "credential": "ab"}
        insert(
            store,
            "jobs",
            id=1,
            identity="a",
            **common,
            **failure,
            moved_in=json.dumps(vars(Moved(9))),
        )
        insert(
            store,
            "jobs",
            id=2,
            identity="b",
            **common,
            **dict.fromkeys(failure, ""),
            runs_after="1 7",
        )
        for step in MIGRATIONS[8:]:
            store.executescript(step)
        one, two = select(store, "1 ORDER BY id", [])
    assert (one.status.failure_detail, two.status.failure_detail) == (tuple(failure.values()), None)
    assert (one.status.staged_in, one.status.staged_out) == (Moved(9), None)
    assert (one.control.proxy_id, two.control.runs_after) == ("ab", (1, 7))
