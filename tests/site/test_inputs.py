"""A job runs with the inputs that it had at submission, in the right directory and queue."""

import multiprocessing
import sys
from pathlib import Path

import pytest

import gramway
from clients.condor.dag.journal import records_in
from gass import snapshots
from gsi.credential import key_pem, new_key
from support.clusters import section
from support.fakes import executable
from support.gram import refusal
from support.processes import Pipe, eventually
from support.rsl import sh

KEY = key_pem(new_key()).decode()


def cat_job(**more):
    return {"executable": "/bin/cat", "stdin": gramway.local("params"), **more}


def outputs_of(jobs):
    return [job.wait().exit_code == 0 and job.output().decode() for job in jobs]


@pytest.mark.parametrize("is_large", [False, True], ids=["copied", "too large to copy"])
@pytest.mark.parametrize("way", ["submit", "submit_many"])
def test_each_job_gets_its_input_file_as_it_was_at_submission(client, monkeypatch, way, is_large):
    if is_large:
        monkeypatch.setattr(snapshots, "MAX_FILE_BYTES", 0)

    def descriptions():
        for number in range(8):
            Path("params").write_text(str(number))
            yield cat_job()
        Path("params").unlink()

    many = way == "submit_many"
    jobs = client.submit_many(descriptions()) if many else list(map(client.submit, descriptions()))
    assert outputs_of(jobs) == list("01234567")


def test_each_job_gets_its_program_and_folders_as_they_were_at_submission(client):
    Path("data").mkdir()
    jobs = []
    for number in range(3):
        executable(Path("sim"), f"echo {number} data/*")
        Path(f"data/{number}").touch()
        inputs = [(gramway.local("data/"), "data/")]
        jobs.append(
            client.submit(
                executable=gramway.local("sim"), file_stage_in=inputs, hold_state="stage-in"
            )
        )
    for job in jobs:
        job.release()
    assert outputs_of(jobs) == ["0 data/0\n", "1 data/0 data/1\n", "2 data/0 data/1 data/2\n"]


