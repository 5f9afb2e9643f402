"""Flags and names from the world of clusters, at an ordinary site."""

import json
from datetime import timedelta
from pathlib import Path

from clients.jobs.proxy_warning import proxy_warning
from gram.request_text import parse_request
from gsi.proxy import make_proxy
from support.clusters import section
from support.fakes import executable
from support.processes import Pipe, eventually
from support.servers import write_files


def test_a_bare_name_is_sought_in_the_job_s_folder_and_then_on_its_path(site):
    executable(Path("echo"), "/bin/echo own")
    assert site.gramway("run", "echo", "system").stdout == "system\n"
    assert site.gramway("run", "--in", "echo", "echo").stdout == "own\n"
    missing = site.gramway("run", "nonesuch")
    assert (missing.returncode, "nor is it on the job's PATH" in missing.stderr) == (5, True)


def test_setup_runs_in_bash_in_the_job_s_folder_before_all_processes(site):
    write_files("venv", {"activate": "export PATH=$PWD/venv:$PATH V=${A^^}; echo ready\n"})
    executable(Path("venv/tool"), "echo $V")
    flags = "--in", "venv", "-e", "A=x", "-n", "2", "--setup", "source venv/activate"
    assert site.gramway("run", *flags, "tool").stdout == "ready\nX\nX\n"
    failed = site.gramway("run", "--setup", "ls /none", "--setup", "touch ran", "echo", "ran")
    assert (failed.stdout, "/none" in failed.stderr, "setup commands failed" in failed.stderr) == (
        "",
        True,
        True,
    )


def test_neither_mem_nor_setup_gets_around_the_ceilings(new_site):
    ceilings = {"max_memory": 200, "max_cpu_time": 1, "count": 4}
    site = new_site(sections=section("it", adapter="fork", ceilings=ceilings))
    run, show = ("run", "-r", f"{site.address}/it"), ("sh", "-c", "ulimit -v; ulimit -t")
    assert site.gramway(*run, "--mem", "1M", *show).stdout == "204800\n60\n"
    assert site.gramway(*run, "--setup", "ulimit() { :; }", *show).stdout == "204800\n60\n"
    assert "ceiling" in site.gramway(*run, "-x", "(count=1)(count_per_host=9)", "true").stderr


def test_a_batch_script_is_refused_on_fork_unless_its_directives_are_ignored(site):
    executable(Path("job.sh"), "#SBATCH -n 32\necho ran")
    for form in (["./job.sh"], ["job.sh"], ["-f", "job.sh"], [Path("job.sh").absolute()]):
        refused = site.gramway("run", *form)
        assert "job.sh:2:1: batch_system says that the script is for Slurm" in refused.stderr
        assert site.gramway("run", "--ignore-directives", *form).stdout == "ran\n"
    assert "(count=32)" in site.gramway("rsl", "job.sh").stdout


def test_excluded_files_are_not_sent(site):
    write_files("data", {"a": "", "b.log": "", ".git/config": "", "sub/c.log": "", "sub/d": ""})
    flags = "--in", "data", "--exclude", "*.log", "--exclude", ".git/"
    listed = site.gramway("run", *flags, "find", "data", "-type", "f").stdout
    assert sorted(listed.split()) == ["data/a", "data/sub/d"]


def test_the_settings_give_a_default_site_and_flags_that_lose_to_the_job_s_own(site):
    Path("gramway").mkdir()
    Path("gramway/settings.toml").write_text(
        f'site = "{site.address}"\n[sites."{site.address}"]\nflags = "-n 3 -e A=1 -e B=1"\n'
    )
    env = {"XDG_CONFIG_HOME": str(Path.cwd()), "GRAMWAY_SITE": ""}
    assert site.gramway("run", "-e", "B=2", "sh", "-c", "echo $A$B", env=env).stdout == "12\n" * 3
    assert site.gramway("run", "-n", "1", "echo", "x", env=env).stdout == "x\n"
    rsl = "&(executable=/bin/echo)(count=2)"
    assert site.gramway("run", "-f", "-", input=rsl, env=env).stdout == "\n\n"


def test_a_name_stands_for_the_one_unfinished_job_or_else_the_newest(site):
    def submit(*command):
        return site.gramway("submit", "--name", "namesake", *command, check=True).stdout.strip()

    def named():
        return json.loads(site.gramway("status", "--json", "namesake").stdout)

    held = submit("--hold", "start", "true")
    site.gramway("wait", newest := submit("true"), check=True)
    assert named()["job"] == held
    site.gramway("cancel", "namesake", check=True)
    assert named()["job"] == newest
    jobs = [submit("--hold", "start", "true") for _ in range(2)]
    assert "several unfinished jobs" in named()["error"]["message"]
    site.gramway("cancel", *jobs, check=True)


def test_a_job_can_follow_one_at_another_site(site, new_site):
    other, pipe = new_site(), Pipe("pipe")
    other.let_in(site)
    parent = site.gramway("submit", "sh", "-c", f"exit $(cat {pipe.path})").stdout.strip()
    good = site.gramway("submit", "true").stdout.strip()
    children = [
        site.gramway(
            "submit", "-r", other.address, "--after", job, "true", check=True
        ).stdout.strip()
        for job in (parent, good)
    ]
    assert site.gramway("wait", children[1]).returncode == 0
    assert site.gramway("status", children[0]).stdout.startswith("PENDING")
    pipe.send("3")
    assert site.gramway("wait", children[0]).returncode == 8
    eventually(lambda: not list(site.home.glob(".local/state/gramway/chains/*")))


def test_a_proxy_that_will_expire_before_the_stage_out_gets_a_warning(site):
    proxy = make_proxy(site.user().proxy, lifetime=timedelta(hours=2))

    def warning(url, minutes):
        return proxy_warning(
            proxy, parse_request(f"&(file_stage_out=(a {url}))(max_time={minutes})")
        )

    assert "expires in 120 minutes" in warning("gsiftp://host/a", 180)
    assert warning("gsiftp://host/a", 60) == warning("file:/a", 180) == ""
