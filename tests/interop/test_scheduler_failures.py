"""Real schedulers that lose their state, hide a job, or are set up in unusual ways."""

import re
import shlex
from pathlib import Path

import pytest

from adapters.base import OVER_WALL_TIME
from gram.errors import Code
from gram.states import Hold, Signal, State
from support.clusters import start_in, until, until_reason
from support.fakes import SQUEUE, Replay, executable
from support.gram import output_of, refusal
from support.processes import Pipe, eventually

pytestmark = pytest.mark.timeout(240)

# A scheduler may signal a shell's child before the shell, so the shell must survive its child.
UP_AND_IDLE = "echo up; while :; do sleep 0.1; done"


def wrapped_slurm(lab, name, code, **settings):
    """Return a site whose command `name` is the script `code`, in which $real is the original."""
    (folder := lab.folder / f"wrapped-{name}").mkdir()
    path = lab.slurm.environment["PATH"]
    executable(folder / name, f"real=$(PATH={shlex.quote(path)} command -v {name})\n{code}")
    commands = lab.slurm.environment | {"PATH": f"{folder}:{path}"}
    return lab.site("slurm", command_environment=commands, **settings)


def test_the_lab_has_an_old_and_a_current_slurm(lab):
    versions = [cluster.run("sbatch", "--version") for cluster in (lab.far_slurm, lab.slurm)]
    assert [re.search(r"\d+\.\d+", version)[0] for version in versions] == ["22.05", "24.11"]


def test_an_old_job_never_affects_a_new_one_with_its_id_after_slurm_loses_its_state(lab):
    cluster = lab.start("slurm", DEBIAN13="1")
    with lab.site("slurm", command_environment=cluster.environment) as site:
        cancelled, lost = (site.job("true", start_in(days=1)) for _ in range(2))
        ids = {until_reason(job, "BeginTime").scheduler_id for job in (cancelled, lost)}
        site.stop()
        cluster.lose_state()
        others = [
            lab.run_as_ada(cluster, "sbatch", "--parsable", "--hold", "--wrap=true") for _ in ids
        ]
        assert {job_id.strip() for job_id in others} == ids
        site.start()
        assert cancelled.cancel().state is State.FAILED
        assert "Slurm has lost the job" in until(lost, State.FAILED).reason
    assert cluster.run("squeue", "-h", "-o", "%T") == "PENDING\n" * 2


def test_jobs_that_squeue_omits_are_neither_failed_nor_cancelled(lab):
    hide = f'[ ! -e "$0.hides" ] || exec printf {shlex.quote(SQUEUE)}\nexec "$real" "$@"'
    with wrapped_slurm(lab, "squeue", hide, lag_seconds=1) as site:
        pipe = Pipe(site.work / "pipe")
        running, queued = site.job("read _ <pipe; echo end"), site.job("true", start_in(days=1))
        until(running, State.ACTIVE), until_reason(queued, "BeginTime")
        (lab.folder / "wrapped-squeue/squeue.hides").touch()
        until(site.job("sleep 4"), State.DONE)  # by then, lag_seconds has passed several times
        assert (running.status().state, running.status().reason) == (State.ACTIVE, "")
        assert queued.status().reason == "it is waiting in Slurm: BeginTime"
        job_id = queued.hold(Hold.START).scheduler_id
        assert lab.slurm.run("squeue", "-h", "-j", job_id, "-o", "%r") == "JobHeldUser\n"
        pipe.send()
        assert (until(running, State.DONE).exit_code, output_of(running)) == (0, "end\n")
        queued.cancel()


def test_a_wrapper_of_sbatch_may_print_a_number_and_have_no_srun_beside_it(lab):
    with wrapped_slurm(lab, "sbatch", '"$real" "$@" && echo 4711') as site:
        job = site.job("echo $SLURM_JOB_ID $(srun --version)", "(count=2)")
        status = until(job, State.DONE)
        assert output_of(job) == f"{status.scheduler_id} {lab.slurm.run('srun', '--version')}" * 2


def test_a_suspension_that_slurm_drops_is_sent_again(lab):
    drop = 'echo >>"$0.calls"; [ $(wc -l <"$0.calls") -le 2 ] || exec "$real" "$@"'
    with wrapped_slurm(lab, "scancel", drop) as site:
        until(job := site.job("sleep 99"), State.ACTIVE)
        assert job.signal(Signal.SUSPEND).state is State.SUSPENDED
        job.cancel()


