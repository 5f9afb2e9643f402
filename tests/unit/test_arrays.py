"""Arrays: their indices, their checks, what the schedulers are asked, and where results land."""

import io
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.base import Phase
from adapters.errors import Unsupported
from clients.batch_scripts.reader import read_script
from clients.results import pending
from clients.results.plan import OutputPlan
from clients.results.task_places import TaskPlaces
from clients.results.writer import FetchJournal
from gram.arrays import Indices, fill, fill_url
from gram.attributes import Attributes
from gram.contacts import JobContact
from gram.description import describe
from gram.errors import GramError
from gram.request_text import parse_request
from gram.task_description import check_array
from gram.tasks import TaskState, TaskStatus
from jobmanager.workspace import ledger, worker_record
from rsl.printer import unparse
from rsl.source import SourceText
from support.fakes import SQUEUE, Replay

FRESH = "(directory=/home/lab/gramway-jobs/7)"
JOB = JobContact.parse("https://localhost:2119/1/7/")


def described(relations):
    attributes = Attributes(parse_request(f"&(executable=/bin/true){relations}"))
    description = describe(attributes, Path("/home/lab"), 7)
    check_array(attributes, description)
    return description


@pytest.mark.parametrize(
    ("relations", "indices", "limit"),
    [
        ("(array=0-3)", [0, 1, 2, 3], None),
        ('(array=" 7, 1-5:2 %2")', [1, 3, 5, 7], 2),
        ("(array=1-5:2,2-4,3)", [1, 2, 3, 4, 5], None),
        ("(array=4 2%0)", [2, 4], None),
        ('(each="a\n\n b \n" c)', [0, 1, 2], None),
        ("(each=a b c)(array=%2)", [0, 1, 2], 2),
        ("(each=a b c)(array=2)", [2], None),
        ('(array="2,7 of 0-99%3")', [2, 7], 3),
    ],
)
def test_indices_and_limits_are_read_as_in_slurm(relations, indices, limit):
    array = described(relations).array
    assert (list(array.indices), array.limit) == (indices, limit)


@given(st.sets(st.integers(0, 60), min_size=1), st.integers(0, 70), st.integers(0, 70))
def test_a_set_of_indices_behaves_like_a_sorted_list(values, probe, count):
    expected, indices = sorted(values), Indices.parse(str(Indices.of(sorted(values))))
    position = sum(value < probe for value in expected)
    assert [indices[n] for n in range(len(indices))] == list(indices) == expected
    assert (probe in indices, indices.position_of(probe)) == (probe in values, position)
    assert list(indices.part(position, count)) == expected[position : position + count]


@pytest.mark.parametrize(
    ("relations", "message"),
    [
        ("(array=1..5)", "write indices as in"),
        ("(array=5-1)", "empty range"),
        ("(array=1-5:0)", "the step 0"),
        ("(array=%2)", "lacks an index"),
        ('(array="2 of all")', "write indices as in"),
        ("(each=a b a)(results=o-{})", "more than once"),
        ("(array=1-5%x)", "has the limit"),
        ("(array=0-999999999)", "more than 4,000,000 tasks"),
        ("(array=0-999999,5)", "overlap"),
        ("(pack=2)", "is for an array"),
        ('(each=" ")', "has no lines"),
        ("(each=a b)(array=0-2)", "are 0 to 1"),
        ("(array=1-2)(interactive=yes)", "cannot be used in an array"),
        ("(array=1-2)(stdout=out-{})", "same for all tasks"),
        ("(array=1-2)(results=out)", "would overwrite"),
        (f"(array=1-2){FRESH}(results=../out)", "would overwrite"),
        (f"(array=1-2){FRESH}(file_stage_out=(out https://h/out))", "would overwrite"),
        ("(array=1-2)(file_stage_in=(https://h/{} in))", "would overwrite"),
        (f"(each=a ../b){FRESH}(results={{}})", "lead out"),
        (f"(each=/etc/a){FRESH}(file_stage_in=(https://h/a {{}}))", "lead out"),
        (f"(array=0-999999){FRESH}(file_stage_in=(https://h/{{}} in))", "would stage more"),
    ],
)
def test_an_array_that_cannot_work_is_refused(relations, message):
    with pytest.raises(GramError, match=message):
        described(relations)


def test_an_input_is_put_in_as_text():
    assert fill("{}-{{}}-{}", "{} $x") == "{} $x-{}-{} $x"
    assert fill_url("/d/%7B%7D.csv", "a b?#%") == "/d/a%20b%3F%23%25.csv"


