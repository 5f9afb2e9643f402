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
from clients.jobs.requests import for_one_site
from clients.jobs.site_session import NewJob
from clients.jobs.submission import JobPlan, Submission, Until
from duroc.request import split
from gram.errors import Code
from gram.states import Signal, State
from gram.subjob import World
from rsl.parser import parse
from support.gram import refusal, states_of
from support.processes import Pipe, eventually, run
from support.rsl import q

CLOSED_PORT = "localhost:1"


def script(text):
    return f"(executable=/bin/sh)(arguments=-c {q(text)})"


def multi(*subjobs, outside=""):
    return (
        f"&(directory={q(Path.cwd())}){outside}(+{''.join(f'(&{subjob})' for subjob in subjobs)})"
    )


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


def test_each_process_gets_its_ranks_and_output_lines_are_labelled(site):
    names = (
        "GLOBUS_DUROC_SUBJOB_INDEX GRAMWAY_RANK GRAMWAY_SIZE GRAMWAY_WORLD_RANK GRAMWAY_WORLD_SIZE"
    )
    print_ranks = script("echo $" + names.replace(" ", " $") + " $GRAMWAY_WORLD_HOSTS")
    subjobs = ["(label=a)(count=2)", "(label=b)(count=2)(subjobCommsType=independent)", "(label=c)"]
    subjobs += [
        "(label=d)(count=2)(gramMyjob=independent)",
        "(label=e)(subjobStartType=no-barrier)",
    ]
    done = run_file(site, multi(*subjobs, outside=print_ranks), "--prefix")
    assert sorted(done.stdout.replace(os.uname().nodename, "H").splitlines()) == [
        *("a: 0 0 2 0 3 H", "a: 0 1 2 1 3 H", "b: 1 0 2 0 2 H", "b: 1 1 2 1 2 H", "c: 2 0 1 2 3 H"),
        *("d: 3 0 2 0 1", "d: 3 1 2 0 1", "e: 4 0 1 0 1"),
    ]
    assert (done.stderr, done.returncode) == ("", 0)


def test_globus_job_run_makes_a_subjob_of_each_clause(site):
    Path("mine").write_text('#!/bin/sh\nprintf "%s " $RUN "$@"; exit 3')
    arguments = ["-prefix", "-env", "RUN=7", "-args", "in.dat", "-:", site.address, "-s", "mine"]
    arguments += ["-:", site.address, "-np", "2", "/bin/echo", "-:", "-:", "own"]
    done = site.command("globus-job-run", *arguments)
    assert sorted(done.stdout.splitlines()) == ["subjob 0: 7 in.dat ", *["subjob 1: -: own"] * 2]
    assert (done.stderr, done.returncode) == ("subjob 0: exited with 3\n", 3)
    assert site.command("globus-job-run", "-dryrun", *arguments).stderr == "Dryrun successful\n"
    assert (
        len(split(parse(site.command("globus-job-run", "-dumprsl", *arguments).stdout)).subjobs)
        == 2
    )
    for line, hint in [("-: h", "after each -:"), ("h /bin/true -: h /bin/true", "the first too")]:
        assert hint in run("globus-job-run", *line.split()).stderr


def test_submit_returns_after_the_release_and_later_barriers_report_no_co_allocator(site):
    go = [Pipe(name) for name in "ab"]
    wait = script('read x <$GRAMWAY_SUBJOB_LABEL; "$GRAMWAY_PEER" barrier')
    contacts = run_file(
        site, multi("(label=a)", "(label=b)", outside=wait + "(lease=1)"), command="submit"
    )
    with pytest.raises(subprocess.TimeoutExpired):  # The leases expire during this wait.
        site.gramway("wait", *contacts.stdout.split(), timeout=1.5)
    for pipe, contact in zip(go, contacts.stdout.split(), strict=True):
        pipe.send()
        assert site.gramway("wait", contact).returncode == 1
        assert "no co-allocator is running" in site.gramway("logs", contact).stderr
        eventually(
            lambda c=contact: not (site.settings.jobs_folder / c.split("/")[-2] / "proxy").exists()
        )


