"""Batch scripts get from gramway what they get from their scheduler's own submit command."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.laptops import HPC, User
from support.processes import eventually

pytestmark = pytest.mark.timeout(300)

DIRECTIVES = [
    "#SBATCH --time=5",
    "#SBATCH -N2 -n 6 -t 1-02:03 -J wide   # two nodes",
    "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node 2\n#SBATCH -c2 --mem=1G",
    "#SBATCH --cpus-per-task=3 --mem-per-cpu=200M --part=short --time=9:30",
    "#SBATCH -N 1-3 --ntasks-per-node=3 --exclusive",
    "#SBATCH -o out/%x.%j.txt -e err-%4j.txt --job-name=logs --open-mode=append",
    '#SBATCH --comment="two words; $(id)" --nice=7 -A physics --licenses=matlab:2',
    "#SBATCH --mail-type=END,FAIL,TIME_LIMIT_80 --mail-user=ada@localhost -t 0:10:00",
    "#SBATCH -w n2 -x n3 --mem=0 -O -n 8",
    "#SBATCH --ntasks=4 --distribution=cyclic --spread-job --tmp=0 --time-min=4 -t 4",
    "#SBATCH --export=ALL,COLOUR=green --requeue --signal=B:USR1@30 -t 3\n\n# note\n#SBATCH -n2",
    "#SBATCH -n 1 -n 3 --mincpus=2 --hint=nomultithread\necho first\n#SBATCH -n 12",
]
BODY = """
scontrol show job $SLURM_JOB_ID
env | sort | grep '^SLURM_\\|^COLOUR' | sed 's/^/variable:/'
echo tasks=$(srun echo | wc -l) folder=$PWD
module load greet && echo module=$(greet)
echo stderr=here >&2
"""
# These differ between any two jobs.
VARYING = re.compile(
    "JobId|Priority|(Run|Submit|Eligible|Accrue|Start|End)Time|LastSchedEval|Sid|Scheduler|"
    "variable:SLURM_(JOB_?ID|TASK_PID|JOB_(START|END)_TIME)"
)


@pytest.fixture(scope="module")
def user(node):
    with node.laptop(node.add_account()) as laptop:
        yield User(laptop)


def facts_in(folder, directory):
    """Return the names and values in a job's output files, which come first by their own name."""
    facts = {}
    for path in (path for path in Path(folder).rglob("*") if path.suffix in (".out", ".txt")):
        text = re.sub(
            r"(?<=[-.])\d+(?=\.(out|txt))", "ID", f"{path.relative_to(folder)}\n{path.read_text()}"
        )
        name, _, text = re.sub(directory, "FOLDER", text).partition("\n")
        text = text.replace("365-00:00:00", "UNLIMITED")  # The backfill scheduler sets that limit.
        pairs = re.findall(r"([\w:/]+)=((?:(?! [\w:/]+=).)*)", text)
        facts |= {(name, key): value.strip() for key, value in pairs if not VARYING.search(key)}
    return facts


@pytest.mark.parametrize("number", range(len(DIRECTIVES)))
def test_a_script_gets_the_same_job_as_under_sbatch(user, number):
    text = f"#!/bin/bash\n{DIRECTIVES[number]}\n{BODY}"
    Path("job.sh").write_text(text)
    folder = user.remote_home / f"plain{number}"
    login = f"mkdir -p {folder}/out; cd {folder}; cat >job.sh; sbatch job.sh"
    submitted = user.command("ssh", "hpc", f"bash -lc '{login}'", input=text)
    assert submitted.returncode == 0, submitted.stderr
    last_lines = lambda: "".join(p.read_text() for p in folder.rglob("*.[ot]*"))  # noqa: E731
    eventually(lambda: "stderr=here" in last_lines())
    user.output("wait", user.submit("job.sh"))

    theirs, ours = (
        facts_in(folder, str(folder)),
        facts_in(".", rf"{user.remote_home}/gramway-jobs/\d+"),
    )
    assert len(theirs) > 60
    differences = {key[1] for key in {*theirs, *ours} if theirs.get(key) != ours.get(key)}
    # gramway submits a script of its own, marks it, and does not let Slurm run a job twice unasked.
    expected = {"Command", "Comment", "Requeue"}
    if "--export" in text:  # gramway sets the exported variables itself.
        expected |= {"variable:SLURM_EXPORT_ENV", "variable:SLURM_GET_USER_ENV"}
    assert differences <= expected, [
        (key, theirs.get(key), ours.get(key)) for key in {*theirs, *ours} if key[1] in differences
    ]


