"""The record that the job script leaves when all of its processes have ended.

It has these lines:

    exit record 1
    status RANK CODE    then the two lines of `times`
    cpu limit SECONDS   the limit that the script inherited, if a process died of a signal
    launcher CODE       if there was one; `launched` comes from each process that it started
    skipped             a job that it depends on had not succeeded
    succeeded           at an SSH site, the jobs that depend on this one may run
    setup failed        the job's own modules or set-up failed
    not found           the program was not on the PATH
    no runtime          the container runtime was not on the PATH
    checkpointed        the attempt has ended at a checkpoint
    unsaved             a checkpoint could not be saved
    unrestored          the directory could not be saved, or put back for another attempt
    exhausted           the scheduler has started the script after the last attempt
    warning sent        the program has got the job's own warning signal
    unprepared          the site's prologue failed
    untidy              the site's epilogue failed
    unstarted           a program could not be started
    unwritten           output was lost
    signalled           the script itself got SIGTERM
    warned SIGNAL       it got another signal that schedulers send, which a program may outlive
    size STREAM BYTES   this and the next are for a disk that lags
    result NUMBER       that file to be staged out or fetched exists

The file is `record`, and is complete once an empty file `exit` is beside it. Each process that a
scheduler started by itself has its own pair, with `.RANK` after the names.
"""

import logging
import math
import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Self

from adapters import signals
from adapters.base import KILLED, LIMIT, OVER_CPU_TIME
from gram.errors import Code, GramError
from gram.usage import Usage
from jobmanager.workspace.layout import Workspace

OUTCOME_UNKNOWN = "the outcome is unknown"  # `gramway adapter check` looks for this text

NO_ATTEMPTS_LEFT = "the job has used all of its attempts; raise max_attempts (--max-attempts)"

log = logging.getLogger(__name__)

FORMAT = "exit record 1"

_MAX_BYTES = 64 << 20  # The job can write anything to the record.
_SIGNALLED = 128
# The share of its CPU limit that a process must have used, for each status to mean that limit.
# On a busy host, `times` shows less than the kernel has counted. SIGKILL has other causes too.
_LEAST_USE = {_SIGNALLED + signal.SIGXCPU: 0.5, _SIGNALLED + signal.SIGKILL: 0.9}


