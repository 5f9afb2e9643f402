"""Holds, suspension, signals and restart."""

import itertools
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from clients.jobs.gram_job import GramJob
from clients.jobs.handle import wait_for_end
from gram.errors import FailedTransfer
from gram.states import Hold, Signal, State
from gsi import proxy
from support.gram import callback, output_of, refusal, states_of, with_proxy
from support.processes import Pipe, eventually
from support.rsl import KEPT, q, sh
from support.transfers import serving


def wait_until_held(job, step):
    return eventually(lambda: (status := job.status()).held_before is step and status)


def submit_rsl(site, rsl, *flags):
    return site.command(
        "gramway", "submit", *flags, "-f", "-", input=rsl, check=True
    ).stdout.strip()


def test_each_hold_stops_the_job_before_its_step(new_site):
    site = new_site()
    files = f"(file_stage_in=(file:/etc/shells in))(file_stage_out=(out file:{Path.cwd()}/back))"
    holds = "(holdState=StageIn pending STAGE_OUT clean-up)(file_clean_up=in out)"
    job = site.submit(sh("cp in out", files + holds))
    for step, state, present in [
        (Hold.STAGE_IN, State.STAGE_IN, []),
        (Hold.START, State.PENDING, ["in"]),
        (Hold.STAGE_OUT, State.STAGE_OUT, ["in", "out"]),
        (Hold.CLEAN_UP, State.DONE, ["back", "in", "out"]),
    ]:
        assert wait_until_held(job, step).state is state
        eventually(lambda: not site.managers())
        assert sorted(os.listdir()) == present
        job.release()
    eventually(lambda: os.listdir() == ["back"])
    assert refusal(job.release)[0] == refusal(job.hold, Hold.CLEAN_UP)[0] == 94


def test_the_hold_release_suspend_and_resume_commands_change_the_job_s_status(site):
    go = Pipe("go")
    job = submit_rsl(site, sh("echo out; read x <go"), "--hold")

    def status():
        return json.loads(site.command("gramway", "status", "--json", job).stdout)

    assert "gramway release" in eventually(lambda: status()["reason"])
    assert (status()["state"], status()["held_before"]) == ("PENDING", "start")
    site.command("gramway", "release", job, check=True)
    eventually(lambda: status()["state"] == "ACTIVE")
    assert "gramway suspend" in site.command("gramway", "hold", job).stderr
    site.command("gramway", "suspend", job, check=True)
    assert status()["state"] == "SUSPENDED"
    site.command("gramway", "resume", job, check=True)
    site.command("gramway", "hold", job, "--before", "stage-out", check=True)
    go.send()
    eventually(lambda: status()["held_before"] == "stage-out")
    site.command("gramway", "cancel", job, check=True)
    assert status()["error_code"] == 8


@pytest.mark.parametrize("step", ["stage_in", "start"])
def test_batch_submission_of_a_held_job_returns(site, step):
    done = site.command(
        "globus-job-submit", site.address, "-x", f"(hold_state={step})", "/bin/true"
    )
    assert (done.returncode, "held before" in done.stderr) == (0, True)
    site.command("gramway", "cancel", done.stdout.strip(), check=True)


def test_suspension_stops_the_whole_process_tree_and_the_wall_time(site):
    pids, go = Pipe("pids"), Pipe("go")
    script = "(setsid sh -c 'echo $$ >pids; exec sleep 100' &); read x <go"
    job = site.submit(sh(script, "(max_wall_time=0.06)"))
    hidden = psutil.Process(int(pids.receive()))
    assert job.signal(Signal.SUSPEND).state is State.SUSPENDED
    eventually(lambda: hidden.status() == psutil.STATUS_STOPPED)
    # A job with a longer limit, started later, serves as the clock.
    assert site.finish(sh("sleep 100", "(max_wall_time=0.07)")).failure_code == 9
    assert job.signal(Signal.RESUME).state is State.ACTIVE
    assert hidden.status() != psutil.STATUS_STOPPED
    go.send()
    assert wait_for_end(job).state is State.DONE
    assert states_of(job)[3:6] == ["ACTIVE", "SUSPENDED", "ACTIVE"]
    assert refusal(job.signal, Signal.SUSPEND)[0] == 94
    hidden.kill()


def test_a_suspended_job_can_be_cancelled_and_receives_sigterm(site):
    started, _ = Pipe("started"), Pipe("never")
    job = site.submit(sh("trap 'echo bye; exit' TERM; echo >started; read x <>never", KEPT))
    started.receive()
    job.signal(Signal.SUSPEND)
    assert job.signal(Signal.CANCEL, "x").failure_code == 8
    assert output_of(job) == "bye\n"


def test_suspending_a_job_that_has_not_started_holds_it(site):
    job = site.submit(sh("true", "(two_phase=60)"))
    job.signal(Signal.SUSPEND)
    job.signal(Signal.COMMIT_REQUEST, "commit")
    wait_until_held(job, Hold.START)
    job.signal(Signal.RESUME)
    assert wait_for_end(job).state is State.DONE


def test_the_stdio_size_signal_checks_the_sizes_of_the_output(site):
    go = Pipe("go")
    job = site.submit(sh("echo four; echo 1 >&2; read x <go", KEPT))
    assert [refusal(job.signal, Signal.STDIO_SIZE, sizes)[0] for sizes in ("5 2", "5")] == [161] * 2
    go.send()
    wait_for_end(job)
    for sizes in ("5 2", "-1 2", "5", "-1"):
        assert job.signal(Signal.STDIO_SIZE, sizes).state is State.DONE
    for sizes, code in {"5 3": 129, "2": 129, "": 91, "five": 91, "5 2 0": 91}.items():
        assert refusal(job.signal, Signal.STDIO_SIZE, sizes)[0] == code


