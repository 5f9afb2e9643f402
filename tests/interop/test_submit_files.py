"""HTCondor's submit files, with `condor_submit`, Slurm and Java."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from clients.condor.commands import split_arguments
from support.fakes import executable
from support.harness import Harness
from support.processes import eventually
from support.submit_files import START, fields_of_order, orders, run_file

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


def fields_of_ad(ad):
    def new_syntax(name):
        return split_arguments('"' + ad.get(name, "").replace('"', '""') + '"')

    def number(name):
        return int(ad[name]) if ad.get(name, "").lstrip("-").isdigit() else 0

    paths = (os.path.join(ad["Iwd"], ad[name]) for name in ("In", "Out", "Err"))
    return {
        "arguments": ad["Args"].split() if "Args" in ad else new_syntax("Arguments"),
        "environment": dict(pair.split("=", 1) for pair in new_syntax("Environment")),
        "files": [None if path == os.devnull else path for path in paths],
        "inputs": [
            Path(ad["Iwd"], name) for name in ad.get("TransferInput", "").split(",") if name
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
    """Return each job's whole ad. In HTCondor's output, later ads hold only their differences."""
    Path("job.sub").write_text(text)
    command = ["condor_submit", "-dry-run", "ads", "job.sub"]
    subprocess.run(command, env=lab.condor.environment, check=True, capture_output=True)
    first, *rest = (
        {
            name: re.sub(r'^"|"$', "", value).replace('\\"', '"')
            for name, value in re.findall(r"(?m)^(\w+)=(.*)", ad)
        }
        for ad in Path("ads").read_text().split("\n\n")
        if ad.strip()
    )
    return [first, *(first | ad for ad in rest)]


@pytest.mark.parametrize("text", LIKE_CONDOR, ids=lambda text: text[:30])
def test_files_expand_as_condor_submit_expands_them(lab, monkeypatch, text):
    monkeypatch.setenv("PATH", lab.condor.environment["PATH"])
    Path("rows").write_text("a b c\nd,e\n")
    for name in ("run.0/in", "run.1/in", "run.0/b.x.dat", "run.1/a.dat"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    expected = list(map(fields_of_ad, dry_run(lab, f"{START}{text}\n")))
    assert list(map(fields_of_order, orders(START + text))) == expected


@pytest.mark.timeout(400)
def test_a_job_has_the_variables_that_htcondor_gives_it(lab, site):
    text = "executable = job.sh\nshould_transfer_files = YES\ntransfer_output_files = variables\n"
    text += 'environment = "MKL_NUM_THREADS=7"\nlog = log\nqueue\n'
    condor_folder = Path(lab.ada.pw_dir, "variables")
    for folder in (condor_folder, Path()):
        folder.mkdir(exist_ok=True)
        (folder / "job.sub").write_text(text)
        executable(folder / "job.sh", 'env | sed "s|$PWD|HERE|" >"$_CONDOR_SCRATCH_DIR/variables"')
    subprocess.run(["chown", "-R", lab.ada.pw_name, condor_folder], check=True)
    ids = {"user": lab.ada.pw_uid, "group": lab.ada.pw_gid, "env": lab.condor.environment}
    subprocess.run(["condor_submit", "job.sub"], cwd=condor_folder, check=True, **ids)
    site.gramway("run", "-f", "job.sub", check=True)
    lab.condor.run("condor_wait", "-wait", "300", condor_folder / "log")
    expected, actual = (
        {*(folder / "variables").read_text().splitlines()} for folder in (condor_folder, Path())
    )
    lacking = {line.partition("=")[0] for line in expected - actual}
    about_htcondor_or_gpus = r"_CONDOR_(?!SCRATCH|JOB_IWD)|_CHIRP|BATCH_SYSTEM|.*DEVICE"
    assert [name for name in lacking if not re.match(about_htcondor_or_gpus, name)] == []
    assert {"TMPDIR=HERE", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=7"} <= actual


@pytest.mark.timeout(400)
def test_a_parameter_sweep_is_spread_over_slurm_and_fork(lab):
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
        places = Counter(path.read_text() for path in Path().glob("run.*/where"))
        assert places == {"slurm\n": 113, "\n": 37}  # in proportion to their 12 and 4 CPUs
        eventually(lambda: not list(fork.home.glob("gram_scratch_*")))
        printed = lab.condor.run("condor_wait", "-wait", "5", "-num", "150", os.path.abspath("log"))
        assert "jobs (150) done" in printed
    fork.check_log()


def test_a_job_in_the_java_universe_runs(site):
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
