"""Today's site opens folders that earlier commits really wrote. See cases/record_old_site.py."""

import json
import shutil
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import pytest

import gramway
from clients.jobs.gram_job import GramJob
from gram.contacts import JobContact
from gram.states import Signal
from support.old_site import OldSite
from support.processes import eventually, run
from support.servers import web

RELEASE, FIRST_STORE = "214208b", "2988a4e"
ENDED = ["done", "silent", "failed", "staged", "multi", "unfetched"]
WAITING = ["uncommitted", "stage_in", "held", "dependent", "queued", "stage_out"]
RUNNING = ["active", "suspended"]


@pytest.fixture
def old(sites_folder):
    """The released site, not yet served. Its transfers wait until `old.may_transfer` is set."""
    may_transfer, uploaded = threading.Event(), Path("uploaded").absolute()

    def serve(handler):
        may_transfer.wait()
        if handler.command == "PUT":
            uploaded.write_bytes(handler.rfile.read(int(handler.headers["Content-Length"])))
        handler.reply(200, b"" if handler.command == "PUT" else b"downloaded\n")

    with web(serve) as server:
        site = OldSite(sites_folder, RELEASE, server.server_port)
        site.may_transfer = may_transfer
        yield site
        may_transfer.set()


@contextmanager
def still_running(old):
    """Make the jobs of RUNNING seem alive. A job script on fork holds this FIFO open as it runs."""
    with ExitStack() as stack:
        for name in RUNNING:
            fifo = old.settings.jobs_folder / old.reported["jobs"][name]["id"] / "alive"
            stack.enter_context(fifo.open("r+b", buffering=0))
        yield


def json_of(old, *arguments):
    return json.loads(old.gramway(*arguments, "--json", check=True).stdout)


def admin(old, verb, *arguments):
    return run("gramway", "admin", verb, old.folder, *arguments)


def assert_includes(actual, reported, where):
    """Compare JSON values. Today's objects may have more keys."""
    if isinstance(reported, dict):
        for key, value in reported.items():
            assert_includes(actual[key], value, f"{where}.{key}")
    elif isinstance(reported, list):
        assert len(actual) == len(reported), where
        for index, value in enumerate(reported):
            assert_includes(actual[index], value, f"{where}[{index}]")
    elif where.endswith(".time"):  # the first commit rounded to milliseconds, and today's cuts
        difference = datetime.fromisoformat(actual) - datetime.fromisoformat(reported)
        assert abs(difference) <= timedelta(milliseconds=1), where
    else:
        assert actual == reported, where


def assert_same_status(old, name):
    reported = dict(old.reported["jobs"][name])
    if reported["state"] not in ("DONE", "FAILED"):
        # The reason for a wait is worded anew, and a transfer that was cut starts again.
        for key in ("reason", "cursor", "staged_in", "staged_out"):
            reported.pop(key, None)
    assert_includes(json_of(old, "status", old.contact_of(name)), reported, name)


def test_each_job_opens_as_the_release_reported_it(old):
    assert {job["state"] for job in old.reported["jobs"].values()} == set(gramway.State)
    with still_running(old), old, old.connect() as client:
        for name in ENDED + WAITING + RUNNING:
            assert_same_status(old, name)
        for name, stdout in old.reported["stdout"].items():
            assert client.job(old.contact_of(name)).output().decode() == stdout
        assert client.job(old.contact_of("done")).output("stderr") == b"warning\n"
        assert [job.id for job in client.jobs()] == old.reported["listed"]


