"""LSF, on replies in the forms that its manuals and its users give."""

from pathlib import Path

import pytest

from adapters.base import Phase
from adapters.errors import Refused, Unavailable, Unsupported
from gram.usage import Usage
from support.fakes import Replay, job_7

HEADING = "JOBID^STAT^RUN_TIME^CPU_USED^MAX_MEM^EXIT_REASON^PEND_REASON^JOB_DESCRIPTION^JOB_NAME\n"
NOT_FOUND = 255, "", "Job <2> is not found\n"
WAIT = "Cannot connect to LSF. Please wait ...\n"


@pytest.mark.parametrize(
    ("relations", "options", "expected"),
    [
        ("(queue=q)(project=p)(reservation=r)(max_wall_time=90)", {}, "-q q -P p -U r -W 90 "),
        ("(count=4)(max_cpu_time=10)", {}, "-c 40 "),
        ("(count=64)(min_memory=4000)", {}, "-R rusage[mem=4000MB/task] "),
        (
            "(count=4)(host_count=2)(min_memory=100)",
            {"reserve_memory_per": "host"},
            "-R span[ptile=2] rusage[mem=200MB] ",
        ),
        ("(min_disk=9)", {"reserve_memory_per": "host"}, "rusage[tmp=9MB]"),
        ("(count=4)(job_type=single)(max_memory=100)", {}, "-M 400MB "),
        ("(count=4)(min_memory=100)", {"reserve_memory_per": "slot"}, "rusage[mem=100MB]"),
        ("(count=4)(min_memory=100)", {"reserve_memory_per": "job"}, "rusage[mem=400MB]"),
        ("(count=4)(max_memory=100)", {}, "-M 100MB "),
        ("(count=4)(max_memory=100)", {"limit_memory_per": "job"}, "-M 400MB "),
        (
            "(count=2)(host_count=1)(min_disk=9)(licenses=abaqus)",
            {},
            "span[hosts=1] rusage[tmp=9MB/host:abaqus=1]",
        ),
        (
            "(gpus=2)(priority=7)(start_time=2031-05-04T09:30:01Z)",
            {},
            "num=2 -sp 7 -b 2031:05:04:09:31 ",
        ),
        ("(email_address=a@b.org)(requeue=yes)", {}, "-u a@b.org -N -r"),
        ("(name=sweep)", {}, "-J sweep -Jd gw-7-1 -env none"),
        ('(name="a[1-999]")', {}, "-J a_1-999_ "),
    ],
)
def test_attributes_become_the_expected_bsub_options(relations, options, expected):
    assert expected in Replay("lsf", options=options, licenses=("abaqus",)).command_line(relations)


@pytest.mark.parametrize("relations", ["(count=4)(host_count=3)", "(email_on_abort=yes)"])
def test_what_lsf_would_misread_or_cannot_do_is_refused(relations):
    with pytest.raises(Unsupported):
        Replay("lsf").job(relations)


def test_a_bsub_reply_gives_an_id_a_refusal_or_a_temporary_error():
    replay = Replay(
        "lsf",
        WAIT + "Job <444> is submitted to default queue <normal>.\n",
        (255, "", "nope: No such queue. Job not submitted.\n"),
        (255, "", "LSF is down. Please wait ...\n"),
    )
    assert replay.submitted_id() == "444"
    assert replay.commands[0].stdin == Path("/jobs/7/gw-7-1.sh")
    for kind in (Refused, Unavailable):
        with pytest.raises(kind):
            replay.scheduler.submit(replay.job())


@pytest.mark.parametrize(
    ("row", "phase", "reason"),
    [
        ("PEND^0 second(s)^-^-^-^Job slot limit reached;", Phase.PENDING, "Job slot limit reached"),
        ("PSUSP^0 second(s)^-^-^-^-", Phase.PENDING, "the job is held"),
        ("RUN^5 second(s)^1.0 second(s)^2 Mbytes^-^-", Phase.RUNNING, ""),
        ("SSUSP^00:00:05^00:00:01^2 Mbytes^-^-", Phase.SUSPENDED, ""),
        ("EXIT^5 second(s)^-^-^-^-", Phase.ENDED, ""),
        ("EXIT^5^-^-^TERM_OWNER: job killed by owner^-", Phase.FAILED, "TERM_OWNER: job killed"),
        ("EXIT^5^-^-^TERM_MEMLIMIT: job killed after reaching^-", Phase.FAILED, "limit of memory"),
        ("DONE^5^-^-^TERM_REQUEUE_ADMIN: job killed and requeued^-", Phase.ENDED, ""),
        ("EXIT^5^-^-^TERM_REQUEUE_ADMIN: job killed and requeued^-", Phase.GONE, ""),
        ("UNKWN^5^-^-^-^-", Phase.UNCHANGED, ""),
    ],
)
def test_each_lsf_state_gives_the_right_phase(row, phase, reason):
    listed = f"{WAIT}{HEADING}1^{row}^-^-\n22^RUN^-^-^-^-^-^-^-\n"
    seen, other = Replay("lsf", listed, NOT_FOUND).poll("1", "2").values()
    assert (seen.phase, reason in seen.reason, other.phase) == (phase, True, Phase.GONE)


def test_an_ended_job_shows_its_usage():
    seen = Replay("lsf", f"{HEADING}1^DONE^115 second(s)^0.5 second(s)^1.5 Gbytes^-^-^-^-\n").poll(
        "1"
    )
    assert seen["1"].usage == Usage(wall_seconds=115, cpu_seconds=0.5, peak_megabytes=1536)


def test_an_empty_queue_is_distinguished_from_a_failed_query():
    for status in (0, 255):
        assert (
            Replay("lsf", (status, "", "No job found\n"), NOT_FOUND).poll("2")["2"].phase
            is Phase.GONE
        )
    for reply in [(255, "", "batch system daemon not responding ... still trying\n"), ""]:
        with pytest.raises(Unavailable):
            Replay("lsf", reply).poll("1")


def history(*events, tag="gw-7-1"):
    head = f"Job <1>, Job Name <a>, User <lab>, Job Description <{tag}>\n"
    text = head + "".join(f"Mon May  4 09:30:00: {event};\n" for event in events)
    return Replay("lsf", text).scheduler.history(job_7("1"), 5)


def test_the_last_run_in_the_history_counts():
    requeued = "Dispatched 1 Task(s)", "Completed <exit>; TERM_REQUEUE_ADMIN: job killed"
    wrapped = f"Completed <exit>; TERM_RUN\n{' ' * 21}LIMIT: job killed"
    assert "wall time" in history(*requeued, "Dispatched to <a>", wrapped).reason
    assert history(*requeued, "Dispatched to <a>", "Done successfully").phase is Phase.ENDED
    assert history(*requeued, "Dispatched to <a>") is None
    assert history(wrapped, tag="gw-8-1") is None
    assert (
        Replay("lsf", (255, "No matching job found\n", "")).scheduler.history(job_7("1"), 5) is None
    )


def test_a_job_is_found_by_its_tag_and_an_unknown_job_can_be_cancelled():
    replay = Replay(
        "lsf",
        "JOBID^JOB_DESCRIPTION\n4^gw-8-1\n5^gw-7-1\n",
        (255, "", "Job <gw-7-1> is not found\n"),
        NOT_FOUND,
        (255, "", "Job <2>: No matching job found\n"),
    )
    assert [replay.scheduler.find(replay.job()) for _ in range(2)] == ["5", None]
    replay.scheduler.order("cancel", job_7("2"))
    assert replay.commands[-1].words == ("bkill", "2")
