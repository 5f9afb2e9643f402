"""Sub-DAGs, splices, FINAL nodes and the other statements that shape a whole workflow."""

import json
import re
from pathlib import Path

import pytest

from clients.condor.dag import parser, syntax
from clients.condor.dag.check import faults_in
from clients.condor.dag.journal import records_in
from clients.condor.dag.parser import read_graph
from clients.condor.dag.ready_queue import ReadyQueue
from rsl.source import SourceText
from support.dags import node_lines, nodes_run, write_workflow
from support.gram import refusal
from support.processes import Pipe, eventually, run

JOURNAL = Path("w.dag.journal")


def write(**files):
    """Write files. An underscore in a name stands for a dot."""
    for name, text in files.items():
        Path(name.replace("_", ".")).write_text(text)


def graph_of(text):
    return read_graph(SourceText("w.dag", text), Path())


def faults():
    return faults_in(SourceText.read("w.dag"), Path.cwd(), lambda _: None)


def test_no_job_runs_again_after_a_kill_at_any_step_of_a_nested_workflow(site):
    """The test cuts the journal after each step that is not about a single job."""
    write_workflow(
        "SUBDAG EXTERNAL S s.dag\nFINAL F node.sub\nSCRIPT PRE F note $DAG_STATUS $FAILED_COUNT",
        B="exit 4",
        note='echo "$*" >seen',
    )
    write(
        s_dag="SPLICE P p.dag\nSUBDAG EXTERNAL T t.dag\nPARENT P CHILD T\n",
        p_dag=node_lines("A"),
        t_dag=node_lines("BC") + "PARENT B CHILD C\nABORT-DAG-ON B 4\n",
        node_sub=f"&(executable={Path.cwd()}/work.sh)(arguments=$(JOB))(directory={Path.cwd()})",
    )
    assert (site.gramway("dag", "w.dag").returncode, nodes_run()) == (0, "P+ABF")
    lines = JOURNAL.read_text().splitlines(keepends=True)
    cuts = [n + 1 for n, line in enumerate(lines[:-1]) if re.search("together|is_final", line)]
    assert len(cuts) >= 10
    for cut in cuts:
        JOURNAL.write_text("".join(lines[:cut]))
        ran = {json.loads(line)["node"] for line in lines[:cut] if '"jobs"' in line}
        rest = [name.split("/")[-1] for name in ("S/P+A", "S/T/B", "F") if name not in ran]
        Path("ran").unlink(missing_ok=True)
        done = site.gramway("dag", "w.dag")
        assert (done.returncode, nodes_run()) == (0, "".join(rest)), (cut, done.stderr)
        assert Path("seen").read_text() == "2 1\n"


def test_a_killed_run_takes_over_the_job_of_a_sub_dag_and_keeps_a_failure(site):
    started, gate = Pipe("started"), Pipe("gate")
    write_workflow(
        node_lines("X") + "SUBDAG EXTERNAL S s.dag\nSCRIPT PRE S /bin/mv template s.dag\n",
        A="echo >started; read _ <gate",
        X="exit 1",
    )
    write(template=node_lines("AB") + "PARENT A CHILD B\nNODE_STATUS_FILE status 1\n")
    with site.spawn("gramway", "dag", "w.dag") as first:
        started.receive()
        eventually(lambda: records_in(JOURNAL)["X"].has_failed)
        running = r'"A";\n  NodeStatus = 3;.*\n  StatusDetails = "not_idle"'
        eventually(lambda: re.search(running, Path("status").read_text()))
        first.kill()
    gate.send()
    assert (site.gramway("dag", "w.dag").returncode, sorted(nodes_run())) == (1, list("ABX"))
    assert "NodesDone = 2;" in Path("status").read_text()
    Path("X").unlink()
    assert (site.gramway("dag", "w.dag").returncode, nodes_run()[3:]) == (0, "X")


def test_an_abort_cancels_a_sub_dag_whose_final_node_runs_and_the_next_run_continues_it(site):
    Pipe("started")
    write_workflow(
        node_lines("X") + "SUBDAG EXTERNAL S s.dag\nABORT-DAG-ON X 2 RETURN 7\n",
        X="read _ <started; exit 2",
        B="echo >started; exec sleep 100",
        note='echo "$*" >>seen',
    )
    final = "FINAL F none NOOP\nSCRIPT PRE F note $DAG_STATUS\n"
    write(s_dag=f"{node_lines('AB')}PARENT A CHILD B\n{final}")
    assert site.gramway("dag", "w.dag").returncode == 7
    for name in "BX":
        Path(name).unlink()
    assert (site.gramway("dag", "w.dag").returncode, sorted(nodes_run())) == (0, list("ABBXX"))
    assert Path("seen").read_text() == "4\n0\n"


