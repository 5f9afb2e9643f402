"""Scheduler errors that users of other gateways have met, caused by a scripted adapter."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from gram.errors import Code
from gram.states import Hold, Signal, State
from support.clusters import section, until, until_reason
from support.fakes import FakeAdapter
from support.gram import output_of, refusal
from support.processes import Pipe, Process, eventually
from support.rsl import KEPT, sh


@pytest.fixture
def fake_adapter(tmp_path):
    return FakeAdapter(tmp_path / "puppet")


@pytest.fixture
def site(new_site, fake_adapter):
    settings = {"poll_seconds": 0.1, "lag_seconds": 3, "command_seconds": 2}
    return new_site(sections=section("it", adapter=str(fake_adapter.path), **settings))


@pytest.fixture
def long_lag_site(new_site, fake_adapter):
    """Return a site that waits for late results for longer than any test takes."""
    settings = {"poll_seconds": 0.1, "lag_seconds": 600}
    return new_site(sections=section("it", adapter=str(fake_adapter.path), **settings))


def submit_to_queue(site, script="true", more=KEPT):
    job = site.submit(sh(script, more), service="it")
    return job, until_reason(job, "it is waiting in").scheduler_id


def run_job_script(fake_adapter, job_id):
    return subprocess.run(["sh", fake_adapter.script_of(job_id)]).returncode


def test_a_submit_that_timed_out_but_was_accepted_is_found_and_not_repeated(site, fake_adapter):
    fake_adapter.on("submit", 'ln -s "$1" 77; sleep 60')
    fake_adapter.on("find", "echo 77")
    assert submit_to_queue(site)[1] == "77"
    assert len(fake_adapter.calls("submit")) == 1


def test_a_submission_that_cannot_be_found_is_disabled_before_the_next_attempt(site, fake_adapter):
    fake_adapter.on("submit", '[ -e lost ] || { cp "$1" lost; exit 75; }; ln -s "$1" 2; echo 2')
    job, _ = submit_to_queue(site, "echo ran")
    assert subprocess.run(["sh", fake_adapter.folder / "lost"]).returncode == 1
    assert run_job_script(fake_adapter, "2") == 0
    fake_adapter.on("poll", "")
    assert (wait_for_end(job).exit_code, output_of(job)) == (0, "ran\n")


@pytest.mark.parametrize(
    "temporary_error", ["echo Try again later >&2; exit 1", "exit 75", "kill -9 $$"]
)
def test_a_submission_is_retried_after_a_temporary_scheduler_error(
    site, fake_adapter, temporary_error
):
    fake_adapter.on("submit", temporary_error)
    job = site.submit(sh("true"), service="it")
    until_reason(job, "the job is delayed")
    fake_adapter.on("submit", "echo 1")
    assert until_reason(job, "it is waiting in").scheduler_id == "1"


def test_a_refusal_is_final_only_if_the_scheduler_replies_to_polls(site, fake_adapter):
    for verb in ("submit", "poll"):
        fake_adapter.on(verb, "echo error 4711 >&2; exit 1")
    job = site.submit(sh("true"), service="it")
    until_reason(job, "the job is delayed: error 4711")
    fake_adapter.on("poll", "")
    assert wait_for_end(job).reason == "the scheduler refused the job: error 4711"


@pytest.mark.parametrize("poll", ["exit 1", "echo Segmentation fault", "sleep 60", "yes"])
def test_a_failed_poll_does_not_count_as_an_empty_queue(site, fake_adapter, poll):
    job, job_id = submit_to_queue(site)
    fake_adapter.on("poll", f"echo its last words >&2; {poll}")
    assert until_reason(job, "cannot be queried").state is State.PENDING
    fake_adapter.on("poll", f"echo {job_id} running")
    until(job, State.ACTIVE)
    assert "its last words" in site.log.read_text()


def test_a_job_that_leaves_the_queue_between_polls_ends_with_its_own_exit_code(site, fake_adapter):
    (ran, job_id), (vanished, other_id) = submit_to_queue(site, "exit 100"), submit_to_queue(site)
    other_script = fake_adapter.script_of(other_id).read_text()
    assert run_job_script(fake_adapter, job_id) == 1  # Grid Engine would treat 100 as a command.
    fake_adapter.on("poll", "")
    assert wait_for_end(ran).exit_code == 100
    assert "without running its script" in wait_for_end(vanished).reason
    assert subprocess.run(["sh", "-c", other_script], capture_output=True).returncode


def test_a_new_job_does_not_fail_if_the_first_polls_do_not_list_it(site, fake_adapter):
    fake_adapter.on("poll", "")
    job = site.submit(sh("true"), service="it")
    until_reason(job, "the job has left the queue")
    fake_adapter.on("poll", 'echo "$1 running"')
    until(job, State.ACTIVE)


@pytest.mark.parametrize("poll", ['echo "$1 failed OUT_OF_MEMORY"', 'echo "$1 done"', ""])
def test_a_killed_job_fails_even_if_its_program_exits_with_0(site, fake_adapter, poll):
    pipe = Pipe("pipe")
    job, job_id = submit_to_queue(site, "trap 'exit 0' TERM; echo >pipe; sleep 60 & wait")
    with Process(["sh", fake_adapter.script_of(job_id)], start_new_session=True) as script:
        pipe.receive()
        subprocess.run(["kill", "-TERM", "--", f"-{script.pid}"], check=True)
    fake_adapter.on("poll", poll)
    status = wait_for_end(job)
    assert status.state is State.FAILED
    assert ("OUT_OF_MEMORY" if "failed" in poll else "the job was killed") in status.reason


def test_one_poll_covers_all_of_an_accounts_jobs(site, fake_adapter):
    jobs = [site.submit(sh("true"), service="it") for _ in range(30)]
    for job in jobs:
        until_reason(job, "Priority")
    before = len(fake_adapter.calls("poll"))
    polls = eventually(lambda: len(calls := fake_adapter.calls("poll")[before:]) >= 3 and calls)
    assert {len(ids) for ids in polls} == {30}


@pytest.mark.parametrize("late", ["exit", "stdout", "result"])
def test_results_that_a_shared_disk_shows_late_are_waited_for(site, fake_adapter, late):
    copy = f"(file_stage_out=(result file:{Path('copy').absolute()}))"
    job, job_id = submit_to_queue(site, "echo said; echo made >result", KEPT + copy)
    run_job_script(fake_adapter, job_id)
    file = Path("result") if late == "result" else site.job_folder(job) / late
    file.rename("hidden")
    fake_adapter.on("poll", 'echo "$1 done"')
    until_reason(job, "its results are not yet visible")
    Path("hidden").rename(file)
    assert wait_for_end(job).exit_code == 0
    assert (output_of(job), Path("copy").read_text()) == ("said\n", "made\n")


def test_the_reason_for_a_delay_is_cleared_when_the_job_is_back_in_the_queue(
    long_lag_site, fake_adapter
):
    job, _ = submit_to_queue(long_lag_site)
    fake_adapter.on("poll", "")
    until_reason(job, "the job has left the queue")
    eventually(lambda: not long_lag_site.managers())
    fake_adapter.on("poll", 'echo "$1 pending Priority"')
    assert "left the queue" not in until_reason(job, "Priority").reason


def test_the_reason_for_a_delay_is_cleared_when_the_job_streams_again(long_lag_site, fake_adapter):
    job, _ = submit_to_queue(long_lag_site, more="(stdout=(one)(two))")
    fake_adapter.on("poll", 'echo "$1 running"')
    until(job, State.ACTIVE)
    fake_adapter.on("poll", "")
    until_reason(job, "the job has left the queue")
    fake_adapter.on("poll", 'echo "$1 running"')
    eventually(lambda: "left the queue" not in job.status().reason)
    assert job.status().state is State.ACTIVE


def held_during_an_outage(site, fake_adapter):
    fake_adapter.on("submit", "exit 75")
    job = site.submit(sh("true"), service="it")
    until_reason(job, "the job is delayed")
    job.hold(Hold.START)
    eventually(lambda: "the job is held" in job.status().reason and not site.managers())
    return job


def test_a_job_that_is_held_while_the_scheduler_is_down_is_not_submitted(site, fake_adapter):
    job = held_during_an_outage(site, fake_adapter)
    fake_adapter.on("submit", "echo 1")
    assert (job.status().scheduler_id, job.release().held_before) == (None, None)
    assert until_reason(job, "it is waiting in").scheduler_id == "1"


def test_an_order_that_the_scheduler_refuses_is_undone_and_explained(site, fake_adapter):
    job, job_id = submit_to_queue(site)
    assert "does not support hold" in refusal(job.hold, Hold.START)[1]
    assert job.status().held_before is None
    fake_adapter.on("poll", 'echo "$1 running"')
    fake_adapter.on("suspend", "echo only operators may >&2; exit 1")
    until(job, State.ACTIVE)
    message = "the scheduler would not suspend it: only operators may"
    assert refusal(job.signal, Signal.SUSPEND) == (Code.SIGNAL_FAILED, message)
    assert (job.status().state, fake_adapter.calls("suspend")) == (State.ACTIVE, [[job_id]])


def test_a_job_that_a_poll_has_missed_does_not_fail_and_can_still_be_cancelled(site, fake_adapter):
    job, job_id = submit_to_queue(site)
    fake_adapter.on("poll", "echo 'exit 1' >poll")
    until_reason(job, "cannot be queried")
    eventually(lambda: " failed: exit status 1" in site.log.read_text())
    fake_adapter.on("poll", f'[ "$(grep -c ^poll calls)" -gt 14 ] || exit 1; echo {job_id} running')
    until(job, State.ACTIVE)
    fake_adapter.on("poll", "")
    until_reason(job, "the job has left the queue")
    assert (job.cancel().state, fake_adapter.calls("cancel")) == (State.FAILED, [[job_id]])


def test_a_job_that_is_cancelled_while_the_scheduler_is_down_never_starts(site, fake_adapter):
    job, job_id = submit_to_queue(site, "touch ran")
    fake_adapter.on("cancel", "exit 75")
    with ThreadPoolExecutor() as pool:
        cancelled = pool.submit(job.cancel)
        until_reason(job, "the job is delayed")
        assert (run_job_script(fake_adapter, job_id), Path("ran").exists()) == (1, False)
        fake_adapter.on("cancel", "")
        assert cancelled.result().state is State.FAILED


def test_jobs_that_are_delayed_by_a_full_queue_do_not_block_other_jobs(site, fake_adapter):
    fake_adapter.on("submit", '[ "$RSL_QUEUE" != full ] || exit 75; echo 1')
    for _ in range(5):
        site.submit(sh("true", "(queue=full)"), service="it")
    assert submit_to_queue(site)[1] == "1"


def test_a_submission_that_is_listed_only_after_it_was_abandoned_is_cancelled(site, fake_adapter):
    job = held_during_an_outage(site, fake_adapter)
    fake_adapter.on("find", "echo late")
    fake_adapter.on("submit", "echo 2")
    job.release()
    assert (until_reason(job, "waiting in").scheduler_id, fake_adapter.calls("cancel")) == (
        "2",
        [["late"]],
    )


def test_a_job_whose_id_was_lost_is_active_and_its_failure_says_that_it_may_still_run(
    site, fake_adapter
):
    pipe = Pipe(fake_adapter.folder / "started")
    fake_adapter.on("submit", 'setsid sh "$1" >/dev/null 2>&1 & read _ <started; exit 75')
    job = site.submit(sh(f"echo >{pipe.path}; sleep 20", "(max_time=0.01)"), service="it")
    until(job, State.ACTIVE)
    assert wait_for_end(job).reason.endswith("its id was lost, so it may still be running")


def test_a_scheduler_id_is_accepted_if_it_is_printed_just_after_the_command_exits(
    site, fake_adapter
):
    fake_adapter.on("submit", "(sleep 0.3; echo late) &")
    assert submit_to_queue(site)[1] == "late"


def test_a_finished_job_keeps_its_outcome_if_its_script_is_started_again(site, fake_adapter):
    job, job_id = submit_to_queue(site, "echo ran")
    assert (run_job_script(fake_adapter, job_id), run_job_script(fake_adapter, job_id)) == (0, 1)
    fake_adapter.on("poll", "")
    assert (wait_for_end(job).exit_code, output_of(job)) == (0, "ran\n")