def test_a_job_on_another_slurm_cluster_is_polled_and_controlled_there(lab):
    def other_queue(*arguments):
        return lab.slurm.run("squeue", "--clusters=other", "-h", *arguments).splitlines()[-1:]

    with lab.site("slurm", directives=["--clusters=other"]) as site:
        job = site.job("echo $SLURMD_NODENAME; sleep 99")
        number, cluster = until(job, State.ACTIVE).scheduler_id.split(";")
        assert (cluster, eventually(lambda: output_of(job))) == ("other", "o1\n")
        assert job.signal(Signal.SUSPEND).state is State.SUSPENDED
        job.cancel()
        assert other_queue("--states=running,stopped", "-o", "%i") != [number]

        queued = site.job("true", start_in(days=1))
        number = until_reason(queued, "BeginTime").scheduler_id.split(";")[0]
        queued.hold(Hold.START)
        assert other_queue("-j", number, "-o", "%r") == ["JobHeldUser"]
        lab.slurm.run("scancel", "--clusters=other", number)
        assert "CANCELLED" in until(queued, State.FAILED).reason


def test_a_slurm_job_reads_no_profile_and_max_memory_overrides_the_site_s_directive(lab):
    (profile := Path(lab.ada.pw_dir, ".profile")).write_text("export FROM_LOGIN=yes\n")
    script = "echo ${FROM_LOGIN:-no} ${SLURM_MEM_PER_CPU:-none} ${SLURM_MEM_PER_NODE:-none}"
    with lab.site("slurm", directives=["--mem=70 --nice=1"]) as site:
        jobs = site.job(script, "(max_memory=50)"), site.job(script)
        assert [until(job, State.DONE) and output_of(job) for job in jobs] == [
            "no 50 none\n",
            "no none 70\n",
        ]
    profile.unlink()
    assert "--export=NONE" in Replay("slurm", directives=("--export NONE",)).command_line()


@pytest.mark.parametrize(("name", "count"), [("USR1", 1), ("INT", 1), ("TERM", 2)])
def test_a_warning_that_slurm_sends_to_the_script_alone_reaches_the_program(lab, name, count):
    with lab.site("slurm", directives=[f"--signal=B:{name}@60"]) as site:
        job = site.job(f"trap 'echo saved; exit 3' {name}; {UP_AND_IDLE}", f"(count={count})")
        eventually(lambda: output_of(job) == "up\n" * count)
        job_id = until(job, State.ACTIVE).scheduler_id
        site.cluster.run("scancel", "--batch", f"--signal={name}", job_id)
        assert until(job, State.DONE).exit_code == 3
        assert output_of(job) == "up\n" * count + "saved\n" * count


@pytest.mark.parametrize(("option", "count"), [("USR1", 1), ("B:10", 2), ("SIGTERM", 2)])
def test_a_job_fails_if_slurm_s_warning_signal_kills_its_program(lab, option, count):
    name = "TERM" if "TERM" in option else "USR1"
    with lab.site("slurm", directives=[f"--signal={option}@60"]) as site:
        job = site.job("echo up; exec sleep 99", f"(count={count})")
        eventually(lambda: output_of(job) == "up\n" * count)
        job_id = until(job, State.ACTIVE).scheduler_id
        site.cluster.run("scancel", "--batch", f"--signal={name}", job_id)
        assert f"killed by SIG{name}" in until(job, State.FAILED).reason


def test_slurm_warns_a_job_of_one_process_also_if_the_directive_has_no_b(lab):
    with lab.site("slurm", directives=["--signal=USR1@300"]) as site:
        job = site.job(f"trap 'exit 3' USR1; {UP_AND_IDLE}", "(max_wall_time=60)")
        # Slurm warns only once, so the warning must not be due before the program has started.
        eventually(lambda: output_of(job) == "up\n")
        job_id = until(job, State.ACTIVE).scheduler_id
        site.cluster.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=4")
        assert until(job, State.DONE).exit_code == 3


@pytest.fixture(scope="module")
def condor(lab):
    with lab.site("condor") as site:
        yield site


