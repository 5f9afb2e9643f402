"""Jobs on fork: their environment, their limits and their outcomes."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapters import processes
from adapters.fork import Fork, ForkJob
from clients.jobs.handle import wait_for_end
from gram.states import State
from gram.substitutions import placeholder_variables
from support.gram import output_of, refusal, states_of
from support.processes import Pipe, Process, eventually, is_gone
from support.rsl import KEPT, q, sh


def test_a_job_passes_through_every_state(site):
    result = site.run(sh("exit 3"))
    assert (result.status.state, result.status.exit_code) == (State.DONE, 3)
    assert " ".join(states_of(result.job)) == "UNSUBMITTED STAGE_IN PENDING ACTIVE STAGE_OUT DONE"
    eventually(lambda: not site.job_folder(result.job).exists())


@pytest.mark.parametrize(
    ("script", "code"), [("kill -9 $$", 137), ("kill 0", 143), ("exit 127", 127), ("exit 152", 152)]
)
def test_a_job_s_exit_code_is_that_of_its_program_or_128_plus_the_signal(site, script, code):
    status = site.run(sh(script, "(max_cpu_time=1)")).status
    assert (status.state, status.exit_code) == (State.DONE, code)


def test_a_job_s_processes_get_their_ranks_and_run_at_the_same_time(site):
    Pipe("meet")
    script = (
        "case $GRAMWAY_RANK in 0) cat meet;; 1) exit 5;; 2) echo $GRAMWAY_SIZE >meet; exit 6;; esac"
    )
    result = site.run(sh(script, "(count=3)"))
    assert (result.out, result.status.exit_code) == ("3\n", 5)


def test_a_job_inherits_no_signal_settings_descriptors_or_variables(site):
    script = "grep -e SigIgn -e SigBlk /proc/self/status; exec ls /proc/self/fd"
    items = site.run(sh(f"[ $GRAMWAY_RANK = 1 ] || exit 0; {script}", "(count=2)")).out.split()
    assert [int(items[n], 16) & 0x7FFFFFFF for n in (1, 3)] == [0, 0]  # glibc uses the higher bits.
    assert items[4:] == ["0", "1", "2", "3"]
    names = {line.split("=")[0] for line in site.run("&(executable=/usr/bin/env)").out.splitlines()}
    gramway_names = {name for name in names if name.startswith(("GLOBUS_", "GRAMWAY_", "X509_"))}
    assert names - gramway_names - {"SHLVL", "_"} == {"HOME", "LOGNAME", "PATH", "PWD", "USER"}


special_text = st.text("'\"`$(){};&|<>*?!#~\\ \t\r\n-=a\x81\u00e9", max_size=12) | st.just(
    "\udc88\udcff"
)


@settings(max_examples=25)
@given(st.lists(special_text, min_size=1, max_size=4), special_text, special_text)
def test_shell_characters_in_arguments_variables_and_paths_are_not_interpreted(
    common_site, arguments, value, name
):
    folder = common_site.home / f"d{name}"
    folder.mkdir(exist_ok=True)
    program = folder / f"p{name}"
    program.unlink(missing_ok=True)
    program.symlink_to("/bin/sh")
    script = 'printf "%s\\0" "$V" "$PWD" "$@"'
    result = common_site.run(
        f"&(executable={q(program)})(directory={q(folder)})(environment=(V {q(value)})(odd.name 1))"
        f"(arguments=-c {q(script)} sh {' '.join(map(q, arguments))})"
    )
    assert result.out.split("\0")[:-1] == [value, str(folder), *arguments]


def test_variables_that_a_shell_cannot_export_reach_the_program(site):
    pairs = "(a.b 1)(OPTIND x)(UID 5)(-i 2)(PATH /nowhere)(IFS /)(LD_LIBRARY_PATH /a)"
    lines = site.run(
        f"&(executable=/usr/bin/env)(environment={pairs})(library_path=/b)"
    ).out.split()
    assert {"a.b=1", "OPTIND=x", "UID=5", "-i=2", "IFS=/", "LD_LIBRARY_PATH=/a:/b"} <= set(lines)


def test_predefined_substitutions_have_the_site_s_values(site):
    names = list(placeholder_variables())
    result = site.run(f"&(executable=/usr/bin/printf)(arguments=%s\\n $({') $('.join(names)}))")
    values = dict(zip(names, result.out.splitlines(), strict=True))
    assert values["HOME"] == str(site.home)
    assert values["GLOBUS_ID"] == site.user().identity
    assert values["GLOBUS_GRAM_JOB_CONTACT"] == str(result.job.contact)
    assert values["GLOBUS_GATEKEEPER_PORT"] == str(site.contact.port)
    assert values["GLOBUS_HOST_OSNAME"] == "Linux"
    for old in ("INSTALL", "TOOLS", "SERVICES", "DEPLOY"):
        assert Path(values[f"GLOBUS_{old}_PATH"], "bin/globusrun").exists()


def test_wall_time_is_enforced_with_and_without_a_manager(site):
    Pipe("never")
    for status in (
        site.run(sh("echo so far; read x <never", "(max_wall_time=0.01)")).status,
        site.finish(sh("read x <never", "(max_time=0.01)")),
    ):
        assert (status.state, status.failure_code) == (State.FAILED, 9)
        assert "wall time" in status.reason


@pytest.mark.parametrize("trap", ["", "trap '' XCPU;"])
def test_cpu_time_is_enforced(site, trap):
    status = site.finish(sh(f"ulimit -c 0; {trap} while :; do :; done", "(max_cpu_time=0.01)"))
    assert (status.state, status.failure_code) == (State.FAILED, 9)
    assert "CPU time" in status.reason


def test_memory_is_limited(site):
    def allocate(megabytes):
        code = q(f"bytearray({megabytes} << 20)")
        return site.run(f"&(executable={q(sys.executable)})(arguments=-c {code})(max_memory=300)")

    assert allocate(50).status.exit_code == 0
    assert "MemoryError" in allocate(400).err


@pytest.mark.parametrize(
    ("relation", "code"),
    [
        ("(job_type=condor)", 26),
        ("(host_count=2)", 56),
        ("(min_memory=999999999)", 84),
        ("(count=99999)", 51),
        ("(username=nobody)", 167),
    ],
)
def test_a_request_that_fork_cannot_satisfy_is_refused(site, relation, code):
    assert refusal(site.submit, sh("true", relation))[0] == code


def test_cancel_ends_the_whole_process_tree_with_term_and_then_kill(site):
    pids, _ = Pipe("pids"), Pipe("never")
    hide = "env -i setsid sh -c 'trap \"\" TERM; echo $$ >pids; exec sleep 100' &"
    job = site.submit(sh(f"trap 'echo terminated; exit' TERM; ({hide}); read x <>never", KEPT))
    hidden = pids.receive()
    status = job.cancel()
    assert (status.state, status.failure_code) == (State.FAILED, 8)
    assert is_gone(hidden)
    assert output_of(job) == "terminated\n"
    assert job.cancel() == status


def test_cancelling_a_finished_job_changes_nothing(site):
    assert site.run(sh("exit 4")).job.cancel().exit_code == 4


def test_a_running_job_has_no_manager_and_its_end_is_still_detected(new_site):
    site, started, go = new_site(), Pipe("started"), Pipe("go")
    job = site.submit(sh("echo >started; read x <go; exit 2"))
    started.receive()
    eventually(lambda: not site.managers())
    gatekeeper = site.gatekeeper()
    assert job.status().state is State.ACTIVE
    go.send()
    assert wait_for_end(job).exit_code == 2
    assert site.gatekeeper() == gatekeeper


@pytest.mark.parametrize("generation", [0, 1], ids=["subshell", "script"])
def test_a_killed_job_script_fails_the_job_and_leaves_no_process(site, generation):
    pids, _ = Pipe("pids"), Pipe("never")
    job = site.submit(sh("exec env -i sh -c 'echo $$ >pids; read x <never'"))
    program = pids.receive()
    psutil.Process(int(program)).parents()[generation].kill()
    status = wait_for_end(job)
    assert status.state is State.FAILED
    assert "outcome is unknown" in status.reason
    assert is_gone(program)


@pytest.mark.parametrize(
    ("content", "code", "expected"),
    [
        (b"#!/bin/sh\r\necho hi\r\n", 17, "dos2unix"),
        (b"\xef\xbb\xbf#!/bin/sh\necho hi\n", 17, "dos2unix"),
        (b"#!/opt/python9\n", 5, "needs /opt/python9"),
        (b"#!/etc/passwd\n", 5, "needs /etc/passwd"),
    ],
)
def test_a_program_that_cannot_start_fails_the_job(site, content, code, expected):
    Path("tool").write_bytes(content)
    Path("tool").chmod(0o755)
    status = site.run(f"&(executable={q(Path('tool').absolute())})").status
    assert (status.state, status.failure_code) == (State.FAILED, code)
    assert expected in status.reason


def test_an_exec_that_fails_for_another_reason_fails_the_job(site):
    if Path("/bin/sh").resolve().name != "dash":
        pytest.skip("only dash tells a failed exec from an exit")
    status = site.run(f"&(executable=/bin/true)(arguments={'x' * 200_000})").status
    assert (status.failure_code, "could not be started" in status.reason) == (17, True)


def test_the_error_for_a_missing_executable_names_it(site):
    reason = site.run("&(executable=bin/date)").status.reason
    assert reason.startswith(f"the executable {site.home}/bin/date was not found")


@pytest.mark.parametrize(
    ("relations", "code"),
    [
        ("", 41),
        ("(executable=/nope)", 5),
        ("(directory=/nope)", 4),
        ("(stdout=/nope/x)", 73),
        ("(scratch_dir=/nope)", 136),
        ("(scratch_dir=/tmp)(directory=$(SCRATCH_DIRECTORY))(stdout=out)", 41),
        ("(file_stage_in=(file:/bin/sh tool))(executable=tool)", 41),
    ],
)
def test_a_dry_run_reports_errors_and_has_no_effect(site, relations, code):
    assert refusal(site.submit, sh("touch ran", f"(stderr=err)(dryRun=TRUE){relations}"))[0] == code
    assert not os.listdir()


def test_a_job_log_and_a_saved_description_are_written_on_request(site):
    pattern = q(f"{Path.cwd()}/$(LOGNAME)-$(DATE).log")
    job = site.run(sh("exit 3", f"(logpattern={pattern})(savejobdescription=yes)")).job
    (log,) = eventually(lambda: [p for p in Path().glob("*-20*.log") if "DONE" in p.read_text()])
    assert "DONE exit_code=3" in log.read_text()
    assert "TRACE" not in log.read_text()
    assert '(arguments=-c "exit 3")' in (site.home / f"gram_{job.contact.job_id}.rsl").read_text()


@pytest.mark.parametrize("is_pid_known", [True, False])
def test_a_cancel_never_resumes_the_job_script_that_it_has_stopped(
    tmp_path, monkeypatch, is_pid_known
):
    """A new script would start the program if it were resumed after its children are killed."""
    script, pipe = tmp_path / "script", Pipe("ready")
    script.write_text(f"trap '' TERM; echo >{pipe.path}; while :; do :; done")
    job = ForkJob(10**14 + os.getpid(), tmp_path, script, tmp_path / "log", tmp_path / "started")
    pid, sent, send = Fork().submit(job), [], psutil.Process.send_signal
    pipe.receive()
    monkeypatch.setattr(psutil.Process, "send_signal", lambda *to: sent.append(to[1]) or send(*to))
    Fork().cancel(job, pid if is_pid_known else Fork().find(job), grace_seconds=1)
    assert (list(filter(None, sent)), is_gone(pid)) == ([signal.SIGSTOP, signal.SIGKILL], True)


def test_processes_are_terminated_even_if_python_has_no_pidfd(monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    # The test avoids psutil's own wait, which caches the fact that pidfd_open exists.
    with Process(["sleep", "100"]) as sleeper:
        processes.terminate(lambda: [psutil.Process(sleeper.pid)], 5)
        assert sleeper.poll() == -signal.SIGTERM
