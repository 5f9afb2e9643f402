"""DAG workflows, including their recovery after a process is killed."""

import json
import os
import signal
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

from clients.condor.dag.journal import records_in
from clients.condor.dag.parser import read_graph
from lab.ours import BIN, SYSTEM_PATH
from rsl.source import SourceText
from support.dags import node_lines, nodes_run, write_workflow
from support.fakes import executable
from support.gram import refusal
from support.processes import Pipe, Process, eventually, run

DIAMOND = node_lines("ABCD") + "PARENT A CHILD B C\nPARENT B C CHILD D\n"


def test_no_node_runs_again_after_the_command_is_killed_halfway(site):
    started, gate = Pipe("started"), Pipe("gate")
    write_workflow(
        DIAMOND + "SCRIPT PRE B pre\nSCRIPT POST B post $RETURN\n",
        B="echo >started; read _ <gate",
        pre="echo pre >>notes",
        post='echo "post $1" >>notes',
    )
    with site.spawn("gramway", "dag", "w.dag") as first:
        started.receive()
        assert [first.stdout.readline()[0] for _ in "AC"] == ["A", "C"]
        assert "another command is running" in site.gramway("dag", "w.dag").stderr
        first.kill()
    with Path("w.dag.journal").open("a") as journal:
        journal.write('{"node": "D", "is_do')
    assert '"A" [fillcolor=palegreen]' in (dot := site.gramway("dag", "--dot", "w.dag").stdout)
    assert '"B" [fillcolor=lightblue]' in dot
    gate.send()
    done = site.gramway("dag", "w.dag")
    assert (done.returncode, sorted(nodes_run()), nodes_run()[-1]) == (0, list("ABCD"), "D")
    assert (Path("notes").read_text(), Path("B.dat").read_text()) == ("pre\npost 0\n", "B\n")
    assert (site.gramway("dag", "w.dag").returncode, len(nodes_run())) == (0, 4)
    Path("B").write_text("#!/bin/sh\n")
    assert (site.gramway("dag", "--fresh", "w.dag").returncode, len(nodes_run())) == (0, 8)


def test_a_job_runs_once_after_a_kill_between_its_submission_and_the_journal_entry(site):
    """The test truncates the journal to each point at which it is synced before a submission."""
    write_workflow(DIAMOND)
    Path("node.sub").write_text(
        f"&(executable={Path.cwd()}/work.sh)(arguments=$(JOB))(directory={Path.cwd()})"
    )
    assert site.gramway("dag", "w.dag").returncode == 0
    lines = Path("w.dag.journal").read_text().splitlines(keepends=True)
    cuts = [n for n, line in enumerate(lines) if '"contact": "https' in line]
    assert len(cuts) == 4
    for cut in cuts:
        Path("w.dag.journal").write_text("".join(lines[:cut]))
        sent = {
            name
            for name, record in records_in(Path("w.dag.journal")).items()
            if record.jobs or record.is_done
        }
        Path("ran").unlink(missing_ok=True)
        assert site.gramway("dag", "w.dag").returncode == 0
        assert sorted(nodes_run()) == sorted(set("ABCD") - sent)


def test_a_resumed_dag_recovers_jobs_whose_staging_failed_while_no_command_ran(site):
    started, gate = Pipe("started"), Pipe("gate")
    Path("in").write_text("data")
    client_url = "$(GLOBUSRUN_GASS_URL)/."
    Path("late.rsl").write_text(
        f"&(executable=/bin/cat)(stdin={client_url}/in)(stdout={Path.cwd()}/copy)(hold_state=stage-in)"
    )
    Path("long.rsl").write_text(
        f"&(executable={Path.cwd()}/work.sh)(arguments=L)(directory={Path.cwd()})"
        f"(file_stage_out=(L.dat {client_url}/back))"
    )
    write_workflow("JOB late late.rsl\nJOB long long.rsl\n", L="echo >started; read _ <gate")
    with site.spawn("gramway", "dag", "w.dag") as first:
        started.receive()
        eventually(
            lambda: all(
                record.jobs[0]["contact"] for record in records_in(Path("w.dag.journal")).values()
            )
        )
        first.kill()
    late, long = (
        record.jobs[0]["contact"] for record in records_in(Path("w.dag.journal")).values()
    )
    gate.send()
    site.gramway("release", late)
    assert [site.gramway("wait", contact).returncode for contact in (late, long)] == [44, 155]
    with site.spawn("gramway", "dag", "w.dag") as second:
        new_contact = eventually(
            lambda: (
                (contact := records_in(Path("w.dag.journal"))["late"].jobs[0]["contact"]) != late
                and contact
            )
        )
        site.gramway("release", new_contact)
        second.communicate()
    assert (second.returncode, nodes_run()) == (0, "L")
    assert (Path("copy").read_text(), Path("back").read_text()) == ("data", "L\n")


