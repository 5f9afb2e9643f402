"""Retries, checkpoints and rules on the fork service."""

import json
import time
from pathlib import Path

import pytest

from clients.jobs.handle import wait_for_end
from clients.transport.retry import with_retries
from gram.states import State
from support.clusters import section
from support.fakes import executable
from support.kills import kill_at_every_point
from support.processes import eventually, is_gone
from support.rsl import KEPT, q, sh
from support.submit_files import run_file


def submit(site, *arguments, **options):
    return site.gramway("submit", *arguments, check=True, **options).stdout.strip()


def status(site, job):
    return json.loads(site.gramway("status", "--json", job, check=True).stdout)


def outcomes(site, job):
    return [one["reason"] or one["exit_code"] for one in status(site, job)["attempts"]]


def counted(code):
    """Return a script in which $n is the number of the run, counted outside the job's directory."""
    runs = Path("runs").absolute()
    return f"echo >>{runs}; n=$(wc -l <{runs}); {code}"


def runs():
    return Path("runs").read_text().count("\n")


def test_each_attempt_starts_with_the_inputs_and_has_its_own_outcome_and_output(site):
    Path("in").write_text("input\n")
    code = counted("echo $n $(ls) $(cat in); echo e$n >&2; [ $n = 3 ] && exec touch out")
    code += "; echo spoilt >in; mkdir -m 500 junk; exit $n"
    job = submit(site, "--retries", "5", "--in", "in", "sh", "-c", code)
    Path("in").unlink()
    assert site.gramway("wait", job).returncode == 0
    assert sorted(path.name for path in Path().iterdir()) == ["out", "runs"]
    assert outcomes(site, job) == [1, 2, 0]
    second = site.gramway("logs", "--attempt", "2", job)
    assert (second.stdout, second.stderr) == ("2 in input\n", "e2\n")
    assert "no attempt 4" in site.gramway("logs", "--attempt", "4", job).stderr


@pytest.mark.parametrize(
    ("relations", "expected"),
    [
        ("", 1),
        ("(max_retries=0)", 1),
        ("(on_exit_remove=no)(max_attempts=3)", 3),
        ("(max_retries=3)", 4),
        ("(max_retries=9)(max_attempts=2)", 2),
        ("(max_retries=9)(success_exit_code=3)", 3),
        ("(retry_until=-1)", 3),
        ("(max_retries=9)(retry_until=2)", 2),
        ('(max_retries=9)(on_exit_remove="ExitCode > Last")(job_ad=(last "1 + 2"))', 4),
        ('(on_exit_remove="NumJobCompletions == 2")', 2),
        ('(on_exit_remove="ExitSignal == 9")', 1),
    ],
)
def test_a_job_runs_as_often_as_it_asks(site, relations, expected):
    assert site.finish(sh(counted("exit $n"), relations)).exit_code == expected
    assert runs() == expected


def test_the_files_of_an_attempt_that_has_succeeded_are_kept_if_a_rule_runs_the_job_again(site):
    flags = "-x", '(on_exit_remove="NumJobStarts == 3")', "--out", "made.*"
    site.gramway("run", *flags, "sh", "-c", counted("touch made.$n; [ $n != 2 ]"), check=True)
    assert sorted(path.name for path in Path().glob("made.*")) == ["made.1", "made.3"]


def test_each_attempt_reads_the_same_stdin(site):
    text = "line\n" * 1_500_000
    done = site.gramway("run", "--retries", "1", "sh", "-c", "wc -l; false", input=text)
    assert (done.returncode, done.stdout) == (1, "1500000\n" * 2)


def test_a_time_limit_is_retried_and_nothing_of_the_last_attempt_is_left_running(site):
    code = counted(f"[ $n = 1 ] || exit 0; sleep 99 & echo $! >{Path.cwd()}/pid; wait")
    job = submit(site, "--retries", "2", "-t", "2s", "sh", "-c", code)
    assert site.gramway("wait", job).returncode == 0
    assert outcomes(site, job) == ["the job reached its limit of wall time", 0]
    assert is_gone(int(Path("pid").read_text()))
    assert status(site, job)["usage"]["wall_seconds"] >= 1


def test_a_cancelled_job_or_one_that_cannot_start_is_not_retried(site):
    job = submit(site, "--retries", "3", "sh", "-c", counted("exec sleep 99"))
    eventually(Path("runs").exists)
    site.gramway("cancel", job, check=True)
    assert (status(site, job)["state"], len(outcomes(site, job)), runs()) == ("FAILED", 1, 1)
    job = submit(site, "--retries", "3", "--setup", "false", "true")
    site.gramway("wait", job)
    assert outcomes(site, job) == ["the job's modules or its setup commands failed"]


