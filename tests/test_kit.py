"""What a site's admin can set and plug in."""

import os
from pathlib import Path

import pytest

from adapters.errors import Unavailable
from clients.jobs.handle import wait_for_end
from clusters import ETC, section, until, until_reason
from fakes import Puppet, Replay, executable
from gatekeeper.admin.site_folder import create
from gatekeeper.config import settings_file
from gatekeeper.errors import SiteError
from gatekeeper.launcher import permissions
from gram.states import Signal, State
from lab.ours import BIN
from support import KEPT, Pipe, output_of, q, refusal, run, sh

BACKGROUND = str(ETC / "adapters/background.sh")
RVF = """\
# Ours.
Attribute: cpu_model
Description: "Which nodes: \\"old\\" or
              new."
Values: Haswell Genoa
Default: Genoa

Attribute: badge
ValidWhen: GLOBUS_GRAM_JOB_SUBMIT
RequiredWhen: GLOBUS_GRAM_JOB_SUBMIT
Attribute: gpus
ValidWhen:

Attribute: directory
Default: $(HOME)/runs
"""
PYTHON_HEAD = "import time\nfrom gramway import *\nclass Ours(Adapter):\n"
ONE_CLAUSE = """\
import sys
from pathlib import Path
from gatekeeper.config import settings_file
from gramway._adapter_check import contract
from gramway._adapter_check import harness
with harness.start_harness(settings_file.load(Path.cwd()), "it", "", 30) as trial:
    print(contract._run_clause(getattr(contract, sys.argv[1]), trial))
"""


def settings(text):
    Path("gramway.toml").write_text(text)
    return settings_file.load(Path())


def show(rsl, service="it"):
    return run("gramway", "adapter", "show", ".", service, f"&(executable=/bin/true){rsl}")


@pytest.mark.parametrize(
    "text",
    [RVF, "\ufeff" + RVF.replace("\n", " \r\n"), RVF.replace("Attribute:", "\t ATTRIBUTE :\t")],
)
def test_added_attributes_defaults_and_ceilings_reach_the_directives(text):
    Path("ours.rvf").write_text(text)
    settings(
        section(
            "it",
            adapter="slurm",
            rvf="ours.rvf",
            directives=["--qos=grid", "--constraint={cpu_model}", "#SBATCH --wckey={project}"],
            defaults={"queue": "short", "maxWallTime": 5},
            ceilings={"max_wall_time": 60, "count": 8, "max_memory": 900},
        )
    )
    shown = show("(badge=7)").stdout
    assert "#SBATCH --qos=grid\n#SBATCH --constraint=Genoa\nunset" in shown
    assert "--partition=short --time=5 --no-requeue" in shown
    assert f"cd -P {os.getcwd()}/runs " in shown
    shown = show("(badge=7)(CPUMODEL=haswell)(project=p1)(max_time=30)").stdout
    assert ("=Haswell\n#SBATCH --wckey=p1\n" in shown, "--time=30 " in shown) == (True, True)
    assert "--time=60 " in show("(badge=7)(max_wall_time=0)").stdout


@pytest.mark.parametrize(
    ("rsl", "code", "words"),
    [
        ("", 148, "needs the attribute badge"),
        ("(badge=1)(cpu_model=genao)", 134, 'did you mean "Genoa"?'),
        ("(badge=1)(cpu_modle=genoa)", 1, 'did you mean "cpu_model"?'),
        ("(badge=1)(gpus=1)", 134, "gpus is not allowed"),
        ("(badge=1)(max_time=61)", 13, "max_time is above the site's ceiling; give at most 60"),
        ("(badge=1)(count=9)", 51, "give at most 8"),
        ('(badge="1 --qos=vip")', 134, "use only letters"),
        ('(badge="1\n#SBATCH --qos=vip")', 134, "control character"),
    ],
)
def test_requests_that_the_sites_rules_refuse(rsl, code, words):
    Path("ours.rvf").write_text(RVF)
    rules = {"rvf": "ours.rvf", "ceilings": {"max_wall_time": 60, "count": 8}}
    settings(section("it", adapter="slurm", directives="--comment={badge}", **rules))
    done = show(rsl)
    assert (done.returncode, words in done.stderr) == (code, True), done.stderr


