"""The part of the job script that calls a launcher, and the script that the launcher runs."""

from adapters import signals
from jobmanager.actions import live_input
from jobmanager.script import process, task_code
from jobmanager.workspace.layout import Workspace

PROCESS_FILE = "process"

# The rank that a launcher gives is only a hint. The marker file makes each rank unique.
_CLAIM_RANK = """\
gramway_rank=${{3:-${{PMI_RANK:-${{OMPI_COMM_WORLD_RANK:-${{PMIX_RANK:-${{SLURM_PROCID:-0}}}}}}}}}}
gramway_next=$((0${{3:+ + {size}}}))
{once}until echo {note} 2>/dev/null >"{marker}.$gramway_rank"; do
  [ $gramway_next -lt {size} ] || {{ {again}exit 1; }}
  gramway_rank=$gramway_next gramway_next=$((gramway_next + 1))
done
set +C"""

# For a launcher that passes on no variables. The scheduler gives each host its own of some, so a
# process keeps those that it has, unless the site's settings or its prologue have changed them.
_SAVE = r"""
gramway_names() {{ command -p env | command -p sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p'; }}
for gramway_name in $(gramway_names); do eval "gramway_old_$gramway_name=\$$gramway_name"; done
{code}
(
  echo 'gramway_own=$(export -p)'; export -p; echo 'eval "$gramway_own"'
  unset IFS
  for gramway_name in $(gramway_names); do
    eval "gramway_new=\$$gramway_name gramway_old=\$gramway_old_$gramway_name"
    [ "$gramway_old" != "$gramway_new" ] || command unset "$gramway_name"
  done
  export -p
) >"$gramway_folder/environment"
"""

# Each process has a record of its own, because appends from several hosts can be lost on NFS.
# If a signal interrupts a launcher's `wait`, its processes may still be saving their work.
_LAUNCH = """\
command -p rm -rf "$gramway_folder/ranks" && command -p mkdir "$gramway_folder/ranks"
{start_feeding}(
  {signals.SURVIVE_ALL}
  cd -P {directory} || exit
  exec {redirections}
  set -- /bin/sh "$gramway_folder/{process_file}"
  gramway_earlier=$!
{launcher}
  gramway_status=$?
  [ $gramway_status -gt 128 ] && [ "$!" != "$gramway_earlier" ] || exit $gramway_status
  {signals.WAIT_FOR_ALL}
)
echo "launcher $?" >>"$gramway_record"
{stop_feeding}command -p cat "$gramway_folder"/ranks/status.* >>"$gramway_record" 2>/dev/null"""

_PROCESS = """\
#!/bin/sh
# Written by gramway for job {job_id}. The launcher runs it once for each process.
gramway_folder={folder}
{ignore_signals}
{claim}
gramway_record=$gramway_folder/ranks/status.$gramway_rank
[ "$GRAMWAY_JOB_ID" = {job_id} ] || command . "$gramway_folder/environment"
{function}
gramway_process "$gramway_rank"
{exit}"""


def with_saved_variables(code: str) -> str:
    """Add to the code that sets the job's variables, so that it saves them for other hosts."""
    return _SAVE.format(code=code).strip()


def claim_rank(
    workspace: Workspace, marker: str, note: str, once: str = "set -C\n", again: str = ""
) -> str:
    """Return shell code that takes a free rank, by writing `note` to the file `marker.RANK`."""
    size = workspace.resources.processes
    return _CLAIM_RANK.format(size=size, marker=marker, note=note, once=once, again=again)


def launch_code(workspace: Workspace, launcher: str, outputs: str) -> str:
    """Return the job script's code that runs the launcher and collects the exit codes."""
    is_fed = workspace.is_mpi and workspace.description.is_interactive
    if workspace.is_mpi:
        # mpiexec takes settings from the environment, and gives its own stdin to rank 0.
        description = workspace.description
        is_set = description.modules or description.setup
        exports = [] if is_set else process.exports(description.environment, skip="PATH")
        launcher = "\n".join([*exports, launcher])
        directory = task_code.path_word(workspace, description.directory)
        stdin = process.stdin_of(workspace)
    else:
        directory, stdin = '"$gramway_folder/ranks"', ""
    return _LAUNCH.format(
        signals=signals,
        directory=directory,
        redirections=f"{stdin} {outputs}".strip(),
        process_file=PROCESS_FILE,
        start_feeding=live_input.start_feeding(workspace, "0") if is_fed else "",
        stop_feeding=live_input.STOP_FEEDING if is_fed else "",
        launcher=launcher,
    )


def process_script(workspace: Workspace, limits_memory: bool, folder: str) -> str:
    """Return the script that a launcher runs once for each process. `folder` is shell code."""
    return _PROCESS.format(
        job_id=workspace.job.id,
        folder=folder,
        claim=claim_rank(workspace, "$gramway_folder/ranks/status", "launched"),
        ignore_signals=process.IGNORE_SIGNALS,
        function=process.function(workspace, "", limits_memory, is_launched=True),
        exit="exit $gramway_status\n"
        if workspace.is_mpi
        else "",  # The launcher then stops the others.
    )
