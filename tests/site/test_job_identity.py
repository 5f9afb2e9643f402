"""A job is identified by its id and its tag, and counts as lost only if it has no heartbeat."""

import subprocess

import pytest

from clients.jobs.handle import wait_for_end
from gram.states import State
from support.clusters import section, until, until_reason
from support.fakes import FakeAdapter
from support.gram import output_of
from support.processes import Pipe, Process, eventually, require_programs
from support.rsl import KEPT, sh


@pytest.fixture
def fake_adapter(tmp_path):
    return FakeAdapter(tmp_path / "puppet")


@pytest.fixture
def site(new_site, fake_adapter):
    return new_site(
        sections=section("it", adapter=str(fake_adapter.path), poll_seconds=0.1, lag_seconds=3)
    )


def test_an_ambiguous_id_from_a_site_s_own_adapter_is_confirmed_with_find(site, fake_adapter):
    fake_adapter.on("submit", "echo 5; echo 1200")
    fake_adapter.on("find", "echo 5")
    assert until_reason(site.submit(sh("true"), service="it"), "waiting in").scheduler_id == "5"


def test_a_job_whose_scheduler_id_is_reused_fails_as_lost_and_cancels_nothing(site, fake_adapter):
    job = site.submit(sh("true"), service="it")
    job_id = until_reason(job, "waiting in").scheduler_id
    fake_adapter.on("poll", 'echo "$1 tag=gw-6-1 running"')
    reason = f"the scheduler has lost the job, and the id {job_id} now belongs to another job"
    assert (wait_for_end(job).reason, fake_adapter.calls("cancel")) == (reason, [])


def test_a_job_that_no_poll_lists_stays_active_while_it_has_a_heartbeat(site, fake_adapter):
    pipe = Pipe("pipe")
    job = site.submit(sh("read _ <pipe; echo end", KEPT), service="it")
    job_id = until_reason(job, "waiting in").scheduler_id
    with Process(["sh", fake_adapter.script_of(job_id)], start_new_session=True) as script:
        fake_adapter.on("poll", "")
        assert until_reason(job, "but has not ended").state is State.ACTIVE
        pipe.send()
    assert (until(job, State.DONE).exit_code, output_of(job)) == (0, "end\n")
    assert fake_adapter.calls("cancel") == []
    eventually(lambda: not live_processes_in_session(script.pid))


def live_processes_in_session(leader):
    require_programs("ps")
    states = subprocess.run(["ps", "-o", "stat=", "-s", str(leader)], capture_output=True).stdout
    return [state for state in states.split() if not state.startswith(b"Z")]
