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


def test_serve_explains_why_it_cannot_start(new_site):
    site = new_site()

    def serve_error():
        done = run("gramway", "serve", site.folder)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    assert "being served already" in serve_error()
    site.stop()
    with socket.create_server(("127.0.0.1", site.contact.port)):
        assert f"port {site.contact.port}: Address already in use" in serve_error()
    site.settings.host_key.write_text("damaged")
    assert "hostkey.pem; install a matching pair" in serve_error()
    with closing(sqlite3.connect(site.settings.state_folder / "jobs.sqlite")) as store:
        store.execute("PRAGMA user_version=999")
    assert "later gramway" in serve_error()
    site.folder.chmod(0o755)
    assert "chmod 700" in serve_error()


def test_a_new_site_listens_only_on_loopback(site):
    site.run(sh("true"))
    listening = [
        connection
        for connection in site.gatekeeper().net_connections()
        if connection.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_the_site_s_own_variables_reach_jobs(new_site):
    site = new_site('environment = { PATH = "/opt/bin:/bin", SITE = "lab" }')
    assert (
        site.run(sh("echo $PATH $SITE", "(environment=(SITE mine))")).out == "/opt/bin:/bin mine\n"
    )


def test_jobs_and_contacts_survive_a_stop_of_the_site(new_site):
    site, started, go = new_site(), Pipe("started"), Pipe("go")
    job = site.submit(sh("echo before; echo >started; read x <go; echo after; exit 6", KEPT))
    started.receive()
    processes = [site.gatekeeper(), *site.managers()]
    assert site.stop() == 0
    eventually(
        lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    )
    go.send()
    site.start()
    status = wait_for_end(job)
    assert (status.state, status.exit_code, output_of(job)) == (State.DONE, 6, "before\nafter\n")


def test_a_waiting_client_continues_after_a_gatekeeper_crash(new_site):
    site, go = new_site(), Pipe("go")
    script = f"echo one; read x <{go.path}; echo two; exit 3"
    with site.spawn("gramway", "run", "/bin/sh", "-c", script) as client:
        assert client.stdout.readline() == "one\n"
        site.gatekeeper().kill()
        go.send()
        assert client.stdout.read() == "two\n"
    assert client.returncode == 3
