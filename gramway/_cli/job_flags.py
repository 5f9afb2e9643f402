"""The flags of `run` and `submit` that describe a job, and the parsers of their values."""

import os
import re
from argparse import REMAINDER, ArgumentTypeError

from gramway._cli.flags import EXPLAIN, INDEX, JSON, flag, number_flag, repeatable, switch


def _minutes(text: str) -> str:
    """Parse a time as minutes. `10:00` is refused, since it could mean minutes or hours."""
    text = text.strip().lower()
    with_days = re.fullmatch(r"(\d{1,4})-(\d{1,2})(?::(\d\d))?(?::(\d\d))?", text, re.ASCII)
    if clock := with_days or re.fullmatch(r"()(\d{1,5}):(\d\d):(\d\d)", text, re.ASCII):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return f"{(days * 24 + hours) * 60 + minutes + seconds / 60:f}"
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhd]?)(?:(?<=m)in)?", text, re.ASCII)):
        raise ArgumentTypeError("write minutes, or as in 90s, 30m, 2h, 1d, 1:30:00 or 1-12:00:00")
    return f"{float(match[1]) * {'s': 1 / 60, 'h': 60, 'd': 1440}.get(match[2], 1):f}"


def _megabytes(text: str) -> str:
    form = r"(\d{1,8}(?:\.\d+)?) ?(?:([mgt])i?b?)?"
    if not (match := re.fullmatch(form, text.strip().lower(), re.ASCII)):
        raise ArgumentTypeError("write megabytes, or as in 500M or 2G")
    return str(max(1, round(float(match[1]) * 1024 ** "mgt".index(match[2] or "m"))))


def _host_megabytes(text: str) -> str:
    if text.strip() == "0":
        raise ArgumentTypeError("0 means all of a node only in a #SBATCH line; give an amount")
    return _megabytes(text)


def _gpus(text: str) -> tuple[str, str]:
    """Parse `[TYPE:]N` as a type, which may be empty, and a number."""
    if not (match := re.fullmatch(r"(?:([^:\s]+):)?(\d{1,6})", text.strip(), re.ASCII)):
        raise ArgumentTypeError("write a number, or a type and a number, as in a100:2")
    return match[1] or "", match[2]


def _count(text: str) -> str:
    """Keep a number as text, so that 0 counts as given."""
    if not re.fullmatch(r"\d{1,9}", text.strip(), re.ASCII):
        raise ArgumentTypeError("write a whole number")
    return text.strip()


def _directory(text: str) -> str:
    if variable := re.search(r"\$\{?[A-Za-z_]\w*\}?", text):
        raise ArgumentTypeError(f"{variable[0]} is not expanded at the site; write the path itself")
    return text


#: The flags that the user's settings may give for each job at a site.
JOB_FLAGS = (
    number_flag("-n --count --ntasks N", "the number of processes (default: 1)"),
    number_flag("-c --cpus --cpus-per-task N", "the number of CPUs for each process"),
    number_flag("-N --hosts --nodes N", "the number of hosts for the processes"),
    switch("--mpi", "start the processes with the site's MPI launcher"),
    flag("--mem MEMORY", "the memory on each host: megabytes, or as 16G", type=_host_megabytes),
    flag(
        "--memory MEMORY", "the memory limit of each process: megabytes, or as 2G", type=_megabytes
    ),
    flag("--gpus GPUS", "the GPUs on each host: a number, or as a100:2", type=_gpus),
    flag(
        "-t --time TIME",
        "the wall time limit: minutes, or as 90s, 2h, 1d, H:MM:SS or D-HH:MM:SS",
        type=_minutes,
    ),
    flag("-q -p --queue --partition QUEUE", "the scheduler's queue or partition"),
    flag("-A --project --account PROJECT", "the project or account to charge"),
    flag("--qos QOS", "the quality of service, on Slurm"),
    flag("--constraint FEATURES", "the features that the hosts must have, on Slurm"),
    flag("-J --name --job-name NAME", "the job's name, which commands accept in place of its id"),
    flag(
        "--container IMAGE",
        "run in a container: docker://NAME, or a .sif file or a folder; one with a relative path "
        "is local, and is sent",
    ),
    flag("--retries N", "start the job again if it fails, up to N times", type=_count),
    flag(
        "--checkpoint-code N",
        "if the program exits with N, save its files as a checkpoint, and start it again from them",
        type=_count,
    ),
    repeatable(
        "--checkpoint-file FILE",
        "a file or folder of the checkpoint; may be repeated (default: the job's whole directory)",
    ),
    flag(
        "--signal SIGNAL@SECONDS",
        "send the program a signal some seconds before its time limit, as in USR1@60",
    ),
    number_flag(
        "--max-attempts N",
        "the most attempts, each of which may save many checkpoints (default: 100)",
    ),
    repeatable("--module NAME", "load an environment module before the program; may be repeated"),
    repeatable("--setup COMMAND", "run a shell command before the program; may be repeated"),
    repeatable(
        "-e --env NAME[=VALUE]",
        "set an environment variable; without VALUE, copy the local one; may be repeated",
    ),
    flag(
        "--dir DIR",
        "the folder to run in, which is created if it is missing "
        "(default: your home at the site, or a new folder with --in, --out or a batch script)",
        type=_directory,
    ),
    repeatable(
        "--in FILE",
        "send a file, folder, pattern or URL to the job before it starts; may be repeated",
        dest="inputs",
    ),
    repeatable(
        "--exclude PATTERN", "leave matching files out of the folders of --in; may be repeated"
    ),
    repeatable(
        "--out FILE[=URL]",
        "fetch a file, folder or pattern when the job has ended, or send it to URL; "
        "may be repeated",
    ),
    flag(
        "--storage-token FILE",
        "give the job the token in FILE, for staging by HTTPS and as $BEARER_TOKEN_FILE",
        type=lambda name: os.path.abspath(os.path.expanduser(name)),
    ),
    repeatable(
        "--storage-host HOST",
        "show the storage token to this server when staging; may be repeated "
        "(default: the servers in the token's audience)",
    ),
    flag("-x RSL", "add RSL relations, such as '(requeue=yes)'", dest="relations", default=""),
)

REQUEST_FLAGS = (
    JSON,
    flag(
        "-f FILE",
        "read the job from FILE: a batch script, RSL, GT4 XML or an HTCondor submit file; "
        "- is standard input",
    ),
    INDEX,
    EXPLAIN,
    switch("--dry-run", "check the job at its site, but do not run it"),
    *JOB_FLAGS,
    flag(
        "--array INDICES",
        "run a task for each index, as in 0-99, 1,5,7 or 0-99:2; with %%N after them, at most N at "
        "once; {} in the arguments, --in and --out stands for the index",
    ),
    flag(
        "--each FILE", "run a task for each line of FILE, for which {} stands; - is standard input"
    ),
    number_flag("--pack N", "run N tasks of an array in each scheduler job, one after another"),
    repeatable("--after JOB", "start only when this job has succeeded; may be repeated"),
    switch("--ignore-directives", "run a batch script as a plain program, without its directives"),
    flag("--app NAME", "run one of the site's applications instead of PROGRAM"),
    flag(
        "PROGRAM",
        "the program's name or path at the site, and its arguments; "
        "a path that starts with ./ or ../ is a local file, which is sent, as is a batch script",
        dest="command",
        nargs=REMAINDER,
    ),
)