def test_flags_beat_the_script_and_the_output_is_also_shown(user):
    Path("job.sh").write_text(
        "#!/bin/sh\r\n#SBATCH -c 1 --mem-per-cpu=100 -p batch\r\n"
        'echo $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_CPU $SLURM_JOB_PARTITION "$@"\r\n'
    )
    shown = user.output("run", "-r", HPC, "-c", "3", "-p", "short", "./job.sh", "an", "argument")
    assert shown == "3 100 short an argument"
    assert [path.read_text() for path in Path().glob("slurm-*.out")] == [f"{shown}\n"]


def test_a_warning_signal_reaches_only_the_script_s_own_shell(lab, user):
    Path("job.sh").write_text(
        "#!/bin/bash\n#SBATCH --signal=B:USR1@1 -t 9\n"
        "trap 'kill -0 $! && echo warned; kill $!; exit 0' USR1\n"
        "sleep 99 & echo $SLURM_JOB_ID; wait\n"
    )
    with user.spawn("run", "-r", HPC, "--no-stdin", "job.sh", stdout=subprocess.PIPE) as run:
        lab.far_slurm.run("scancel", "--batch", "--signal=USR1", run.stdout.readline().strip())
        assert (run.stdout.read(), run.wait()) == ("warned\n", 0)


def test_a_script_without_directives_is_known_by_its_name(user):
    Path("plain.sbatch").write_text('#!/bin/sh\necho "$SLURM_NTASKS $*" | tee made\n')
    done = user.gramway("run", "-r", HPC, "-n", "2", "plain.sbatch", "--in", "x")
    assert done.stdout == Path("made").read_text() == "2 --in x\n"
    assert "--in is passed to the script" in done.stderr


def test_the_library_submits_a_script_and_fetches_its_output(user):
    Path("job.sh").write_text(
        "#!/bin/sh\n#SBATCH -n 2 -p batch -o out\necho $SLURM_NTASKS $SLURM_JOB_PARTITION"
    )
    Path("bad.sh").write_text("#!/bin/sh\n#SBATCH --wait\n")
    program = f"""
import gramway
job = gramway.connect("{HPC}").submit(gramway.batch_script("job.sh"), queue="short")
job.wait()
print(*(path.name for path in job.fetch()))
for name in "bad.sh", "missing.sh":
    try:
        gramway.batch_script(name)
    except gramway.Error as error:
        print(str(error)[:10])
"""
    done = user.command(sys.executable, "-c", program)
    assert done.stdout == "out\nbad.sh:2:1\ncannot rea\n", done
    assert Path("out").read_text() == "2 short\n"


def test_a_shared_site_holds_its_ceilings_and_passes_only_the_options_that_it_allows(lab, node):
    def run(directives):
        script = f"#!/bin/bash\n#SBATCH {directives}\nmodule use {node.folder}/modules\n"
        script += "module load greet; greet $SLURM_JOB_NODELIST; srun echo task"
        return site.gramway("run", "-r", f"{site.address}/it", "-f", "-", input=script, user="ada")

    rules = {"ceilings": {"count": 4, "max_memory": 300}, "scheduler_options": ["--nodelist"]}
    with lab.site("slurm-over-ssh", **rules) as site:
        done = run("-w n2 -N 1 -n 2 -c 2 --mem 600")
        assert done.stdout == "hello n2\ntask\ntask\n", done
        assert "<stdin>:2:1: cpus gives the job more CPUs" in run("-n 2 -c 3").stderr
        assert "at most 300 for each process" in run("--mem 1G").stderr
        assert "--exclusive, which it does not allow" in run("--exclusive").stderr
        assert "Invalid node name" in run('-w "n2 --exclusive"').stderr


def test_a_grid_engine_script_runs_in_its_submit_folder_and_is_refused_by_slurm(lab, user):
    Path("job.sh").write_text(
        "#$ -S /bin/bash\n#$ -N fit -cwd -l h_rt=0:5:0\n#$ -pe smp 2 -A grant\n"
        "echo $NSLOTS ${BASH_VERSION:+bash} $SGE_ACCOUNT\n"
        '[ "$PWD" = "$SGE_O_WORKDIR" ] && echo e >&2\n'
    )
    with lab.site("gridengine", scheduler_options=["-A"]) as site:
        done = site.gramway("run", "-r", f"{site.address}/it", "job.sh", user="ada")
    assert (done.returncode, done.stdout, done.stderr) == (0, "2 bash grant\n", "e\n")
    files = {path.name.rstrip("0123456789"): path.read_text() for path in Path().glob("fit.*")}
    assert files == {"fit.o": "2 bash grant\n", "fit.e": "e\n"}
    Path("job.sh").write_text("#$ -N fit\necho ran\n")
    assert "the script is for Grid Engine" in user.gramway("run", "-r", HPC, "job.sh").stderr
    assert user.output("run", "-r", HPC, "--ignore-directives", "job.sh") == "ran"
