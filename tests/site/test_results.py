"""A job's results stay at the site until they are fetched, and a fetch harms no other file."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gramway
from clients.results.download import ResultsResponse
from clients.results.plan import OutputPlan
from gram.errors import Code, GramError
from lab.ours import BIN, SYSTEM_PATH
from support.fakes import executable
from support.gram import refusal
from support.harness import Harness
from support.processes import Pipe, Process, eventually, run
from support.rsl import KEPT, sh

QUICK_EXPIRY = "keep_days = 0.00001\ncancel_grace_seconds = 1"
LIMIT_SECONDS = 3


@pytest.fixture(scope="module")
def expiring_site(tmp_path_factory):
    """Serve a site whose jobs expire after a second."""
    with Harness(tmp_path_factory.mktemp("site") / "forgetful", QUICK_EXPIRY) as site:
        yield site
    site.check_log()


def wait_for_expiry(site):
    """Wait until the site has checked all jobs that have already ended for expiry."""
    with site.connect() as client:
        (job := client.submit(executable="/bin/true")).wait()
        eventually(lambda: is_deleted(job))


def is_deleted(job):
    try:
        job.status()
    except GramError as error:
        return error.code == 156
    return False


def files_in(folder="."):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def submit(site, *arguments):
    return site.gramway("submit", *arguments, check=True).stdout.strip()


def submit_and_wait(site, *arguments):
    """Submit a job and wait for its end, but fetch nothing."""
    with site.connect() as client:
        (job := client.job(submit(site, *arguments))).wait()
        return job.contact


def status(site, job):
    return json.loads(site.gramway("status", "--json", job, check=True).stdout)


def directory_of(site, job):
    return site.home / "gramway-jobs" / job.split("/")[-2]


def command_for(way, has_limit):
    """Write the files for one way to run `./sim`, and return a command that waits for the job."""
    seconds = LIMIT_SECONDS if has_limit else 0
    Path("job.sub").write_text(f"executable = sim\nallowed_execute_duration = {seconds}\nqueue\n")
    Path("job.dag").write_text("JOB A job.sub\n")
    program = (
        "import gramway\n"
        "job = gramway.connect().submit(executable=gramway.local('sim'), results='result.txt',\n"
        f"    max_wall_time={seconds / 60})\n"
        "job.wait().state == 'DONE' and job.fetch()\n"
    )
    return {
        "command": ["gramway", "run", "-t", f"{seconds}s", "--out", "result.txt", "./sim"],
        "library": [sys.executable, "-c", program],
        "submit file": ["gramway", "run", "-f", "job.sub"],
        "DAG": ["gramway", "dag", "job.dag"],
    }[way]


@pytest.mark.parametrize("end", ["success", "non-zero", "cancel", "limit", "killed", "expiry"])
@pytest.mark.parametrize("way", ["command", "library", "submit file", "DAG"])
def test_a_result_can_be_fetched_however_the_job_was_submitted_and_ended(
    expiring_site, site, way, end
):
    site, started, gate = expiring_site if end == "expiry" else site, Pipe("started"), Pipe("gate")
    executable(
        Path("sim"),
        f'echo 42 >result.txt; echo "$GLOBUS_GRAM_JOB_CONTACT" >{started.path}; '
        f'read code <{gate.path}; exit "$code"',
    )
    with site.spawn(*command_for(way, end == "limit")) as command, site.connect() as client:
        job = client.job(started.receive())
        if end in ("killed", "expiry"):
            command.kill()
        if end == "cancel":
            job.cancel()
        elif end != "limit":
            gate.send(3 if end == "non-zero" else 0)
        command.communicate()
        outcome = job.wait()
    expected = {"non-zero": ("DONE", 3), "cancel": ("FAILED", None), "limit": ("FAILED", None)}
    assert (outcome.state, outcome.exit_code) == expected.get(end, ("DONE", 0))
    if end == "expiry":
        wait_for_expiry(site)
    if end not in ("success", "non-zero"):
        assert not Path("result.txt").exists()
        assert status(site, job.id)["results"]["waiting"] == ["files"]
        site.gramway("fetch", job.id, check=True)
    assert Path("result.txt").read_text() == "42\n"
    assert not directory_of(site, job.contact).exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["Ctrl-C", "hang-up"])
def test_wait_fetches_the_results_of_an_interrupted_run(site, number):
    gate = Pipe("gate")
    script = f'echo half >r; echo "$GLOBUS_GRAM_JOB_CONTACT"; read _ <{gate.path}; echo whole >r'
    line = ["gramway", "run", "--out", "r", "/bin/sh", "-c", script]
    with site.spawn(*line, stderr=subprocess.PIPE) as command:
        job = command.stdout.readline().strip()
        command.send_signal(number)
        stderr = command.communicate()[1]
    if number == signal.SIGINT:
        assert stderr.endswith(f"gramway fetch {job}\n")
    else:
        gate.send()
    expected = (8, "half\n") if number == signal.SIGINT else (0, "whole\n")
    assert (site.gramway("wait", job, cwd="/").returncode, Path("r").read_text()) == expected


def test_all_new_or_changed_files_are_fetched_if_no_results_are_named(site):
    Path("far").mkdir()
    for name in ("kept", "changed"):
        Path("far", name).write_text("old\n")
    script = "echo new >changed; mkdir -p a/b; echo 1 >a/b/f; chmod +x a/b/f; ln -s kept link"
    job = submit_and_wait(site, "--in", "far/*", "/bin/sh", "-c", script)
    assert re.search(rf"{job.split('/')[-2][:8]}.* files ", site.gramway("jobs").stdout)
    assert "fetched 3 files" in site.gramway("fetch", job, "--to", "new/here").stdout
    assert files_in("new/here") == {"changed": "new\n", "a/b/f": "1\n", "link": "old\n"}
    assert os.access("new/here/a/b/f", os.X_OK)
    assert (status(site, job)["results"]["waiting"], directory_of(site, job).exists()) == (
        [],
        False,
    )
    assert "no files are waiting" in site.gramway("fetch", job).stdout


def test_a_job_that_creates_no_file_leaves_no_directory(site):
    Path("in").touch()
    job = submit_and_wait(site, "--in", "in", "/bin/true")
    eventually(lambda: not directory_of(site, job).exists())
    assert site.gramway("wait", job).stderr == ""


def test_fetch_all_takes_only_jobs_that_have_ended(new_site):
    site, gate = new_site(), Pipe("gate")
    running = submit(site, "--out", "late", "/bin/sh", "-c", f"touch late; read _ <{gate.path}")
    submit_and_wait(site, "--out", "early", "/bin/touch", "early")
    assert site.gramway("fetch", "--all", cwd="/").returncode == 0
    assert (Path("early").exists(), Path("late").exists()) == (True, False)
    refused = site.gramway("fetch", running)
    assert (refused.returncode, "gramway wait" in refused.stderr) == (94, True)
    gate.send()
    assert (site.gramway("wait", "--all").returncode, Path("late").exists()) == (0, True)
    assert site.gramway("fetch", "--all").stdout == "No job has files waiting.\n"


@pytest.mark.parametrize(("command", "exit_status"), [("wait", 3), ("fetch", 0)])
def test_all_names_a_job_that_had_failed_with_no_files_once(new_site, command, exit_status):
    site = new_site()
    submit_and_wait(site, "/bin/true")
    failed = submit_and_wait(site, "/bin/sh", "-c", "exit 3")
    site.gramway("cancel", submit(site, "--hold", "start", "/bin/true"), check=True)
    first, second = (site.gramway(command, "--all") for _ in "12")
    assert (first.returncode, first.stderr) == (exit_status, f"gramway: {failed} exited with 3\n")
    assert (second.returncode, second.stderr) == (0, "")


def test_wait_all_reports_a_failed_job_that_was_submitted_by_gram(new_site):
    site, env = new_site(), {"GRAMWAY_PROTOCOL": "gram"}
    job = site.gramway("submit", "/bin/sh", "-c", "exit 3", env=env, check=True).stdout.strip()
    with site.connect() as client:
        client.job(job).wait()
    assert [site.gramway("wait", "--all", env=env).returncode for _ in "12"] == [3, 0]
    assert site.gramway("ls", job, env=env).stderr.endswith("; unset GRAMWAY_PROTOCOL\n")


def test_a_job_with_no_files_can_be_submitted_without_a_state_folder(site):
    done = site.gramway("submit", "/bin/true", env={"XDG_STATE_HOME": "/dev/null"})
    assert (done.returncode, done.stderr) == (0, "")


def test_wait_all_fetches_a_submit_file_s_results_after_keep_days(new_site):
    site = new_site(QUICK_EXPIRY)
    executable(Path("sim"), '[ "$1" = 0 ] || { echo said; echo 42 >result.txt; }')
    Path("x.sub").write_text(
        "executable = sim\narguments = $(Process)\noutput = o$(Process)\nqueue 2"
    )
    with site.connect() as client:
        for job in submit(site, "-f", "x.sub").split():
            client.job(job).wait()
    wait_for_expiry(site)
    done = site.gramway("wait", "--all")
    assert (done.returncode, done.stderr) == (0, "")
    assert [Path(name).read_text() for name in ("o0", "o1", "result.txt")] == ["", "said\n", "42\n"]


def test_output_expires_only_once_it_has_been_read_to_its_end(expiring_site):
    with expiring_site.connect() as client:
        (job := client.submit(sh("seq 3"))).wait()
        assert expiring_site.gramway("logs", "-n", 1, job.id).stdout == "3\n"
        wait_for_expiry(expiring_site)
        assert job.status().results_waiting == ("stdout",)
        assert job.output() == b"1\n2\n3\n"
        eventually(lambda: is_deleted(job))


def test_a_multi_request_does_not_expire_while_a_subjob_has_unread_output(expiring_site):
    job = expiring_site.submit(f"+(&(executable=/bin/echo)(arguments=kept){KEPT})")
    expiring_site.gramway("wait", job.contact, check=True)
    wait_for_expiry(expiring_site)
    assert expiring_site.gramway("logs", job.contact).stdout == "kept\n"


def test_files_that_could_not_be_staged_out_do_not_expire(expiring_site):
    job = submit_and_wait(
        expiring_site, "--out", "r=file:/no/such/folder/r", "/bin/sh", "-c", "echo 42 >r"
    )
    wait_for_expiry(expiring_site)
    assert "gramway fetch" in expiring_site.gramway("wait", job).stderr
    # `wait` does not fetch files that were meant for a URL, because they may be very large.
    assert not Path("r").exists()
    assert (expiring_site.gramway("fetch", job).returncode, Path("r").read_text()) == (0, "42\n")


@pytest.mark.parametrize("place", [[], ["--dir", "own"]], ids=["fresh", "own directory"])
def test_a_file_not_sent_to_its_url_is_kept_after_the_other_results_are_fetched(
    expiring_site, place
):
    flags = *place, "--out", "a", "--out", "b=file:/no/such/folder/b"
    job = submit_and_wait(expiring_site, *flags, "/bin/touch", "a", "b")
    assert (expiring_site.gramway("wait", job).returncode, os.listdir()) == (155, ["a"])
    wait_for_expiry(expiring_site)
    expiring_site.gramway("fetch", job, check=True)
    assert sorted(os.listdir()) == ["a", "b"]


def test_a_misspelt_result_fails_one_fetch_of_all_jobs_and_keeps_its_files(new_site):
    site = new_site()
    job = submit_and_wait(site, "--out", "reslt", "/bin/touch", "result")
    assert site.gramway("fetch", "--all").returncode == 155
    for command in ("fetch", "wait"):
        done = site.gramway(command, "--all")
        assert (done.returncode, f"gramway ls {job}" in done.stderr) == (0, True)
    assert site.gramway("fetch", job).returncode == 155
    assert "result" in site.gramway("ls", job).stdout


def test_fetch_downloads_unsent_files_from_a_directory_that_the_owner_chose(site):
    job = submit_and_wait(
        site, "--dir", "own", "--out", "b=file:/no/such/folder/b", "/bin/touch", "b"
    )
    assert (site.gramway("fetch", job).returncode, os.listdir()) == (0, ["b"])


def test_results_that_a_submit_file_does_not_name_stay_at_the_site(new_site):
    site = new_site(QUICK_EXPIRY)
    executable(Path("sim"), "mkdir d; echo 1 >d/a; echo 2 >b; echo lost; echo why >&2")
    Path("x.sub").write_text("executable = sim\noutput = /dev/null\nqueue")
    job = submit(site, "-f", "x.sub")
    assert site.gramway("wait", job, check=True).stderr.endswith(f"gramway fetch {job}\n")
    wait_for_expiry(site)
    assert (site.gramway("wait", "--all").returncode, Path("d").exists()) == (0, False)
    assert status(site, job)["results"]["waiting"] == ["files", "stderr"]
    site.gramway("fetch", "--all", cwd="/", check=True)
    assert files_in().keys() == {"sim", "x.sub", "b", "d/a"}
    assert status(site, job)["results"]["waiting"] == ["stderr"]


def test_a_scratch_folder_that_is_held_before_clean_up_is_kept_as_a_result(expiring_site, new_site):
    """The commands of the first release run a submit file's job in this way."""
    held = sh("echo 42 >r", "(scratch_dir=.)(directory=$(SCRATCH_DIRECTORY))(hold_state=clean-up)")
    limited = new_site(f"{QUICK_EXPIRY}\nkeep_results_days = 0.00001")
    kept, removed = (site.submit(held).contact for site in (expiring_site, limited))
    expiring_site.gramway("wait", kept, check=True)
    wait_for_expiry(expiring_site)
    assert (expiring_site.gramway("fetch", kept).returncode, files_in()) == (0, {"r": "42\n"})
    eventually(lambda: status(limited, removed)["results"]["removed"] == ["files"])