def test_a_directive_can_honour_what_the_adapter_does_not():
    settings(section("it", adapter="openpbs", directives=["-l scratch={min_disk}mb"]))
    assert "qsub -l scratch=50mb " in show("(min_disk=50)").stdout
    settings(section("it", adapter="openpbs", directives=["-l scratch={min_disk}mb,x={project}"]))
    assert "is not supported" in show("(min_disk=50)").stderr


def test_a_ceiling_of_memory_is_a_limit_but_never_a_reservation():
    settings(section("it", adapter="lsf", ceilings={"max_memory": 900}))
    assert "rusage[mem=100MB/task]' -M 900MB" in show("(min_memory=100)").stdout
    settings(section("it", adapter="slurm", ceilings={"min_memory": 900}))
    assert "max_memory is above" in show("(max_memory=901)").stderr


def test_a_ceiling_holds_for_a_later_change_of_priority(new_site):
    site = new_site(sections=section("it", adapter="fork", ceilings={"priority": 5}))
    job = site.submit(sh("true", "(hold_state=start)"), service="it")
    job.signal(Signal.PRIORITY, "5")
    assert "give at most 5" in refusal(job.signal, Signal.PRIORITY, "6")[1]


def test_stocks_own_rvf_files_are_read(stock_clients):
    files = sorted(map(str, Path("/usr/share/globus/globus_gram_job_manager").glob("*.rvf")))
    rules = settings(section("it", adapter="fork", rvf=files)).policies["it"].rules
    assert (rules["executable"].is_required, "mpi" in rules["jobtype"].choices) == (True, True)
    assert show("").returncode == 0


@pytest.mark.parametrize(
    ("lines", "rvf", "words"),
    [
        ('adapter = "slrum"', "", ':2: adapter cannot be "slrum"; did you mean "slurm"?'),
        ('adapter = "none.sh"', "", "none.sh, which is not a file"),
        ('adapter = "a.rvf"', "", "chmod +x"),
        ('adapter = "perl:a b"', "", "perl:fork"),
        ('adapter = "lsf"\noptions = { unit = "MB" }', "", ':3: unknown setting "unit"'),
        (
            'adapter = "lsf"\noptions = { limit_memory_per = "host" }',
            "",
            ":3: limit_memory_per takes",
        ),
        ('adapter = "lsf"\nepilogue = "if true"', "", ":3: epilogue is not valid sh"),
        ('adapter = "lsf"\nlauncher = "run {np}"', "", ":3: launcher can hold {count}"),
        (
            'adapter = "condor"\ndefaults = { queue = "a" }',
            "",
            ":3: the default of queue is not supported",
        ),
        ('adapter = "lsf"\ndefaults.count = 9\nceilings.count = 8', "", ":3: the default of count"),
        (f'adapter = "{BACKGROUND}"\ndirectives = ["-x"]', "", "write each directive in full"),
        ('adapter = "lsf"\npoll_seconds = 0', "", ":3: poll_seconds takes a number above 0"),
        (
            'adapter = "lsf"\ndirectives = ["-R {modle}"]',
            "",
            ":3: {modle} is not a known attribute",
        ),
        ('adapter = "lsf"\n[services.it.ssh]\nport = 22', "", ":3: ssh has no host"),
        ('adapter = "lsf"\n[services.it.defaults]\ncount = "x"', "", ":4: the default of count is"),
        ('adapter = "lsf"\n[services.it.defaults]\nqeue = "x"', "", 'did you mean "queue"?'),
        ('adapter = "lsf"\n[services.it.ceilings]\nqueue = 1', "", ':4: "queue" can have no ceil'),
        ('adapter = "lsf"\nrvf = "none.rvf"', "", "cannot read"),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nValeus: 1",
            'a.rvf:2: unknown key "Valeus"',
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            'Attribute: a\nDefault: "open\n',
            "a.rvf:2: cannot read",
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nDefault: $(NONE)",
            "a.rvf:2: the default",
        ),
        (
            'adapter = "lsf"\nrvf = "a.rvf"',
            "Attribute: a\nValidWhen: SUBMIT",
            "a.rvf:2: unknown occ",
        ),
        ('adapter = "lsf"\nrvf = "a.rvf"', "Values: 1", "a.rvf:1: Values belongs to no attribute"),
        ('adapter = "lsf"\nrvf = "a.rvf"', "Attribute: a\nValues: b\nDefault: c", "default of a"),
    ],
)
def test_bad_settings_of_a_service_are_named_with_their_line(lines, rvf, words):
    Path("a.rvf").write_text(rvf)
    with pytest.raises(SiteError) as raised:
        settings(f"[services.it]\n{lines}\n")
    assert words in str(raised.value)


