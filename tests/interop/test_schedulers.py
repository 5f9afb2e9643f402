"""The behaviour that is specific to each real scheduler, and to MPI."""

import os
import re
import shutil
import signal
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from gram.errors import Code
from gram.states import Hold, Signal, State
from support.clusters import MPIEXEC, start_in, until, until_reason
from support.gram import callback, output_of, refusal, states_of
from support.processes import Pipe, Process, eventually, is_gone
from support.rsl import KEPT

pytestmark = [pytest.mark.timeout(240), pytest.mark.usefixtures("lab")]


def site_fixture(kind):
    @pytest.fixture(scope="module", name=kind)
    def served(lab):
        with lab.site(kind, mpi_launcher=MPIEXEC) as site:
            yield site

    return served


_slurm, _gridengine, _condor, _fork = map(site_fixture, ["slurm", "gridengine", "condor", "fork"])


@pytest.fixture(scope="module")
def mpi_sum(lab):
    if not shutil.which("mpicc"):
        pytest.skip("needs mpicc; see .ci/run")
    source = Path(__file__).parents[1] / "support/mpi_sum.c"
    subprocess.run(["mpicc", "-o", lab.folder / "mpi_sum", source], check=True)
    return f"&(executable={lab.folder / 'mpi_sum'})(job_type=mpi)(environment=(UCX_NET_DEVICES lo))"


def queued(site, more):
    job = site.job("true", more + start_in(days=1))
    return job, until_reason(job, "it is waiting in").scheduler_id


def test_slurm_gets_the_request_s_attributes_holds_and_priority(slurm):
    job, job_id = queued(
        slurm,
        "(count=4)(host_count=2)(queue=short)(project=p17)(max_wall_time=10)(max_memory=50)"
        "(name=sweep.1)(priority=-5)(licenses=(matlab 2))(email_address=ada@example.org)",
    )
    shown = slurm.cluster.run("scontrol", "show", "job", job_id).split()
    expected = (
        "NumNodes=2-2 NumTasks=4 Partition=short Account=p17 TimeLimit=00:10:00 MinMemoryCPU=50M "
        "JobName=sweep.1 Nice=5 Licenses=matlab:2 MailUser=ada@example.org MailType=END,FAIL "
        "Requeue=0"
    )
    assert set(expected.split()) - set(shown) == set()
    assert until_reason(job, "BeginTime").reason == "it is waiting in Slurm: BeginTime"

    job.hold(Hold.START)
    assert slurm.cluster.run("squeue", "-h", "-j", job_id, "-o", "%r") == "JobHeldUser\n"
    job.release()
    assert slurm.cluster.run("squeue", "-h", "-j", job_id, "-o", "%r") != "JobHeldUser\n"
    job.signal(Signal.PRIORITY, "-9")
    assert "Nice=9" in slurm.cluster.run("scontrol", "show", "job", job_id)
    code, message = refusal(job.signal, Signal.PRIORITY, "3")
    assert (code, "permission denied" in message) == (Code.SIGNAL_FAILED, True)
    job.cancel()
    assert slurm.cluster.run("squeue", "-h", "-t", "pending,running") == ""


def test_grid_engine_gets_the_request_s_attributes_and_holds(gridengine):
    job, job_id = queued(
        gridengine,
        "(count=2)(host_count=1)(queue=all.q)(project=lab)(max_wall_time=10)(min_memory=20)"
        "(max_memory=50)(name=sweep.1)(priority=-5)(email_address=ada@example.org)",
    )
    shown = " ".join(gridengine.cluster.run("qstat", "-j", job_id).split())
    for part in [
        *("smp range: 2", "hard_queue_list: all.q", "project: lab", "h_rt=600", "mem_free=20M"),
        *("h_vmem=50M", "job_name: sweep.1", "priority: -5", "ada@example.org", "mail_options: ae"),
    ]:
        assert part in shown
    job.hold(Hold.START)
    assert " hqw " in gridengine.cluster.run("qstat", "-u", "*")
    job.cancel()
    job = gridengine.job("true", "(count=4)(host_count=2)")
    assert "puts 4 slots on 2 host(s)" in until(job, State.FAILED).reason


