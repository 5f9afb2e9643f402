"""The job commands, as a user runs them."""

import json
import os
import re
import signal
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest

from gsi.proxy import make_proxy
from lab.ours import BIN, SYSTEM_PATH
from support.forgery import forged_proxy
from support.processes import Pipe, Process, eventually, is_gone, run
from support.rsl import q, sh

COMMANDS = sorted(path.name for path in BIN.iterdir() if path.name.startswith(("globus", "grid-")))


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def job_run(site, *arguments, **options):
    return site.command("globus-job-run", site.address, *arguments, **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_prints_its_help_its_version_and_a_usage_error(command):
    assert "example:" in run(command, "-help", check=True).stdout
    assert run(command, "--version", check=True).stdout.startswith(f"{command}: ")
    done = run(command, "-nonsense")
    assert (done.returncode, f"see {command} -help" in done.stderr) == (1, True)


def test_run_uses_a_private_site_if_no_site_is_named():
    Path("rsl.py").write_text("raise SystemExit('the wrong rsl was imported')")
    Path("tmp").mkdir()
    Path("tool").write_text('#!/bin/sh\necho "out $1"; echo err >&2; exit 7\n')
    env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd(), "TMPDIR": os.path.abspath("tmp")}
    done = run("gramway", "run", "./tool", "--", env=env)
    assert (done.returncode, done.stdout, done.stderr) == (7, "out --\n", "err\n")
    assert not os.listdir("tmp")


def test_a_private_site_leaves_nothing_behind_when_its_command_is_killed():
    Path("tmp").mkdir()
    env = {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd(), "TMPDIR": os.path.abspath("tmp")}
    line = ["gramway", "run", "/bin/sh", "-c", "echo $$; exec sleep 100"]
    with Process(line, env=env, stdout=subprocess.PIPE) as client:
        job = int(client.stdout.readline())
        client.kill()
    eventually(lambda: not os.listdir("tmp"))
    assert is_gone(job)


def test_commands_work_with_closed_standard_streams(site):
    assert (
        site.command("sh", "-c", "gramway run /bin/sh -c 'echo a; exit 4' <&- >&- 2>&-").returncode
        == 4
    )
    assert "is empty" in site.command("sh", "-c", "gramway submit -f - <&-").stderr


def test_a_client_whose_proxy_expires_reports_that_or_loads_a_renewed_proxy(new_site):
    site, go = new_site(), Pipe("go")
    for name in ("lapses", "renewed"):
        make_proxy(site.user().proxy, timedelta(seconds=6)).save(Path(name))
    # The client polls faster than usual, to keep the test short.
    fast_polling = "import clients.jobs.gram_job as w; w._POLL_SECONDS_WITH_CALLBACKS = 0.2\n"
    fast_polling += "import gramway.__main__"
    line = [
        "python",
        "-c",
        fast_polling,
        "run",
        "/bin/sh",
        "-c",
        f"exec 3<>{go.path}; echo a; read x <&3; echo b; exit 3",
    ]
    with site.spawn("env", "X509_USER_PROXY=renewed", *line) as renewed_client:
        assert renewed_client.stdout.readline() == "a\n"
        site.user().proxy.save(Path("renewed"))
        done = site.command(*line, env={"X509_USER_PROXY": "lapses"})
        assert (done.returncode, "run grid-proxy-init, and then" in done.stderr) == (131, True)
        go.send("one for each job\n")
        assert renewed_client.stdout.read() == "b\n"
    assert renewed_client.returncode == 3


def test_a_command_exits_with_the_job_s_exit_code_or_error_code(site):
    assert job_run(site, "/bin/sh", "-c", "exit 7").returncode == 7
    assert job_run(site, "/bin/sh", "-c", "kill -9 $$").returncode == 137
    assert site.command("globusrun", "-q", "-r", site.address, sh("exit 7")).returncode == 7
    assert site.command("globus-job-submit", site.address, "/nope").returncode == 5


def test_special_arguments_reach_the_job_as_documented(site):
    arguments = [
        "",
        "two\nlines",
        "$(date)",
        "$(HOME)/x $(NOPE)",
        "--",
        "--",
        "-:",
        "-:",
        "--",
        "\udce9",
    ]
    done = job_run(site, "/usr/bin/printf", "[%s]", *arguments)
    assert done.stdout == f"[][two\nlines][$(date)][{site.home}/x $(NOPE)][--][-:][\udce9]"