def test_a_dag_continues_after_a_restart_of_the_site(new_site):
    site, started, gate = new_site(), Pipe("started"), Pipe("gate")
    write_workflow(DIAMOND, A="echo >started; read _ <gate")
    with site.spawn("gramway", "dag", "w.dag") as command:
        started.receive()
        site.kill()
        gate.send()
        site.start()
        command.communicate()
    assert (command.returncode, sorted(nodes_run())) == (0, list("ABCD"))


def test_a_failed_node_stops_only_its_descendants_and_the_next_run_does_the_rest(site):
    write_workflow(DIAMOND + "RETRY B 2\n", B="exit 3")
    done = site.gramway("dag", "w.dag")
    assert (done.returncode, sorted(nodes_run())) == (1, list("ABBBC"))
    assert "B: failed, because its job exited with 3" in done.stderr
    assert "2 of 4 nodes done, 1 failed, 1 not run" in done.stdout
    executable(Path("B"), '[ "$1" = 1 ]')
    assert (site.gramway("dag", "w.dag").returncode, nodes_run()[5:]) == (0, "BBD")


@pytest.mark.parametrize(
    ("lines", "status", "order"),
    [
        ("PRIORITY C 9\nPRIORITY A -1", 0, "CBA"),
        ("DONE B", 0, "AC"),
        ("JOB N none NOOP\nJOB O none DONE\nPARENT N O C CHILD A", 0, "BCA"),
        ("SCRIPT PRE A /bin/false\nSCRIPT POST A /bin/true", 1, "BC"),
        ("SCRIPT PRE A /bin/false\nPRE_SKIP A 1", 0, "BC"),
        ("JOB F node.sub\nRETRY F 5 UNLESS-EXIT 4", 1, "ABCF"),
        ("JOB F node.sub\nSCRIPT POST F /usr/bin/test $RETURN = 4", 0, "ABCF"),
        ("JOB F node.sub\nPRIORITY F 1\nRETRY F 3\nABORT-DAG-ON F 4", 4, "F"),
        ("abort-dag-on b 0 return 9", 9, "AB"),
    ],
)
def test_each_statement_changes_the_node_order_or_the_exit_status(site, lines, status, order):
    write_workflow(f"{node_lines('ABC')}{lines}\n", F="exit 4")
    done = site.gramway("dag", "--max-jobs", "1", "w.dag")
    assert (done.returncode, nodes_run()) == (status, order), done.stderr


def test_maxjobs_limits_the_running_jobs_of_a_category(site):
    exclusive = "mkdir lock || exit 1; sleep 0.1; rmdir lock"
    write_workflow(
        node_lines("ABCD") + "CATEGORY ALL_NODES one\nMAXJOBS one 1\n",
        **dict.fromkeys("ABCD", exclusive),
    )
    assert site.gramway("dag", "w.dag").returncode == 0


def test_an_abort_or_a_failed_job_of_the_same_node_cancels_the_running_jobs(site):
    Pipe("started")
    write_workflow(
        node_lines("AB") + "ABORT-DAG-ON A 2 RETURN 7\n",
        A="read _ <started; exit 2",
        B="echo >started; exec sleep 100",
    )
    assert site.gramway("dag", "w.dag").returncode == 7
    Path("node.sub").write_text("executable = work.sh\narguments = $(x)\nqueue x in A B\n")
    Path("two.dag").write_text(node_lines("N"))
    assert "N: failed, because its job exited with 2" in site.gramway("dag", "two.dag").stderr


