"""The parts of the job script that log its attempts, and that save and restore its checkpoints.

A checkpoint is one tar file, so that a rename replaces it whole. The inputs are saved in the same
way, for an attempt that starts before any checkpoint. Both are in the job's folder and not in its
directory, where a confined identity could replace them.
"""

import glob
import os
from shlex import join, quote

from adapters import signals
from gram.script_outputs import result_name
from jobmanager.script import process, warning_timer
from jobmanager.workspace import attempt_log
from jobmanager.workspace.layout import Workspace

MAX_CHECKPOINTS_IN_ATTEMPT = 1000

_SIZE = "$(command -p wc -c 2>/dev/null <{file} || echo 0)"
_FUNCTIONS = """\
gramway_attempts={log} gramway_checkpoint={checkpoint} gramway_checkpoints=0
gramway_note() {{ echo "$1" $(command -p date +%s) {sizes} >>"$gramway_attempts"; }}
gramway_count_attempts() {{ command -p grep -cs '^start ' "$gramway_attempts"; }}
{archive_functions}"""

# These take the directory, the archive, and patterns for the paths. A path that is a link is saved
# together with its target.
_ARCHIVE_FUNCTIONS = """\
gramway_save() (
  trap '' {signals}
  cd -P "$1" && gramway_file=$2 && shift 2 || exit
  IFS=; set +f; set -- $@
  for gramway_path; do
    [ -L "$gramway_path" ] || continue
    gramway_target=$(command -p realpath --relative-base=. "$gramway_path") || exit
    case $gramway_target in
      /*) echo "$gramway_path is a link that leads out of the job's directory" >&2; exit 1 ;;
    esac
    set -- "$@" "./$gramway_target"
  done
  command -p tar --format=posix -cf "$gramway_file.new" {tar_exclusions} "$@" &&
    command -p sync "$gramway_file.new" && command -p mv -f "$gramway_file.new" "$gramway_file" ||
    {{ command -p rm -f "$gramway_file.new"; exit 1; }}
)
gramway_restore() (
  cd -P "$1" && gramway_file=$2 && shift 2 || exit
  IFS=; set +f
  for gramway_path in $@; do
    [ -e "$gramway_path" ] || [ -L "$gramway_path" ] || continue
    command -p find "$gramway_path" -type d ! -perm -700 -exec chmod u+rwx {{}} \\; &&
      command -p find "$gramway_path" -depth ! -name . {find_exclusions} \\
        \\( ! -type d -o -empty \\) -delete || exit
  done
  command -p tar -xpf "$gramway_file"
)
"""

_BEGIN = """\
[ "$(gramway_count_attempts)" != {attempts_left} ] ||
  {{ echo exhausted >>"$gramway_record"; true >"$gramway_folder/exit"; exit 1; }}
gramway_note start
if [ -e "$gramway_checkpoint" ]; then
  gramway_restore {directory} "$gramway_checkpoint" {paths}
{from_inputs}fi && {{
  [ ! -d {uploads} ] || command -p cp -Rpf {uploads}/. {directory}
}} || {{ echo unrestored >>"$gramway_record"; true >"$gramway_folder/exit"; exit 1; }}
"""
# The files of an attempt that has succeeded are results, so the next one starts with them.
_KEEP_FILES = """\
[ -e "$gramway_attempts" ] || command -p rm -f "$gramway_checkpoint" "$gramway_folder/inputs.saved"
"""
_FROM_INPUTS = """\
elif [ -e "$gramway_folder/inputs.saved" ]; then
  gramway_restore {directory} "$gramway_folder/inputs.saved" .
else
  gramway_save {directory} "$gramway_folder/inputs.saved" .
"""

# The program goes on at once after a checkpoint, unless its time here is nearly over.
_LOOP = """\
while :; do
{rewind_input}{run}
  {has_checkpoint} || break
  {record_signals}
  gramway_save {directory} "$gramway_checkpoint" {paths} ||
    {{ echo unsaved >>"$gramway_record"; break; }}
  gramway_note checkpoint
  command -p rm -rf {uploads}
  if [ $((gramway_checkpoints += 1)) = {most} ] || {is_time_up} ||
    command -p grep -Eq '^(signalled|warned |warning sent)' "$gramway_record"; then
    echo checkpointed >>"$gramway_record"
    break
  fi
  command -p sed -i '/^status /d; /^launche/d' "$gramway_record"
done
{ignore_signals}
"""
# Every process must have saved its part. An MPI launcher stops the others when one has exited.
_ALL_HAVE_CHECKPOINT = """\
[ $gramway_status = {code} ] &&
    [ "$(command -p grep -Ec '^status [0-9]+ (0|{code})$' "$gramway_record")" = {count} ]"""

