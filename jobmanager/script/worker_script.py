"""The script of a worker, which runs tasks of an array one after another.

Under a scheduler, each element of the scheduler's array is a worker for one pack. On fork, a short
script starts a pool of workers that take tasks from one queue. A worker needs nothing from the
site, and starts no process for a task but the task's own, unless the task has a directory to make.
Its arguments are its piece's tag, the piece's id at the scheduler, and its own number.

It uses these descriptors:

    3, 4    the relays that copy all tasks' stdout and stderr to the worker's files
    5, 8    the list of tasks, and in a pool the FIFO whose one byte is the right to read that list
    6, 7    a task's stdout and stderr
    9, 0    the two ends of a FIFO, which shows when all processes of a task have ended
"""

import math
import os
from shlex import quote

from adapters import signals
from jobmanager.script import job_script, launch, process, restart_code, task_code, user_setup
from jobmanager.workspace import heartbeat
from jobmanager.workspace.layout import Workspace
from jobmanager.workspace.ledger import Piece
from jobmanager.workspace.worker_record import FORMAT, POOL, separator, uses_separators

MAX_POOL_WORKERS = 1024

_WORKER_FILE = "worker"
_LINES_AT_ONCE = 50_000
_CANCEL_CHECK_SECONDS = 5  # under a scheduler, where thousands of workers may share the disk
_LOCK_SECONDS = 30  # After this, the worker that was reading the list must have been killed.
_LINGER_SECONDS = 2  # for the output of a process that a task has left running

_POOL = """\
#!/bin/sh
# Written by gramway for job {job_id}. It starts the workers of the array.
cd {folder} || exit 1
set -C; echo "$2" >"$1/started" || exit 1; set +C
command -p mkdir {pool} && command -p mkfifo {pool}/lock && command exec 5<{tasks} 8<>{pool}/lock ||
  exit 1
echo >&8
{signals.SURVIVE_ALL}
{signals.RESTORE}
gramway_workers={workers} gramway_number=0
while
  gramway_number=$((gramway_number + 1))
  $restore /bin/sh {worker_file} {pool} "$2" $gramway_number </dev/null &
  [ $gramway_number -lt $gramway_workers ] && [ $gramway_number -lt {most} ]
do :; done
{signals.WAIT_FOR_ALL}
echo >{pool}/exit
"""

_WORKER = """\
#!/bin/sh
# Written by gramway for job {job_id}. It runs tasks of the array, one after another.
{choose_shell}cd /
gramway_top={folder} gramway_id=$2 gramway_worker=$1/$3
gramway_folder=$gramway_top/$1 gramway_record=$gramway_top/$gramway_worker
{claim}
trap '' USR1 USR2 XCPU
{start_heartbeat}gramway_folder=$gramway_record{work_suffix}
command -p mkdir -p "$gramway_folder" || exit 1
{task_source}
{check_parents}export PATH
{environment}
{ignore_signals}
(cd "$gramway_folder" && {remove_fifos}command -p mkfifo stdout stderr hold 6 7) || exit 1
{start_relays}{start_watchdog}exec {open_relays}
{directory_functions}{process_function}gramway_run_task() {{
  {set_directory}
  echo "$gramway_task preparing" 1<>"$gramway_folder/state"
  {prepare} 2>&4 || {{ echo unstarted >>"$gramway_record"; return; }}
  echo "$gramway_task running" 1<>"$gramway_folder/state"
  exec 9<>"$gramway_folder/hold" <"$gramway_folder/hold"
{open_outputs}  {{
{processes}
  }} </dev/null 3>&- 4>&- 5<&- 8>&-
  exec 6>&- 7>&- 9>&-
{await_signal}  echo "$gramway_task closing" 1<>"$gramway_folder/state"
  ! read -r _ || (cd "$gramway_folder" && command -p rm hold && command -p mkfifo hold)
}}
{record_signals}
while [ -z "$gramway_stop" ] && gramway_take_task; do
  : "${{gramway_input:=$gramway_task}}"
{skip_if_ended}  echo "task $gramway_task" >>"$gramway_record" || break
  if [ -e "$gramway_top/cancel/$gramway_task" ]; then
    echo cancelled >>"$gramway_record"
  else
    {run_task}{leave_if_stopped}
    gramway_tidy
  fi
{separators}  echo "end $gramway_task" >>"$gramway_record"
done
{ignore_signals}
exec 3>&- 4>&-
echo "all exiting" 1<>"$gramway_folder/state"
[ -z "$gramway_relays" ] || wait $gramway_relays
kill -ALRM $gramway_watchdog
{stop_heartbeat}{epilogue}{exit_if_requeued}set -- "$gramway_folder"
{{
  for gramway_stream in stdout stderr; do
    gramway_file=$gramway_record.$gramway_stream
    [ -s "$gramway_file" ] && echo "wrote $gramway_stream" || set -- "$@" "$gramway_file"
  done
  command -p rm -rf "$@"
  times
  echo exit
}} >>"$gramway_record"
exit $((gramway_status < 99 ? gramway_status : 1))
"""

