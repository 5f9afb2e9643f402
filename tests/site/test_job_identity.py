"""A job is identified by its id and its tag, and counts as lost only if it has no heartbeat."""

import subprocess

import pytest

from clients.jobs.handle import wait_for_end
from gram.states import State
from support.clusters import section, until, until_reason
from support.fakes import Puppet
from support.gram import output_of
from support.processes import Pipe, Process, eventually, require_programs
from support.rsl import KEPT, sh


@pytest.fixture
def puppet(tmp_path):
    return Puppet(tmp_path / "puppet")


@pytest.fixture
def site(new_site, puppet):
    return new_site(
        sections=section("it", adapter=str(puppet.path), poll_seconds=0.1, lag_seconds=3)
    )


def test_an_ambiguous_id_from_a_site_s_own_adapter_is_confirmed_with_find(site, puppet):
    puppet.on("submit", "echo 5; echo 1200")
    puppet.on("find", "echo 5")
    assert until_reason(site.submit(sh("true"), service="it"), "waiting in").scheduler_id == "5"


def test_a_job_whose_scheduler_id_is_reused_fails_as_lost_and_cancels_nothing(site, puppet):
    job = site.submit(sh("true"), service="it")
    job_id = until_reason(job, "waiting in").scheduler_id
    puppet.on("poll", 'echo "$1 tag=gw-6-1 running"')
    reason = f"the scheduler has lost the job, and the id {job_id} now belongs to another job"
    assert (wait_for_end(job).reason, puppet.calls("cancel")) == (reason, [])


def test_a_job_that_no_poll_lists_stays_active_while_it_has_a_heartbeat(site, puppet):
    pipe = Pipe("pipe")
    job = site.submit(sh("read _ <pipe; echo end", KEPT), service="it")
    job_id = until_reason(job, "waiting in").scheduler_id
    with Process(["sh", puppet.script_of(job_id)], start_new_session=True) as script:
        puppet.on("poll", "")
        assert until_reason(job, "but has not ended").state is State.ACTIVE
        pipe.tell()
    assert (until(job, State.DONE).exit_code, output_of(job)) == (0, "end\n")
    assert puppet.calls("cancel") == []
    eventually(lambda: not live_processes_in_session(script.pid))


def live_processes_in_session(leader):
    require_programs("ps")
    states = subprocess.run(["ps", "-o", "stat=", "-s", str(leader)], capture_output=True).stdout
    return [state for state in states.split() if not state.startswith(b"Z")]
