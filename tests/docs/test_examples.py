"""The manual's examples work as they are written. The test of PAGE.md must be named test_PAGE."""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from rdflib.plugins.sparql import prepareQuery

import gramway
from gatekeeper.config import settings_file
from gatekeeper.config.policy import read_rules
from gram.request_text import parse_request
from gramway._cli.main import build_parser
from lab.ours import BIN, SYSTEM_PATH
from lab.ports import free_port
from support.clusters import section
from support.fakes import executable
from support.laptops import HPC
from support.manual import PAGES, TOP, blocks, examples, run_page
from support.processes import require_programs
from support.rsl import sh
from support.tokens import TokenUser, log_in, provider_s_site

SIMULATE = "mkdir -p results; echo 42 | tee result.dat results/a a.png a.ckpt"


@pytest.fixture
def new_user_env():
    return {"PATH": f"{BIN}:{SYSTEM_PATH}", "HOME": os.getcwd(), "LC_ALL": "C.UTF-8"}


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(exist_ok=True)
        path.write_text("b\na\n")


def test_readme(new_user_env):
    printed = run_page("README.md", new_user_env).splitlines()
    assert {"hello", "rank 0", "rank 1", "42"} <= {*printed}
    assert sum("DONE" in line for line in printed) == 3


def test_commands(new_site):
    site = new_site()
    executable(Path("simulate"), SIMULATE)
    touch("in.dat", "in.txt", "words", "words.txt", "steer.txt")
    Path("job.rsl").write_text("&(executable=/bin/true)")
    Path("long.rsl").write_text(sh("until [ -e go ]; do sleep 0.05; done; echo came back"))
    Path("job").mkdir()
    touch("job/state.ckpt", "job/extra.dat")
    steered = "until [ -e steer.txt ]; do sleep 0.05; done; . ../job.sh; echo solved >solver.log"
    printed = run_page(
        "commands.md",
        site.environment(),
        before=[
            ("gramway ls", f"job=$(gramway submit --dir \"$PWD/job\" /bin/sh -c '{steered}')"),
            ("job=$(gramway submit --interactive", 'gramway status "$job"'),
            ("job=$(gramway submit --hold", "cp long.rsl job.rsl"),
            ('globusrun -o -r "$GRAMWAY_SITE" "&(restart', "touch go"),
        ],
        swap=[
            ("file:/data", f"file:{Path.cwd()}"),
            ("gramway run -n 4 -q short", "gramway run -n 4"),  # this site has no scheduler
            ("gramway attach", "echo pwd | gramway attach"),
        ],
    )
    assert all(text in printed for text in ("its output came back", "solved", "percent"))
    outputs = "result.dat", "out.txt", "state.ckpt", "extra.dat", "checkpoints/a.ckpt", "sorted.txt"
    assert [name for name in outputs if not Path(name).read_text()] == []


def test_results(new_site):
    executable(Path("simulate"), SIMULATE)
    touch("in.dat")
    run_page("results.md", new_site().environment())
    assert Path("result.dat").read_text() == Path("run2/results/a").read_text() == "42\n"


def test_sweeps(site):
    touch(*(f"data/{n}.csv" for n in range(10)), "samples.txt")
    mended = Path("mended").absolute()
    executable(Path("fit"), f'[ $1 != 3 ] || [ -e "{mended}" ] && cp $1.csv fit-$1.json')
    executable(Path("align"), "echo aligned $1")
    rerun = 'gramway wait "$(gramway rerun'
    printed = run_page("sweeps.md", site.environment(), before=[(rerun, "touch mended")])
    assert all(text in printed for text in ("this is task 2", "_3  3  exit code 1", "aligned b"))
    assert len(list(Path().glob("fit-*.json"))) == 10
    done = site.command(sys.executable, "-c", "".join(examples("sweeps.md", "python")))
    assert done.stdout == "99 of 100 tasks done, 1 failed\n42 1 b''\n332833500 (3, 1) DONE\n"