def test_a_script_saved_for_windows_is_named():
    executable(Path("ours.sh"), "true").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    with pytest.raises(SiteError, match="dos2unix"):
        settings(section("it", adapter="ours.sh"))


@pytest.mark.parametrize("adapter", ["fork", BACKGROUND])
def test_prologue_and_epilogue(new_site, adapter):
    Path("ours.rvf").write_text("Attribute: module")
    log = q(Path("log").absolute())
    service = section(
        "it",
        adapter=adapter,
        rvf=str(Path("ours.rvf").absolute()),
        prologue='set -eu; cd /; [ "$RSL_MODULE" != none ] || { echo no such module >&2; false; }\n'
        'export PATH="/opt/$RSL_MODULE:$PATH"',
        epilogue=f'echo "$GRAMWAY_EXIT_CODE $RSL_MODULE" >{log}; exit 9',
    )
    site = new_site(sections=service)
    result = site.run(sh('echo "$PATH"; exit 3', '(module="$(it\'s)")'), service="it")
    assert (result.status.exit_code, result.out.split(":")[0]) == (3, "/opt/$(it's)")
    assert Path("log").read_text() == "3 $(it's)\n"
    assert "the epilogue failed" in site.log.read_text()
    failed = site.finish(sh("touch ran", "(module=none)"), service="it")
    assert "prologue failed (no such module)" in failed.reason
    assert not Path("ran").exists()


def test_commands_inherit_serves_environment_and_jobs_do_not(new_site, tmp_path, monkeypatch):
    puppet = Puppet(tmp_path / "puppet")
    puppet.on(
        "submit", 'echo "$OURS $MORE $OPTION_SIZE $RSL_QUEUE $RSL_MAX_WALL_TIME" >seen; echo 1'
    )
    monkeypatch.setenv("OURS", "inherited")
    more = {"command_environment": {"MORE": "named"}, "options": {"size": 3}}
    site = new_site(sections=section("it", adapter=str(puppet.path), **more))
    until_reason(site.submit(sh("true", "(queue=q)(max_time=9.5)"), service="it"), "waiting in")
    assert (puppet.folder / "seen").read_text() == "inherited named 3 q 10\n"
    assert "gpus is not supported by it" in site.finish(sh("true", "(gpus=1)"), service="it").reason
    puppet.on("honours", "echo gpus")
    until_reason(site.submit(sh("true", "(gpus=1)"), service="it"), "waiting in")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("    def submit_command(self, job): 1 / 0", "raised ZeroDivisionError"),
        ("    def submit_command(self, job): time.sleep(99)", "adapter timed out"),
        ("    def check(self, job):\n        while True: self.run('true')", "adapter timed out"),
        ("    def check(self, job): raise SystemExit", "raised SystemExit"),
        ("    def check(self, job): __import__('os').environ['ABSENT']", "raised KeyError"),
        ("    syntax error", "raised SyntaxError"),
    ],
)
def test_a_broken_class_delays_only_its_own_service(new_site, body, words):
    Path("ours.py").write_text(PYTHON_HEAD + body)
    service = section("it", adapter=str(Path("ours.py").absolute()), command_seconds=0.1)
    site = new_site("max_managers = 2", sections=service)
    jobs = [site.submit(sh("true"), service="it") for _ in range(3)]
    assert site.run(sh("echo fine")).out == "fine\n"
    until_reason(jobs[0], words)
    assert "ours.py" in site.log.read_text()


