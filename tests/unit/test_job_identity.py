"""A job is identified by its id and its tag, and is lost only if nothing shows that it runs."""

import json
from pathlib import Path

import pytest

from adapters.base import Phase
from adapters.errors import Refused, Unavailable
from adapters.tags import SubmittedJob
from support.fakes import SQUEUE, Replay, job_7

LSF = "JOBID^STAT\n"
QSTAT = "<?xml version='1.0'?><job_info>{}</job_info>"
LINE = "=" * 62 + "\n"
UNKNOWN_TO_SLURM = 1, "", "slurm_load_jobs error: Invalid job id specified\n"


def listed(name, tag):
    """Return the replies to a poll, in which job 1 runs with this tag and a name of its own."""
    if name == "gridengine":
        job = "<JB_job_number>1</JB_job_number><JB_name>after-gw-5-1</JB_name><state>r</state>"
        return [QSTAT.format(f"<job_list>{job}</job_list>"), by_id(name, tag)]
    return [f"{SQUEUE}1|RUNNING|0:0|None|sim|{tag}|x|\n" if name == "slurm" else by_id(name, tag)]


def by_id(name, tag):
    return {
        "slurm": f"JobId=1 JobName=sim JobState=RUNNING Reason=None ExitCode=0:0 Comment={tag}\n",
        "lsf": f"{LSF}1^RUN^-^-^-^-^-^{tag}^sim\n",
        "gridengine": f"{LINE}job_number:  1\ncontext:  gramway={tag}\n",
        "condor": json.dumps([{"ClusterId": 1, "JobStatus": 2, "GramwayTag": tag}]),
        "fork": f"PID\n1 0 1 S /bin/sh script {tag} 1\n",
    }.get(name, f"Job Id: 1.pbs\n    job_state = R\n    Variable_List = GRAMWAY_TAG={tag}\n")


ADAPTERS = ["slurm", "openpbs", "torque", "lsf", "gridengine", "condor", "fork"]


@pytest.mark.parametrize("name", ADAPTERS)
def test_of_two_jobs_with_one_id_only_the_one_with_the_listed_tag_runs(name):
    jobs = job_7("1"), SubmittedJob("1", Path("/jobs/77"))
    older, newer = Replay(name, *listed(name, "gw-77-1")).scheduler.poll(jobs).values()
    assert (older.phase, older.reason) == (Phase.GONE, "the id 1 now belongs to another job")
    assert newer.phase is Phase.RUNNING


@pytest.mark.parametrize("name", ADAPTERS)
@pytest.mark.parametrize("verb", ["cancel", "hold", "release", "suspend", "resume"])
def test_no_order_reaches_another_job(name, verb):
    replay = Replay(name, by_id(name, "none"))
    with pytest.raises(Refused, match="belongs to another job"):
        replay.scheduler.order(verb, job_7("1"))
    assert len(replay.commands) == 1


@pytest.mark.parametrize(
    ("name", "empty"), [("slurm", SQUEUE), ("lsf", LSF), ("gridengine", QSTAT), ("condor", "")]
)
def test_a_job_that_a_list_omits_is_queried_by_id(name, empty):
    (seen,) = Replay(name, empty, by_id(name, "gw-7-1")).scheduler.poll([job_7("1")]).values()
    assert seen.phase is (Phase.UNCHANGED if name == "gridengine" else Phase.RUNNING)


def test_slurm_is_asked_for_all_missing_jobs_in_one_call():
    replay = Replay("slurm", SQUEUE, f"{SQUEUE}2|PENDING|0:0|Priority|a|b|c|\n", UNKNOWN_TO_SLURM)
    phases = [sighting.phase for sighting in replay.poll("1", "2", "3").values()]
    assert phases == [Phase.GONE, Phase.PENDING, Phase.GONE]
    assert "--jobs=1,2,3" in replay.commands[1].words


def test_a_job_is_gone_only_if_slurm_says_that_it_is_unknown():
    assert Replay("slurm", SQUEUE, UNKNOWN_TO_SLURM).poll("1")["1"].phase is Phase.GONE
    with pytest.raises(Unavailable):
        Replay("slurm", SQUEUE, "").poll("1")


def test_a_cancel_over_ssh_does_not_kill_the_group_of_a_zombie_with_the_job_s_pid():
    processes = "PID\n4000 1 4000 S other\n4711 4000 4000 Z [other] <defunct>\n"
    replay = Replay("fork", processes, processes)
    replay.scheduler.order("cancel", job_7("4711"))
    assert [command.words[0] for command in replay.commands] == ["ps", "ps"]


OLD = (
    "1|TIMEOUT|0:0|10:00:00|09:00:00||1000|{}|\n1.batch|CANCELLED|0:15|10:00|09:00|9G|1000|batch|\n"
)
NEW = "1|COMPLETED|0:0|00:02|00:01||90000|{}|\n1.batch|COMPLETED|0:0|00:02|00:01|2M|90000|batch|\n"


@pytest.mark.parametrize(
    ("name", "old_name", "new_name"),
    [
        (None, "gw-6-1", "gw-7-1"),
        (None, "wrap", "gw-7-1"),
        ("sim", "sim", "sim"),
        ("after-gw-5-1",) * 3,
    ],
)
def test_slurm_s_record_of_an_older_job_is_ignored(name, old_name, new_name):
    job, old = job_7("1", name=name, submitted_at=90000), OLD.format(old_name)
    assert Replay("slurm", old).scheduler.history(job, 5) is None
    seen = Replay("slurm", old + NEW.format(new_name)).scheduler.history(job, 5)
    assert (seen.phase, seen.usage.peak_megabytes) == (Phase.ENDED, 2)


def test_grid_engine_s_record_of_another_job_is_ignored():
    record = f"{LINE}jobname  {{}}\nfailed  37 : qmaster enforced h_rt limit\n"
    assert Replay("gridengine", record.format("gw-6-1")).scheduler.history(job_7("1"), 5) is None
    replay = Replay("gridengine", record.format("sim"))
    seen = replay.scheduler.history(job_7("1", name="sim", submitted_at=87000), 5)
    assert (seen.phase, replay.commands[0].words[-2:]) == (Phase.FAILED, ["-b", "197001020000"])


@pytest.mark.parametrize("under_that_id", [UNKNOWN_TO_SLURM, by_id("slurm", "gw-6-1")])
def test_a_number_that_a_wrapper_prints_is_not_taken_for_the_id(under_that_id):
    replay = Replay("slurm", "5\n1\n", under_that_id, f"{SQUEUE}5|PENDING|0:0|None|gw-7-1|||\n")
    assert replay.scheduler.submit(replay.job()) == "5"


def test_the_id_of_another_job_is_never_stored():
    replay = Replay("slurm", "1\n", by_id("slurm", "gw-6-1"), SQUEUE)
    with pytest.raises(Refused, match="the id 1 of another job"):
        replay.scheduler.submit(replay.job())