def test_a_stdio_update_changes_the_output_destinations_and_the_remote_io_url(site):
    go = Pipe("go")
    with serving(site.user()) as base:
        url = base + os.getcwd()
        script = 'echo one; read x <go; cat "$GLOBUS_REMOTE_IO_URL"'
        job = site.submit(sh(script, f"(stdout={url}/old)(remote_io_url=first)"))
        eventually(lambda: Path("old").exists() and Path("old").read_text() == "one\n")
        for text, code in [("&(count=2)", 139), ("&(stdout_position=7)", 116), ("&(stdout=", 48)]:
            assert refusal(job.signal, Signal.STDIO_UPDATE, text)[0] == code
        limited = GramJob(with_proxy(job.user, info=proxy.cert_info(proxy.LIMITED)), job.contact)
        assert refusal(limited.signal, Signal.STDIO_UPDATE, "&(stdout=x)")[0] == 162
        job.signal(Signal.STDIO_UPDATE, f"&(stdout={url}/new) (stdout_position=0)")
        job.signal(Signal.STDIO_UPDATE, "&(remote_io_url=second)")
        go.send()
        assert wait_for_end(job).state is State.DONE
    assert (Path("old").read_text(), Path("new").read_text()) == ("one\n", "one\nsecond\n")


@pytest.fixture(params=["gramway", "stock"])
def is_stock(request):
    if request.param == "stock":
        request.getfixturevalue("stock_clients")
    return request.param == "stock"


def test_a_restart_after_stop_manager_sends_all_output_and_runs_the_job_once(site, is_stock):
    go = Pipe("go")
    rsl = sh("echo $GLOBUS_GRAM_JOB_CONTACT; read x <go; echo end; echo >>runs")
    with site.spawn("globusrun", "-o", "-r", site.address, rsl, stock=is_stock) as first:
        contact = first.stdout.readline().strip()
        site.command("globusrun", "-stop-manager", contact, stock=is_stock, check=True)
    assert first.returncode == 130
    go.send()
    eventually(lambda: site.command("globus-job-status", contact).stdout == "STAGE_OUT\n")
    done = site.command(
        "globusrun", "-o", "-r", site.address, f"&(restart={contact})", stock=is_stock
    )
    assert (done.returncode, done.stdout) == (0, f"{contact}\nend\n")
    assert Path("runs").read_text() == "\n"


def test_restarting_a_finished_job_sends_its_output_before_its_final_state(site, is_stock):
    job = site.submit(sh("seq 200000", KEPT))
    wait_for_end(job)
    done = site.command(
        "globusrun", "-o", "-r", site.address, f"&(restart={job.contact})", stock=is_stock
    )
    assert (done.returncode, done.stdout) == (0, output_of(job))


def test_a_restart_reports_the_state_again_and_an_invalid_restart_is_refused(site):
    go = Pipe("go")
    with callback(site.user()) as (old, old_states), callback(site.user()) as (new, new_states):
        job = site.submit(sh("read x <go"), callback=old, mask=State.DONE)
        eventually(lambda: job.status().state is State.ACTIVE)
        restart = f"&(restart={q(job.contact)})"
        assert site.submit(restart + "(restartcontacts=yes)", callback=new).contact == job.contact
        go.send()
        assert (old_states(), new_states()) == (["DONE"], ["ACTIVE", "DONE"])
    for text, code in [
        (restart + "(count=2)", 140),
        ("&(restart=https://localhost:1/2/3/)", 121),
        ("&(restart=yes)", 113),
    ]:
        assert refusal(site.submit, text)[0] == code


def test_the_status_names_the_transfer_that_failed(site):
    for relation, detail in [
        ("(file_stage_in=(file:/nope /tmp/b))", FailedTransfer("filestagein", "/nope", "/tmp/b")),
        ("(file_stage_out=(/nope file:/tmp/b))", FailedTransfer("filestageout", "/nope", "/tmp/b")),
    ]:
        assert site.run(sh("true", relation)).status.detail == detail


def test_an_unresponsive_client_delays_neither_the_job_nor_other_callbacks(site):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent_server,
        callback(site.user()) as (url, states),
    ):
        silent = f"https://localhost:{silent_server.getsockname()[1]}/"
        job = site.submit(sh("true", "(hold_state=start)"), callback=silent)
        wait_until_held(job, Hold.START)
        job.register(url)
        job.release()
        assert states() == ["ACTIVE", "DONE"]


def test_resume_releases_only_a_hold_that_suspend_could_have_set(site):
    job = site.submit(sh("true", "(hold_state=stage-in clean-up)"))
    wait_until_held(job, Hold.STAGE_IN)
    job.signal(Signal.SUSPEND)
    assert job.signal(Signal.RESUME).held_before is Hold.STAGE_IN
    job.release()
    wait_until_held(job, Hold.CLEAN_UP)
    assert "gramway release" in refusal(job.signal, Signal.RESUME)[1]
    job.release()


def test_a_client_is_warned_if_another_client_has_received_the_output(site):
    job = site.run(sh("echo once")).job
    eventually(lambda: not site.job_folder(job).exists())
    again = site.run(f"&(restart={job.contact})")
    assert (again.out, "stdout is incomplete here" in again.err) == ("", True)


def test_output_is_read_whole_while_its_job_keeps_changing(site):
    job, is_over = site.submit(sh("echo said; sleep 60", KEPT)), threading.Event()
    eventually(lambda: output_of(job))

    def change():
        for number in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count()):
            job.signal(Signal.PRIORITY, str(number))

    with ThreadPoolExecutor() as pool:
        for _ in range(3):
            pool.submit(change)
        try:
            assert {output_of(job) for _ in range(60)} == {"said\n"}
        finally:
            is_over.set()
    job.cancel()
