"""Submit files that leave the same files under gramway as under the real HTCondor."""

import os
import subprocess
from pathlib import Path

import pytest

from lab import containers
from support.clusters import section
from support.fakes import executable
from support.harness import Harness

pytestmark = pytest.mark.timeout(400)

# Each job counts its runs in its first argument, which is a file outside its own directory.
COUNT = 'echo >>"$1"; n=$(wc -l <"$1"); '
START = "executable = job\narguments = {runs}\noutput = out\nerror = err\nlog = log\n"
TRANSFER = "should_transfer_files = YES\n"

# Each case has the commands of the file, and its program.
CASES = {
    "max_retries": (
        f"{TRANSFER}max_retries = 2\ntransfer_input_files = in.0",
        "echo $n; cat in.0 made; echo $n >>made; exit 1",
    ),
    "success": (f"{TRANSFER}max_retries = 5\nsuccess_exit_code = 2", "echo $n; exit $n"),
    "default_retries": (f"{TRANSFER}retry_until = 9", "echo $n; exit $n"),
    "retry_until": (
        f"{TRANSFER}max_retries = 5\nretry_until = !member(ExitCode, {{1, 2}})",
        "echo $n; exit $n",
    ),
    "on_exit_remove": (
        f"{TRANSFER}+Enough = 2\non_exit_remove = !ExitBySignal && NumJobStarts >= Enough",
        "echo $n; [ $n != 2 ] || kill -KILL $$",
    ),
    "on_exit_hold": (
        f"{TRANSFER}on_exit_hold = ExitCode != 0\non_exit_hold_subcode = 7\n"
        "periodic_release = HoldReasonCode == 3 && HoldReasonSubCode == 7",
        "echo $n; [ $n = 2 ]",
    ),
    "periodic_hold": (
        f"{TRANSFER}periodic_release = NumJobStarts < 2\n"
        "periodic_hold = JobStatus == 2 && NumJobStarts < 2 && time() - JobCurrentStartDate > 2",
        "echo $n; [ $n = 2 ] || exec sleep 99",
    ),
    "periodic_remove": (
        f"{TRANSFER}output =\nerror =\n"
        "periodic_remove = JobStatus == 2 && CurrentTime - EnteredCurrentStatus > 2",
        "exec sleep 99",
    ),
    "checkpoints": (
        f"{TRANSFER}checkpoint_exit_code = 85\ntransfer_checkpoint_files = state\nmax_retries = 1",
        "echo $n $(cat state); echo $n >state; case $n in 1 | 2) exit 85 ;; 3) exit 1 ;; esac",
    ),
    "container": (
        f"{TRANSFER}universe = container\ncontainer_image = {{image}}/\n"
        "transfer_container = false\nenvironment = TEXT=a b\ntransfer_input_files = in.0",
        'cat /inside in.0 >made; echo "$TEXT"; echo b >&2; exit 3',
    ),
    "stream_output": (f"{TRANSFER}stream_output = true\nstream_error = true", "echo a; echo b >&2"),
    "nodes": (
        f"{TRANSFER}universe = parallel\nmachine_count = 2\narguments = {{runs}} node-$(Node)\n"
        "input = in.$(Node)\noutput = out.$(Node)\nerror = err.$(NODE)\n"
        '+ParallelShutdownPolicy = "WAIT_FOR_ALL"',
        "echo $2; cat; echo $_CONDOR_PROCNO >&2",
    ),
    "local": ("universe = local\ninput = in.0", "cat - in.1; echo $n >made"),
    "scheduler": ("universe = scheduler", "echo $n >>made; exit 1"),
    "system": (
        f'{TRANSFER}requirements = OpSysName == "Debian" && OpSysMajorVer >= 12 '
        '&& OpSysAndVer == strcat("Debian", OpSysMajorVer) && OpSysVer == 100 * OpSysMajorVer',
        "echo matched",
    ),
}


def write_case(folder, name, image):
    commands, code = CASES[name]
    folder.mkdir(parents=True)
    executable(folder / "job", code if name == "container" else COUNT + code)
    for node in "01":
        (folder / f"in.{node}").write_text(f"input {node}\n")
    runs = folder.absolute() / "runs"
    text = f"{START}{commands}\nqueue\n".replace("{runs}", str(runs))
    (folder / "job.sub").write_text(text.replace("{image}", str(image)))


def files_in(folder):
    paths = (path for path in folder.iterdir() if path.name not in ("log", "job.sub"))
    return {path.name: path.read_text() for path in paths}


@pytest.fixture(scope="module")
def image(lab):
    if missing := containers.missing():
        pytest.skip(missing)
    lab.condor = lab.start("condor", APPTAINER=str(containers.apptainer()))
    return containers.make_image(lab.folder / "image")


@pytest.fixture(scope="module")
def site(lab):
    container = {"runtime": str(containers.apptainer()), "options": ["--userns"]}
    sections = section("it", adapter="fork", container=container)
    with Harness(lab.folder / "gramway", sections=sections) as started:
        yield started


@pytest.fixture(scope="module")
def htcondor_s_folder(lab, image):
    """Submit every case to HTCondor, so that they all run while the tests run theirs."""
    top = Path(lab.ada.pw_dir, "cases")
    for name in CASES:
        write_case(top / name, name, image)
    subprocess.run(["chown", "-R", lab.ada.pw_name, top], check=True)
    ids = {"user": lab.ada.pw_uid, "group": lab.ada.pw_gid, "env": lab.condor.environment}
    for name in CASES:
        subprocess.run(["condor_submit", "job.sub"], cwd=top / name, check=True, **ids)
    return top


@pytest.mark.parametrize("name", CASES)
def test_a_job_leaves_the_same_files_as_in_htcondor(lab, image, site, htcondor_s_folder, name):
    write_case(Path(name), name, image)
    state = {"XDG_STATE_HOME": os.path.abspath("state")}
    try:
        done = site.gramway("run", "-r", f"{site.address}/it", "-f", "job.sub", cwd=name, env=state)
    finally:
        site.gramway("logout", env=state)
    lab.condor.run("condor_wait", "-wait", "120", htcondor_s_folder / name / "log")
    assert files_in(Path(name)) == files_in(htcondor_s_folder / name), done.stderr