def test_unfinished_jobs_reach_their_end_and_run_once(old):
    runs_before, processes = old.runs(), ExitStack()
    processes.enter_context(still_running(old))
    with processes, old, old.connect() as client:
        jobs = {name: client.job(old.contact_of(name)) for name in [*WAITING, *RUNNING, "lost"]}
        old.may_transfer.set()
        jobs["held"].release()
        jobs["suspended"].resume()
        eventually(lambda: jobs["suspended"].status().state == "ACTIVE")
        processes.close()
        (script,) = (old.work / "queue").read_text().splitlines()
        subprocess.run(["/bin/sh", script], stdin=subprocess.DEVNULL)
        (old.work / "queue").unlink()
        contact = JobContact.parse(old.contact_of("uncommitted"))
        GramJob(old.user(), contact).signal(Signal.COMMIT_REQUEST, "commit")

        ends = {name: job.wait(30) for name, job in jobs.items()}
        assert {name: (end.state.name, end.exit_code) for name, end in ends.items()} == {
            **dict.fromkeys(WAITING, ("DONE", 0)),
            "queued": ("DONE", 4),
            "active": ("DONE", 5),
            "suspended": ("DONE", 6),
            "lost": ("FAILED", None),
        }
        assert ends["active"].progress == {"percent": "50"}
        for name, job in jobs.items():
            staged_input = "downloaded\n" if name == "stage_in" else ""
            assert job.output().decode() == f"{name}\n{staged_input}"
            history = old.reported["jobs"][name]["history"]
            status = json_of(old, "status", job.contact)
            assert_includes(status["history"][: len(history)], history, name)
    assert Path("uploaded").read_text() == "42\n"
    assert old.runs() == sorted(runs_before + [name for name in WAITING if name != "stage_out"])


def test_a_waiting_helper_job_of_stock_get_output_prints_the_output(old):
    with old, old.connect() as client:
        job = client.job(old.reported["helper_job"])
        eventually(lambda: job.status().has_ended)
        assert (job.output("stderr"), job.output()) == (b"", b"read_by_helper\n")


def test_a_workflow_is_resumed_from_its_journal(old):
    with old:
        done = old.gramway("dag", "w.dag", cwd=old.work / "dag")
    assert done.returncode == 0, done.stderr
    assert [name for name in old.runs() if name in "ABC"] == ["A", "B", "C"]
    assert [(old.work / f"dag/{node}.dat").read_text() for node in "ABC"] == ["A\n", "B\n", "C\n"]


def test_results_from_store_6_and_pending_outputs_of_format_1_arrive(old):
    """They outlast an expiry, which removes the job that has left nothing."""
    settings = old.folder / "gramway.toml"
    settings.write_text(f"keep_days = 0.00001\n{settings.read_text()}")
    with old:
        eventually(lambda: old.gramway("status", old.contact_of("silent")).returncode)
        done = old.gramway("wait", old.contact_of("unfetched"))
        assert (done.returncode, done.stderr) == (0, "")
        assert old.gramway("logs", old.contact_of("done")).stdout == "done\n"
    assert list((old.home / ".local/state/gramway/outputs").iterdir()) == []
    fetched = {path.name: path.read_text() for path in (old.work / "outputs").glob("?")}
    assert fetched == {"o": "said\n", "a": "1\n", "c": "2\n"}


def test_the_cache_and_the_audit_log_are_kept(old):
    audit_before = old.audit()
    with old, old.connect() as client:
        urls = {entry["url"] for entry in json_of(old, "cache")["entries"]}
        assert urls == {entry["url"] for entry in old.reported["cache"]["entries"]}
        job = client.submit(executable="/bin/cat", stdin="x-gass-cache://copy")
        assert (job.wait().exit_code, job.output()) == (0, b"shared\n")
    assert len(old.audit()) > len(audit_before) > 0
    assert old.audit()[: len(audit_before)] == audit_before


def test_a_store_of_an_earlier_version_is_refused_until_it_is_served(old):
    assert "serve the site once" in admin(old, "jobs").stderr
    with old:
        listed = json.loads(admin(old, "usage", "--json").stdout)
    assert sum(row["jobs"] for row in listed) >= len(ENDED)


def test_a_backup_of_the_released_version_is_known_as_one(old):
    shutil.copy(old.top / "backup.sqlite", old.settings.state_folder / "jobs.sqlite")
    with old, old.connect() as client:
        assert client.job(old.contact_of("held")).wait().error_code == 126
        assert json.loads(admin(old, "status", "--json").stdout)["status"] == "ok"
    assert "held" not in old.runs()


def test_a_store_of_version_1_opens_whole(sites_folder):
    with OldSite(sites_folder, FIRST_STORE) as old, old.connect() as client:
        assert_same_status(old, "done")
        assert_same_status(old, "held")
        held, done = client.jobs()
        assert done.output() == b"done\n"
        assert {event.id for event in islice(client.events(after=0), 2)} == {held.id, done.id}
        held.release()
        assert held.wait().exit_code == 0
        assert sum(row["jobs"] for row in json.loads(admin(old, "usage", "--json").stdout)) == 2
    assert old.runs() == ["done", "held"]
