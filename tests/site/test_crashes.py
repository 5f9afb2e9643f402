"""A job runs once and reports its true outcome, whichever process is killed and whenever."""

import json
import os
import random
import sqlite3
import threading
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest

from clients.jobs.handle import wait_for_end
from clients.transport.retry import with_retries
from gass.server import FileServer
from gatekeeper.ca import users as site_users
from gram.errors import GramError
from gram.states import Signal, State
from support.gram import callback, output_of, states_of
from support.kills import kill_at_every_point
from support.processes import Pipe, eventually, is_gone
from support.rsl import KEPT, here, sh
from support.transfers import serving

SEED = 2119

KILL_PLANS = pytest.mark.parametrize(
    ("watch", "victims"),
    [
        ("manager", ["manager"]),
        ("manager", ["gatekeeper"]),
        ("manager", ["manager", "gatekeeper"]),
        ("gatekeeper", ["gatekeeper"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@KILL_PLANS
def test_a_job_runs_once_after_a_kill_at_any_point(new_site, watch, victims):
    site, generator = new_site(sabotage=True), random.Random(SEED)

    def scenario(point):
        code, lines = generator.randrange(100), generator.randrange(1, 100_000)
        Path("source").write_text(f"{lines}\n")
        files = (
            f"(file_stage_in=({here('source')} in))(file_stage_out=(out {here(f'back{point}')}))"
            "(file_clean_up=in out)(two_phase=60)"
        )
        result = site.run(sh(f"echo {point} >>runs; seq $(cat in); cp in out; exit {code}", files))
        assert (result.status.state, result.status.exit_code) == (State.DONE, code)
        assert result.out == "".join(f"{n}\n" for n in range(1, lines + 1))
        assert Path(f"back{point}").read_text() == f"{lines}\n"
        assert len(with_retries(lambda: states_of(result.job))) == 6
        return result.job

    points = kill_at_every_point(site, watch, victims, scenario)
    assert points >= 8
    assert Path("runs").read_text().split() == [str(n) for n in range(1, points + 2)]
    assert not Path("in").exists()
    assert not os.listdir(site.settings.jobs_folder)
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        assert store.execute("SELECT count(*) FROM jobs").fetchone() == (points + 1,)


@pytest.mark.parametrize("watch", ["manager", "gatekeeper"])
def test_suspend_resume_and_cancel_take_effect_after_a_kill_at_any_point(new_site, watch):
    site, pids = new_site(sabotage=True), Pipe("pids")

    def scenario(point):
        rsl = sh("echo $$ >pids; exec sleep 100")
        job = with_retries(lambda: site.submit(rsl, submission_id=f"point-{point}"))
        process = psutil.Process(int(pids.receive()))
        assert with_retries(lambda: job.signal(2)).state is State.SUSPENDED
        # A process that has been sent SIGSTOP counts as running until it next gets a CPU.
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        assert with_retries(lambda: job.signal(3)).state is State.ACTIVE
        assert process.status() != psutil.STATUS_STOPPED
        assert (with_retries(job.cancel).failure_code, is_gone(process.pid)) == (8, True)
        return job

    assert kill_at_every_point(site, watch, [watch], scenario) >= 10


def test_a_streaming_client_gets_all_output_after_the_whole_site_is_killed(new_site):
    site, go = new_site(), Pipe("go")
    script = f"seq 300000; read x <{go.path}; seq 300001 600000; exit 5"
    with site.spawn("globus-job-run", site.address, "/bin/sh", "-c", script) as client:
        first = client.stdout.readline()  # The rest of the output waits in buffers.
        site.kill()
        go.send()
        site.start()
        assert first + client.stdout.read() == "".join(f"{n}\n" for n in range(1, 600001))
    assert client.returncode == 5


def test_contacts_transfers_and_callbacks_work_again_after_a_crash(new_site):
    site, go, started = new_site(), Pipe("go"), Pipe("started")
    with callback(site.user()) as (url, states):
        out = f"(file_stage_out=(result file:{Path.cwd()}/back))"
        job = site.submit(
            sh("echo >started; read x <go; echo 42 | tee result; exit 2", KEPT + out), callback=url
        )
        started.receive()
        site.kill()
        go.send()
        site.start()
        assert states()[-2:] == ["STAGE_OUT", "DONE"]
    assert (job.status().exit_code, output_of(job), Path("back").read_text()) == (2, "42\n", "42\n")
    assert job.contact.port in [
        connection.laddr.port for connection in site.gatekeeper().net_connections()
    ]


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_transfer_that_a_crash_interrupts_is_repeated(new_site, direction):
    site, content, cut = new_site(), os.urandom(30 << 20), threading.Event()
    Path("source").write_bytes(content)

    def serve(channel):
        if cut.is_set():
            return FileServer(bool, bool, {}).serve(channel)
        channel.receive()
        channel.send(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\npart")
        site.kill()
        return cut.set()

    with serving(site.user(), serve) as url:
        remote = url + os.getcwd()
        pair = f"({remote}/source copy)" if direction == "in" else f"(source {remote}/copy)"
        job = site.submit(sh("echo >>runs", f"(file_stage_{direction}={pair})(two_phase=60)"))
        with suppress(GramError):  # The reply may be lost in the crash.
            job.signal(Signal.COMMIT_REQUEST, "commit")
        cut.wait()
        assert not Path("copy").exists()
        site.start()
        assert wait_for_end(job).state is State.DONE
    assert (Path("copy").read_bytes() == content, Path("runs").read_text()) == (True, "\n")
    assert sorted(os.listdir()) == ["copy", "runs", "source"]


def test_a_job_fails_if_its_managers_keep_crashing_during_a_transfer(new_site):
    site, sizes = new_site(sabotage=True), count(1 << 30)
    site.plan.write_text(json.dumps({"die": "moving"}))

    def stall(channel):
        """Stall a download. Its size differs each time, so every manager has an update to store."""
        channel.receive()
        channel.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % next(sizes))
        channel.send(bytes(1 << 20))
        channel.receive()

    with serving(site.user(), stall) as url:
        status = site.finish(sh("touch ran", f"(file_stage_in=({url}/source copy))"))
    assert (status.failure_code, Path("ran").exists()) == (47, False)
    assert "could not keep a job manager running" in status.reason


def test_a_job_is_available_again_once_a_manager_keeps_running_to_stream(new_site):
    site = new_site("fork_slots = 1", sabotage=True)
    job = site.submit(sh("echo up; exec sleep 100", "(stdout=(one)(two))"))
    eventually(lambda: Path("two").exists() and Path("two").read_text())
    site.plan.write_text(json.dumps({"die": "at once"}))
    kill_all(site.managers())
    eventually(lambda: "account or folder is unavailable" in job.status().reason)
    site.plan.unlink()
    eventually(lambda: not job.status().reason)
    behind = site.submit(sh("true"))
    eventually(lambda: behind.status().state is State.PENDING)
    kill_all(killed := set(site.managers()))
    eventually(lambda: set(site.managers()) - killed)
    assert (job.status().reason, behind.status().state) == ("", State.PENDING)
    assert job.cancel().failure_code == 8
    assert wait_for_end(behind).state is State.DONE
    assert site.log.read_text().count("no manager will run") == 1


def test_a_submission_id_gives_the_same_job_to_its_owner_only(new_site):
    site = new_site()
    site_users.add_user(site.settings, "bob")
    users = [site.user(), site.user(), site.user("bob")]
    jobs = [site.submit(sh("echo >>runs"), user, submission_id="abc") for user in users]
    assert jobs[0].contact == jobs[1].contact != jobs[2].contact
    for job in jobs:
        wait_for_end(job)
    assert Path("runs").read_text() == "\n\n"


def test_a_job_that_may_have_started_before_a_reboot_is_not_run_again(new_site):
    site = new_site()
    job = site.submit(sh("touch ran", "(hold_state=start)"))
    eventually(lambda: job.status().held_before)
    site.stop()
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store, store:
        store.execute("UPDATE jobs SET holds = 0, approved_at = 1")
    site.start()
    assert (wait_for_end(job).failure_code, Path("ran").exists()) == (126, False)


def test_a_job_keeps_running_and_keeps_its_output_after_its_client_is_killed(site):
    go = Pipe("go")
    script = f"echo $GLOBUS_GRAM_JOB_CONTACT; read x <{go.path}; echo late; exit 3"
    with site.spawn("globus-job-run", site.address, "/bin/sh", "-c", script) as client:
        contact = client.stdout.readline().strip()
        client.kill()
    go.send()
    assert site.command("gramway", "wait", contact).returncode == 3
    assert site.command("globus-job-get-output", contact).stdout == f"{contact}\nlate\n"
