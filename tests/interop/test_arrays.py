"""Arrays on the real schedulers, at a shared site and at an SSH site."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from lab import schedulers
from support.laptops import HPC
from support.processes import Pipe, eventually

pytestmark = [pytest.mark.timeout(300), pytest.mark.usefixtures("lab")]


def sh(site, client, code, **attributes):
    arguments = ["-c", code, "{}"]
    return client.submit(
        executable="/bin/sh", arguments=arguments, directory=site.work, **attributes
    )


on_each_scheduler = pytest.mark.parametrize(
    ("kind", "id_variable"),
    [("slurm", "SLURM_ARRAY_JOB_ID"), ("gridengine", "JOB_ID"), ("condor", "CONDOR_CLUSTER")],
)


@on_each_scheduler
def test_an_array_is_the_scheduler_s_own_and_keeps_its_limit(lab, kind, id_variable):
    code = f"mkdir lock && echo $0 ${id_variable} && sleep 0.3 && rmdir lock && exit $(($0 == 7))"
    with lab.site(kind) as site, site.connect("ada", "it") as client:
        job = sh(site, client, code, array="3-11:2%1", pack=2)
        status = job.wait()
        assert (status.exit_code, [task.index for task in job.tasks("failed")]) == (1, [7])
        expected = sorted(f"{index} {status.scheduler_id}" for index in range(3, 12, 2))
        assert sorted(job.output().decode().splitlines()) == expected

        started = Pipe(site.work / "started")
        job = sh(site, client, "echo $0; echo >started; sleep 600", array="1-4%1", pack=2)
        started.receive()
        tasks = job.cancel().tasks
        assert (tasks.failed, tasks.never_started, job.output()) == (1, 3, b"1\n")


@contextmanager
def cluster_with_low_limits(kind):
    condor_limits = {"_CONDOR_MAX_JOBS_PER_SUBMISSION": "8", "_CONDOR_MAX_JOBS_PER_OWNER": "12"}
    with schedulers.cluster(kind, **condor_limits) as cluster:
        if kind == "slurm":
            with Path(cluster.environment["SLURM_CONF"]).open("a") as settings:
                settings.write("MaxArraySize=7\nMaxJobCount=15\nMinJobAge=2\n")
            cluster.lose_state()
        elif kind == "gridengine":
            text = cluster.run("qconf", "-sconf").partition("\n")[2]
            for name, value in [("max_aj_tasks", 8), ("max_u_jobs", 2)]:
                text = re.sub(f"{name} .*", f"{name} {value}", text)
            Path("global").write_text(text)
            cluster.run("qconf", "-Mconf", str(Path("global").absolute()))
        yield cluster


@on_each_scheduler
def test_an_array_is_split_at_the_scheduler_s_real_limits(lab, kind, id_variable):
    with (
        cluster_with_low_limits(kind) as cluster,
        lab.site(kind, command_environment=cluster.environment) as site,
        site.connect("ada", "it") as client,
    ):
        job = sh(site, client, f"echo $0 ${id_variable}", array="1-17")
        assert job.wait().tasks.done == 17
        indices, ids = zip(*map(bytes.split, job.output().splitlines()), strict=True)
        assert sorted(map(int, indices)) == list(range(1, 18))
        assert 3 <= len(set(ids)) <= 8


@pytest.fixture(scope="module")
def slurm(lab):
    with lab.site("slurm") as site, site.connect("ada", "it") as client:
        yield site, client


def test_a_pack_that_slurm_ends_keeps_its_finished_tasks(slurm):
    site, client = slurm
    started = Pipe(site.work / "pack")
    job = sh(site, client, "[ $0 != 2 ] || { echo >pack; sleep 600; }", array="1-6", pack=4)
    started.receive()
    site.cluster.run("scancel", f"{eventually(lambda: job.status().scheduler_id)}_1")
    job.wait()
    states = ["done", "failed", "never_started", "never_started", "done", "done"]
    assert [task.state for task in job.tasks()] == states


def test_packs_that_are_removed_from_the_queue_never_start(slurm):
    site, client = slurm
    job = sh(site, client, "true", array="1-3", start_time="2099-01-01T00:00Z")
    site.cluster.run("scancel", eventually(lambda: job.status().scheduler_id))
    status = job.wait()
    assert (status.state, status.tasks.never_started) == ("FAILED", 3)


def test_a_requeued_pack_skips_the_tasks_that_it_has_finished(slurm):
    site, client = slurm
    started = Pipe(site.work / "requeue")
    code = "echo $0; [ $0 = 2 ] && mkdir again || exit 0; echo $SLURM_JOB_ID >requeue; sleep 600"
    job = sh(site, client, code, array="1-3", pack=3, requeue=True)
    site.cluster.run("scontrol", "requeue", job_id := started.receive())
    eventually(lambda: "PENDING" in site.cluster.run("squeue", "-ho", "%T", "-j", job_id))
    # Slurm fails a job that starts again within the same second.
    site.cluster.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")
    assert (job.wait().exit_code, job.output()) == (0, b"1\n2\n2\n3\n")


def test_the_tasks_of_a_rerun_see_the_range_of_the_whole_array(slurm):
    names = " ".join(f"$SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX", "STEP"))
    job = sh(*slurm, f"echo {names}; exit $(($0 == 8))", array="0-12:4", pack=4)
    for _ in range(2):
        job.wait()
        job = job.rerun(failed=True)
    assert (job.wait().tasks.total, job.output()) == (1, b"8 4 0 12 4\n")


def test_a_task_can_have_several_processes(slurm):
    job = sh(*slurm, "echo $0 $GRAMWAY_RANK", each=["a b", "c"], pack=2, count=2, host_count=2)
    assert job.wait().exit_code == 0
    assert sorted(job.task(0).output().splitlines()) == [b"a b 0", b"a b 1"]


def test_a_held_array_is_released_in_slurm(slurm):
    site, client = slurm
    job = sh(site, client, "true", array="1-3", start_time="2099-01-01T00:00Z")
    job_id = eventually(lambda: job.status().scheduler_id)
    reason = ["squeue", "-ho", "%r", "-j", job_id]
    assert (job.hold().held_before, site.cluster.run(*reason)) == ("start", "JobHeldUser\n")
    assert (job.release().held_before, "Held" in site.cluster.run(*reason)) == (None, False)
    assert job.cancel().tasks.never_started == 3


def test_a_script_s_array_goes_on_while_its_user_is_away(new_user):
    user = new_user()
    Path("job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --array=10-12%2\n#SBATCH -e logs/%3a.err\n"
        'until [ -e "$HOME/go" ]; do sleep 0.1; done\n'
        "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT; echo oops >&2; echo >>~/ran\n"
    )
    job = user.submit("job.sbatch")
    number = user.status(job)["scheduler_id"]
    user.output("logout", HPC)
    (user.remote_home / "go").touch()
    eventually(lambda: user.remote_text("ran") == "\n" * 3, 90)
    user.output("wait", job)
    assert Path(f"slurm-{number}_11.out").read_text() == "11/3\n"
    assert Path("logs/012.err").read_text() == "oops\n"
    eventually(lambda: not list(user.remote_home.glob("gramway-jobs/*")))


def test_an_array_is_split_to_fit_the_scheduler_and_the_rest_waits(new_user):
    user = new_user()
    user.wrap(
        "sbatch",
        """size=$(echo "$*" | sed -n 's/.*--array=1-\\([0-9]*\\).*/\\1/p')
        [ "${size:-1}" -le 3 ] || { echo Invalid job array specification >&2; exit 1; }
        [ "$(squeue --me -hr | wc -l)" -le 3 ] || { echo QOSMaxSubmitJobPerUserLimit >&2; exit 1; }
        real "$@" """,
    )
    code = "until [ -e go ]; do sleep 0.1; done; mkdir lock && echo $0 && sleep 0.1 && rmdir lock"
    done = user.gramway("submit", "-r", HPC, "--array", "100-111%1", "sh", "-c", code, "{}")
    assert ("6 tasks do not fit" in done.stderr, "--pack" in done.stderr) == (True, True)
    (user.remote_home / "go").touch()
    job = done.stdout.strip()
    assert json.loads(user.output("wait", "--json", job))["tasks"]["done"] == 12
    assert sorted(user.output("logs", job).split()) == [str(index) for index in range(100, 112)]


def test_a_login_node_without_a_scheduler_and_the_executor_run_arrays(new_user):
    user = new_user()
    printed = user.output("run", "-r", f"{HPC}/fork", "--array", "1-50", "echo", "{}")
    assert sorted(map(int, printed.split())) == list(range(1, 51))
    program = f"""
import gramway, os, sys
with gramway.Executor("{HPC}", cpus=2, python=os.path.realpath(sys.executable)) as pool:
    print(*pool.map(lambda n: n * int(os.environ["SLURM_CPUS_PER_TASK"]), range(6), chunksize=3))
"""
    assert user.command("python", "-c", program).stdout == "0 2 4 6 8 10\n"


def test_a_child_finds_the_results_that_were_fetched_while_it_waited(new_user):
    user = new_user()
    parent = user.submit("--array", "1-2", "--out", "r*", "sh", "-c", "echo $0 >r$0", "{}")
    code = 'until [ -e go ]; do sleep 0.1; done; cat "$GRAMWAY_PARENT_DIR"/task-*/r*'
    child = user.submit("--after", parent, "sh", "-c", code)
    user.output("wait", parent)
    (user.remote_home / "go").touch()
    user.output("wait", child)
    assert (user.output("logs", child), Path("r2").read_text()) == ("1\n2", "2\n")