# Creating the record is the claim, so a scheduler that starts a worker again runs no task twice.
_CLAIM = """set -C; printf '%s\\n' "$2" {record_format} >"$gramway_record" || exit 1; set +C"""
_CLAIM_AGAIN = """\
! command -p grep -qsx exit "$gramway_record" || exit 0
printf '%s\\n' "$2" {record_format} >>"$gramway_record" || exit 1"""
_SKIP_IF_ENDED = """  ! command -p grep -qx "end $gramway_task" "$gramway_record" || continue\n"""
_WITH_RETRIES = """\
gramway_attempt=1
    while
      gramway_status=
      gramway_run_task
      [ "$gramway_status" ] && [ $gramway_status != {success_code} ] && [ -z "$gramway_stop" ] &&
        [ $gramway_attempt -lt {attempts} ] && [ ! -e "$gramway_top/cancel/$gramway_task" ] &&
        ! command -p tail -n 2 "$gramway_record" | command -p grep -qx unstarted
    do
      echo "gramway: attempt $gramway_attempt exited with $gramway_status; starting again" >&4
      gramway_attempt=$((gramway_attempt + 1))
      echo "task $gramway_task" >>"$gramway_record"
    done"""
_PREPARE_ATTEMPT = """\
if [ $gramway_attempt = 1 ]; then
    gramway_prepare && gramway_save "$gramway_directory" "$gramway_folder/inputs.saved" .
  else
    gramway_restore "$gramway_directory" "$gramway_folder/inputs.saved" . &&
      gramway_list_files >"$gramway_inputs"
  fi"""
_EXIT_IF_REQUEUED = """[ -z "$gramway_stop" ] || exit 1\n"""

# A scheduler that ends a pack may signal the program first, and the worker a moment later.
_AWAIT_SIGNAL = """\
  case $gramway_stop$gramway_status in 129 | 130 | 137 | 143) command -p sleep 1 ;; esac
"""
_LAST_STATUS = """
gramway_status=$(command -p tail -n 1 "$gramway_record" | command -p sed -n 's/^status .* //p')"""

_OWN_TASKS = """\
gramway_last=$(($3 * {pack}))
command -p sed -n "$((gramway_last - {pack} + 1)),${{gramway_last}}p;${{gramway_last}}q" \\
  "$gramway_top/$1.tasks" >"$gramway_folder/tasks" || {{ echo exit >>"$gramway_record"; exit 1; }}
exec 5<"$gramway_folder/tasks"
gramway_take_task() {{ IFS=' ' read -r gramway_task gramway_input <&5; }}"""
_SHARED_TASKS = """\
gramway_setsid=$(command -pv setsid)
gramway_take_task() {
  echo "after${gramway_task} waiting" 1<>"$gramway_folder/state"
  until read -r _ <&8; do [ -z "$gramway_stop" ] || return; done
  IFS=' ' read -r gramway_task gramway_input <&5 || gramway_task=
  echo >&8
  [ "$gramway_task" ]
}"""

_RELAY = """\
{{ command -p cat >>"$gramway_record.{stream}" ||
  {{ echo unwritten >>"$gramway_record"; command -p cat >/dev/null; }}
}} <"$gramway_folder/{stream}" &
gramway_relays="$gramway_relays $!"
"""