def test_condor_gets_the_request_s_attributes_and_holds(condor):
    job, job_id = queued(
        condor,
        "(job_type=single)(count=2)(project=lab)(max_memory=50)(min_disk=3)(gpus=1)(name=sweep.1)"
        "(priority=5)(licenses=(matlab 2))(email_address=ada@example.org)",
    )
    expected = {
        "RequestCpus": "2",
        "RequestMemory": "100",
        "RequestDisk": "3072",
        "RequestGPUs": "1",
        "AcctGroup": "lab",
        "JobBatchName": "sweep.1",
        "JobPrio": "5",
        "ConcurrencyLimits": "matlab:2",
        "NotifyUser": "ada@example.org",
    }
    shown = condor.cluster.run("condor_q", job_id, "-af", *expected).split()
    assert shown == list(expected.values())
    job.hold(Hold.START)
    assert condor.cluster.run("condor_q", job_id, "-af", "JobStatus") == "5\n"
    job.cancel()


@pytest.mark.parametrize(
    ("name", "variable"),
    [("slurm", "SLURM_JOB_ID"), ("gridengine", "JOB_ID"), ("condor", "CONDOR_CLUSTER")],
)
def test_a_job_starts_on_time_streams_and_sees_the_schedulers_variables(request, name, variable):
    site = request.getfixturevalue(name)
    pipe, start = Pipe(site.work / "streamed"), datetime.now(UTC) + timedelta(seconds=3)
    rsl = site.rsl(f"echo ${variable}; read _ <streamed; date +%s", start_in(seconds=4))
    command = ["globusrun", "-o", "-q", "-r", f"{site.address}/it", rsl]
    with Process(command, env=site.environment("ada"), stdout=subprocess.PIPE) as client:
        assert client.stdout.readline().strip().isdigit()
        assert datetime.now(UTC) > start
        pipe.send()
        assert client.wait() == 0


def test_an_ended_job_shows_its_usage_and_its_scheduler_id(slurm):
    job = slurm.job("i=0; while [ $i -lt 300000 ]; do i=$((i + 1)); done; echo $SLURM_JOB_ID")
    until(job, State.DONE)
    status = slurm.status_json(job)
    assert status["scheduler_id"] == output_of(job).strip()
    assert 0.05 < status["usage"]["cpu_seconds"] < status["usage"]["wall_seconds"] + 1


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("slurm", "(queue=short)(max_wall_time=11)", "Requested time limit is invalid"),
        ("slurm", "(reservation=none)", "Requested reservation is invalid"),
        ("slurm", "(gpus=1)", "Invalid generic resource"),
        ("slurm", "(min_disk=999999999)", "node configuration is not available"),
        ("gridengine", "(project=other)", "does not exist"),
        ("gridengine", "(count=9)", "no suitable queues"),
    ],
)
def test_a_refusal_quotes_the_scheduler_also_in_a_dry_run(request, name, more, message):
    site = request.getfixturevalue(name)
    assert message in until(site.job("true", more), State.FAILED).reason
    code, error = refusal(site.job, "true", f"{more}(dry_run=yes)")
    assert (code, message in error) == (Code.COULD_NOT_RUN, True)


def test_a_job_runs_inside_a_slurm_reservation(slurm):
    reservation = (
        f"ReservationName=ours StartTime=now Duration=5 Nodes=n3 Users={slurm.account.pw_name}"
    )
    slurm.cluster.run("scontrol", "create", "reservation", *reservation.split())
    job = slurm.job("echo $SLURM_JOB_RESERVATION $SLURMD_NODENAME", "(reservation=ours)")
    until(job, State.DONE)
    eventually(lambda: not slurm.cluster.run("squeue", "-h", "-R", "ours"))
    slurm.cluster.run("scontrol", "delete", "ReservationName=ours")
    assert output_of(job) == "ours n3\n"


# Without -genvnone, mpiexec would give each rank the first node's name.
@pytest.mark.parametrize("launcher", [f"{MPIEXEC} -genvnone", "srun --mpi=pmi2"])
def test_a_real_mpi_program_runs_across_two_slurm_nodes(lab, mpi_sum, launcher):
    with lab.site("slurm", mpi_launcher=launcher) as site:
        result = site.stream(f"{mpi_sum}(count=4)(host_count=2)")
    lines = sorted(line.split() for line in result.out.splitlines())
    assert [line[:2] for line in lines] == [[f"{n}={n}/4", "sum=6"] for n in range(4)], result
    assert (len({line[2] for line in lines}), result.status.exit_code) == (2, 0)


@pytest.mark.parametrize("name", ["fork", "gridengine", "condor"])
def test_an_mpi_program_runs_on_fork_grid_engine_and_condor(request, mpi_sum, name):
    result = request.getfixturevalue(name).stream(f"{mpi_sum}(count=2)")
    assert sorted(result.out.splitlines()) == ["0=0/2 sum=1 here", "1=1/2 sum=1 here"], result


