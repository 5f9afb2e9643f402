"""The description of one task of an array, and the checks that keep the tasks apart."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from gram.arrays import (
    MAX_TASK_TRANSFERS,
    TOO_MANY_TRANSFERS,
    Array,
    fill,
    fill_url,
    has_placeholder,
    task_folder,
    with_braces,
)
from gram.attributes import Attributes
from gram.description import JobDescription
from gram.file_attributes import StageIn, StageOut
from gram.job_rules import RULES
from gram.locations import Location, Url
from gram.script_outputs import result_name
from rsl.errors import quoted

_Transfer = TypeVar("_Transfer", StageIn, StageOut)

_NOT_FOR_ARRAYS = (
    *("interactive", "file_sync_out", "barrier", "subjob", "pbs_stdout", "pbs_stderr"),
    *("checkpoint_exit_code", *RULES),
)
_LEADS_OUT = re.compile(r"(?m)^/.*|^(?:.*/)?\.\.(?:/.*)?$")


def is_for_each_task(transfer: StageIn | StageOut) -> bool:
    return _varies(transfer.source) or _varies(transfer.destination)


def _varies(location: Location) -> bool:
    text = with_braces(location.target) if isinstance(location, Url) else str(location)
    return has_placeholder(text)


def describe_task(job: JobDescription, index: int) -> JobDescription:
    """Return the directory and the files of one task. Its `stage_in` has only its own inputs."""
    assert job.array
    text = job.array.input_of(index)
    directory = job.directory / task_folder(index) if job.is_fresh else job.directory

    def path_in_task(path: Path) -> Path:
        if path.is_relative_to(job.directory):
            return directory / fill(str(path.relative_to(job.directory)), text)
        return Path(fill(str(path), text))

    def in_task(location: Location) -> Any:
        if isinstance(location, Url):
            return replace(location, target=fill_url(location.target, text))
        return path_in_task(location) if isinstance(location, Path) else location

    def transfer_of_task(pair: _Transfer) -> _Transfer:
        return replace(pair, source=in_task(pair.source), destination=in_task(pair.destination))

    return replace(
        job,
        directory=directory,
        stage_in=tuple(map(transfer_of_task, filter(is_for_each_task, job.stage_in))),
        stage_out=tuple(map(transfer_of_task, job.stage_out)),
        results={name: path_in_task(path) for name, path in job.results.items()},
    )


def check_array(attributes: Attributes, job: JobDescription) -> None:
    """Refuse an array whose tasks could not be kept apart, or that asks for the impossible."""
    assert job.array
    for name in (name for name in _NOT_FOR_ARRAYS if name in attributes):
        attributes.refuse(name, "cannot be used in an array; remove it")
    for name, locations in [
        ("directory", (job.directory,)),
        ("executable", (job.executable,)),
        ("stdout", job.stdout),
        ("stderr", job.stderr),
        ("file_stage_in_shared", tuple(pair.source for pair in job.stage_in_shared)),
    ]:
        if any(map(_varies, locations)):
            attributes.refuse(name, "is the same for all tasks, so it cannot hold {}; remove that")
    if not isinstance(job.stdin, Path) and _varies(job.stdin):
        attributes.refuse("stdin", "cannot be a URL with {}; stage the file in, and name its path")
    own_inputs = list(filter(is_for_each_task, job.stage_in))
    if len(job.array) * max(len(own_inputs), len(job.stage_out)) > MAX_TASK_TRANSFERS:
        attributes.refuse("array", TOO_MANY_TRANSFERS)
    _check_distinct(attributes, job, own_inputs)
    paths = [*(pair.destination for pair in own_inputs), *job.outputs]
    paths += [pair.destination for pair in job.stage_out]
    if any(map(_varies, [*job.outputs, *([] if job.is_fresh else paths)])):
        _check_lines_differ(attributes, job.array)
    if any(map(_varies, paths)) and (line := _LEADS_OUT.search("\n".join(job.array.lines))):
        problem = f"has the line {quoted(line[0])}, which would lead out of a task's directory"
        attributes.refuse("each", f"{problem}; for files to send or fetch, use paths below it")


def _check_lines_differ(attributes: Attributes, array: Array) -> None:
    if array.lines and len(set(array.lines)) < len(array.lines):
        line = quoted(Counter(array.lines).most_common(1)[0][0])
        problem = f"has the line {line} more than once, so two tasks' files would have one name"
        attributes.refuse("each", f"{problem}; remove the repeat, or name the files without {{}}")


def _check_distinct(attributes: Attributes, job: JobDescription, inputs: list[StageIn]) -> None:
    """Refuse a file that several tasks would write."""

    def check(name: str, location: Location, is_distinct: bool) -> None:
        in_own_folder = job.is_fresh and Path(os.path.normpath(str(location))).is_relative_to(
            job.directory
        )
        if not (is_distinct or in_own_folder or _varies(location)):
            problem = f"has {quoted(str(location))} for all tasks, which would overwrite it"
            attributes.refuse(name, f"{problem}; put {{}} in its name")

    for pair in inputs:
        check("file_stage_in", pair.destination, pair.into_folder and not pair.from_folder)
    script_outputs = set(map(result_name, job.resources.script_outputs))
    for name, path in job.results.items():
        check("results", path, name in script_outputs)
    for output in job.stage_out:
        check("file_stage_out", output.source, False)
        name = Path(str(output.source)).name
        check("file_stage_out", output.destination, output.into_folder and has_placeholder(name))