def test_staging(servers):
    store = servers.folder()
    (store / "input").mkdir()
    touch("data/a", "src/a", store / "model.bin", store / "input/a")
    executable(Path("simulate"), SIMULATE)
    stuck = sh(SIMULATE, f"(file_stage_out=(a.png file:{Path.cwd()}/later/a.png))")
    run_page(
        "staging.md",
        servers.site.environment() | {"GLOBUS_HOSTNAME": "localhost"},
        before=[
            ("gramway get", f"job=$(echo {shlex.quote(stuck)} | gramway submit -f -)"),
            ("gramway get", '! gramway wait "$job"; mkdir later'),
        ],
        swap=[
            ("https://example.org", servers.url("https", store)),
            ("https://dav.example.org", servers.url("https", store)),
            ("gsiftp://store.example.org/data", servers.url("gsiftp", store)),
            ("sftp://lab.example.org/~", servers.url("sftp", store)),
            ("40000", free_port()),
        ],
    )
    outputs = "here/a", "later/a.png", "input/a", store / "run7/a", store / "src.tar"
    assert [name for name in outputs if not Path(name).exists()] == []


def test_duroc(new_user_env, site):
    for name in ("ocean", "air"):
        executable(Path(name), f'echo {name} "$RUN" "$@"')
    hosts = [(f"{name}.example.org", f"${name}") for name in ("east", "west")]
    printed = run_page("duroc.md", new_user_env, swap=[("\nkill $servers", ""), *hosts])
    assert examples("duroc.md", "text")[0] in printed
    assert (printed.count("ocean 7 in.dat\n"), printed.count("air 7 other.dat\n")) == (8, 1)
    (program,) = examples("duroc.md", "python")
    assert site.command(sys.executable, "-c", program).stdout == "b'waves\\n'\n"


def test_broker(site):
    assert "\nhello\n" in run_page("broker.md", site.environment())


def test_workflows(site):
    assert run_page("workflows.md", site.environment() | {"HOME": os.getcwd()}).startswith("1\n")


def test_restarts(site):
    printed = run_page("restarts.md", site.environment() | {"HOME": os.getcwd()})
    assert "the last attempt exited with 3" in printed
    assert re.findall(r"attempt (\d) at", printed) == ["1", "2", "3"]
    assert printed.endswith("trying\nfinished after 3 steps\nagain\nagain\n")


def test_dag(site):
    run_page("dag.md", site.environment() | {"HOME": os.getcwd()})
    assert (Path("B.out").read_text(), Path("D.out").read_text()) == ("B left\n", "D\n")


def test_library(site):
    touch("words.txt")
    done = site.command(sys.executable, "-c", "".join(examples("library.md", "python")))
    assert done.stdout.splitlines()[:2] == ["0 b'hello\\n'", "b'a\\nb\\n'"]
    assert sorted(done.stdout.splitlines()[2:12]) == sorted(str(n * n) for n in range(1, 11))
    assert (done.returncode, Path("sorted.txt").read_text()) == (0, "a\nb\n")
    assert doctest.testmod(gramway.rsl) == (0, 2)


def test_api(site):
    require_programs("curl", "openssl", "python3")
    printed = run_page("api.md", site.environment())
    assert ('"state": "DONE"' in printed, printed.endswith("hello\n")) == (True, True)


def test_login(provider, public_ca, tmp_path):
    with provider_s_site(provider, public_ca, tmp_path / "it") as site:
        user = TokenUser(site, SSL_CERT_FILE=public_ca.file)
        swap = [("gramway login gateway.example.org", ""), ("gateway.example.org", site.address)]
        log_in(user, public_ca)
        printed = run_page("login.md", user.environment, swap=swap)
    assert all(text in printed for text in ("hello\n", "groups:     /cms\n", "may now see"))


def test_site(new_user_env):
    assert "/CN=ada" in run_page("site.md", new_user_env)


def test_operating(new_user_env):
    require_programs("curl")
    printed = run_page("operating.md", new_user_env, swap=[("9119", free_port())])
    assert all(text in printed for text in ("Cancelled 1", "gramway_jobs{", "demo"))
    listed = subprocess.check_output(
        ["gramway", "admin", "jobs", "site", "--json"], env=new_user_env
    )
    assert ["it fills the disk" in job["reason"] for job in json.loads(listed)] == [True]