def test_extra_rsl_overrides_flags_and_adds_to_the_environment(site):
    options = ["-env", "A=", "-env", "B=x  y", "-env", "C=1", "-np", "3"]
    extra = ["-x", "(count=1)(environment=(C 2))", "-x", "(environment=(D 4))"]
    done = job_run(site, *options, *extra, "/bin/sh", "-c", 'echo "[${A-unset}][$B][$C][$D]"')
    assert done.stdout == "[][x  y][2][4]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_globus_job_run_reads_arguments_from_a_file(site, encoding):
    text = "# it's a comment\r\n-env 'A=x y' \\\r\n/bin/sh -c 'echo $A $0'\r\n\r\n"
    Path("line").write_bytes(text.encode(encoding))
    assert job_run(site, "-file", "line", "#last").stdout == "x y #last\n"


def test_a_job_runs_with_a_proxy_that_expires_in_two_minutes(site):
    make_proxy(site.user().proxy, timedelta(minutes=2)).save(Path("short"))
    assert job_run(site, "/bin/echo", "hi", env={"X509_USER_PROXY": "short"}).stdout == "hi\n"


def test_output_is_streamed_and_ctrl_c_cancels_the_job(site):
    never = Pipe("never")
    script = f"trap 'echo bye; exit' TERM; echo early; read x <>{never.path}"
    for command in (["globus-job-run", site.address], ["gramway", "run"]):
        with site.spawn(*command, "/bin/sh", "-c", script) as client:
            assert client.stdout.readline() == "early\n"
            client.send_signal(signal.SIGINT)
            assert client.stdout.read() == "bye\n"
        assert client.returncode == 8


def test_globusrun_s_no_interrupt_flag_leaves_the_job_running_after_ctrl_c(site):
    go = Pipe("go")
    rsl = sh("echo $GLOBUS_GRAM_JOB_CONTACT; read x <go; exit 4")
    with site.spawn("globusrun", "-n", "-o", "-r", site.address, rsl) as client:
        contact = client.stdout.readline().strip()
        client.send_signal(signal.SIGINT)
    go.send()
    assert site.command("gramway", "wait", contact).returncode == 4


def test_a_closed_output_pipe_cancels_the_job_without_a_message(site):
    script = "echo $GLOBUS_GRAM_JOB_CONTACT; while :; do echo more; sleep 0.05; done"
    done = site.command("sh", "-c", 'gramway run /bin/sh -c "$0" | head -n 1', script)
    assert done.stderr == ""
    assert site.command("globus-job-status", done.stdout.strip()).stdout == "FAILED\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("command", [["globusrun", "-o"], ["gramway", "submit"]])
def test_an_rsl_error_names_its_file_line_and_column(site, command, encoding):
    for text, expected in [
        (
            "&(count=1)\r\n\r\n       (exectuable=a)",
            'job.rsl:3:9: unknown attribute "exectuable"; did you mean "executable"?',
        ),
        (
            "&(&(executable=a))\n (arguments=x $(HOEM)/y)",
            'job.rsl:2:15: undefined variable "HOEM"; did you mean "HOME"?',
        ),
        ("&(executable=a\n (count=2)", "job.rsl:2:8: unexpected"),
    ]:
        Path("job.rsl").write_bytes(text.encode(encoding))
        done = site.command(*command, "-r", site.address, "-f", "job.rsl")
        assert done.returncode
        assert done.stderr.startswith(expected)


def test_each_common_mistake_gets_one_line_with_a_hint(site):
    forged_proxy(site.user().proxy, hours=(-2, -1)).save(Path("old"))
    site.user().proxy.save(Path("open")), Path("open").chmod(0o644)
    Path("empty").mkdir()
    for contact, env, expected in [
        (site.address, {"X509_USER_PROXY": "none"}, "no proxy found at none; run grid-proxy-init"),
        (site.address, {"X509_USER_PROXY": "old"}, "expired at"),
        (site.address, {"X509_USER_PROXY": "open"}, "chmod 600 open"),
        (site.address, {"X509_CERT_DIR": "empty"}, "is not trusted in empty; put its certificate"),
        (f"{site.address}:host@gk", {}, "certificate is for localhost"),
        (f"localhost:{closed_port()}", {}, "nothing listens at localhost"),
        ("two words", {}, "is not a contact"),
        (site.address, {"GRAMWAY_PROTOCOL": "garm"}, "set it to gram or https"),
        (
            site.address,
            {"GLOBUS_TCP_PORT_RANGE": "many", "GRAMWAY_PROTOCOL": "gram"},
            "40000,40100",
        ),
    ]:
        for command in (["globus-job-run", contact], ["gramway", "run", "-r", contact]):
            done = site.command(*command, "/bin/true", env=env)
            assert done.returncode
            assert (expected in done.stderr, done.stderr.count("\n")) == (True, 1), done.stderr


