"""The readers of batch scripts, and what the adapters make of the result."""

import re
from shlex import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.errors import Unsupported
from clients.batch_scripts.reader import read_script
from gram.attributes import Attributes
from gram.errors import GramError
from gram.request_text import parse_request
from gram.resources import read_resources
from gram.script_outputs import as_file_pattern, as_shell_word, result_name
from rsl.printer import unparse
from rsl.source import SourceText
from support.fakes import Replay


def translate(lines, warnings=None, service=""):
    source = SourceText("job.sh", f"#!/bin/sh\n{lines}\ntrue\n")
    request = read_script(
        source, (warnings if warnings is not None else []).append, service
    ).request
    return "".join(f"({unparse(item)})" for item in request.operands[1:-1]).replace('"', "")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("#SBATCH -t 90", "(max_wall_time=90)"),
        ("#SBATCH -t 1:30", "(max_wall_time=1.5)"),
        ("#SBATCH -t 2-3", "(max_wall_time=3060)"),
        ("#SBATCH --time=UNLIMITED", "(scheduler_options=(--time UNLIMITED))"),
        ("#SBATCH --ntasks=2 # -n 3\n#SBATCH -Hn4", "(count=4)(hold_state=start)"),
        ("#SBATCH --cpus-per-t 4 --mem-per-cpu=1g", "(max_memory=4096)"),
        ("#SBATCH --mem=1500K", "(host_memory=2)"),
        (
            "#SBATCH --gres=gpu:a100:2,nvme:9",
            "(gpus=2)(gpu_type=a100)(scheduler_options=(--gres nvme:9))",
        ),
        ("#SBATCH --gres=gpu", "(gpus=1)"),
        ("#SBATCH --gpus-per-node=1g.5gb:3", "(gpus=3)(gpu_type=1g.5gb)"),
        ("#SBATCH -G 2", "(gpus=2)"),
        ("#SBATCH -N 2 -G 2", "(scheduler_options=(--gpus 2))"),
        ("#SBATCH -q long -C 'a&b'", "(qos=long)(constraint=a&b)"),
        ("#SBATCH --export=NONE", "(login_environment=no)"),
        ("#SBATCH --chdir=/work -D /scratch", "(directory=/scratch)"),
        ("#SBATCH --mail-user=a@b.org", "(email_on_abort=no)"),
        ("#SBATCH --brand-new value", "(scheduler_options=(--brand-new value))"),
        (
            "#PBS -l select=2:ncpus=8:mpiprocs=4:mem=16gb,walltime=1:00:00",
            "(count=8)(count_per_host=4)(cpus=2)(host_memory=16384)(max_wall_time=60)",
        ),
        ("#PBS -lmem=4gb -l nodes=2:ppn=3", "(host_count=2)(count=6)(host_memory=2048)"),
        (
            "#PBS -l select=1:ncpus=2:model=rome",
            "(scheduler_options=(-l select 1:ncpus=2:model=rome))",
        ),
        ("#PBS -j oe -o host:logs/ -N a", "(batch_stdout=logs/%x.o%j)(name=a)"),
        ("#PBS -W group_list=g -m ae", "(scheduler_options=(-W group_list g))(email_on_abort=yes)"),
        ("#BSUB -n 8 -R 'span[ptile=4]' -W 1:30", "(count=8)(count_per_host=4)(max_wall_time=90)"),
        ("#BSUB -oo run.%J -x", "(batch_stdout=run.%j)(scheduler_options=(-x))"),
        ("#SBATCH\xa0-n\xa04", "(count=4)"),
        (
            "#SBATCH --mail-type=begin\n#SBATCH --mail-type=end",
            "(email_on_execution=yes)(email_on_termination=yes)",
        ),
        ("#PBS -l pmem=8gb,nodes=1:big -n", "(-n) (-l nodes 1:big) (-l pmem 8gb)"),
        ("#BSUB -n4 -oo a -e b", "(count=4)(batch_stdout=a)(batch_stderr=b)(batch_append=yes)"),
        ("#$ -q a -q b -soft -q c", "(queue=a,b)(scheduler_options=(-soft) (-q c))"),
        ("#$ -m b -m a", "(email_on_abort=yes)(email_on_execution=yes)"),
        ("#$ -l h_vmem=1000m -ac allow=EF", "(max_memory=954)(scheduler_options=(-ac allow EF))"),
        ("#BSUB -M 4000", "(scheduler_options=(-M 4000))"),
        ("#$ -pe mpi 8 -l h_vmem=2G", "(parallel_environment=mpi)(count=8)(max_memory=2048)"),
        ("true\n#$ -j y -o $HOME/$JOB_ID.log", "(batch_stdout=~/%j.log)"),
    ],
)
def test_directives_become_attributes(lines, expected):
    assert expected in translate(lines)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        *((line, "use gramway run") for line in ["#SBATCH -W", "#PBS -W block=true", "#BSUB -K"]),
        ("#SBATCH --wrap=id", "would disturb"),
        ("#SBATCH --me=1", "ambiguous"),
        ("#SBATCH --time = 5", "is not an option of sbatch"),
        ("#SBATCH cpus-per-task=32", "is not an option of sbatch"),
        *((f"{prefix} \N{EN DASH}N 4", "typographic dash") for prefix in ["#SBATCH", "#$"]),
        ("#PBS -v A='1,2'", "if a value has a comma"),
        ("#SBATCH --nodes", "needs a value"),
        ("#SBATCH --mem=lots", "give a size"),
        ("#SBATCH -J 'open", "unclosed quote"),
        ("#SBATCH -D sub", "relative path"),
        ("#SBATCH hetjob", "heterogeneous"),
        ("#PBS -I", "not among the options"),
        ("#$ -pe mpi 4-8", "give a whole number"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_line(lines, message):
    with pytest.raises(GramError, match=message) as caught:
        translate(f"# a comment\n{lines}")
    assert caught.value.offset == len("#!/bin/sh\n# a comment\n")


@pytest.mark.parametrize(
    ("lines", "warning"),
    [
        ("set -e\n#SBATCH -n 9", "job.sh:4:1: this #SBATCH line has no effect"),
        (" #SBATCH -n 9", "does not start in the first column"),
        ("#sbatch -n 9", "is not in capital letters"),
        ("#PBS -l ncpus=9", "the script is taken to be for Slurm"),
        ("#SBATCH --quiet", "--quiet is left out"),
    ],
)
def test_no_directive_is_dropped_silently(lines, warning):
    assert "9" not in translate(f"#SBATCH -n 2\n{lines}", warnings := [])
    assert [warning in text for text in warnings] == [True]


def test_the_site_s_scheduler_chooses_between_two_kinds_of_directive():
    assert "(batch_system=pbs)(cpus=9)" in translate("#SBATCH -n 2\n#PBS -l ncpus=9", service="pbs")


@given(st.sampled_from(["#SBATCH", "#PBS", "#BSUB", "#$"]), st.data())
def test_any_directive_gives_a_request_or_a_plain_error(prefix, data):
    flags = "-l -n -t -o -W -R -pe -j -v -M -m -N -c --mem --gres --export -d -S".split()  # noqa: SIM905
    words = st.sampled_from(flags) | st.text("0123456789:=,-%abgm[]'", max_size=8)
    line = " ".join(data.draw(st.lists(words, max_size=5)))
    try:
        translate(f"{prefix} -N 1 {line}")
    except GramError as error:
        assert error.offset is not None  # noqa: PT017 - either outcome is allowed


@pytest.mark.parametrize(
    ("system", "option"),
    [
        ("slurm", "(--wait)"),
        ("slurm", "(--wra id)"),
        ("slurm", "(--nodelist)"),
        ("slurm", '("--hint=a --wait")'),
        ("slurm", "(-w n1)"),
        ("pbs", '("-l place" "free,walltime=99")'),
        ("pbs", '("-l" "place=free")'),
        ("pbs", '("-W stagein" a@b:c)'),
        ("lsf", "(-x -K)"),
        ("lsf", "(-m -K)"),
        ("lsf", "(-m)"),
        ("gridengine", "(-sync y)"),
        ("gridengine", '("-ac gramway" other)'),
    ],
)
def test_a_site_refuses_an_option_that_could_become_another_or_disturb_it(system, option):
    request = parse_request(f"&(batch_system={system})(scheduler_options={option})")
    with pytest.raises(GramError, match="scheduler_options cannot hold"):
        read_resources(Attributes(request))


@pytest.mark.parametrize(
    ("adapter", "relations", "expected"),
    [
        ("slurm", "(cpus=8)(max_memory=800)", "--cpus-per-task=8 --mem-per-cpu=100M"),
        ("slurm", "(xcount=8)(job_type=single)", "--ntasks=1 --cpus-per-task=8"),
        ("slurm", "(xcount=4)(count=8)", "--ntasks=8 --nodes=2 --ntasks-per-node=4"),
        ("slurm", "(gpus=2)(gpu_type=a100)(host_memory=99)", "--mem=99M --gres=gpu:a100:2"),
        ("slurm", '(qos=long)(constraint="a|b")', "--qos=long --constraint=a|b"),
        (
            "openpbs",
            "(cpus=4)(host_memory=99)",
            "select=1:ncpus=4:mpiprocs=1:ompthreads=4:mem=99mb",
        ),
        ("torque", "(cpus=4)(host_memory=100)", "nodes=1:ppn=4 -l mem=100mb"),
        ("lsf", "(cpus=4)(host_memory=100)", "-n 4 -R span[hosts=1] rusage[mem=25MB/task]"),
        ("lsf", "(gpus=1)(gpu_type=V100)", "num=1:gmodel=V100"),
        (
            "openpbs",
            '(batch_system=pbs)(scheduler_options=("-l select" "2:x=1")(-P p))',
            "qsub -l select=2:x=1 -P p -S",
        ),
    ],
)
def test_the_words_of_cluster_users_become_each_scheduler_s_options(adapter, relations, expected):
    line = Replay(adapter).command_line(relations)
    assert (expected in line, line.count("select=") <= 1) == (True, True), line


@pytest.mark.parametrize(
    ("adapter", "relations"),
    [
        ("lsf", "(cpus=2)(count=2)"),
        ("torque", "(host_memory=100)(count=2)"),
        ("openpbs", "(qos=long)"),
        ("slurm", '(constraint="a --wait")'),
        ("slurm", "(batch_system=pbs)"),
        ("slurm", "(host_memory=9)(max_memory=9)"),
        ("openpbs", '(batch_system=pbs)(scheduler_options=("-l nodes" "1:big"))(host_memory=9)'),
    ],
)
def test_what_a_scheduler_cannot_honour_is_refused(adapter, relations):
    with pytest.raises(Unsupported):
        Replay(adapter).job(relations)


def test_a_script_s_chunks_may_share_a_host_but_its_nodes_may_not():
    def is_scattered(lines):
        relations = re.match(r"(\((batch_system|host_count|count\w*)=\w+\))*", translate(lines))[0]
        return "place=scatter" in Replay("openpbs").command_line(relations)

    assert (is_scattered("#PBS -l select=8"), is_scattered("#PBS -l nodes=8")) == (False, True)


def test_an_option_s_value_is_not_taken_for_a_cluster():
    slurm = Replay("slurm")
    words = [
        slurm.scheduler.adapter._shell_word_for_id(slurm.job(f"(batch_system=slurm)({it})"))
        for it in ['scheduler_options=(--comment "blast -M x")', "scheduler_options=(--clusters x)"]
    ]
    assert ["CLUSTER" in word for word in words] == [False, True]


def test_the_pattern_of_an_output_file_gives_its_name_here_and_there():
    assert [result_name(text) for text in ("logs/%x-%j.out", "/big/%u/a%%.txt")] == [
        "logs/*-*.out",
        "a%.txt",
    ]
    assert as_file_pattern("/big/%u/%5j[1].%N", {"u": "ada", "j": "42"}) == "/big/ada/00042[[]1].*"
    assert as_shell_word(quote("/it's/"), "$(a)%j", {"j": "$ID"}) == "'/it'\"'\"'s/''$(a)'$ID''"


def test_a_field_of_any_width_is_padded_to_at_most_ten_digits():
    pattern = f"%{'9' * 5000}j"
    assert as_file_pattern(pattern, {"j": "42"}) == "0000000042"
    assert "printf %010d $ID" in as_shell_word("", pattern, {"j": "$ID"})


def test_directives_that_are_too_long_together_are_refused():
    line = f"#SBATCH --comment={'a' * 40_000}\n"
    assert "(--comment aaa" in translate(line)
    with pytest.raises(GramError, match="longer than 64 KiB in all; shorten them") as caught:
        translate(line * 2)
    assert caught.value.offset == len(f"#!/bin/sh\n{line}")


def test_a_control_character_in_a_directive_is_escaped_in_messages():
    with pytest.raises(GramError, match=re.escape(r"-W a\x1b must be one NAME=VALUE")):
        translate("#PBS -W a\x1b")
