"""Multi-requests on loopback: the commands, the library, the runtime and the site."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import pytest

import gramway
from adapters.processes import of_job
from clients.coallocation.lease import SubjobLease
from clients.jobs.handle import wait_for_end
from clients.jobs.https_job import HttpsJob
from clients.jobs.site_session import NewJob
from duroc.request import split
from gram.errors import Code
from gram.states import Signal, State
from gram.subjob import World
from rsl.parser import parse
from support.gram import refusal, states_of
from support.processes import Pipe, eventually, run
from support.rsl import q

NOWHERE = "localhost:1"


def script(text):
    return f"(executable=/bin/sh)(arguments=-c {q(text)})"


def multi(*subjobs, outside=""):
    return f"&(directory={q(Path.cwd())}){outside}(+{''.join(f'(&{each})' for each in subjobs)})"


def run_file(site, rsl, *flags, command="run"):
    Path("multi.rsl").write_text(rsl)
    return site.gramway(command, *flags, "-f", "multi.rsl")


@pytest.fixture
def coallocate(site):
    def start(rsl, **outside):
        files = {
            "proxy": site.environment()["X509_USER_PROXY"],
            "trust": site.settings.trust_folder,
        }
        return gramway.coallocate(rsl, site=site.address, **files, **outside)

    return start


# Commands


def test_each_process_knows_its_place_and_output_is_labelled(site):
    names = (
        "GLOBUS_DUROC_SUBJOB_INDEX GRAMWAY_RANK GRAMWAY_SIZE GRAMWAY_WORLD_RANK GRAMWAY_WORLD_SIZE"
    )
    tell = script("echo $" + names.replace(" ", " $") + " $GRAMWAY_WORLD_HOSTS")
    subjobs = ["(label=a)(count=2)", "(label=b)(count=2)(subjobCommsType=independent)", "(label=c)"]
    subjobs += [
        "(label=d)(count=2)(gramMyjob=independent)",
        "(label=e)(subjobStartType=no-barrier)",
    ]
    done = run_file(site, multi(*subjobs, outside=tell), "--prefix")
    assert sorted(done.stdout.replace(os.uname().nodename, "H").splitlines()) == [
        *("a: 0 0 2 0 3 H", "a: 0 1 2 1 3 H", "b: 1 0 2 0 2 H", "b: 1 1 2 1 2 H", "c: 2 0 1 2 3 H"),
        *("d: 3 0 2 0 1", "d: 3 1 2 0 1", "e: 4 0 1 0 1"),
    ]
    assert (done.stderr, done.returncode) == ("", 0)


def test_globus_job_run_s_clauses(site):
    Path("mine").write_text('#!/bin/sh\nprintf "%s " $RUN "$@"; exit 3')
    words = ["-prefix", "-env", "RUN=7", "-args", "in.dat", "-:", site.address, "-s", "mine"]
    words += ["-:", site.address, "-np", "2", "/bin/echo", "-:", "-:", "own"]
    done = site.command("globus-job-run", *words)
    assert sorted(done.stdout.splitlines()) == ["subjob 0: 7 in.dat ", *["subjob 1: -: own"] * 2]
    assert (done.stderr, done.returncode) == ("subjob 0: exited with 3\n", 3)
    assert site.command("globus-job-run", "-dryrun", *words).stderr == "Dryrun successful\n"
    assert len(split(parse(site.command("globus-job-run", "-dumprsl", *words).stdout)).subjobs) == 2
    for line, cure in [("-: h", "after each -:"), ("h /bin/true -: h /bin/true", "the first too")]:
        assert cure in run("globus-job-run", *line.split()).stderr


def test_batch_mode_returns_after_the_release_and_says_that_nobody_relays(site):
    go = [Pipe(name) for name in "ab"]
    wait = script('read x <$GRAMWAY_SUBJOB_LABEL; "$GRAMWAY_PEER" barrier')
    contacts = run_file(
        site, multi("(label=a)", "(label=b)", outside=wait + "(lease=1)"), command="submit"
    )
    with pytest.raises(subprocess.TimeoutExpired):  # so the leases are over
        site.gramway("wait", *contacts.stdout.split(), timeout=1.5)
    for pipe, contact in zip(go, contacts.stdout.split(), strict=True):
        pipe.tell()
        assert site.gramway("wait", contact).returncode == 1
        assert "no co-allocator is running" in site.gramway("logs", contact).stderr
        eventually(
            lambda c=contact: not (site.settings.jobs_folder / c.split("/")[-2] / "proxy").exists()
        )


def test_alternatives_are_tried_in_turn_and_a_loose_subjob_may_fail(site):
    nowhere, fork = (f"(resourceManagerContact={each})" for each in (NOWHERE, "/jobmanager-fork"))
    places = f"(|{nowhere}(executable=/absent){fork})"
    loose = "(label=spare)(subjobStartType=loose-barrier)(executable=/absent)"
    done = run_file(
        site, multi(places, loose, outside=script("echo $GRAMWAY_WORLD_SIZE")), "--json"
    )
    assert (done.stdout, done.returncode) == ("1\n", 0)
    assert "spare: failed, because the executable /absent" in done.stderr
    assert done.stderr.count("subjob 0: trying its next alternative, because") == 2
    assert [each["state"] for each in json.loads(done.stderr.splitlines()[-1])] == [
        "DONE",
        "FAILED",
    ]


def test_nothing_is_committed_until_every_required_subjob_is_accepted(site, coallocate):
    early = f"(label=early)(subjobStartType=no-barrier){script('touch ran')}"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        slow = f"(resourceManagerContact=localhost:{silent.getsockname()[1]})(executable=a)"
        with coallocate(multi(early, slow)) as it:
            eventually(lambda: it.subjobs["early"].contact)
            with pytest.raises(TimeoutError):
                it.job("early").wait(timeout=0.5)
            silent.close()
    done = run_file(
        site, multi(early, f"(label=far)(resourceManagerContact={NOWHERE})(executable=a)")
    )
    assert (done.returncode, os.listdir()) == (12, ["multi.rsl"])
    assert "the request failed, because far failed: nothing listens" in done.stderr


def test_a_strict_subjob_s_failure_cancels_the_rest_but_its_exit_code_does_not(site):
    done = run_file(site, multi(script("sleep 99") + "(max_wall_time=0.02)", script("sleep 99")))
    assert (done.returncode, "subjob 1: failed, because it was cancelled" in done.stderr) == (
        9,
        True,
    )
    last = script('"$GRAMWAY_PEER" receive 0; echo $?; exit 5')
    done = run_file(site, multi(script("exit 4"), last))
    assert (done.returncode, done.stdout, "rank 0 has ended without" in done.stderr) == (
        4,
        "1\n",
        True,
    )


def test_faults_are_shown_at_their_place(site):
    done = run_file(site, "+(&(executable=/bin/true))\n (&(executable=/bin/true)(cuont=2))")
    assert 'multi.rsl:2:27: subjob 1: unknown attribute "cuont"' in done.stderr
    assert "put those settings in the file" in run_file(site, multi("(a=b)"), "-n", "2").stderr
    assert '"barrier_timeout"?' in run_file(site, multi("(barier_timeout=1)")).stderr
    assert "belongs in a multi-request" in run_file(site, "&(label=a)").stderr
    assert "names no site" in site.command("globusrun", "+(&(executable=/bin/true))").stderr


def test_closing_the_pipe_of_the_steps_cancels_it(site):
    rsl = multi("(label=a)", "(label=b)(hold_state=start)", outside=script("touch ran"))
    reader, writer = os.pipe()
    os.close(reader)
    words = ["globusrun", "-r", site.address, rsl]
    done = subprocess.run(words, env=site.environment(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, b"Traceback" in done.stderr, os.listdir()) == (8, False, [])
    assert b"nobody was reading its output" in done.stderr


def test_a_cancel_that_a_site_does_not_answer_is_named(new_site):
    site, pipe = new_site(), Pipe("go")
    rsl = multi("(label=a)", outside=script("read x <go"))
    client = site.spawn("globusrun", "-r", site.address, rsl, stderr=subprocess.PIPE)
    assert "a: RELEASED\n" in iter(client.stdout.readline, "")
    site.kill(), client.send_signal(signal.SIGINT)
    assert client.stderr.readline().startswith("a: still cancelling https://")
    client.send_signal(signal.SIGINT), client.communicate(), pipe.tell(), site.start()
    assert client.returncode == 130


def test_a_common_start_time_holds_on_fork_too(site):
    moment = int(time.time()) + 3
    start = f"(start_time={datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ})"
    done = run_file(site, multi("(count=1)", "(count=1)", outside=start + script("date +%s")))
    assert [int(each) >= moment for each in done.stdout.split()] == [True, True], done.stderr


# The library


def test_a_request_is_changed_while_it_waits(coallocate):
    tell = script(
        "echo $GLOBUS_DUROC_SUBJOB_INDEX $GRAMWAY_WORLD_RANK; touch $GRAMWAY_SUBJOB_LABEL"
    )
    with coallocate(
        multi("(label=a)", "(label=b)", "(label=slow)(hold_state=start)", outside=tell)
    ) as it:
        eventually(lambda: it.subjobs["a"].state == it.subjobs["b"].state == "CHECKED_IN")
        assert not it.ready(timeout=0.1)
        dropped = [it.job("a"), it.job("slow")]
        assert "waiting at its barrier" in dropped[0].status().reason
        it.remove("a"), it.replace("slow", {"count": 1}), it.add("&(label=new)")
        assert "already" in refusal(it.add, {"label": "b"})[1]
        assert 'did you mean "slow"' in refusal(it.remove, "slaw")[1]
        assert (it.ready(), os.listdir()) == (True, [])
        assert it.wait() == 0
        assert {label: it.job(label).output() for label in it.subjobs} == {
            "b": b"1 0\n",
            "slow": b"2 1\n",
            "new": b"3 2\n",
        }
        assert [job.wait().error_code for job in dropped] == [8, 8]
        assert "too late" in refusal(it.remove, "b")[1]
    assert sorted(os.listdir()) == ["b", "new", "slow"]


def test_leaving_before_the_release_cancels(coallocate, client):
    with coallocate([{"executable": "/bin/touch", "arguments": Path("ran").absolute()}] * 2) as it:
        assert it.ready()
    assert [client.job(each.contact).status().error_code for each in it.subjobs.values()] == [8, 8]
    assert not os.listdir()


def test_keywords_stand_outside_the_list(coallocate):
    with coallocate([{"hold_state": "start"}], executable="/bin/true", barrier_timeout=0.005) as it:
        assert it.wait() == 111
    assert "a list of subjobs" in refusal(coallocate, {"executable": "/bin/true"})[1]


def test_a_loose_subjob_that_is_late_starts_by_itself(coallocate):
    late = "(label=late)(subjobStartType=loose-barrier)(hold_state=start)"
    outside = script("echo $GRAMWAY_WORLD_SIZE") + "(loose_timeout=0.005)"
    with coallocate(multi("(label=a)(count=2)", late, outside=outside)) as it:
        it.release()
        assert (it.job("a").wait().exit_code, it.subjobs["late"].state) == (0, "PENDING")
        it.job("late").release()
        assert (it.wait(), it.job("a").output(), it.job("late").output()) == (0, b"2\n2\n", b"1\n")


@pytest.mark.parametrize("count", [1, 2])
def test_a_process_that_is_killed_at_the_barrier_fails_the_request(site, coallocate, count):
    with coallocate(
        multi(f"(label=a)(count={count})", "(label=b)", outside=script("touch ran"))
    ) as it:
        assert it.ready()
        folder = site.settings.jobs_folder / it.job("a").id
        top = next(each for each in of_job(int(folder.name)) if os.getsid(each.pid) == each.pid)
        waiting = (e for e in top.children(recursive=True) if os.path.exists(f"/proc/{e.pid}/fd/7"))
        next(each for each in waiting if each.name() == "sh" and not each.children()).kill()
        eventually(lambda: it.subjobs["a"].state == "FAILED")
        assert (it.wait(), "killed at its barrier" in it.subjobs["a"].reason) == (9, True)
    assert not os.listdir()


def test_a_slow_answer_to_the_release_neither_repeats_a_program_nor_hides_its_end(
    coallocate, monkeypatch
):
    let_go, ended = HttpsJob.release_barrier, threading.Event()
    monkeypatch.setattr(
        HttpsJob, "release_barrier", lambda *given: (let_go(*given), ended.wait())[0]
    )
    twice = "(|(project=x)(project=y))"
    loose = f"(subjobStartType=loose-barrier){twice}(file_stage_out=(absent file:/none))"
    with coallocate(multi(loose + script("echo >>ran"), script("true"))) as it:
        assert (it.wait(), Path("ran").read_text()) == (155, "\n")
    ended.set()


def test_the_roll_is_called_again_after_a_change_and_keeps_to_a_time_out(coallocate, monkeypatch):
    hail, hailed, answer = SubjobLease.check, [], threading.Event()
    monkeypatch.setattr(
        SubjobLease, "check", lambda it: (hailed.append(it), answer.wait(), hail(it))[2]
    )
    with coallocate(multi("(label=a)", outside=script("touch ran"))) as it:
        assert it.ready()
        with pytest.raises(TimeoutError):
            it.wait(timeout=0.1)
        (releasing := threading.Thread(target=it.release)).start()
        eventually(lambda: len(it._group._condition._waiters) == 2)  # it, and the overseer
        it.add({"label": "b"}), answer.set(), releasing.join()
        assert (it.wait(), sorted(Counter(hailed).values())) == (0, [1, 2])


def test_a_failure_is_told_in_time_though_a_cancel_is_slow(coallocate, monkeypatch):
    cancel, answer = HttpsJob.signal, threading.Event()

    def slowly(job, signal, *more):
        return (signal is Signal.CANCEL and answer.wait(), cancel(job, signal, *more))[1]

    with coallocate(multi("(label=a)", "(label=b)", outside=script("true"))) as it:
        assert it.ready()
        monkeypatch.setattr(HttpsJob, "signal", slowly)
        monkeypatch.setattr("clients.coallocation.lease._BRIEF_SECONDS", 3600)
        cancel(it.job("a")._job, Signal.CANCEL)
        eventually(lambda: it.subjobs["a"].state == "FAILED")
        assert refusal(it.ready, 0.1)[0] == Code.USER_CANCELLED
        assert not it._group.await_end(0)
        answer.set()


def test_a_subjob_whose_output_cannot_be_written_is_cancelled(site, client):
    rsl = multi("(label=a)", outside=script("echo $GLOBUS_GRAM_JOB_CONTACT >job; echo; sleep 99"))
    done = site.command("sh", "-c", 'globusrun -o -r "$0" "$1" >/dev/full', site.address, rsl)
    assert "the job's output cannot be written" in done.stderr
    assert client.job(Path("job").read_text().strip()).wait(timeout=20).error_code == 8


def test_a_release_that_overtakes_the_commit_is_one(client):
    request = NewJob.of(parse("&(executable=/bin/true)(two_phase=9)(lease=9)"), "jobmanager")
    job = client._sender.session.submit(request)
    job.release_barrier(World({}, is_relayed=False))
    assert wait_for_end(job).state is State.DONE
    assert "65,536" in refusal(job.release_barrier, World({0: "a*70000"}, is_relayed=False))[1]


def test_a_site_that_says_nothing_does_not_outlast_the_time_out(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f"(resourceManagerContact=localhost:{silent.getsockname()[1]})"
        rsl = multi(place, outside="(executable=a)(barrier_timeout=0.005)")
        assert site.command("globusrun", rsl, timeout=25).returncode == 111


# The runtime

TALK = """
from gramway import Error, peers
me, odd = peers.rank(), "'$x' * \\\\n 数 "
assert peers.exchange(f"{odd}{me}") == [f"{odd}{rank}" for rank in range(3)]
for number in range(3):
    peers.send((me + 1) % 3, f"{me} {number}")