class Interrupted(GramError):
    """The job was killed or lost while it ran, so another attempt may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.SYSTEM_CANCELLED, message)


class ExitRecord:
    """A parsed exit record. `parts` has the suffixes of its files."""

    def __init__(self, workspace: Workspace, parts: list[str]) -> None:
        self._workspace, self._last_exit = workspace, workspace.run_folder / f"exit{parts[-1]}"
        self._resources = workspace.resources
        paths = (workspace.run_folder / f"record{part}" for part in parts)
        self._text = "".join(text_of(workspace, path) for path in paths)
        statuses = re.findall(r"^status (\d{1,9}) (\d{1,3})$", self._text, re.MULTILINE)
        self._statuses = dict(sorted((int(rank), min(int(code), 255)) for rank, code in statuses))
        self._codes = [*self._statuses.values(), *self._numbers("launcher")]

    @classmethod
    def find(cls, workspace: Workspace) -> Self | None:
        """Return the job's record, or None if it is not complete."""
        # A listing makes NFS drop its cached "no such file".
        names = set(workspace.disk.names_if_any(workspace.run_folder))
        ranks = range(workspace.resources.processes)
        parts = [""] if "exit" in names else [f".{rank}" for rank in ranks]
        if not names.issuperset(f"exit{part}" for part in parts):
            return None
        record = cls(workspace, parts)
        return record if record._text.startswith(f"{FORMAT}\n") else None

    @staticmethod
    def remove(workspace: Workspace) -> None:
        """Remove the record of the last attempt, before the site submits the job again."""
        for path in (workspace.run_folder / "exit", workspace.script_log):
            workspace.disk.remove(path)

    def received(self, name: str) -> bool:
        """True if the script itself got the signal with this name, such as USR1."""
        return self._has("signalled" if name == "TERM" else f"warned {name}")

    def died_of(self, name: str) -> bool:
        """True if the script got that signal, and a process was killed by it."""
        return self.received(name) and _SIGNALLED + signal.Signals[f"SIG{name}"] in self._codes

    @property
    def was_signalled(self) -> bool:
        """True if the script got a signal to end, or got another signal and a process has died."""
        has_died = any(code > _SIGNALLED for code in self._codes)
        return self.received("TERM") or (has_died and any(map(self.received, signals.ALL.split())))

    @property
    def is_normal_exit(self) -> bool:
        """True if nothing in the record suggests that the job was killed."""
        return not self.was_signalled and max(self._codes, default=0) < _SIGNALLED

    @property
    def died_of_own_warning(self) -> bool:
        """True if the program has not caught the warning signal that the job has asked for."""
        warning = self._workspace.description.restarts.warning
        return bool(warning and self._has("warning sent") and warning.exit_code in self._codes)

    @property
    def has_checkpoint(self) -> bool:
        """True if the attempt has ended at a checkpoint, from which the job is to go on."""
        return self._has("checkpointed")

    def are_results_visible(self) -> bool:
        """True if this host can see all the output and result files that the script saw."""
        workspace, disk = self._workspace, self._workspace.disk
        for stream in workspace.streams:
            size = max(self._numbers(f"size {stream.name}"), default=0)
            if size and workspace.written_size(stream) < size:
                disk.clear_cache()
                with suppress(OSError):  # Opening a file makes NFS ask its server.
                    disk.first_chunk(workspace.as_seen_by_job(stream.file), size)
                if workspace.written_size(stream) < size:
                    return False
        results = dict(enumerate(workspace.description.outputs))
        sources = (results.get(number) for number in self._numbers("result"))
        return all(disk.entry(source) for source in sources if isinstance(source, Path))

    def usage(self, start_marker: Path | None) -> Usage:
        disk = self._workspace.disk
        start, end = start_marker and disk.entry(start_marker), disk.entry(self._last_exit)
        wall = max(0, end.modified - start.modified) if start and end else None
        return Usage(wall_seconds=wall, cpu_seconds=sum(cpu_seconds_in(self._text)))

    def exit_code(self) -> int:
        """Return the exit code of the lowest rank that failed, or of the MPI launcher.

        Raise `GramError` if the record shows that the job has failed.
        """
        workspace, detail = self._workspace, last_script_error(self._workspace)
        if self._has("untidy"):
            log.warning("job %d: the epilogue failed%s", workspace.job.id, detail)
        if self._has("unprepared"):
            message = f"the site's prologue failed{detail}; tell its admin"
            raise GramError(Code.COULD_NOT_RUN, message)
        if self._has("skipped"):
            parents = " or ".join(workspace.job.spec.parents)
            message = f"the job depends on job {parents}, which did not succeed"
            raise GramError(Code.SYSTEM_CANCELLED, message)
        self._check_restarts(detail)
        if self._has("no runtime"):
            runtime = workspace.host.service.container_runtime(workspace.description)
            hint = "load its module with --module, or tell the site's admin"
            raise GramError(
                Code.COULD_NOT_RUN, f"{runtime} was not found on the job's host; {hint}"
            )
        if self._has("setup failed"):
            message = "the job's modules or its setup commands failed; its stderr says why"
            raise GramError(Code.COULD_NOT_RUN, message)
        if self._has("not found"):
            raise GramError(
                Code.NO_EXECUTABLE,
                f"the executable {workspace.executable} was not found, nor is it on the job's "
                "PATH; load its module, or send it from your machine (gramway run ./NAME)",
            )
        if self._has("unstarted"):
            detail = detail or "; its stderr says why"
            in_image = f" in its container, which may lack it or its interpreter{detail}"
            detail = in_image if workspace.description.image else detail
            is_bare = workspace.description.is_bare_name
            program = workspace.executable.name if is_bare else workspace.executable
            raise GramError(Code.COULD_NOT_RUN, f"{program} could not be started{detail}")
        launcher = self._numbers("launcher")[:1]
        is_mpi = workspace.is_mpi and bool(launcher)
        has_all_statuses = len(self._statuses) == self._resources.processes
        if not (self._has("launched") if is_mpi else has_all_statuses):
            raise self._launch_failure(*launcher) if launcher else unknown_outcome(workspace)
        if self._has("unwritten"):
            message = f"some of the job's output was lost{detail}; tell the site's admin"
            raise GramError(Code.OPENING_STDOUT, message)
        if self._hit_cpu_limit():
            raise Interrupted(OVER_CPU_TIME)
        if (warning := workspace.description.restarts.warning) and self.died_of_own_warning:
            raise Interrupted(
                f"the program was {KILLED} by SIG{warning.name}, the warning of its time {LIMIT}; "
                "have it catch the signal and save its work"
            )
        return min(launcher[0], 255) if is_mpi else next(filter(None, self._statuses.values()), 0)

    def _check_restarts(self, detail: str) -> None:
        if self._has("exhausted"):
            raise GramError(Code.SYSTEM_CANCELLED, NO_ATTEMPTS_LEFT)
        if self._has("unsaved"):
            message = f"the job's checkpoint could not be saved{detail}"
            raise GramError(Code.IO, f"{message}; check the names of its files, and your quota")
        if self._has("unrestored"):
            message = f"the job's directory could not be saved or restored{detail}"
            raise GramError(Code.IO, f"{message}; check your quota")

    def _launch_failure(self, code: int) -> GramError:
        if code == 127:
            setting = "mpi_launcher" if self._workspace.is_mpi else "launcher"
            message = f"the job's launcher was not found; ask the site's admin to set {setting}"
        else:
            message = (
                f"the job's launcher exited with {code} when {len(self._statuses)} of "
                f"{self._resources.processes} processes had ended; its stderr says why"
            )
        return GramError(Code.COULD_NOT_RUN, message)

    def _hit_cpu_limit(self) -> bool:
        """True if a process reached the job's own CPU limit, or one that its queue has set."""
        limits = filter(None, [self._resources.cpu_seconds, *self._numbers("cpu limit")])
        if not (limit := min(limits, default=None)):
            return False
        used = max(cpu_seconds_in(self._text), default=0) / limit
        return any(used >= _LEAST_USE.get(code, math.inf) for code in self._statuses.values())

    def _has(self, line: str) -> bool:
        return f"\n{line}\n" in self._text

    def _numbers(self, prefix: str) -> list[int]:
        return list(map(int, re.findall(rf"^{prefix} (\d{{1,18}})$", self._text, re.MULTILINE)))