def test_a_task_of_an_array_is_retried_in_a_clean_directory(site):
    code = f"echo >>{Path.cwd()}/runs.{{}}; ls >out.{{}}; touch junk; "
    code += f"[ $(wc -l <{Path.cwd()}/runs.{{}}) = {{}} ]"
    Path("in").touch()
    flags = "--array", "1-4", "--retries", "2", "--in", "in", "--out", "out.{}"
    done = site.gramway("run", *flags, "sh", "-c", code)
    assert [len(Path(f"runs.{n}").read_text()) for n in range(1, 5)] == [1, 2, 3, 3]
    assert (done.returncode, Path("out.3").read_text()) == (1, "in\nout.3\n")
    assert done.stderr.count("starting again") == 5


@pytest.mark.parametrize("watch", ["manager", "gatekeeper"])
def test_no_attempt_is_added_or_lost_by_a_kill(new_site, watch):
    site = new_site(sabotage=True)

    def scenario(point):
        Path("runs").write_text("")
        rsl = sh(counted("exit $n"), "(max_retries=1)")
        job = with_retries(lambda: site.submit(rsl, submission_id=f"point-{point}"))
        ended = wait_for_end(job)
        assert (ended.state, ended.exit_code, runs()) == (State.DONE, 2, 2)
        return job

    assert kill_at_every_point(site, watch, [watch], scenario) > 6


# It counts to 3 in two files, which agree only at a checkpoint.
COUNTER = """
a=$(cat state/a 2>/dev/null || echo 0); echo "from $a $(cat state/b 2>/dev/null)"
[ $a != 3 ] || exit 0
mkdir -p state; echo $((a + 1)) >state/a
[ $n != 2 ] || { touch state/half other; kill -KILL 0; }
echo $((a + 1)) >state/b; [ ! -e state/half ] && exit 85
"""


@pytest.mark.parametrize("flags", [[], ["--checkpoint-file", "state/"]])
def test_a_killed_job_goes_on_from_its_last_whole_checkpoint(site, flags):
    job = submit(site, "--checkpoint-code", "85", *flags, "sh", "-c", counted(COUNTER))
    assert site.gramway("wait", job).returncode == 0
    assert site.gramway("logs", job).stdout == "from 0 \nfrom 1 1\nfrom 1 1\nfrom 2 2\nfrom 3 3\n"
    assert [one["checkpoints"] for one in status(site, job)["attempts"]] == [1, 2]
    names = {path.name for path in Path().iterdir()}
    assert names == {"runs", "state", *(["other"] if flags else [])}


@pytest.mark.parametrize("name", ["latest", "step *"])
def test_a_checkpoint_has_the_target_of_a_link_and_what_a_pattern_matches(site, name):
    code = "[ $n = 1 ] && { echo whole >'step 1'; ln -s 'step 1' latest; exit 85; }; cat latest; "
    code = counted(code + "echo half >latest; false")
    flags = "--retries", "1", "--checkpoint-code", "85", "--checkpoint-file", name
    flags += ("--setup", "set -f") if name != "latest" else ()  # The script then runs in bash.
    assert site.gramway("run", *flags, "sh", "-c", code).stdout == "whole\nwhole\n"


def test_what_a_program_leaves_running_is_ended_before_its_checkpoint_is_saved(site):
    writer = f"sh -c 'while echo >>log; do sleep 0.01; done' >&- 2>&- & echo $! >{Path.cwd()}/pid"
    code = counted(f"[ $n = 2 ] && exit; {writer}; exit 85")
    assert site.gramway("run", "--checkpoint-code", "85", "sh", "-c", code).returncode == 0
    assert is_gone(int(Path("pid").read_text()))


def test_an_archive_that_a_program_leaves_in_its_directory_is_never_restored(site):
    # The account unpacks these archives, so a confined identity must not be able to supply one.
    names = "checkpoint inputs.saved gramway-checkpoint-$id.tar .gramway-checkpoint-$id.tar"
    plant = f"id=${{PWD##*/}}; touch planted; for name in {names}; do tar -cf $name planted; done"
    code = counted(f"[ $n = 2 ] && exec ls -A; {plant}; rm planted; false")
    done = site.gramway("run", "--retries", "1", "--checkpoint-code", "85", "sh", "-c", code)
    assert (done.returncode, done.stdout, runs()) == (0, "", 2)


