"""The encoding of a job's record for the store and for a manager."""

import json
import sqlite3
from contextlib import closing

from duroc.request import StartType, SubjobTerms, Timing
from gatekeeper.store.schema import MIGRATIONS
from gram.errors import FailedTransfer
from gram.moved import Moved
from gram.results import Results
from gram.states import Hold, State
from gram.subjob import World
from gram.usage import Usage
from jobmanager.model import columns
from jobmanager.model.job import Job
from jobmanager.model.record import Files, GroupMember, GroupPlan, JobSpec

TEXTS = dict.fromkeys(
    ["contact", "identity", "account", "service", "adapter", "home", "folder", "cache"], "x"
)
TERMS = SubjobTerms(index=0, label="sea", start=StartType.LOOSE, is_hidden=True)
PLAN = GroupPlan(Timing(barrier_seconds=5), (GroupMember(TERMS, 2, "https://host:1/2/2/"),))
NEW = Job(id=1, spec=JobSpec(**TEXTS, plan=PLAN))
FULL = NEW.with_control(
    holds=Hold.START | Hold.CLEAN_UP, depends_on=(3, 4), world=World({0: "a*2"}, True), discard=True
).with_status(
    state=State.FAILED,
    failure_detail=FailedTransfer("stdout", "a", "b"),
    usage=Usage(cpu_seconds=1.5),
    progress={"step": "7"},
    staged_in=Moved(1, 2, 3, 4),
    files=Files.KEPT,
    results=Results.FILES,
)


def as_sent(values):
    return json.loads(json.dumps(values))


def test_the_store_has_a_column_for_each_field_and_no_other():
    with closing(sqlite3.connect(":memory:")) as store:
        store.executescript(";".join(MIGRATIONS))
        stored = [name for (name,) in store.execute("SELECT name FROM pragma_table_info('jobs')")]
    assert sorted(stored) == sorted(columns.NAMES)


def test_a_job_is_the_same_after_it_has_been_written_and_read():
    for job in (NEW, FULL):
        read = columns.from_columns(as_sent(columns.to_columns(job)))
        assert (read, read.state.name) == (job, job.state.name)
    assert read.subjobs[0].terms.start is StartType.LOOSE


def test_the_changed_columns_turn_either_version_into_the_other():
    for before, job in [(NEW, FULL), (FULL, NEW)]:
        changes = columns.changed_columns(job, before)
        assert (len(changes), columns.with_columns(before, as_sent(changes))) == (11, job)