def test_a_large_input_that_changes_after_submission_fails_its_job(client, monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_FILE_BYTES", 0)
    Path("params").write_text("old")
    job = client.submit(cat_job(hold_state="stage-in"))
    Path("params").write_text("newer")
    job.release()
    assert "has changed since the job was submitted" in job.wait().reason


def test_closing_a_site_waits_until_its_jobs_have_their_inputs(site, client):
    Path("params").write_text("sent")
    with site.connect() as closed_early:
        jobs = closed_early.submit_many([cat_job()] * 20)
    assert outputs_of(client.job(job.id) for job in jobs) == ["sent"] * 20


def test_a_subjob_gets_its_input_file_as_it_was_at_submission(site):
    Path("params").write_text("old")
    proxy, trust = site.environment()["X509_USER_PROXY"], site.settings.trust_folder
    with gramway.coallocate(
        [cat_job(label="a")], site=site.address, proxy=proxy, trust=trust
    ) as group:
        Path("params").write_text("new")
        assert (group.wait(), group.job("a").output()) == (0, b"old")


def write_dag_with_held_node():
    """Write a DAG with one node, whose PRE script writes its input and whose job is held."""
    executable(Path("write"), 'echo "$1" >params')
    Path("a.rsl").write_text(
        f"&(executable=/bin/cat)(stdin=$(GLOBUSRUN_GASS_URL)/./params)(stdout={Path.cwd()}/seen)"
        "(hold_state=stage-in)"
    )
    Path("w.dag").write_text("JOB A a.rsl\nSCRIPT PRE A write first\n")


def contact_of_node():
    def read_contact():
        jobs = (record := records_in(Path("w.dag.journal")).get("A")) and record.jobs
        return jobs and jobs[0]["contact"]

    return eventually(read_contact)


def test_a_dag_node_gets_its_input_file_as_it_was_at_submission(site):
    write_dag_with_held_node()
    with site.spawn("gramway", "dag", "w.dag") as command:
        job = contact_of_node()
        Path("params").write_text("second\n")
        site.gramway("release", job, check=True)
        command.communicate()
    assert (command.returncode, Path("seen").read_text()) == (0, "first\n")


def test_a_dag_node_fails_if_its_input_changed_while_no_command_ran(site):
    write_dag_with_held_node()
    with site.spawn("gramway", "dag", "w.dag") as command:
        job = contact_of_node()
        command.kill()
    Path("params").write_text("second\n")
    site.gramway("release", job, check=True)
    done = site.gramway("dag", "w.dag")
    assert (done.returncode, "A: failed" in done.stderr, Path("seen").exists()) == (1, True, False)


def test_library_jobs_that_stage_out_one_name_have_a_directory_each(client):
    gates = [Pipe(f"gate{number}") for number in range(2)]
    jobs = client.submit_many(
        {
            "executable": "/bin/sh",
            "arguments": ["-c", f"echo {number} >out.txt; echo >{gate.path}; read _ <{gate.path}"],
            "file_stage_out": [("out.txt", gramway.local(f"out{number}"))],
        }
        for number, gate in enumerate(gates)
    )
    for step in (Pipe.receive, Pipe.send):  # Both jobs write their file before either ends.
        list(map(step, gates))
    assert [job.wait().exit_code for job in jobs] == [0, 0]
    assert [Path(f"out{number}").read_text() for number in range(2)] == ["0\n", "1\n"]


def test_a_program_from_the_home_folder_gets_a_fresh_directory_too(site, client):
    executable(site.home / "at-home", "pwd >where")
    job = client.submit(executable="at-home", file_stage_out=[("where", gramway.local("where"))])
    assert job.wait().exit_code == 0
    assert Path("where").read_text() == f"{site.home}/gramway-jobs/{job.id}\n"


def test_a_new_input_is_newer_than_the_last_job_s_result(site):
    line = "--dir", Path("work").absolute(), "--in", "in", "--out", "out", "/bin/sh", "-c"
    for text in "123":
        Path("in").write_text(text)
        site.gramway("run", *line, "[ out -nt in ] || cp in out", check=True)
        assert Path("out").read_text() == text


def test_a_python_program_sends_its_jobs_inputs_before_it_exits(site, client):
    Path("params").write_text("sent")
    job = "executable='/bin/cat', stdin=gramway.local('params')"
    program = f"import gramway; print(*(gramway.connect().submit({job}).id for _ in range(4)))"
    ids = site.command(sys.executable, "-c", program, check=True).stdout.split()
    assert outputs_of(map(client.job, ids)) == ["sent"] * 4


def test_with_max_jobs_1_each_node_gets_the_file_that_its_own_pre_script_wrote(site):
    executable(Path("write"), 'echo "$1" >params')
    Path("x.sub").write_text("executable = /bin/cat\ninput = params\noutput = $(JOB)\nqueue")
    Path("x.dag").write_text("".join(f"JOB {n} x.sub\nSCRIPT PRE {n} write {n}\n" for n in "ABC"))
    site.gramway("dag", "--max-jobs", 1, "x.dag", check=True)
    assert [Path(name).read_text() for name in "ABC"] == ["A\n", "B\n", "C\n"]


def write_parent_and_child(script):
    executable(Path("make"), f'echo "$1" >r; {script}')
    Path("make.sub").write_text("executable = make\narguments = $(JOB)\nqueue")
    Path("use.sub").write_text("executable = /bin/cat\ninput = r\noutput = $(JOB)\nqueue")


def test_a_dag_node_does_not_run_on_the_result_of_another_node_s_parent(site):
    write_parent_and_child("")
    Path("x.dag").write_text(
        "JOB A make.sub\nJOB B make.sub\nJOB CA use.sub\nJOB CB use.sub\n"
        "PARENT A CHILD CA\nPARENT B CHILD CB\nPRIORITY A 1\n"
    )
    for _ in range(2):  # The second command finds the conflict in the journal.
        done = site.gramway("dag", "--max-jobs", 1, "x.dag")
        assert (done.returncode, "r is not the file that B made" in done.stderr) == (1, True)
    next(Path().glob("r.*")).replace("r")
    site.gramway("dag", "x.dag", check=True)
    assert (Path("CA").read_text(), Path("CB").read_text()) == ("A\n", "B\n")


@pytest.mark.parametrize(("to", "seen"), [([], "A\n"), (["--to", "elsewhere"], None)])
def test_a_dag_node_runs_after_a_fetch_only_if_the_fetch_put_its_input_in_place(site, to, seen):
    gate = Pipe("gate")
    write_parent_and_child(f"read _ <{gate.path} || true")
    Path("r").write_text("stale\n")
    Path("w.dag").write_text("JOB A make.sub\nJOB C use.sub\nPARENT A CHILD C\n")
    with site.spawn("gramway", "dag", "w.dag") as command:
        job = contact_of_node()
        gate_writer = gate.path.open("w")  # This returns once the job's program is running.
        command.kill()
    gate_writer.close()
    with site.connect() as client:
        client.job(job).wait()
    site.gramway("fetch", job, *to, check=True)
    done = site.gramway("dag", "w.dag")
    assert (Path("C").read_text() if Path("C").exists() else None) == seen
    assert ("put them elsewhere" in done.stderr) is (seen is None)


def test_a_queue_is_refused_where_there_is_no_scheduler(new_site):
    site = new_site(sections=section("jobmanager-slurm", adapter="slurm"))
    hint = f"use a service that has queues: {site.address}/jobmanager-slurm"
    Path("multi.rsl").write_text("+(&(executable=/bin/true)(queue=short))")
    Path("x.sub").write_text("executable = /bin/true\nqueue")
    for line in ["run -q short /bin/true", "run -f multi.rsl", "run -x (queue=short) -f x.sub"]:
        done = site.gramway(*line.split())
        assert (done.returncode, hint in done.stderr) == (37, True), line
    with site.connect() as client:
        assert hint in refusal(client.submit, executable="/bin/true", queue="short")[1]
        assert list(client.jobs()) == []
    done = site.gramway("run", "-q", "short", "/bin/true", env={"GRAMWAY_SITE": ""})
    assert (done.returncode, "no site is named" in done.stderr) == (37, True)
    assert site.command("globus-job-run", site.address, "-q", "short", "/bin/true").returncode == 0


@pytest.mark.parametrize(
    "line", ["run -f x.sub", "run --in src/helper.py ./src/main.py", "run --in src ./src/main.py"]
)
def test_a_staged_program_runs_in_the_same_folder_as_its_inputs(site, line):
    Path("src").mkdir()
    Path("src/helper.py").write_text("STATUS = 7\n")
    Path("src/main.py").write_text(f"#!{sys.executable} -B\nimport helper\nexit(helper.STATUS)\n")
    Path("x.sub").write_text(
        "executable = src/main.py\ntransfer_input_files = src/helper.py\nqueue"
    )
    done = site.gramway(*line.split())
    assert (done.returncode, done.stderr, Path("main.py").exists()) == (7, "", False)


def test_an_input_with_the_program_s_name_does_not_replace_the_program(site):
    Path("other").mkdir()
    Path("other/sim").write_text("input\n")
    executable(Path("sim"), "cat sim")
    assert site.gramway("run", "--in", "other/sim", "./sim").stdout == "input\n"


def test_the_dir_flag_creates_a_missing_directory_and_the_attribute_does_not(site):
    done = site.gramway("run", "--dir", Path("new/deep").absolute(), "/bin/pwd")
    assert done.stdout == f"{Path.cwd()}/new/deep\n"
    assert site.gramway("run", "-x", "(directory=absent)", "/bin/true").returncode == 4


def test_private_keys_in_an_input_folder_are_skipped_with_a_warning(site, client):
    Path("env").mkdir()
    Path("env/ssh.py").write_text('START = "-----BEGIN OPENSSH PRIVATE KEY-----"\n')
    Path("env/id").write_text(KEY)
    done = site.gramway("run", "--in", "env", "/bin/ls", "env")
    assert (done.returncode, done.stdout) == (0, "ssh.py\n")
    assert f"private keys are not sent: {Path.cwd()}/env/id;" in done.stderr
    with pytest.warns(UserWarning, match="env/id"):
        job = client.submit(executable="/bin/ls", file_stage_in=[(gramway.local("env/*"), "./")])
    assert outputs_of([job]) == ["ssh.py\n"]
    assert site.gramway("run", "--in", "env/id", "/bin/ls").stdout == "id\n"


# Submitting many jobs and finding them again


def test_an_unmapped_username_fails_only_its_own_job_in_a_batch(client):
    first, refused, last = client.submit_many(
        [sh("true"), sh("true", "(username=nobody)"), sh("true")]
    )
    assert (first.wait().exit_code, refused.code, last.wait().exit_code) == (0, 7, 0)


SHARED = None


def submit_in_worker(number):
    Path(f"in{number}").write_text(str(number))
    stdin = gramway.local(f"in{number}")
    return SHARED.submit(executable="/bin/cat", stdin=stdin, count=min(number, 1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_site_works_in_the_workers_of_a_pool(client, monkeypatch):
    monkeypatch.setattr(f"{__name__}.SHARED", client)
    submit_in_worker(1).wait()  # This opens connections, which the workers inherit.
    with multiprocessing.get_context("fork").Pool(3) as pool:
        with pytest.raises(gramway.Error, match="count") as raised:
            pool.map_async(submit_in_worker, [0]).get(60)
        jobs = pool.map(submit_in_worker, range(2, 8))
    assert outputs_of(jobs) == list("234567")  # The pool has already killed its workers.
    jobs[0]._site.close()  # Unpickling the jobs created this `Site`.
    assert (raised.value.code, outputs_of([submit_in_worker(1)])) == (51, ["1"])


def test_failed_jobs_are_listed_with_their_exit_codes_and_commands(new_site):
    site = new_site()
    with site.connect(service="jobmanager-fork") as client:
        jobs = [client.submit(sh(f"exit {code}")) for code in (0, 3)]
        jobs.append(client.submit(executable="/absent"))
        list(gramway.as_finished(jobs))
        assert list(client.jobs(failed=True, service="fork")) == jobs[:0:-1]
    for command in (["jobs"], ["admin", "jobs", site.folder]):
        _, exited, failed = site.gramway(
            *command, "--failed", "--service", "fork"
        ).stdout.splitlines()
        assert (exited.split()[1:3], "sh -c 'exit 3'" in exited) == (["DONE", "3"], True)
        assert failed.split()[:2] == [jobs[2].id[:8], "FAILED"]


def test_depends_on_takes_a_short_id_or_a_job(client):
    first = client.submit(sh("exit 3"), hold_state="start")
    later = [
        client.submit(sh("true"), depends_on=dependency) for dependency in (first.id[:8], first)
    ]
    first.release()
    assert [first.contact in job.wait().reason for job in later] == [True, True]
    assert "no job of yours" in refusal(client.submit, sh("true"), runs_after="0000")[1]
