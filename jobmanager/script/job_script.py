"""The job script, which is the same for every adapter.

It is run by `sh` as the job's account, and keeps running if gramway stops. Users' text enters
it only through `shlex.quote`, and only `setup` is run as code. Its arguments are the folder for its
run-once marker, the job's id at its scheduler and, if the scheduler starts each process by itself,
that process's rank.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from adapters import signals
from adapters.fork import await_writers
from jobmanager.script import launch, process, restart_code, user_setup, warning_timer
from jobmanager.script.process import IGNORE_SIGNALS
from jobmanager.workspace import barrier, heartbeat
from jobmanager.workspace.exit_record import FORMAT
from jobmanager.workspace.layout import Workspace

_RELAYING = "relaying.pipe"
_RELAY_SECONDS = 2

# The exit code stays below 99. Grid Engine takes 99 and 100 for commands, and several schedulers
# take higher codes for signals.
_SCRIPT = """\
#!/bin/sh
# Written by gramway for job {job_id}.
{choose_shell}gramway_folder={folder}
{claim}
gramway_record=$gramway_folder/record{part}
echo {record_format} >"$gramway_record"
trap '' USR1 USR2 XCPU
{check_parents}{set_warning_time}{start_heartbeat}{begin_attempt}export PATH
{environment}
{ignore_signals}
{run}
{end_attempt}{epilogue}{results}true >"$gramway_folder/exit{part}"
{stop_heartbeat}{requeue}exit $((gramway_status < 99 ? gramway_status : 1))
"""

_CLAIM = """\
{once}echo "$2" >"$gramway_folder/$1/started" || {{ echo >"$gramway_folder/$1/again"; exit 1; }}
set +C"""

_PROLOGUE = """\
trap 'echo unprepared >>"$gramway_record"; true >"$gramway_folder/exit{part}"; exit 1' EXIT
eval {code} </dev/null
[ $? = 0 ] || exit
trap - EXIT; set +eu"""

_EPILOGUE = """\
(export GRAMWAY_EXIT_CODE="$gramway_status"; eval {code}) </dev/null ||
  echo untidy >>"$gramway_record"
"""

_RUN = """\
{start_relays}{record_signals}
(
{ignore_signals}
{processes}
) </dev/null 5<&- {hold_pipes}
{find_status}
{await_relays}"""

# A scheduler that kills a job may signal the program first, and this script a moment later.
_AWAIT_SIGNAL = """\
if [ $gramway_status -gt 128 ] && [ $gramway_status -lt 160 ]; then
  command -p grep -qx signalled "$gramway_record" || command -p sleep 1
fi
"""

# A stream that the manager copies goes through a pipe. Given the file itself, a program's
# `echo oops >/dev/stderr` would truncate it. If the disk fills up, the program continues.
_RELAY = """\
{{ command -p {copy} ||
  {{ echo unwritten >>"$gramway_record"; command -p cat >/dev/null; }}
}} 5>{relaying} <{pipe} &
"""

# The relays end with the program, unless it has left a process behind that holds a pipe open.
_AWAIT_RELAYS = f"""\
PATH=/usr/bin:/bin sleep {_RELAY_SECONDS} & gramway_timer=$!
{{ read -r _ <&5; kill -KILL $gramway_timer; }} & gramway_waiter=$!
wait $gramway_timer 2>/dev/null && kill -KILL $gramway_waiter
wait $gramway_waiter 2>/dev/null
"""

# Appends from several hosts can be lost on NFS. So a process that the scheduler starts by itself
# adds its output at its end.
_APPEND = """\
{{ command -p flock 9 2>/dev/null; command -p cat {part} >&9; }} 9>>{file} &&
  command -p rm -f {part} || echo unwritten >>"$gramway_record"
