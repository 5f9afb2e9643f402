"""The properties that make gramway fast. The times themselves are measured in `bench/`."""

import os
import resource
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gramway
from clients.jobs.handle import wait_for_end
from gatekeeper.ca import users
from gram.states import State
from support.harness import Harness
from support.processes import Pipe, Process, eventually, is_gone
from support.rsl import sh

SLOW_IMPORTS = [
    *("twisted", "paramiko", "pyparsing", "jsonschema", "psutil", "asyncio", "ssl", "sqlite3"),
    *("h11", "http", "encodings.idna", "gass.storage"),
    *("logging", "subprocess", "ctypes", "xml", "difflib", "concurrent"),
    *(
        "adapters",
        "jobmanager",
        "gass.server",
        "gram.description",
        "clients.coallocation.coallocator",
    ),
]
LONG_IDLE_TIME = "idle_manager_seconds = 50"
MANAGER_OF_JOB = "cut -d' ' -f4 /proc/$(cut -d' ' -f6 /proc/$$/stat)/stat"  # the script's parent


def imports_of(site, *command):
    done = site.command(*command, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_commands_import_no_slow_modules(site):
    job = site.submit(sh("true")).contact
    for command in [
        ["globus-job-run", site.address, "/bin/true"],
        ["globus-job-submit", site.address, "/bin/true"],
        ["globusrun", "-o", "-r", site.address, "&(executable=/bin/true)"],
        ["globus-job-status", str(job)],
        ["gramway", "run", "/bin/true"],
        ["gramway", "submit", "/bin/true"],
    ]:
        imported = imports_of(site, *command)
        assert ("OpenSSL" in imported, imported.intersection(SLOW_IMPORTS)) == (True, set()), (
            command
        )
    assert "OpenSSL" not in imports_of(site, "gramway", "--help")
    for command in (["status", str(job)], ["jobs"]):
        unneeded = {*SLOW_IMPORTS, "rsl.tree", "ply", "clients.jobs.submission"}
        assert not imports_of(site, "gramway", *command) & unneeded, command


def manager_of_a_job(site, user="user"):
    with site.connect(user) as client:
        job = client.submit(sh(MANAGER_OF_JOB))
        assert job.wait().exit_code == 0
        output = job.output()
        eventually(lambda: not (site.settings.jobs_folder / job.id / "script").exists())
        job.status()  # After this call, the gatekeeper knows that the job's manager is idle.
        return int(output)


def test_a_manager_is_reused_only_for_jobs_of_the_same_owner(new_site):
    site = new_site(LONG_IDLE_TIME)
    users.add_user(site.settings, "bob", None)
    adas, bobs = ([manager_of_a_job(site, user) for _ in range(6)] for user in ("user", "bob"))
    assert len(set(adas)) < 6
    assert not set(adas) & set(bobs) & {manager.pid for manager in site.managers()}
    for manager in site.managers():
        eventually(lambda manager=manager: is_gone(manager.pid) or not manager.children())
        manager.kill()
    assert site.finish(sh("exit 3")).exit_code == 3


def test_the_same_managers_read_an_owner_s_output_and_files_again_and_again(new_site):
    site, size = new_site(LONG_IDLE_TIME), 1 << 20
    with site.connect() as client:
        script = f"head -c {size} /dev/zero | tee file"
        job = client.submit(sh(script, "(directory=$(FRESH_DIRECTORY))"))
        job.wait()
        for _ in range(10):
            assert job.output() == b"".join(job.read("file")) == bytes(size)
        # A read gets a new manager if the last one is not yet idle, so there can be a few.
        read = [manager.io_counters().read_chars for manager in site.managers()]
        assert len(read) <= 5
        assert sum(read) >= 20 * size
        assert client.submit(sh("exit 3")).wait().exit_code == 3


def test_a_site_can_have_a_new_manager_for_each_job(new_site):
    site = new_site("idle_manager_seconds = 0")
    for _ in range(3):
        assert site.finish(sh("true")).state is State.DONE
        eventually(lambda: not site.managers())


def test_many_jobs_of_one_user_need_few_managers_and_delay_no_other_user(new_site):
    site = new_site(LONG_IDLE_TIME)
    users.add_user(site.settings, "bob", None)
    with site.connect() as ada, site.connect("bob") as bob:
        bob.submit(executable="/bin/true").wait()  # This delegates Bob's proxy.
        with ThreadPoolExecutor(8) as threads:  # One connection may be no faster than the jobs.
            list(threads.map(ada.submit_many, [[{"executable": "/bin/true"}] * 50] * 8))
        flood = list(ada.jobs())[::-1]
        assert bob.submit(executable="/bin/true").wait().exit_code == 0
        assert flood[-2].status().state == "UNSUBMITTED"
        assert flood[-1].cancel().error_code == 8  # A cancel is handled before waiting jobs.
        assert len(site.managers()) < 50 * os.cpu_count()
        assert [job.last_status.exit_code for job in gramway.as_finished(flood[:-1])] == [0] * 399


def test_a_process_that_removes_its_job_marker_is_found_by_its_session(site):
    pids, _ = Pipe("pids"), Pipe("never")
    hide = "prlimit --locks=unlimited env -i sh -c 'echo $$ >pids; exec sleep 100' &"
    job = site.submit(sh(f"({hide}); read x <>never"))
    hidden = pids.receive()
    job.cancel()
    assert is_gone(hidden)


def test_a_site_with_a_lock_limit_keeps_the_limit_and_kills_no_unrelated_process(tmp_path):
    pids, _ = Pipe("pids"), Pipe("never")
    with Harness(tmp_path / "site", enter=["prlimit", "--locks=1024:"]) as site:
        job = site.submit(sh("setsid sh -c 'echo $$ >pids; exec sleep 100' & read x <never"))
        inner = int(pids.receive())
        assert resource.prlimit(inner, 10)[0] == 1024
        by_hand = (
            f"GRAMWAY_JOB_ID={job.contact.job_id} sh -c 'echo $$ >pids; exec sleep 100' & read x"
        )
        with Process(["sh", "-c", by_hand], stdin=subprocess.PIPE, start_new_session=True) as shell:
            marked = pids.receive()
            job.cancel()
            assert (is_gone(inner), is_gone(marked), shell.poll()) == (True, True, None)


def test_a_cancel_does_not_kill_other_jobs_that_the_same_manager_started(new_site):
    site, pids = new_site(LONG_IDLE_TIME), Pipe("pids")
    started = []
    for _ in range(3):
        started.append((site.submit(sh("echo $$ >pids; exec sleep 100")), pids.receive()))
    started[1][0].cancel()
    assert [is_gone(pid) for _, pid in started] == [False, True, False]
    for job, _ in started:
        job.cancel()
        assert wait_for_end(job).failure_code == 8


def test_a_store_that_another_program_has_locked_delays_only_writes(new_site):
    site = new_site()
    with site.connect() as client:
        job = client.submit(executable="/bin/true", hold_state="start")
        eventually(lambda: job.status().held_before)
        store = sqlite3.connect(site.settings.state_folder / "jobs.sqlite", isolation_level=None)
        store.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor() as threads:
            released = threads.submit(job.release)
            eventually(lambda: '"release"' in Path(site.settings.audit_log).read_text())
            assert client.job(job.id).last_status.held_before == "start"
            store.close()
            released.result()
        assert job.wait().exit_code == 0


def test_only_an_empty_directory_is_removed_without_a_fetch(site):
    Path("input").write_text("text")
    with site.connect() as client:
        for script, more, is_kept in [
            ("true", "", False),
            ("touch file", "", True),
            ("true", f"(file_stage_in=($(GLOBUSRUN_GASS_URL){Path.cwd()}/input input))", True),
        ]:
            job = client.submit(sh(script, f"(directory=$(FRESH_DIRECTORY))(results=./){more}"))
            job.wait()
            eventually(lambda job=job: not (site.settings.jobs_folder / job.id / "script").exists())
            assert (site.home / "gramway-jobs" / job.id).exists() == is_kept, script
            job.fetch("fetched")
    assert os.listdir("fetched") == ["file"]


def test_all_output_is_there_when_a_job_is_done_though_a_child_holds_the_pipe(site):
    pids = Pipe("pids")
    with site.connect() as client:
        job = client.submit(sh("(sleep 0.5; echo late; exec sleep 100) & echo $! >pids"))
        child = int(pids.receive())
        assert (job.wait().exit_code, job.output()) == (0, b"late\n")
    os.kill(child, signal.SIGKILL)