def test_an_mpi_abort_ends_all_ranks_with_its_code(fork, mpi_sum):
    assert fork.stream(f"{mpi_sum}(count=3)(arguments=abort)").status.exit_code == 5


@pytest.mark.parametrize("name", ["slurm", "condor"])
def test_plain_processes_are_spread_over_the_hosts(request, name):
    site = request.getfixturevalue(name)
    script = "echo $GRAMWAY_RANK ${SLURMD_NODENAME:-$_CONDOR_SLOT}; cat"
    (site.work / "input").write_text("input\n")
    job = site.job(script, "(count=2)(host_count=2)(stdin=input)")
    assert until(job, State.DONE).exit_code == 0
    words = sorted(output_of(job).split())
    assert (words[:4], len(set(words[4:]))) == (["0", "1", "input", "input"], 2)


def test_only_a_job_with_requeue_yes_continues_after_a_requeue(slurm):
    # The script uses exec, since Slurm may signal a child first, and its shell would continue.
    script = "f=$GRAMWAY_JOB_ID; echo run >>$f; [ $(wc -l <$f) = 2 ] || exec sleep 99; echo end"
    requeued, other = slurm.job(script, "(requeue=yes)"), slurm.job(script)
    ids = ",".join(until(job, State.ACTIVE).scheduler_id for job in (requeued, other))
    for job in (requeued, other):
        eventually((slurm.work / str(job.contact.job_id)).exists)
    slurm.cluster.run("scontrol", "update", f"JobId={ids}", "Requeue=1")  # as an admin may
    slurm.cluster.run("scontrol", "requeuehold", ids)
    for job in (requeued, other):
        until(job, State.PENDING)
    # Slurm would wait two minutes, since a node refuses a job in the second in which it ended.
    slurm.cluster.run("scontrol", "update", f"JobId={ids}", "StartTime=now+3")
    slurm.cluster.run("scontrol", "release", ids)

    assert until(requeued, State.DONE).exit_code == 0
    assert output_of(requeued) == "end\n"
    assert states_of(requeued)[2:6] == ["PENDING", "ACTIVE", "PENDING", "ACTIVE"]
    assert "add (requeue=yes)" in until(other, State.FAILED).reason
    assert (slurm.work / str(other.contact.job_id)).read_text() == "run\n"


def test_a_cancelled_condor_job_is_warned_and_keeps_all_its_output(condor):
    for trap, last in [("echo saved; exit", ["saved"]), ("", [])]:
        job = condor.job(f"trap '{trap}' TERM; echo up; : >up$$; sleep 99 & wait", "(count=2)")
        eventually(lambda: len(list(condor.work.glob("up*"))) == 2, 60)
        job.cancel()
        assert output_of(job).split() == ["up", *last] * 2
        for path in condor.work.glob("up*"):
            path.unlink()


def test_a_request_s_conditions_are_added_to_those_of_a_condor_site(lab):
    directives = ["requirements = Cpus > 41", "periodic_hold = NumJobStarts > 42"]
    with lab.site("condor", directives=directives) as site:
        job, job_id = queued(site, "(max_time=1)")
        shown = site.cluster.run("condor_q", job_id, "-af:r", "Requirements", "PeriodicHold")
        assert all(part in shown for part in ("> 41", "time() >=", "> 42", "> 60")), shown
        job.cancel()


def test_a_condor_job_with_requeue_yes_continues_after_an_eviction(condor):
    job = condor.job("[ -e checkpoint ] && exit 4; : >checkpoint; sleep 99", "(requeue=yes)")
    job_id = until(job, State.ACTIVE).scheduler_id
    eventually((condor.work / "checkpoint").exists)
    condor.cluster.run("condor_vacate_job", job_id)
    assert until(job, State.DONE).exit_code == 4


