"""The public Python interface."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

import gramway
from clients.transport.relay import Relay
from gram.errors import Code
from support.fakes import executable
from support.gram import refusal
from support.processes import Pipe, eventually
from support.rsl import sh


def test_keyword_arguments_are_literal_text_and_override_the_rsl(client):
    special = ['"', "$(HOME)", "a b)(count=2", ""]
    job = client.submit(
        "&(executable=/bin/false)",
        executable=Path("/bin/sh"),
        arguments=["-c", 'printf "[%s]" "$A" "$@"; echo oops >&2; exit 4', "sh", *special],
        environment={"A": 1.5},
    )
    assert (job.wait().state, job.last_status.exit_code) == (gramway.State.DONE, 4)
    assert job.output().decode() == "".join(f"[{word}]" for word in [1.5, *special])
    assert job.output("stderr", offset=1) == b"ops\n"
    with pytest.raises(TypeError, match="cannot hold"):
        client.submit(executable=object())


@pytest.mark.parametrize("description", [["/bin/echo", "hello"], Path("job.rsl"), b"&(count=1)"])
def test_a_description_of_the_wrong_type_is_refused_with_the_cure(client, description):
    with pytest.raises(TypeError, match="give RSL as a string"):
        client.submit(description)


def test_as_finished_yields_jobs_in_the_order_in_which_they_end(client):
    pipes = [Pipe(name) for name in "ab"]
    first, unparsable, refused, second = client.submit_many(
        [sh("cat a"), "&(", "&(cuont=1)", sh("cat b")]
    )
    assert unparsable.code == 48
    assert isinstance(refused, gramway.Error)
    assert 'did you mean "count"' in str(refused)
    with pytest.raises(TimeoutError):
        next(gramway.as_finished([first, second], timeout=0.1))
    with pytest.raises(TimeoutError):
        first.wait(0)
    finished = gramway.as_finished([first, refused, second])
    for pipe, job in zip(pipes[::-1], [second, first], strict=True):
        pipe.send()
        assert next(finished) is job
    assert refusal(next, finished)[0] == 1


def test_one_connection_is_reused_for_many_jobs(new_site):
    site = new_site()

    def peers():
        return {
            connection.raddr
            for connection in site.gatekeeper().net_connections("tcp")
            if connection.raddr
        }

    with site.connect() as client:
        (before,) = peers()
        assert [client.submit(sh(f"exit {n}")).wait().exit_code for n in range(3)] == [0, 1, 2]
        assert peers() == {before}


def test_closing_a_site_closes_all_its_connections(new_site):
    site = new_site()
    Path("input").touch()
    for _ in range(10):
        with site.connect() as client:  # It closes while its relay is still connecting.
            refusal(client.submit, stdin=gramway.local("input"))
    connections = site.gatekeeper().net_connections
    eventually(lambda: not any(connection.raddr for connection in connections("tcp")), 10)


def test_several_threads_can_share_a_site(client):
    def echo(number):
        (job := client.submit(executable="/bin/echo", arguments=number)).wait()
        return int(job.output())

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(echo, range(12))) == list(range(12))


def test_a_job_can_be_prioritized_held_released_suspended_resumed_and_cleaned(client):
    go = Pipe("go")
    job = client.submit(sh("echo; cat go"), hold_state="start")
    job.set_priority(3)
    job.release()
    next(job.follow())
    assert (job.suspend().state, job.resume().state) == ("SUSPENDED", "ACTIVE")
    job.hold("stage-out")
    go.send()
    next(
        event
        for event in client.events(0)
        if event.id == job.id and event.held_before == "stage-out"
    )
    job.release()
    assert job.wait().exit_code == 0
    job.clean()
    assert refusal(job.output)[0] != 0
    assert client.job(job.contact) == client.job(job.id[:9]) == job


def test_wait_and_submit_continue_after_a_crash_of_the_site(new_site):
    site, go = new_site(), Pipe("go")
    client = site.connect()
    job = client.submit(sh("read x <go; exit 2"))
    with ThreadPoolExecutor() as pool:
        waits = pool.submit(job.wait), pool.submit(list, gramway.as_finished([client.job(job.id)]))
        site.kill()
        site.start()
        go.send()
        assert waits[0].result().exit_code == waits[1].result()[0].last_status.exit_code == 2
    assert client.submit(sh("exit 3")).wait().exit_code == 3


def test_a_wait_times_out_while_the_site_is_down(new_site):
    site = new_site()
    job = site.connect().submit(sh("true"), hold_state="start")
    site.kill()
    with pytest.raises(TimeoutError, match="last seen as") as caught:
        job.wait(0.3)
    assert isinstance(caught.value.__cause__, gramway.Error)


def test_waits_time_out_while_the_site_does_not_reply(new_site, monkeypatch):
    for limit in (
        "clients.transport.https_client.REPLY_SECONDS",
        "clients.transport.https_client.CONNECT_SECONDS",
    ):
        monkeypatch.setattr(limit, 3600)  # Only the caller's time-out can end the waits.
    site = new_site()
    job = site.connect().submit(sh("true"), hold_state="start")
    (gatekeeper := site.gatekeeper()).suspend()
    try:
        for _connection in ("kept", "new"):
            with pytest.raises(TimeoutError, match="last seen as"):
                job.wait(0.1)
        with pytest.raises(TimeoutError):
            next(gramway.as_finished([job], 0.1))
    finally:
        gatekeeper.resume()
    job.release()
    assert job.wait().exit_code == 0


def test_as_finished_with_a_zero_time_out_still_yields_the_jobs_that_have_ended(client):
    held, ended = (client.submit(sh("true"), hold_state="start") for _ in range(2))
    (same_job := client.job(ended.contact)).release()
    same_job.wait()
    finished = gramway.as_finished([held, ended], 0)
    assert (next(finished), ended.last_status.exit_code) == (ended, 0)
    with pytest.raises(TimeoutError, match="1 job"):
        next(finished)
    held.cancel()


def test_a_wait_requests_only_the_remaining_time_after_the_site_is_reachable_again(
    client, monkeypatch
):
    job = client.submit(sh("true"), hold_state="start")
    sleeps, requested = [], []
    clock = SimpleNamespace(monotonic=lambda: sum(sleeps), sleep=sleeps.append)

    def get(_deadline, _api, _path, query):
        if clock.monotonic() < 20:
            raise gramway.Error(Code.CANNOT_CONNECT, "refused")
        requested.append(query["seconds"])
        clock.sleep(query["seconds"])
        return job._job.fields

    for module in ("gramway._job", "common.retry", "clients.jobs.handle", "clients.jobs.https_job"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr("clients.jobs.https_job.get_by_deadline", get)
    with pytest.raises(TimeoutError):
        job.wait(30)
    assert requested
    assert clock.monotonic() == pytest.approx(30, abs=0.01)
    job.cancel()


def test_each_failure_is_an_error_with_a_code_or_a_hint(site, client, monkeypatch):
    monkeypatch.delenv("GRAMWAY_SITE", raising=False)
    assert "GRAMWAY_SITE" in refusal(gramway.connect)[1]
    assert "grid-proxy-init" in refusal(gramway.connect, site.address, proxy="absent")[1]
    assert refusal(client.submit, "&(executable=")[0] == 48
    assert refusal(client.submit, executable=gramway.local("absent"))[0] == 43
    assert refusal(client.submit, executable="/bin/true", service="nope")[0] == 93
    assert client.submit(executable="/nope").wait().error_code == 5


def test_jobs_wait_for_a_client_s_relay_that_is_slow_to_connect(client, monkeypatch):
    offer = Relay._offer
    monkeypatch.setattr(Relay, "_offer", lambda self: (time.sleep(3), offer(self)))
    executable(Path("work"), "exit 5")
    jobs = client.submit_many([f"&(executable=$(GLOBUSRUN_GASS_URL){Path.cwd()}/work)"] * 5)
    assert [job.wait().exit_code for job in jobs] == [5] * 5
