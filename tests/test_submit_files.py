"""HTCondor's submit files, against `condor_submit` and on real sites."""

import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from clients.condor.commands import split_arguments
from clients.condor.statements import SubmitContext, read_statements
from clients.condor.submit_file import orders_of
from clients.jobs.file_grants import named_files
from fakes import executable
from gram.locations import decode_path
from rsl.printer import unparse
from rsl.source import SourceText
from rsl.tree import Literal, relations, walk
from support import Harness, eventually, refusal

START = "executable = /bin/echo\n"
LIKE_CONDOR = [
    "arguments = one \\\"two\\\" 'three'\nenvironment = a=1;b=x y;c=\nqueue",
    'arguments = "a\'b c\'d \'\' ""q"" \'it\'\'s\'"\nenvironment = "a=\'x y\' b= c=""z"""\nqueue',
    "x = 1\nx = $(x) 2\ny = $(z) late\nz = zed\nArguments = $(X) $(y) $(no) $(no:else) $(DOLLAR)"
    "\nQueue",
    "e =\n+x = 3\narguments = $(e:d) $(a b) $(MY.x) $x $ENV(PATH) $ENV(NO) $ENV(NO:k)\nqueue",
    "arguments = a\\\n   b \\  \n c # kept\n\nqueue 1+1",
    "initialdir = run.$(Process)\ninput = in\noutput = o.$(Cluster).$(ProcId)\nerror = e\nqueue 2",
    "arguments = $(Step) $(Row) $(ItemIndex) $(JobId) $(Item)\nqueue 2 in (u, v w)",
    "arguments = $(a)\nqueue a in [1::2] (p q\nr,s\n)",
    "arguments = [$(a)][$(b)]\nqueue a,b from (\n one two three, four\n# no\n five,six\n)",
    "arguments = [$(a)][$(b)]\nn = 2\nqueue $(n) a b from rows",
    "arguments = $(f) $Fn(f) $Fx(f) $Fnx(f) $Fp(f) $Fd(f)\nqueue f matching files run.*/*.dat",
    "arguments = $(Item)\nqueue matching dirs run.*",
    "n = 2*3\nl = p, q\narguments = $INT(Process,%03d) $INT(n) $REAL(n) $CHOICE(Step,l) "
    "$CHOICE(Step,x,y) $SUBSTR(l,-1) $(d$(Step):k)\nd1 = nested\nqueue 2",
    "arguments = first\nqueue\narguments = second $(Process)\npriority = -3\nqueue 2\nqueue 0",
    "a = 1\nif defined b\narguments = b\nelif $(a)\nif false\nelse\narguments = c\nendif\n"
    "else\narguments = d\nendif\nqueue",
    "arguments = $(SUBMIT_FILE) $(YEAR) $(OPSYS) $(ARCH) $BASENAME(executable) $DIRNAME(executable)"
    "\nqueue",
    "arguments @=end\n a\n b\n@end\nqueue",
    "request_memory = 1.5G\nrequest_disk = 3 MB\nrequest_gpus = 1\npriority = 4\nqueue",
    "RequestMemory = 1K\nrequest_cpus = 1\ntransfer_input_files = rows , run.0/\nqueue",
]


def orders(text, notices=None, **options):
    setting = SubmitContext(folder=Path.cwd(), cluster=1, file="job.sub", before={}, after={})
    tell = (notices if notices is not None else []).append
    return list(orders_of(read_statements(SourceText("job.sub", text)), setting, tell, **options))


def as_ours(order):
    texts = {
        each.name: [node.text for node in walk(each) if isinstance(node, Literal)]
        for each in relations(order.wanted.request)
    }
    home, variables = order.outputs, texts.get("environment", [])
    return {
        "arguments": texts.get("arguments", []),
        "environment": {
            name: value
            for name, value in zip(variables[::2], variables[1::2], strict=True)
            if not re.fullmatch(r"[A-Z_]+", name)  # HTCondor adds those only as the job starts
        },
        "files": [
            decode_path(texts["stdin"][-1]) if "stdin" in texts else None,
            home.stdout,
            home.stderr,
        ],
        "inputs": [
            each.path
            for each in named_files(order.wanted.request)
            if each.attribute == "filestagein"
        ],
        "directory": home.directory,
        "numbers": [
            int(texts.get(name, [0])[0]) for name in ("minmemory", "disk", "gpus", "priority")
        ],
    }


