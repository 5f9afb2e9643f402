"""The job script, which is the same for every adapter, and the exit record that it leaves.

It is run by `sh` as the job's account, and outlives every process of ours. Users' text enters
it only through `shlex.quote`.
"""

import math
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from shlex import join, quote

from gram.errors import Code, GramError
from jobmanager.workspace import Workspace

_RECORD_FORMAT = "exit record 1"
_CPU_GRACE_SECONDS = 2  # between SIGXCPU and SIGKILL

# Names that some shell holds read-only, checks, or rewrites.
_SHELL_OWNED = re.compile(r"BASH.*|E?UID|PPID|OPTIND|SHELLOPTS|SHLVL|LINENO|RANDOM|SECONDS|_")

# Processes run as a pipeline because `&` would have them ignore SIGINT and SIGQUIT.
_TEMPLATE = """\
#!/bin/sh
# Written by gramway for job {job_id}.
set -C
echo $$ >{started} || exit
set +C
# A signal meant for the program must not cost us its exit status.
trap '' HUP INT TERM

process() {{
  (
    trap - HUP INT TERM
    trap {note_unstarted} EXIT
    cd -P {directory} || exit
    unset OLDPWD
    exec <{stdin} >>{stdout} 2>>{stderr} 3>&- 4>&-
    export GRAMWAY_RANK="$1" GRAMWAY_SIZE={size}
{settings}
    exec {command}
  )
  echo "status $1 $?" >>{record}.part
{note_times}}}

echo {record_format} >{record}.part
{start_relays}(
{processes}
) </dev/null 5<&- {hold_pipes}
{await_relays}command -p mv {record}.part {record}
"""

# A stream that we send on goes through a pipe. Given the file itself, a program's
# `echo oops >/dev/stderr` would truncate it. If the disk fills up, the program runs on.
_RELAY = """\
{{ command -p cat >>{file} || {{ echo unwritten >>{record}.part; command -p cat >/dev/null; }}
}} 5>{relaying} <{pipe} &
"""

# The relays end with the program, unless it has left a process behind that holds a pipe open.
_AWAIT_RELAYS = """\
PATH=/usr/bin:/bin sleep 2 & timer=$!
{ read -r _ <&5; kill -KILL $timer; } & waiter=$!
wait $timer 2>/dev/null && kill -KILL $waiter
wait $waiter 2>/dev/null
"""


def write_script(space: Workspace) -> None:
    description, record = space.description, quote(str(space.folder / "exit"))
    environment = _environment(space)
    exported = {name: value for name, value in environment.items() if _is_exportable(name)}
    settings = [f"export {name}={quote(value)}" for name, value in exported.items()]
    others = [f"{name}={value}" for name, value in environment.items() if name not in exported]
    times = quote(str(space.folder / "times"))
    pipes = {
        each.file: each.file.with_suffix(".pipe")
        for each in filter(space.is_spooled, space.streams)
    }
    text = _TEMPLATE.format(
        job_id=space.job_id,
        started=quote(str(space.submission.start_marker)),
        note_unstarted=quote(f"echo unstarted >>{record}.part"),
        directory=quote(str(description.directory)),
        stdin=quote(str(space.stdin)),
        stdout=quote(str(pipes.get(space.stdout.file, space.stdout.file))),
        stderr=quote(str(pipes.get(space.stderr.file, space.stderr.file))),
        start_relays=_relays(space, pipes, record),
        hold_pipes=" ".join(f"{n}>{quote(str(pipe))}" for n, pipe in enumerate(pipes.values(), 3)),
        await_relays=_AWAIT_RELAYS if pipes else "",
        size=description.processes,
        settings="\n".join(f"    {line}" for line in settings + _limits(space)),
        command=join([*_through_env(others, space), str(space.executable), *description.arguments]),
        note_times=f'  times >{times}."$1"\n' if description.max_cpu_seconds else "",
        record=record,
        record_format=_RECORD_FORMAT,
        processes=" |\n".join(f"process {rank}" for rank in range(description.processes)),
    )
    space.submission.script.write_bytes(os.fsencode(text))


def _relays(space: Workspace, pipes: dict[Path, Path], record: str) -> str:
    if not pipes:
        return ""
    relaying = space.folder / "relaying.pipe"
    for pipe in [*pipes.values(), relaying]:
        with suppress(FileExistsError):
            os.mkfifo(pipe, 0o600)
    names = {"record": record, "relaying": quote(str(relaying))}
    relays = (
        _RELAY.format(file=quote(str(file)), pipe=quote(str(pipe)), **names)
        for file, pipe in pipes.items()
    )
    return f"{''.join(relays)}exec 5<{names['relaying']}\n"


