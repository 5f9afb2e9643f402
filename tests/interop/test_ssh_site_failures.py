"""An SSH site loses its connection, or all of its processes, at each stage of a job."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.laptops import HPC
from support.processes import eventually
from support.servers import write_files

pytestmark = pytest.mark.timeout(300)

# At its stage, the cluster's side notes that it has arrived, and waits for the test.
GATE = 'touch "$HOME/arrived"; until [ -e "$HOME/go" ]; do sleep 0.05; done'
WRAPPERS = {
    "stage-in": ("tar", f'{GATE}; real "$@"'),
    "before sbatch": ("sbatch", f'{GATE}; real "$@"'),
    "after sbatch": ("sbatch", f'id=$(real "$@"); {GATE}; echo $id'),
    "clean-up": ("rm", f'case "$*" in *-rf*gramway-jobs*) {GATE};; esac; real "$@"'),
}
STAGES = "stage-in", "before sbatch", "after sbatch", "running", "fetch", "clean-up"
RESULT_BYTES = 30 << 20


@pytest.mark.parametrize("failure", ["cut", "killed"])
@pytest.mark.parametrize("stage", STAGES)
def test_no_job_is_lost_or_runs_twice(node, new_user, stage, failure):
    user = new_user()
    if stage in WRAPPERS:
        user.wrap(*WRAPPERS[stage])
    write_files("data", {"in": "payload"})
    size = RESULT_BYTES if stage == "fetch" else 1
    script = f'echo >>"$HOME/runs"; {GATE if stage == "running" else ":"}; cp data/in out'
    script += f"; head -c {size} /dev/zero >large"
    flags = "-r", HPC, "--no-stdin", "--in", "data", "--out", "out", "--out", "large"

    def has_arrived():
        if stage == "fetch":
            return any(path.stat().st_size > 1 << 20 for path in Path().glob(".gramway-*.part"))
        return (user.remote_home / "arrived").exists()

    with user.spawn("run", *flags, "sh", "-c", script, stderr=subprocess.DEVNULL) as run:
        eventually(has_arrived, 60)
        node.link.cut() if failure == "cut" else user.laptop.switch_off()
        (user.remote_home / "go").touch()
        eventually(lambda: not (user.site_folder / "control").exists() or failure == "killed")
        user.output("login", HPC)
        run.wait()

    [job] = json.loads(user.output("jobs", "--json"))
    waited = user.gramway("wait", job["job"])
    if (stage, failure) == ("stage-in", "killed"):  # Its inputs were on their way from the command.
        assert "not connected" in waited.stderr
        assert user.remote_text("runs") == ""
        user.output("run", *flags, "sh", "-c", script)
    else:
        assert waited.returncode == 0, waited.stderr
    assert user.remote_text("runs") == "\n"
    assert (Path("out").read_text(), os.path.getsize("large")) == ("payload", size)
    eventually(lambda: not list(user.remote_home.glob("gramway-jobs/*")), 60)


def test_jobs_wait_and_say_so_when_a_login_is_needed_and_nobody_is_there(node, new_user):
    user = new_user()
    job = user.submit("sh", "-c", f"{GATE}; echo done")
    user.until(job, "ACTIVE")
    node.link.cut()
    eventually(lambda: not (user.site_folder / "control").exists())
    logins = node.sshd.logins()

    status = eventually(lambda: (now := user.status(job, attended=False))["reason"] and now)
    assert (status["state"], f"gramway login {HPC}" in status["reason"]) == ("ACTIVE", True)
    refused = user.gramway("submit", "-r", HPC, "true", attended=False)
    assert (refused.stdout, "Permission denied" in refused.stderr) == ("", True)
    assert (user.laptop.prompts, node.sshd.logins()) == (1, logins)

    (user.remote_home / "go").touch()
    user.output("wait", job)
    assert (user.output("logs", job), user.laptop.prompts) == ("done", 2)
