"""Submissions to a site whose disk is full."""

import subprocess
from pathlib import Path

import pytest

from clients.broker.placement import submitted
from clients.jobs.handle import wait_for_end
from clients.jobs.requests import as_one_job
from clients.jobs.submission import JobPlan
from gram.states import State
from rsl.parser import parse
from support.gram import output_of, refusal
from support.processes import Pipe, eventually
from support.rsl import KEPT, sh


@pytest.fixture
def small_disk(sites_folder):
    disk = sites_folder / "site 0"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_job_goes_to_the_next_site_if_the_first_has_a_full_disk(small_disk, new_site):
    full, other = new_site(), new_site()
    other.let_in(full)
    user = full.user()
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    request = as_one_job(parse("&(executable=/bin/true)"))
    plans = [JobPlan(contact=site.contact, request=request, cancel_on=()) for site in (full, other)]
    for protocol in ("https", "gram"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRAMWAY_PROTOCOL", protocol)
            with submitted(user, plans, print) as submission:
                assert (submission.plan, submission.follow().exit_code) == (plans[1], 0)


def test_with_the_disk_full_new_jobs_are_refused_and_old_ones_kept(small_disk, new_site):
    site, go, started = new_site(), Pipe("go"), Pipe("started")
    done = site.submit(sh("echo kept", KEPT))
    wait_for_end(done)
    running = site.submit(sh("echo >started; read x <go; exit 4"))
    started.receive()
    eventually(lambda: running.status().state is State.ACTIVE)
    subprocess.run(["cp", "/dev/zero", small_disk / "filler"], capture_output=True)
    code, message = refusal(site.submit, sh("touch ran"))
    assert (code, "disk is full" in message) == (3, True)
    go.send()
    eventually(lambda: (site.job_folder(running) / "exit").exists() or running.status().exit_code)
    assert output_of(done) == "kept\n"
    assert running.status().state is not State.FAILED
    (small_disk / "filler").unlink()
    assert wait_for_end(running).exit_code == 4
    assert (site.finish(sh("true")).state, Path("ran").exists()) == (State.DONE, False)