def test_output_that_could_not_be_saved_does_not_count_as_read(site):
    job = submit_and_wait(site, "/bin/echo", "kept")
    assert site.command("sh", "-c", f"gramway logs {job} >/dev/full").returncode
    assert status(site, job)["results"]["waiting"] == ["stdout"]
    assert site.gramway("logs", job).stdout == "kept\n"
    eventually(lambda: status(site, job)["results"]["waiting"] == [])


@pytest.mark.parametrize("change", ["mv b a", "touch -r a t; cat b >a; touch -r t a; rm t"])
def test_an_input_that_changes_but_keeps_its_size_is_a_result(site, change):
    for name in "ab":
        Path(name).write_text(name)
    job = submit_and_wait(site, "--in", "a", "--in", "b", "/bin/sh", "-c", change)
    site.gramway("wait", job, check=True)
    assert files_in() == {"a": "b", "b": "b"}


@pytest.mark.parametrize("names", [[], ["--out", "r"]], ids=["no names", "other names"])
def test_files_that_run_does_not_fetch_stay_until_the_job_expires(site, expiring_site, names):
    Path("in").touch()
    line = ["run", "--in", "in", *names, "/bin/touch", "r", "other"]
    (message,) = site.gramway(*line, check=True).stderr.splitlines()
    directory = directory_of(site, job := message.split()[-1])
    assert (str(directory) in message, sorted(os.listdir(directory))) == (True, ["other", "r"])
    assert (site.gramway("wait", job).returncode, Path("other").exists()) == (0, False)
    site.gramway("get", job, "other", check=True)
    directory = directory_of(expiring_site, expiring_site.gramway(*line).stderr.split()[-1])
    eventually(lambda: not directory.exists())


