"""SSH sites, through a real sshd with a jump host, a key and a password, to a real Slurm."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from lab.login_node import PASSWORD
from support.fakes import executable
from support.laptops import HPC
from support.processes import eventually
from support.servers import write_files

pytestmark = pytest.mark.timeout(300)

WAIT = 'until [ -e "$HOME/go" ]; do sleep 0.1; done'


@pytest.mark.parametrize("shell", ["/bin/bash", "/usr/bin/tcsh"])
def test_a_program_runs_with_its_files_its_module_and_its_cpus(node, new_user, shell):
    user, logins = new_user(shell), node.sshd.logins()
    write_files("data", {"in": "world", "skip.log": "x"})
    executable(
        Path("analyse"), "mkdir results; greet $(cat data/*) $SLURM_CPUS_PER_TASK >results/a"
    )
    flags = "--in data/ --exclude *.log --out results/ -c 2 --mem 1G -t 1-00:00:00 --module greet"
    assert user.output("run", "-r", HPC, *flags.split(), "./analyse") == ""
    assert Path("results/a").read_text() == "hello world 2\n"
    assert user.output("run", "-r", HPC, "--module", "greet", "greet", "you") == "hello you"
    assert user.output("run", "-r", f"{HPC}/fork", "sh", "-c", "echo .$SLURM_JOB_ID") == "."
    assert (user.laptop.prompts, node.sshd.logins() - logins) == (1, 1)
    eventually(lambda: not list(user.remote_home.glob("gramway-jobs/*")))
    assert user.site_folder.stat().st_mode & 0o077 == 0


def test_a_job_on_the_cluster_gets_a_storage_token(new_user):
    Path("token").write_text("opaque-token")
    flags = "--storage-token", "token", "sh", "-c", 'cat "$BEARER_TOKEN_FILE"'
    assert new_user().output("run", "-r", HPC, *flags) == "opaque-token"


def test_one_login_serves_200_jobs_with_ten_of_them_streaming(node, new_user):
    user, logins = new_user(), node.sshd.logins()
    program = f"""
import gramway
with gramway.connect("{HPC}") as site:
    jobs = site.submit_many([{{"executable": "/bin/true"}}] * 190)
    assert all(job.status().scheduler_id for job in jobs)
    print(sum(job.last_status.exit_code == 0 for job in gramway.as_finished(jobs)))