"""

_STATUS = """\
gramway_status=0
while read -r gramway_word gramway_rest; do
  case $gramway_word.$gramway_status in
    status.0 | launcher.0) gramway_status=${gramway_rest##* } ;;
  esac
done <"$gramway_record"
"""


class LaunchMethod(NamedTuple):
    """How a job's processes are started. By default, they run where the script runs."""

    launcher: str | None = None  # shell code that runs "$@" once for each process
    is_by_scheduler: bool = False  # The scheduler runs the whole script for each process.
    limits_memory: bool = True


def launch_method(workspace: Workspace) -> LaunchMethod:
    """Return how the job's processes are started. The site's launcher overrides the adapter's."""
    service, launcher, limits_memory = workspace.host.service, None, True
    if workspace.job.is_batch:
        scheduler = workspace.host.scheduler
        limits_memory = "max_memory" not in scheduler.adapter.enforces
        if scheduler.adapter._starts_each_process(workspace.batch_job):
            return LaunchMethod(is_by_scheduler=True, limits_memory=limits_memory)
        launcher = scheduler.launcher(workspace.batch_job)
    text = service.mpi_launcher if workspace.is_mpi else service.launcher
    if text and (workspace.is_mpi or workspace.resources.processes > 1):
        launcher = text.strip().replace("{count}", str(workspace.resources.count)) + ' "$@"'
    return LaunchMethod(launcher, limits_memory=limits_memory)


def write_script(workspace: Workspace) -> None:
    for name, text in render(workspace).items():
        workspace.disk.write_text(workspace.run_folder / name, text, 0o600)


def make_pipes(workspace: Workspace) -> None:
    """Make the pipes for a script on this host, which saves it from running `mkfifo`."""
    if pipes := _pipes(workspace):
        for pipe in [*pipes.values(), workspace.folder / _RELAYING]:
            with suppress(FileExistsError):
                os.mkfifo(pipe, 0o600)


def await_relays(workspace: Workspace) -> None:
    """Wait until the relays of a script that has ended on this host have written their output."""
    if not workspace.job.spec.may_restart:  # An epilogue may have been added since the start.
        await_writers(workspace.folder / _RELAYING, _RELAY_SECONDS)


def _leaves_relays_to_manager(workspace: Workspace) -> bool:
    """True if the script need not wait for its relays, which would take two more processes."""
    job = workspace.job
    return not (job.is_batch or job.spec.may_restart or workspace.host.service.epilogue)


def gather_output(workspace: Workspace) -> None:
    """Add the output of processes that were killed before they could add it themselves."""
    disk, folder = workspace.disk, workspace.run_folder
    with suppress(OSError):
        names = disk.names(folder)
        for stream in workspace.streams:
            for name in sorted(filter(re.compile(rf"{stream.name}\.[\d.]+").fullmatch, names)):
                disk.append(workspace.as_seen_by_job(stream.file), disk.read(folder / name))
                disk.remove(folder / name)


def render(workspace: Workspace) -> dict[str, str]:
    """Return the text of each script file, by its name."""
    method = launch_method(workspace)
    part = _part(method)
    outputs = [_quoted(workspace, stream.file) for stream in workspace.streams]
    run = (_run_one_process if method.is_by_scheduler else _run_all_processes)(workspace, method)
    script = _SCRIPT.format(
        job_id=workspace.job.id,
        choose_shell=user_setup.choose_shell(workspace),
        check_parents=user_setup.check_parents(workspace),
        folder=quote(str(workspace.run_folder)),
        claim=_claim(workspace, part),
        part=part,
        record_format=quote(FORMAT),
        environment=environment_code(workspace, method, outputs),
        start_heartbeat=heartbeat.start(workspace),
        stop_heartbeat=heartbeat.stop(workspace),
        ignore_signals=IGNORE_SIGNALS,
        set_warning_time=warning_timer.set_time(workspace),
        begin_attempt=restart_code.begin_attempt(workspace),
        run=restart_code.with_checkpoints(workspace, run),
        end_attempt=restart_code.end_attempt(workspace),
        requeue=restart_code.requeue(workspace),
        epilogue=epilogue_code(workspace),
        results=_results(workspace) + user_setup.record_success(workspace),
    )
    files = {workspace.script.name: script}
    if method.launcher:
        folder = quote(str(workspace.run_folder))
        files[launch.PROCESS_FILE] = launch.process_script(workspace, method.limits_memory, folder)
    return files


def _part(method: LaunchMethod) -> str:
    return ".$gramway_rank" if method.is_by_scheduler else ""


def environment_code(workspace: Workspace, method: LaunchMethod, outputs: list[str]) -> str:
    """Return the code that sets variables, and runs the prologue and the user's set-up.

    `outputs` has the words for the files to which the set-up's stdout and stderr go.
    """
    setup, part = workspace.assignment.setup, _part(method)
    preparations = workspace.host.service.prologue, setup and f"set -e\n{setup}"
    lines = [
        *user_setup.before_prologue(workspace),
        *process.exports(process.site_variables(workspace)),
        *(_PROLOGUE.format(code=quote(code), part=part) for code in preparations if code),
        *user_setup.after_prologue(workspace, part, method.limits_memory, outputs),
    ]
    code = "\n".join(lines)
    return launch.with_saved_variables(code) if method.launcher else code


def epilogue_code(workspace: Workspace) -> str:
    epilogue = workspace.host.service.epilogue
    return epilogue and _EPILOGUE.format(code=quote(epilogue))


def processes_code(workspace: Workspace, method: LaunchMethod, outputs: str) -> tuple[str, str]:
    """Return the definitions that are needed, and the code that runs all of the processes."""
    if method.launcher:
        return "", launch.launch_code(workspace, method.launcher, outputs)
    # As a pipeline, because `&` would have them ignore SIGINT and SIGQUIT.
    calls = (f"gramway_process {rank}" for rank in range(workspace.resources.processes))
    return process.function(workspace, outputs, method.limits_memory), " |\n".join(calls)


def _claim(workspace: Workspace, part: str) -> str:
    """Return the code that takes the run-once marker. With a `part`, each rank has its own."""
    once = "" if workspace.description.may_be_requeued else "set -C\n"
    if part:
        again = 'echo >"$gramway_folder/$1/again"; '
        claim = launch.claim_rank(workspace, "$gramway_folder/$1/started", '"$2"', once, again)
    else:
        claim = _CLAIM.format(once=once)
    if workspace.description.may_be_requeued:
        claim += f'\ncommand -p rm -f "$gramway_folder/exit{part}"'
        claim += barrier.before_requeued_run(workspace, part[1:] or "*")
    return claim


def _pipes(workspace: Workspace) -> dict[Path, Path]:
    spooled = filter(workspace.is_spooled, workspace.streams)
    return {stream.file: stream.file.with_suffix(".pipe") for stream in spooled}


def _run_all_processes(workspace: Workspace, method: LaunchMethod) -> str:
    """Return the code that runs all processes, directly or by a launcher, and relays output."""
    pipes = _pipes(workspace)
    outputs = f"{_outputs(workspace, pipes)} 3>&- 4>&-"
    function, processes = processes_code(workspace, method, outputs)
    return function + _RUN.format(
        start_relays=_relays(workspace, pipes),
        record_signals=process.signal_traps(signals.ALL),
        ignore_signals=IGNORE_SIGNALS,
        processes=processes,
        find_status=_find_status(workspace),
        hold_pipes=" ".join(
            f"{fd}>{_quoted(workspace, pipe)}" for fd, pipe in enumerate(pipes.values(), 3)
        ),
        await_relays=_AWAIT_RELAYS if pipes and not _leaves_relays_to_manager(workspace) else "",
    )


def _outputs(workspace: Workspace, pipes: dict[Path, Path]) -> str:
    """Return the redirections of the program's output.

    A batch script's own output files are open as descriptors 6 and 7. The relays copy to those too.
    """
    targets = [pipes.get(stream.file, stream.file) for stream in workspace.streams]
    stdout, stderr = (f">>{_quoted(workspace, path)}" for path in targets)
    if not (script := workspace.resources._script):
        return f"{stdout} 2{stderr}"
    stdout = ">&6" if targets[0] == Path(os.devnull) else stdout
    if not script.stderr and (workspace.stderr.file in pipes or targets[1] == Path(os.devnull)):
        stderr = ">&1"
    elif targets[1] == Path(os.devnull):
        stderr = ">&7"
    return f"{stdout} 2{stderr} 6>&- 7>&-"


def _find_status(workspace: Workspace) -> str:
    """Return the code that finds the job's status once its processes have ended."""
    return _STATUS + (_AWAIT_SIGNAL if workspace.job.is_batch else "") + IGNORE_SIGNALS


def _run_one_process(workspace: Workspace, method: LaunchMethod) -> str:
    """Return the code for a script that the scheduler starts once for each process."""
    parts = {
        stream.file: f'"$gramway_folder/{stream.name}.$gramway_rank"'
        for stream in reversed(workspace.streams)
        if stream.file != Path(os.devnull)
    }
    stdout, stderr = (parts.get(stream.file, os.devnull) for stream in workspace.streams)
    code = process.function(workspace, f">>{stdout} 2>>{stderr}", method.limits_memory)
    code += f'gramway_process "$gramway_rank"\n{_find_status(workspace)}\n'
    for file, part in parts.items():
        code += _APPEND.format(part=part, file=_quoted(workspace, file))
    return code


def _relays(workspace: Workspace, pipes: dict[Path, Path]) -> str:
    """Return the code that starts a `cat` from each pipe to its file."""
    if not pipes:
        return ""
    quoted = {_quoted(workspace, file): _quoted(workspace, pipe) for file, pipe in pipes.items()}
    relaying = _quoted(workspace, workspace.folder / _RELAYING)
    names = " ".join([*quoted.values(), relaying])
    code = f"[ -p {relaying} ] || command -p mkfifo -m 600 {names} || exit 1\n"
    for file, pipe in quoted.items():
        descriptor = 6 if file == _quoted(workspace, workspace.stdout.file) else 7
        copy = f"tee -a {file} >&{descriptor}" if workspace.resources._script else f"cat >>{file}"
        code += _RELAY.format(copy=copy, pipe=pipe, relaying=relaying)
    return f"{code}exec 5<{relaying}\n"


def _results(workspace: Workspace) -> str:
    """Return code that records what a manager must see on a slow disk before the job is done."""
    if not workspace.job.is_batch:
        return ""
    lines = [
        f"echo size {stream.name} $(command -p wc -c <{_quoted(workspace, stream.file)})"
        for stream in filter(workspace.is_spooled, workspace.streams)
    ]
    lines += [
        f"[ -e {quote(str(source))} ] && echo result {number}"
        for number, source in enumerate(workspace.description.outputs)
        if isinstance(source, Path)
    ]
    return "{\n" + "\n".join(lines) + '\n} >>"$gramway_record"\n' if lines else ""


def _quoted(workspace: Workspace, path: Path) -> str:
    """Return a path as the job script sees it, quoted for the shell."""
    return quote(str(workspace.as_seen_by_job(path)))
