"""The job script, which is the same for every adapter.

It is run by `sh` as the job's account, and outlives every process of ours. Users' text enters
it only through `shlex.quote`. Its arguments are the folder for its run-once marker, the job's id
at its scheduler and, if the scheduler starts each process by itself, that process's rank.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from adapters import signals
from gram.resources import JobType
from jobmanager.script import launch, process
from jobmanager.script.process import IGNORE_SIGNALS
from jobmanager.workspace import barrier, heartbeat
from jobmanager.workspace.exit_record import FORMAT
from jobmanager.workspace.layout import Workspace

_RELAYING = "relaying.pipe"

_SCRIPT = """\
#!/bin/sh
# Written by gramway for job {job_id}.
gramway_folder={folder}
{claim}
gramway_record=$gramway_folder/record{part}
echo {record_format} >"$gramway_record"
trap '' USR1 USR2 XCPU
{start_heartbeat}export PATH
{environment}
{ignore_signals}
{run}
{epilogue}{results}true >"$gramway_folder/exit{part}"
{stop_heartbeat}{exit}"""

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
{conclude}
{await_relays}"""

# A scheduler that kills a job may signal the program first, and this script a moment later.
_AWAIT_SIGNAL = """\
if [ $gramway_status -gt 128 ] && [ $gramway_status -lt 160 ]; then
  command -p grep -qx signalled "$gramway_record" || command -p sleep 1
fi
"""

# A stream that we send on goes through a pipe. Given the file itself, a program's
# `echo oops >/dev/stderr` would truncate it. If the disk fills up, the program runs on.
_RELAY = """\
{{ command -p cat >>{file} ||
  {{ echo unwritten >>"$gramway_record"; command -p cat >/dev/null; }}
}} 5>{relaying} <{pipe} &
"""

# The relays end with the program, unless it has left a process behind that holds a pipe open.
_AWAIT_RELAYS = """\
PATH=/usr/bin:/bin sleep 2 & gramway_timer=$!
{ read -r _ <&5; kill -KILL $gramway_timer; } & gramway_waiter=$!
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

# Grid Engine takes 99 and 100 for commands, and several schedulers take the higher for signals.
_EXIT = "exit $((gramway_status < 99 ? gramway_status : 1))\n"


@dataclass(frozen=True, kw_only=True)
class Spread:
    """How a job's processes are started. By default, side by side where the script runs."""

    launcher: str | None = None  # shell code that runs "$@" once for each
    is_by_scheduler: bool = False  # it runs the whole script once for each
    limits_memory: bool = True


def spread_by(space: Workspace, adapters_launcher: str | None = None) -> str | None:
    """The launcher for a job: the site's, or else that of its adapter."""
    resources, service = space.description.resources, space.host.service
    is_mpi = resources.job_type is JobType.MPI
    if text := service.mpi_launcher if is_mpi else resources.processes > 1 and service.launcher:
        return text.strip().replace("{count}", str(resources.count)) + ' "$@"'
    return adapters_launcher


def write_script(space: Workspace, spread: Spread) -> None:
    for name, text in render(space, spread).items():
        space.disk.write(space.there / name, [os.fsencode(text)], 0o600)


def make_pipes(space: Workspace) -> None:
    """For a script on this host, which would otherwise need a process to do so."""
    if pipes := _pipes(space):
        for pipe in [*pipes.values(), space.folder / _RELAYING]:
            with suppress(FileExistsError):
                os.mkfifo(pipe, 0o600)


def gather_output(space: Workspace) -> None:
    """Add the output of processes that were killed before they could add it themselves."""
    with suppress(OSError):
        names = space.disk.names(space.there)
        for stream in space.streams:
            for name in sorted(filter(re.compile(rf"{stream.name}\.[\d.]+").fullmatch, names)):
                with space.disk.appending(space.as_seen_by_job(stream.file)) as append:
                    for chunk in space.disk.read(space.there / name):
                        append(chunk)
                space.disk.remove(space.there / name)


