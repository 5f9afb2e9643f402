"""OpenPBS on replies recorded from a real server, and Torque on replies in its documented forms."""

import re
from pathlib import Path

import pytest

from adapters.base import Phase
from adapters.errors import Refused, Unavailable, Unsupported
from adapters.tags import SubmittedJob
from gram.usage import Usage
from support.cases import cases
from support.fakes import CLASSIC, Replay, job_7
from support.processes import run
from support.rsl import q

RECORDED = {case["name"]: case for case in cases("openpbs.jsonl")}


def pbs(*names):
    return Replay("openpbs", *(RECORDED[name] for name in names))


def recorded_reply(name):
    return RECORDED[name]["exit"], RECORDED[name]["stdout"], RECORDED[name]["stderr"]


@pytest.mark.parametrize(
    ("name", "phase", "reason"),
    [
        ("status-exit-0", Phase.ENDED, ""),
        ("status-exit-3", Phase.ENDED, ""),
        ("status-sigkill", Phase.FAILED, "killed by signal 9"),
        ("status-held", Phase.PENDING, "the job is held"),
        ("status-running", Phase.RUNNING, ""),
        ("status-dependent", Phase.PENDING, "the job is held"),
        ("status-never-runs", Phase.PENDING, "ncpus (R: 9 A: 4 T: 4)"),
        ("status-suspended", Phase.SUSPENDED, ""),
        ("status-cancelled-queued", Phase.FAILED, "deleted before it ran"),
        ("status-cancelled-running", Phase.FAILED, "someone deleted the job"),
        ("status-dependency-broken", Phase.FAILED, "deleted before it ran"),
        ("status-over-wall-time", Phase.FAILED, "limit of wall time"),
        ("status-two-hosts-running", Phase.RUNNING, ""),
        ("status-two-hosts-over-wall-time", Phase.FAILED, "limit of wall time"),
        ("status-tagged-exit-0", Phase.ENDED, ""),
        ("status-tagged-sigkill", Phase.FAILED, "killed by signal 9"),
        ("status-copy-failed", Phase.FAILED, "could not copy pbs_stdout;"),
        ("status-null-not-copied", Phase.ENDED, ""),
        ("status-moved", Phase.UNCHANGED, ""),
        ("status-moved-finished", Phase.GONE, ""),
    ],
)
def test_each_recorded_status_gives_the_right_phase(name, phase, reason):
    (seen,) = pbs(name).poll(RECORDED[name]["argv"][-1]).values()
    assert (seen.phase, reason in seen.reason) == (phase, True), seen


def test_an_ended_job_shows_its_usage():
    seen = pbs("status-over-wall-time").poll("0.pbs")["0.pbs"]
    assert seen.usage == Usage(wall_seconds=10, cpu_seconds=0, peak_megabytes=4.29)


def test_a_job_is_gone_only_if_qstat_says_that_it_is_unknown():
    seen = pbs("status-many-with-unknown").poll("2.pbs", "4.pbs", "999.pbs", "6.pbs")
    phases = [Phase.ENDED, Phase.RUNNING, Phase.GONE, Phase.PENDING]
    assert [sighting.phase for sighting in seen.values()] == phases
    status, listed, _ = recorded_reply("status-many-with-unknown")
    cut_short = Replay("openpbs", (status, listed, "qstat: cannot connect to server pbs"))
    with pytest.raises(Unavailable):
        cut_short.poll("2.pbs", "999.pbs")
    with pytest.raises(Unavailable, match="cannot connect"):
        pbs("status-server-down").poll("4.pbs")


def test_a_server_without_history_is_queried_again_without_the_history_flag():
    without = (0, "", "qstat: PBS is not configured to maintain job history 4.pbs\n")
    replay = Replay("openpbs", without, RECORDED["status-finished-without-x"])
    assert replay.poll("4.pbs")["4.pbs"].phase is Phase.GONE


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("submit-")])
def test_each_recorded_submission_gives_its_id_or_its_error(name):
    replay, (status, stdout, stderr) = Replay("openpbs", recorded_reply(name)), recorded_reply(name)
    if not status:
        assert replay.submitted_id() == stdout.strip()
        return
    with pytest.raises(Unavailable if "server-down" in name else Refused) as raised:
        replay.scheduler.submit(replay.job())
    assert stderr.splitlines()[-1] in str(raised.value)


def test_the_submit_command_equals_the_one_that_the_real_server_accepted():
    replay = Replay("openpbs", directives=("-l place=free # a comment", "-A grid"))
    actual = replay.command_line("(count=2)(host_count=2)(max_wall_time=0.083)").split()
    recorded = re.sub(r"gw-\d+-1", "gw-7-1", " ".join(RECORDED["submit-command"]["argv"])).split()
    assert actual == [*recorded[:-1], "/jobs/7/gw-7-1.sh"]


