"""Every kind of service passes `gramway adapter check`, and two cases that the check cannot set up.

Those are a crash of a manager, and a scheduler that no longer lists a job.
"""

import json
import subprocess
from pathlib import Path

import pytest

import gramway
from gram.states import State
from support.clusters import until
from support.fakes import executable
from support.gram import output_of, states_of
from support.processes import Pipe, eventually, is_gone

pytestmark = pytest.mark.timeout(400)

NO_QUEUE = ["A queued job", "The scheduler's refusal"]
NO_TAGS, ONE_HOST = "A job is known by its tag", "A job on two hosts"
# For each kind of service, the checks that are skipped because it lacks a feature.
KINDS = {
    "fork": ["The adapter loads", "The description of the queues", *NO_QUEUE, NO_TAGS, ONE_HOST],
    "slurm": [],
    "gridengine": [ONE_HOST],
    "condor": ["The scheduler's refusal"],
    "slurm-over-ssh": [],
    "fork-over-ssh": [*NO_QUEUE, ONE_HOST],
    "script": [*NO_QUEUE, ONE_HOST],
    "python-class": ["A queued job", "A job can be suspended", ONE_HOST],
    "fork.pm": [*NO_QUEUE, "A job can be suspended", NO_TAGS],
}


@pytest.fixture(scope="module")
def checks(lab):
    """Start the checks of all kinds at once, since each mostly waits."""
    sites = {kind: lab.site(kind, poll_seconds=1) for kind in KINDS}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    running = {
        kind: lab.as_ada(
            "gramway", "adapter", "check", site.folder, "it", "--patience=120", **output
        )
        for kind, site in sites.items()
    }
    yield running
    for check in running.values():
        check.terminate()
        check.wait()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_service_passes_adapter_check(checks, kind):
    text = checks[kind].communicate()[0]
    verdicts = [line.split(maxsplit=1) for line in text.splitlines()[:-1] if line[0] != " "]
    assert len(verdicts) == 19, text
    for verdict, title in verdicts:
        assert verdict == ("skip" if title.startswith(tuple(KINDS[kind])) else "ok"), text
    assert checks[kind].returncode == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_crash_between_submitting_and_storing_the_id_runs_the_job_once(lab, kind):
    site = lab.site(kind)
    site.allow_sabotage()
    # The second time, the scheduler's reply is lost as well.
    with site:
        for number, plan in enumerate([{}, {"lose_answer": True}]):
            crashed = site.work / f"crashed{number}"
            site.plan.write_text(json.dumps({"before_storing_id": str(crashed), **plan}))
            job = site.job(f"echo ran >>runs{number}; exit 7")
            status = until(job, State.DONE)
            assert crashed.exists()
            assert (status.exit_code, (site.work / f"runs{number}").read_text()) == (7, "ran\n")


@pytest.mark.parametrize("kind", KINDS)
def test_jobs_that_the_scheduler_no_longer_lists_keep_their_true_outcomes(lab, kind):
    with (site := lab.site(kind)):
        pipes = [Pipe(site.work / name) for name in ("ends", "killed")]
        script = "echo said; echo $$ >{0}; read _ <{0}; exit 3"
        ends, killed = (site.job(script.format(pipe.path.name)) for pipe in pipes)
        pids = [int(pipe.receive()) for pipe in pipes]
        ids = [until(job, State.ACTIVE).scheduler_id for job in (ends, killed)]
        site.stop()

        pipes[0].send()
        kill_outside_gramway(site, kind, ids[1], pids[1])
        eventually(lambda: all(map(is_gone, pids)) and not still_listed(site, kind, ids), 120)
        site.start()

        assert until(ends, State.DONE).exit_code == 3
        assert output_of(ends) == "said\n"
        assert states_of(ends)[2:] == ["PENDING", "ACTIVE", "STAGE_OUT", "DONE"]
        reason = {"slurm": "CANCELLED", "condor": "removed"}.get(kind, "killed")
        end = eventually(lambda: (status := killed.status()).state.is_final and status, 90)
        assert (end.state, reason in end.reason) == (State.FAILED, True), end


def kill_outside_gramway(site, kind, job_id, pid):
    if site.cluster:
        site.cluster.run({"gridengine": "qdel", "condor": "condor_rm"}.get(kind, "scancel"), job_id)
    else:
        group = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[2]
        subprocess.run(["kill", "-KILL", "--", f"-{group}"], check=True)


def still_listed(site, kind, ids):
    listing = {
        "gridengine": ["qstat", "-u", "*"],
        "condor": ["condor_q", "-allusers", "-af", "ClusterId"],
    }.get(kind, ["squeue", "--states=all", "--format=%i"])
    return site.cluster and set(ids) & set(site.cluster.run(*listing).split())


@pytest.mark.parametrize("kind", ["condor", "fork-over-ssh"])
def test_a_remote_subjob_waits_for_a_fork_subjob_and_exchanges_messages_with_it(lab, kind):
    script = 'echo $("$GRAMWAY_PEER" exchange $GRAMWAY_SUBJOB_LABEL)'
    subjobs = "(&(label=near))(&(label=far)(count=2)(resourceManagerContact=/it))"
    with lab.site(kind) as site, site.connect("ada") as client:
        job = client.submit(f"{site.rsl(script)}(+{subjobs})")
        assert job.wait().exit_code == 0
        assert [subjob.output() for subjob in job.subjobs().values()] == [
            b"near far far\n" * count for count in (1, 2)
        ]


@pytest.mark.parametrize("kind", ["slurm", "fork-over-ssh"])
def test_results_stay_in_the_account_s_home_until_they_are_fetched(lab, kind):
    for name in ("kept", "changed"):
        Path(name).write_text("old\n")
    executable(Path("sim"), "echo new >changed; mkdir d; ls >d/list")
    with (site := lab.site(kind)), site.connect("ada", "it") as client:
        inputs = [(gramway.local(name), name) for name in ("kept", "changed")]
        job = client.submit(executable=gramway.local("sim"), file_stage_in=inputs)
        directory = Path(job.wait().directory)
        assert (directory.parent.parent, directory.owner()) == (
            Path(site.account.pw_dir),
            site.account.pw_name,
        )
        fetched = {path.name: path.read_text() for path in job.fetch("back")}
    assert fetched == {"changed": "new\n", "list": "changed\nd\nkept\nsim\n"}
    assert not directory.exists()
