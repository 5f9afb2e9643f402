"""How many of an owner's jobs get a manager at once."""

from itertools import count

from twisted.internet.task import Clock

from gatekeeper.managers.backoff import NO_BACKOFF
from gatekeeper.managers.ready_queue import _BACKLOG_JOBS, _PER_OWNER, ManagerQueue
from gatekeeper.scheduling.quotas import ManagerQuota
from jobmanager.model.job import Job
from jobmanager.model.record import JobSpec

TEXTS = dict.fromkeys(["contact", "account", "service", "home", "folder", "cache"], "x")


def job_of(identity, job_id):
    return Job(id=job_id, spec=JobSpec(identity=identity, adapter="fork", **TEXTS))


class Rig:
    """A queue whose managers keep starting until the test ends their starts."""

    def __init__(self):
        self.clock, self.starting, self._ids = Clock(), [], count()
        self.queue = ManagerQueue(self.clock, ManagerQuota(1000), self._manage)

    async def _manage(self, job_id, _):
        self.starting.append(job_id)

    def submit(self, identity, jobs=1):
        for _ in range(jobs):
            self.queue.add(job_of(identity, next(self._ids)), NO_BACKOFF)

    def next_starts(self):
        """End the present starts, and return how many jobs start in their place."""
        ended, self.starting = self.starting, []
        for job_id in ended:
            self.queue.end_start(job_id)
        return len(self.starting)


def test_a_few_jobs_start_at_once():
    rig = Rig()
    rig.submit("ada", _PER_OWNER + _BACKLOG_JOBS - 1)
    assert rig.next_starts() == min(_PER_OWNER, _BACKLOG_JOBS - 1)


def test_a_short_burst_is_accepted_first_and_its_jobs_then_start_by_themselves():
    rig = Rig()
    rig.submit("ada", 100 * _PER_OWNER)
    assert rig.next_starts() == 0
    rig.clock.advance(0.06)
    assert len(rig.starting) == _PER_OWNER


def test_jobs_start_slowly_during_a_long_burst():
    rig, starts = Rig(), []
    rig.submit("ada", 100 * _PER_OWNER)
    for _ in range(50):
        rig.clock.advance(0.03)
        rig.submit("ada")
        starts.append(rig.next_starts())
    assert (set(starts[:30]), set(starts[35:])) == ({0}, {_PER_OWNER // 4})


def test_an_owner_with_a_backlog_gives_way_to_another_for_half_a_second():
    rig = Rig()
    rig.submit("ada", 100 * _PER_OWNER)
    rig.clock.advance(0.06)
    rig.submit("bob")
    assert rig.starting.pop() == 100 * _PER_OWNER
    assert rig.next_starts() == _PER_OWNER // 4
    rig.clock.advance(0.6)
    assert rig.next_starts() == _PER_OWNER
