"""The questions that an SSH site asks its cluster: the account, the home and the programs."""

import re
from pathlib import Path
from typing import Any

from adapters.commands import Command
from adapters.errors import Unavailable
from adapters.service import CONTAINER_RUNTIMES, OwnLogin, Service, Ssh
from adapters.ssh.shell import SshShell
from gram.errors import Code, GramError

# The first scheduler whose command is found is the default. Slurm may also provide PBS's commands.
SCHEDULER_COMMANDS = {
    "slurm": "sbatch",
    "lsf": "bsub",
    "gridengine": "qconf",
    "pbs": "pbsnodes",
    "condor": "condor_submit",
}
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}", re.ASCII)
_FIND = 'id -un; for name; do command -v "$name" >/dev/null && echo "$name"; done; true'


def describe_cluster(login: OwnLogin, scratch: str) -> dict[str, Any]:
    """Ask the cluster, after the login. `scratch` may hold variables. Raises `GramError`."""
    seconds = Service.command_seconds
    shell = SshShell(Ssh(host=login.address, own_login=login), "", Path(login.folder), seconds)

    def value_of(name: str) -> str:
        if not (value := shell.run(Command(["printenv", name]), seconds).stdout.removesuffix("\n")):
            message = f"${name} is not set in your login at {login.address}"
            raise GramError(Code.NO_DIRECTORY, f"{message}; write out the scratch folder's path")
        return value

    try:
        find = Command(
            ["/bin/sh", "-c", _FIND, "sh", *SCHEDULER_COMMANDS.values(), *CONTAINER_RUNTIMES]
        )
        user, *found = shell.run(find, seconds).stdout.split("\n")
        home = value_of("HOME")
        folder = _VARIABLE.sub(lambda match: value_of(match[1] or match[2]), scratch)
        shell.sftp().close()
        shell.close_sessions()
    except Unavailable as error:
        raise GramError(Code.CANNOT_CONNECT, str(error)) from None
    return {
        "user": user,
        "home": home,
        "schedulers": [name for name, command in SCHEDULER_COMMANDS.items() if command in found],
        "runtime": next((name for name in CONTAINER_RUNTIMES if name in found), ""),
        "scratch_setting": scratch,
        "scratch": folder and str(Path(home, folder.removeprefix("~/"))),
    }
