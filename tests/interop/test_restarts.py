"""Retries and checkpoints under real schedulers."""

import time
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from gram.errors import GramError
from gram.states import State
from support.clusters import start_in, until
from support.fakes import executable
from support.gram import output_of
from support.laptops import HPC
from support.processes import eventually

pytestmark = pytest.mark.timeout(400)

# It saves its count when it is warned, and has finished after two warnings.
WARNED_COUNTER = """
n=$(cat count 2>/dev/null || echo 0)
[ $n != 2 ] || { echo "$SLURM_RESTART_COUNT" >result; echo done >"$HOME/done"; exit; }
trap 'echo $((n + 1)) >count; echo "saved $n"; exit 85' USR1
sleep 999 & wait
"""


def start_requeued_jobs(cluster):
    """Shorten a requeued job's wait. A node would refuse it within the second of the requeue."""
    words = "env", "SLURM_TIME_FORMAT=%s", "squeue", "--noheader", "--states=PD", "--format=%i %S"
    for job, start in map(str.split, cluster.run(*words).splitlines()):
        if start.isdigit() and int(start) > time.time() + 30:
            cluster.run("sh", "-c", f"scontrol update job {job} StartTime=now+3 || true")


@pytest.mark.parametrize("kind", ["slurm", "gridengine", "condor"])
def test_each_retry_is_a_new_job_in_the_scheduler(lab, kind):
    with lab.site(kind) as site:
        job = site.job("echo >>runs; n=$(wc -l <runs); echo $n; exit $((2 - n))", "(max_retries=3)")
        ended = wait_for_end(job)
        assert (ended.state, ended.exit_code, output_of(job)) == (State.DONE, 0, "1\n2\n")
        assert [one["exit_code"] for one in site.status_json(job)["attempts"]] == [1, 0]


def test_slurm_requeues_a_job_at_each_time_limit_while_the_user_is_away(lab, new_user):
    user = new_user()
    executable(Path("count"), WARNED_COUNTER.replace("count", "n"))
    flags = "-q", "short", "--signal", "USR1@596", "--checkpoint-code", "85", "--out", "result"
    done = user.gramway("submit", "-r", HPC, *flags, "./count")
    assert (done.returncode, done.stderr) == (0, "")
    user.output("logout")
    eventually(lambda: start_requeued_jobs(lab.far_slurm) or user.remote_text("done"), 200)
    job = done.stdout.strip()
    user.output("wait", job)
    assert (Path("result").read_text(), user.output("logs", job)) == ("2\n", "saved 0\nsaved 1")
    assert [one["exit_code"] for one in user.status(job)["attempts"]] == [85, 85, 0]
    assert user.status(job)["usage"]["wall_seconds"] >= 4


def test_submit_says_what_waits_for_the_user_s_machine(new_user):
    user = new_user()
    checkpoints = "--checkpoint-code", "85", "-t", "5", "--signal", "USR1@60"
    for site, flags, notice in [
        (HPC, ["--retries", "1"], "this machine applies the job's max_retries"),
        (f"{HPC}/fork", checkpoints, "the scheduler cannot requeue the job"),
    ]:
        assert notice in user.gramway("submit", "-r", site, *flags, "true").stderr
    user.output("wait", "--all")


def test_a_job_goes_on_after_a_lost_node_but_not_after_scancel(lab):
    code = (
        "n=$(cat n 2>/dev/null || echo 0); echo $n; echo $((n + 1)) >n; "
        "[ $n != 0 ] || exit 85; echo $SLURMD_NODENAME >>nodes; exec sleep 999"
    )
    with lab.site("slurm") as site:
        job = site.job(code, "(checkpoint_exit_code=85)(checkpoint_files=n)")
        nodes = site.work / "nodes"
        (node,) = eventually(lambda: nodes.exists() and nodes.read_text().split())
        site.cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        eventually(lambda: start_requeued_jobs(site.cluster) or nodes.read_text().split()[1:], 90)
        site.cluster.run("sh", "-c", f"scontrol update NodeName={node} State=RESUME || true")
        site.cluster.run("scancel", until(job, State.ACTIVE).scheduler_id)
        assert "someone cancelled" in wait_for_end(job).reason
        assert output_of(job) == "0\n1\n1\n"


def test_a_checkpoint_at_the_warning_is_submitted_again_where_the_scheduler_cannot_requeue(lab):
    more = "(checkpoint_exit_code=85)(checkpoint_files=count)(max_wall_time=1)"
    with lab.site("gridengine") as site:
        job = site.job(WARNED_COUNTER, more + "(warning_signal=USR1@59)")
        assert (wait_for_end(job).exit_code, output_of(job)) == (0, "saved 0\nsaved 1\n")


def test_a_batch_script_keeps_the_output_of_all_attempts(new_user):
    user = new_user()
    Path("job.sh").write_text(
        "#!/bin/sh\n#SBATCH -o log\necho >>~/runs; ls; wc -l <~/runs; false\n"
    )
    assert user.gramway("run", "-r", HPC, "--retries", "1", "job.sh").returncode == 1
    assert Path("log").read_text() == "log\n1\nlog\n2\n"


def test_condor_submit_adds_the_commands_that_the_site_allows(lab):
    with lab.site("condor", scheduler_options=["+Colour", "executable"]) as site:
        more = """(condor_submit=("+Colour" '"$(red)"'))"""
        job = site.job('grep "^Colour" "$_CONDOR_JOB_AD"', more)
        assert (wait_for_end(job).exit_code, output_of(job)) == (0, 'Colour = "$(red)"\n')
        for pair, message in [
            ("(rank 1)", "which it does not allow"),
            ("(executable /bin/id)", "which gramway sets itself"),
            ('("+Colour" "1\nqueue")', "a value of one line"),
        ]:
            with pytest.raises(GramError, match=message):
                site.job("true", f"(condor_submit={pair})")


def test_rules_hold_and_release_a_job_that_runs_under_slurm(lab):
    rules = '(periodic_hold="JobStatus == 2 && NumHolds == 0 && RemoteWallClockTime > 1")'
    with lab.site("slurm") as site:
        code = "echo >>runs; [ $(wc -l <runs) = 2 ] || exec sleep 999"
        job = site.job(code, rules + "(periodic_release=true)")
        assert wait_for_end(job).exit_code == 0
        reasons = [one["reason"][:26] for one in site.status_json(job)["attempts"]]
        assert reasons == ["its periodic_hold was true", ""]


def test_a_rule_spares_a_job_that_has_run_while_the_user_was_away(new_user):
    user, rule = new_user(), '(periodic_remove="JobStatus == 1 && time() - QDate > 8")'
    job = user.submit("-x", rule + start_in(seconds=6), "sh", "-c", "sleep 4; echo done >~/done")
    user.output("logout")
    eventually(lambda: user.remote_text("done"), 90)
    assert user.gramway("wait", job).returncode == 0
