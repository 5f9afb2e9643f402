"""Services with an admin's own settings and adapters, on a running site."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from adapters.errors import Unavailable
from clients.jobs.handle import wait_for_end
from gram.states import Signal, State
from lab.ours import BIN
from support.clusters import ETC, section, until, until_reason
from support.fakes import FakeAdapter, Replay, executable
from support.gram import output_of, refusal
from support.processes import Pipe, require_programs, run
from support.rsl import KEPT, q, sh
from support.services import BACKGROUND, settings

PYTHON_HEAD = "import time\nfrom gramway import *\nclass Ours(Adapter):\n"
ONE_CLAUSE = """\
import sys
from pathlib import Path
from gatekeeper.config import settings_file
from gramway._adapter_check import contract
from gramway._adapter_check import harness
with harness.start_harness(settings_file.load(Path.cwd()), "it", "", 30) as trial:
    print(contract._run_clause(getattr(contract, sys.argv[1]), trial))
"""


def test_a_ceiling_applies_to_a_later_change_of_priority(new_site):
    site = new_site(sections=section("it", adapter="fork", ceilings={"priority": 5}))
    job = site.submit(sh("true", "(hold_state=start)"), service="it")
    job.signal(Signal.PRIORITY, "5")
    assert "give at most 5" in refusal(job.signal, Signal.PRIORITY, "6")[1]


@pytest.mark.parametrize("adapter", ["fork", BACKGROUND])
def test_the_prologue_and_epilogue_run_around_the_job_and_their_failures_are_reported(
    new_site, adapter
):
    if adapter == BACKGROUND:
        require_programs("ps")
    Path("ours.rvf").write_text("Attribute: module")
    log = q(Path("log").absolute())
    service = section(
        "it",
        adapter=adapter,
        rvf=str(Path("ours.rvf").absolute()),
        prologue='set -eu; cd /; [ "$RSL_MODULE" != none ] || { echo no such module >&2; false; }\n'
        'export PATH="/opt/$RSL_MODULE:$PATH"',
        epilogue=f'echo "$GRAMWAY_EXIT_CODE $RSL_MODULE" >{log}; exit 9',
    )
    site = new_site(sections=service)
    result = site.run(sh('echo "$PATH"; exit 3', '(module="$(it\'s)")'), service="it")
    assert (result.status.exit_code, result.out.split(":")[0]) == (3, "/opt/$(it's)")
    assert Path("log").read_text() == "3 $(it's)\n"
    assert "the epilogue failed" in site.log.read_text()
    failed = site.finish(sh("touch ran", "(module=none)"), service="it")
    assert "prologue failed (no such module)" in failed.reason
    assert not Path("ran").exists()


def test_scheduler_commands_get_the_environment_of_serve_and_the_job_s_attributes(
    new_site, tmp_path, monkeypatch
):
    fake_adapter = FakeAdapter(tmp_path / "puppet")
    fake_adapter.on(
        "submit", 'echo "$OURS $MORE $OPTION_SIZE $RSL_QUEUE $RSL_MAX_WALL_TIME" >seen; echo 1'
    )
    monkeypatch.setenv("OURS", "inherited")
    more = {"command_environment": {"MORE": "named"}, "options": {"size": 3}}
    site = new_site(sections=section("it", adapter=str(fake_adapter.path), **more))
    until_reason(site.submit(sh("true", "(queue=q)(max_time=9.5)"), service="it"), "waiting in")
    assert (fake_adapter.folder / "seen").read_text() == "inherited named 3 q 10\n"
    assert "gpus is not supported by it" in site.finish(sh("true", "(gpus=1)"), service="it").reason
    fake_adapter.on("honours", "echo gpus")
    until_reason(site.submit(sh("true", "(gpus=1)"), service="it"), "waiting in")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("    def submit_command(self, job): 1 / 0", "raised ZeroDivisionError"),
        ("    def submit_command(self, job): time.sleep(99)", "adapter timed out"),
        ("    def check(self, job):\n        while True: self.run('true')", "adapter timed out"),
        ("    def check(self, job): raise SystemExit", "raised SystemExit"),
        ("    def check(self, job): __import__('os').environ['ABSENT']", "raised KeyError"),
        ("    syntax error", "raised SyntaxError"),
    ],
)
def test_a_broken_python_adapter_delays_only_its_own_service(new_site, body, expected):
    Path("ours.py").write_text(PYTHON_HEAD + body)
    service = section("it", adapter=str(Path("ours.py").absolute()), command_seconds=0.1)
    site = new_site("max_managers = 2", sections=service)
    jobs = [site.submit(sh("true"), service="it") for _ in range(3)]
    assert site.run(sh("echo fine")).out == "fine\n"
    until_reason(jobs[0], expected)
    assert "ours.py" in site.log.read_text()


@pytest.mark.parametrize(
    ("code", "is_first_call"),
    [
        ("time.sleep(20)", True),
        ("type('Slow', (), {'__del__': lambda _: time.sleep(20)})(); time.sleep(20)", False),
    ],
    ids=["in its first call", "after a finalizer has suppressed the alarm"],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_poll_that_hangs_times_out(tmp_path, monkeypatch, caplog, code, is_first_call):
    monkeypatch.setattr("adapters.scheduler._OWN_CODE_SECONDS", 2)
    (path := tmp_path / "ours.py").write_text(f"{PYTHON_HEAD}    def poll(self, ids): {code}")
    replay = Replay(f"python:{path}", command_seconds=0.1)
    if not is_first_call:
        assert replay.scheduler.adapter
    with pytest.raises(Unavailable, match="the service's adapter timed out"):
        replay.poll("1")
    assert "poll timed out" in caplog.text


def test_an_adapter_script_that_prints_no_id_fails_the_job_and_its_stderr_is_logged(
    new_site, tmp_path
):
    fake_adapter = FakeAdapter(tmp_path / "puppet")
    fake_adapter.on("submit", "echo all is well; echo oops >&2")
    site = new_site(sections=section("it", adapter=str(fake_adapter.path)))
    assert '"all is well" in place of a job\'s id' in site.finish(sh("true"), service="it").reason
    assert "oops" in site.log.read_text()


def test_an_adapter_is_loaded_from_an_entry_point(tmp_path):
    (tmp_path / "ours-1.dist-info").mkdir()
    (tmp_path / "ours-1.dist-info/METADATA").write_text("Name: ours\nVersion: 1\n")
    (tmp_path / "ours-1.dist-info/entry_points.txt").write_text(
        "[gramway.adapters]\nmine = ours:Ours"
    )
    body = "    def submit_command(self, job): return Command(['enqueue', job.tag])"
    (tmp_path / "ours.py").write_text(PYTHON_HEAD + body)
    Path("gramway.toml").write_text(section("it", adapter="mine"))
    arguments = ["gramway", "adapter", "show", ".", "it", "&(executable=a)"]
    env = {"PATH": str(BIN), "PYTHONPATH": "."}
    assert "enqueue gw-" in run(*arguments, env=env, check=True).stdout


def test_adapter_check_reports_how_an_adapter_breaks_the_contract(tmp_path):
    require_programs("ps")

    def check(old, new):
        text = Path(BACKGROUND).read_text()
        assert old in text
        executable(tmp_path / "ours.sh", text.replace(old, new))
        settings(section("it", adapter="ours.sh", lag_seconds=1, command_seconds=2))
        done = run("gramway", "adapter", "check", ".", "it", "--patience", "9")
        assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "it breaks the contract.")
        return done.stdout

    assert "Exit with 64" in check("exit 64", "exit 0")
    assert "which gramway cannot parse" in check("poll) #", "poll) echo Welcome, friend #")
    assert "After 9 s the job is not DONE" in check("submit) #", "submit) exit 75 #")
    report = check("submit) #", "submit) echo no such class >&2; exit 3 #")
    assert "FAIL  A job runs" in report
    assert "refused the job: no such class" in report


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("honours)", "find) echo 4711 ;;\nhonours)", "find gives the id 4711"),
        ("RSTART, RLENGTH", "RSTART, 10", "Is it truncated"),
    ],
)
def test_adapter_check_reports_a_wrong_find_and_a_truncated_tag(tmp_path, old, new, expected):
    require_programs("ps")
    script = Path(BACKGROUND).read_text().replace("head -n 1", f"head -n 1 | tee {tmp_path}/id")
    executable(tmp_path / "ours.sh", script.replace(old, new))
    settings(section("it", adapter="ours.sh", lag_seconds=1, poll_seconds=0.2))
    report = run(BIN / "python", "-c", ONE_CLAUSE, "identity", check=True).stdout
    with suppress(ProcessLookupError):  # A site never cancels a job that has the wrong tag.
        os.killpg(int((tmp_path / "id").read_text()), signal.SIGKILL)
    assert expected in report


def test_the_loadleveler_example_handles_replies_in_the_documented_formats(new_site, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    reply = 'llsubmit: The job "head.example.org.12" has been submitted.'
    executable(tools / "llsubmit", f"cat >{tmp_path}/sent; echo '{reply}'")
    executable(
        tools / "llq",
        f"echo $(cat {tmp_path}/queue)!$(sed -n 's/.*job_name = //p' {tmp_path}/sent)",
    )
    Path("queue").write_text("head.example.org.12.0!I\n")
    more = {"command_environment": {"PATH": f"{tools}:/usr/bin:/bin"}, "poll_seconds": 0.1}
    adapter = str(ETC / "adapters/loadleveler.sh")
    site = new_site(sections=section("it", adapter=adapter, launcher="poe", **more))
    job = site.submit(sh("true", "(queue=long)(count=4)(host_count=2)(max_time=10)"), service="it")
    assert until_reason(job, "waiting in").scheduler_id == "head.example.org.12.0"
    for line in ["class = long", "wall_clock_limit = 600", "node = 2", "total_tasks = 4"]:
        assert f"# @ {line}\n" in Path("sent").read_text()
    Path("queue").write_text("head.example.org.12.0!RM\n")
    assert wait_for_end(job).reason == "the scheduler ended the job: its state is RM"


def test_a_job_waits_if_its_service_is_changed_to_another_adapter(new_site):
    require_programs("ps")
    site, pipe = (
        new_site(sections=section("it", adapter=BACKGROUND, poll_seconds=0.1)),
        Pipe("pipe"),
    )
    job = site.submit(sh("read _ <pipe; echo end", KEPT), service="it")
    until(job, State.ACTIVE)
    text = (file := site.folder / "gramway.toml").read_text()
    for adapter in ("fork", BACKGROUND):
        site.stop()
        file.write_text(text.replace(BACKGROUND, adapter))
        site.start()
        if adapter == "fork":
            until_reason(job, "no longer uses script")
            pipe.send()
    assert (wait_for_end(job).exit_code, output_of(job)) == (0, "end\n")


def test_the_error_for_a_missing_mpi_launcher_names_the_setting(new_site):
    site = new_site(sections=section("it", adapter="fork", mpi_launcher="no-mpiexec"))
    assert "set mpi_launcher" in site.finish(sh("true", "(job_type=mpi)"), service="it").reason
