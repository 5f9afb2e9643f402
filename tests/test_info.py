"""What sites say of themselves, and the index that lists them."""

import json
import os
import re
import socket
import subprocess
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

import gramway
from clients.broker.site_query import TIMEOUT_SECONDS
from clients.transport.index import MAX_SITES, read_index
from clusters import section, until
from fakes import Puppet, Replay
from gram.queues import Queue
from gram.states import State
from rsl.source import SourceText
from support import Pipe, eventually, refusal, run, sh


def services(site, *words, **options):
    (report,) = json.loads(site.gramway("info", "--json", *words, check=True, **options).stdout)
    return {each["name"]: each for each in report["services"]}


def test_fork_tells_its_slots_its_host_and_the_admin_s_facts(new_site):
    facts = '[facts]\nRegion = "eu"\nhas-java = true\nsoftware = ["a", "b"]\n'
    application = '[applications.echo]\nexecutable = "/bin/echo"\n'
    site = new_site("fork_slots = 1", sections=facts + application)
    gate = Pipe("gate")
    running = site.submit(sh("read _ <gate"))
    until(running, State.ACTIVE)
    until(site.submit(sh("true")), State.PENDING)
    fork = services(site)["jobmanager"]
    (queue,) = fork["queues"]
    assert (queue["total_slots"], queue["free_slots"], queue["waiting_jobs"]) == (1, 0, 1)
    assert (queue["arch"], queue["opsys"]) == (os.uname().machine, "linux")
    assert queue["cpus"] == len(os.sched_getaffinity(0))
    assert queue["memory"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert fork["facts"] == {"region": "eu", "has_java": True, "software": ["a", "b"]}
    assert ("min_memory" in fork["attributes"], "gpus" in fork["attributes"]) == (True, False)
    table = site.gramway("info").stdout.splitlines()
    assert table[1].split()[:6] == [site.address, "jobmanager", "-", "1", "0", "1"]
    assert f"{site.address}/jobmanager: applications: echo" in table
    gate.tell()


@pytest.mark.parametrize(
    ("kind", "figures"),
    [
        ("slurm", {"batch": (12, 3, 2000, None), "short": (12, 3, 2000, 10)}),
        ("slurm-over-ssh", {"batch": (12, 3, 2000, None), "short": (12, 3, 2000, 10)}),
        ("condor", {"": (4, 1, 1000, None)}),
        ("gridengine", {"all.q": (4, 1, None, None)}),
    ],
)
def test_a_real_scheduler_gives_the_figures(lab, kind, figures):
    with lab.site(kind, info_seconds=0) as site:

        def queues():
            return {each["name"]: each for each in services(site, user="ada")["it"]["queues"]}

        running = site.job("sleep 100")
        later = site.job("true", "(start_time=2090-01-01T00:00Z)")
        until(running, State.ACTIVE)

        def usual():
            return next(each for each in queues().values() if each["is_default"])

        eventually(
            lambda: (q := usual())["total_slots"] - q["free_slots"] == q["waiting_jobs"] == 1
        )
        for name, queue in (found := queues()).items():
            slots, hosts, memory, minutes = figures[name]
            assert (queue["total_slots"], queue["hosts"]) == (slots, hosts)
            assert queue["memory"] == memory or (not memory and queue["memory"] > 100)
            assert queue["limits"].get("max_wall_time") == minutes
            assert (queue["arch"], queue["opsys"]) == (os.uname().machine, "linux")
        assert found.keys() == figures.keys()
        running.cancel(), later.cancel()


HOST = "Linux x86_64\n"
PBS_QUEUES = """Queue: work
    queue_type = Execution
    state_count = Transit:0 Queued:7 Held:1 Waiting:0 Running:2 Exiting:0 Beg
\tun:0
    resources_max.walltime = 48:00:00
    resources_max.ncpus = 24
    enabled = True

Queue: shut
    enabled = False
"""
OPENPBS_NODES = """n1
     state = free
     resources_available.mem = 8388608kb
     resources_available.ncpus = 16
     resources_assigned.ncpus = 5

n2
     state = state-unknown,down
     resources_available.ncpus = 16
"""
TORQUE_NODES = """n1
     state = free
     np = 16
     jobs = 0-2,6/71.head, 7/72.head
     status = opsys=linux,physmem=8388608kb,ncpus=16

n2
     state = down,offline
     np = 16
"""
LSF = [
    "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES\n"
    "n1 X86_64 Intel 60.0 16 8G 4G Yes (mg)\n",
    "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV\n"
    "n1 ok - 16 5 5 0 0 0\nn2 unavail - 16 0 0 0 0 0\n",
    "\nQUEUE: work\n  -- For most.  This is the default queue.\n\nDEFAULT LIMITS:\n RUNLIMIT\n"
    " 60.0 min\n\nMAXIMUM LIMITS:\n RUNLIMIT\n 2880.0 min of n1\n\nQUEUE: shut\n",
    "QUEUE_NAME PRIO STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SUSP\n"
    "work 30 Open:Active - - - - 12 7 5 0\nshut 30 Closed:Inact - - - - 0 0 0 0\n",
]


@pytest.mark.parametrize(
    ("adapter", "replies"),
    [
        ("openpbs", [OPENPBS_NODES, "Server: head\n    default_queue = work\n", PBS_QUEUES]),
        ("torque", [TORQUE_NODES, "Server: head\n    default_queue = work\n", PBS_QUEUES]),
        ("lsf", LSF),
    ],
)
def test_schedulers_that_cannot_run_here(adapter, replies):
    figures = {"total_slots": 16, "free_slots": 11, "waiting_jobs": 7, "hosts": 1, "memory": 8192}
    figures |= {"max_wall_time": 2880, "max_count": None if adapter == "lsf" else 24}
    assert Replay(adapter, *replies, HOST).scheduler.queues() == [
        Queue(name="work", is_default=True, arch="x86_64", opsys="linux", **figures)
    ]


def test_a_script_is_asked_once_in_a_while_and_its_faults_are_told(new_site):
    kept, live = Puppet(Path("kept")), Puppet(Path("live"))
    sections = section("kept", adapter=str(kept.path), ceilings={"count": 3})
    site = new_site(sections=sections + section("live", adapter=str(live.path), info_seconds=0))
    for each in (kept, live):
        each.on("describe", "echo name=q total_slots=8 max_count=5; echo name=r Arch=AMD64")
    first, second = services(site)["kept"]["queues"]
    assert (first["total_slots"], first["limits"], second["arch"]) == (8, {"count": 3}, "x86_64")
    live.on("describe", "echo total_slot=8")
    found = services(site)["live"]
    assert 'did you mean "total_slots"' in found["trouble"]
    assert found["queues"][0]["total_slots"] == 8
    assert (len(kept.calls("describe")), len(live.calls("describe"))) == (1, 2)
    gate = Pipe("gate")
    live.on("describe", f"read _ <{gate.path}")
    assert services(site)["live"]["queues"][0]["total_slots"] == 8
    gate.tell()


def test_only_users_are_told(new_site):
    site = new_site()
    site.settings.grid_mapfile.write_text("")
    done = site.gramway("info")
    assert (done.returncode, done.stdout) == (7, "")


@pytest.mark.parametrize("text", ["count = 3", "memory = 'much'", "x = {}", '"a b" = 1'])
def test_a_bad_fact_is_named_with_its_line(tmp_path, text):
    run("gramway", "init", "site", "--port", "0")
    file = Path("site/gramway.toml")
    file.write_text(whole := f"{file.read_text()}[facts]\n{text}\n")
    assert f"gramway.toml:{whole.count(chr(10))}: " in run("gramway", "serve", "site").stderr


def test_ldif_is_valid_glue_2(new_site):
    if not Path(schema := "/etc/ldap/schema/GLUE20.schema").exists():
        pytest.skip("needs glue-schema and slapd")
    puppet = Puppet(Path("puppet"))
    puppet.on("describe", "echo 'name=a,b+c memory=9 total_slots=8 free_slots=3 max_wall_time=2'")
    more = '[applications.echo]\nexecutable = "/bin/echo"\n[facts]\ntown = "Zürich"\n'
    site = new_site(sections=section("it", adapter=str(puppet.path)) + more)
    ldif = site.gramway("info", "--ldif").stdout
    Path("db").mkdir()
    Path("slapd.conf").write_text(
        f"include /etc/ldap/schema/core.schema\ninclude {schema}\n"
        'database ldif\nsuffix "o=glue"\ndirectory db\n'
    )
    top = "dn: o=glue\nobjectClass: organization\no: glue\n\n"
    top += "dn: GLUE2GroupID=resource,o=glue\nobjectClass: GLUE2Group\nGLUE2GroupID: resource\n\n"
    add = ["/usr/sbin/slapadd", "-f", "slapd.conf", "-o", "value-check=yes"]
    subprocess.run(add, input=top + ldif, text=True, check=True)
    query = "(&(GLUE2ComputingShareUsedSlots=5)(GLUE2ComputingShareMaxWallTime=120))"
    found = subprocess.check_output(["/usr/sbin/slapcat", "-f", "slapd.conf", "-a", query])
    assert b"GLUE2ComputingShareMappingQueue: a,b+c\n" in found


def test_a_short_name_works_wherever_a_contact_does(site, monkeypatch):
    Path("index").write_text(f"# ours\nHome {site.address}  # the one\n")
    env = {"GRAMWAY_INDEX": "index", "GRAMWAY_SITE": ""}
    for command in [
        ["globus-job-run", "home", "/bin/echo", "hi"],
        ["globusrun", "-o", "-r", "HOME/jobmanager-fork", "&(executable=/bin/echo)(arguments=hi)"],
        [
            "globusrun",
            "-o",
            "+(&(resourceManagerContact=home)(executable=/bin/echo)(arguments=hi))",
        ],
        ["gramway", "run", "-r", "home", "/bin/echo", "hi"],
    ]:
        assert site.command(*command, env=env).stdout == "hi\n", command
    assert site.gramway("jobs", "-r", "home", env=env).returncode == 0
    for name, value in (site.environment() | env).items():
        monkeypatch.setenv(name, value)
    with gramway.connect("home") as client:
        assert "jobmanager" in client.services


def test_an_index_at_a_url_and_sites_that_are_down(site):
    silent = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
    lines = (f"down{n} localhost:{each.getsockname()[1]}\n" for n, each in enumerate(silent))
    Path("index").write_text("".join(lines) + f"up {site.address}\n")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url, start = f"http://127.0.0.1:{web.server_port}", time.monotonic()
        done = site.gramway("info", "--index", f"{url}/index")
        assert time.monotonic() - start < len(silent) * TIMEOUT_SECONDS  # so not one by one
        missing = site.gramway("info", "--index", f"{url}/none")
        web.shutdown()
    assert (done.returncode, done.stdout.splitlines()[1].split()[0]) == (0, "up")
    assert done.stderr.count("timed out after 5 s") == len(silent)
    assert f"cannot fetch {url}/none" in missing.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a x\n\nA y", "index:3: a is listed twice"),
        ("site.example.org", 'index:1: "site.example.org" lists no site'),
        ("a x:99999", "index:1: .* is not a contact"),
        ("# none", "index lists no site"),
        ("".join(f"s{n} x\n" for n in range(MAX_SITES + 1)), "at most 1000 sites"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_index(text, words):

    assert re.search(words, refusal(read_index, SourceText("index", text))[1])