"""
    with ExitStack() as stack:
        command = "run", "-r", HPC, "--no-stdin", "sh", "-c", f"echo up; {WAIT}; echo down"
        runs = [
            stack.enter_context(user.spawn(*command, stdout=subprocess.PIPE)) for _ in range(10)
        ]
        assert [run.stdout.readline() for run in runs] == ["up\n"] * 10
        with user.laptop.home.joinpath("many.py").open("w") as file:
            file.write(program)
        many = stack.enter_context(
            subprocess.Popen([sys.executable, file.name], env=user.laptop.attended, stdout=-1)
        )
        eventually(
            lambda: len(json.loads(user.output("jobs", "--json", "--state", "done"))) > 5, 90
        )
        (user.remote_home / "go").touch()
        assert [(run.stdout.read(), run.wait()) for run in runs] == [("down\n", 0)] * 10
        assert many.stdout.read() == b"190\n"
    assert (user.laptop.prompts, node.sshd.logins() - logins) == (1, 1)


def test_a_master_of_the_user_s_own_is_used_even_if_it_is_nearly_full(node, new_user):
    user = new_user()
    with user.laptop.config.open("a") as config:
        config.write(
            f"  ControlMaster auto\n  ControlPath {user.laptop.home}/%n\n  ControlPersist 99\n"
        )
    assert user.command("ssh", "hpc", "true").returncode == 0
    logins = node.sshd.logins()
    with ExitStack() as stack:
        for _ in range(8):
            command, pipes = (
                ["ssh", "hpc", "cat"],
                {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
            )
            session = stack.enter_context(
                subprocess.Popen(command, env=user.laptop.attended, **pipes)
            )
            assert session.stdout.readline().startswith(b"Welcome")
        jobs = [user.submit("true", attended=False) for _ in range(3)]
        user.output("wait", *jobs, attended=False)
    assert "no more sessions" not in (user.site_folder / "log").read_text()
    user.output("logout")
    assert user.command("ssh", "-O", "check", "hpc").returncode == 0
    assert (user.laptop.prompts, node.sshd.logins()) == (1, logins)


def test_the_terminal_gets_the_prompt_and_the_reason_and_ctrl_c_keeps_the_login(node, new_user):
    user, command = (
        new_user(),
        ["gramway", "run", "-r", HPC, "-x", "(start_time=2099-01-01T00:00Z)"],
    )
    pid, terminal = pty.fork()
    if not pid:
        os.execvpe("gramway", [*command, "true"], user.laptop.unattended)

    def expect(text, shown=b""):
        while text not in shown:
            shown += os.read(terminal, 1024)

    expect(b"password:")
    os.write(terminal, f"{PASSWORD}\n".encode())
    expect(b"it is waiting in Slurm: BeginTime")
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 8
    os.close(terminal)
    assert user.output("run", "-r", HPC, "echo", "hi", attended=False) == "hi"


def test_a_chain_goes_on_in_the_scheduler_while_the_laptop_is_off(lab, new_user):
    user = new_user()
    user.settings(
        f'site = "{HPC}"\n[sites."{HPC}"]\nscratch = "$SCRATCH"\nflags = "-p short -t 5"\n'
    )
    Path("first.sbatch").write_text(f"#!/bin/bash\n#SBATCH -J first\n{WAIT}; echo 21 >half\n")
    user.output("submit", "first.sbatch")
    double = 'echo $((2 * $(cat "$GRAMWAY_PARENT_DIR/half"))) $SLURM_JOB_PARTITION >whole'
    second = user.output("submit", "--after", "first", "--out", "whole", "sh", "-c", double)
    failing = user.output("submit", "--after", second, "false")
    never = user.gramway("submit", "--after", failing, "sh", "-c", "touch $HOME/ran")
    assert never.stderr == ""
    user.laptop.switch_off()

    (user.remote_home / "go").touch()
    eventually(lambda: not lab.far_slurm.run("squeue", "-h", "-u", user.laptop.account.pw_name), 90)
    assert len(list(user.remote_home.glob("big/gramway-jobs/*/whole"))) == 1
    user.output("fetch", "--all")
    assert (Path("half").read_text(), Path("whole").read_text()) == ("21\n", "42 short\n")
    assert len(list(Path().glob("slurm-*.out"))) == 1
    assert "depends on" in user.until(never.stdout.strip(), "FAILED")["reason"]
    assert not (user.remote_home / "ran").exists()
    eventually(lambda: not list(user.remote_home.glob("big/*/*/*")))


def test_a_child_is_skipped_if_slurm_says_that_its_parent_ran_out_of_memory(new_user):
    """The test's Slurm cannot limit memory, so its reply to the child is replaced."""
    user = new_user()
    user.wrap("squeue", 'case "$*" in *%T*) echo OUT_OF_MEMORY ;; *) real "$@" ;; esac')
    parent = user.submit("sh", "-c", WAIT)
    child = user.submit("--after", parent, "touch", "ran")
    (user.remote_home / "go").touch()
    assert "depends on" in user.until(child, "FAILED")["reason"]
    assert not (user.remote_home / "ran").exists()


def test_submit_says_what_needs_this_machine(new_user):
    user = new_user()
    sends = user.gramway(
        "submit", "-r", HPC, "--out", "a=file:/dev/null", "sh", "-c", f"{WAIT}; >a"
    )
    assert "go to their URLs through this machine" in sends.stderr
    waits = user.gramway("submit", "--after", sends.stdout.strip(), "true")
    assert "the scheduler does not have the job yet" in waits.stderr
    other = user.gramway("submit", "-r", "ssh://other", "--after", waits.stdout.strip(), "true")
    assert "follows one at another site" in other.stderr
    assert re.search(r"ssh://hpc .*\n.*ssh://hpc .*\n.*ssh://other ", user.output("jobs"))

    user.laptop.switch_off()
    (user.remote_home / "go").touch()
    user.output("jobs")  # Any command lets them go on.
    user.output("wait", other.stdout.strip())


def test_submit_fails_at_once_for_a_job_that_cannot_start(new_user):
    user = new_user()
    user.wrap("tool.sh", "echo ran")
    for arguments, cause in [
        (["-p", "nope", "true"], "invalid partition"),
        (["--module", "greet", "jbo.sbatch"], "the script jbo.sbatch was not found"),
        (["tol.sh"], "the script tol.sh was not found"),
        (["--dir", "$SCRATCH/a", "true"], "$SCRATCH is not expanded"),
        (["--in", "/etc/passwd/", "true"], "is not a folder"),
    ]:
        done = user.gramway("submit", "-r", HPC, *arguments)
        assert (done.returncode > 0, cause in done.stderr) == (True, True), done
        assert "must be on" not in done.stderr
    assert user.output("run", "-r", HPC, "tool.sh") == "ran"
    assert user.gramway("wait", "--all").stderr == ""