def render(space: Workspace, spread: Spread) -> dict[str, str]:
    """The text of each file, by its name."""
    service, resources = space.host.service, space.description.resources
    common = {"job_id": space.job_id, "folder": quote(str(space.there))}
    once = "" if resources.requeue else "set -C\n"
    if spread.is_by_scheduler:
        claim = launch.CLAIM_RANK.format(
            size=resources.processes,
            once=once,
            note='"$2"',
            marker="$gramway_folder/$1/started",
            again='echo >"$gramway_folder/$1/again"; ',
        )
    else:
        claim = _CLAIM.format(once=once)
    part = ".$gramway_rank" if spread.is_by_scheduler else ""
    if resources.requeue:
        claim += f'\ncommand -p rm -f "$gramway_folder/exit{part}"'
        claim += barrier.before_requeued_run(space, part[1:] or "*")
    epilogue = _EPILOGUE.format(code=quote(service.epilogue)) if service.epilogue else ""
    preparations = service.prologue, space.assignment.setup and f"set -e\n{space.assignment.setup}"
    prologues = (_PROLOGUE.format(code=quote(code), part=part) for code in preparations if code)
    environment = "\n".join([*process.site_exports(space), *prologues])
    files = {
        space.script.name: _SCRIPT.format(
            **common,
            claim=claim,
            part=part,
            record_format=quote(FORMAT),
            environment=launch.saving(environment) if spread.launcher else environment,
            start_heartbeat=heartbeat.start(space),
            stop_heartbeat=heartbeat.stop(space),
            ignore_signals=IGNORE_SIGNALS,
            run=(_run_as_task if spread.is_by_scheduler else _run)(space, spread),
            epilogue=epilogue,
            results=_results(space),
            exit=_EXIT,
        )
    }
    if spread.launcher:
        files[launch.PROCESS_FILE] = launch.process_script(space, spread.limits_memory)
    return files


def _pipes(space: Workspace) -> dict[Path, Path]:
    spooled = filter(space.is_spooled, space.streams)
    return {each.file: each.file.with_suffix(".pipe") for each in spooled}


def _run(space: Workspace, spread: Spread) -> str:
    pipes = _pipes(space)
    stdout, stderr = (_there(space, pipes.get(each.file, each.file)) for each in space.streams)
    outputs = f">>{stdout} 2>>{stderr} 3>&- 4>&-"
    if spread.launcher:
        function, processes = "", launch.launch(space, spread.launcher, outputs)
    else:
        function = process.function(space, outputs, spread.limits_memory)
        # As a pipeline, because `&` would have them ignore SIGINT and SIGQUIT.
        ranks = range(space.description.resources.processes)
        processes = " |\n".join(f"gramway_process {rank}" for rank in ranks)
    return function + _RUN.format(
        start_relays=_relays(space, pipes),
        record_signals=process.recording(signals.ALL),
        ignore_signals=IGNORE_SIGNALS,
        processes=processes,
        conclude=_conclude(space),
        hold_pipes=" ".join(
            f"{n}>{_there(space, pipe)}" for n, pipe in enumerate(pipes.values(), 3)
        ),
        await_relays=_AWAIT_RELAYS if pipes else "",
    )


def _conclude(space: Workspace) -> str:
    """Return the code that finds the job's status once its processes have ended."""
    return _STATUS + (_AWAIT_SIGNAL if space.assignment.job.is_batch else "") + IGNORE_SIGNALS


def _run_as_task(space: Workspace, spread: Spread) -> str:
    parts = {
        each.file: f'"$gramway_folder/{each.name}.$gramway_rank"'
        for each in reversed(space.streams)
        if each.file != Path(os.devnull)
    }
    stdout, stderr = (parts.get(each.file, os.devnull) for each in space.streams)
    redirections = f">>{stdout} 2>>{stderr}"
    appends = (_APPEND.format(part=part, file=_there(space, file)) for file, part in parts.items())
    return (
        process.function(space, redirections, spread.limits_memory)
        + f'gramway_process "$gramway_rank"\n{_conclude(space)}\n'
        + "".join(appends)
    )


def _relays(space: Workspace, pipes: dict[Path, Path]) -> str:
    if not pipes:
        return ""
    relaying = _there(space, space.folder / _RELAYING)
    names = " ".join([*(_there(space, pipe) for pipe in pipes.values()), relaying])
    relays = (
        _RELAY.format(file=_there(space, file), pipe=_there(space, pipe), relaying=relaying)
        for file, pipe in pipes.items()
    )
    make = f"[ -p {relaying} ] || command -p mkfifo -m 600 {names} || exit 1\n"
    return f"{make}{''.join(relays)}exec 5<{relaying}\n"


def _results(space: Workspace) -> str:
    """What the manager must be able to see, on a disk that lags, before it calls the job done."""
    if not space.assignment.job.is_batch:
        return ""
    lines = [
        f"echo size {stream.name} $(command -p wc -c <{_there(space, stream.file)})"
        for stream in filter(space.is_spooled, space.streams)
    ]
    lines += [
        f"[ -e {quote(str(source))} ] && echo result {number}"
        for number, source in enumerate(space.description.outputs)
        if isinstance(source, Path)
    ]
    return "{\n" + "\n".join(lines) + '\n} >>"$gramway_record"\n' if lines else ""


def _there(space: Workspace, path: Path) -> str:
    return quote(str(space.as_seen_by_job(path)))