def test_a_job_that_makes_no_progress_fails_and_its_checkpoint_can_be_fetched(site):
    code = counted("[ $n != 1 ] || { echo saved >state; exit 85; }; echo half >state; kill -KILL 0")
    job = submit(site, "--checkpoint-code", "85", "sh", "-c", code)
    assert site.gramway("wait", job).returncode != 0
    assert (status(site, job)["state"], len(outcomes(site, job))) == ("FAILED", 4)
    (archive,) = Path().glob("gramway-checkpoint-*.tar")
    assert site.command("tar", "-xOf", archive, "./state").stdout == "saved\n"


def test_a_checkpoint_after_the_warning_ends_the_attempt_up_to_the_limit(site):
    code = "trap 'echo warned; exit 85' USR2; sleep 99 & wait"
    flags = "-t", "1m", "--signal", "usr2@59", "--checkpoint-code", "85", "--max-attempts", "2"
    done = site.gramway("run", *flags, "sh", "-c", code)
    assert done.stdout == "warned\n" * 2
    assert "has used all of its attempts" in done.stderr


def test_a_program_that_does_not_catch_the_warning_fails_and_says_why(site):
    flags = "-t", "1m", "--signal", "USR1@59", "--checkpoint-code", "85"
    done = site.gramway("run", *flags, "sh", "-c", counted("exec sleep 99"))
    assert ("killed by SIGUSR1, the warning of its time limit" in done.stderr, runs()) == (True, 1)


def test_a_checkpoint_needs_all_processes_and_all_its_files(site):
    code = counted("exit $((GRAMWAY_RANK ? 1 : 85))")
    assert site.gramway("run", "-n", "2", "--checkpoint-code", "85", "sh", "-c", code).returncode
    assert runs() == 2
    flags = "--checkpoint-code", "85", "--checkpoint-file", "typo"
    done = site.gramway("run", *flags, "sh", "-c", "exit 85")
    assert "checkpoint could not be saved (tar: ./typo" in done.stderr


def test_a_job_that_a_rule_holds_keeps_its_files_until_it_is_released(site):
    rule = '(on_exit_hold="ExitCode != 0")(results=mark)'
    job = submit(site, "-x", rule, "sh", "-c", counted("echo $n >mark; cat fix >>mark"))
    reason = eventually(lambda: (now := status(site, job))["held_before"] and now["reason"])
    assert "its on_exit_hold was true: ExitCode != 0" in reason
    assert site.gramway("get", job, "mark", "-").stdout == "1\n"
    site.gramway("put", job, "-", "fix", input="fixed\n", check=True)
    site.gramway("release", job, check=True)
    assert (site.gramway("wait", job).returncode, Path("mark").read_text()) == (0, "2\nfixed\n")


def test_a_held_job_that_is_cancelled_keeps_the_files_of_its_last_attempt(site):
    job = submit(site, "-x", "(on_exit_hold=true)", "--out", "mark", "touch", "mark")
    eventually(lambda: status(site, job)["held_before"])
    site.gramway("cancel", job, check=True)
    site.gramway("fetch", job, check=True)
    assert Path("mark").exists()


def test_periodic_rules_hold_release_and_remove_a_job(site):
    hold = "JobStatus == 2 && time() - JobCurrentStartDate > 1"
    release = "HoldReasonCode == 3 && NumJobStarts < 2"
    remove = "JobStatus == 5 && CurrentTime - EnteredCurrentStatus > 1"
    rules = f"(periodic_hold={q(hold)})(periodic_release={q(release)})(periodic_remove={q(remove)})"
    ended = site.finish(sh(counted("exec sleep 99"), rules + KEPT))
    assert (ended.state, runs()) == (State.FAILED, 2)
    assert ended.reason.startswith("the job was removed, because its periodic_remove was true")


@pytest.mark.parametrize("rule", ["periodic_remove", "periodic_hold"])
def test_a_rule_spares_a_job_that_has_ended_while_the_site_was_stopped(new_site, rule):
    site = new_site()
    limit = "JobStatus == 2 && time() - EnteredCurrentStatus > 1"
    code = counted(f"until [ -e {Path.cwd()}/go ]; do sleep 0.05; done")
    job = site.submit(sh(code, f"({rule}={q(limit)})(periodic_release=true)"))
    started_at = eventually(lambda: Path("runs").exists() and time.time())
    site.stop()
    Path("go").touch()
    eventually(lambda: time.time() > started_at + 3 and (site.job_folder(job) / "exit").exists())
    site.start()
    assert (wait_for_end(job).state, runs()) == (State.DONE, 1)


def test_a_rule_can_hold_a_job_before_its_start_and_the_owner_can_keep_it_held(site):
    rules = '(periodic_hold="NumHolds == 0")(periodic_release="HoldReasonCode == 1")'
    rules += '(periodic_remove="HoldReasonCode == 1")'
    job = submit(site, "-x", rules, "sh", "-c", counted(":"))
    eventually(lambda: status(site, job)["held_before"])
    site.gramway("hold", job, check=True)
    assert "periodic_remove was true" in site.gramway("wait", job).stderr
    assert not Path("runs").exists()