def test_ctrl_c_leaves_a_dag_s_jobs_running_and_the_cancel_flag_cancels_them(new_site):
    site, started = new_site(), Pipe("started")
    write_workflow(node_lines("A"), A="echo >started; exec sleep 100")
    with site.spawn("gramway", "dag", "w.dag", stderr=subprocess.PIPE) as command:
        started.receive()
        command.send_signal(signal.SIGINT)
        assert "repeat the command to resume" in command.stderr.read()
    assert site.gramway("dag", "--cancel", "w.dag").returncode == 0
    assert [job["error_code"] for job in json.loads(site.gramway("jobs", "--json").stdout)] == [8]


def test_a_dag_runs_on_a_private_site_if_no_site_is_named():
    write_workflow(DIAMOND + "DOT w.dot\n")
    assert (run("gramway", "dag", "w.dag").returncode, sorted(nodes_run())) == (0, list("ABCD"))
    assert '{"B" "C"} -> {"D"};' in Path("w.dot").read_text()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("PARENT D CHILD A", "w.dag:7: this closes a cycle, B -> D -> A -> B"),
        ("JOB E none.sub", "w.dag:7: cannot read none.sub"),
        ("JOB E node.sub DIR none", "w.dag:7: folder not found"),
        ("SCRIPT POST D none.sh", "w.dag:7: script not found"),
        ("SCRIPT POST D node.sub", "is not executable"),
        ("JOB E work.sh", "work.sh:1:1: "),
    ],
)
def test_errors_in_a_dag_are_reported_before_any_node_runs(site, lines, expected):
    write_workflow(f"{DIAMOND}{lines}\n")
    assert (expected in site.gramway("dag", "w.dag").stderr, nodes_run()) == (True, "")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("JOB A x", 'line 1 has a node "A" too'),
        ("PARENT A CHILD Z", 'there is no node "Z"'),
        ("PARENT A B", "write PARENT NAME... CHILD NAME..."),
        ("RETRY A", "write RETRY NAME N"),
        ("VARS A x=1", 'macro="value"'),
        ("PARNET A CHILD B", 'did you mean "PARENT"'),
        ("PROVISIONER P p.sub", "PROVISIONER is not supported; make it a JOB"),
        ("SUBDAG S other.dag", "write SUBDAG EXTERNAL NAME FILE"),
        ("INCLUDE w.dag", '"w.dag" would contain itself'),
        ("SPLICE S none.dag", "cannot read none.dag"),
        ("JOB C {\nexecutable = x", "add a line with only }"),
        ("RETRY F 1\nFINAL F f.sub", 'RETRY cannot name the FINAL node "F"'),
        ("PARENT A CHILD F\nFINAL F f.sub", 'PARENT cannot name the FINAL node "F"'),
        ("JOB S/A x\nSUBDAG EXTERNAL S s.dag", 'reserved for the nodes of "S"'),
        ("ENV SET a", "write ENV SET NAME=VALUE"),
        ("PARENT A CHILD A", "a cycle, A -> A"),
    ],
)
def test_an_invalid_statement_is_reported_with_its_line(line, expected):
    message = refusal(read_graph, SourceText("w.dag", f"{node_lines('AB')}{line}"), Path())[1]
    assert (message.startswith("w.dag:3: "), expected in message) == (True, True), message


def test_a_wide_join_and_a_long_chain_need_a_linear_number_of_links():
    names = [f"n{number}" for number in range(20_000)]
    join = f"PARENT {' '.join(names[:10_000])} CHILD {' '.join(names[10_000:])}\n"
    chain = "".join(f"PARENT n{n} CHILD n{n + 1}\n" for n in range(19_999))
    graph = read_graph(SourceText("w.dag", node_lines(names) + join + chain), Path())
    assert sum(len(node.parent_links) for node in graph.nodes.values()) == 29_999