@given(st.lists(st.binary(max_size=40).map(lambda data: data + b"\x1egram"), max_size=4))
def test_a_worker_s_output_splits_into_that_of_its_tasks(outputs):
    class Trickle(io.BytesIO):
        def read(self, _):
            return super().read(3)

    marks = (worker_record.separator(7, index).encode() for index in range(len(outputs)))
    data = b"".join(output + mark for output, mark in zip(outputs, marks, strict=True))
    reader = worker_record.WorkerOutput(Trickle(data + b"rest\x1e"), 0, 7)
    tasks = [b"".join(reader.of_task(n, is_complete=False)) for n in range(len(outputs) + 1)]
    assert (tasks, reader.has_found_end) == ([*outputs, b"rest"], False)


def piece_command(adapter, relations="(array=1-90)(pack=3)(max_wall_time=2)"):
    replay = Replay(adapter, "/usr/bin/launcher\n")
    job = replace(replay.job(relations), _packs=30, _packs_at_once=4)
    command = replay.scheduler.submit_command(job)
    script = replay.scheduler.batch_script(job, Path("/script"), Path("/log"))
    return " ".join([*map(str, command.words), str(command.stdin), script])


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        ("slurm", ["--array=1-30%4", "--time=6 ", '"$SLURM_ARRAY_JOB_ID" "$SLURM_ARRAY_TASK_ID"']),
        ("openpbs", ["-r y -J 1-30%4", "walltime=00:06:00", '"$PBS_ARRAY_ID" "$PBS_ARRAY_INDEX"']),
        ("lsf", ["-J gw-7-1[1-30]%4", "-W 6 ", '"$LSB_JOBINDEX"']),
        ("gridengine", ["-t 1-30 -tc 4", "h_rt=00:06:00", '"$SGE_TASK_ID"']),
        ("condor", ["max_materialize = 4", "> 360", "queue 30", "$(($1 + 1))"]),
    ],
)
def test_a_piece_is_the_scheduler_s_own_array(adapter, expected):
    text = piece_command(adapter)
    assert [part for part in expected if part not in text] == []


def test_a_task_on_htcondor_has_one_process():
    with pytest.raises(Unsupported, match="in an array"):
        Replay("condor").job("(array=1-2)(count=2)")


@pytest.mark.parametrize(
    ("adapter", "reply", "job_id"),
    [("openpbs", "12[].head\n", "12[].head"), ("gridengine", "12.1-30:1\n", "12")],
)
def test_the_id_of_an_array_is_read(adapter, reply, job_id):
    assert Replay(adapter, reply).submitted_id() == job_id


def test_an_array_runs_while_any_of_its_elements_does():
    slurm = SQUEUE + "".join(f"5|{state}|0|None|n|c|s|\n" for state in ("RUNNING", "TIMEOUT"))
    lsf = "JOBID^STAT\n5^PEND^-^-^-^-^-^d^n[2]\n5^DONE^-^-^-^-^-^d^n[1]\n"
    pbs = "Job Id: 5[].head\n    job_state = B\n    array = True\n"
    assert Replay("slurm", slurm).poll("5")["5"].phase is Phase.RUNNING
    assert Replay("lsf", lsf).poll("5")["5"].phase is Phase.PENDING
    assert Replay("openpbs", pbs).poll("5[].head")["5[].head"].phase is Phase.RUNNING
    gone = 153, "", "qstat: Unknown Job Id 5[].head\n"
    assert Replay("openpbs", gone).poll("5[].head")["5[].head"].phase is Phase.GONE


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("#SBATCH -a 1-9:2%3", ["(array=1-9:2%3)", "(batch_stdout=slurm-%A_%a.out)"]),
        ("#PBS -J 1-9\n#PBS -W max_run_subjobs=2", ["(array=1-9%2)", "=%x.o%A.%a)"]),
        ("#PBS -t 1-9%2\n#PBS -o o.^array_index^", ["(array=1-9%2)", "(batch_stdout=o.%a)"]),
        ("#BSUB -o o.%J.%I\n#BSUB -J 'a[1-9,12]%2'", ["(array=1-9,12%2)", "(name=a)", "o.%A.%a"]),
        ("#BSUB -o o.%J.%I", ["(batch_stdout=o.%j.0)"]),
        ("#$ -tc 2 -t 1-9 -o o.$TASK_ID", ["(array=1-9%2)", "(batch_stdout=o.%a)"]),
    ],
)
def test_a_script_s_array_directive_becomes_the_attribute(lines, expected):
    request = read_script(SourceText("job.sh", f"#!/bin/sh\n{lines}\ntrue\n"), print).request
    text = "".join(f"({unparse(item)})" for item in request.operands[1:-1]).replace('"', "")
    assert [part for part in expected if part not in text] == []