def test_a_parallel_condor_job_is_not_suspended_and_ends_at_its_time_limit(condor):
    job = condor.job("sleep 99", "(count=2)(host_count=2)(max_wall_time=0.1)(requeue=yes)")
    until(job, State.ACTIVE)
    assert "would evict" in refusal(job.signal, Signal.SUSPEND)[1]
    assert until(job, State.FAILED).reason.endswith(OVER_WALL_TIME)


def remove_one_of_two_processes(site, number):
    """Return a job with one process removed. Both exit with 0, the other one after the removal."""
    script = "trap 'exit 0' TERM; : >$GRAMWAY_JOB_ID.$GRAMWAY_RANK"
    script += "; until [ -e $GRAMWAY_JOB_ID ]; do sleep 0.1; done"
    job = site.job(script, "(count=2)")
    eventually(lambda: len(list(site.work.glob(f"{job.contact.job_id}.*"))) == 2, 60)
    process = f"{until(job, State.ACTIVE).scheduler_id}.{number}"
    site.cluster.run("condor_rm", process)
    # The process has ended when HTCondor no longer lists it, or lists it with no host.
    eventually(lambda: "1" not in site.cluster.run("condor_q", process, "-af", "CurrentHosts"))
    (site.work / str(job.contact.job_id)).touch()
    return job


@pytest.mark.parametrize("number", [0, 1])
def test_the_removal_of_any_process_fails_a_condor_job(condor, number):
    job = remove_one_of_two_processes(condor, number)
    assert "the job was removed" in until(job, State.FAILED).reason


@pytest.mark.parametrize("kept", ["true", "ProcId == 1"])
def test_a_condor_job_has_its_true_outcome_whichever_processes_stay_listed(lab, kept):
    """HTCondor lists an ended process for a moment, or for as long as `leave_in_queue` says."""
    with lab.site("condor", directives=[f"leave_in_queue = {kept}"]) as site:
        # This script is signalled, so only HTCondor knows that it has ended normally.
        finished = until(site.job("trap '' TERM; kill 0; exit 3", "(count=2)"), State.DONE)
        assert finished.exit_code == 3
        removed = until(remove_one_of_two_processes(site, 0), State.FAILED)
        assert "the job was removed" in removed.reason
        cancelled = site.job("sleep 100", "(count=2)")
        running = until(cancelled, State.ACTIVE)
        cancelled.cancel()
        assert until(cancelled, State.FAILED).failure_code == Code.USER_CANCELLED
        ids = [status.scheduler_id for status in (finished, removed, running)]
        for job_id in ids:
            site.cluster.run("condor_qedit", job_id, "LeaveJobInQueue", "false")
        eventually(lambda: not site.cluster.run("condor_q", *ids, "-af", "ProcId"), 60)


@pytest.mark.parametrize(("code", "state"), [(3, State.DONE), (7, State.FAILED)])
def test_a_condor_hold_fails_a_job_only_if_no_site_rule_will_release_it(lab, code, state):
    rules = [
        "requirements = NumHolds > 0",
        "periodic_hold = NumHolds =?= undefined",  # its code is 3
        f"periodic_release = HoldReasonCode == {code} && time() - EnteredCurrentStatus > 3",
    ]
    with lab.site("condor", directives=rules) as site:
        until(site.job("true"), state)


def test_a_condor_job_s_licenses_and_gpus_are_not_multiplied_by_its_count(condor):
    job = condor.job("true", f"(count=4)(licenses=(matlab 2)){start_in(days=1)}")
    job_id = until_reason(job, "it is waiting in").scheduler_id
    assert condor.cluster.run("condor_q", job_id, "-af", "ConcurrencyLimits") == "matlab:0.5\n" * 4
    job.cancel()
    slots = '[{"TotalSlotCpus": 4.0, "TotalSlotGPUs": 1}, {"TotalSlotCpus": 64.0}]'
    for count, cpus, processes in [(4, 4, 1), (7, 4, 2)]:
        replay = Replay("condor", slots)
        text = replay.scheduler.submit_command(replay.job(f"(count={count})(gpus=1)")).stdin
        expected = {"universe = vanilla", f"request_cpus = {cpus}", "request_gpus = 1"}
        assert {*expected, f"queue {processes}"} <= set(text.splitlines())