def test_cancel_reaches_the_jobs_of_a_sub_dag_whose_file_is_gone(site):
    started = Pipe("started")
    write_workflow(
        "SUBDAG EXTERNAL S s.dag\nSCRIPT PRE S /bin/true\nFINAL F node.sub\n",
        A="echo >started; exec sleep 100",
    )
    write(s_dag=node_lines("A"))
    with site.spawn("gramway", "dag", "w.dag") as command:
        started.receive()
        command.kill()
    Path("s.dag").unlink()
    assert "w.dag:1: cannot read s.dag" in site.gramway("dag", "w.dag").stderr
    assert site.gramway("dag", "--cancel", "w.dag").stdout == "Cancelled the jobs of 1 node(s).\n"
    assert (records_in(JOURNAL)["S/A"].jobs, nodes_run()) == ([], "A")


def test_results_pass_into_and_out_of_a_sub_dag_that_runs_twice(site):
    """Each job appends its name to the same file. The limit leaves no place for S itself."""
    write_workflow(
        node_lines("AD") + "SUBDAG EXTERNAL S s.dag\nPARENT A CHILD S\nPARENT S CHILD D\n"
        "SCRIPT POST S /usr/bin/test $RETRY = 1\nRETRY S 1\nFINAL F node.sub\n",
        add='printf "$1" >>chain',
    )
    write(
        s_dag=node_lines("BC") + "PARENT B CHILD C\n",
        node_sub="executable = add\narguments = $(JOB)\ntransfer_input_files = chain\nqueue\n",
        chain="",
    )
    done = site.gramway("dag", "--max-jobs", "1", "w.dag")
    assert (done.returncode, Path("chain").read_text()) == (0, "ABCBCDF"), done.stderr


def test_the_rescue_file_of_a_sub_dag_counts_and_a_faulty_sub_dag_fails_only_its_node(site):
    write_workflow("SUBDAG EXTERNAL S s.dag\nSUBDAG EXTERNAL T t.dag\n")
    write(s_dag=node_lines("AB"), s_dag_rescue001="DONE A\n", t_dag="JOB\n")
    done = site.gramway("dag", "w.dag")
    assert (done.returncode, nodes_run()) == (1, "B")
    assert "T: failed, because its DAG could not be started: t.dag:1: " in done.stderr


@pytest.mark.parametrize(
    ("setting", "lines"),
    [
        ("DAGMAN_MAX_PRE_SCRIPTS", "SCRIPT PRE ALL_NODES alone"),
        ("DAGMAN_MAX_POST_SCRIPTS", "SCRIPT POST ALL_NODES alone"),
        ("DAGMAN_MAX_JOBS_SUBMITTED", ""),
    ],
)
def test_a_limit_in_config_is_kept(site, setting, lines):
    alone = "mkdir lock || exit 1; sleep 0.1; rmdir lock"
    write_workflow(
        f"{node_lines('AB')}CONFIG settings\n{lines}\n",
        **dict.fromkeys(["alone"] if lines else "AB", alone),
    )
    write(settings=f"{setting} = 1\nDAGMAN_VERBOSITY = 3\nMAX_DAGMAN_LOG = 0\n")
    done = site.gramway("dag", "w.dag")
    notice = "settings that only tune DAGMan are ignored: DAGMAN_VERBOSITY, MAX_DAGMAN_LOG"
    assert (done.returncode, done.stderr) == (0, f"settings: {notice}\n")


def test_an_idle_job_holds_back_the_next_node_only_until_it_starts(site):
    Pipe("gate")
    write_workflow(
        node_lines("AB") + 'VARS A hold="true"\nCONFIG settings\n',
        A="read _ <gate",
        B="echo >gate",
    )
    write(settings="dagman_max_jobs_idle = 1\n")
    with site.spawn("gramway", "dag", "w.dag") as command:
        contact = eventually(
            lambda: (record := records_in(JOURNAL).get("A")) and record.jobs[0]["contact"]
        )
        assert "B" not in records_in(JOURNAL)
        site.gramway("release", contact)
        command.communicate()
    assert command.returncode == 0


def test_inline_descriptions_and_quoted_paths_work_in_a_file_from_windows(site):
    Path("a b").mkdir()
    text = """job A @=end
        executable = /bin/echo
        # A comment.
        arguments = $(JOB) $ENV(WORD)
        output = out
        queue
        @END dir "a b"
        job B "a b/b.sub"
        parent A child B
        env set WORD=set
        script debug "log" stdout post A /bin/echo after
        script debug both all pre B write_b
        """
    write_workflow("", write_b='echo "$WORD" >&2; cp node.sub "a b/b.sub"')
    Path("w.dag").write_text(text, encoding="utf-8-sig", newline="\r\n")
    done = site.gramway("dag", "w.dag")
    assert (done.returncode, nodes_run()) == (0, "B"), done.stderr
    assert "w.dag:8: a b/b.sub does not exist yet" in done.stderr
    texts = [Path(name).read_text() for name in ("a b/out", "a b/log", "both")]
    assert texts == ["A set\n", "after\n", "set\n"]


