"""A subjob's barrier, by way of its folder, which is all that reaches every node.

Each process notes its host in `arrived/RANK` and waits for the file `release`, which is shell
code with what it needs to know of the others. So the program itself needs no change.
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
_LONGEST_VARIABLE = 100_000  # Linux takes no more than 128 KiB

_CHECK_IN = """\
gramway_place=$gramway_folder/arrived/$1{open_bell}
command -p uname -n >"$gramway_place" || exit
until [ -e "$gramway_folder/release" ]; do
  [ -d "$gramway_folder/arrived" ] || exit 1
  {wait}
done
exec 7<&-
. "$gramway_folder/release"
"""
_AWAIT_BELL = "read -r _ <&7"
_AWAIT_A_WHILE = (
    ': "$gramway_folder"/none*; command -p sleep 0.04'  # a listing makes NFS look again
)


def has_peers(space: Workspace) -> bool:
    part = space.description.part
    return bool(part.label) or part.has_barrier or space.description.resources.processes > 1


def furnish(space: Workspace) -> None:
    if not has_peers(space):
        return
    for name in ("post", "post/out", *["arrived"] * space.description.part.has_barrier):
        space.disk.make_folder(space.there / name)
    space.disk.write(space.there / "peer", [_PEER], 0o700)
    if space.description.part.has_barrier and not space.assignment.job.is_batch:
        with suppress(FileExistsError):
            os.mkfifo(space.folder / "release.pipe", 0o600)


def before_program(space: Workspace) -> list[str]:
    """Lines for each process, whose rank is `$1`."""
    if not has_peers(space):
        return []
    part, size = space.description.part, space.description.resources.processes
    known = {"GLOBUS_DUROC_SUBJOB_INDEX": str(part.index), "GRAMWAY_SUBJOB_LABEL": part.label}
    known = {"GRAMWAY_PEER": str(space.there / "peer"), **(known if part.label else {})}
    lines = [*_exports(known), f"gramway_first=0 gramway_all={size}"]
    if part.has_barrier and space.assignment.job.is_batch:  # a FIFO does not reach across hosts
        lines += _CHECK_IN.format(open_bell="", wait=_AWAIT_A_WHILE).splitlines()
    elif part.has_barrier:
        open_bell = '; exec 7<>"$gramway_folder/release.pipe"'
        lines += _CHECK_IN.format(open_bell=open_bell, wait=_AWAIT_BELL).splitlines()
    if part.is_independent:
        own = 'GRAMWAY_WORLD_RANK=0 GRAMWAY_WORLD_SIZE=1 GRAMWAY_POST="$gramway_folder/post/$1"'
        return [*lines, "unset GRAMWAY_WORLD_HOSTS GRAMWAY_WORLD_FILE", f"export {own}"]
    rank = 'GRAMWAY_WORLD_RANK=$((gramway_first + $1)) GRAMWAY_WORLD_SIZE="$gramway_all"'
    return [*lines, f'export {rank} GRAMWAY_POST="$gramway_folder/post"']


def after_program(space: Workspace) -> str:
    """So that no other process waits for its message."""
    return '  echo 2>/dev/null >"$gramway_folder/post/out/left.$1"\n' * has_peers(space)


def before_requeued_run(space: Workspace, rank: str) -> str:
    """Shell code that removes the traces of an earlier run. `rank` may be a pattern."""
    places = f'"$gramway_folder"/arrived/{rank} "$gramway_folder"/post/out/left.{rank}'
    return f"\ncommand -p rm -f {places}" * has_peers(space)


def has_lost_a_process(space: Workspace) -> bool:
    with suppress(OSError):
        return any(name.startswith("left.") for name in space.disk.names(space.there / "post/out"))
    return False


def arrivals(space: Workspace) -> str:
    """The hosts, once every process has checked in. Raises `GramError`."""
    ranks, folder = range(space.description.resources.processes), space.there / "arrived"
    with suppress(OSError):
        if set(space.disk.names(folder)).issuperset(map(str, ranks)):
            notes = [next(space.disk.read(folder / str(rank)), b"") for rank in ranks]
            if not all(note.endswith(b"\n") for note in notes):
                return ""
            hosts = pack_hosts(os.fsdecode(note).strip() for note in notes)
            if len(hosts) > MAX_HOSTS_LENGTH or len(ranks) > MAX_WORLD_SIZE:
                message = "it has too many hosts or processes for one subjob; split it"
                raise GramError(Code.BAD_COUNT, message)
            return hosts
    return ""


def world_of(space: Workspace, job: Job) -> World:
    """One that the others do not know of is a world of its own."""
    index, world = space.description.part.index, job.control.world
    assert world
    return world if index in world.hosts else World({index: job.status.hosts}, is_relayed=False)


def let_go(space: Workspace, job: Job) -> None:
    """It can be done again. Raises `GramError`."""
    world, index = world_of(space, job), space.description.part.index
    places = [
        (other, host)
        for other, hosts in sorted(world.hosts.items())
        for host, count in host_runs(hosts)
        for _ in range(count)
    ]
    hosts = " ".join(dict.fromkeys(host for _, host in places))
    known = {
        "GRAMWAY_WORLD_FILE": str(space.there / "world"),
        "GRAMWAY_WORLD_HOSTS": hosts if len(hosts) < _LONGEST_VARIABLE else "",
        "GRAMWAY_RELAYED": "yes" if world.is_relayed else "no",
    }
    lines = [
        *_exports(known),
        f"gramway_first={world.ranks[index].start} gramway_all={world.size}",
    ]
    table = "".join(f"{rank} {other} {host}\n" for rank, (other, host) in enumerate(places))
    with failing_as(Code.IO, "cannot release its processes"):
        space.disk.write(space.there / "world", [table.encode()], 0o600)
        space.disk.write(space.there / "release", [os.fsencode("\n".join([*lines, ""]))], 0o600)
    with (
        suppress(OSError),
        open(space.folder / "release.pipe", "wb", opener=_without_waiting) as bell,
    ):
        os.set_blocking(bell.fileno(), True)
        bell.write(b"\n" * space.description.resources.processes)


def _without_waiting(path: str, _flags: int) -> int:
    return os.open(path, os.O_WRONLY | os.O_NONBLOCK)


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {name}={quote(value)}" for name, value in variables.items()]