def cpu_seconds_in(text: str) -> list[float]:
    """Return the CPU time in each line that `times` has printed."""
    time = r"(\d{1,9})m(\d{1,3})[.,]?(\d{0,9})s"
    return [
        sum(int(m) * 60 + float(f"{s}.{part}") for m, s, part in re.findall(time, line[0]))
        for line in re.finditer(f"^{time} {time}$", text, re.MULTILINE)
    ]


def unknown_outcome(workspace: Workspace) -> GramError:
    """Return the error for a job that has left no exit record."""
    if workspace.job.status.is_restored:
        return GramError(
            Code.MAYBE_SUBMITTED,
            "the site was restored from a backup, and the job may have run since that was made; "
            "look for its effects before you submit it again",
        )
    return Interrupted(
        f"the job script ended without recording an exit status, so {OUTCOME_UNKNOWN}; "
        f"it was {KILLED}, the host restarted, or the disk is full{last_script_error(workspace)}",
    )


def last_script_error(workspace: Workspace) -> str:
    """Return the last line of the job script's log in parentheses, or "" if there is none."""
    size = workspace.disk.size(workspace.script_log)
    text = text_of(workspace, workspace.script_log, max(0, size - 1000)) if size else ""
    lines = [line for line in text.splitlines() if not line.startswith("tar: Exiting with")]
    return f" ({lines[-1].removeprefix(f'{workspace.script}: ')})" if lines else ""


def text_of(workspace: Workspace, path: Path, offset: int = 0) -> str:
    data = bytearray()
    with suppress(OSError):
        for chunk in workspace.disk.read(path, offset):
            data += chunk
            if len(data) > _MAX_BYTES:
                break
    return os.fsdecode(bytes(data))