def test_grid_engine_starts_processes_on_other_hosts_with_qrsh(lab, gridengine):
    """The lab has one host, so the prologue lists it under two names."""
    rules = gridengine.cluster.run("qconf", "-sp", "smp").replace("smp", "tight")
    Path("tight").write_text(re.sub(r"(control_slaves +)FALSE", r"\1TRUE", rules))
    gridengine.cluster.run("qconf", "-Ap", str(Path("tight").absolute()))
    gridengine.cluster.run("qconf", "-aattr", "queue", "pe_list", "tight", "all.q")
    twice = (
        'PE_HOSTFILE=$TMPDIR/hosts; printf "%s 1\\nlocalhost 2\\n" "$(hostname)" >"$PE_HOSTFILE"'
    )
    with lab.site("gridengine", prologue=twice) as site:
        job = site.job(
            "echo $GRAMWAY_RANK ${QRSH_PORT:+qrsh}", "(count=3)(parallel_environment=tight)"
        )
        until(job, State.DONE)
        assert sorted(output_of(job).split()) == ["0", "1", "2", "qrsh", "qrsh"]


def test_a_job_that_grid_engine_cannot_start_fails_and_leaves_the_queue(lab):
    with lab.site("gridengine", directives=["-i /no/such/input"]) as site:
        reason = until(site.job("true"), State.FAILED).reason
        assert ("will not run the job" in reason, "/no/such/input" in reason) == (True, True), (
            reason
        )
        assert "Eqw" not in site.cluster.run("qstat", "-u", "*")


def test_a_scheduler_that_is_down_delays_jobs_and_fails_none(lab):
    with lab.site("slurm", command_seconds=2) as site:
        pipe = Pipe(site.work / "pipe")
        running = site.job("read _ <pipe; exit 3")
        until(running, State.ACTIVE)
        controller = int((site.cluster.folder / "slurmctld.pid").read_text())
        os.kill(controller, signal.SIGSTOP)
        try:
            late, unwanted = site.job("echo ran >>late"), site.job("echo ran >>unwanted")
            assert until_reason(running, "cannot be queried").state is State.ACTIVE
            assert until_reason(late, "the job is delayed").state is State.PENDING
            assert unwanted.cancel().state is State.FAILED
            pipe.send()
        finally:
            os.kill(controller, signal.SIGCONT)
        assert until(running, State.DONE).exit_code == 3
        until(late, State.DONE)
        eventually(lambda: not site.cluster.run("squeue", "-h"))
        assert (site.work / "late").read_text() == "ran\n"
        assert not (site.work / "unwanted").exists()


def test_a_queued_job_has_no_manager_and_its_client_gets_a_pending_callback(slurm):
    with callback(slurm.ada) as (url, states):
        rsl = slurm.rsl("true", KEPT + start_in(days=1))
        job = slurm.submit(rsl, slurm.ada, callback=url, service="it")
        until_reason(job, "BeginTime")
        eventually(lambda: not slurm.managers())
        job.cancel()
        assert states() == ["PENDING", "FAILED"]


def test_two_gatekeepers_share_a_scheduler_an_account_and_its_jobs_folder(lab, slurm):
    with lab.site("slurm") as other:
        queued = slurm.job("true", start_in(days=1))
        jobs = [site.job(f"echo {n}; exit {n}") for n, site in enumerate([slurm, other] * 2)]
        ends = [(until(job, State.DONE).exit_code, output_of(job)) for job in jobs]
        assert ends == [(n, f"{n}\n") for n in range(4)]
    assert queued.status().state is State.PENDING
    assert queued.cancel().failure_code == 8


def test_cancel_and_suspend_reach_every_process_on_every_node(slurm):
    job = slurm.job("echo $$; exec sleep 99", "(count=2)(host_count=2)")
    pids = eventually(lambda: len(pids_so_far := output_of(job).split()) == 2 and pids_so_far)
    until(job, State.ACTIVE)
    assert job.signal(Signal.SUSPEND).state is State.SUSPENDED
    eventually(lambda: {psutil.Process(int(pid)).status() for pid in pids} == {"stopped"})
    assert job.cancel().state is State.FAILED
    assert all(map(is_gone, pids))


def test_the_stock_client_runs_and_reads_a_slurm_job(slurm, stock_clients):
    def stock(*arguments):
        done = slurm.command(*arguments, user="ada", stock=True, env={"X509_USER_PROXY": "proxy"})
        assert done.returncode == 0, done.stderr
        return done.stdout

    contact = f"{slurm.address}/it"
    shutil.copy(slurm.environment("ada")["X509_USER_PROXY"], "proxy")  # stock must own the file
    assert stock("globus-job-run", contact, "-np", "2", "/bin/echo", "hi") == "hi\nhi\n"
    job = stock("globus-job-submit", contact, "/bin/echo", "kept").strip()
    eventually(lambda: "DONE" in stock("globus-job-status", job))
    assert stock("globus-job-get-output", "-r", contact, job) == "kept\n"