def _environment(space: Workspace) -> dict[str, str]:
    assignment, description = space.assignment, space.description
    environment = {
        "HOME": assignment.job.home,
        "LOGNAME": assignment.job.account,
        "USER": assignment.job.account,
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "GLOBUS_LOCATION": sys.prefix,
        "GLOBUS_GRAM_JOB_CONTACT": assignment.job.contact,
        "GLOBUS_GASS_CACHE_DEFAULT": str(space.cache_root),
        "X509_CERT_DIR": assignment.trust_folder,
        "X509_USER_PROXY": str(space.proxy),
        **assignment.environment,
    }
    if description.scratch:
        environment["SCRATCH_DIRECTORY"] = str(description.scratch)
    if description.remote_io_url:
        environment["GLOBUS_REMOTE_IO_URL"] = str(space.remote_io_url)
    environment.update(description.environment)
    if description.library_path:
        folders = filter(None, [environment.get("LD_LIBRARY_PATH"), *description.library_path])
        environment["LD_LIBRARY_PATH"] = ":".join(folders)
    return environment


def _is_exportable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not _SHELL_OWNED.fullmatch(name)


def _through_env(assignments: list[str], space: Workspace) -> list[str]:
    """Only for what `export` cannot do, because `ps` shows a command line to everybody."""
    if not assignments:
        return []
    # `env` would take a path with "=" for one more assignment.
    shield = ["/usr/bin/nice", "-n", "0"] if "=" in str(space.executable) else []
    return ["/usr/bin/env", "--", *assignments, *shield]


def _limits(space: Workspace) -> list[str]:
    lines = []
    if seconds := math.ceil(space.description.max_cpu_seconds or 0):
        lines += [f"ulimit -t {seconds + _CPU_GRACE_SECONDS}", f"ulimit -S -t {seconds}"]
    if megabytes := space.description.max_megabytes:
        lines.append(f"ulimit -v {megabytes << 10}")
    return lines  # they fail only where a lower limit is in force already


def read_exit_code(space: Workspace) -> int:
    """That of the lowest rank that failed, once the script is gone. Raises `GramError`."""
    try:
        lines = (space.folder / "exit").read_text(errors="replace").splitlines()
    except FileNotFoundError:
        lines = []
    found = filter(None, (re.fullmatch(r"status (\d{1,9}) (\d{1,3})", line) for line in lines))
    statuses = dict(sorted((int(each[1]), min(int(each[2]), 255)) for each in found))
    if lines[:1] != [_RECORD_FORMAT] or len(statuses) != space.description.processes:
        raise GramError(
            Code.SYSTEM_CANCELLED,
            "its job script ended without recording an exit status, so the outcome is unknown; "
            f"it was killed, the host restarted, or the disk is full{_last_words(space)}",
        )
    if "unstarted" in lines:
        said = _last_words(space) or "; its stderr says why"
        raise GramError(Code.COULD_NOT_RUN, f"{space.executable} could not be started{said}")
    if "unwritten" in lines:
        message = f"some of its output was lost{_last_words(space)}; tell the site's admin"
        raise GramError(Code.OPENING_STDOUT, message)
    for rank, status in statuses.items():
        if _hit_cpu_limit(space, rank, status):
            raise GramError(
                Code.SYSTEM_CANCELLED,
                f"it reached its limit of {space.description.max_cpu_seconds:g} s of CPU time; "
                "raise max_cpu_time",
            )
    return next(filter(None, statuses.values()), 0)


def _hit_cpu_limit(space: Workspace, rank: int, status: int) -> bool:
    limit = space.description.max_cpu_seconds
    if not limit or status - 128 not in (signal.SIGXCPU, signal.SIGKILL):
        return False
    times = re.findall(r"(\d+)m([\d.]+)s", _tail(space.folder / f"times.{rank}"))
    return sum(int(minutes) * 60 + float(seconds) for minutes, seconds in times) >= 0.9 * limit


def _last_words(space: Workspace) -> str:
    lines = _tail(space.submission.script_log).splitlines()
    return f" ({lines[-1].removeprefix(f'{space.submission.script}: ')})" if lines else ""


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1000))
        return file.read().decode(errors="replace")
    return ""
