"""The part of the job script that makes one process: its directory, environment and limits."""

import math
import re
import sys
from collections.abc import Mapping
from shlex import join, quote

from adapters import signals
from gram.resources import JobType
from jobmanager.tasks import live_input, progress
from jobmanager.workspace import barrier
from jobmanager.workspace.input_record import Inputs
from jobmanager.workspace.layout import Workspace

_CPU_GRACE_SECONDS = 2  # between SIGXCPU and SIGKILL

# Names that some shell holds read-only, checks, or rewrites, and the script's own.
_SHELL_OWNED = re.compile(
    r"BASH.*|E?UID|PPID|OPTIND|SHELLOPTS|SHLVL|LINENO|RANDOM|SECONDS|_|gramway_.*"
)

#: A signal that is meant for the program must not cost us its exit status.
IGNORE_SIGNALS = f"trap '' {signals.ALL}"

_FUNCTION = """\
gramway_process() {{
{start_feeding}  {record_signals}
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
{stop_feeding}{after}  {{ echo "status $1 $gramway_status"; times; }} >>"$gramway_record"
  [ $gramway_status -le 128 ] || echo "cpu limit $(ulimit -S -t)" >>"$gramway_record"
}}
"""


def recording(names: str) -> str:
    """Return traps that record these signals. They run once the awaited command has ended."""
    lines = {name: "signalled" if name == "TERM" else f"warned {name}" for name in names.split()}
    return "\n".join(
        f"""trap 'echo {line} >>"$gramway_record"' {name}""" for name, line in lines.items()
    )


def function(
    space: Workspace, outputs: str, limits_memory: bool, *, is_launched: bool = False
) -> str:
    """Its argument is the rank. If a launcher ends its own processes, that is no kill."""
    description = space.description
    has_stdin = is_launched and description.resources.job_type is JobType.MPI  # from its launcher
    is_fed = description.is_interactive and not has_stdin
    program, settings = str(Inputs(space).program), request_exports(space)
    if "_CONDOR_NPROCS" in description.environment:  # a submit file's parallel job
        settings.append('export _CONDOR_PROCNO="$1"')
    if description.library_path:
        folders = quote(":".join(description.library_path))
        settings.append(
            f'export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}"{folders}'
        )
    # These fail only where a lower limit is in force already.
    if seconds := math.ceil(description.resources.cpu_seconds or 0):
        settings += [f"ulimit -t {seconds + _CPU_GRACE_SECONDS}", f"ulimit -S -t {seconds}"]
    if limits_memory and (megabytes := description.resources.max_megabytes):
        settings.append(f"ulimit -v {megabytes << 10}")
    return _FUNCTION.format(
        record_signals=recording(signals.WARNINGS if is_launched else signals.ALL),
        signals=signals.ALL,
        before="".join(f"    {line}\n" for line in barrier.before_program(space)),
        after=barrier.after_program(space),
        directory=quote(str(description.directory)),
        redirections=f"{'' if has_stdin else stdin_of(space)} {outputs}".strip(),
        start_feeding=live_input.start_feeding(space, '"$1"') if is_fed else "",
        stop_feeding=live_input.STOP_FEEDING if is_fed else "",
        settings="\n".join(f"    {line}" for line in settings),
        command=join([*_through_env(space, program), program, *description.arguments]),
    )


def stdin_of(space: Workspace) -> str:
    """As a redirection."""
    return f"<{live_input.SOURCE if space.description.is_interactive else quote(str(space.stdin))}"


def site_exports(space: Workspace) -> list[str]:
    """These come before the prologue."""
    variables = _site_variables(space).items()
    return [f"export {name}={quote(value)}" for name, value in variables if _is_exportable(name)]


def request_exports(space: Workspace, but: str = "") -> list[str]:
    return [
        f"export {name}={quote(value)}"
        for name, value in space.description.environment.items()
        if _is_exportable(name) and name != but
    ]


def _site_variables(space: Workspace) -> Mapping[str, str]:
    assignment, description, service = space.assignment, space.description, space.host.service
    account = assignment.job.spec.account
    user = service.ssh.user_for(account) if service.ssh else account
    variables = {
        "HOME": assignment.job.spec.home,
        "LOGNAME": user,
        "USER": user,
        "GRAMWAY_JOB_ID": str(space.job_id),
        "GRAMWAY_PROGRESS": str(space.there / progress.FILE_NAME),
        "GRAMWAY_SIZE": str(description.resources.processes),
        "GLOBUS_GRAM_JOB_CONTACT": assignment.job.spec.contact,
    }
    if assignment.proxy:
        variables["X509_USER_PROXY"] = str(space.proxy)
    if not space.is_remote:
        variables["GLOBUS_LOCATION"] = sys.prefix
        variables["GLOBUS_GASS_CACHE_DEFAULT"] = str(space.cache_root)
        variables["X509_CERT_DIR"] = assignment.trust_folder
    if service.prologue or service.epilogue or assignment.setup:
        asked = description.resources.requested()
        variables |= {f"RSL_{name.upper()}": value for name, value in asked.items()}
    variables |= assignment.environment
    if description.scratch:
        variables["SCRATCH_DIRECTORY"] = str(description.scratch)
    if description.remote_io_url:
        variables["GLOBUS_REMOTE_IO_URL"] = str(space.remote_io_url)
    return variables


def _is_exportable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _SHELL_OWNED.fullmatch(name)


def _through_env(space: Workspace, program: str) -> list[str]:
    """Only for what `export` cannot do, because `ps` shows a command line to everybody."""
    variables = {**space.assignment.environment, **space.description.environment}
    others = [f"{name}={value}" for name, value in variables.items() if not _is_exportable(name)]
    if not others:
        return []
    # `env` would take a path with "=" for one more assignment.
    shield = ["/usr/bin/nice", "-n", "0"] if "=" in program else []
    return ["/usr/bin/env", "--", *others, *shield]
