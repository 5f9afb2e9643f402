"""Workflows, compared with HTCondor's own DAGMan."""

import re
import subprocess
from functools import partial
from pathlib import Path

import pytest

from support.fakes import executable

DIAMOND = """# The classic.
JOB A node.sub
Job B node.sub
job C node.sub
JOB D node.sub DIR last
PARENT A CHILD B C
Parent B C Child D
VARS ALL_NODES name="$(JOB)" try="$(RETRY)"
VARS B inputs="A.dat"
VARS C inputs="A.dat" says="two \\"\\"words\\"\\""
VARS D inputs="../B.dat,../C.dat"
SCRIPT PRE A note.sh pre $JOB
SCRIPT PRE C note.sh pre $JOB $RETRY $MAX_RETRIES
SCRIPT POST C note.sh post $JOB $RETURN $PRE_SCRIPT_RETURN
SCRIPT POST D ../note.sh post $JOB $RETURN $PRE_SCRIPT_RETURN
RETRY C 2
"""
NODE = """executable = work.sh
arguments = "$(name) $(try) $(says)"
should_transfer_files = YES
transfer_input_files = $(inputs)
output = $(name).out
error = $(name).err
queue
"""


def write_diamond(folder, last_status):
    (folder / "last").mkdir(parents=True)
    (folder / "w.dag").write_text(DIAMOND)
    executable(folder / "note.sh", 'echo "$*" >>"$2.notes"; [ "$1" = pre ] || exit "$3"')
    for place in (folder, folder / "last"):
        (place / "node.sub").write_text(NODE)
        executable(
            place / "work.sh",
            f"""echo "$*"; seen=$(cat ./*.dat 2>/dev/null); echo "$seen$1" >"$1.dat"
            case $1$2 in C0) echo "not yet" >&2; exit 7;; D*) exit {last_status};; esac""",
        )


# Each workflow has its exit status and its files. A script `note FILE STATUS WORD...` appends the
# words to FILE.notes, and exits with STATUS. NOOP nodes stand in for jobs, which take seconds.
WORKFLOWS = {
    "splices": (
        0,
        {
            "w.dag": """CONFIG settings
                ENV SET WORD=set;OTHER=too
                NODE_STATUS_FILE status 1
                SUBMIT-DESCRIPTION shared {
                    executable = /bin/echo
                    arguments = $(JOB) shared
                    output = $(JOB).out
                }
                JOB first shared NOOP
                JOB last echo.sub NOOP
                SPLICE L part.dag DIR left
                SPLICE R part.dag
                PARENT first CHILD L
                PARENT L CHILD R
                PARENT R CHILD last
                MAXJOBS +all 1
                SCRIPT PRE ALL_NODES note order 0 $JOB
                # DAGMan knows no splice by its name after an INCLUDE.
                INCLUDE more.inc""",
            "more.inc": """JOB named shared
                JOB inline {
                    executable = /bin/echo
                    arguments = $(JOB) inline
                    output = inline.out
                }
                JOB appended echo.sub
                VARS appended word="appended"
                PARENT last CHILD named
                PARENT named CHILD inline
                PARENT inline CHILD appended""",
            **dict.fromkeys(
                ["part.dag", "left/part.dag"],
                """JOB A echo.sub NOOP
                JOB B echo.sub NOOP
                PARENT A CHILD B
                CATEGORY A +all
                SCRIPT POST ALL_NODES note order 0 $JOB""",
            ),
            "settings": "DAGMAN_DEFAULT_APPEND_VARS = True\nDAGMAN_MAX_JOBS_SUBMITTED = 2",
        },
    ),
    "final_succeeds": (
        0,
        {
            "w.dag": """CONFIG settings
                NODE_STATUS_FILE status
                JOB A echo.sub NOOP
                JOB B echo.sub NOOP
                JOB C echo.sub
                JOB D echo.sub NOOP
                PARENT A CHILD B
                FINAL F echo.sub
                SERVICE watch wait.sub
                SCRIPT PRE A note A 3 pre
                SCRIPT PRE C note C 3 pre
                SCRIPT POST C note C 0 $RETURN $PRE_SCRIPT_RETURN
                SCRIPT DEFER 1 1 PRE D once deferred
                SCRIPT PRE F note F 0 $DAG_STATUS $FAILED_COUNT $FUTILE_COUNT $DONE_COUNT
                SCRIPT POST F note F 0 $NODE_COUNT $SUCCESS $JOB_COUNT""",
            "settings": "DAGMAN_ALWAYS_RUN_POST = true",
            "wait.sub": "executable = /bin/sleep\narguments = 300\nqueue",
        },
    ),
    "final_fails_after_abort": (
        1,
        {
            "w.dag": """JOB A echo.sub NOOP
                JOB B echo.sub NOOP
                PARENT A CHILD B
                SCRIPT PRE A note A 4 pre
                SCRIPT PRE B note B 0 pre
                ABORT-DAG-ON A 4 RETURN 7
                FINAL F echo.sub NOOP
                SCRIPT POST F note F 5 $DAG_STATUS $FAILED_COUNT""",
        },
    ),
    "sub_dags": (
        1,
        {
            "w.dag": """NODE_STATUS_FILE status
                SUBDAG EXTERNAL written late.dag DIR left
                SCRIPT PRE written /bin/cp template late.dag
                SUBDAG EXTERNAL rescued rescued.dag
                RETRY rescued 1
                SUBDAG EXTERNAL loop loop.dag
                SCRIPT POST loop once looped
                RETRY loop 1
                SUBDAG EXTERNAL aborted aborted.dag
                SCRIPT POST aborted note aborted 3 $RETURN
                SUBDAG EXTERNAL empty empty.dag
                SUBDAG EXTERNAL skipped none.dag NOOP
                SUBDAG EXTERNAL finished none.dag DONE""",
            "left/template": "JOB A echo.sub",
            "rescued.dag": """JOB A echo.sub NOOP
                JOB B echo.sub NOOP
                PARENT A CHILD B
                SCRIPT PRE A note rescued 0 $JOB
                SCRIPT PRE B once second
                FINAL F echo.sub NOOP
                SCRIPT PRE F note rescued $FAILED_COUNT $JOB $DAG_STATUS""",
            "loop.dag": "JOB A echo.sub NOOP\nSCRIPT PRE A note loop 0 $JOB $RETRY",
            "aborted.dag": """JOB A echo.sub NOOP
                SCRIPT PRE A note aborted 4 $JOB
                # HTCondor would start a DAGMan again that exits with more than 2.
                ABORT-DAG-ON A 4 RETURN 2""",
            "empty.dag": "# There is nothing to do.",
        },
    ),
}
ECHO = """executable = /bin/echo
word = own
arguments = $(JOB) $(word) $(DAG_STATUS) $(FAILED_COUNT)
output = $(JOB).out
queue
"""
# These attributes of a node status file are the same whenever and wherever a workflow runs.
STATUS = r"(?m)^  (?:Type|DagStatus|Node|Nodes\w+|NodeStatus|RetryCount|Job\w+|NextUpdate) = [^;]*"


