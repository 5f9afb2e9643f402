"""A workflow, compared with HTCondor's own DAGMan."""

import subprocess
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


def write_dag(folder, last_status):
    (folder / "last").mkdir(parents=True)
    (folder / "diamond.dag").write_text(DIAMOND)
    executable(folder / "note.sh", 'echo "$*" >>"$2.notes"; [ "$1" = pre ] || exit "$3"')
    for place in (folder, folder / "last"):
        (place / "node.sub").write_text(NODE)
        executable(
            place / "work.sh",
            f"""echo "$*"; seen=$(cat ./*.dat 2>/dev/null); echo "$seen$1" >"$1.dat"
            case $1$2 in C0) echo "not yet" >&2; exit 7;; D*) exit {last_status};; esac""",
        )


def results_in(folder):
    files = (
        path for path in folder.rglob("*") if path.is_file() and "diamond.dag" not in path.name
    )
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.mark.timeout(400)
def test_a_diamond_dag_has_the_same_results_as_under_dagman(lab, site):
    """The DAG runs once with a last node that succeeds, and once with one that fails."""
    dagman_folders = {status: Path(lab.ada.pw_dir, f"dag{status}") for status in (0, 5)}
    quick = {"USER_LOG_SCAN_INTERVAL": "1", "USE_STRICT": "0"}
    for status, folder in dagman_folders.items():
        write_dag(folder, status)
        (folder / "diamond.dag.config").write_text(
            "".join(f"DAGMAN_{k} = {v}\n" for k, v in quick.items())
        )
        subprocess.run(["chown", "-R", lab.ada.pw_name, folder], check=True)
        command = ["condor_submit_dag", "-config", "diamond.dag.config", "diamond.dag"]
        subprocess.run(
            command,
            cwd=folder,
            user=lab.ada.pw_uid,
            group=lab.ada.pw_gid,
            env=lab.condor.environment,
            check=True,
        )
    for status, folder in dagman_folders.items():
        write_dag(ours := Path(f"dag{status}"), status)
        done = site.gramway("dag", "diamond.dag", cwd=ours)
        lab.condor.run("condor_wait", "-wait", "300", folder / "diamond.dag.dagman.log")
        assert (
            f"(return value {done.returncode})" in (folder / "diamond.dag.dagman.log").read_text()
        )
        assert done.returncode == bool(status)
        assert results_in(ours) == results_in(folder)
        assert results_in(ours)["C.notes"] == "pre C 0 2\npost C 7 0\npre C 1 2\npost C 0 0\n"