def configure(cluster, flag, text):
    Path("object").write_text(text)
    cluster.run("qconf", flag, str(Path("object").absolute()))


@pytest.fixture(scope="module")
def gridengine(lab):
    with lab.site("gridengine", licenses=["per_slot", "per_job"]) as site:
        yield site


def test_grid_engine_reserves_gpus_and_licenses_once_for_a_job(gridengine):
    cluster, kinds = gridengine.cluster, {"gpu": "YES", "per_slot": "YES", "per_job": "JOB"}
    added = "".join(f"{name} {name} INT <= YES {kind} 0 0\n" for name, kind in kinds.items())
    configure(cluster, "-Mc", cluster.run("qconf", "-sc") + added)
    cluster.run(
        "qconf", "-mattr", "exechost", "complex_values", "gpu=1,per_slot=2,per_job=5", "localhost"
    )
    job = gridengine.job("sleep 99", "(count=3)(gpus=1)(licenses=(per_slot 2)(per_job 2))")
    until(job, State.ACTIVE)
    left = re.findall(r"hc:(\w+)=(\S+)", cluster.run("qhost", "-F", ",".join(kinds)))
    assert {name: round(float(value)) for name, value in left} == {
        "gpu": 0,
        "per_slot": 0,
        "per_job": 3,
    }
    job.cancel()


def test_a_job_in_two_queues_of_one_host_gets_a_parallel_environment_of_both(gridengine):
    cluster = gridengine.cluster
    configure(cluster, "-Ap", cluster.run("qconf", "-sp", "smp").replace("smp", "a_orphan"))
    queue = cluster.run("qconf", "-sq", "all.q")
    for name in ("left.q", "right.q"):
        configure(cluster, "-Aq", re.sub(r"(?m)^slots .*", "slots 2", queue.replace("all.q", name)))
    job = gridengine.job(
        "echo $GRAMWAY_RANK $PE $(wc -l <$PE_HOSTFILE)",
        '(count=4)(host_count=1)(queue="left.q,right.q")',
    )
    until(job, State.DONE)
    assert sorted(output_of(job).splitlines()) == [f"{rank} smp 2" for rank in range(4)]


def test_grid_engine_accepts_jobs_if_a_directive_requests_a_measured_value(lab):
    with lab.site("gridengine", directives=["-l mem_free=100M"]) as site:
        jobs = [site.job("true", more) for more in ("", "(count=2)")]
        assert [until(job, State.DONE).exit_code for job in jobs] == [0, 0]
        assert refusal(site.job, "true", "(dry_run=yes)")[0] == Code.DRY_RUN


def test_with_notify_a_deleted_grid_engine_job_fails_and_suspension_is_refused(lab):
    with lab.site("gridengine", directives=["-notify"]) as site:
        job = site.job(f"trap 'echo saved; exit 0' USR2; {UP_AND_IDLE}")
        eventually(lambda: output_of(job) == "up\n")
        job_id = until(job, State.ACTIVE).scheduler_id
        assert "would first send SIGUSR1" in refusal(job.signal, Signal.SUSPEND)[1]
        site.cluster.run("qdel", job_id)
        assert "by someone or at a limit" in until(job, State.FAILED).reason
        assert output_of(job) == "up\nsaved\n"


@pytest.mark.parametrize(
    ("limit", "name", "reason"),
    [("s_rt", "USR1", "killed by SIGUSR1"), ("s_cpu", "XCPU", "limit of CPU time")],
)
def test_a_job_fails_if_a_grid_engine_soft_limit_kills_its_program(lab, limit, name, reason):
    with lab.site("gridengine", directives=[f"-l {limit}=2"]) as site:
        dies, saves = (
            site.job(f"{trap} while :; do :; done") for trap in ("", f"trap 'exit 3' {name};")
        )
        assert reason in until(dies, State.FAILED).reason
        assert until(saves, State.DONE).exit_code == 3


def test_a_grid_engine_job_may_be_named_all_and_has_its_true_peak_memory(gridengine):
    job = gridengine.job("dd if=/dev/zero of=/dev/null bs=100M count=1", "(name=all)")
    assert 100 <= until(job, State.DONE).usage.peak_megabytes < 200