def write_files(folder, files):
    (folder / "left").mkdir(parents=True)
    for place in (folder, folder / "left"):
        (place / "echo.sub").write_text(ECHO)
        executable(place / "note", 'f=$1 s=$2; shift 2; echo "$* $WORD" >>"$f.notes"; exit "$s"')
        executable(place / "once", 'echo >>"$1.notes"; [ "$(wc -l <"$1.notes")" = 2 ]')
    for name, text in files.items():
        (folder / name).write_text(re.sub(r"(?m)^ +", "", text) + "\n")


def results_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".dag." not in path.name)
    results = {str(path.relative_to(folder)): path.read_text() for path in files}
    ads = results.get("status", "").split("\n]\n")
    return results | {"status": sorted(re.findall(STATUS, ad) for ad in ads)}


@pytest.mark.timeout(400)
def test_workflows_have_the_same_results_as_under_dagman(lab, site):
    """One test has all workflows, so that DAGMan runs them at the same time."""
    cases = {
        "diamond": (0, partial(write_diamond, last_status=0)),
        "failing_diamond": (1, partial(write_diamond, last_status=5)),
    }
    for name, (status, files) in WORKFLOWS.items():
        cases[name] = status, partial(write_files, files=files)
    quick = {"_CONDOR_DAGMAN_USER_LOG_SCAN_INTERVAL": "1", "_CONDOR_DAGMAN_USE_STRICT": "0"}
    for name, (_, write) in cases.items():
        write(folder := Path(lab.ada.pw_dir, name))
        subprocess.run(["chown", "-R", lab.ada.pw_name, folder], check=True)
        subprocess.run(
            ["condor_submit_dag", "w.dag"],
            cwd=folder,
            user=lab.ada.pw_uid,
            group=lab.ada.pw_gid,
            env=lab.condor.environment | quick,
            check=True,
        )
    for name, (status, write) in cases.items():
        write(Path(name))
        done = site.gramway("dag", "w.dag", cwd=Path(name))
        assert done.returncode == status, (name, done.stderr)
    for name, (status, _) in cases.items():
        log = Path(lab.ada.pw_dir, name, "w.dag.dagman.log")
        lab.condor.run("condor_wait", "-wait", "120", log)
        assert f"(return value {status})" in log.read_text(), name
        assert results_in(Path(name)) == results_in(log.parent), name
    assert Path("diamond/C.notes").read_text() == "pre C 0 2\npost C 7 0\npre C 1 2\npost C 0 0\n"
    assert Path("final_succeeds/F.out").read_text() == "F own 2 1\n"
