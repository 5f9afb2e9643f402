"""Scheduler replies that are easy to misread, and values that must not become options or code."""

import re

import pytest

from adapters.base import Phase
from adapters.batch_systems import condor
from adapters.errors import Unavailable, Unsupported
from adapters.registry import BUILT_IN
from support.fakes import SQUEUE, Replay, job_7
from support.rsl import q

QSTAT = "<?xml version='1.0'?><job_info>{}</job_info>"
JOB_LIST = (
    "<job_list><JB_job_number>{}</JB_job_number><state>{}</state>"
    "<JB_name>gw-7-1</JB_name></job_list>"
)
SCHEDULERS = ["slurm", "openpbs", "torque", "lsf", "gridengine", "condor"]


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("reply", [(1, "", "no\n"), (0, "Welcome to our cluster\n", "")])
def test_no_built_in_adapter_mistakes_a_failure_or_a_banner_for_an_empty_queue(name, reply):
    with pytest.raises(Unavailable):
        Replay(name, reply).poll("1")


@pytest.mark.parametrize(
    ("row", "phase", "reason"),
    [
        ("OUT_OF_MEMORY|0|OutOfMemory", Phase.FAILED, "raise max_memory"),
        ("TIMEOUT|0|TimeLimit", Phase.FAILED, "raise max_wall_time"),
        ("FAILED|768|NonZeroExitCode", Phase.ENDED, ""),
        ("FAILED|9|RaisedSignal", Phase.FAILED, "signal 9"),
        ("FAILED|139|RaisedSignal", Phase.FAILED, "signal 11"),  # with a core file
        ("FAILED|0:9|RaisedSignal", Phase.FAILED, "signal 9"),
        ("FAILED|9:0|NonZeroExitCode", Phase.ENDED, ""),
        ("FAILED|0:53|RaisedSignal", Phase.ENDED, ""),  # Slurm could not start it
        ("EXPEDITING|0:0|None", Phase.PENDING, ""),
        ("PENDING|0|ReqNodeNotAvail, UnavailableNodes:n[1-2]", Phase.PENDING, "Nodes:n[1-2]"),
        ("A_NEW_STATE|0|None", Phase.UNCHANGED, ""),
    ],
)
def test_rare_slurm_states_give_the_right_phase(row, phase, reason):
    seen = Replay("slurm", f"A notice\n{SQUEUE}1|{row}|a|b|c|\n").poll("1")["1"]
    assert (seen.phase, reason in seen.reason) == (phase, True)


def test_states_with_a_suffix_or_extra_letters_give_the_right_phase():
    accounts = (
        "6|CANCELLED by 1003|0:0|1-00:00:01|01:02.500||100|gw-7-1|\n"
        "6.batch|CANCELLED|0:15|00:01|0|2048K|100|batch|\n"
    )
    seen = Replay("slurm", accounts).scheduler.history(job_7("6"), 5)
    assert (seen.phase, list(seen.usage.known().values())) == (Phase.FAILED, [86401, 62.5, 2])
    states = {"Rr": Phase.RUNNING, "hr": Phase.RUNNING, "hRq": Phase.PENDING, "dr": Phase.UNCHANGED}
    listing = QSTAT.format("".join(JOB_LIST.format(state, state) for state in states))
    seen = Replay("gridengine", listing, "").poll(*states)
    assert {state: sighting.phase for state, sighting in seen.items()} == states


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("slurm", "You have 12 jobs\n345\n"),
        ("slurm", "Submitted batch job 345\nThank you\n"),
        ("gridengine", 'Checking\nYour job 345 ("x") has been submitted\n'),
        ("condor", "Submitting job(s)\n345.0 - 345.2\n"),
    ],
)
def test_extra_lines_from_a_site_s_wrapper_do_not_hide_the_job_id(name, reply):
    assert Replay(name, reply).submitted_id() == "345"


def test_another_jobs_variables_cannot_break_a_pbs_poll():
    text = (
        'Job Id: 1.pbs\n    job_state = R\n    Variable_List = A="\\,B=005,C=x\n    job_state = F\n'
        "{ not json\n\nJob Id: 2.pbs\n    job_state = Q\n\n"
    )
    seen = Replay("openpbs", text).poll("1.pbs", "2.pbs")
    assert [sighting.phase for sighting in seen.values()] == [Phase.RUNNING, Phase.PENDING]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_2000_pending_jobs_cost_one_or_two_calls_and_no_queue_is_named(name):
    ids = [str(number) for number in range(1, 2001)]
    listing = {
        "slurm": SQUEUE + "".join(f"{job_id}|PENDING|0|Priority|a|b|c|\n" for job_id in ids),
        "lsf": "JOBID^STAT\n" + "".join(f"{job_id}^PEND^-^-^-^-^-^-^-\n" for job_id in ids),
        "gridengine": QSTAT.format("".join(JOB_LIST.format(job_id, "qw") for job_id in ids)),
        "condor": str([{"ClusterId": job_id, "JobStatus": 1} for job_id in ids]).replace("'", '"'),
    }.get(name, "".join(f"Job Id: {job_id}.pbs\n    job_state = Q\n\n" for job_id in ids))
    replay = Replay(name, listing, "")
    assert {job_id.phase for job_id in replay.poll(*ids).values()} == {Phase.PENDING}
    assert len(replay.commands) == 1 + (name == "gridengine")
    assert {"-p", "-q", "--partition"}.isdisjoint(replay.commands[0].words)


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"pbs", "fork"}))
@pytest.mark.parametrize(
    "attribute", ["queue", "project", "name", "reservation", "email_address", "licenses"]
)
def test_no_user_value_can_become_an_option_a_directive_or_code(name, attribute):
    for text in ["-V", "a b", "a;b", "$(x)", "`x`", 'a"b', "a:b=1", "a\\b", "%j", "#", "ä"]:
        if attribute == "name":  # the site keeps it, and gives the scheduler a plain word
            assert re.fullmatch(
                r"[A-Za-z_][\w-]*", Replay(name).job(f"(name={q(text)})").name, re.ASCII
            )
            continue
        with pytest.raises(Unsupported):
            Replay(name).job(f"({attribute}={q(text)})")


def test_the_hold_reason_that_htcondor_has_stored_for_queued_jobs_never_changes():
    stored = "it reached its limit of wall time; raise max_wall_time or max_time"
    assert stored == condor._WALL_TIME_HOLD
