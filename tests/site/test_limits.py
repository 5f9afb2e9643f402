"""A site's limits on requests, connections and managers, and the slots of fork."""

import resource
import socket
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from clients.transport import gram_client
from clients.transport.retry import with_retries
from gatekeeper.ca import users as site_users
from gram.states import Signal, State
from support.gram import output_of, refusal, with_proxy
from support.processes import Pipe, eventually
from support.rsl import KEPT, sh


def test_a_request_over_a_size_or_count_limit_is_refused(new_site):
    site = new_site(
        "max_request_bytes = 5000\nmax_expanded_bytes = 9000\nmax_rsl_depth = 5\n"
        "max_count = 3\nmax_chain_length = 3\nmax_jobs = 2"
    )
    for relations, code, expected in [
        (f"(queue={'x' * 5000})", 2, "longer than 5,000 bytes"),
        (f"(rsl_substitution=(A {'x' * 3000}))(queue=$(A)$(A))", 2, "longer than 9,000 bytes"),
        (f"(rsl_substitution=(A {'x' * 3000}))(queue={'$(A)' * 4})", 48, "more than 9,000 bytes"),
        ("(&(&(&(&(&(count=1))))))", 48, "more than 5 deep"),
        ("(count=4)", 51, "max_count of 3"),
    ]:
        refused = refusal(site.submit, sh("true", relations))
        assert (refused[0], expected in refused[1]) == (code, True), refused
    deep = with_proxy(with_proxy(site.user()))
    assert "more than 3 certificates" in refusal(gram_client.ping, deep, site.contact)[1]

    site_users.add_user(site.settings, "bob")
    waiting = [site.submit(sh("true", "(hold_state=start)")) for _ in range(2)]
    assert "max_jobs" in refusal(site.submit, sh("true"))[1]
    assert site.finish(sh("true"), user=site.user("bob")).state is State.DONE
    waiting[0].cancel()
    assert site.finish(sh("true", "(count=3)")).state is State.DONE


def test_slow_handshakes_and_requests_time_out(new_site):
    site = new_site("handshake_seconds = 2\nrequest_seconds = 0.2")
    with socket.create_connection(("localhost", site.contact.port)) as idle:
        calling = gram_client.gatekeeper_connection(site.user(), site.contact)
        with calling as channel, pytest.raises(ConnectionResetError):
            channel.receive()
        with pytest.raises(ConnectionResetError):
            idle.recv(1)


@pytest.mark.parametrize(
    ("capacity", "still_open"), [(2000, range(1000, 1020)), (50, range(40, 51))]
)
def test_a_thousand_idle_connections_do_not_block_users(new_site, capacity, still_open):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit < 4096:
        pytest.skip("needs a limit of 4096 open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
    # The time-out is long, so the site must serve users while the idle connections are open.
    site = new_site(f"max_unauthenticated = {capacity}\nhandshake_seconds = 9999")
    site_users.add_user(site.settings, "bob")
    users = [site.user(), site.user("bob")]
    jobs = [site.run(sh("true"), user).job for user in users]
    ports = [site.contact.port, *(job.contact.port for job in jobs)]
    with ExitStack() as idle:
        for number in range(1000):
            connection = idle.enter_context(
                socket.create_connection(("127.0.0.1", ports[number % 3]))
            )
            with suppress(ConnectionError):  # The site may have closed it to make room.
                connection.send(b"\x16\x03"[: number % 3])
        # Retry: until every port's backlog is accepted, a user's connection may not be the
        # newest one, so the site may close it.
        for job in jobs:
            with_retries(job.status)
            with_retries(partial(site.submit, sh("true"), job.user))
        for user in users:
            result = site.run(sh("echo served"), user)
            assert (result.out, result.job.status().state) == ("served\n", State.DONE)
        gatekeeper_process = site.gatekeeper()
        eventually(
            lambda: (
                sum(c.status == "ESTABLISHED" for c in gatekeeper_process.net_connections())
                in still_open
            )
        )


def test_slots_are_assigned_by_fair_share_and_then_by_priority(new_site):
    site, go = new_site("fork_slots = 1"), Pipe("go")
    site_users.add_user(site.settings, "bob")
    ada, bob = site.user(), site.user("bob")
    blocker = site.submit(sh("read x <go"), ada)
    eventually(lambda: blocker.status().state is State.ACTIVE)
    requests = [
        ("a1", ada, 0),
        ("a2", ada, 0),
        ("a3", ada, 5),
        ("a4", ada, 0),
        ("b1", bob, -9),
        ("b2", bob, -9),
        ("x", bob, 0),
    ]
    jobs = {
        name: site.submit(sh(f"echo {name} >>order", f"(priority={priority})"), user)
        for name, user, priority in requests
    }
    for job in jobs.values():
        eventually(lambda job=job: "slots" in job.status().reason)
    assert jobs["a4"].signal(Signal.PRIORITY, "7").state is State.PENDING
    jobs["x"].cancel()
    eventually(lambda: not site.managers())
    site.kill()  # The queue survives, because it is in the store.
    site.start()
    assert not Path("order").exists()
    go.send()
    for job in jobs.values():
        wait_for_end(job)
    assert Path("order").read_text().split() == ["b1", "a4", "b2", "a3", "a1", "a2"]


def test_a_free_slot_goes_to_the_user_with_the_fewest_running_jobs(new_site):
    site, gates = new_site("fork_slots = 3"), [Pipe(f"go{n}") for n in range(3)]
    site_users.add_user(site.settings, "bob")
    ada, bob = site.user(), site.user("bob")
    for gate, user in zip(gates, [ada, ada, bob], strict=True):
        job = site.submit(sh(f"read x <{gate.path}"), user)
        eventually(lambda job=job: job.status().state is State.ACTIVE)
    late = [
        site.submit(sh(f"echo {name} >>order"), user) for name, user in [("ada", ada), ("bob", bob)]
    ]
    eventually(lambda: all("slots" in job.status().reason for job in late))
    gates[2].send()  # Bob got the last slot, but now has no running job.
    wait_for_end(late[0])
    assert Path("order").read_text().split() == ["bob", "ada"]
    gates[0].send(), gates[1].send()


def test_streaming_jobs_cannot_take_all_the_managers(new_site):
    site, go = new_site("max_managers = 2"), Pipe("go")
    line = ["gramway", "run", "/bin/sh", "-c", f"echo live; read x <{go.path}"]
    with site.spawn(*line) as streamer:
        assert streamer.stdout.readline() == "live\n"
        kept = site.submit(sh("echo kept", KEPT))
        assert site.run(sh("sleep 0.5; echo at the end")).out == "at the end\n"
        assert "max_managers" in refusal(output_of, kept)[1]
        go.send()
    eventually(lambda: not site.managers())
    assert output_of(kept) == "kept\n"


def test_a_cancel_works_while_all_managers_are_busy_with_transfers(new_site):
    site = new_site("max_managers = 2")
    running = site.submit(sh("exec sleep 100"))
    eventually(lambda: running.status().state is State.ACTIVE and not site.managers())
    Pipe("never")
    stalled = [
        site.submit(sh("true", f"(file_stage_in=(file:{Path.cwd()}/never x{n}))")) for n in range(2)
    ]
    eventually(lambda: all(job.status().state is State.STAGE_IN for job in stalled))
    assert [job.cancel().failure_code for job in (running, *stalled)] == [8, 8, 8]