assert [peers.receive((me - 1) % 3) for _ in range(3)] == [f"{(me - 1) % 3} {n}" for n in range(3)]
for fault in [(3, ""), (0, "\\0"), (0, "a\\nb"), (0, "x" * 4097)]:
    try: peers.send(*fault)
    except Error: continue
    raise SystemExit("taken")
try: peers.receive(me, timeout=0)
except TimeoutError: peers.barrier(); print(len(peers.hosts()))
"""
TALKING = f"(executable={sys.executable})(arguments=-c {q(TALK)})"


def test_processes_exchange_messages(site):
    assert run_file(site, multi("(count=2)", "(count=1)", outside=TALKING)).stdout == "3\n" * 3
    assert run_file(site, f"&{TALKING}(count=3)").stdout == "0\n" * 3


def test_a_last_message_comes_before_the_word_that_its_sender_has_gone(new_site):
    site = new_site("max_managers = 4")  # too few for a manager to stay for each
    sender = script('for to in 1 2 3; do "$GRAMWAY_PEER" send $to $to; done')
    done = run_file(site, multi(sender, *[script('"$GRAMWAY_PEER" receive 0')] * 3))
    assert (sorted(done.stdout.split()), done.stderr) == (["1", "2", "3"], "")


# At the gatekeeper


def test_one_site_co_allocates_under_one_contact_through_a_restart(new_site):
    site = new_site()
    second = f"(label=b)(resourceManagerContact={site.address}/jobmanager-fork)(hold_state=start)"
    rsl = multi("(label=a)(count=2)", second, outside=TALKING)
    contact = run_file(site, rsl, "-r", site.address, command="submit").stdout.strip()
    with site.connect() as client:
        subjobs = client.job(contact).subjobs()
        eventually(lambda: "at its barrier" in (subjobs["a"].status().reason or ""))
        assert "name one of those" in refusal(client.job(contact).suspend)[1]
        site.kill(), site.start()
        assert (subjobs["a"].output(), client.job(contact).status().state) == (b"", "PENDING")
        subjobs["b"].release()
        assert site.gramway("wait", contact).returncode == 0
        assert site.gramway("logs", contact).stdout == "3\n" * 3
        assert site.command("globus-job-get-output", contact).stdout == "3\n" * 3
        eventually(lambda: not list(site.settings.jobs_folder.glob("*/proxy")))
        client.job(contact).clean()
        assert not os.listdir(site.settings.jobs_folder)


@pytest.mark.parametrize(
    ("second", "outside", "state", "code"),
    [
        (script("exit 6"), "", State.DONE, 6),
        ("(executable=/absent)", "", State.FAILED, 5),
        ("(executable=/absent)(subjobStartType=loose-barrier)", "", State.DONE, 0),
        ("(hold_state=start)", "(barrier_timeout=0.01)", State.FAILED, 111),
        ("(count=1)", "(two_phase=1)", State.FAILED, 111),
    ],
)
def test_its_outcome_is_that_of_its_subjobs_over_gram_too(
    site, client, second, outside, state, code
):
    job = site.submit(multi("(label=a)", second, outside=script("touch ran") + outside))
    status = wait_for_end(job)
    assert (status.state, status.failure_code or status.exit_code) == (state, code)
    assert Path("ran").exists() == (state is State.DONE)
    assert all(
        each.last_status.has_ended for each in client.job(str(job.contact)).subjobs().values()
    )
    assert state is State.FAILED or states_of(job)[1:] == [
        "STAGE_IN",
        "PENDING",
        "ACTIVE",
        "STAGE_OUT",
        "DONE",
    ]


def test_a_commit_starts_it_and_a_cancel_ends_all_of_it(site, client):
    pipes = [Pipe(name) for name in "ab"]
    wait = script("echo >$GRAMWAY_SUBJOB_LABEL; sleep 99") + "(two_phase=60)"
    job = site.submit(multi("(label=a)", "(label=b)", outside=wait))
    job.signal(Signal.COMMIT_REQUEST, "commit")
    pipes[0].hear(), pipes[1].hear()
    assert job.cancel().state is State.FAILED
    assert [
        each.last_status.error_code for each in client.job(str(job.contact)).subjobs().values()
    ] == [8, 8]


def test_a_site_refuses_the_whole_if_it_cannot_take_a_part(site, client):
    before, true = len(list(client.jobs())), "(executable=/bin/true)"
    for other, words in [
        (f"(resourceManagerContact={NOWHERE})", "is not this site"),
        (f"(resourceManagerContact=127.0.0.9:{site.contact.port})", "is not this site"),
        ("(resourceManagerContact=/absent)", "subjob 1: the site has no service"),
        ("(count=0)", "subjob 1: count is 0"),
    ]:
        assert words in refusal(client.submit, multi("(count=1)", other, outside=true))[1]
    assert (
        "dry run" in refusal(client.submit, multi("(count=1)", outside=true + "(dry_run=yes)"))[1]
    )
    assert len(list(client.jobs())) == before


@pytest.mark.parametrize("event", ["queued", "started"])
def test_subjobs_end_although_an_admin_abandons_their_request_in_the_middle_of_a_step(
    new_site, event
):
    site, never = new_site("cancel_grace_seconds = 1", sabotage=True), Pipe("never")
    site.plan.write_text(json.dumps({"abandon_before": event}))
    with site.connect() as client:
        job = client.submit("+" + f"(&{script(f'read _ <{never.path}')})" * 2)
        assert [each.wait(30).error_code for each in job.subjobs().values()] == [9, 9]
    eventually(lambda: not list(site.settings.jobs_folder.iterdir()))