def test_orders_use_the_recorded_commands_and_report_a_refusal():
    adapter = pbs(
        "release", "cancel-running", "cancel-finished", "cancel-unknown"
    ).scheduler.adapter
    adapter.release("4.pbs")
    for job_id in ("4.pbs", "4.pbs", "999.pbs"):
        adapter.cancel(job_id)
    pbs("suspend-as-operator").scheduler.adapter.suspend("4.pbs")
    with pytest.raises(Refused, match="Unauthorized Request"):
        pbs("suspend-as-owner").scheduler.adapter.suspend("4.pbs")


@pytest.mark.parametrize("name", ["status-two-hosts-running", "status-named"])
def test_a_recorded_job_is_known_by_its_tag(name):
    job_id, number = (
        RECORDED[name]["argv"][-1],
        re.search(r"gw-(\d+)-1", recorded_reply(name)[1])[1],
    )
    jobs = SubmittedJob(job_id, Path(number)), job_7(job_id)
    current, older = pbs(name).scheduler.poll(jobs).values()
    assert (current.phase is not Phase.GONE, older.phase) == (True, Phase.GONE)


@pytest.mark.parametrize(
    ("relations", "replies", "outcome"),
    [
        ("(count=4)", ["over-queue-limit", "queue-with-limit"], Refused),
        ("(count=3)", ["over-queue-limit", "queue-with-limit", "jobs-in-queue"], Unavailable),
        ("(count=3)", ["over-queue-limit", "queue-with-limit", "queue-empty"], Refused),
        ("(count=2)(max_memory=600)", ["over-server-limit", "server-with-limit"], Refused),
        (
            "(max_memory=600)",
            ["over-server-limit", "server-with-limit", "jobs-in-queue"],
            Unavailable,
        ),
    ],
)
def test_only_a_job_that_can_fit_a_limit_waits_for_it(relations, replies, outcome):
    replay = Replay("openpbs", *map(recorded_reply, replies))
    with pytest.raises(outcome, match="would exceed"):
        replay.scheduler.submit(replay.job(relations))
    assert not replay.replies


@pytest.mark.parametrize(
    ("kind", "error", "replies"),
    [
        ("torque", "Maximum number of jobs already in queue MSG=total number of jobs", []),
        ("torque", "Maximum number of jobs already in queue for user MSG=total number", []),
        ("openpbs", "would exceed queue workq's per-group limit", [recorded_reply("queues")]),
        ("openpbs", "would exceed queue workq's per-user limit", [(170, "", "Unknown queue")]),
    ],
)
def test_a_limit_that_other_jobs_may_have_filled_is_a_temporary_error(kind, error, replies):
    with pytest.raises(Unavailable, match=error):
        Replay(kind, (1, "", f"qsub: {error}\n"), *replies).submitted_id()


def test_a_directive_with_an_open_quote_is_refused():
    with pytest.raises(Refused, match="has an unclosed quote"):
        Replay("openpbs", directives=("-A ada's",)).command_line()


TORQUE_NODES = "small\n     np = 8\n     gpus = 1\n\nlarge\n     np = 64\n     gpus = 0\n"


@pytest.mark.parametrize(
    ("kind", "nodes", "count", "expected"),
    [
        ("openpbs", recorded_reply("nodes-with-gpus"), 4, "select=1:ncpus=4:mpiprocs=4:ngpus=1 --"),
        (
            "openpbs",
            recorded_reply("nodes-with-gpus"),
            6,
            "select=2:ncpus=3:mpiprocs=3:ngpus=1 -l place=sc",
        ),
        ("torque", TORQUE_NODES, 32, "nodes=4:ppn=8:gpus=1"),
    ],
)
def test_a_job_with_gpus_gets_the_fewest_hosts_that_can_hold_it(kind, nodes, count, expected):
    assert expected in Replay(kind, nodes).command_line(f"(count={count})(gpus=1)")


def test_a_job_is_found_by_its_tag_also_among_others_of_its_name():
    for name, job_id in [("find-by-name", "4.pbs"), ("find-by-name-none", None)]:
        replay = Replay("openpbs", recorded_reply(name))
        assert replay.scheduler.find(replay.job()) == job_id
    record = "Job Id: {}.pbs\n    Variable_List = PBS_O_HOME=/home/lab,GRAMWAY_TA\n\tG=gw-7-{}\n\n"
    replay = Replay("openpbs", "4.pbs\n5.pbs\n", record.format(4, 10) + record.format(5, 1))
    assert replay.scheduler.find(replay.job("(name=sweep)")) == "5.pbs"


def test_openpbs_and_torque_are_distinguished_by_their_version():
    assert Replay("pbs", RECORDED["version"]).scheduler.adapter.title == "PBS"
    torque = Replay("pbs", (0, "", "Version: 6.1.3\nCommit: 0123abc\n"))
    assert torque.scheduler.adapter.title == "Torque"