def test_a_file_that_cannot_be_staged_stops_the_job_before_it_runs(site):
    assert job_run(site, "-dryrun", "-s", "absent").returncode == 43
    assert "cannot be written here" in job_run(site, "-stdout", "-s", "no/such", "/bin/true").stderr
    done = site.command("globus-job-submit", site.address, "-stdout", "-s", "out", "/bin/true")
    assert ("after this command ends" in done.stderr, done.stdout) == (True, "")


def test_callbacks_use_the_host_name_and_port_range(site):
    low = 21000 + os.getpid() % 5000
    env = {"GLOBUS_HOSTNAME": "127.0.0.7", "GLOBUS_TCP_PORT_RANGE": f"{low},{low + 9}"}
    url = job_run(site, "/bin/echo", "$(GLOBUSRUN_GASS_URL)", env=env).stdout
    assert low <= int(re.fullmatch(r"https://127\.0\.0\.7:(\d+)\n", url)[1]) <= low + 9


def test_output_arrives_even_if_the_site_cannot_connect_to_the_client(site):
    # This client announces ports on which it does not listen, as behind a firewall.
    no_listener = (
        "from gsi import listener; listener.Listener._accept = lambda self: self.close()\n"
        "from gramway._cli.main import main; main()"
    )
    done = site.command(
        "python", "-c", no_listener, "run", "/bin/sh", "-c", "echo out; echo err >&2; exit 3"
    )
    assert (done.returncode, done.stdout, done.stderr) == (3, "out\n", "err\n")


def test_globus_job_status_never_prints_done_for_a_failed_or_unknown_job(site):
    failed = site.run("&(executable=/nope)").job.contact
    unknown = str(failed)[:-1] + "0/"
    for contact, state, code in [
        (failed, "FAILED", 0),
        (unknown, "ERROR", 156),
        (f"https://localhost:{closed_port()}/17442804199243104356/1/", "ERROR", 79),
        ("nonsense", "ERROR", 80),
    ]:
        done = site.command("globus-job-status", contact)
        assert (done.stdout, done.returncode) == (f"{state}\n", code)
        assert "because" in done.stderr


def test_gramway_submit_wait_status_and_cancel_work_together(site):
    Path("input").write_text("from here\n")
    go, url = Pipe("go"), f"$(GLOBUSRUN_GASS_URL)#{q(Path.cwd() / 'input')}"
    rsl = sh("cat; read x <go; exit 3", f"(stdin={url})")
    job = site.command("gramway", "submit", "-f", "-", input=rsl, check=True).stdout.strip()
    with site.spawn("gramway", "wait", job) as waiter:
        assert site.command("gramway", "status", job).stdout.startswith("ACTIVE\n")
        go.send()
    assert waiter.returncode == 3
    status = json.loads(site.command("gramway", "status", job, "--json").stdout)
    assert [status[key] for key in ("state", "exit_code", "reason", "progress")] == [
        "DONE",
        3,
        None,
        {},
    ]
    assert sorted(status["history"], key=lambda step: step["time"]) == status["history"]
    assert status["history"][-1]["state"] == "DONE"
    assert site.command("globus-job-get-output", job).stdout == "from here\n"

    job = site.command("gramway", "submit", "-f", "-", input=sh("read x <go")).stdout.strip()
    site.command("gramway", "cancel", job, check=True)
    done = site.command("gramway", "wait", job)
    assert (done.returncode, "cancelled" in done.stderr) == (8, True)


def test_get_output_says_where_output_went_if_it_was_not_kept(site):
    job = site.run(sh("echo hi", "(stdout=elsewhere)")).job
    done = site.command("globus-job-get-output", job.contact)
    assert (done.returncode, "elsewhere and was not kept" in done.stderr) == (1, True)


def test_gramway_rsl_prints_the_evaluated_request_or_its_error():
    text = "&(Max_Time=$(T))(environment=(A 'b c'))"
    assert (
        run("gramway", "rsl", "-D", "T=5", "-", input=text).stdout
        == '&(Max_Time=5)\n (environment=(A "b c"))\n'
    )
    tree = json.loads(run("gramway", "rsl", "--json", "-DT=5", "-", input=text).stdout)
    assert tree["operands"][0] == {"attribute": "maxtime", "op": "=", "values": ["5"]}
    done = run("gramway", "rsl", "-", input=text)
    assert (done.returncode, done.stderr[:33]) == (1, "<stdin>:1:12: undefined variable ")
    assert run("gramway", "rsl", "absent.rsl").returncode == 1