# The worker is stopped while its task is looked up, so that the next task cannot be hit.
_WATCHDOG = """\
gramway_watchdog=$(
  {{
    trap 'kill -KILL $!; exit' ALRM
    PATH=/usr/bin:/bin; unset IFS
    descendants() {{
      for child in $(pgrep -P "$1"); do
        case "$gramway_relays " in (*" $child "*) ;; (*) echo "$child"; descendants "$child" ;; esac
      done
    }}
    orphans() {{
      for file in $(grep -lzx "GRAMWAY_TASK=${{state% *}}" /proc/[0-9]*/environ); do
        ! grep -qzx GRAMWAY_JOB_ID={job_id} "$file" || echo "$file" | tr -cd '0-9\\n'
      done
    }}
    stop_task() {{
      kill -STOP $$
      read -r now <"$gramway_folder/state"
      [ "$now" = "$state" ] && victims=$(descendants $$; orphans; :) || victims=
      [ -z "$victims" ] || {{ echo "$1" >>"$gramway_record"; kill -TERM $victims; }}
      kill -CONT $$
      grace={grace_seconds}
      for victim in $victims; do
        while [ $grace -gt 0 ] && kill -0 "$victim"; do sleep 1; grace=$((grace - 1)); done
        kill -KILL $(descendants "$victim") "$victim"
      done
    }}
    while kill -0 $$; do
      sleep 1 & wait $!
      read -r state <"$gramway_folder/state" || continue
      [ "$state" = "$last" ] && seconds=$((seconds + 1)) || seconds=0 last=$state
      case $state in
        (*running)
          {check_time}[ $((seconds % {cancel_seconds})) != 0 ] ||
            [ ! -e "$gramway_top/cancel/${{state% *}}" ] || stop_task cancelled ;;
        (*closing) [ $seconds -lt {linger_seconds} ] || echo 1<>"$gramway_folder/hold" ;;
        (*waiting) [ $seconds -lt {lock_seconds} ] || kill -HUP $$ ;;
        (*exiting) [ $seconds -lt {linger_seconds} ] || kill -KILL $gramway_relays ;;
      esac
    done
  }} </dev/null >/dev/null 2>&1 &
  echo $!
)
"""
_CHECK_TIME = """[ $seconds -lt {seconds} ] || stop_task "over time"\n          """

# A launcher starts each process by itself, maybe on another host, so it needs the task in a file.
_BEFORE_LAUNCH = """\
printf '%s\\n' "$gramway_task $gramway_input" >"$gramway_folder/task"
printf 'gramway_worker=%s\\n. %s\\n' "$gramway_worker" {script} >"$gramway_folder/{process_file}"
"""
_IN_LAUNCHED_PROCESS = """\
{folder}/$gramway_worker{work_suffix}
IFS=' ' read -r gramway_task gramway_input <"$gramway_folder/task"
{set_directory}"""


def write_scripts(workspace: Workspace) -> None:
    for name, text in render(workspace).items():
        workspace.disk.write_text(workspace.run_folder / name, text, 0o600)


def write_task_list(workspace: Workspace, piece: Piece, tag: str) -> None:
    """Write a line for each task of a piece, with its index and then its input if it has one."""
    array = workspace.array
    starts = range(piece.position, piece.position + piece.count, _LINES_AT_ONCE)
    end = piece.position + piece.count
    parts = (array.indices.part(start, min(_LINES_AT_ONCE, end - start)) for start in starts)
    line_of = (lambda index: f"{index} {array.lines[index]}") if array.lines else str
    chunks = (os.fsencode("\n".join(map(line_of, part)) + "\n") for part in parts)
    workspace.disk.write(workspace.task_list(tag), chunks, 0o600)


def render(workspace: Workspace) -> dict[str, str]:
    """Return the text of each script file, by its name."""
    method = job_script.launch_method(workspace)
    files = {workspace.script.name: _worker(workspace, method)}
    if workspace.job.is_forked:
        files = {
            _WORKER_FILE: files[workspace.script.name],
            workspace.script.name: _pool(workspace),
        }
    if method.launcher:
        folder = _IN_LAUNCHED_PROCESS.format(
            folder=quote(str(workspace.run_folder)),
            work_suffix=signals.WORK_SUFFIX,
            set_directory=task_code.set_directory(workspace),
        )
        files[launch.PROCESS_FILE] = launch.process_script(workspace, method.limits_memory, folder)
    return files


def _pool(workspace: Workspace) -> str:
    array = workspace.array
    # nproc would report OMP_NUM_THREADS in place of the cores.
    by_cores = f"$(($(OMP_NUM_THREADS= command -p nproc) / {workspace.resources.slots}))"
    return _POOL.format(
        job_id=workspace.job.id,
        folder=quote(str(workspace.run_folder)),
        pool=POOL,
        tasks=workspace.task_list(POOL).name,
        signals=signals,
        workers=array.limit or by_cores,
        most=min(len(array), MAX_POOL_WORKERS, workspace.assignment.max_workers),
        worker_file=quote(str(workspace.run_folder / _WORKER_FILE)),
    )


