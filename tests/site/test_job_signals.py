"""The job script survives a scheduler's signals, and a job that was killed always fails."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from clients.jobs.handle import wait_for_end
from gram.states import State
from support.clusters import section, until_reason
from support.fakes import FakeAdapter
from support.gram import output_of
from support.processes import Pipe, Process, eventually, is_gone
from support.rsl import KEPT, sh

TWO_PROCESS_LAUNCHER = 'both() { "$@" & "$@" & wait; }; both'


@pytest.fixture
def fake_adapter(tmp_path):
    return FakeAdapter(tmp_path / "puppet")


def start_job(new_site, fake_adapter, script, more="", **settings):
    """Return a job and its script, run in a new process group. The scheduler keeps no history."""
    settings |= {"poll_seconds": 0.1, "lag_seconds": 1}
    site = new_site(sections=section("it", adapter=str(fake_adapter.path), **settings))
    job = site.submit(sh(script, KEPT + more), service="it")
    job_id = until_reason(job, "it is waiting in").scheduler_id
    return job, Process(["sh", fake_adapter.script_of(job_id)], start_new_session=True)


@pytest.mark.parametrize(
    ("name", "launcher"),
    [*((name, "") for name in ("USR1", "USR2", "XCPU")), ("USR2", TWO_PROCESS_LAUNCHER)],
)
def test_a_program_can_save_its_work_after_a_warning_signal(new_site, fake_adapter, name, launcher):
    program = (
        f"trap 'sleep 0.3; echo saved; exit 3' {name}; sleep 99 & : >up.$GRAMWAY_RANK; wait; exit 9"
    )
    settings = {"epilogue": f"echo tidied >{Path.cwd()}/epilogue", "launcher": launcher}
    job, script = start_job(new_site, fake_adapter, program, "(count=2)", **settings)
    with script:
        eventually(lambda: len(list(Path().glob("up.*"))) == 2)
        os.killpg(script.pid, signal.Signals[f"SIG{name}"])
    fake_adapter.on("poll", "")
    status = wait_for_end(job)
    assert (status.state, status.exit_code, output_of(job)) == (State.DONE, 3, "saved\nsaved\n")
    assert Path("epilogue").read_text() == "tidied\n"


@pytest.mark.parametrize("name", ["TERM", "USR2", "INT"])
def test_a_kill_that_reaches_the_program_before_the_script_is_a_failure(
    new_site, fake_adapter, name
):
    pipe, number = Pipe("pipe"), signal.Signals[f"SIG{name}"]
    job, script = start_job(new_site, fake_adapter, "echo $$ >pipe; exec sleep 99")
    with script:
        os.kill(program := int(pipe.receive()), number)
        eventually(lambda: is_gone(program))
        psutil.Process(script.pid).send_signal(number)
    fake_adapter.on("poll", "")
    status = wait_for_end(job)
    assert (status.state, "the job was killed" in status.reason) == (State.FAILED, True)


def test_a_job_does_not_count_as_killed_if_its_launcher_ends_the_other_ranks(
    new_site, fake_adapter
):
    launcher = 'both() { setsid "$@" & read -r _ <up; "$@"; code=$?; '
    launcher += "kill -TERM -$!; wait; return $code; }; both"
    Pipe("up")
    program = "[ $GRAMWAY_RANK = 0 ] || exit 5; echo >up; exec sleep 99"
    job, script = start_job(
        new_site, fake_adapter, program, "(count=2)(job_type=mpi)", mpi_launcher=launcher
    )
    script.wait()
    fake_adapter.on("poll", "")
    status = wait_for_end(job)
    assert (status.state, status.exit_code) == (State.DONE, 5)


def test_a_program_that_kills_itself_with_a_signal_keeps_its_exit_code(new_site, fake_adapter):
    job, script = start_job(new_site, fake_adapter, "kill -TERM $$")
    script.wait()
    fake_adapter.on("poll", "")
    status = wait_for_end(job)
    assert (status.state, status.exit_code) == (State.DONE, 143)


@pytest.mark.parametrize(
    ("code", "seconds", "state"),
    [(152, 17, State.FAILED), (152, 0, State.DONE), (137, 17, State.DONE), (137, 19, State.FAILED)],
)
def test_an_exit_by_a_signal_near_the_queue_s_cpu_limit_fails_the_job(
    new_site, fake_adapter, code, seconds, state
):
    job, script = start_job(new_site, fake_adapter, f"exit {code}")
    script.wait()
    record = next(Path(script.args[1]).parent.glob("record"))
    with record.open("a") as file:
        file.write(f"cpu limit 20\n0m{seconds}.00s 0m0.00s\n")
    fake_adapter.on("poll", "")
    assert wait_for_end(job).state is state
