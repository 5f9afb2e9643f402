"""The reader of a batch script, which gives the request that runs it."""

import os
import shlex
from collections.abc import Callable
from typing import NamedTuple

from clients.batch_scripts import gridengine, lsf, pbs, slurm
from clients.batch_scripts.translation import Translation
from gram.batch_script import BATCH_SYSTEMS
from gram.directive_lines import (
    DASHES,
    PREFIXES,
    DirectiveLine,
    directive_lines,
    system_named_by,
    systems_in,
)
from gram.errors import Code, GramError
from rsl.source import SourceText
from rsl.tree import Boolean, assignment

MAX_SCRIPT_BYTES = 512 << 10
MAX_DIRECTIVE_BYTES = 64 << 10  # Reading them takes quadratic time.

_READERS = {"slurm": slurm.read, "pbs": pbs.read, "lsf": lsf.read, "gridengine": gridengine.read}


class BatchScript(NamedTuple):
    request: Boolean
    megabytes_per_cpu: int | None = None  # If a flag changes the CPUs, the memory changes too.


def read_script(
    source: SourceText,
    warn: Callable[[str], object],
    service: str = "",
    *,
    is_plain: bool = False,
    is_array: bool = False,
) -> BatchScript:
    """Return the request for a script. Raises `GramError`, with a position in the script.

    If the script has the directives of several schedulers, `service` may say which to read. With
    `is_plain`, none are read. With `is_array`, the caller makes the job an array.
    """
    name, text = os.path.basename(source.name).strip("<>"), source.text
    if len(text) > MAX_SCRIPT_BYTES or "\0" in text:
        message = f"a script must be text of at most {MAX_SCRIPT_BYTES >> 10} KiB"
        raise GramError(Code.TOO_LONG, f"{message}; send its data with --in", 0)
    systems = [""] if is_plain else systems_in(text) or [system_named_by(name)]
    system = next((system for system in systems if system in service), systems[0])
    lines = [] if is_plain else _lines_to_read(source, system, warn)
    result = Translation(system, lambda message, offset: warn(source.locate(message, offset)))
    if system:
        if system == "slurm" and not text.startswith("#!"):
            message = "a script for Slurm starts with its interpreter; add #!/bin/bash as line 1"
            raise GramError(Code.BAD_EXECUTABLE, message, 0)
        result.offset = lines[0].offset if lines else 0
        result.set("batch_system", system)
        _READERS[system]([(line.offset, _words_of(line)) for line in lines], result)
        result.offset = None
        result.set_default("name", name)
        result.finish_mail()
        result.finish_array(by_flag=is_array)
        if result.megabytes_per_cpu:
            result.set("max_memory", result.megabytes_per_cpu * int(result.get("cpus") or 1))
    if result.interpreter:
        text = f"#!{result.interpreter}\n" + (text.partition("\n")[2] if text[:2] == "#!" else text)
    program = assignment("executable", name), *result.relations(), assignment("script", text)
    return BatchScript(Boolean("&", program), result.megabytes_per_cpu)


def _lines_to_read(
    source: SourceText, system: str, warn: Callable[[str], object]
) -> list[DirectiveLine]:
    """Return the directives for a scheduler, and warn of each kind of line that is not read."""
    lines, unread, size = [], dict[str, int](), 0
    for line in directive_lines(source.text):
        if line.why_ignored:
            unread.setdefault(why_not_read(line), line.offset)
        elif line.system != system:
            problem = f"is not read, because the script is taken to be for {BATCH_SYSTEMS[system]}"
            unread.setdefault(f"this {PREFIXES[line.system]} line {problem}", line.offset)
        elif (size := size + len(line.text)) > MAX_DIRECTIVE_BYTES:
            message = f"the directives are longer than {MAX_DIRECTIVE_BYTES >> 10} KiB in all"
            raise GramError(Code.TOO_LONG, f"{message}; shorten them", line.offset)
        else:
            lines.append(line)
    for message, offset in unread.items():
        warn(source.locate(message, offset))
    return lines


def why_not_read(line: DirectiveLine) -> str:
    return (
        f"this {PREFIXES[line.system]} line has no effect, as in {BATCH_SYSTEMS[line.system]} "
        f"itself, because it {line.why_ignored}"
    )


def _words_of(line: DirectiveLine) -> list[str]:
    try:
        words = shlex.split(line.text.replace("\N{NO-BREAK SPACE}", " "), comments=True)
    except ValueError:
        message = "the line has an unclosed quote; close it"
        raise GramError(Code.BAD_RSL, message, line.offset) from None
    if any(word.lstrip("-").startswith(tuple(DASHES)) for word in words):
        message = "the line has a typographic dash; type - or -- in its place"
        raise GramError(Code.BAD_RSL, message, line.offset)
    return words
