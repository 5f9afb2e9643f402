"""A subjob's barrier. It works through the job's folder, which every node can reach.

Each process writes its host to `arrived/RANK` and waits for the file `release`. That file is shell
code which sets the variables about the other processes, so the program needs no change.
"""

import os
from contextlib import suppress
from importlib.resources import files
from shlex import quote

from gram.errors import Code, GramError
from gram.subjob import MAX_HOSTS_LENGTH, MAX_WORLD_SIZE, World, host_runs, pack_hosts
from jobmanager.model.job import Job
from jobmanager.workspace.failures import failing_as
from jobmanager.workspace.layout import Workspace

_PEER = files("duroc").joinpath("peer.sh").read_bytes()
_LONGEST_VARIABLE = 100_000  # Linux allows at most 128 KiB.

_CHECK_IN = """\
gramway_place=$gramway_folder/arrived/$1{open_pipe}
command -p uname -n >"$gramway_place" || exit
until [ -e "$gramway_folder/release" ]; do
  [ -d "$gramway_folder/arrived" ] || exit 1
  {wait}
done
exec 7<&-
. "$gramway_folder/release"
"""
_SLEEP = ': "$gramway_folder"/none*; command -p sleep 0.04'  # A listing refreshes the NFS cache.


def has_peers(workspace: Workspace) -> bool:
    """True if the job is a subjob or has several processes, which may exchange messages."""
    part = workspace.description.part
    return bool(part.label) or part.has_barrier or workspace.resources.processes > 1


def make_files(workspace: Workspace) -> None:
    """Make the folders and files for the barrier and for messages, if the job needs them."""
    if not has_peers(workspace):
        return
    has_barrier = workspace.description.part.has_barrier
    for name in ["post", "post/out", "arrived"] if has_barrier else ["post", "post/out"]:
        workspace.disk.make_folder(workspace.run_folder / name)
    workspace.disk.write(workspace.run_folder / "peer", [_PEER], 0o700)
    if has_barrier and not workspace.job.is_batch:
        with suppress(FileExistsError):
            os.mkfifo(workspace.folder / "release.pipe", 0o600)


def before_program(workspace: Workspace) -> list[str]:
    """Return the shell lines that each process runs before its program. Its rank is `$1`."""
    if not has_peers(workspace):
        return []
    part, size = workspace.description.part, workspace.resources.processes
    variables = {"GRAMWAY_PEER": str(workspace.run_folder / "peer")}
    if part.label:
        variables["GLOBUS_DUROC_SUBJOB_INDEX"] = str(part.index)
        variables["GRAMWAY_SUBJOB_LABEL"] = part.label
    lines = [*_exports(variables), f"gramway_first=0 gramway_all={size}"]
    if part.has_barrier and workspace.job.is_batch:  # A FIFO does not work across hosts.
        lines += _CHECK_IN.format(open_pipe="", wait=_SLEEP).splitlines()
    elif part.has_barrier:
        open_pipe = '; exec 7<>"$gramway_folder/release.pipe"'
        lines += _CHECK_IN.format(open_pipe=open_pipe, wait="read -r _ <&7").splitlines()
    if part.is_independent:
        own = 'GRAMWAY_WORLD_RANK=0 GRAMWAY_WORLD_SIZE=1 GRAMWAY_POST="$gramway_folder/post/$1"'
        return [*lines, "unset GRAMWAY_WORLD_HOSTS GRAMWAY_WORLD_FILE", f"export {own}"]
    rank = 'GRAMWAY_WORLD_RANK=$((gramway_first + $1)) GRAMWAY_WORLD_SIZE="$gramway_all"'
    return [*lines, f'export {rank} GRAMWAY_POST="$gramway_folder/post"']


def after_program(workspace: Workspace) -> str:
    """Return shell code that marks a process's exit, so that no other waits for its message."""
    return (
        '  echo 2>/dev/null >"$gramway_folder/post/out/left.$1"\n' if has_peers(workspace) else ""
    )


def before_requeued_run(workspace: Workspace, rank: str) -> str:
    """Return shell code that removes the files of an earlier run. `rank` may be a pattern."""
    places = f'"$gramway_folder"/arrived/{rank} "$gramway_folder"/post/out/left.{rank}'
    return f"\ncommand -p rm -f {places}" if has_peers(workspace) else ""


def has_exited_process(workspace: Workspace) -> bool:
    names = workspace.disk.names_if_any(workspace.run_folder / "post/out")
    return any(name.startswith("left.") for name in names)


def arrived_hosts(workspace: Workspace) -> str:
    """Return the hosts once every process is at the barrier, or else "". Raises `GramError`."""
    ranks, folder = range(workspace.resources.processes), workspace.run_folder / "arrived"
    with suppress(OSError):
        if set(workspace.disk.names(folder)).issuperset(map(str, ranks)):
            lines = [workspace.disk.first_chunk(folder / str(rank)) for rank in ranks]
            if not all(line.endswith(b"\n") for line in lines):
                return ""
            hosts = pack_hosts(os.fsdecode(line).strip() for line in lines)
            if len(hosts) > MAX_HOSTS_LENGTH or len(ranks) > MAX_WORLD_SIZE:
                message = "the job has too many hosts or processes for one subjob; split it"
                raise GramError(Code.BAD_COUNT, message)
            return hosts
    return ""


def world_of(workspace: Workspace, job: Job) -> World:
    """Return the subjobs that the job can exchange messages with, which may be only itself."""
    index, world = workspace.description.part.index, job.control.world
    assert world
    return world if index in world.hosts else World({index: job.status.hosts}, is_relayed=False)


def release(workspace: Workspace, job: Job) -> None:
    """Release the job's processes from the barrier. This is safe to repeat. Raises `GramError`."""
    world, index = world_of(workspace, job), workspace.description.part.index
    places = [
        (subjob, host)
        for subjob, hosts in sorted(world.hosts.items())
        for host, count in host_runs(hosts)
        for _ in range(count)
    ]
    hosts = " ".join(dict.fromkeys(host for _, host in places))
    variables = {
        "GRAMWAY_WORLD_FILE": str(workspace.run_folder / "world"),
        "GRAMWAY_WORLD_HOSTS": hosts if len(hosts) < _LONGEST_VARIABLE else "",
        "GRAMWAY_RELAYED": "yes" if world.is_relayed else "no",
    }
    rank_line = f"gramway_first={world.ranks[index].start} gramway_all={world.size}"
    code = "\n".join([*_exports(variables), rank_line, ""])
    table = "".join(f"{rank} {subjob} {host}\n" for rank, (subjob, host) in enumerate(places))
    with failing_as(Code.IO, "cannot release the job's processes"):
        workspace.disk.write(workspace.run_folder / "world", [table.encode()], 0o600)
        workspace.disk.write(workspace.run_folder / "release", [os.fsencode(code)], 0o600)
    flags = os.O_WRONLY | os.O_NONBLOCK  # The open fails if no process waits on the pipe.
    with suppress(OSError), open(os.open(workspace.folder / "release.pipe", flags), "wb") as pipe:
        os.set_blocking(pipe.fileno(), True)
        pipe.write(b"\n" * workspace.resources.processes)


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in variables.items()]
