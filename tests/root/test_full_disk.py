"""A site on a small disk that fills up."""

import shutil
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred, succeed
from twisted.internet.task import Clock

from clients.jobs.handle import wait_for_end
from gatekeeper.polling import disk_watch
from gatekeeper.polling.disk_watch import DiskWatch
from gram.states import State
from jobmanager.model.protocol import Observation
from support.clusters import until
from support.gram import output_of, refusal
from support.processes import Pipe, Process, eventually, run
from support.rsl import KEPT, sh

MEGABYTES = 200
RESERVE = (MEGABYTES << 20) // 20


@pytest.fixture
def disk(sites_folder):
    """Yield a small disk, on which `new_site` makes its first site."""
    disk = sites_folder / "site 0"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={MEGABYTES}m", "none", disk]
    ).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def kept_full(disk):
    """Keep the disk full, by taking any space that is freed."""
    script = 'while :; do head -c 1G /dev/zero >>"$0" 2>/dev/null; sleep 0.01; done'
    with Process(["sh", "-c", script, disk / "filler"]) as filler:
        eventually(lambda: shutil.disk_usage(disk).free == 0)
        yield
        filler.kill()


@pytest.mark.parametrize("flood", ["exec yes", "trap '' TERM; sleep 1; yes >&2"])
def test_a_job_that_fills_the_disk_is_stopped_and_others_keep_their_output(disk, new_site, flood):
    site, pipe = new_site(), Pipe("gate")
    other = site.submit(sh("echo before; read _ <gate; echo after", KEPT))
    until(other, State.ACTIVE)
    flooder = site.submit(sh(flood, KEPT))
    status = wait_for_end(flooder)
    assert (status.failure_code, "filling the site's disk" in status.reason) == (3, True)
    assert RESERVE < shutil.disk_usage(disk).free < 2 * RESERVE
    pipe.send()
    assert (wait_for_end(other).exit_code, output_of(other)) == (0, "before\nafter\n")
    assert site.finish(sh("true")).exit_code == 0
    flooder.clean()
    assert shutil.disk_usage(disk).free > (MEGABYTES - 20) << 20


def test_with_little_free_space_only_the_fastest_writing_job_is_stopped(disk, new_site):
    site, pipes = new_site(), [Pipe("slow"), Pipe("fast")]
    logging = "head -c 30M /dev/zero; echo >slow; read _ <slow; while echo; do sleep 0.1; done"
    slow = site.submit(sh(logging, KEPT))
    fast = site.submit(sh("read _ <fast; while head -c 40K /dev/zero; do sleep 0.1; done", KEPT))
    pipes[0].receive()
    until(fast, State.ACTIVE)
    eventually(lambda: (site.job_folder(slow) / "stdout").stat().st_size == 30 << 20)
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - RESERVE + 4096))
    for pipe in pipes:
        pipe.send()
    assert wait_for_end(fast).failure_code == 3
    assert len(output_of(fast)) >= RESERVE / 16
    assert "cut off" not in fast.status().reason
    assert slow.status().state is State.ACTIVE
    slow.cancel()


@pytest.mark.parametrize(
    ("sudden_loss", "measurements", "is_blamed"), [(35, 1, True), (160, 1, False), (0, 9, False)]
)
def test_lost_output_counts_only_if_the_job_explains_a_sudden_fill(
    sudden_loss, measurements, is_blamed
):
    disk = disk_watch._LowDisk(sudden_loss << 20, free=0, measurements=measurements)
    seen = Observation(0, stream_sizes=(30 << 20, 20), has_lost_output=True)
    fastest = max(disk.growths({7: seen}, RESERVE, now=0))
    assert (fastest.size, fastest.stream) == (30 << 20, "stdout") if is_blamed else not fastest.size


def test_jobs_can_be_cancelled_and_cleaned_while_the_disk_stays_full(disk, new_site):
    site = new_site()
    running = [site.submit(sh("exec sleep 100", KEPT)) for _ in range(3)]
    with site.connect() as client:
        held = client.submit_many([sh("true", "(hold_state=start)")] * 100)
        for job in running:
            until(job, State.ACTIVE)
        eventually(lambda: len(list(client.jobs("PENDING"))) == 100)
        with kept_full(disk):
            assert "disk is full" in refusal(site.submit, sh("true"))[1]
            assert "too full for a reload" in site.gramway("admin", "reload", site.folder).stderr
            running[0].cancel()
            running[1].clean()
            done = site.gramway("admin", "cancel", site.folder, running[2].contact, "--abandon")
            assert done.returncode == 0, done.stderr
            for job in held:
                job.clean()
    assert [job.status().failure_code for job in running] == [8, 8, 9]


def test_a_site_on_a_full_disk_can_be_backed_up_and_started_again(disk, new_site):
    def fill():
        subprocess.run(["sh", "-c", 'cat /dev/zero >>"$0"', disk / "filler"], capture_output=True)

    site = new_site()
    job = site.submit(sh("exec sleep 100", KEPT))
    until(job, State.ACTIVE)
    fill()
    assert "holds 1 job(s)" in run("gramway", "admin", "backup", site.folder, "copy").stdout
    for _ in range(2):
        site.stop()
        fill()
        site.start()
        fill()
    job.clean()
    assert job.status().failure_code == 8


def test_the_disk_watch_checks_other_folders_while_one_hangs(monkeypatch):
    clock, queried = Clock(), []

    def space_at(_, place):
        queried.append(place.account)
        return (
            Deferred()
            if place.account == "hung"
            else succeed(SimpleNamespace(device=1, free=2, reserve=1))
        )

    monkeypatch.setattr(DiskWatch, "_space_at", space_at)
    watch = DiskWatch(clock, None, None, None)
    for number, account in enumerate(["hung", "sound"]):
        spec, flags = (
            SimpleNamespace(account=account, folder="/x/1"),
            {"is_group": False, "is_failing": False},
        )
        watch.observe(SimpleNamespace(id=number, spec=spec, state=State.ACTIVE, **flags))
    clock.pump([2.5] * 5)
    assert (queried.count("hung"), queried.count("sound") > 1) == (1, True)