@pytest.mark.parametrize(
    ("code", "is_first_call"),
    [
        ("time.sleep(20)", True),
        ("type('Slow', (), {'__del__': lambda _: time.sleep(20)})(); time.sleep(20)", False),
    ],
    ids=["in its first call", "after a finalizer has swallowed the alarm"],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_poll_that_hangs_is_ended(tmp_path, monkeypatch, caplog, code, is_first_call):
    monkeypatch.setattr("adapters.scheduler._OWN_CODE_SECONDS", 2)
    (path := tmp_path / "ours.py").write_text(f"{PYTHON_HEAD}    def poll(self, ids): {code}")
    replay = Replay(f"python:{path}", command_seconds=0.1)
    if not is_first_call:
        assert replay.scheduler.adapter
    with pytest.raises(Unavailable, match="the service's adapter timed out"):
        replay.poll("1")
    assert "poll timed out" in caplog.text


def test_a_script_that_gives_no_id_fails_the_job_and_the_log_has_its_stderr(new_site, tmp_path):
    puppet = Puppet(tmp_path / "puppet")
    puppet.on("submit", "echo all is well; echo oops >&2")
    site = new_site(sections=section("it", adapter=str(puppet.path)))
    assert '"all is well" in place of a job\'s id' in site.finish(sh("true"), service="it").reason
    assert "oops" in site.log.read_text()


def test_an_adapter_from_an_entry_point(tmp_path):
    (tmp_path / "ours-1.dist-info").mkdir()
    (tmp_path / "ours-1.dist-info/METADATA").write_text("Name: ours\nVersion: 1\n")
    (tmp_path / "ours-1.dist-info/entry_points.txt").write_text(
        "[gramway.adapters]\nmine = ours:Ours"
    )
    body = "    def submit_command(self, job): return Command(['enqueue', job.tag])"
    (tmp_path / "ours.py").write_text(PYTHON_HEAD + body)
    Path("gramway.toml").write_text(section("it", adapter="mine"))
    words = ["gramway", "adapter", "show", ".", "it", "&(executable=a)"]
    env = {"PATH": str(BIN), "PYTHONPATH": "."}
    assert "enqueue gw-" in run(*words, env=env, check=True).stdout


def test_adapter_check_tells_an_author_what_is_wrong(tmp_path):
    def check(old, new):
        text = Path(BACKGROUND).read_text()
        assert old in text
        executable(tmp_path / "ours.sh", text.replace(old, new))
        settings(section("it", adapter="ours.sh", lag_seconds=1, command_seconds=2))
        done = run("gramway", "adapter", "check", ".", "it", "--patience", "9")
        assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "it breaks the contract.")
        return done.stdout

    assert "Exit with 64" in check("exit 64", "exit 0")
    assert "which gramway cannot parse" in check("poll) #", "poll) echo Welcome, friend #")
    assert "After 9 s the job is not DONE" in check("submit) #", "submit) exit 75 #")
    said = check("submit) #", "submit) echo no such class >&2; exit 3 #")
    assert "FAIL  A job runs" in said
    assert "refused it: no such class" in said


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("honours)", "find) echo 4711 ;;\nhonours)", "find gives the id 4711"),
        ("RSTART, RLENGTH", "RSTART, 10", "Is it truncated"),
    ],
)
def test_the_check_of_tags_names_a_wrong_find_and_a_cut_tag(tmp_path, old, new, words):
    executable(tmp_path / "ours.sh", Path(BACKGROUND).read_text().replace(old, new))
    settings(section("it", adapter="ours.sh", lag_seconds=1, poll_seconds=0.2))
    assert words in run(BIN / "python", "-c", ONE_CLAUSE, "identity", check=True).stdout