def test_production(new_user_env):
    printed = run_page("production.md", new_user_env, before=[("gramway admin restore", "stop")])
    assert "The site has 0 job(s)" in printed


def test_applications(new_site):
    program = executable(Path("blastn").absolute(), 'echo "$BLASTDB" | tee hits.txt')
    (text,) = examples("applications.md", "toml")
    text = text.replace("/opt/blast/bin/blastn", str(program)).replace('"slurm"', '"fork"')
    touch("query.fa")
    assert run_page("applications.md", new_site(sections=text).environment()) == "/data/blast\n" * 8
    assert Path("hits.txt").read_text() == "/data/blast\n"


@pytest.mark.timeout(300)
def test_schedulers(new_user_env, lab):
    printed = run_page("schedulers.md", lab.far_slurm.environment | new_user_env)
    assert "--ntasks=4" in printed


@pytest.mark.timeout(300)
def test_ssh(node, new_user, monkeypatch):
    user = new_user()
    monkeypatch.chdir(user.laptop.home)
    touch("data/in.dat")
    executable(Path("analyse.py"), SIMULATE)
    Path("job.sbatch").write_text("#!/bin/sh\n#SBATCH -n 1\necho from the script\n")
    (modules := node.folder / "modules/python").mkdir()
    (modules / "3.lua").touch()
    printed = run_page("ssh.md", user.laptop.attended)
    assert {"42", "a", "7"} <= {*printed.splitlines()}
    assert [path.read_text() for path in Path().glob("slurm-*.out")] == ["from the script\n"]


@pytest.mark.timeout(300)
def test_batch_scripts(new_user):
    printed = run_page("batch-scripts.md", new_user().laptop.attended | {"GRAMWAY_SITE": HPC})
    assert printed.count("\ntask of job") == 2
    assert [path.read_text().count("task") for path in Path().glob("count-*.out")] == [2]


@pytest.mark.timeout(300)
def test_adapters(new_user_env, new_site):
    require_programs("ps")
    assert "RSL_QUEUE=short" in run_page("adapters.md", new_user_env)
    Path("mine.py").write_text(examples("adapters.md", "python")[0])
    executable(Path("enqueue"), f'exec {Path.cwd()}/mine.sh submit "$5"')
    executable(Path("list-jobs"), "ps -eo pid=,state= | sed '/Z/d; s/[A-Z]/R/'")
    path = {"PATH": f"{Path.cwd()}:{SYSTEM_PATH}"}
    service = section("it", adapter=f"python:{Path.cwd()}/mine.py", command_environment=path)
    assert new_site(sections=service).run(sh("echo mine"), service="it").out == "mine\n"


@pytest.mark.parametrize("page", PAGES)
def test_every_page_with_examples_has_a_test_and_valid_syntax(page):
    is_run = f"test_{page.lower().removesuffix('.md').replace('-', '_')}" in globals()
    assert is_run or not (examples(page, "sh") or examples(page, "python"))
    for block in blocks(page):
        is_users_file = block.remark.endswith("settings.toml")  # `test_ssh` loads it.
        if block.language not in ("text", "mermaid") and not is_users_file:
            CHECKS[block.language](block.text)


def check_sh(text):
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    for line in re.findall(r"(?m)^sudo gramway (.*)", text):
        build_parser().parse_args(shlex.split(line, comments=True))


def check_toml(text):
    shutil.copy(TOP / "etc/site.rvf", ".")
    Path("archive.py").touch()
    slurm = "" if "[services." in text else '[services.jobmanager-slurm]\nadapter = "slurm"\n'
    shared = "shared = true\n" if "\npool = " in text else ""
    Path("gramway.toml").write_text(shared + text + slurm)
    settings_file.load(Path())


def check_rvf(text):
    assert read_rules([(Path("it.rvf"), text)])


CHECKS = {
    "sh": check_sh,
    "toml": check_toml,
    "rvf": check_rvf,
    "rsl": parse_request,
    "xml": parse_request,
    "json": json.loads,
    "sparql": prepareQuery,
    "python": lambda text: compile(text, "example", "exec"),
}