def test_a_program_that_has_succeeded_is_not_run_again_if_its_script_is_then_killed(new_site):
    site = new_site(sections=section("slow", adapter="fork", epilogue="sleep 99"))
    ended = site.finish(sh(counted(":"), "(max_retries=2)(max_wall_time=0.02)"), service="slow")
    assert (ended.state, runs()) == (State.FAILED, 1)


def test_a_failed_job_in_a_scratch_directory_keeps_its_checkpoint(site):
    more = "(scratch_dir=.)(directory=$(SCRATCH_DIRECTORY))(checkpoint_exit_code=85)"
    job = site.submit(sh("[ -e state ] && exit 4; touch state; exit 85", more))
    assert wait_for_end(job).exit_code == 4
    site.gramway("fetch", job.contact, check=True)
    assert len(list(Path().glob("gramway-checkpoint-*.tar"))) == 1


def test_a_task_whose_program_is_not_found_is_not_retried(site):
    done = site.gramway("run", "--array", "1-1", "--retries", "2", "no-such-program")
    assert (done.returncode != 0, "starting again" in done.stderr) == (True, False)


def test_a_rule_releases_a_job_that_was_submitted_on_hold_but_not_one_that_its_owner_held(site):
    rule = "-x", '(periodic_release="true")'
    assert site.gramway("wait", submit(site, *rule, "--hold", "start", "true")).returncode == 0
    parent = submit(site, "--hold", "start", "true")
    job = submit(
        site,
        "-x",
        '(periodic_release=true)(periodic_remove="NumHolds > 0")',
        "--after",
        parent,
        "true",
    )
    site.gramway("hold", job, check=True)
    assert "periodic_remove was true" in site.gramway("wait", job).stderr
    site.gramway("cancel", parent, check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-x", '(periodic_hold="MemoryUsage > 1")'], 'names "memoryusage", an attribute that'),
        (["-x", '(periodic_hold="ExitKode")'], 'did you mean "ExitCode"'),
        (["-x", '(on_exit_remove="1 +")'], "is not a ClassAd expression"),
        (["-x", f'(on_exit_remove="{"1+" * 3000}1")'], "longer than 4 KiB"),
        (["--retries", "500"], "give at most 499"),
        (["--retries", "-1"], "write a whole number"),
        (["--signal", "KILL@5", "-t", "1"], "a signal that can be caught"),
        (["--signal", "USR1@60"], "needs a time limit"),
        (["--signal", "USR1@60", "-t", "1"], "would come before the job starts"),
        (["--checkpoint-code", "85", "--dir", "/tmp"], "name the checkpoint's files"),
        (["--checkpoint-code", "85", "--checkpoint-file", "a/../../b"], "in the job's directory"),
        (["--checkpoint-code", "85", "--checkpoint-file", "/etc"], "in the job's directory"),
        (["--checkpoint-file", "a"], "needs checkpoint_exit_code"),
        (["--checkpoint-code", "85", "--array", "1-2"], "cannot be used in an array"),
    ],
)
def test_a_request_that_cannot_work_is_refused_at_once(site, flags, message):
    done = site.gramway("submit", *flags, "true")
    assert (done.stdout, message in done.stderr) == ("", True), done.stderr


def test_a_dry_run_runs_nothing(site):
    executable(Path("job"), counted(":"))
    for done in (
        site.gramway("run", "--dry-run", "./job"),
        site.gramway("submit", "--dry-run", "./job"),
        Path("job.sub").write_text("executable = job\nqueue 2\n")
        and site.gramway("run", "--dry-run", "-f", "job.sub"),
    ):
        assert (done.returncode, "the dry run passed" in done.stderr) == (0, True)
    assert site.gramway("run", "--dry-run", "/no/such/program").returncode != 0
    assert not Path("runs").exists()


def test_stream_output_writes_the_file_while_the_job_runs(site):
    code = f"echo first; until [ -e {Path.cwd()}/go ]; do sleep 0.05; done; echo last"
    executable(Path("job"), code)
    Path("out").write_text("from an earlier job\n")
    job = run_file(site, "executable = job\noutput = out\nstream_output = true\nqueue\n", "submit")
    with site.spawn("gramway", "wait", job.stdout.strip()) as waiting:
        eventually(lambda: Path("out").read_text() == "first\n")
        waiting.kill()
    Path("go").touch()
    assert site.gramway("wait", job.stdout.strip()).stderr == ""
    assert [path.read_text() for path in Path().glob("out*")] == ["first\nlast\n"]