def as_condor_s(ad):
    def new_syntax(name):
        return split_arguments('"' + ad.get(name, "").replace('"', '""') + '"')

    def number(name):
        return int(ad[name]) if ad.get(name, "").lstrip("-").isdigit() else 0

    paths = (os.path.join(ad["Iwd"], ad[name]) for name in ("In", "Out", "Err"))
    return {
        "arguments": ad["Args"].split() if "Args" in ad else new_syntax("Arguments"),
        "environment": dict(each.split("=", 1) for each in new_syntax("Environment")),
        "files": [None if each == os.devnull else each for each in paths],
        "inputs": [
            Path(ad["Iwd"], each) for each in ad.get("TransferInput", "").split(",") if each
        ],
        "directory": ad["Iwd"],
        "numbers": [
            number("RequestMemory"),
            number("RequestDisk") >> 10,
            number("RequestGPUs"),
            number("JobPrio"),
        ],
    }


def dry_run(lab, text):
    """Each job's ad after the first holds only what differs from that."""
    Path("job.sub").write_text(text)
    words = ["condor_submit", "-dry-run", "ads", "job.sub"]
    subprocess.run(words, env=lab.condor.environment, check=True, capture_output=True)
    first, *rest = (
        {
            name: re.sub(r'^"|"$', "", value).replace('\\"', '"')
            for name, value in re.findall(r"(?m)^(\w+)=(.*)", ad)
        }
        for ad in Path("ads").read_text().split("\n\n")
        if ad.strip()
    )
    return [first, *(first | each for each in rest)]


