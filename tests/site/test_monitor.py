"""Metrics, the health route, and who may see the status page."""

import re
import time
from pathlib import Path

import psutil
import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from gsi.ca import CertificateAuthority
from lab.ports import free_port
from support import forgery
from support.clusters import section, until_reason
from support.fakes import FakeAdapter
from support.forgery import crl
from support.processes import eventually
from support.rsl import sh


@pytest.fixture
def new_monitored_site(new_site):
    def make(**options):
        port = free_port()
        site = new_site(f"monitor_port = {port}", **options)
        site.web = requests.Session()
        site.web.trust_env = False
        site.get = lambda path, **more: site.web.get(f"http://127.0.0.1:{port}{path}", **more)
        return site

    return make


def page_url(site, *arguments):
    return site.gramway("admin", "page", site.folder, *arguments).stdout.strip()


def listeners(site):
    sockets = site.gatekeeper().net_connections("tcp")
    return {
        tuple(connection.laddr) for connection in sockets if connection.status == psutil.CONN_LISTEN
    }


def test_the_monitor_is_off_by_default_and_listens_on_loopback_when_enabled(
    new_site, new_monitored_site
):
    plain, site = new_site(), new_monitored_site()
    assert listeners(plain) == {("127.0.0.1", plain.settings.port)}
    assert "set monitor_port" in plain.gramway("admin", "page", plain.folder).stderr
    assert ("127.0.0.1", site.settings.monitor_port) in listeners(site)


def test_the_status_page_needs_its_token_and_is_read_only(new_monitored_site):
    site = new_monitored_site()
    assert [site.get(path).status_code for path in ("/", "/None/", "//")] == [403] * 3
    address = page_url(site)
    assert (site.web.get(address).status_code, page_url(site)) == (200, address)
    assert site.web.get(address, headers={"Host": "evil.example"}).status_code == 403
    assert site.web.post(address, data=b"x" * 1_000_000).status_code == 405
    assert [site.web.get(url).status_code for url in (address[:-2], f"{address}/")] == [403] * 2
    nonsense = "before=nan&state=x&span=y&name=%00%ff&identity=%ff&refresh=-1"
    for query in ("job=%ff", "job=1234", "id=%ff", nonsense, f"before=1_{'9' * 30}"):
        assert site.web.get(f"{address}?{query}").status_code == (404 if "job" in query else 200)
    assert site.web.get(page_url(site, "--new")).status_code == 200
    assert site.web.get(address).status_code == 403
    assert address.split("/")[-2] not in site.log.read_text()


def test_a_metric_reports_when_the_first_crl_expires(new_monitored_site):
    site = new_monitored_site()

    def hours_left():
        (line,) = re.findall(r"(?m)^gramway_crl_expiry_\w+ (.*)", site.get("/metrics").text)
        return round((float(line) - time.time()) / 3600) if float(line) else None

    assert hours_left() == 3650 * 24
    other = CertificateAuthority.create("Other", "Grid")
    path = other.install(site.settings.trust_folder).with_suffix(".r0")
    path.write_bytes(crl(other.credential, hours=5))
    assert hours_left() == 5
    path.write_text("<html>")
    assert hours_left() is None


def test_metrics_and_health_reflect_the_site_s_current_state(new_monitored_site):
    fake_adapter = FakeAdapter(Path("puppet"))
    site = new_monitored_site(
        sections=section("it", adapter=str(fake_adapter.path), poll_seconds=0.2)
    )

    def metrics():
        families = text_string_to_metric_families(site.get("/metrics").text)
        return {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in families
            for sample in family.samples
        }

    site.finish(sh("true"))
    site.finish("&(executable=/none)")
    until_reason(site.submit(sh("true"), service="it"), "Priority")
    site.gramway("status", "0000")
    values = metrics()
    assert values["gramway_jobs", "PENDING", "it"] == values["gramway_service_up", "it"] == 1
    assert [
        values["gramway_jobs_ended_total", state, "jobmanager"] for state in ("DONE", "FAILED")
    ] == [1, 1]
    assert (
        values["gramway_job_wait_seconds_count", "jobmanager"]
        == values["gramway_requests_total", "deny"]
        == 1
    )
    assert site.get("/health").json()["status"] == "ok"
    fake_adapter.on("poll", "echo cannot connect >&2; exit 1")
    eventually(lambda: site.get("/health").json()["status"] == "degraded")
    assert (
        metrics()["gramway_service_up", "it"],
        "cannot connect" in site.get("/health").text,
    ) == (0, False)
    assert "cannot connect" in site.web.get(page_url(site)).text
    forgery.replace_host(site, hours=(-2, -1))
    assert site.get("/health").status_code == 503
