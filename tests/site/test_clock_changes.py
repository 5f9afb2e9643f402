"""A site whose system clock is set while it runs. libfaketime sets it for the site alone."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from gatekeeper.jobs.expiry_clock import ExpiryClock
from gram.states import State
from support.clusters import ETC, QUICK, section, until
from support.harness import Harness
from support.processes import Pipe, eventually, require_programs, run
from support.rsl import KEPT, sh

DAY = 86400


@pytest.fixture
def site(sites_folder):
    require_programs("ps")
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("needs faketime")
    adapter = str(ETC / "adapters/background.sh")
    site = Harness(sites_folder, sections=section("it", adapter=adapter, **QUICK))
    site.clock = sites_folder / "clock"
    set_clock(site, "+0")
    site.extra_environment = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(site.clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }
    with site:
        yield site
    site.check_log()


def set_clock(site, offset):
    (new := site.clock.with_suffix(".new")).write_text(f"{offset}\n")
    new.replace(site.clock)


def test_setting_the_clock_forward_counts_towards_no_time_limit(site):
    gates = {service: Pipe(service) for service in ("jobmanager", "it")}
    jobs = [
        site.submit(sh(f"read _ <{service}", f"{KEPT}(max_wall_time=30)"), service=service)
        for service in gates
    ]
    uncommitted = site.submit(sh("true", "(two_phase=1800)"))
    for job in jobs:
        until(job, State.ACTIVE)
    set_clock(site, "+1h")
    # The reload makes the gatekeeper check each job.
    run("gramway", "admin", "reload", site.folder, check=True)
    for job in jobs:
        job.renew()
    for gate in gates.values():
        gate.send()
    assert [wait_for_end(job).exit_code for job in jobs] == [0, 0]
    assert uncommitted.status().reason == "the job is waiting for its client's commit"


def test_setting_the_clock_back_delays_neither_a_time_limit_nor_a_poll(site):
    set_clock(site, "+1h")
    gate, started = Pipe("gate"), Pipe("started")
    polled = site.submit(sh("read _ <gate"), service="it")
    until(polled, State.ACTIVE)
    limited = site.submit(sh("echo >started; exec sleep 100", "(max_wall_time=0.05)"))
    started.receive()
    until(limited, State.ACTIVE)
    set_clock(site, "+0")
    gate.send()
    assert until(polled, State.DONE).exit_code == 0
    assert "max_wall_time" in until(limited, State.FAILED).reason


def test_a_clock_that_is_a_month_ahead_deletes_no_job(site):
    def listed():
        return json.loads(run("gramway", "admin", "jobs", site.folder, "--json").stdout)

    site.finish(sh("true"))
    site.stop()
    set_clock(site, "+30d")
    site.start()
    eventually(lambda: "the clock has jumped by 30.0 days" in site.log.read_text())
    assert len(listed()) == 1
    site.stop()
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store, store:
        store.execute("UPDATE expiry_clock SET doubted_seconds = ?", [DAY])
    site.start()
    eventually(lambda: "deleted 1 job(s) that ended before" in site.log.read_text())
    assert listed() == []


def test_the_expiry_clock_follows_a_jump_only_after_the_site_has_run_for_a_day():
    clock = ExpiryClock(0, 0).advanced(0, 100 * DAY)
    assert clock.advanced(60, 100 * DAY + 600) == (100 * DAY + 600, 0)
    assert clock.advanced(60, 99 * DAY) == (99 * DAY, 0)
    clock = clock.advanced(DAY / 2, 130 * DAY)
    assert clock == (100.5 * DAY, DAY / 2)
    assert clock.advanced(0, 100.5 * DAY) == (100.5 * DAY, 0)
    assert clock.advanced(DAY / 2, 130.5 * DAY) == (130.5 * DAY, 0)