def _worker(workspace: Workspace, method: job_script.LaunchMethod) -> str:
    array = workspace.array
    may_run_again, own = workspace.resources.requeue, [one.name for one in workspace.own_streams]
    mark = quote(separator(workspace.job.id, "%s").replace("\x1e", "\\036").replace("\n", "\\n"))
    descriptors = [{"stdout": 3, "stderr": 4}[name] for name in own if uses_separators(workspace)]
    function, processes = job_script.processes_code(workspace, method, ">&6 2>&7 6>&- 7>&-")
    if method.launcher:
        script = quote(quote(str(workspace.run_folder / launch.PROCESS_FILE)))
        before = _BEFORE_LAUNCH.format(script=script, process_file=launch.PROCESS_FILE)
        processes = before + processes
    if method.launcher or workspace.resources.processes > 1:
        processes += _LAST_STATUS
    task_source = _SHARED_TASKS if workspace.job.is_forked else _OWN_TASKS.format(pack=array.pack)
    restarts, functions = workspace.description.restarts, task_code.directory_functions(workspace)
    run_task, prepare = "gramway_run_task", "gramway_prepare"
    if restarts.retries:
        attempts = min(restarts.retries + 1, restarts.max_attempts)
        run_task = _WITH_RETRIES.format(success_code=restarts.success_code, attempts=attempts)
        if workspace.description.is_fresh:
            prepare, functions = (
                _PREPARE_ATTEMPT,
                functions + restart_code.archive_functions(workspace),
            )
    return _WORKER.format(
        run_task=run_task,
        prepare=prepare,
        job_id=workspace.job.id,
        choose_shell=user_setup.choose_shell(workspace),
        folder=quote(str(workspace.run_folder)),
        claim=(_CLAIM_AGAIN if may_run_again else _CLAIM).format(record_format=quote(FORMAT)),
        start_heartbeat=heartbeat.start(workspace),
        work_suffix=signals.WORK_SUFFIX,
        task_source=task_source,
        check_parents=user_setup.check_parents(workspace),
        environment=job_script.environment_code(workspace, method, _setup_outputs(workspace)),
        ignore_signals=process.IGNORE_SIGNALS,
        remove_fifos="command -p rm -f stdout stderr hold 6 7 state && " if may_run_again else "",
        start_relays="".join(_RELAY.format(stream=name) for name in own),
        start_watchdog=_watchdog(workspace),
        open_relays=_open_relays(workspace),
        directory_functions=functions,
        process_function=function,
        set_directory=task_code.set_directory(workspace),
        open_outputs=task_code.open_outputs(workspace),
        processes=processes,
        await_signal="" if workspace.job.is_forked else _AWAIT_SIGNAL,
        record_signals=process.signal_traps(signals.ALL, stops_worker=True),
        skip_if_ended=_SKIP_IF_ENDED if may_run_again else "",
        leave_if_stopped='\n    [ -z "$gramway_stop" ] || break' if may_run_again else "",
        separators="".join(f'  printf {mark} "$gramway_task" >&{fd}\n' for fd in descriptors),
        stop_heartbeat=heartbeat.stop(workspace),
        epilogue=job_script.epilogue_code(workspace),
        exit_if_requeued=_EXIT_IF_REQUEUED if may_run_again else "",
    )


def _stream_words(workspace: Workspace, prefix: str) -> list[str]:
    """Return a word for each stream: `prefix` and the name of its file, or else /dev/null."""
    return [
        f'"{prefix}{stream.file.name}"' if workspace.is_spooled(stream) else os.devnull
        for stream in workspace.streams
    ]


def _setup_outputs(workspace: Workspace) -> list[str]:
    return _stream_words(workspace, "$gramway_record.")


def _open_relays(workspace: Workspace) -> str:
    stdout, stderr = _stream_words(workspace, "$gramway_folder/")
    return f"3>{stdout} 4>{stderr}"


def _watchdog(workspace: Workspace) -> str:
    """Return the code that stops a task which is cancelled or over its time, and ends waits."""
    limit = workspace.resources.wall_seconds
    return _WATCHDOG.format(
        grace_seconds=math.ceil(workspace.assignment.grace_seconds),
        check_time=_CHECK_TIME.format(seconds=math.ceil(limit)) if limit else "",
        cancel_seconds=1 if workspace.job.is_forked else _CANCEL_CHECK_SECONDS,
        lock_seconds=_LOCK_SECONDS,
        job_id=workspace.job.id,
        linger_seconds=_LINGER_SECONDS,
    )