_END = """\
command -p grep -qx signalled "$gramway_record" && gramway_code= || gramway_code=$gramway_status
echo end $(command -p date +%s) $gramway_code >>"$gramway_attempts"
"""

# The warning can come just after the program has gone on, before it catches the signal again.
_REQUEUE = """\
if [ "$gramway_code" ] && [ "$(gramway_count_attempts)" != {attempts_left} ]; then
  if command -p grep -qx checkpointed "$gramway_record" ||
    {{ [ $gramway_checkpoints != 0 ] && [ $gramway_status = {killed_by_warning} ]; }}; then
    {command}
  fi
fi
"""


def begin_attempt(workspace: Workspace) -> str:
    """Return code that logs a start, and restores the last checkpoint or else the inputs."""
    if not workspace.job.spec.may_restart:
        return ""
    sizes = (
        _SIZE.format(file=quote(str(workspace.as_seen_by_job(stream.file))))
        if workspace.is_spooled(stream)
        else "0"
        for stream in workspace.streams
    )
    words = _words(workspace)
    functions = _FUNCTIONS.format(
        log=quote(str(attempt_log.path_of(workspace))),
        checkpoint=quote(str(workspace.checkpoint)),
        sizes=" ".join(sizes),
        archive_functions=archive_functions(workspace),
    )
    from_inputs = _FROM_INPUTS.format(**words) if workspace.own_directory else ""
    keep_files = _KEEP_FILES if _is_restart_after_success(workspace) else ""
    return functions + keep_files + _BEGIN.format(from_inputs=from_inputs, **words)


def _is_restart_after_success(workspace: Workspace) -> bool:
    job, success_code = workspace.job, workspace.description.restarts.success_code
    earlier = job.status.attempts[: job.status.earlier_attempts]
    return job.was_restarted and earlier[-1].exit_code == success_code


def archive_functions(workspace: Workspace) -> str:
    """Return the code that defines `gramway_save` and `gramway_restore`.

    They leave out the files that take the output of all attempts, since those may be open.
    """
    directory = workspace.description.directory
    files = [stream.file for stream in workspace.streams if directory in stream.file.parents]
    patterns = [
        *(glob.escape(str(file.relative_to(directory))) for file in files),
        *map(result_name, workspace.resources.script_outputs),
    ]
    return _ARCHIVE_FUNCTIONS.format(
        signals=signals.ALL,
        tar_exclusions=join(f"--exclude=./{pattern}" for pattern in patterns),
        find_exclusions=" ".join(f"! -path {quote(f'./{pattern}')}" for pattern in patterns),
    )


def with_checkpoints(workspace: Workspace, run: str) -> str:
    """Return code that repeats `run` for as long as the program exits with a checkpoint."""
    description = workspace.description
    if not workspace.job.spec.may_restart:
        return run
    # Each start of the program reads its stdin from the beginning.
    rewind = (
        'command -p rm -f "$gramway_folder"/input/.[0-9]*\n' if description.is_interactive else ""
    )
    if not (code := description.restarts.checkpoint_code):
        return rewind + run
    has_checkpoint = _ALL_HAVE_CHECKPOINT.format(code=code, count=workspace.resources.processes)
    if workspace.is_mpi:
        has_checkpoint = f"""command -p grep -qx 'launcher {code}' "$gramway_record\""""
    return _LOOP.format(
        rewind_input=rewind,
        run=run,
        has_checkpoint=has_checkpoint,
        record_signals=process.signal_traps(signals.ALL),
        most=MAX_CHECKPOINTS_IN_ATTEMPT,
        is_time_up=warning_timer.IS_TIME_UP,
        ignore_signals=process.IGNORE_SIGNALS,
        **_words(workspace),
    )


def end_attempt(workspace: Workspace) -> str:
    return _END if workspace.job.spec.may_restart else ""


def requeue(workspace: Workspace) -> str:
    """Return code that puts a job with a checkpoint back in its scheduler's queue.

    The exit record is complete by then. So if this fails, the site starts the job again.
    """
    restarts = workspace.description.restarts
    if not (restarts.checkpoint_code and workspace.job.is_batch):
        return ""
    command = workspace.host.scheduler.adapter._requeue_command
    killed = restarts.warning.exit_code if restarts.warning else "none"  # No exit code is "none".
    return command and _REQUEUE.format(
        command=command, killed_by_warning=killed, **_words(workspace)
    )


def _words(workspace: Workspace) -> dict[str, object]:
    """Return the values that several parts of the code need."""
    restarts = workspace.description.restarts
    paths = [os.path.join(".", path) for path in restarts.checkpoint_files]
    return {
        "directory": quote(str(workspace.description.directory)),
        "uploads": quote(str(workspace.uploads)),
        "paths": join(paths or ["."]),
        "attempts_left": restarts.max_attempts - workspace.job.status.earlier_attempts,
    }