@pytest.fixture(autouse=True)
def own_state_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def place_of(plan, task, name, path):
    with closing(TaskPlaces(JOB, plan, FetchJournal(io.BytesIO()))) as places:
        chosen, parts = places.place_of(task, name, path)
    return str(chosen.joinpath(*parts).relative_to("/here"))


@pytest.mark.parametrize(
    ("name", "path", "exit_code", "place"),
    [
        ("fit-{}.json", "fit-7.json", 0, "fit-7.json"),
        ("out/fit-{}.json", "fit-7.json", 3, "out/fit-7.json"),
        ("res/{}/fit.json", "fit.json", 0, "res/7/fit.json"),
        ("/scratch/res/{}/fit.json", "fit.json", 0, "7/fit.json"),
        ("v7.json", "v7.json", 0, "task-7/v7.json"),
        ("results", "results/run007.dat", 0, "results/run007.dat"),
        ("results", "results/run17.dat", 0, "task-7/results/run17.dat"),
        ("*.png", "plot.png", 0, "task-7/plot.png"),
        ("fit-{}.json", "fit-7.json", None, "task-7.incomplete/fit-7.json"),
        ("./", "slurm-12_7.out", None, "slurm-12_7.out"),
    ],
)
def test_each_result_of_a_task_has_a_place_of_its_own(name, path, exit_code, place):
    plan = OutputPlan(directory="/here", names=[name], with_folders=["slurm-*_*.out"])
    assert place_of(plan, TaskStatus(7, TaskState.DONE, "7", exit_code), name, path) == place


def test_the_owners_of_paths_are_kept_as_long_as_their_plans():
    top = pending.folder("fetched")
    for day, name in enumerate(["1.owners", "2001-01.jsonl", "2.owners"]):
        (top / name).touch()
        os.utime(top / name, (day * 86400, day * 86400))
    for month in (2, 3, 4):
        (top / f"2001-0{month}.jsonl").touch()
    pending.save(JOB, OutputPlan(directory="/here"))
    pending.finish(JOB)
    assert [path.name for path in top.glob("*.owners")] == ["2.owners"]


def test_a_site_cannot_choose_where_a_task_s_result_lands():
    plan = OutputPlan(directory="/here", names=["{}.bam"], lines=["reads/a"])
    plan = plan.for_rerun(JOB, parse_request("&(each=/etc/b)(results={}.bam)"))
    task = TaskStatus(0, TaskState.DONE, "../../etc/b", 0)
    assert place_of(plan, task, "{}.bam", "a.bam") == "reads/a.bam"
    with pytest.raises(ValueError, match="not requested"):
        place_of(plan, task, "{}.bam", "b.bam")
    with pytest.raises(ValueError, match="lead out"):
        place_of(OutputPlan(directory="/here"), task, "{}.bam", "b.bam")


def test_a_site_cannot_have_other_files_sent_for_a_rerun():
    def request(relations):
        return parse_request(f"&(array=1-2){relations}".replace("URL", "$(GLOBUSRUN_GASS_URL)#"))

    sent = '(file_stage_in=(URL"/d/" d))(stage_in_exclude=secret)(file_stage_out=(o URL"/o{}"))'
    plan = OutputPlan.of(request(sent))
    assert plan.has_sent_files(request(sent))
    others = (
        sent.replace("secret", "x"),
        '(file_stage_in=(URL"/d/" d)(URL"/o{}" o))(stage_in_exclude=secret)',
    )
    assert not any(plan.has_sent_files(request(other)) for other in others)


def test_an_array_leaves_room_in_slurm_s_table_of_jobs():
    def room(queued, rows):
        return Replay("slurm", "MaxJobCount             = 1000\n", rows).scheduler.room_for_packs(
            queued
        )

    assert room(0, "") == 900
    assert room(300, "N/A\n7\n3-300%5\n") == 600
    assert (room(0, "1-960\n"), room(10, "1-960\n")) == (20, 0)


def test_two_managers_that_find_a_new_ledger_empty_can_both_create_its_tables():
    with closing(sqlite3.connect("ledger")) as first, closing(sqlite3.connect("ledger")) as second:
        first.executescript(ledger._SCHEMA)
        second.executescript(ledger._SCHEMA)
        assert second.execute("PRAGMA user_version").fetchone() == (ledger.FORMAT,)