def test_results_deleted_after_keep_results_days_are_reported(new_site):
    site = new_site(f"{QUICK_EXPIRY}\nkeep_results_days = 0.00001")
    job = submit_and_wait(site, "--out", "r", "/bin/sh", "-c", "echo said; touch r")
    eventually(lambda: not directory_of(site, job).exists())
    wait_for_expiry(site)
    pattern = r"the site deleted its unfetched files and stdout at \d{4}-\d\d-\d\d"
    assert re.search(pattern, site.gramway("status", job, check=True).stdout)
    for line in [("fetch", "--all"), ("wait", job), ("fetch", job), ("logs", job)]:
        done = site.gramway(*line)
        assert (done.returncode, bool(re.search(pattern, done.stderr))) == (75, True), line
    assert site.gramway("wait", "--all").returncode == 0  # The loss has already been reported.


def test_clean_and_scratch_dir_delete_a_job_s_files_as_the_owner_requested(site):
    job = submit_and_wait(site, "--out", "r", "/bin/touch", "r")
    site.gramway("clean", job, check=True)
    assert (directory_of(site, job).exists(), site.gramway("wait", job).returncode) == (False, 0)
    own = "(scratch_dir=.)(directory=$(SCRATCH_DIRECTORY))"
    unnamed, named = (
        submit_and_wait(site, "-x", own, *out, "/bin/touch", "r") for out in ([], ["--out", "r"])
    )
    scratch = [site.home / f"gram_scratch_{job.split('/')[-2]}" for job in (unnamed, named)]
    eventually(lambda: not scratch[0].exists())
    site.gramway("wait", named, check=True)
    assert (Path("r").exists(), scratch[1].exists()) == (True, False)