def test_a_journal_of_a_later_format_is_refused_and_not_changed(site):
    write_workflow(DIAMOND)
    Path("w.dag.journal").write_text('{"format": 4}\n')
    assert "upgrade" in site.gramway("dag", "--fresh", "w.dag").stderr
    assert Path("w.dag.journal").read_text() == '{"format": 4}\n'


def test_a_journal_of_format_2_is_resumed_and_its_failed_node_runs_again(site):
    write_workflow(DIAMOND)
    Path("w.dag.journal").write_text(
        '{"format": 2, "relay": "0123456789abcdef0123456789abcdef"}\n'
        '{"node": "A", "attempt": 0, "is_done": true}\n'
        '{"node": "B", "attempt": 0, "has_failed": true}\n'
    )
    assert (site.gramway("dag", "w.dag").returncode, sorted(nodes_run())) == (0, list("BCD"))


def test_a_run_on_a_private_site_is_resumed_on_another():
    started = Pipe("started")
    write_workflow(DIAMOND, D="echo >started; exec sleep 100")
    env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd()}
    with Process(["gramway", "dag", "w.dag"], env=env) as first:
        started.receive()
        first.kill()
    Path("D").unlink()
    assert (run("gramway", "dag", "w.dag").returncode, sorted(nodes_run())) == (0, list("ABCDD"))


def test_a_job_that_may_have_been_submitted_is_looked_up_even_if_its_input_is_deleted(site):
    write_workflow(node_lines("A") + "RETRY A 1\nSCRIPT PRE A /usr/bin/touch in\n")
    Path("node.sub").write_text(
        'input = in\ntransfer_output_files = ""\n' + Path("node.sub").read_text()
    )
    assert site.gramway("dag", "w.dag").returncode == 0
    journal = Path("w.dag.journal")
    journal.write_text(
        "".join(takewhile(lambda line: "https" not in line, journal.read_text().splitlines(True)))
    )
    Path("in").unlink()
    assert (site.gramway("dag", "w.dag").returncode, nodes_run()) == (0, "A")


def test_a_node_waits_for_the_only_site_that_fits(new_site):
    first, late = new_site(), new_site()
    late.let_in(first)
    late.stop()
    Path("index").write_text(f"first {first.address}\nlate {late.address}\n")
    write_workflow("JOB A a.rsl\n")
    Path("a.rsl").write_text("&(executable=/bin/true)(site=late)")
    with first.spawn(
        "gramway", "dag", "--index", "index", "w.dag", stderr=subprocess.PIPE
    ) as command:
        assert "waiting up to 10 minutes for a site" in command.stderr.readline()
        late.start()
        command.communicate()
    assert command.returncode == 0


def test_jobs_of_a_renamed_node_can_be_cancelled_and_those_of_a_lost_site_abandoned(new_site):
    site, other, started = new_site(), new_site(), Pipe("started")

    def interrupt():
        write_workflow(node_lines("A"), A="echo >started; exec sleep 100")
        with site.spawn("gramway", "dag", "--fresh", "w.dag") as command:
            started.receive()
            command.terminate()
        Path("w.dag").write_text(node_lines("B"))

    interrupt()
    assert site.gramway("dag", "--cancel", "w.dag").stdout == "Cancelled the jobs of 1 node(s).\n"
    assert json.loads(site.gramway("jobs", "--json").stdout)[0]["error_code"] == 8
    interrupt()
    site.gramway("cancel", "--all")
    site.stop()
    assert other.gramway("dag", "--abandon", "w.dag").returncode == 0


def test_nodes_that_are_done_in_dagman_s_latest_rescue_file_are_skipped(site):
    write_workflow(DIAMOND)
    Path("w.dag.rescue001").write_text("DONE A\n")
    Path("w.dag.rescue002").write_text("# Rescue DAG file\nDONE A\nDONE C\nRETRY B 1\n")
    assert (site.gramway("dag", "w.dag").returncode, nodes_run()) == (0, "BD")
