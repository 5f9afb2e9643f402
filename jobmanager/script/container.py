"""The part of the job script that runs the program in a container, under Apptainer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from shlex import join, quote

from jobmanager.script import task_code
from jobmanager.workspace.layout import Workspace

# The job's own PATH may lack the runtime, so it is found first.
_FIND_RUNTIME = """\
gramway_runtime=$(command -v {runtime}) ||
  {{ echo "no runtime" >>"$gramway_record"; exit 127; }}"""

# The runtime's own errors have the status 255, which the program may use too.
_CHECK_START = """\
  [ $gramway_status != 255 ] || (
{settings}
    exec {runtime} /bin/sh -c {can_start} {program}
  ) </dev/null >/dev/null 2>&1 || echo unstarted >>"$gramway_record"
"""
_CAN_START = """\
file=$(command -v "$0") || exit
read -r line <"$file"
case $line in '#!'*) set -- ${line#??}; [ -x "$1" ] ;; esac"""


def find_runtime(workspace: Workspace) -> list[str]:
    runtime = workspace.host.service.container_runtime(workspace.description)
    return _FIND_RUNTIME.format(runtime=quote(runtime)).splitlines()


def pass_variables(names: Iterable[str]) -> list[str]:
    """Return lines that make these variables override the image's own, under either runtime."""
    lines = [
        f'export APPTAINERENV_{name}="${name}" SINGULARITYENV_{name}="${name}"'
        for name in names
        if name != "HOME"  # The runtime refuses this one.
    ]
    return [
        *lines,
        "export APPTAINER_NO_EVAL=1 SINGULARITY_NO_EVAL=1",  # or it would expand values as code
        'export PATH="$PATH:${gramway_runtime%/*}"',  # Its own tools may be beside it.
    ]


def command(workspace: Workspace) -> str:
    """Return the words that precede the program and its arguments."""
    settings = workspace.host.service.container
    options = [
        *settings.options,
        *(["--nv"] if workspace.resources.gpus and "--rocm" not in settings.options else []),
        *(f"--bind={bind}" for bind in settings.binds),
        *map(_mount_option, dict.fromkeys(_job_folders(workspace))),
    ]
    directory = task_code.path_word(workspace, workspace.description.directory)
    image = quote(str(workspace.image))
    return f'"$gramway_runtime" --silent exec {join(options)} --pwd {directory} {image}'


def check_start(workspace: Workspace, settings: str, program: str) -> str:
    """Return code that notes it if the container could not start the program."""
    return _CHECK_START.format(
        settings=settings, runtime=command(workspace), can_start=quote(_CAN_START), program=program
    )


def _job_folders(workspace: Workspace) -> Iterator[Path]:
    """Yield the folders that the job's files and variables lead to."""
    description = workspace.description
    parents = map(Path, workspace.job.spec.parents.values())
    folders = [description.directory, workspace.run_folder, description.scratch, *parents]
    if not workspace.is_remote:
        folders += [workspace.cache_root, Path(workspace.assignment.trust_folder)]
    # A folder that is missing would stop the runtime.
    return (folder for folder in folders if folder and workspace.disk.entry(folder))


def _mount_option(folder: Path) -> str:
    """Unlike `--bind`, this option takes any name, in the quoting of CSV."""
    text = str(folder).replace('"', '""')
    return f'--mount=type=bind,"src={text}","dst={text}"'