@pytest.mark.parametrize(("command", "status"), [("wait", 3), ("fetch", 0)])
def test_all_names_each_failed_job_once_even_if_it_has_no_files(new_user, command, status):
    user = new_user()
    bare = user.submit("sh", "-c", "exit 3")
    with_file = user.submit("--out", "a", "sh", "-c", f"{WAIT}; >a; exit 3")
    child = user.submit("--after", with_file, "true")
    user.output("cancel", user.submit("sleep", "99"))
    if command == "fetch":
        user.until(bare, "DONE")
        early = user.gramway("fetch", "--all").stderr
        assert "2 jobs have not ended yet" in early
        assert f"{bare} exited with 3" in early
    (user.remote_home / "go").touch()
    for job, state in {bare: "DONE", with_file: "DONE", child: "FAILED"}.items():
        user.until(job, state)
    done = user.gramway(command, "--all")
    exits = done.stderr.count("/ exited with 3\n")
    assert (done.returncode, exits) == (status, 2 if command == "wait" else 1), done
    assert f"{child} failed because the job depends on" in done.stderr
    assert "cancelled" not in done.stderr
    again = user.gramway(command, "--all")
    assert (again.returncode, again.stderr) == (0, "")


def test_a_child_that_needs_the_directory_of_a_fetched_parent_is_refused(new_user):
    user = new_user()
    user.output("wait", parent := user.submit("--out", "a", "touch", "a"))
    done = user.gramway("submit", "--after", parent, "sh", "-c", "ls $GRAMWAY_PARENT_DIR")
    assert done.returncode
    assert "send the files with --in" in done.stderr
    assert user.output("run", "--after", parent, "--in", "a", "ls") == "a"


def test_only_changes_are_sent_and_a_queued_job_keeps_its_files(new_user):
    user, large = new_user(), os.urandom(5 << 20)
    write_files("data", {"same": "1", "edited": "old", "gone": "x", "kind": "f", "d/large": large})
    for path in Path("data").rglob("*"):
        os.utime(path, (1e9, 1e9))
    listing = "--in", "data", "sh", "-c", "cd data; cksum d/large; grep -r . --exclude=large | sort"
    queued = user.submit("--hold", "start", *listing)
    [mirror] = user.remote_home.glob(".gramway/remote/mirrors/*/files")
    inodes = {name: (mirror / name).stat().st_ctime_ns for name in ("same", "d/large")}

    Path("data/edited").write_text("new")
    os.utime("data/edited", (1e9, 1e9))  # The size and the time are as before.
    for name in ("gone", "kind"):
        Path("data", name).unlink()
    write_files("data", {"kind/inner": "i"})
    later = user.output("run", "-r", HPC, *listing).splitlines()
    assert later[1:] == ["edited:new", "kind/inner:i", "same:1"]
    assert inodes == {name: (mirror / name).stat().st_ctime_ns for name in inodes}

    user.output("release", queued)
    user.output("wait", queued)
    earlier = user.output("logs", queued).splitlines()
    assert earlier == [later[0], "edited:old", "gone:x", "kind:f", "same:1"]

    (mirror / "same").unlink()  # as the purge of a scratch disk does
    assert user.output("run", "-r", HPC, *listing).splitlines() == later


def test_an_input_that_the_job_changes_or_replaces_is_a_result(new_user):
    user = new_user()
    write_files(".", {"a/x": "1", "a/kept": "2", "b/x": "3", "b/y": "4"})
    job = user.submit("--in", "a", "--in", "b", "sh", "-c", "mv a/x b/x; printf 5 >b/y")
    user.until(job, "DONE")
    user.output("fetch", job, "--to", "back")
    fetched = {str(path): path.read_text() for path in Path("back").rglob("*") if path.is_file()}
    assert fetched == {"back/b/x": "1", "back/b/y": "5"}


def test_a_folder_sent_to_an_existing_one_replaces_links_and_modes_and_nothing_else(new_user):
    user = new_user()
    write_files("data", {"link": "new", "it's/a b": "inner", "tool": "echo ran"})
    Path("data/tool").chmod(0o755)
    write_files(user.remote_home, {"shared": "old", "p/data/tool": "", "p/data/other": "kept"})
    write_files(user.remote_home / ".gramway/remote/mirrors", {"foreign/a": "kept"})
    os.utime(foreign := user.remote_home / ".gramway/remote/mirrors/foreign", (1e9, 1e9))
    (user.remote_home / "p/data/link").symlink_to("../../shared")
    subprocess.run(["chown", "-Rh", user.laptop.account.pw_name, user.remote_home], check=True)
    code = "cd data; ./tool; cat link it*/*; ls -A"
    shown = user.output("run", "-r", HPC, "--dir", "p", "--in", "data", "sh", "-c", code)
    assert shown.split() == ["ran", "newinnerit's", "link", "other", "tool"]
    assert (user.remote_text("shared"), foreign.exists()) == ("old", True)