def test_file_clean_up_keeps_a_result_until_it_has_been_fetched(site):
    flags = "--dir", Path("made/here").absolute(), "--out", "r", "-x", "(file_clean_up=r temp)"
    job = submit_and_wait(site, *flags, "/bin/touch", "r", "temp", "other")
    eventually(lambda: sorted(os.listdir("made/here")) == ["other", "r"])
    site.gramway("wait", job, check=True)
    assert (Path("r").exists(), os.listdir("made/here")) == (True, ["other"])


def test_an_interrupted_fetch_is_completed_by_the_next_fetch(site):
    """The command blocks on a named pipe that has the path of one result."""
    executable(
        Path("sim"), "mkdir d; for n in $(seq 100 599); do echo $n >d/$n; done; echo 1 >stop"
    )
    outputs = ", ".join([*(f"d/{n}" for n in range(100, 300)), "stop", "d"])
    Path("x.sub").write_text(
        f"executable = sim\ntransfer_output_files = {outputs}\nlog = log\nqueue"
    )
    stop = Pipe("stop")
    with site.spawn("gramway", "run", "-f", "x.sub", stderr=subprocess.PIPE) as command:
        eventually(Path("299").exists)
        command.send_signal(signal.SIGINT)
        job = command.communicate()[1].split()[-1]
    assert not Path("d").exists()
    first = Path("100").stat().st_ino
    Path("150").unlink()
    stop.path.unlink()
    done = site.gramway("wait", job)
    assert (done.returncode, done.stderr, Path("100").stat().st_ino) == (0, "", first)
    assert files_in("d") == {str(n): f"{n}\n" for n in range(100, 600)}
    assert sorted(map(str, Path().glob("[0-9]*"))) == [str(n) for n in range(100, 300)]
    assert Path("log").read_text().count("Job terminated") == 1
    actions = [record["action"] for record in site.audit() if str(record.get("job")) in job]
    assert "read_file" not in actions
    assert actions.count("read_results") <= 3  # There is no request for each file.