@pytest.mark.parametrize(
    ("kind", "relations", "expected"),
    [
        ("openpbs", "(max_wall_time=10)", "-l walltime=00:10:00"),
        ("openpbs", "(max_time=1500.5)", "-l walltime=25:00:30"),
        ("openpbs", "(count=3)(max_cpu_time=1)", "-l pcput=00:01:00 -l cput=00:03:00"),
        (
            "openpbs",
            "(count=5)(host_count=2)(min_memory=10)(gpus=1)",
            "select=1:ncpus=3:mpiprocs=3:mem=30mb:ngpus=1+1:ncpus=2:mpiprocs=2:mem=20mb:ngpus=1 "
            "-l place=scatter",
        ),
        ("openpbs", "(reservation=R20.pbs)", "-q R20 "),
        ("openpbs", "(licenses=(abaqus 3))", "-l abaqus=3"),
        ("openpbs", "(start_time=2031-05-04T11:30+02:00)", "-a 203105040930.00"),
        ("openpbs", "(priority=-4)(email_on_execution=yes)", "-p -4 -m b "),
        ("openpbs", "(requeue=yes)", "-r y "),
        (
            "torque",
            "(count=4)(host_count=2)(gpus=1)(max_memory=10)",
            "nodes=2:ppn=2:gpus=1 -l pmem=10mb",
        ),
        ("torque", "(count=4)", "-l procs=4"),
        ("torque", "(count=4)(job_type=single)(max_memory=10)", "nodes=1:ppn=4 -l mem=40mb"),
        ("torque", "", "-o localhost:/dev/null -e localhost:/dev/null"),
        (
            "torque",
            "(reservation=ours.1)(licenses=abaqus)",
            "-l software=abaqus+1 -l advres=ours.1",
        ),
    ],
)
def test_attributes_become_the_expected_qsub_options(kind, relations, expected):
    assert expected in Replay(kind, licenses=("abaqus",)).command_line(relations)


@pytest.mark.parametrize(
    "relations",
    [
        "(queue=cac@elsewhere)",
        "(licenses=(walltime 999999))",
        "(min_disk=5)",
        "(pbs_stagein=a.dat)",
        '(pbs_stagein="store:/a b")',
        '(pbs_stageout="store:/a;reboot")',
        "(pbs_stdout=-V)",
        '(pbs_stdout=o)(directory="/a,b")',
    ],
)
def test_what_pbs_would_misread_or_cannot_do_is_refused(relations):
    with pytest.raises(Unsupported):
        Replay("openpbs").job(relations)


TORQUE = """\
Job Id: 1584224.head.example.org
    Job_Name = gw-7-1
    resources_used.cput = 00:01:02
    resources_used.mem = 2048kb
    resources_used.walltime = 01:00:03
    job_state = {}
    exit_status = {}

"""


@pytest.mark.parametrize(
    ("state", "status", "phase", "reason"),
    [
        ("W", 0, Phase.PENDING, "start time"),
        ("E", 0, Phase.RUNNING, ""),
        ("C", 3, Phase.ENDED, ""),
        ("C", -11, Phase.FAILED, "wall time"),
        ("C", -10, Phase.FAILED, "memory"),
        ("C", 271, Phase.FAILED, "signal 15"),
        ("Z", 0, Phase.UNCHANGED, ""),
    ],
)
def test_torque_states_are_read_under_a_longer_form_of_the_id(state, status, phase, reason):
    unknown = "qstat: Unknown Job Id Error 9.head.example.org\n"
    replay = Replay("torque", (153, TORQUE.format(state, status), unknown))
    seen, gone = replay.poll("1584224.head", "9.head").values()
    assert (seen.phase, reason in seen.reason, gone.phase) == (phase, True, Phase.GONE)
    assert replay.commands[0].words[1] == "-f"


def test_notices_around_the_id_do_no_harm():
    replay = Replay("torque", "Your balance is 1200 hours\n3.5\n1584224.head.example.org\nBye\n")
    assert replay.submitted_id() == "1584224.head.example.org"


def test_a_server_s_name_may_start_with_a_digit():
    assert Replay("torque", "17.3com.example.org\n").submitted_id() == "17.3com.example.org"


def test_a_busy_torque_server_is_a_temporary_error():
    error = "qsub: submit error (Pbs Server is currently too busy to service this request.)\n"
    with pytest.raises(Unavailable):
        Replay("torque", (1, "", error)).submitted_id()


def test_adapter_show_prints_the_command_for_the_classic_request():
    run("gramway", "init", "site", "--port", "0", "--service", "pbs", check=True)
    Path("job.rsl").write_text(
        f"&(executable=/opt/sim)(arguments=-n {q('a b')})(directory=/w){CLASSIC}"
    )
    shown = run("gramway", "adapter", "show", "site", "pbs", "-f", "job.rsl", check=True).stdout
    for part in [
        *("-o /w/run.out -e store:/run.err", "-q cac -m ae -M ada@example.org"),
        "-l walltime=00:10:00 -l select=2:ncpus=2:mpiprocs=2 -l place=scatter",
        "-W stagein=/w/a.dat@store:/in/a.dat -W stageout=/w/b.dat@store:/out/b.dat",
        *('mpiexec -n 4 "$@"', "exec /opt/sim -n 'a b'"),
    ]:
        assert part in shown
    done = run("gramway", "adapter", "show", "site", "pbs", "&(executable=a)\n(min_disk=1)")
    assert "<rsl>:2:2: min_disk is not supported by jobmanager-pbs" in done.stderr
