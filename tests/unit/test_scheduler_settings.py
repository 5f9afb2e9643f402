"""Schedulers that are set up in unusual ways, on prepared replies."""

import json
import re

import pytest

from adapters.batch_systems.slurm import Slurm
from adapters.commands import Command, LocalShell
from adapters.errors import Refused, Unavailable
from adapters.ssh.shell import _script
from support.fakes import SQUEUE, Replay, executable
from support.processes import run


def test_a_job_on_another_cluster_is_found_after_a_lost_reply():
    listed = f"CLUSTER: a\n{SQUEUE}\nCLUSTER: b\n{SQUEUE}7|PENDING|0:0|None|gw-7-1|||\n"
    replay = Replay("slurm", listed, directives=("-M a,b",))
    assert replay.scheduler.find(replay.job()) == "7;b"
    assert "--clusters=a,b" in replay.commands[0].words


def test_the_variables_of_the_slurm_job_that_a_site_runs_in_reach_no_command(monkeypatch):
    kept = ["SLURM_CLUSTERS", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"]
    for name in [*kept, "SLURM_MEM_PER_NODE", "SLURM_JOB_ID", "SLURM_HINT", "SBATCH_PARTITION"]:
        monkeypatch.setenv(name, "1")
    command, unwanted = Command(["env"]), Slurm._unwanted_variables
    here = LocalShell().run(command, 60, unwanted).stdout
    by_ssh = LocalShell().run(Command(["sh"], _script(command, unwanted, 60)), 60).stdout
    for text in (here, by_ssh):
        assert sorted(re.findall(r"(?:SLURM|SBATCH)_\w+(?==)", text)) == kept


@pytest.mark.parametrize(
    ("limit", "own_jobs", "outcome"),
    [
        ("AssocGrpSubmitJobsLimit", "", Unavailable),
        ("QOSGrpSubmitJobsLimit", "", Unavailable),
        ("AssocMaxSubmitJobLimit", "5|RUNNING|0:0|None|a|b|c|\n", Unavailable),
        ("AssocMaxSubmitJobLimit", "", Refused),
    ],
)
def test_a_slurm_job_limit_is_a_temporary_error_unless_it_is_0(limit, own_jobs, outcome):
    stderr = f"sbatch: error: {limit}\nsbatch: error: Job violates accounting/QOS policy\n"
    with pytest.raises(outcome, match=limit):
        Replay("slurm", (1, "", stderr), SQUEUE + own_jobs).submitted_id()


@pytest.mark.parametrize(
    ("listed", "phase"),
    [
        ([{}, {}], "ended"),
        ([{}], "gone"),  # only the history shows how the other one ended
        ([{}, {"ExitBySignal": True, "ExitSignal": 9}], "failed"),
        ([{"ExitBySignal": True, "ExitSignal": 9}], "failed"),
        ([{}, {"JobStatus": 3}], "unchanged"),  # it is still being killed
        ([{}, {"JobStatus": 3, "JobFinishedHookDone": 1798716307}], "failed"),
        ([{}, {"JobStatus": 2}], "running"),
    ],
)
def test_a_condor_job_has_ended_normally_only_if_each_of_its_processes_has(listed, phase):
    common = {"ClusterId": 1, "TotalSubmitProcs": 2, "JobStatus": 4}
    ads = [common | {"ProcId": number} | ad for number, ad in enumerate(listed)]
    replay = Replay("condor", json.dumps(ads))
    assert replay.poll("1")["1"].phase == phase
    requested = replay.commands[0].words[-1].split(",")
    assert {name for ad in ads for name in ad} <= set(requested)


def test_a_held_job_is_pending_if_condor_s_system_rule_will_release_it():
    held = '[{"ClusterId": 1, "ProcId": 0, "JobStatus": 5, "HoldReasonCode": 7}]'
    settings = "# Parameters\nSYSTEM_PERIODIC_RELEASE = CurrentTime > EnteredCurrentStatus + 60\n"
    replay = Replay("condor", held, settings, held)
    assert replay.poll("1")["1"].phase == "pending"
    with pytest.raises(Unavailable):
        Replay("condor", held, (1, "", "Can't find address for this schedd\n")).poll("1")
    assert "(time() + 86400) > EnteredCurrentStatus + 60" in replay.commands[-1].words[2]


def test_processes_that_do_not_divide_evenly_among_condor_slots_each_run_once(tmp_path):
    replay = Replay("condor", '[{"TotalSlotCpus": 4.0, "TotalSlotGPUs": 1}]')
    script, log = executable(tmp_path / "script", 'echo "$3"'), tmp_path / "log"
    text = replay.scheduler.batch_script(replay.job("(count=7)(gpus=1)"), script, log)
    for process in "01":
        run("/bin/sh", "-c", text, "sh", process, check=True)
    assert sorted(log.read_text().split()) == list("0123456")