def test_releasing_a_job_twice_loses_no_result(site):
    executable(Path("sim"), "echo 42 >r")
    Path("x.sub").write_text("executable = sim\nhold = true\nqueue")
    job = submit(site, "-f", "x.sub")
    assert [site.gramway("release", job).returncode for _ in range(2)] == [0, 94]
    assert (site.gramway("wait", job).returncode, Path("r").read_text()) == (0, "42\n")


def test_a_local_file_that_is_edited_while_the_job_runs_is_not_replaced(site):
    started, gate = Pipe("started"), Pipe("gate")
    for name in ("code.txt", "both.txt", "stale.txt"):
        Path(name).write_text("old\n")
    script = f"echo job | tee both.txt >stale.txt; echo >{started.path}; read _ <{gate.path}"
    flags = "--in", "code.txt", "--in", "both.txt", "--out", "*"
    with site.spawn(
        "gramway", "run", *flags, "/bin/sh", "-c", script, stderr=subprocess.PIPE
    ) as command:
        started.receive()
        for name in ("code.txt", "both.txt"):
            Path(name).write_text("mine\n")
        gate.send()
        (message,) = command.communicate()[1].splitlines()
    assert "both.txt has changed since the job was submitted" in message
    assert files_in() == {
        **dict.fromkeys(["code.txt", "both.txt"], "mine\n"),
        **dict.fromkeys([message.split()[-1], "stale.txt"], "job\n"),
    }


def test_a_local_folder_that_is_moved_into_place_after_submission_keeps_its_files(site):
    Path("keep").mkdir()
    Path("keep/r").write_text("mine")
    job = submit_and_wait(site, "--out", "d", "/bin/sh", "-c", "mkdir d; touch d/a d/r")
    Path("keep").rename("d")
    site.gramway("wait", job, check=True)
    assert files_in("d") == {"a": "", "r": "mine", f"r.{job.split('/')[-2][:8]}": ""}


def test_files_staged_out_to_the_client_replace_neither_an_edit_nor_each_other(client):
    out = {"file_stage_out": [("r", gramway.local("r"))], "hold_state": "start"}
    jobs = [
        client.submit(executable="/bin/sh", arguments=["-c", f"echo {n} >r"], **out)
        for n in range(2)
    ]
    Path("r").write_text("mine\n")
    with pytest.warns(UserWarning, match="saved as r.new"):  # noqa: PT031
        for job in jobs:
            job.release()
            job.wait()
    assert files_in() == {"r": "mine\n", "r.new": "0\n", "r.new.2": "1\n"}


