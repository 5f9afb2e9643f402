"""The part of the job script that starts one process: its directory, environment and limits."""

import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from shlex import quote

from adapters import signals
from jobmanager.actions import live_input, progress
from jobmanager.model.job import PARENT_VARIABLE
from jobmanager.script import container, leftovers, task_code, warning_timer
from jobmanager.workspace import barrier
from jobmanager.workspace.input_record import InputRecord
from jobmanager.workspace.layout import Workspace

_CPU_GRACE_SECONDS = 2  # between SIGXCPU and SIGKILL

# Names that some shell holds read-only, checks, or rewrites, and the script's own.
_SHELL_OWNED = re.compile(
    r"BASH.*|E?UID|PPID|OPTIND|SHELLOPTS|SHLVL|LINENO|RANDOM|SECONDS|_|gramway_.*"
)

# The script must survive a signal that is meant for the program, to record its exit status.
IGNORE_SIGNALS = f"trap '' {signals.ALL}"

_FUNCTION = """\
gramway_process() {{
{start_feeding}{start_timer}  {record_signals}
  (
    trap - {signals}
{before}    trap 'echo unstarted >>"$gramway_record"' EXIT
    cd -P {directory} || exit
    unset OLDPWD
    exec {redirections}
    export GRAMWAY_RANK="$1"
{settings}
    exec {command}
  )
  gramway_status=$?
{stop_timer}{stop_feeding}{end_leftovers}{check_start}{after}\
  {{ echo "status $1 $gramway_status";{times} }} >>"$gramway_record"
  [ $gramway_status -le 128 ] || echo "cpu limit $(ulimit -S -t)" >>"$gramway_record"
}}
"""
_FIND_PROGRAM = """\
for gramway_program in {places} {name}; do [ ! -f "$gramway_program" ] || break; done"""
_CHECK_PROGRAM = """\
command -v "$gramway_program" >/dev/null || [ -f "$gramway_program" ] ||
  { echo "not found" >>"$gramway_record"; exit 127; }"""


def signal_traps(names: str, *, stops_worker: bool = False) -> str:
    """Return traps that record these signals. They run once the awaited command has ended."""
    lines = {name: "signalled" if name == "TERM" else f"warned {name}" for name in names.split()}
    stop = "; gramway_stop=yes" if stops_worker else ""
    return "\n".join(
        f"""trap 'echo {line} >>"$gramway_record"{stop}' {name}""" for name, line in lines.items()
    )


def limits(workspace: Workspace, limits_memory: bool) -> list[str]:
    """Return commands that set the job's limits. They fail only where a lower limit is in force."""
    commands = []
    if seconds := math.ceil(workspace.resources.cpu_seconds or 0):
        commands += [f"ulimit -t {seconds + _CPU_GRACE_SECONDS}", f"ulimit -S -t {seconds}"]
    if limits_memory and workspace.resources.max_megabytes:
        commands.append(f"ulimit -v {workspace.resources.max_megabytes << 10}")
    return commands


def function(
    workspace: Workspace, outputs: str, limits_memory: bool, is_launched: bool = False
) -> str:
    """Return the shell function that runs one process. Its argument is the rank.

    If a launcher stops its own processes, that is not recorded as a kill.
    """
    description = workspace.description
    has_stdin = is_launched and workspace.is_mpi  # An MPI launcher provides it.
    is_fed = description.is_interactive and not has_stdin
    program, is_task = InputRecord(workspace).program, bool(description.array)
    word, finding = _program_word(workspace, program)
    settings = _indented([*_settings(workspace, limits_memory), *finding])
    warning = description.restarts.warning
    ends_leftovers = warning or description.restarts.may_restart
    notes = [warning_timer.NOTE_PID] if warning else []
    notes += [leftovers.MARK] if ends_leftovers else []
    if workspace.resources._script:
        notes.append(f"""/bin/sh -c 'echo $PPID' >"$gramway_folder/{signals.PID_FILE}\"""")
    return _FUNCTION.format(
        record_signals=signal_traps(
            signals.WARNINGS if is_launched else signals.ALL, stops_worker=is_task
        ),
        times="" if is_task else " times;",  # A worker records those of all its tasks.
        signals=signals.ALL,
        before="".join(f"    {line}\n" for line in [*notes, *barrier.before_program(workspace)]),
        after=barrier.after_program(workspace),
        directory=task_code.path_word(workspace, description.directory),
        redirections=f"{'' if has_stdin else stdin_of(workspace)} {outputs}".strip(),
        start_feeding=live_input.start_feeding(workspace, '"$1"') if is_fed else "",
        stop_feeding=live_input.STOP_FEEDING if is_fed else "",
        start_timer=warning_timer.start(workspace),
        stop_timer=warning_timer.STOP if warning else "",
        end_leftovers=leftovers.END if ends_leftovers else "",
        check_start=container.check_start(workspace, settings, word) if description.image else "",
        settings=settings,
        command=" ".join(
            [
                # In a pool, a task's `kill 0` must not reach the workers and the other tasks.
                *(["$gramway_setsid"] if is_task and workspace.job.is_forked else []),
                *map(quote, _env_command(workspace, str(program))),
                *([container.command(workspace)] if description.image else []),
                word,
                *(task_code.word(workspace, text) for text in description.arguments),
            ]
        ),
    )


