"""The information that a site reports about itself, and the index that lists sites."""

import json
import os
import socket
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import gramway
from clients.broker.site_query import TIMEOUT_SECONDS
from gram.states import State
from support.clusters import section, until
from support.fakes import FakeAdapter
from support.processes import Pipe
from support.rsl import sh


def services(site, *arguments, **options):
    (report,) = json.loads(site.gramway("info", "--json", *arguments, check=True, **options).stdout)
    return {service["name"]: service for service in report["services"]}


def test_fork_reports_its_slots_its_host_and_the_configured_facts(new_site):
    facts = '[facts]\nRegion = "eu"\nhas-java = true\nsoftware = ["a", "b"]\n'
    application = '[applications.echo]\nexecutable = "/bin/echo"\n'
    site = new_site("fork_slots = 1", sections=facts + application)
    gate = Pipe("gate")
    running = site.submit(sh("read _ <gate"))
    until(running, State.ACTIVE)
    until(site.submit(sh("true")), State.PENDING)
    fork = services(site)["jobmanager"]
    (queue,) = fork["queues"]
    assert (queue["total_slots"], queue["free_slots"], queue["waiting_jobs"]) == (1, 0, 1)
    assert (queue["arch"], queue["opsys"]) == (os.uname().machine, "linux")
    assert queue["cpus"] == len(os.sched_getaffinity(0))
    assert queue["memory"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert fork["facts"] == {"region": "eu", "has_java": True, "software": ["a", "b"]}
    assert ("min_memory" in fork["attributes"], "gpus" in fork["attributes"]) == (True, False)
    table = site.gramway("info").stdout.splitlines()
    assert table[1].split()[:6] == [site.address, "jobmanager", "-", "1", "0", "1"]
    assert f"{site.address}/jobmanager: applications: echo" in table
    gate.send()


def test_an_adapter_s_description_is_cached_and_its_errors_are_reported(new_site):
    cached, uncached = FakeAdapter(Path("kept")), FakeAdapter(Path("live"))
    sections = section("kept", adapter=str(cached.path), ceilings={"count": 3})
    site = new_site(sections=sections + section("live", adapter=str(uncached.path), info_seconds=0))
    for adapter in (cached, uncached):
        adapter.on("describe", "echo name=q total_slots=8 max_count=5; echo name=r Arch=AMD64")
    first, second = services(site)["kept"]["queues"]
    assert (first["total_slots"], first["limits"], second["arch"]) == (8, {"count": 3}, "x86_64")
    uncached.on("describe", "echo total_slot=8")
    service = services(site)["live"]
    assert 'did you mean "total_slots"' in service["trouble"]
    assert service["queues"][0]["total_slots"] == 8
    assert (len(cached.calls("describe")), len(uncached.calls("describe"))) == (1, 2)
    gate = Pipe("gate")
    uncached.on("describe", f"read _ <{gate.path}")
    assert services(site)["live"]["queues"][0]["total_slots"] == 8
    gate.send()


def test_site_information_is_refused_to_an_unmapped_user(new_site):
    site = new_site()
    site.settings.grid_mapfile.write_text("")
    done = site.gramway("info")
    assert (done.returncode, done.stdout) == (7, "")


def test_a_short_name_works_wherever_a_contact_does(site, monkeypatch):
    Path("index").write_text(f"# ours\nHome {site.address}  # the one\n")
    env = {"GRAMWAY_INDEX": "index", "GRAMWAY_SITE": ""}
    for command in [
        ["globus-job-run", "home", "/bin/echo", "hi"],
        ["globusrun", "-o", "-r", "HOME/jobmanager-fork", "&(executable=/bin/echo)(arguments=hi)"],
        [
            "globusrun",
            "-o",
            "+(&(resourceManagerContact=home)(executable=/bin/echo)(arguments=hi))",
        ],
        ["gramway", "run", "-r", "home", "/bin/echo", "hi"],
    ]:
        assert site.command(*command, env=env).stdout == "hi\n", command
    assert site.gramway("jobs", "-r", "home", env=env).returncode == 0
    for name, value in (site.environment() | env).items():
        monkeypatch.setenv(name, value)
    with gramway.connect("home") as client:
        assert "jobmanager" in client.services


def test_info_reads_an_index_from_a_url_and_queries_unresponsive_sites_in_parallel(site):
    silent = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
    lines = (f"down{n} localhost:{server.getsockname()[1]}\n" for n, server in enumerate(silent))
    Path("index").write_text("".join(lines) + f"up {site.address}\n")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url, start = f"http://127.0.0.1:{web.server_port}", time.monotonic()
        done = site.gramway("info", "--index", f"{url}/index")
        assert time.monotonic() - start < len(silent) * TIMEOUT_SECONDS
        missing = site.gramway("info", "--index", f"{url}/none")
        web.shutdown()
    assert (done.returncode, done.stdout.splitlines()[1].split()[0]) == (0, "up")
    assert done.stderr.count("timed out after 5 s") == len(silent)
    assert f"cannot fetch {url}/none" in missing.stderr