def test_a_job_that_runs_in_the_client_s_folder_leaves_one_copy_of_a_result(site):
    done = site.gramway("run", "--dir", Path.cwd(), "--out", "r", "/bin/touch", "r")
    assert (done.returncode, done.stderr, os.listdir()) == (0, "", ["r"])


def test_fetching_into_another_folder_replaces_no_file(site):
    Path("old").mkdir()
    Path("old/r").write_text("mine")
    job = submit_and_wait(site, "--out", "r", "/bin/touch", "r")
    assert "cannot create the folder" in site.gramway("fetch", job, "--to", "old/r").stderr
    site.gramway("fetch", job, "--to", "old", check=True)
    assert sorted(files_in("old").values()) == ["", "mine"]


def test_a_result_that_is_a_file_instead_of_a_folder_is_saved_inside_the_destination(site):
    Path("here").mkdir()
    executable(Path("here/sim"), "echo 42 >out")
    Path("here/x.sub").write_text("executable = sim\ntransfer_output_files = out/\nqueue")
    site.gramway("run", "-f", "x.sub", cwd="here", check=True)
    assert (os.listdir(), Path("here/out").read_text()) == (["here"], "42\n")


def test_five_jobs_with_the_same_file_names_keep_five_results(site):
    executable(Path("sim"), 'echo same >r.txt; echo "$1"')
    Path("x.sub").write_text(
        "executable = sim\narguments = $(Process)\noutput = o\nerror = e\nqueue 5"
    )
    done = site.gramway("run", "-f", "x.sub", check=True)
    assert [path.read_text() for path in Path().glob("r.txt*")] == ["same\n"] * 5
    assert sorted(int(path.read_text()) for path in Path().glob("o*")) == [0, 1, 2, 3, 4]
    assert {line.split()[-1] for line in done.stderr.splitlines()} == {
        str(path) for path in Path().glob("[or]*.*.*")
    }
    assert list(map(str, Path().glob("e*"))) == ["e"]


def test_a_dag_node_replaces_only_the_results_of_its_ancestors(site):
    executable(Path("sim"), 'echo "$1" >r')
    Path("x.sub").write_text("executable = sim\narguments = $(JOB)\nqueue")
    nodes = "".join(f"JOB {name} x.sub\n" for name in "ABC")
    Path("x.dag").write_text(f"{nodes}PARENT A CHILD B\nPRIORITY C -1\n")
    site.gramway("dag", "--max-jobs", 1, "x.dag", check=True)
    with Path("x.dag").open("a") as file:
        file.write("JOB D x.sub\n")
    site.gramway("dag", "x.dag", check=True)
    assert Path("r").read_text() == "B\n"
    assert sorted(path.read_text() for path in Path().glob("r.*")) == ["C\n", "D\n"]


def test_fetching_a_job_that_another_client_submitted_replaces_no_file(site):
    job = submit_and_wait(site, "--out", "r", "/bin/sh", "-c", "echo job >r")
    Path("other").mkdir()
    Path("other/r").write_text("mine\n")
    os.utime("other/r", (0, 0))
    site.gramway("fetch", job, cwd="other", env={"HOME": os.getcwd()}, check=True)
    assert [path.read_text() for path in sorted(Path("other").iterdir())] == ["mine\n", "job\n"]


def test_a_job_s_results_cannot_replace_hidden_files_or_write_through_links(site):
    for name in ("precious/f", "here/.config/f", "here/.profile"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")
    Path("here/link").symlink_to("../precious")
    before = files_in()
    script = "mkdir link .config; touch link/f .config/f .profile; ln -s /etc/passwd out"
    Path("in").touch()
    job = submit_and_wait(site, "--in", "in", "/bin/sh", "-c", script)
    site.gramway("fetch", job, "--to", "here", check=True)
    assert before.items() <= files_in().items()
    suffix = job.split("/")[-2][:8]
    new = {"in", f"here/.profile.{suffix}", f"here/.config.{suffix}/f", f"here/link.{suffix}/f"}
    assert files_in().keys() - before.keys() == new
    assert os.listdir(directory_of(site, job)).count("out") == 1


def test_a_job_s_results_cannot_create_or_change_the_user_s_configuration_files(site):
    Path("proj/.git").mkdir(parents=True)
    Path("proj/.git/config").write_text("mine")
    Path("in").touch()
    script = "mkdir -p proj/.git; touch proj/.git/config .profile"
    at_home = {"env": {"HOME": os.getcwd()}, "check": True}
    job = site.gramway("submit", "--in", "in", "/bin/sh", "-c", script, **at_home).stdout.strip()
    site.gramway("wait", job, **at_home)
    assert (Path("proj/.git/config").read_text(), Path(".profile").exists()) == ("mine", False)
    assert len([*Path().glob(".profile.*"), *Path().glob("proj/.git.*/config")]) == 2


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("r", "other"),
        ("other", "other"),
        ("*.png", ".bashrc"),
        ("d", "d/../../x"),
        ("./", "/etc/x"),
    ],
)
def test_a_site_cannot_send_a_file_that_was_not_requested(name, path):
    with pytest.raises(ValueError, match=r"not requested|lead out"):
        OutputPlan(directory="/here", names=["r", "*.png", "d", "./"]).place_of(name, path)


