"""The parts of the job script that run before the user's program: parents, modules and set-up."""

import math
from shlex import join, quote

from jobmanager.script import process
from jobmanager.workspace.layout import Workspace

# Modules, and much of what users run before a program, are written for bash.
_USE_BASH = '[ "$BASH_VERSION" ] || ! command -v bash >/dev/null || exec bash --posix "$0" "$@"\n'

# A job has no `module` command unless it reads the file that a login would. Lmod's file does
# nothing if it sees Slurm's variable, and Debian's profile resets PATH.
_DEFINE_MODULE = """\
command -v module >/dev/null || {
  [ -z "$BASH_VERSION" ] || set +o posix
  gramway_path=$PATH gramway_nodes=$SLURM_NODELIST
  gramway_file=$MODULESHOME/init/${BASH_VERSION:+ba}sh
  [ "$MODULESHOME" ] && [ -r "$gramway_file" ] || gramway_file=/etc/profile
  unset SLURM_NODELIST
  [ ! -r "$gramway_file" ] || . "$gramway_file" </dev/null >/dev/null 2>&1
  [ -z "$gramway_nodes" ] || export SLURM_NODELIST="$gramway_nodes"
  case $PATH in *"$gramway_path"*) ;; *) PATH=$gramway_path:$PATH ;; esac
  [ -z "$BASH_VERSION" ] || set -o posix
}"""

_SET_UP = """\
trap 'echo "setup failed" >>"$gramway_record"; true >"$gramway_folder/exit{part}"; exit 1' EXIT
[ -z "$BASH_VERSION" ] || set +o posix
{steps}
trap - EXIT; set +eu; cd /
[ -z "$BASH_VERSION" ] || set +o pipefail -o posix"""
_STEP = """\
eval {code} </dev/null >>{stdout} 2>>{stderr}
[ $? = 0 ] || exit"""

# Listing a folder makes NFS drop its cached "no such file".
_CHECK_PARENTS = """\
gramway_has_succeeded() {{
  gramway_tries={seconds}
  until command -p ls "$1" 2>/dev/null | command -p grep -qx exit; do
    [ $((gramway_tries -= 1)) -ge 0 ] && command -p sleep 1 || return
  done
  command -p grep -qx succeeded "$1/record"
}}
{conditions} ||
  {{ echo skipped >>"$gramway_record"; true >"$gramway_folder/exit"; exit 1; }}
"""

# These are the rules of `ExitRecord.exit_code`, for a child that starts while the site is off.
_RECORD_SUCCESS = """\
[ $gramway_status = 0 ] && [ "$(command -p grep -c {ended} "$gramway_record")" -ge {count} ] &&
  ! command -p grep -Eqx {failures} "$gramway_record" && echo succeeded >>"$gramway_record"
"""


def _uses_modules(workspace: Workspace) -> bool:
    description = workspace.description
    return bool(description.modules or description.setup or workspace.resources._script)


def choose_shell(workspace: Workspace) -> str:
    return _USE_BASH if _uses_modules(workspace) else ""


def check_parents(workspace: Workspace) -> str:
    """Return code that ends the script unless each job that it depends on has succeeded."""
    conditions = []
    for parent in (parent for parent in workspace.assignment.parents if parent.must_succeed):
        conditions.append(f"gramway_has_succeeded {quote(parent.folder)}")
        if test := workspace.host.scheduler.adapter._shell_test_for_failure(parent.scheduler_id):
            conditions.append(f"! {test}")
    seconds, code = math.ceil(workspace.host.service.lag_seconds), " &&\n".join(conditions)
    return code and _CHECK_PARENTS.format(seconds=seconds, conditions=code)


def record_success(workspace: Workspace) -> str:
    """Return code that tells the job's children in the scheduler that they may run."""
    if not (workspace.job.is_batch and workspace.host.service.uses_own_login):
        return ""
    failures = ["signalled", "unstarted", "unwritten"]
    if name := workspace.host.scheduler.adapter._signal_before_kill:
        failures.append(f"warned {name}")
    return _RECORD_SUCCESS.format(
        ended=quote("^launched$" if workspace.is_mpi else "^status "),
        count=1 if workspace.is_mpi else workspace.resources.processes,
        failures=quote("|".join(failures)),
    )


def before_prologue(workspace: Workspace) -> list[str]:
    return [_DEFINE_MODULE] if _uses_modules(workspace) else []


def after_prologue(
    workspace: Workspace, part: str, limits_memory: bool, outputs: list[str]
) -> list[str]:
    """Return code that loads the job's modules and runs its `setup`, in the job's directory."""
    description = workspace.description
    commands = [*([join(["module", "load", *description.modules])] if description.modules else [])]
    if not (commands := [*commands, *description.setup]):
        return []
    stdout, stderr = outputs
    enter = f"cd -P {quote(str(description.directory))}"
    steps = (
        _STEP.format(code=quote(code), stdout=stdout, stderr=stderr) for code in [enter, *commands]
    )
    # The limits come first, since the user's code is subject to the site's ceilings too.
    limits = process.limits(workspace, limits_memory)
    lines = [*limits, *process.exports(description.environment), *steps]
    return [_SET_UP.format(part=part, steps="\n".join(lines))]
