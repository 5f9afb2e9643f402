"""The `gramway` commands that list and control jobs, and the flags of `run` and `submit`."""

import json
import os
import re
from pathlib import Path

import pytest

from support.processes import Pipe


def submit_json(site, *arguments):
    return json.loads(site.gramway("submit", "--json", *arguments, check=True).stdout)


def test_jobs_prints_a_table_and_commands_accept_short_ids_and_many_jobs(new_site):
    site = new_site()
    assert site.gramway("jobs").stdout == "No jobs.\n"
    ended = [submit_json(site, "/bin/sh", "-c", f"exit {code}")["id"] for code in (0, 4)]
    assert site.gramway("wait", *ended).returncode == 4
    held = [submit_json(site, "--hold", "start", "/bin/true")["id"] for _ in range(2)]
    head, *rows = (line.split() for line in site.gramway("jobs").stdout.splitlines())
    assert head == ["ID", "STATE", "EXIT", "AGE", "SERVICE", "NAME", "WAITING", "COMMAND", "NOTE"]
    assert [row[0] for row in rows] == [job_id[:8] for job_id in ended + held]
    assert rows[1][1:3] + rows[1][5:6] == ["DONE", "4", "sh"]
    details = site.gramway("status", rows[1][0]).stdout
    assert re.fullmatch(r"DONE, exit code 4\n.*UNSUBMITTED\n.*ACTIVE\n.*DONE\n", details, re.DOTALL)
    assert json.loads(site.gramway("priority", held[0], 7, "--json").stdout)["priority"] == 7
    cancelled = json.loads(site.gramway("cancel", "--all", "--json").stdout)
    assert [(job["id"], job["error_code"]) for job in cancelled] == [(job_id, 8) for job_id in held]
    assert len(json.loads(site.gramway("jobs", "--state", "failed", "--json").stdout)) == 2
    unknown = site.gramway("status", "0000", "--json")
    assert unknown.returncode == json.loads(unknown.stdout)["error"]["code"] == 156


def test_flags_become_attributes(site):
    flags = "-n 2 -q short -t 1:30:00 --memory 2G -e A=b=c -e LC_ALL --hold start"
    job = submit_json(site, *flags.split(), "-x", "(require_queue=no)", "/bin/true", "-n")
    rsl = site.https().get(f"/jobs/{job['id']}/request").json()["rsl"].replace("_", "")
    site.gramway("cancel", job["id"], check=True)
    for part in ("count=2", "queue=short", "maxwalltime=90", "maxmemory=2048", "arguments=-n"):
        assert part in rsl
    assert '(A "b=c")(LCALL C.UTF-8)' in rsl.replace(") (", ")(")


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("run -t 10:00 /bin/true", "1:30:00"),
        ("run -e UNSET /bin/true", "write NAME=VALUE"),
        ("run --in absent /bin/true", "absent"),
        ("run --out a/o --out b/o /bin/true", "one name"),
        ("run --in a/i --in b/i /bin/true", "one name"),
        ("run --out *.dat /bin/true", "no file matches the pattern"),
        ("wait 00001", "00001"),
        ("run", "name a program"),
        ("wait", "--all"),
        ("status 12", "4 to 15 digits"),
    ],
)
def test_a_usage_error_has_a_hint(site, flags, hint):
    done = site.gramway(*flags.split())
    assert done.returncode
    assert hint in done.stderr


def test_a_job_with_the_in_and_out_flags_runs_in_a_fresh_directory(site):
    Path("in put").write_text("text")
    done = site.gramway("run", "--in", "in put", "--out", "o", "/bin/sh", "-c", "ls; cp in* o")
    assert (done.stdout, Path("o").read_text()) == ("in put\n", "text")


def test_a_missing_result_hides_neither_the_exit_code_nor_the_other_files(site):
    done = site.gramway("run", "--out", "result", "/bin/sh", "-c", "touch part; exit 3")
    assert (done.returncode, "exited with 3" in done.stderr) == (155, True)
    assert '"result": the file was not found' in done.stderr
    assert site.gramway("ls", done.stderr.split()[-1]).stdout == "part\n"


def test_rerun_sends_local_files_only_with_the_send_files_flag(site):
    Path("program").write_text("#!/bin/sh\necho $GRAMWAY_JOB_ID\n")
    os.chmod("program", 0o755)
    first = submit_json(site, "./program")["id"]
    assert "--send-files" in site.gramway("rerun", first).stderr
    second = json.loads(site.gramway("rerun", first, "--send-files", "--json").stdout)["id"]
    assert first != second
    assert site.gramway("logs", "-f", second).stdout == f"{second}\n"


def test_logs_prints_stdout_and_stderr_separately(site):
    go = Pipe("go")
    script = "seq 3; echo oops >&2; read x <go"
    job = submit_json(site, "--dir", Path.cwd(), "/bin/sh", "-c", script)["id"]
    go.send()
    site.gramway("wait", job, check=True)
    done = site.gramway("logs", "-n", 2, job)
    assert (done.stdout, done.stderr) == ("2\n3\n", "oops\n")


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a.sub", "executable = x\r\nQueue\r\n", "put -f before"),
        ("./A.RSL", "&(executable=x)", "put -f before"),
        ("a.dag", "# a comment\nJOB A a.sub\n", "gramway dag"),
    ],
)
def test_a_file_that_describes_jobs_is_not_taken_for_a_program(site, name, text, advice):
    Path(name).write_text(text)
    refused = site.gramway("submit", name)
    assert (refused.returncode, refused.stdout, advice in refused.stderr) == (55, "", True)


def test_a_script_with_the_suffix_of_a_submit_file_is_run(site):
    Path("a.sub").write_text("echo ran\n")
    assert site.gramway("run", "./a.sub").stdout == "ran\n"


@pytest.mark.parametrize(
    ("command_line", "hint"),
    [
        ("/bin/cat data/a.csv", "data/a.csv was not sent; if the job needs it, add --in data\n"),
        ("/bin/false data/../data/a.csv", None),
        ("--in data/a.csv data/b.csv /bin/ls", "data/b.csv was taken for the program"),
        ("--in data /bin/false data/a.csv", None),
        ("--in data/*.csv /bin/false data/a.csv", None),
        ("/bin/true data/a.csv", None),
    ],
)
def test_a_failed_run_names_a_local_file_that_was_not_sent(site, command_line, hint):
    Path("data").mkdir()
    for name in ("a.csv", "b.csv"):
        Path("data", name).touch()
    stderr = site.gramway("run", *command_line.split()).stderr
    assert hint in stderr if hint else stderr == ""