def test_only_the_request_can_name_a_file_outside_the_directory(site):
    Path("far").write_text("far")
    Path("here").mkdir()
    job = submit_and_wait(site, "--out", Path("far").absolute(), "/bin/true")
    request = {"names": ["/etc/passwd", "../.."]}
    response = site.https().post(f"/jobs/{job.split('/')[-2]}/results", json=request)
    assert [json.loads(line).get("kind") for line in response.iter_lines()] == [
        None,
        "error",
        "error",
    ]
    site.gramway("fetch", job, "--to", "here", check=True)
    assert files_in("here") == {"far": "far"}


def private_environment():
    return {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd()}


def test_a_private_site_says_where_the_files_are_if_an_out_name_is_misspelt():
    line = "gramway", "run", "--out", "reslt", "/bin/sh", "-c", "echo 42 >result"
    done = run(*line, env=private_environment())
    assert (done.returncode, "gramway get" in done.stderr) == (155, False)
    assert files_in(done.stderr.split()[-1]) == {"result": "42\n"}


def test_a_private_site_leaves_the_files_and_output_of_an_interrupted_job():
    started, _ = Pipe("started"), Pipe("gate")
    executable(Path("sim"), f"echo said; echo 42 >r; echo >{started.path}; read _ <{_.path}")
    Path("x.sub").write_text("executable = sim\noutput = o\nqueue")
    line = ["gramway", "run", "-f", "x.sub"]
    with Process(line, env=private_environment(), stderr=subprocess.PIPE, text=True) as command:
        started.receive()
        command.send_signal(signal.SIGINT)
        output, folder = (line.split()[-1] for line in command.communicate()[1].splitlines())
    assert (Path(output).read_text(), Path(folder, "r").read_text()) == ("said\n", "42\n")


def test_a_rerun_saves_its_results_to_the_same_paths(site):
    executable(Path("sim"), 'echo "$GRAMWAY_JOB_ID" | tee r')
    Path("x.sub").write_text(
        'executable = sim\noutput = o\ntransfer_output_remaps = "r = s"\nqueue'
    )
    site.gramway("wait", first := submit(site, "-f", "x.sub"), check=True)
    second = site.gramway("rerun", first, "--send-files", cwd="/", check=True).stdout.strip()
    site.gramway("wait", second, cwd="/", check=True)
    assert Path("o").read_text() == Path("s").read_text() == f"{second.split('/')[-2]}\n"


def test_the_library_fetches_the_results_that_exist_and_reports_the_missing_ones(client):
    job = client.submit(
        executable="/bin/touch", arguments="a", results=["a", "b"], hold_state="start"
    )
    assert refusal(job.fetch)[0] == 94
    job.release()
    job.wait()
    Path("a").write_text("mine")
    with pytest.warns(UserWarning, match="has changed"), pytest.raises(gramway.Error, match='"b"'):
        job.fetch()
    assert files_in() == {"a": "mine", f"a.{job.id[:8]}": ""}


def test_the_library_reports_that_a_command_has_already_fetched_the_results(site, client):
    (job := client.submit(executable="/bin/touch", arguments="r", results="r")).wait()
    site.gramway("fetch", job.id, check=True)
    assert "have been fetched before" in refusal(job.fetch)[1]


def test_a_results_response_with_missing_files_is_an_error():
    totals = b'{"files": 1, "bytes": 0, "others": 0}\n'
    assert refusal(list, ResultsResponse(iter([totals])).entries())[0] == Code.BAD_MESSAGE
