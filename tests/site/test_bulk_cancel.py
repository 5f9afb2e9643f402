"""Cancelling many jobs at once, and jobs that have not started."""

import fcntl
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from adapters import processes
from common.linux import boot_id
from gatekeeper.ca import users
from support.processes import Pipe, Process, eventually, is_gone
from support.rsl import sh

HELD = "&(executable=/bin/true)(hold_state=start)"


def folders(site):
    return set(os.listdir(site.settings.jobs_folder))


def test_cancel_all_ends_every_page_of_the_user_s_jobs_and_no_others(new_site):
    site = new_site()
    users.add_user(site.settings, "bob", None)
    with site.connect() as ada, site.connect("bob") as bob:
        (done := ada.submit(executable="/bin/true")).wait()
        other, jobs = bob.submit(HELD), ada.submit_many([HELD] * 1100)
        result = site.gramway("cancel", "--all")
        assert (result.returncode, result.stdout, result.stderr) == (
            0,
            "Cancelled 1,100 jobs.\n",
            "",
        )
        codes = {job.id: job.last_status.error_code for job in ada.jobs()}
        assert codes == {done.id: None} | {job.id: 8 for job in jobs}
        eventually(lambda: folders(site) == {other.id})
        assert other.status().state == "PENDING"
    lines = [line for line in site.audit() if line["action"].startswith("cancel")]
    assert sorted(str(line["job"]) for line in lines if line["job"]) == sorted(j.id for j in jobs)
    assert [line["action"] for line in lines if not line["job"]] == ["cancel_many"] * 2
    assert " ERROR " not in site.log.read_text()


def test_cancel_all_with_json_prints_each_job(new_site):
    site = new_site()
    with site.connect() as client:
        ids = [job.id for job in client.submit_many([HELD] * 3)]
    printed = json.loads(site.gramway("cancel", "--all", "--json").stdout)
    assert [(job["id"], job["error_code"]) for job in printed] == [(job, 8) for job in ids]


def test_running_jobs_that_are_cancelled_together_leave_no_process(new_site):
    site, pids = new_site(), Pipe("pids")
    with site.connect() as client:
        escaped = []
        for _ in range(12):
            client.submit(sh("(setsid sh -c 'echo $$ >pids; exec sleep 100' &); sleep 100"))
            escaped.append(pids.receive())
        contacts = {job.contact for job in client.jobs()}
    response = site.https().post("/cancellations").json()
    assert (set(response["cancelled"]), response["next"]) == (contacts, None)
    assert all(map(is_gone, escaped))
    eventually(lambda: not folders(site))


def test_a_waiting_job_is_cancelled_while_no_manager_can_run(new_site):
    site = new_site()
    with site.connect() as client:
        job = client.submit(HELD)
        eventually(lambda: job.status().held_before and not site.managers())
        site.launcher.send_signal(signal.SIGSTOP)
        try:
            status = job.cancel()
        finally:
            site.launcher.send_signal(signal.SIGCONT)
    assert (status.state, status.error_code) == ("FAILED", 8)
    eventually(lambda: not folders(site))


def test_a_waiting_job_that_is_cancelled_loses_its_directory_and_keeps_its_log(new_site):
    site, log = new_site(), Path("log").absolute()
    with site.connect() as client:
        jobs = client.submit_many(
            [f"{HELD}(directory=$(FRESH_DIRECTORY))", f'{HELD}(log_pattern="{log}")']
        )
        eventually(lambda: all(job.status().held_before for job in jobs))
        directory = Path(site.https().get(f"/jobs/{jobs[0].id}").json()["results"]["directory"])
        assert directory.is_dir()
        assert site.gramway("cancel", "--all").returncode == 0
    eventually(lambda: not folders(site) and not directory.exists())
    assert f"ERROR job={jobs[1].id} FAILED" in log.read_text()


def test_a_cancel_needs_neither_the_lock_nor_the_file_of_a_shared_scan(new_site):
    site, pids = new_site(), Pipe("pids")
    site.finish(sh("true"))
    lock = os.open(site.settings.jobs_folder, os.O_RDONLY)
    for is_locked in (False, True):
        job, pid = site.submit(sh("echo $$ >pids; exec sleep 100")), pids.receive()
        (site.settings.jobs_folder / f".scan-{boot_id()}").write_text("\nend")
        fcntl.flock(lock, fcntl.LOCK_EX if is_locked else fcntl.LOCK_UN)
        job.cancel()
        assert is_gone(pid)
    os.close(lock)


def test_a_shared_scan_always_has_the_processes_that_were_started_before_it(tmp_path):
    def finds_new_process(job_id):
        command = ["prlimit", f"--locks={job_id}:", "sh", "-c", "echo; exec sleep 100"]
        with Process(command, stdout=-1, start_new_session=True) as child:
            child.stdout.readline()
            found = [process.pid for process in processes.of_job(job_id, tmp_path / "jobs")]
            child.kill()
        return found == [child.pid]

    (tmp_path / "jobs").mkdir()
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(finds_new_process, range(10**12, 10**12 + 100)))
    assert not os.listdir(tmp_path / "jobs")
