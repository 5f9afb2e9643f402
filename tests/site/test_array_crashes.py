"""No task of an array runs twice or is lost, whichever process is killed."""

import os
import signal
from pathlib import Path

from bench.array_crashes import run_campaign
from lab.ours import OurSite
from support.processes import Pipe


def test_no_task_runs_twice_or_is_lost_while_the_site_is_killed(sites_folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(sites_folder / "state"))
    with OurSite(sites_folder) as site:
        problems, kills = run_campaign(site, count=6, size=30, kill_count=8, seed=1)
    assert (problems, kills.total()) == ([], 8)


def test_a_killed_worker_loses_only_its_running_task(client):
    started, runs = Pipe("started"), Path("runs").absolute()
    code = (
        f'echo $0 >>"{runs}"; echo $0 | tee out; [ $0 != 2 ] || {{ echo $PPID >"$1"; sleep 600; }}'
    )
    arguments = ["-c", code, "{}", started.path]
    job = client.submit(executable="/bin/sh", arguments=arguments, array="1-3%1", results="out")
    os.kill(int(started.receive()), signal.SIGKILL)
    assert (job.wait().exit_code, runs.read_text()) == (1, "1\n2\n")
    assert [task.state for task in job.tasks()] == ["done", "failed", "never_started"]
    assert "the outcome is unknown" in job.task(2).status().reason
    assert (job.output(), job.fetch()[0].read_text()) == (b"1\n2\n", "1\n")