def test_a_job_in_an_existing_folder_fetches_only_its_own_output_file(new_user):
    user = new_user()
    script = "#!/bin/sh\n#SBATCH -o logs/%x-%j.out\ncat here\n"
    write_files(
        user.remote_home / "project", {"here": "mine\n", "logs/job.sh-0.out": "", "far": script}
    )
    subprocess.run(["chown", "-R", user.laptop.account.pw_name, user.remote_home], check=True)
    Path("job.sh").write_text(script)
    user.output("wait", user.submit("--dir", "project", "job.sh"))
    assert [path.read_text() for path in Path("logs").iterdir()] == ["mine\n"]

    (user.remote_home / "project/far").chmod(0o755)
    command = "run", "-r", HPC, "--dir", "project"
    assert "far has #SBATCH lines" in user.gramway(*command, "far").stderr
    assert user.output(*command, "--ignore-directives", "far") == "mine"


def test_the_site_stops_polling_then_exits_and_restarts_for_new_code(node, new_user):
    user = new_user()
    # The login must outlast the site's first start, also on a busy machine.
    user.settings(f'[sites."{HPC}"]\nidle_minutes = 0.05\nlogin_minutes = 0.3\n')
    user.wrap("squeue", 'echo >>$HOME/polls; real "$@"')
    job = user.submit("sh", "-c", WAIT)
    polls = len(user.remote_text("polls"))
    eventually(lambda: not user.laptop.processes(), 90)
    assert len(user.remote_text("polls")) <= polls + 1
    name = user.laptop.account.pw_name

    def cluster_side():
        processes = psutil.process_iter(["username", "environ"])
        own = (process.info for process in processes if process.info["username"] == name)
        return [info for info in own if "SLURM_JOB_ID" not in (info["environ"] or {})]

    eventually(lambda: not cluster_side())
    user.settings("")
    assert user.status(job)["state"] == "ACTIVE"

    running = user.site_folder / "running.json"
    old = json.loads(running.read_text())
    running.write_text(json.dumps(old | {"plan": old["plan"] | {"code": ["0.0.1"]}}))
    (user.remote_home / "go").touch()
    user.output("wait", job)
    assert json.loads(running.read_text())["pid"] != old["pid"]

    eventually(lambda: not (user.site_folder / "open-jobs").exists())
    user.output("logout", HPC)
    prompts = user.laptop.prompts
    assert "DONE" in user.output("jobs")
    assert user.laptop.prompts == prompts


def test_a_dag_and_a_multi_request_can_name_ssh_sites(new_user):
    user = new_user()
    Path("sites").write_text(f"cluster {HPC}\n")
    Path("a.sub").write_text("executable = /bin/echo\narguments = hi\noutput = a.out\nqueue\n")
    Path("it.dag").write_text("JOB a a.sub\nJOB b a.sub\nPARENT a CHILD b\n")
    user.output("dag", "it.dag", env={"GRAMWAY_INDEX": "sites"})
    assert Path("a.out").read_text() == "hi\n"
    subjob = "(&(resourceManagerContact={})(executable=/bin/echo)(arguments=up))".format
    request = "+" + subjob(HPC) + subjob(f"{HPC}/fork")
    assert user.output("run", "-f", "-", input=request) == "up\nup"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "the job ran"),
        ("known_hosts", "Host key verification failed"),
        ("key", "Permission denied (publickey)"),
        ("jump_key", "Permission denied (publickey)"),
        ("port", "Connection refused"),
        ("scheduler", "SLURM_CONF"),
        ("scratch", "$NOWHERE is not set"),
    ],
)
def test_check_names_the_cause(new_user, change, cause):
    user = new_user()
    if change in ("known_hosts", "key", "jump_key"):
        (user.laptop.home / change).unlink()
    elif change == "port":
        config = user.laptop.config
        config.write_text(re.sub(r"(jump\n  Port )\d+", r"\g<1>1", config.read_text()))
    elif change == "scheduler":
        user.wrap("scontrol", "echo SLURM_CONF is wrong >&2; exit 1")
    elif change == "scratch":
        user.settings(f'[sites."{HPC}"]\nscratch = "$NOWHERE/x"\n')
    done = user.gramway("check", HPC, attended=change != "known_hosts")
    assert (done.returncode, cause in done.stdout.splitlines()[-1]) == (bool(change), True), done


def test_watch_prints_the_list_again_when_a_job_changes(new_user):
    user = new_user()
    user.until(user.submit("sh", "-c", WAIT), "ACTIVE")
    with user.spawn("jobs", "--watch", stdout=subprocess.PIPE) as watch:
        assert any("ACTIVE" in line for line in watch.stdout)
        (user.remote_home / "go").touch()
        assert any("DONE" in line for line in watch.stdout)
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 0
