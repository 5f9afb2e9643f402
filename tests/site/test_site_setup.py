"""Making, setting up, serving and stopping a site."""

import socket
import sqlite3
from contextlib import closing

import psutil

from clients.jobs.handle import wait_for_end
from gram.states import State
from support.gram import output_of
from support.processes import Pipe, eventually, run
from support.rsl import KEPT, sh


def test_serve_names_what_stops_it(new_site):
    site = new_site()

    def complaint():
        done = run("gramway", "serve", site.folder)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    assert "being served already" in complaint()
    site.stop()
    with socket.create_server(("127.0.0.1", site.contact.port)):
        assert f"port {site.contact.port}: Address already in use" in complaint()
    site.settings.host_key.write_text("damaged")
    assert "hostkey.pem; install a matching pair" in complaint()
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        store.execute("PRAGMA user_version=999")
    assert "later gramway" in complaint()
    site.folder.chmod(0o755)
    assert "chmod 700" in complaint()


def test_it_listens_only_on_loopback(site):
    site.run(sh("true"))
    listening = [each for each in site.gatekeeper().net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_the_site_s_own_variables_reach_jobs(new_site):
    site = new_site('environment = { PATH = "/opt/bin:/bin", SITE = "lab" }')
    assert (
        site.run(sh("echo $PATH $SITE", "(environment=(SITE mine))")).out == "/opt/bin:/bin mine\n"
    )


def test_jobs_and_contacts_outlive_a_stop(new_site):
    site, started, go = new_site(), Pipe("started"), Pipe("go")
    job = site.submit(sh("echo before; echo >started; read x <go; echo after; exit 6", KEPT))
    started.hear()
    ours = [site.gatekeeper(), *site.managers()]
    assert site.stop() == 0
    eventually(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in ours))
    go.tell()
    site.start()
    status = wait_for_end(job)
    assert (status.state, status.exit_code, output_of(job)) == (State.DONE, 6, "before\nafter\n")


def test_a_waiting_client_rides_out_the_gatekeeper_s_death(new_site):
    site, go = new_site(), Pipe("go")
    script = f"echo one; read x <{go.path}; echo two; exit 3"
    with site.spawn("gramway", "run", "/bin/sh", "-c", script) as client:
        assert client.stdout.readline() == "one\n"
        site.gatekeeper().kill()
        go.tell()
        assert client.stdout.read() == "two\n"
    assert client.returncode == 3
