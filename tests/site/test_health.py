"""What `/health`, `admin status` and `admin check` report for a site that cannot run jobs."""

import signal
from pathlib import Path

import pytest
import requests

from gatekeeper.ca import users
from gram.states import State
from lab.ports import free_port
from support.clusters import section, until
from support.fakes import FakeAdapter
from support.processes import eventually, run
from support.rsl import sh


def admin(site, verb, *arguments):
    return run("gramway", "admin", verb, site.folder, *arguments)


def health(site):
    return requests.get(f"http://127.0.0.1:{site.settings.monitor_port}/health")


def assert_not_ok(site, expected):
    assert health(site).json()["status"] != "ok"
    for verb in ("status", "check"):
        done = admin(site, verb)
        assert (done.returncode, expected in done.stdout) == (1, True), done


def assert_ok(site):
    assert health(site).json()["status"] == "ok"
    assert [admin(site, verb).returncode for verb in ("status", "check")] == [0, 0]


@pytest.fixture
def monitored_site(new_site):
    fake_adapter = FakeAdapter(Path("puppet"))
    sections = section("it", adapter=str(fake_adapter.path), poll_seconds=0.2)
    site = new_site(f"monitor_port = {free_port()}", sections=sections)
    site.fake_adapter = fake_adapter
    return site


def test_health_is_not_ok_while_a_scheduler_refuses_every_job(monitored_site):
    monitored_site.fake_adapter.on("submit", "echo no such partition >&2; exit 1")
    for count in range(3):
        assert health(monitored_site).json()["status"] == "ok", count
        until(monitored_site.submit(sh("true"), service="it"), State.FAILED)
    assert_not_ok(monitored_site, "no such partition")
    assert "the service cannot start jobs" in health(monitored_site).text
    assert "partition" not in health(monitored_site).text  # Anyone on the host can read /health.
    monitored_site.fake_adapter.on("submit", "echo 7")
    job = monitored_site.submit(sh("true"), service="it")
    eventually(lambda: job.status().scheduler_id)
    assert_ok(monitored_site)


def test_refused_requests_of_only_one_user_do_not_change_the_health(monitored_site):
    monitored_site.fake_adapter.on("submit", "echo too long >&2; exit 1")
    users.add_user(monitored_site.settings, "ada")
    for user in ["user"] * 3 + ["ada"]:
        assert health(monitored_site).json()["status"] == "ok"
        job = monitored_site.submit(
            sh("true", "(max_wall_time=999)"), monitored_site.user(user), service="it"
        )
        until(job, State.FAILED)
    assert_not_ok(monitored_site, "too long")


def test_health_reports_a_site_that_can_authorize_no_user(monitored_site):
    (crl,) = monitored_site.settings.trust_folder.glob("*.r0")
    good = crl.read_bytes()
    crl.write_text("damaged")
    assert "no CA is usable" in health(monitored_site).text
    crl.write_bytes(good)
    assert_ok(monitored_site)
    monitored_site.settings.grid_mapfile.unlink()
    assert "grid-mapfile" in health(monitored_site).json()["faults"][0]


def test_health_is_degraded_while_every_submission_fails_temporarily(monitored_site):
    monitored_site.fake_adapter.on("submit", "echo no controller >&2; exit 75")
    monitored_site.submit(sh("true"), service="it")
    eventually(lambda: health(monitored_site).json()["status"] == "degraded")
    assert_not_ok(monitored_site, "no controller")


def test_health_is_not_ok_while_all_services_are_drained(monitored_site):
    admin(monitored_site, "drain")
    assert_not_ok(monitored_site, "every service is drained")
    assert health(monitored_site).status_code == 503
    admin(monitored_site, "reopen", "fork")
    assert_ok(monitored_site)
    admin(monitored_site, "drain")
    monitored_site.stop()
    assert "every service is drained" in admin(monitored_site, "check").stdout


def test_health_is_not_ok_while_the_jobs_folder_cannot_be_written(monitored_site):
    (folder := monitored_site.settings.jobs_folder).rmdir()
    folder.touch()  # A file replaces the folder, since root can write to any folder.
    assert health(monitored_site).status_code == 503
    assert str(folder) in admin(monitored_site, "status").stdout
    assert_not_ok(monitored_site, str(folder))
    folder.unlink()
    assert_ok(monitored_site)


def test_sighup_reloads_only_valid_settings(new_site):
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