def _indented(lines: list[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _settings(workspace: Workspace, limits_memory: bool) -> list[str]:
    """Return the lines that set a process's variables and limits."""
    description = workspace.description
    lines = container.find_runtime(workspace) if description.image else []
    # With modules or a set-up, the variables were set before those, which may have changed them.
    lines += [] if description.modules or description.setup else exports(description.environment)
    if "_CONDOR_NPROCS" in description.environment:  # a submit file's parallel job
        lines.append('export _CONDOR_PROCNO="$1"')
    if description.library_path:
        paths = quote(":".join(description.library_path))
        lines.append(f'export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}"{paths}')
    exportable = {k: v for k, v in description.environment.items() if _is_exportable(k)}
    lines += task_code.exports(workspace, exportable) + limits(workspace, limits_memory)
    if description.image:
        names = [*exportable, *(["LD_LIBRARY_PATH"] if description.library_path else [])]
        lines += container.pass_variables(names)
    return lines


def _program_word(workspace: Workspace, program: Path) -> tuple[str, list[str]]:
    """Return the shell word for the program, and the lines that find one with a bare name."""
    if not workspace.description.is_bare_name:
        return task_code.path_word(workspace, program), []
    places = (task_code.path_word(workspace, path) for path in workspace.places_of_bare_name)
    lines = [_FIND_PROGRAM.format(places=" ".join(places), name=quote(workspace.executable.name))]
    if not workspace.description.image:  # A container has a PATH of its own.
        lines += _CHECK_PROGRAM.splitlines()
    return '"$gramway_program"', lines


def stdin_of(workspace: Workspace) -> str:
    """Return the shell redirection for the job's stdin."""
    is_fed = workspace.description.is_interactive
    return f"<{live_input.SOURCE if is_fed else task_code.path_word(workspace, workspace.stdin)}"


def exports(variables: Mapping[str, str], skip: str = "") -> list[str]:
    """Return a shell line for each variable that a shell can export."""
    names = (name for name in variables if _is_exportable(name) and name != skip)
    return [f"export {name}={quote(variables[name])}" for name in names]


def site_variables(workspace: Workspace) -> Mapping[str, str]:
    """Return the variables that the site sets for a job, before its prologue runs."""
    assignment, description = workspace.assignment, workspace.description
    service, user = workspace.host.service, workspace.host.user
    variables = {
        "HOME": workspace.job.spec.home,
        "LOGNAME": user,
        "USER": user,
        "GRAMWAY_JOB_ID": str(workspace.job.id),
        "GRAMWAY_PROGRESS": str(workspace.run_folder / progress.FILE_NAME),
        "GRAMWAY_SIZE": str(description.resources.processes),
        "GLOBUS_GRAM_JOB_CONTACT": workspace.job.spec.contact,
    }
    for number, directory in enumerate(workspace.job.spec.parents.values(), start=1):
        variables.setdefault(PARENT_VARIABLE, directory)
        variables[f"{PARENT_VARIABLE}_{number}"] = directory
    if assignment.proxy:
        variables["X509_USER_PROXY"] = str(workspace.proxy)
    if workspace.job.control.storage_token_id:
        variables["BEARER_TOKEN_FILE"] = str(workspace.storage_token)
    if not workspace.is_remote:
        variables["GLOBUS_LOCATION"] = sys.prefix
        variables["GLOBUS_GASS_CACHE_DEFAULT"] = str(workspace.cache_root)
        variables["X509_CERT_DIR"] = assignment.trust_folder
    if service.prologue or service.epilogue or assignment.setup:
        requested = description.resources.requested()
        variables |= {f"RSL_{name.upper()}": value for name, value in requested.items()}
    variables |= assignment.environment
    if description.scratch:
        variables["SCRATCH_DIRECTORY"] = str(description.scratch)
    if description.remote_io_url:
        variables["GLOBUS_REMOTE_IO_URL"] = str(workspace.remote_io_url)
    return variables


def _is_exportable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _SHELL_OWNED.fullmatch(name)


def _env_command(workspace: Workspace, program: str) -> list[str]:
    """Return an `env` command for the variables that `export` cannot set.

    It is used for no others, because `ps` shows a command line to everybody.
    """
    variables = {**workspace.assignment.environment, **workspace.description.environment}
    others = [f"{name}={value}" for name, value in variables.items() if not _is_exportable(name)]
    if not others:
        return []
    # `env` would take a path with "=" for one more assignment.
    wrapper = ["/usr/bin/nice", "-n", "0"] if "=" in program else []
    return ["/usr/bin/env", "--", *others, *wrapper]