def test_a_category_belongs_to_its_splice_unless_it_starts_with_a_plus_sign():
    own = "CATEGORY A own\nMAXJOBS own 1\n"
    write(p_dag=f"{node_lines('AB')}{own}CATEGORY B +all\nMAXJOBS +all 5\n")
    graph = graph_of("MAXJOBS +all 1\nSPLICE L p.dag\nSPLICE R p.dag\n")
    queue = ReadyQueue(lambda node: {node.category: graph.max_jobs[node.category]})
    for node in graph.nodes.values():
        queue.add(node)
    assert [node.name for node in iter(queue.next, None)] == ["L+A", "L+B", "R+A"]
    queue.mark_finished(graph.nodes["L+B"])
    assert queue.next().name == "R+B"


def test_check_reports_every_fault_and_changes_nothing():
    write_workflow(
        "JOB A bad.sub\nJOB B\nRETRY B 1\nPARENT A CHILD Y Z L\nSCRIPT PRE A none\n"
        "SPLICE P p.dag\nSUBDAG EXTERNAL S s.dag\nCONFIG settings\nJOB L input.sub\n"
        "JOB I {\n\n  executable = /bin/true\n  nonsense\n}\nSUBDAG EXTERNAL T none.dag\n"
    )
    write(
        bad_sub="executable = /bin/true\nnonsense\nuniverse = none\nqueue\n",
        input_sub="executable = /bin/cat\ninput = later\nqueue\n",
        p_dag="FINAL F node.sub\n",
        s_dag="JOB A input.sub\nSUBDAG EXTERNAL S s.dag\n",
        settings="DAGMAN_MAX_JOBS_IDLE = many\nDAGMAN_AUTO_RESCUE = false\nSUBMIT_ATTRS = a\n",
    )
    before = set(Path().rglob("*"))
    done = run("gramway", "dag", "--check", "w.dag")
    *found, summary = done.stdout.splitlines()
    expected = [
        *(f"w.dag:{number}" for number in (2, 4, 4, 5, 13, 15)),
        *(f"settings:{number}" for number in (1, 2, 3)),
        *("bad.sub:2", "bad.sub:3", "p.dag:1", "input.sub:2", "s.dag:2"),
    ]
    assert sorted(line.split(": ")[0] for line in found) == sorted(expected), done.stdout
    assert (done.returncode, summary) == (1, "w.dag has 14 fault(s).")
    assert set(Path().rglob("*")) == before


def test_check_accepts_files_that_an_earlier_node_may_write():
    write_workflow(
        "JOB A node.sub\nJOB B b.sub\nJOB C none.sub\nSUBDAG EXTERNAL S s.dag\n"
        "SUBDAG EXTERNAL T none.dag\nPARENT A CHILD B C S T\n"
    )
    write(b_sub="executable = made\nqueue x from list\n", s_dag="JOB A none.sub\n")
    done = run("gramway", "dag", "--check", "w.dag")
    assert (done.returncode, done.stdout) == (0, "w.dag has no faults.\n")


@pytest.mark.parametrize(
    ("line", "copies", "depth", "expected"),
    [
        ("INCLUDE {next}", 1, 40, "includes and splices nest at most 32 deep"),
        ("SUBDAG EXTERNAL S {next}", 1, 40, "sub-DAGs nest at most 32 deep"),
        ("SPLICE S{copy} {next}", 2, 30, "in 100 files"),
    ],
)
def test_a_workflow_that_is_too_deep_or_too_large_is_refused(
    monkeypatch, line, copies, depth, expected
):
    monkeypatch.setattr(syntax, "MAX_FILES", 100)
    for level in range(depth):
        lines = (line.format(next=level + 1, copy=copy) for copy in range(copies))
        Path(str(level) if level else "w.dag").write_text("\n".join(lines))
    Path(str(depth)).write_text("")
    (fault,) = faults()
    assert expected in fault


def test_the_nodes_of_splices_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(parser, "MAX_NODES", 3)
    write(p_dag=node_lines("AB"))
    assert (
        "p.dag:2: a workflow has at most 3"
        in refusal(graph_of, "SPLICE L p.dag\nSPLICE R p.dag")[1]
    )


def test_a_letter_that_only_resembles_one_of_dir_is_refused():
    assert "write JOB NAME FILE [DIR FOLDER]" in refusal(graph_of, "JOB A a.sub D\u0130R dir")[1]
    assert graph_of("JOB A a.sub dIr dir").nodes["A"].folder == Path("dir")
