"""Single steps of the store's schema. site/test_upgrade.py opens whole sites of old commits."""

import sqlite3
from contextlib import closing

from gatekeeper.store.schema import MIGRATIONS

ACTIVE, SUSPENDED = 2, 16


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
