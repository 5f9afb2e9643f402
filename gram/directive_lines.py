"""The search for a scheduler's directives, such as `#SBATCH` lines, in the text of a script."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

DASHES = (
    "\u2010\u2011\u2013\u2014\u2212"  # Web pages and word processors put these in place of `-`.
)
PREFIXES = {"slurm": "#SBATCH", "pbs": "#PBS", "lsf": "#BSUB", "gridengine": "#$"}
#: A file whose name ends like this is a script for that scheduler, even if it has no directives.
SUFFIXES = {
    ".sbatch": "slurm",
    ".slurm": "slurm",
    ".pbs": "pbs",
    ".lsf": "lsf",
    ".sge": "gridengine",
}

_SYSTEMS = {prefix: system for system, prefix in PREFIXES.items()}
# A malformed line is a directive too, so that it gets an error. But `#$` also starts many comments.
_DIRECTIVE = (
    rf"(?i)(\s*)((?:#SBATCH|#PBS|#BSUB)(?=\s)|(?:#SBATCH|#PBS|#BSUB|#\$)(?=\s*[-{DASHES}]))\s*(.*)"
)


class DirectiveLine(NamedTuple):
    system: str
    text: str  # what follows the prefix
    offset: int  # the position of the line in the script
    why_ignored: str  # why the scheduler would take the line for a comment, or ""


def directive_lines(script: str) -> Iterator[DirectiveLine]:
    """Yield each line that looks like a directive. Only Grid Engine reads past a command."""
    offset, is_past_head = 0, False
    for line in script.split("\n"):
        if "#" in line and (match := re.fullmatch(_DIRECTIVE, line.rstrip())):
            indent, prefix, text = match.groups()
            system = _SYSTEMS[prefix.upper()]
            reasons = {
                "comes after the first command": is_past_head and system != "gridengine",
                "does not start in the first column": indent and system != "pbs",
                "is not in capital letters": prefix != prefix.upper(),
            }
            why = next((reason for reason, applies in reasons.items() if applies), "")
            if text.partition("#")[0].strip(f"-={DASHES} \t"):  # A row of dashes is a decoration.
                yield DirectiveLine(system, text, offset, why)
        is_past_head |= bool(line.strip()) and not line.lstrip().startswith("#")
        offset += len(line) + 1


def system_named_by(path: str) -> str:
    """Return the scheduler that the ending of a file's name stands for, or ""."""
    return SUFFIXES.get(os.path.splitext(path)[1].lower(), "")


def systems_in(script: str) -> list[str]:
    """Return the schedulers for which a script has directives, in the order of `PREFIXES`."""
    found = {line.system for line in directive_lines(script) if not line.why_ignored}
    return [system for system in PREFIXES if system in found]