def test_the_loadleveler_example_on_replies_in_its_documented_forms(new_site, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    reply = 'llsubmit: The job "head.example.org.12" has been submitted.'
    executable(tools / "llsubmit", f"cat >{tmp_path}/sent; echo '{reply}'")
    executable(
        tools / "llq",
        f"echo $(cat {tmp_path}/queue)!$(sed -n 's/.*job_name = //p' {tmp_path}/sent)",
    )
    Path("queue").write_text("head.example.org.12.0!I\n")
    more = {"command_environment": {"PATH": f"{tools}:/usr/bin:/bin"}, "poll_seconds": 0.1}
    adapter = str(ETC / "adapters/loadleveler.sh")
    site = new_site(sections=section("it", adapter=adapter, launcher="poe", **more))
    job = site.submit(sh("true", "(queue=long)(count=4)(host_count=2)(max_time=10)"), service="it")
    assert until_reason(job, "waiting in").scheduler_id == "head.example.org.12.0"
    for line in ["class = long", "wall_clock_limit = 600", "node = 2", "total_tasks = 4"]:
        assert f"# @ {line}\n" in Path("sent").read_text()
    Path("queue").write_text("head.example.org.12.0!RM\n")
    assert wait_for_end(job).reason == "the scheduler ended it: its state is RM"


def test_a_perl_module_of_the_sites_own_gets_the_request(new_site, tmp_path, stock_clients):
    (folder := tmp_path / "Globus/GRAM/JobManager").mkdir(parents=True)
    (folder / "ours.pm").write_text(
        "use Globus::GRAM::JobManager; package Globus::GRAM::JobManager::ours;\n"
        "@ISA = ('Globus::GRAM::JobManager');\n"
        "sub submit { my $d = $_[0]{JobDescription};\n"
        "  $_[0]->respond({GT3_FAILURE_MESSAGE => join ' ', $d->queue, $d->max_wall_time,"
        " $d->cpu_model}); Globus::GRAM::Error::INVALID_QUEUE }\n1;\n"
    )
    Path("ours.rvf").write_text("Attribute: cpu_model")
    more = {"command_environment": {"PERL5LIB": str(tmp_path)}, "rvf": str(tmp_path / "ours.rvf")}
    site = new_site(
        sections=section("it", adapter="perl:ours", **more) + section("no", adapter="perl:no")
    )
    status = site.finish(sh("true", "(queue=q)(max_time=10)(cpumodel=old)"), service="it")
    assert status.reason == "the scheduler refused it: q 10 old"
    until_reason(site.submit(sh("true"), service="no"), "the Perl module no died")


def test_a_job_waits_if_its_service_is_given_to_another_scheduler(new_site):
    site, pipe = (
        new_site(sections=section("it", adapter=BACKGROUND, poll_seconds=0.1)),
        Pipe("pipe"),
    )
    job = site.submit(sh("read _ <pipe; echo end", KEPT), service="it")
    until(job, State.ACTIVE)
    text = (file := site.folder / "gramway.toml").read_text()
    for adapter in ("fork", BACKGROUND):
        site.stop()
        file.write_text(text.replace(BACKGROUND, adapter))
        site.start()
        if adapter == "fork":
            until_reason(job, "no longer leads to script")
            pipe.tell()
    assert (wait_for_end(job).exit_code, output_of(job)) == (0, "end\n")


def test_a_missing_mpi_launcher_is_named(new_site):
    site = new_site(sections=section("it", adapter="fork", mpi_launcher="no-mpiexec"))
    assert "set mpi_launcher" in site.finish(sh("true", "(job_type=mpi)"), service="it").reason


def test_a_shared_site_refuses_an_adapter_that_others_can_write(lab, monkeypatch):
    site = lab.site("fork")
    script = executable(site.work / "ours.sh", "true")
    (site.folder / "gramway.toml").write_text(
        "shared = true\n" + section("it", adapter=str(script))
    )
    with pytest.raises(SiteError, match=f"chmod go-w {site.work}"):
        permissions.check_shared(settings_file.load(site.folder))
    monkeypatch.setenv("SLURM_CONF", "/opt/slurm.conf")
    create(lab.folder / "new", 0, ["slurm"], shared=True)
    service = settings_file.load(lab.folder / "new").services["jobmanager-slurm"]
    assert service.command_environment == {"SLURM_CONF": "/opt/slurm.conf"}