@pytest.mark.parametrize("text", LIKE_CONDOR, ids=lambda text: text[:30])
def test_files_expand_as_condor_submit_expands_them(lab, monkeypatch, text):
    monkeypatch.setenv("PATH", lab.condor.environment["PATH"])
    Path("rows").write_text("a b c\nd,e\n")
    for name in ("run.0/in", "run.1/in", "run.0/b.x.dat", "run.1/a.dat"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    expected = list(map(as_condor_s, dry_run(lab, f"{START}{text}\n")))
    assert list(map(as_ours, orders(START + text))) == expected


@pytest.mark.timeout(400)
def test_a_job_has_the_variables_that_htcondor_gives_it(lab, site):
    text = "executable = job.sh\nshould_transfer_files = YES\ntransfer_output_files = variables\n"
    text += 'environment = "MKL_NUM_THREADS=7"\nlog = log\nqueue\n'
    theirs = Path(lab.ada.pw_dir, "variables")
    for folder in (theirs, Path()):
        folder.mkdir(exist_ok=True)
        (folder / "job.sub").write_text(text)
        executable(folder / "job.sh", 'env | sed "s|$PWD|HERE|" >"$_CONDOR_SCRATCH_DIR/variables"')
    subprocess.run(["chown", "-R", lab.ada.pw_name, theirs], check=True)
    ids = {"user": lab.ada.pw_uid, "group": lab.ada.pw_gid, "env": lab.condor.environment}
    subprocess.run(["condor_submit", "job.sub"], cwd=theirs, check=True, **ids)
    site.gramway("run", "-f", "job.sub", check=True)
    lab.condor.run("condor_wait", "-wait", "300", theirs / "log")
    expected, found = (
        {*(each / "variables").read_text().splitlines()} for each in (theirs, Path())
    )
    lacking = {each.partition("=")[0] for each in expected - found}
    about_htcondor_or_gpus = r"_CONDOR_(?!SCRATCH|JOB_IWD)|_CHIRP|BATCH_SYSTEM|.*DEVICE"
    assert [name for name in lacking if not re.match(about_htcondor_or_gpus, name)] == []
    assert {"TMPDIR=HERE", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=7"} <= found


@pytest.mark.timeout(400)
def test_a_sweep_spreads_over_slurm_and_fork(lab):
    fork = Harness(lab.folder / "fork", sections="[facts]\ncpus = 4\n")
    with lab.site("slurm") as cluster, fork:
        fork.let_in_others(cluster.settings.trust_folder, cluster.ada.identity)
        Path("index").write_text(f"cluster {cluster.address}\nfork {fork.address}\n")
        executable(
            Path("work"), 'read n; echo "$((n * n)) $1"; echo "${SLURM_JOB_ID:+slurm}" >where'
        )
        for number in range(150):
            Path(f"run.{number}").mkdir()
            Path(f"run.{number}/in").write_text(f"{number}\n")
        Path("sweep.sub").write_text(
            "Executable = work\nArguments = $(Process)\nUniverse = vanilla\n"
            'Requirements = Memory >= 32 && OpSys == "LINUX"\nRank = Memory >= 64\n'
            "Image_Size = 28 Meg\nInput = in\nOutput = out\nLog = ../log\n"
            "Initialdir = run.$(Process)\nQueue 150\n"
        )
        options = {"user": "ada", "env": {"GRAMWAY_SITE": "", "GRAMWAY_INDEX": "index"}}
        sent = cluster.gramway("submit", "-f", "sweep.sub", **options)
        assert (sent.returncode, sent.stderr) == (0, ""), sent.stderr
        assert len(set(sent.stdout.split())) == 150
        assert not list(Path().glob("run.*/out"))
        waited = cluster.gramway("wait", *sent.stdout.split(), **options)
        assert (waited.returncode, waited.stderr) == (0, "")
        for number in range(150):
            assert Path(f"run.{number}/out").read_text() == f"{number * number} {number}\n"
        places = Counter(each.read_text() for each in Path().glob("run.*/where"))
        assert places == {"slurm\n": 113, "\n": 37}  # as their 12 CPUs are to 4
        eventually(lambda: not list(fork.home.glob("gram_scratch_*")))
        said = lab.condor.run("condor_wait", "-wait", "5", "-num", "150", os.path.abspath("log"))
        assert "jobs (150) done" in said
    fork.check_log()


def run_file(site, text, verb="run", **options):
    Path("job.sub").write_text(text)
    return site.gramway(verb, "-f", "job.sub", **options)


def script(code):
    executable(Path("job.sh"), code)
    return "executable = job.sh\n"


def test_what_is_new_or_changed_comes_home(site):
    for name in ("kept", "changed", "data/one", "loose/two"):
        Path("far", name).parent.mkdir(exist_ok=True, parents=True)
        Path("far", name).write_text("old\n")
    Path("home").mkdir()
    text = script(
        "cat kept data/one two >new; echo new >changed; mkdir sub; echo out; echo err >&2; exit 3"
    )
    inputs = ",".join(f"../far/{name}" for name in ("kept", "changed", "data", "loose/"))
    text += (
        f"initialdir = home\ntransfer_input_files = {inputs}\noutput = both\nerror = both\nqueue"
    )
    assert run_file(site, text).returncode == 3
    found = {each.name: each.read_text() for each in Path("home").iterdir()}
    assert found == {"both": "out\nerr\n", "new": "old\n" * 3, "changed": "new\n"}


def test_listed_outputs_come_home_and_a_missing_one_loses_nothing(site):
    text = script(
        "mkdir -p a/b c/c; echo 1 >a/b/f; echo 2 >c/c/g; echo 3 >h; chmod +x h; touch other"
    )
    text += "transfer_output_files = a/b/f, c, a/, none, h\n"
    text += 'transfer_output_remaps = "h = h.$(Process)"\nqueue'
    job = run_file(site, text, "submit").stdout.strip()
    done = site.gramway("wait", job)
    assert (done.returncode, '"none"' in done.stderr) == (155, True)
    files = {str(each) for each in Path().rglob("*") if each.is_file()}
    assert files == {"job.sh", "job.sub", "f", "c/c/g", "b/f", "h.0"}
    assert os.access("h.0", os.X_OK)
    assert "other" in site.gramway("ls", job).stdout
    assert site.gramway("clean", job).returncode == site.gramway("wait", job).returncode == 0


def test_wait_all_fetches_jobs_that_have_ended_from_anywhere_and_once(new_site):
    site = new_site()
    text = script("echo $1") + "arguments = $(Cluster)\noutput = out.$(Cluster)\nqueue"
    jobs = [run_file(site, text, "submit").stdout.strip() for _ in range(2)]
    with site.connect() as client:
        assert [client.job(each).wait().exit_code for each in jobs] == [0, 0]
    assert site.gramway("wait", "--all", cwd="/").returncode == 0
    assert [Path(f"out.{n}").read_text() for n in (1, 2)] == ["1\n", "2\n"]
    Path("out.1").write_text("mine")
    assert site.gramway("wait", *jobs).returncode == 0
    assert Path("out.1").read_text() == "mine"


def test_a_site_cannot_write_through_a_link(site):
    Path("precious").write_text("mine")
    Path("home").mkdir()
    Path("home/link").symlink_to("../precious")
    done = run_file(site, script("echo theirs >link") + "initialdir = home\nqueue")
    assert (Path("precious").read_text(), "is a link here" in done.stderr) == ("mine", True)


def test_typographic_quotes_inside_straight_ones_are_text():
    (order,) = orders(f"{START}arguments = \"it\u2019s '\u201cso\u201d'\"\nqueue")
    assert as_ours(order)["arguments"] == ["it\u2019s", "\u201cso\u201d"]


def test_universes(site):
    ranks = script('echo "$GRAMWAY_RANK"') + "output = out\n"
    assert run_file(site, f"{ranks}universe = parallel\nmachine_count = 3\nqueue").returncode == 0
    assert sorted(Path("out").read_text().split()) == ["0", "1", "2"]
    numbers = "executable = /usr/bin/printenv\narguments = _CONDOR_PROCNO _CONDOR_NPROCS\n"
    run_file(site, f"{numbers}output = out\nuniverse = parallel\nmachine_count = 2\nqueue")
    assert sorted(Path("out").read_text().split()) == ["0", "1", "2", "2"]
    for lines in [
        f"universe = globus\nglobusscheduler = {site.address}",
        f"universe = grid\ngrid_resource = gt2 {site.address}/jobmanager-fork",
    ]:
        done = run_file(
            site,
            f"{ranks}{lines}\nglobus_rsl = (count=2)\nqueue",
            env={"GRAMWAY_SITE": "localhost:1"},
        )
        assert (done.stderr, sorted(Path("out").read_text().split())) == ("", ["0", "1"])
    shared = script("cat in >copy") + "should_transfer_files = NO\nuniverse = standard\nqueue"
    Path("in").write_text("here")
    assert "runs as vanilla" in run_file(site, shared).stderr
    assert Path("copy").read_text() == "here"
    (mpi,) = orders(f"{START}universe = MPI\nmachine_count = 4\nqueue")
    assert "(count=4)(job_type=mpi)" in unparse(mpi.wanted.request)


def test_the_java_universe(site):
    if not Path("/usr/bin/javac").exists():
        pytest.skip("needs a JDK")
    code = 'System.out.print(System.getProperty("a") + words[0]);'
    Path("Hi.java").write_text(
        f"class Hi {{ public static void main(String[] words) {{ {code} }} }}"
    )
    subprocess.run(["/usr/bin/javac", "Hi.java"], check=True)
    text = "universe = java\nexecutable = Hi.class\narguments = Hi 2\njava_vm_args = -Da=1\n"
    assert run_file(site, f"{text}output = out\nqueue").returncode == 0
    assert Path("out").read_text() == "12"


def test_requirements_and_rank_drive_the_broker(new_site):
    plain, good = new_site(), new_site(sections="[facts]\nhas_blast = true\nmips = 9\n")
    good.let_in(plain)
    Path("index").write_text(f"plain {plain.address}\ngood {good.address}\n")

    def ports(lines):
        done = run_file(
            plain,
            f"{START}{lines}\nqueue 6",
            "submit",
            env={"GRAMWAY_SITE": "", "GRAMWAY_INDEX": "index"},
        )
        return {int(each.split("/")[3]) for each in done.stdout.split()} or done.stderr

    assert (
        ports("rank = Mips")
        == ports("+Least = 5\nrequirements = HasBlast && Mips > MY.Least")
        == {good.settings.port}
    )
    assert ports("requirements = HasBlast =!= true") == {plain.settings.port}
    reasons = ports("requirements = !HasBlast")
    assert "plain/jobmanager: Requirements is undefined, where hasblast is undefined" in reasons
    assert "good/jobmanager: Requirements is false, where hasblast is true" in reasons
    assert (
        "Requirements is false"
        in run_file(plain, f'{START}requirements = Arch == "VAX"\nqueue').stderr
    )


def test_a_fault_in_any_job_submits_none(new_site):
    site = new_site()
    Path("in.0").touch()
    done = run_file(site, f"{START}input = in.$(Process)\nqueue 2", "submit")
    assert re.match(r"gramway: job.sub:2: input names .*/in.1, which cannot be read", done.stderr)
    assert json.loads(site.gramway("jobs", "--json").stdout) == []


def test_what_is_not_honoured_is_named(site):
    lines = "ouput = o\nstream_output = true\nstream_error = false\n+Flavour = 1\nkill_sig = 2\n"
    done = run_file(site, f"{START}{lines}notification = error\nbatch_name = b\nqueue 2")
    assert done.returncode == 0
    assert done.stderr.splitlines() == [
        "job.sub:3: stream_output is ignored",
        "job.sub:7: notification has no effect; add notify_user",
        'job.sub:2: ouput is ignored, and nothing refers to it; did you mean "output"?',
        "job.sub:5: +Flavour is ignored, and nothing refers to it",
        "job.sub:6: kill_sig is ignored, and nothing refers to it",
    ]
    done = run_file(site, f"{START}notification = error\nnotify_user = a@example.org\nqueue 2")
    assert f"{site.address}/jobmanager does not honour email_address\n" in done.stderr


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("max_retries = 3", ":2: max_retries is not supported; use a DAG"),
        ("universe = docker", ':2: universe cannot be "docker"'),
        ("universe = grid\ngrid_resource = arc x", ':3: grid_resource cannot be of the kind "arc"'),
        ("universe = mpi", "machine_count is needed"),
        ("output = o.$(NODE)", ":2: $(Node) is not supported"),
        ("arguments = $$(Arch)", ':2: "$$(Arch)" is not supported'),
        ('arguments = a "b"', ':2: arguments has an unescaped "'),
        ('arguments = "it\'s"', "not closed"),
        ("environment = A", 'has "A"; write NAME=VALUE'),
        ("request_memory = MemoryUsage * 2", "give a constant size"),
        ("requirements = Memory >", ":2: requirements is not a ClassAd expression"),
        ("initialdir = none", "is not a folder; create it"),
        ("output = none/out", "cannot be written here"),
        ("a = $(b)\nb = $(a)\narguments = $(a)", "refers to itself"),
        (
            "a0 = xx\n"
            + "".join(f"a{n + 1} = $(a{n})$(a{n})\n" for n in range(40))
            + "arguments = $(a40)",
            "over 1 MiB",
        ),
        ("a = xx\n" + "a = $(a)$(a)\n" * 40, "over 1 MiB"),
        ("arguments = " + "$(" * 5000 + ")" * 5000, "nest deeper"),
        ("queue 100001", "at most 100,000 jobs"),
        ("queue process in a b", "process is set automatically"),
        ("+SingularityImage = 1", "is not supported; start the container"),
        ("checkpoint_exit_code = 85", ":2: checkpoint_exit_code is not supported"),
        ('+PreCmd = "setup.sh"', ":2: +PreCmd is not supported; run that command"),
        ('MY.PostCmd = "tidy.sh"', ":2: +PostCmd is not supported"),
        ("periodic_hold = JobStatus == 2", "periodic_hold is not supported"),
        ("require_gpus = Capability > 8", "require_gpus is not supported"),
        ("environment=\u201cA=1 B=2\u201d", ":2: environment has the typographic quote \u201c"),
        ('arguments = "-m \u2018a b\u2019"', ":2: arguments has the typographic quote \u2018"),
        ("transfer_input_files = /etc/passwd, /usr/bin/passwd", "arrive under one name"),
        ("cron_month = 1", "cron_month is not supported"),
        ("queue many", '"many" is not a number of jobs'),
        ("queue a from (", ":2: this block is not closed"),
        ("queue a from ls |", "cannot come from a command"),
        ("include : other", "is not supported"),
        ("if true", "has no endif"),
        ("oops", ':2: "oops" is not a command'),
    ],
    ids=lambda text: text[:24],
)
def test_faults_name_their_line_and_cure(lines, words):
    assert words in refusal(orders, f"{START}{lines}\nqueue\n")[1]


