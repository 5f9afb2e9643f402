"""The target for batch scripts, through to what a site makes of their requests."""

from collections.abc import Iterator
from contextlib import suppress

from bench.fuzz.rsl import read_as_site
from clients.batch_scripts.reader import read_script
from clients.jobs.requests import script_outputs, values_of
from gram.attributes import Attributes, plain_texts
from gram.batch_script import read_batch_script_terms
from gram.errors import GramError
from gram.script_outputs import as_file_pattern, as_shell_word, folder_of
from rsl.errors import RslError, is_plain_text
from rsl.source import SourceText

_DIRECTIVES = {
    "#SBATCH": """
        -J sim -p short -A lab -q long -C 'a&b' --reservation=r -i in.txt # a comment
        -N 2-2 -n8 --cpus-per-t 4 --ntasks-per-node=4 --mem-per-cpu=1.5g -t 1-02:03:04
        --mem=16G --tmp=500 --time=UNLIMITED --nice=-5 -Hk --requeue --quiet
        --array=1-9:2,20%3 -o logs/%x-%5A_%a.out -e /tmp/%u/%%j.err
        --gres=gpu:a100:2,nvme:9 -G 2 --gpus-per-node=1g.5gb:3 -L matlab:2,ansys@db
        --mail-type=BEGIN,TIME_LIMIT --mail-user=a@b.org --export=NONE,A=1,PATH
        -D $HOME/work --exclusive --hint memory_bound --brand-new value
    """,
    "#PBS": """
        -N sim -q short -A lab -M a@b.org -m abe -r n -p -5 -h -V -k oe
        -l select=2:ncpus=8:mpiprocs=4:ompthreads=2:ngpus=1:mem=16gb,walltime=1:00:00
        -lmem=4gb -l nodes=2:ppn=3:gpus=1 -l place=scatter -n
        -l procs=4,pmem=1gb,ncpus=2,ngpus=0 -v A=1,PATH -S /bin/bash@host -d ~/work
        -J 1-9:2 -W max_run_subjobs=2,group_list=g -o host:logs/ -e ${PBS_JOBID}.^array_index^ -j eo
    """,
    "#BSUB": """
        -J "sim[1-9:2]%3" -q short -P lab -U r -u a@b.org -B -N -H -rn -i in.txt
        -n4 -W 1:30 -M 4GB -R "span[ptile=2]" -gpu num=2 -sp 5 -x
        -oo run.%J.%I -e logs/ -cwd /work -env none -R "rusage[mem=4]" -R span[hosts=1]
        -m -1
    """,
    "#$": """
        -N sim -P lab -M a@b.org -m bes -cwd -V -h -r y -p -5 -ar 7 -S /bin/bash
        -pe mpi 8 -l h_rt=1:00:00,h_vmem=2G,mem_free=500m -q a -soft -q b -l gpu -hard
        -t 1-9:2 -tc 2 -o $HOME/$JOB_ID.$TASK_ID -e :logs/ -j y -wd /work
        -v A=1,PATH -ac allow=EF -sync n -b n -w e -notify -hold_jid 5
    """,
}


def fuzz(data: bytes) -> None:
    try:
        source = SourceText.of("job.sh", data)
    except RslError:
        return
    messages: list[str] = []
    try:
        request = read_script(source, messages.append, is_array=len(data) % 4 == 0).request
    except GramError as error:
        assert error.offset is not None and error.offset <= len(source.text)  # noqa: PT017, PT018
        messages.append(str(error))
        return
    finally:
        assert all(map(is_plain_text, messages)), messages
    (script,) = plain_texts(values_of(request, "script")) or [""]
    assert script.endswith(source.text.partition("\n")[2])  # Only the #! line may change.
    read_as_site(request)
    for pattern in script_outputs(request):
        assert not (folder_of(pattern) or "").startswith(("/", "../"))
        as_file_pattern(pattern, {"j": "1", "a": "2"})
        as_shell_word("./", pattern, {"j": "$ID", "a": "$TASK"})
    with suppress(GramError):
        if terms := read_batch_script_terms(Attributes(request)):
            for option in terms.options:  # No value may become a further option.
                assert [word for word in option.words if word[:1] == "-"] == option.words[:1]


def seeds() -> Iterator[bytes]:
    for prefix, text in _DIRECTIVES.items():
        lines = [f"{prefix} {line.strip()}\n" for line in text.strip().splitlines()]
        yield from (f"#!/bin/sh\n{head}true\n".encode() for head in [*lines, "".join(lines)])
