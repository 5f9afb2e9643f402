"""How many of an owner's jobs get a manager at once."""

import pytest
from twisted.internet.task import Clock

from gatekeeper.managers.backoff import NO_BACKOFF
from gatekeeper.managers.ready_queue import _PER_OWNER, ManagerQueue
from gatekeeper.scheduling.quotas import ManagerQuota
from jobmanager.model.job import Job
from jobmanager.model.record import JobSpec

TEXTS = dict.fromkeys(["contact", "account", "service", "home", "folder", "cache"], "x")
BOBS_JOB = 10**6


def job_of(identity, job_id):
    return Job(id=job_id, spec=JobSpec(identity=identity, adapter="fork", **TEXTS))


@pytest.mark.parametrize(
    ("pause", "bob_submits", "later", "expected"),
    [
        (0, False, 0, _PER_OWNER // 4),  # Ada is still submitting.
        (0.06, False, 0, _PER_OWNER),
        (0.06, True, 0, _PER_OWNER // 4),
        (0.06, True, 0.6, _PER_OWNER),
    ],
)
def test_an_owner_with_a_backlog_is_slowed_only_while_jobs_arrive(
    pause, bob_submits, later, expected
):
    async def manage(job_id, _):
        starting.append(job_id)

    clock, starting = Clock(), []
    queue = ManagerQueue(clock, ManagerQuota(1000), manage)
    for job_id in range(100 * _PER_OWNER):
        queue.add(job_of("ada", job_id), NO_BACKOFF)
    clock.advance(pause)
    if bob_submits:
        queue.add(job_of("bob", BOBS_JOB), NO_BACKOFF)
        assert starting.pop() == BOBS_JOB
    clock.advance(later)
    ended, starting = starting, []
    for job_id in ended:
        queue.end_start(job_id)
    assert len(starting) == expected