def test_rsl_shows_each_job_and_needs_none_of_its_files(site):
    done = site.gramway("rsl", "-", input="executable = sim\narguments = $(Process)\nqueue 2")
    assert re.findall(r"\(arguments=(\d)\)", done.stdout) == ["0", "1"]
    assert "gramway submit -f" in site.command("globusrun", "-f", "-", input=f"{START}queue").stderr
    assert (
        "needs a queue statement"
        in site.gramway("submit", "-f", "-", input=f"{START}log = l").stderr
    )


def test_an_older_job_never_replaces_a_newer_one_s_output(new_site):
    site = new_site()
    text = script("echo $1; echo $1 >made") + "output = out\nlog = log\n"
    old, new = (
        run_file(site, f"{text}arguments = {word}\n{more}\nqueue", "submit").stdout.strip()
        for word, more in [("old", "transfer_output_files = made, none"), ("new", "hold = true")]
    )
    with site.connect() as client:
        client.job(old).wait()
        client.job(new).release()
    assert site.gramway("wait", new).returncode == 0
    done = site.gramway("wait", "--all")
    assert (done.returncode, "is saved as out.1.0" in done.stderr) == (155, True)
    assert [Path(name).read_text() for name in ("out", "made", "made.1.0")] == [
        "new\n",
        "new\n",
        "old\n",
    ]
    assert "saved as" not in site.gramway("wait", "--all").stderr
    assert Path("log").read_text().count("Job terminated") == 2


def test_what_run_could_not_write_comes_with_wait(site):
    text = (
        script("echo 1 >f")
        + 'transfer_output_files = $(unset)\ntransfer_output_remaps = "f=new/g"\nqueue'
    )
    job = re.search(r"https://\S+/", run_file(site, text).stderr)[0]
    Path("new").mkdir()
    assert (site.gramway("wait", job).returncode, Path("new/g").read_text()) == (0, "1\n")


def test_a_file_that_names_its_site_needs_no_other_and_takes_a_dry_run(site):
    Path("job.sub").write_text(
        f"{START}universe = grid\ngrid_resource = gt5 {site.address}\noutput = out\nqueue"
    )
    assert "dry run" in site.gramway("submit", "-x", "(dry_run=yes)", "-f", "job.sub").stderr
    assert site.gramway("run", "-f", "job.sub", env={"GRAMWAY_SITE": ""}).stderr == ""
    assert Path("out").read_text() == "\n"