def test_alternatives_are_tried_in_order_and_a_loose_subjob_may_fail(site):
    unreachable, fork = (
        f"(resourceManagerContact={contact})" for contact in (CLOSED_PORT, "/jobmanager-fork")
    )
    places = f"(|{unreachable}(executable=/absent){fork})"
    loose = "(label=spare)(subjobStartType=loose-barrier)(executable=/absent)"
    done = run_file(
        site, multi(places, loose, outside=script("echo $GRAMWAY_WORLD_SIZE")), "--json"
    )
    assert (done.stdout, done.returncode) == ("1\n", 0)
    assert "spare: failed, because the executable /absent" in done.stderr
    assert done.stderr.count("subjob 0: trying its next alternative, because") == 2
    assert [subjob["state"] for subjob in json.loads(done.stderr.splitlines()[-1])] == [
        "DONE",
        "FAILED",
    ]


def test_nothing_is_committed_until_every_required_subjob_is_accepted(site, coallocate):
    early = f"(label=early)(subjobStartType=no-barrier){script('touch ran')}"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        slow = f"(resourceManagerContact=localhost:{silent.getsockname()[1]})(executable=a)"
        with coallocate(multi(early, slow)) as group:
            eventually(lambda: group.subjobs["early"].contact)
            with pytest.raises(TimeoutError):
                group.job("early").wait(timeout=0.5)
            silent.close()
    done = run_file(
        site, multi(early, f"(label=far)(resourceManagerContact={CLOSED_PORT})(executable=a)")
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


def test_an_error_in_a_multi_request_is_explained_with_its_position(site):
    done = run_file(site, "+(&(executable=/bin/true))\n (&(executable=/bin/true)(cuont=2))")
    assert 'multi.rsl:2:27: subjob 1: unknown attribute "cuont"' in done.stderr
    assert "put those settings in the file" in run_file(site, multi("(a=b)"), "-n", "2").stderr
    assert '"barrier_timeout"?' in run_file(site, multi("(barier_timeout=1)")).stderr
    assert "belongs in a multi-request" in run_file(site, "&(label=a)").stderr
    assert "names no site" in site.command("globusrun", "+(&(executable=/bin/true))").stderr


def test_a_closed_output_pipe_cancels_the_multi_request(site):
    rsl = multi("(label=a)", "(label=b)(hold_state=start)", outside=script("touch ran"))
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["globusrun", "-r", site.address, rsl]
    done = subprocess.run(arguments, env=site.environment(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, b"Traceback" in done.stderr, os.listdir()) == (8, False, [])
    assert b"nobody was reading its output" in done.stderr


def test_a_cancel_that_gets_no_reply_from_the_site_is_reported(new_site):
    site, pipe = new_site(), Pipe("go")
    rsl = multi("(label=a)", outside=script("read x <go"))
    client = site.spawn("globusrun", "-r", site.address, rsl, stderr=subprocess.PIPE)
    assert "a: RELEASED\n" in iter(client.stdout.readline, "")
    site.kill(), client.send_signal(signal.SIGINT)
    assert client.stderr.readline().startswith("a: still cancelling https://")
    client.send_signal(signal.SIGINT), client.communicate(), pipe.send(), site.start()
    assert client.returncode == 130


def test_a_common_start_time_is_enforced_on_fork(site):
    moment = int(time.time()) + 3
    start = f"(start_time={datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ})"
    done = run_file(site, multi("(count=1)", "(count=1)", outside=start + script("date +%s")))
    assert [int(started) >= moment for started in done.stdout.split()] == [True, True], done.stderr


# The library


def test_subjobs_can_be_added_replaced_and_removed_before_the_release(coallocate):
    print_ranks = script(
        "echo $GLOBUS_DUROC_SUBJOB_INDEX $GRAMWAY_WORLD_RANK; touch $GRAMWAY_SUBJOB_LABEL"
    )
    with coallocate(
        multi("(label=a)", "(label=b)", "(label=slow)(hold_state=start)", outside=print_ranks)
    ) as group:
        eventually(lambda: group.subjobs["a"].state == group.subjobs["b"].state == "CHECKED_IN")
        assert not group.ready(timeout=0.1)
        dropped = [group.job("a"), group.job("slow")]
        assert "waiting at its barrier" in dropped[0].status().reason
        group.remove("a"), group.replace("slow", {"count": 1}), group.add("&(label=new)")
        assert "already" in refusal(group.add, {"label": "b"})[1]
        assert 'did you mean "slow"' in refusal(group.remove, "slaw")[1]
        assert (group.ready(), os.listdir()) == (True, [])
        assert group.wait() == 0
        assert {label: group.job(label).output() for label in group.subjobs} == {
            "b": b"1 0\n",
            "slow": b"2 1\n",
            "new": b"3 2\n",
        }
        assert [job.wait().error_code for job in dropped] == [8, 8]
        assert "too late" in refusal(group.remove, "b")[1]
    assert sorted(os.listdir()) == ["b", "new", "slow"]


def test_leaving_the_with_block_before_the_release_cancels_all_subjobs(coallocate, client):
    with coallocate(
        [{"executable": "/bin/touch", "arguments": Path("ran").absolute()}] * 2
    ) as group:
        assert group.ready()
    assert [
        client.job(subjob.contact).status().error_code for subjob in group.subjobs.values()
    ] == [8, 8]
    assert not os.listdir()


def test_keyword_arguments_apply_to_every_subjob_in_the_list(coallocate):
    with coallocate(
        [{"hold_state": "start"}], executable="/bin/true", barrier_timeout=0.005
    ) as group:
        assert group.wait() == 111
    assert "a list of subjobs" in refusal(coallocate, {"executable": "/bin/true"})[1]


def test_a_loose_subjob_that_is_late_starts_by_itself(coallocate):
    late = "(label=late)(subjobStartType=loose-barrier)(hold_state=start)"
    outside = script("echo $GRAMWAY_WORLD_SIZE") + "(loose_timeout=0.005)"
    with coallocate(multi("(label=a)(count=2)", late, outside=outside)) as group:
        group.release()
        assert (group.job("a").wait().exit_code, group.subjobs["late"].state) == (0, "PENDING")
        group.job("late").release()
        assert (group.wait(), group.job("a").output(), group.job("late").output()) == (
            0,
            b"2\n2\n",
            b"1\n",
        )


@pytest.mark.parametrize("count", [1, 2])
def test_a_process_that_is_killed_at_the_barrier_fails_the_request(site, coallocate, count):
    with coallocate(
        multi(f"(label=a)(count={count})", "(label=b)", outside=script("touch ran"))
    ) as group:
        assert group.ready()
        folder = site.settings.jobs_folder / group.job("a").id
        top = next(
            process for process in of_job(int(folder.name)) if os.getsid(process.pid) == process.pid
        )
        waiting = (
            child
            for child in top.children(recursive=True)
            if os.path.exists(f"/proc/{child.pid}/fd/7")
        )
        next(
            process for process in waiting if process.name() == "sh" and not process.children()
        ).kill()
        eventually(lambda: group.subjobs["a"].state == "FAILED")
        assert (group.wait(), "killed at the barrier" in group.subjobs["a"].reason) == (9, True)
    assert not os.listdir()


def test_a_slow_reply_to_the_release_neither_repeats_a_program_nor_hides_its_end(
    coallocate, monkeypatch
):
    release, ended = HttpsJob.release_barrier, threading.Event()
    monkeypatch.setattr(
        HttpsJob, "release_barrier", lambda *arguments: (release(*arguments), ended.wait())[0]
    )
    twice = "(|(project=x)(project=y))"
    loose = f"(subjobStartType=loose-barrier){twice}(file_stage_out=(absent file:/none))"
    with coallocate(multi(loose + script("echo >>ran"), script("true"))) as group:
        assert (group.wait(), Path("ran").read_text()) == (155, "\n")
    ended.set()


def test_leases_are_checked_again_after_a_change_and_wait_still_times_out(coallocate, monkeypatch):
    check, checked, may_reply = SubjobLease.check, [], threading.Event()
    monkeypatch.setattr(
        SubjobLease,
        "check",
        lambda group: (checked.append(group), may_reply.wait(), check(group))[2],
    )
    with coallocate(multi("(label=a)", outside=script("touch ran"))) as group:
        assert group.ready()
        with pytest.raises(TimeoutError):
            group.wait(timeout=0.1)
        (releasing := threading.Thread(target=group.release)).start()
        eventually(lambda: len(group._group._condition._waiters) == 2)  # release() and _monitor()
        group.add({"label": "b"}), may_reply.set(), releasing.join()
        assert (group.wait(), sorted(Counter(checked).values())) == (0, [1, 2])


def test_a_subjob_s_failure_is_reported_without_waiting_for_a_slow_cancel(coallocate, monkeypatch):
    cancel, may_reply = HttpsJob.signal, threading.Event()

    def slow_signal(job, signal, *more):
        return (signal is Signal.CANCEL and may_reply.wait(), cancel(job, signal, *more))[1]

    with coallocate(multi("(label=a)", "(label=b)", outside=script("true"))) as group:
        assert group.ready()
        monkeypatch.setattr(HttpsJob, "signal", slow_signal)
        monkeypatch.setattr("clients.coallocation.lease._BRIEF_SECONDS", 3600)
        cancel(group.job("a")._job, Signal.CANCEL)
        eventually(lambda: group.subjobs["a"].state == "FAILED")
        assert refusal(group.ready, 0.1)[0] == Code.USER_CANCELLED
        assert not group._group.await_end(0)
        may_reply.set()


def test_a_subjob_whose_output_cannot_be_written_is_cancelled(site, client):
    rsl = multi("(label=a)", outside=script("echo $GLOBUS_GRAM_JOB_CONTACT >job; echo; sleep 99"))
    done = site.command("sh", "-c", 'globusrun -o -r "$0" "$1" >/dev/full', site.address, rsl)
    assert "the job's output cannot be written" in done.stderr
    assert client.job(Path("job").read_text().strip()).wait(timeout=20).error_code == 8


def test_a_release_that_arrives_before_the_commit_also_commits_the_job(client):
    request = NewJob.of(parse("&(executable=/bin/true)(two_phase=9)(lease=9)"), "jobmanager")
    job = client._sender.session.submit(request)
    job.release_barrier(World({}, is_relayed=False))
    assert wait_for_end(job).state is State.DONE
    assert "65,536" in refusal(job.release_barrier, World({0: "a*70000"}, is_relayed=False))[1]


def test_the_barrier_times_out_even_if_a_site_never_replies(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        place = f"(resourceManagerContact=localhost:{silent.getsockname()[1]})"
        rsl = multi(place, outside="(executable=a)(barrier_timeout=0.005)")
        assert site.command("globusrun", rsl, timeout=25).returncode == 111


# The runtime

MESSAGE_PROGRAM = """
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
MESSAGE_RSL = f"(executable={sys.executable})(arguments=-c {q(MESSAGE_PROGRAM)})"


def test_processes_exchange_messages(site):
    assert run_file(site, multi("(count=2)", "(count=1)", outside=MESSAGE_RSL)).stdout == "3\n" * 3
    assert run_file(site, f"&{MESSAGE_RSL}(count=3)").stdout == "0\n" * 3


def test_a_last_message_arrives_before_the_event_that_its_sender_has_ended(new_site):
    site = new_site("max_managers = 4")  # too few for a manager to stay for each
    sender = script('for to in 1 2 3; do "$GRAMWAY_PEER" send $to $to; done')
    done = run_file(site, multi(sender, *[script('"$GRAMWAY_PEER" receive 0')] * 3))
    assert (sorted(done.stdout.split()), done.stderr) == (["1", "2", "3"], "")


# At the gatekeeper


def test_a_multi_request_at_one_site_has_one_contact_and_survives_a_restart(new_site):
    site = new_site()
    second = f"(label=b)(resourceManagerContact={site.address}/jobmanager-fork)(hold_state=start)"
    rsl = multi("(label=a)(count=2)", second, outside=MESSAGE_RSL)
    contact = run_file(site, rsl, "-r", site.address, command="submit").stdout.strip()
    with site.connect() as client:
        subjobs = client.job(contact).subjobs()
        eventually(lambda: "at its barrier" in (subjobs["a"].status().reason or ""))
        assert "name one of the subjobs" in refusal(client.job(contact).suspend)[1]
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
def test_a_multi_request_s_outcome_over_gram_follows_from_its_subjobs(
    site, client, second, outside, state, code
):
    job = site.submit(multi("(label=a)", second, outside=script("touch ran") + outside))
    status = wait_for_end(job)
    assert (status.state, status.failure_code or status.exit_code) == (state, code)
    assert Path("ran").exists() == (state is State.DONE)
    assert all(
        subjob.last_status.has_ended for subjob in client.job(str(job.contact)).subjobs().values()
    )
    assert state is State.FAILED or states_of(job)[1:] == [
        "STAGE_IN",
        "PENDING",
        "ACTIVE",
        "STAGE_OUT",
        "DONE",
    ]


def test_a_commit_starts_all_subjobs_and_a_cancel_ends_all_of_them(site, client):
    pipes = [Pipe(name) for name in "ab"]
    wait = script("echo >$GRAMWAY_SUBJOB_LABEL; sleep 99") + "(two_phase=60)"
    job = site.submit(multi("(label=a)", "(label=b)", outside=wait))
    job.signal(Signal.COMMIT_REQUEST, "commit")
    pipes[0].receive(), pipes[1].receive()
    assert job.cancel().state is State.FAILED
    assert [
        subjob.last_status.error_code for subjob in client.job(str(job.contact)).subjobs().values()
    ] == [8, 8]


def test_a_site_refuses_the_whole_multi_request_if_it_refuses_one_subjob(site, client):
    before, true = len(list(client.jobs())), "(executable=/bin/true)"
    for other, expected in [
        (f"(resourceManagerContact={CLOSED_PORT})", "is not this site"),
        (f"(resourceManagerContact=127.0.0.9:{site.contact.port})", "is not this site"),
        ("(resourceManagerContact=/absent)", "subjob 1: the site has no service"),
        ("(count=0)", "subjob 1: count is 0"),
    ]:
        assert expected in refusal(client.submit, multi("(count=1)", other, outside=true))[1]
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
        assert [subjob.wait(30).error_code for subjob in job.subjobs().values()] == [9, 9]
    eventually(lambda: not list(site.settings.jobs_folder.iterdir()))


def test_a_batch_submission_of_a_group_returns_while_its_subjobs_wait(site, monkeypatch):
    monkeypatch.setattr("clients.jobs.https_job._STATE_SECONDS", 0.2)
    request = for_one_site(parse(multi("(hold_state=start)", outside="(executable=/bin/true)")))
    plan = JobPlan(contact=site.contact, request=request, until=Until.STAGED_IN, cancel_on=())
    with Submission(site.user(), plan) as submission:
        submission.submit()
        assert submission.follow().state is State.PENDING
        submission.job.cancel()
