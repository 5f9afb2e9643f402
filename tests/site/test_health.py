"""What `/health`, `admin status` and `admin check` say of a site that cannot run jobs."""

import signal
from pathlib import Path

import pytest
import requests

from gatekeeper.admin.site_folder import free_port
from gatekeeper.ca import users
from gram.states import State
from support.clusters import section, until
from support.fakes import Puppet
from support.processes import eventually, run
from support.rsl import sh


def admin(site, verb, *words):
    return run("gramway", "admin", verb, site.folder, *words)


def health(site):
    return requests.get(f"http://127.0.0.1:{site.settings.monitor_port}/health")


def assert_not_ok(site, words):
    assert health(site).json()["status"] != "ok"
    for verb in ("status", "check"):
        done = admin(site, verb)
        assert (done.returncode, words in done.stdout) == (1, True), done


def assert_ok(site):
    assert health(site).json()["status"] == "ok"
    assert [admin(site, verb).returncode for verb in ("status", "check")] == [0, 0]


@pytest.fixture
def watched(new_site):
    puppet = Puppet(Path("puppet"))
    sections = section("it", adapter=str(puppet.path), poll_seconds=0.2)
    site = new_site(f"monitor_port = {free_port()}", sections=sections)
    site.puppet = puppet
    return site


def test_a_scheduler_that_refuses_every_job(watched):
    watched.puppet.on("submit", "echo no such partition >&2; exit 1")
    for count in range(3):
        assert health(watched).json()["status"] == "ok", count
        until(watched.submit(sh("true"), service="it"), State.FAILED)
    assert_not_ok(watched, "no such partition")
    assert "the service cannot start jobs" in health(watched).text
    assert "partition" not in health(watched).text  # anyone on the host can read that
    watched.puppet.on("submit", "echo 7")
    job = watched.submit(sh("true"), service="it")
    eventually(lambda: job.status().scheduler_id)
    assert_ok(watched)


def test_one_user_s_bad_requests_are_not_the_service_s_fault(watched):
    watched.puppet.on("submit", "echo too long >&2; exit 1")
    users.add_user(watched.settings, "ada")
    for user in ["user"] * 3 + ["ada"]:
        assert health(watched).json()["status"] == "ok"
        job = watched.submit(sh("true", "(max_wall_time=999)"), watched.user(user), service="it")
        until(job, State.FAILED)
    assert_not_ok(watched, "too long")


def test_a_site_that_can_let_nobody_in(watched):
    (crl,) = watched.settings.trust_folder.glob("*.r0")
    good = crl.read_bytes()
    crl.write_text("damaged")
    assert "no CA is usable" in health(watched).text
    crl.write_bytes(good)
    assert_ok(watched)
    watched.settings.grid_mapfile.unlink()
    assert "grid-mapfile" in health(watched).json()["faults"][0]


def test_a_scheduler_that_puts_off_every_job(watched):
    watched.puppet.on("submit", "echo no controller >&2; exit 75")
    watched.submit(sh("true"), service="it")
    eventually(lambda: health(watched).json()["status"] == "degraded")
    assert_not_ok(watched, "no controller")


def test_a_site_whose_services_are_all_drained(watched):
    admin(watched, "drain")
    assert_not_ok(watched, "every service is drained")
    assert health(watched).status_code == 503
    admin(watched, "reopen", "fork")
    assert_ok(watched)
    admin(watched, "drain")
    watched.stop()
    assert "every service is drained" in admin(watched, "check").stdout


def test_a_jobs_folder_that_cannot_be_written(watched):
    (folder := watched.settings.jobs_folder).rmdir()
    folder.touch()  # since root can write to any folder
    assert health(watched).status_code == 503
    assert str(folder) in admin(watched, "status").stdout
    assert_not_ok(watched, str(folder))
    folder.unlink()
    assert_ok(watched)


def test_sighup_reloads_good_settings_and_no_others(new_site):
    site = new_site()
    text = (file := site.folder / "gramway.toml").read_text()
    file.write_text('trust_folder = "cache"\n' + text)
    site.launcher.send_signal(signal.SIGHUP)
    eventually(lambda: "SIGHUP has changed no setting" in site.log.read_text())
    file.write_text(text + '[environment]\nNEW = "yes"\n')
    site.launcher.send_signal(signal.SIGHUP)
    assert site.launcher.stdout.readline() == f"ready {site.address}\n"
    assert site.run(sh("echo $NEW")).out == "yes\n"
    assert site.stop() == 0
