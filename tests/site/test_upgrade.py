"""The current code opens site folders that earlier commits wrote. See cases/record_old_site.py."""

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
def old_site(sites_folder):
    """Yield the released site, not yet served. Its transfers wait until `may_transfer` is set."""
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
def still_running(old_site):
    """Make the jobs of RUNNING seem alive. A job script on fork holds this FIFO open as it runs."""
    with ExitStack() as stack:
        for name in RUNNING:
            fifo = old_site.settings.jobs_folder / old_site.reported["jobs"][name]["id"] / "alive"
            stack.enter_context(fifo.open("r+b", buffering=0))
        yield


def json_of(old_site, *arguments):
    return json.loads(old_site.gramway(*arguments, "--json", check=True).stdout)


def admin(old_site, verb, *arguments):
    return run("gramway", "admin", verb, old_site.folder, *arguments)


def assert_includes(actual, reported, where):
    """Compare JSON values. The current code's objects may have more keys."""
    if isinstance(reported, dict):
        for key, value in reported.items():
            assert_includes(actual[key], value, f"{where}.{key}")
    elif isinstance(reported, list):
        assert len(actual) == len(reported), where
        for index, value in enumerate(reported):
            assert_includes(actual[index], value, f"{where}[{index}]")
    elif where.endswith(".time"):  # The first commit rounded to milliseconds; this one truncates.
        difference = datetime.fromisoformat(actual) - datetime.fromisoformat(reported)
        assert abs(difference) <= timedelta(milliseconds=1), where
    else:
        assert actual == reported, where


def assert_same_status(old_site, name):
    reported = dict(old_site.reported["jobs"][name])
    if reported["state"] not in ("DONE", "FAILED"):
        # The reason for a wait has new wording, and an interrupted transfer starts again.
        for key in ("reason", "cursor", "staged_in", "staged_out"):
            reported.pop(key, None)
    assert_includes(json_of(old_site, "status", old_site.contact_of(name)), reported, name)


def test_each_job_has_the_status_that_the_release_reported(old_site):
    assert {job["state"] for job in old_site.reported["jobs"].values()} == set(gramway.State)
    with still_running(old_site), old_site, old_site.connect() as client:
        for name in ENDED + WAITING + RUNNING:
            assert_same_status(old_site, name)
        for name, stdout in old_site.reported["stdout"].items():
            assert client.job(old_site.contact_of(name)).output().decode() == stdout
        assert client.job(old_site.contact_of("done")).output("stderr") == b"warning\n"
        assert [job.id for job in client.jobs()] == old_site.reported["listed"]


def test_unfinished_jobs_finish_and_run_once(old_site):
    runs_before, processes = old_site.runs(), ExitStack()
    processes.enter_context(still_running(old_site))
    with processes, old_site, old_site.connect() as client:
        jobs = {
            name: client.job(old_site.contact_of(name)) for name in [*WAITING, *RUNNING, "lost"]
        }
        old_site.may_transfer.set()
        jobs["held"].release()
        jobs["suspended"].resume()
        eventually(lambda: jobs["suspended"].status().state == "ACTIVE")
        processes.close()
        (script,) = (old_site.work / "queue").read_text().splitlines()
        subprocess.run(["/bin/sh", script], stdin=subprocess.DEVNULL)
        (old_site.work / "queue").unlink()
        contact = JobContact.parse(old_site.contact_of("uncommitted"))
        GramJob(old_site.user(), contact).signal(Signal.COMMIT_REQUEST, "commit")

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
            history = old_site.reported["jobs"][name]["history"]
            status = json_of(old_site, "status", job.contact)
            assert_includes(status["history"][: len(history)], history, name)
    assert Path("uploaded").read_text() == "42\n"
    assert old_site.runs() == sorted(
        runs_before + [name for name in WAITING if name != "stage_out"]
    )


def test_a_waiting_helper_job_of_stock_get_output_prints_the_output(old_site):
    with old_site, old_site.connect() as client:
        job = client.job(old_site.reported["helper_job"])
        eventually(lambda: job.status().has_ended)
        assert (job.output("stderr"), job.output()) == (b"", b"read_by_helper\n")


def test_a_workflow_is_resumed_from_its_journal(old_site):
    with old_site:
        done = old_site.gramway("dag", "w.dag", cwd=old_site.work / "dag")
    assert done.returncode == 0, done.stderr
    assert [name for name in old_site.runs() if name in "ABC"] == ["A", "B", "C"]
    assert [(old_site.work / f"dag/{node}.dat").read_text() for node in "ABC"] == [
        "A\n",
        "B\n",
        "C\n",
    ]


def test_results_from_store_6_and_pending_outputs_of_format_1_arrive(old_site):
    """The results survive an expiry, which deletes only the job that has no results."""
    settings = old_site.folder / "gramway.toml"
    settings.write_text(f"keep_days = 0.00001\n{settings.read_text()}")
    with old_site:
        eventually(lambda: old_site.gramway("status", old_site.contact_of("silent")).returncode)
        done = old_site.gramway("wait", old_site.contact_of("unfetched"))
        assert (done.returncode, done.stderr) == (0, "")
        assert old_site.gramway("logs", old_site.contact_of("done")).stdout == "done\n"
    assert list((old_site.home / ".local/state/gramway/outputs").iterdir()) == []
    fetched = {path.name: path.read_text() for path in (old_site.work / "outputs").glob("?")}
    assert fetched == {"o": "said\n", "a": "1\n", "c": "2\n"}


def test_the_cache_and_the_audit_log_are_kept(old_site):
    audit_before = old_site.audit()
    with old_site, old_site.connect() as client:
        urls = {entry["url"] for entry in json_of(old_site, "cache")["entries"]}
        assert urls == {entry["url"] for entry in old_site.reported["cache"]["entries"]}
        job = client.submit(executable="/bin/cat", stdin="x-gass-cache://copy")
        assert (job.wait().exit_code, job.output()) == (0, b"shared\n")
    assert len(old_site.audit()) > len(audit_before) > 0
    assert old_site.audit()[: len(audit_before)] == audit_before


def test_a_store_of_an_earlier_version_is_refused_until_it_is_served(old_site):
    assert "serve the site once" in admin(old_site, "jobs").stderr
    with old_site:
        listed = json.loads(admin(old_site, "usage", "--json").stdout)
    assert sum(row["jobs"] for row in listed) >= len(ENDED)


def test_a_backup_of_the_released_version_is_recognized_as_a_backup(old_site):
    shutil.copy(old_site.top / "backup.sqlite", old_site.settings.state_folder / "jobs.sqlite")
    with old_site, old_site.connect() as client:
        assert client.job(old_site.contact_of("held")).wait().error_code == 126
        assert json.loads(admin(old_site, "status", "--json").stdout)["status"] == "ok"
    assert "held" not in old_site.runs()


def test_a_store_of_version_1_opens_with_all_its_jobs(sites_folder):
    with OldSite(sites_folder, FIRST_STORE) as old_site, old_site.connect() as client:
        assert_same_status(old_site, "done")
        assert_same_status(old_site, "held")
        held, done = client.jobs()
        assert done.output() == b"done\n"
        assert {event.id for event in islice(client.events(after=0), 2)} == {held.id, done.id}
        held.release()
        assert held.wait().exit_code == 0
        assert (
            sum(row["jobs"] for row in json.loads(admin(old_site, "usage", "--json").stdout)) == 2
        )
    assert old_site.runs() == ["done", "held"]
