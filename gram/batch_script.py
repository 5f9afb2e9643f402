"""The attributes of a request that runs a user's batch script, such as one with `#SBATCH` lines.

The client turns the script's directives into attributes. An option that has no attribute is listed
in `scheduler_options`. This module checks that such an option cannot disturb the tracking of the
job, and that its value cannot become a further option.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gram.attributes import Attributes, plain_texts
from rsl.errors import is_plain_text, quoted
from rsl.tree import Sequence

BATCH_SYSTEMS = {"slurm": "Slurm", "pbs": "PBS", "lsf": "LSF", "gridengine": "Grid Engine"}
NO_SYSTEM = "none"  # The program is to run as it is, although it has directives.
MAX_OPTIONS = 200

# The long options of sbatch(1), by whether they need a value.
_WITH_VALUE = """
    account acctg-freq array batch bb bbf begin chdir cluster-constraint clusters comment constraint
    container container-id core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline
    delay-boot dependency distribution error exclude export export-file extra extra-node-info gid
    gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input
    job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu
    mem-per-gpu mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu
    ntasks-per-node ntasks-per-socket open-mode output partition power prefer priority profile qos
    reservation segment signal sockets-per-node switches tasks-per-node thread-spec threads-per-core
    time time-min tmp tres-bind tres-per-task uid wait-all-nodes wckey wrap
"""
_WITHOUT_VALUE = """
    contiguous exclusive get-user-env help hold ignore-pbs nice no-kill no-requeue oom-kill-step
    overcommit oversubscribe parsable propagate quiet reboot requeue spread-job stepmgr test-only
    usage use-min-nodes verbose version wait
"""
SLURM_WITH_VALUE, SLURM_WITHOUT_VALUE = _WITH_VALUE.split(), _WITHOUT_VALUE.split()
# These bear on how gramway starts and tracks a job, so they are never passed on.
_SLURM_RESERVED = """
    array chdir error export export-file gid help hold input job-name no-requeue output parsable
    quiet requeue test-only uid usage verbose version wait wrap
"""

# The options of the other schedulers that may be passed on: those with a value, and those without.
# Some take lists, so each of their items is an option of its own, such as `-l place`.
OTHER_OPTIONS = {
    "pbs": ("-a -c -P -R -l -W -T", "-n"),
    "lsf": (
        "-R -M -m -n -G -g -gpu -app -sla -b -t -w -We -C -D -F -S -v -p -T -Lp -E -Ep -ext -wa "
        "-wt -nnodes -csm -alloc_flags -L",
        "-x -ul -ti -hl",
    ),
    "gridengine": (
        "-l -A -a -ac -q -dl -js -R -binding -ckpt -c -hold_jid -masterq -jc",
        "-notify -soft -hard",
    ),
}
_LISTS = {"pbs": ("-l", "-W"), "gridengine": ("-l", "-ac")}
_RESERVED_ITEMS = (
    *("-W block", "-W stagein", "-W stageout", "-W sandbox", "-W interactive"),
    "-ac gramway",
)


class SchedulerOption(NamedTuple):
    """An option that goes to the scheduler as it is, such as `--exclusive`, `-x` or `-l place`."""

    name: str
    value: str | None = None

    @property
    def words(self) -> list[str]:
        flag, _, item = self.name.partition(" ")
        if self.value is None:
            return self.name.split()
        if flag.startswith("--"):
            return [f"{flag}={self.value}"]
        return [flag, f"{item}={self.value}" if item else self.value]


class BatchScriptTerms(NamedTuple):
    """What a request says about its batch script, apart from the resources."""

    system: str
    options: tuple[SchedulerOption, ...]
    stdout: str | None  # This and the next are patterns; see `gram.script_outputs`.
    stderr: str | None  # None sends stderr to the file of stdout.
    appends: bool


def read_batch_script_terms(attributes: Attributes) -> BatchScriptTerms | None:
    """Return the terms of the request's batch script, if it has one. Raises `GramError`."""
    system = attributes.choice("batch_system", *BATCH_SYSTEMS, NO_SYSTEM)
    if not system or system == NO_SYSTEM:
        for name in ("scheduler_options", "batch_stdout", "batch_stderr", "batch_append"):
            if name in attributes:
                attributes.refuse(name, "is for a batch script; add batch_system, or remove it")
        return None
    stdout, stderr = map(attributes.text, ("batch_stdout", "batch_stderr"))
    for name, pattern in [("batch_stdout", stdout), ("batch_stderr", stderr)]:
        if pattern and not is_plain_text(pattern):
            attributes.refuse(name, "has a control character; remove it")
    options = tuple(_options_in(attributes, system))
    stderr = None if stderr == stdout else stderr
    return BatchScriptTerms(system, options, stdout, stderr, attributes.flag("batch_append"))


def _options_in(attributes: Attributes, system: str) -> Iterator[SchedulerOption]:
    name = "scheduler_options"
    if len(values := attributes.values(name)) > MAX_OPTIONS:
        attributes.refuse(name, f"has more than {MAX_OPTIONS} options; use fewer")
    for value in values:
        texts = plain_texts(value.values if isinstance(value, Sequence) else (value,))
        if not texts or len(texts) > 2:
            attributes.refuse(
                name, f"takes options, as in ({name}=(--exclusive)(--hint memory_bound))"
            )
        option = SchedulerOption(*texts)
        if problem := problem_with(option, system):
            attributes.refuse(name, f"cannot hold {quoted(option.name)}, which {problem}")
        yield option


def problem_with(option: SchedulerOption, system: str) -> str:
    """Return why an option cannot be passed on, in words that follow its name, or else ""."""
    if not is_plain_text(option.value or ""):
        return "has a control character in its value; remove that"
    return _slurm_problem(option) if system == "slurm" else _other_problem(option, system)


def _slurm_problem(option: SchedulerOption) -> str:
    if not re.fullmatch(r"--[a-z][a-z0-9_-]{,63}", option.name):
        return "is not a long option of sbatch; write it in full"
    name, known = option.name[2:], (*SLURM_WITH_VALUE, *SLURM_WITHOUT_VALUE)
    if name in _SLURM_RESERVED.split():
        return "would disturb how gramway tracks the job; remove it"
    if name not in known and any(other.startswith(name) for other in known):
        return "is an abbreviation; write it in full"
    return "needs a value; add one" if name in SLURM_WITH_VALUE and not option.value else ""


def _other_problem(option: SchedulerOption, system: str) -> str:
    with_value, without_value = map(str.split, OTHER_OPTIONS[system])
    flag, _, item = option.name.partition(" ")
    if flag not in (*with_value, *without_value) or option.name in _RESERVED_ITEMS:
        return (
            f"is not among the options that gramway can pass to {BATCH_SYSTEMS[system]}; remove it"
        )
    if flag in _LISTS.get(system, ()):
        is_one_item = re.fullmatch(r"\w[\w.-]*", item, re.ASCII) and not re.search(
            r"[,\s]", option.value or ""
        )
        return "" if is_one_item else "must be one NAME=VALUE, with no comma or space; split it"
    if item or (option.value is None) != (flag in without_value):
        return "has the wrong number of values; correct it"
    return "has a value that starts with -; correct it" if (option.value or "")[:1] == "-" else ""
