"""The gatekeeper's timers that end a job, on a fake clock."""

import sqlite3
import time

import pytest
from twisted.internet.task import Clock

from gatekeeper.coallocation.leases import Leases
from gatekeeper.jobs.commits import CommitDeadlines
from gatekeeper.store.store import Store
from gram.errors import Code
from jobmanager.model.job import Job
from jobmanager.model.record import JobSpec

TEXTS = dict.fromkeys(
    ["contact", "identity", "account", "service", "adapter", "home", "folder", "cache"], "x"
)


class OneJobStore:
    is_full = False
    change_with_retries = Store.change_with_retries

    def __init__(self, clock, job):
        self._reactor, self.stored = clock, job

    async def change(self, _job_id, edit):
        if self.is_full:
            raise sqlite3.OperationalError("database or disk is full")
        self.stored = edit(self.stored)

    def has_failed_after(self, clock, seconds):
        clock.pump([1] * seconds)
        return self.stored.status.failure_code == Code.COMMIT_OVERDUE


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def store(clock):
    return OneJobStore(clock, Job(id=1, spec=JobSpec(**TEXTS, lease_seconds=30)))


def test_a_lease_runs_from_its_last_renewal(clock, store):
    leases = Leases(clock, store)
    leases.observe(store.stored)
    assert not store.has_failed_after(clock, 29)
    leases.renew(store.stored)
    assert [store.has_failed_after(clock, seconds) for seconds in (29, 1)] == [False, True]


def test_a_lease_continues_if_it_is_renewed_while_its_expiry_cannot_be_stored(clock, store):
    leases, store.is_full = Leases(clock, store), True
    leases.observe(store.stored)
    assert not store.has_failed_after(clock, 35)
    leases.renew(store.stored)
    store.is_full = False
    assert [store.has_failed_after(clock, seconds) for seconds in (29, 1)] == [False, True]


def test_a_late_commit_fails_its_job_once_the_disk_has_room(clock, store):
    store.stored, store.is_full = store.stored.with_control(commit_deadline=time.time() + 60), True
    CommitDeadlines(clock, store).observe(store.stored)
    assert not store.has_failed_after(clock, 600)
    store.is_full = False
    assert store.has_failed_after(clock, 2)
