"""The shell code for one task of an array: its variables, its directory and its output files.

The code reads the task's index from `$gramway_task`, and the text for `{}` from `$gramway_input`.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote

from adapters import signals
from gram.arrays import PLACEHOLDER, around_placeholders, task_folder
from gram.script_outputs import as_shell_word
from gram.task_description import is_for_each_task
from jobmanager.workspace.disk import Disk, DiskEntry
from jobmanager.workspace.layout import Workspace

MAX_COPIED_BYTES = 16 << 20  # A task gets links to a larger input, and not a copy.

_INPUT, _DIRECTORY = '"$gramway_input"', '"$gramway_directory"'

# What each kind of batch script reads. A scheduler's own values are for its piece of the array.
_SCHEDULER_VARIABLES = {
    "slurm": "SLURM_ARRAY_TASK_ID={index} SLURM_ARRAY_TASK_MIN={first} SLURM_ARRAY_TASK_MAX={last} "
    "SLURM_ARRAY_TASK_STEP={step} SLURM_ARRAY_TASK_COUNT={count} "
    'SLURM_ARRAY_JOB_ID="${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}"',
    "pbs": "PBS_ARRAY_INDEX={index} PBS_ARRAYID={index}",
    "lsf": "LSB_JOBINDEX={index} LSB_JOBINDEX_END={last} LSB_JOBINDEX_STEP={step}",
    "gridengine": "SGE_TASK_ID={index} SGE_TASK_FIRST={first} SGE_TASK_LAST={last} "
    "SGE_TASK_STEPSIZE={step}",
}

# An input is unchanged if it has the same inode, size, time and path as before the task. A task
# that runs again keeps its first list, so that what it had saved does not count as an input.
# A named result stays even if it is such an input, or an empty folder.
_DIRECTORY_FUNCTIONS = """\
gramway_list_files() {{ command -p find "$gramway_directory" ! -type d -printf '%i %s %T@ %p\\0'; }}
gramway_prepare() {{
  gramway_inputs=$gramway_folder/inputs{run}
  {is_first_run}command -p mkdir -p -m 700 "$gramway_directory" {copies}|| return
  gramway_list_files >"$gramway_inputs"
}}
gramway_tidy() {{
  command -p find "$gramway_directory" -type l -xtype f \\( {made_by_task} \\) \\
    -exec /bin/sh -c {replace_links} {top} {{}} +
  set --
  for gramway_file in {results}; do
    [ ! -e "$gramway_file" ] || set -- "$@" "$gramway_file"
  done
  for gramway_file; do
    [ -d "$gramway_file" ] && true >"$gramway_file/{keep}" || command -p touch -h "$gramway_file"
  done
  {{ command -p cat "$gramway_inputs"; gramway_list_files; }} | LC_ALL=C command -p sort -z |
    LC_ALL=C command -p uniq -zd | command -p cut -zd ' ' -f 4- | command -p xargs -0r rm -f
  command -p find "$gramway_directory" -type d -empty -delete
  for gramway_file; do [ ! -d "$gramway_file" ] || command -p rm -f "$gramway_file/{keep}"; done
  [ -e "$gramway_directory" ] || echo tidied >>"$gramway_record"
}}
"""

# A link that a task has made to one of its files must outlive that file, which may be an input.
_REPLACE_LINKS = """\
for link; do
  case $(realpath "$link") in "$(realpath "$0")"/*) ;; *) continue ;; esac
  cp -Ll "$link" "$link.gramway" || cp -L "$link" "$link.gramway" && mv "$link.gramway" "$link"
done"""

# Some disks store times in whole seconds, so a change just after the stage-in might not show.
_BACKDATE = "command -p find {directory} -type f -exec touch -d '1 minute ago' {{}} +"

# `tee` holds descriptor 9, so the worker waits for it.
_OUTPUT_FILE = """\
gramway_file={file}
command -p mkdir -p "${{gramway_file%/*}}"{truncate}
(trap '' {signals}; command -p tee -a "$gramway_file" <"$gramway_folder/{own}" >&{relay} &)
exec {own}>"$gramway_folder/{own}"
"""


def word(workspace: Workspace, text: str) -> str:
    """Return a text as one word of the shell. In an array, `{}` gives the task's input."""
    if not workspace.description.array:
        return quote(text)
    return _INPUT.join(part and quote(part) for part in around_placeholders(text)) or "''"


def path_word(workspace: Workspace, path: Path) -> str:
    """Like `word`, but a path in an array's directory leads into the task's own directory."""
    description = workspace.description
    if description.array and description.is_fresh and path.is_relative_to(description.directory):
        inner = path.relative_to(description.directory)
        return _DIRECTORY + (word(workspace, f"/{inner}") if inner.parts else "")
    return word(workspace, str(path))


def set_directory(workspace: Workspace) -> str:
    description = workspace.description
    if not description.is_fresh:
        return f"gramway_directory={quote(str(description.directory))}"
    prefix = str(description.directory / task_folder(0)).removesuffix("0")
    return f"gramway_directory={quote(prefix)}$gramway_task"


def exports(workspace: Workspace, environment: Mapping[str, str]) -> list[str]:
    """Return the lines that tell a program which task it is. `environment` is the request's."""
    if not (array := workspace.description.array):
        return []
    adapter = workspace.host.scheduler.adapter if workspace.job.is_batch else None
    lines, indices = ['export GRAMWAY_TASK="$gramway_task"'], array.whole or array.indices
    for name, value in environment.items():
        if value == str(workspace.description.directory):  # such as TMPDIR
            lines.append(f"export {name}={_DIRECTORY}")
        elif PLACEHOLDER in value:
            lines.append(f"export {name}={word(workspace, value)}")
    if adapter and (template := _SCHEDULER_VARIABLES.get(adapter._batch_system)):
        step = indices.ranges[0].step if len(indices.ranges) == 1 else 1
        values = {"first": indices[0], "last": indices[-1], "step": step, "count": len(indices)}
        lines.append(f"export {template.format(index='$gramway_task', **values)}")
    if adapter and workspace.resources._script:
        lines.append(f"export {adapter._submit_folder_variable}={_DIRECTORY}")
    return lines


def _shared_inputs(workspace: Workspace) -> dict[str, DiskEntry]:
    """Return the files and folders in an array's fresh directory that belong to no task."""
    directory, disk = workspace.description.directory, workspace.disk
    entries = disk.entries(directory) if disk.entry(directory) else {}
    return {name: entry for name, entry in entries.items() if not re.fullmatch(r"task-\d+", name)}


def directory_functions(workspace: Workspace) -> str:
    """Return the code that defines `gramway_prepare` and `gramway_tidy`.

    The first gives a task its directory, with the shared inputs. The second removes what the task
    has not made or changed, and the directory too if it is then empty.
    """
    description = workspace.description
    if not description.is_fresh:
        return "gramway_prepare() { :; }\ngramway_tidy() { :; }\n"
    small, large = list[str](), list[str]()
    for name, entry in sorted(_shared_inputs(workspace).items()):
        path = description.directory / name
        is_large = _size_of(workspace.disk, path, entry) > MAX_COPIED_BYTES
        (large if is_large else small).append(str(path))
    has_own_inputs = any(map(is_for_each_task, description.stage_in))
    steps = [_BACKDATE.format(directory=_DIRECTORY)] if has_own_inputs else []
    steps += [f"command -p cp -RPpn {join(small)} {_DIRECTORY}"] if small else []
    steps += [f"command -p cp -Rsn {join(large)} {_DIRECTORY}"] if large else []
    protect = f"command -p find {join(large)} -type f -perm /222 -exec chmod a-w {{}} +\n"
    top = re.sub(r"[][*?\\]", r"\\\g<0>", str(description.directory))  # as a pattern for find
    paths = (path for path in description.outputs if isinstance(path, Path))
    results = [path for path in paths if description.directory in path.parents]
    may_run_again = workspace.resources.requeue
    return (protect if large else "") + _DIRECTORY_FUNCTIONS.format(
        run=".$gramway_task" if may_run_again else "",
        is_first_run='[ ! -e "$gramway_inputs" ] || return 0\n  ' if may_run_again else "",
        copies="".join(f"&&\n    {step} " for step in steps),
        made_by_task=f"! -lname {quote(f'{top}/*')} -o -lname {quote(f'{top}/task-*')}",
        replace_links=quote(_REPLACE_LINKS),
        top=quote(str(description.directory)),
        results=" ".join(path_word(workspace, path) for path in results),
        keep=".gramway-keep",
    )


def _size_of(disk: Disk, path: Path, entry: DiskEntry) -> int:
    """Return the size of a file or folder, or any size that is above the limit for a copy."""
    if not entry.is_folder:
        return disk.size(path) if entry.is_link else entry.size
    total = 0
    for name, inner in disk.entries(path).items():
        if (total := total + _size_of(disk, path / name, inner)) > MAX_COPIED_BYTES:
            break
    return total


def open_outputs(workspace: Workspace) -> str:
    """Return code that opens descriptors 6 and 7 for the program's output.

    A batch script's output goes to its own files as well as to the worker's relays, 3 and 4.
    """
    if not (script := workspace.resources._script):
        return "exec 6>&3 7>&4\n"
    adapter = workspace.host.scheduler.adapter
    words = {
        "a": '"$gramway_task"',
        "A": '"${gramway_id%%[!0-9]*}"',
        "j": f'"${{{adapter.id_variable}%%[!0-9]*}}"',
        "x": quote(workspace.batch_job.name or ""),
        "u": quote(workspace.host.user),
        "N": '"$(uname -n)"',
    }
    code = ""
    for pattern, own, relay in [(script.stdout, 6, 3), (script.stderr, 7, 4)]:
        if not pattern or pattern == os.devnull:
            code += f"exec {own}>&{6 if own == 7 and not pattern else relay}\n"
            continue
        # Tasks that share a file must not empty it.
        is_own = re.search(r"%\d*a", pattern) and not script.appends
        code += _OUTPUT_FILE.format(
            file=as_shell_word(f"{_DIRECTORY}/", pattern, words),
            truncate='; true >"$gramway_file"' if is_own else "",
            signals=signals.ALL,
            own=own,
            relay=relay,
        )
    return code
