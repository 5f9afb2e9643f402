"""The fork service, which runs jobs as processes on the site's own host.

The job script's standard input is the writing end of a FIFO in the job's folder. The FIFO is a lock
that cannot go stale. It is also an event: a process that opens the reading end, at any later time,
sees a hang-up at the moment when the script ends.
"""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from adapters import processes
from adapters.descriptors import readable
from adapters.directives import check_batch_script, check_supported
from adapters.errors import Unsupported
from adapters.service import Service
from gram.resources import Resources

_UNKNOWN_PID = "unknown"
_PATH = "/usr/local/bin:/usr/bin:/bin"
# Fork has one queue and no accounting.
SUPPORTED = ("queue", "project", "priority", "min_memory", "cpus", "host_memory")


@dataclass(frozen=True)
class ForkJob:
    """The id and the files of a job on the fork service."""

    job_id: int
    folder: Path
    script: Path
    script_log: Path
    start_marker: Path  # the script creates this first, and does nothing if it already exists


@dataclass(frozen=True)
class RunningScript:
    """The state of a job script that is still running."""

    ended: int  # a descriptor that turns readable when the script ends; the caller closes it
    is_suspended: bool


def check(resources: Resources) -> None:
    """Raise `Unsupported` if the fork service cannot provide these resources."""
    check_batch_script(resources, "", Service(name="fork"))
    if (resources.host_count or 1) > 1:
        raise Unsupported("host_count", "cannot exceed 1 on fork; use a batch service")
    check_supported(resources, SUPPORTED, "fork")
    if resources.cpus and resources.cpus > (cpus := psutil.cpu_count() or 1):
        raise Unsupported("cpus", f"exceeds this host's CPUs; give at most {cpus}")
    if resources.host_megabytes:
        total = psutil.virtual_memory().total >> 20
        if resources.host_megabytes > total:
            raise Unsupported("host_memory", f"exceeds this host's memory; give at most {total}")
    if resources.min_megabytes:
        available = psutil.virtual_memory().total // resources.processes >> 20
        if resources.min_megabytes > available:
            raise Unsupported("min_memory", f"exceeds this host's memory; give at most {available}")


class Fork:
    """The operations on a job's local processes.

    A manager can die between any two calls, so all state is kept in the job's folder.
    """

    def find(self, job: ForkJob) -> str | None:
        """Return the job's id if an earlier manager started the job before it died."""
        # The order matters: a script that is not alive can no longer create its marker.
        reader = _open_if_held(_fifo(job))
        if reader is not None:
            os.close(reader)
        return _UNKNOWN_PID if reader is not None or job.start_marker.exists() else None

    def submit(self, job: ForkJob) -> str:
        """Start the job script, and return its pid.

        No Python code runs between fork and exec, so Python can avoid copying this process.
        """
        with suppress(FileExistsError):
            os.mkfifo(_fifo(job), 0o600)
        with (
            open(_fifo(job), "r+b", buffering=0) as alive,
            job.script_log.open("ab", buffering=0) as log,
            processes.mark_children(job.job_id),
        ):
            script = subprocess.Popen(
                _command(job),
                stdin=alive,
                stdout=log,
                stderr=log,
                cwd="/",
                env={processes.VARIABLE: str(job.job_id), "PATH": _PATH},
                start_new_session=True,
            )
        script.returncode = 0  # otherwise `subprocess` would wait for the pid long after its reuse
        return str(script.pid)

    def observe(self, job: ForkJob) -> RunningScript | None:
        """Return the script's state, or None if it has ended. The exit record has the outcome."""
        ended = _open_if_held(_fifo(job))
        return None if ended is None else RunningScript(ended, _suspended_marker(job).exists())

    def cancel(self, job: ForkJob, scheduler_id: str, grace_seconds: float) -> None:
        """Stop all of the job's processes, and wait until none runs. The job may have ended."""
        find = partial(processes.of_job, job.job_id, job.folder.parent)
        if script := _find_script(job, scheduler_id):
            processes.suspend(lambda: [script])  # so that it starts no epilogue
        processes.terminate(
            lambda: [process for process in find() if process != script], grace_seconds
        )
        if script:
            processes.kill(script)

    def suspend(self, job: ForkJob) -> None:
        _suspended_marker(job).touch()
        processes.suspend(partial(processes.of_job, job.job_id))

    def resume(self, job: ForkJob) -> None:
        processes.resume(partial(processes.of_job, job.job_id))
        _suspended_marker(job).unlink()


def terminate_job(job_id: int, grace_seconds: float) -> None:
    processes.terminate(partial(processes.of_job, job_id), grace_seconds)


def await_writers(fifo: Path, seconds: float) -> None:
    """Wait until no process holds the writing end of a FIFO, or until the time is up."""
    if (reader := _open_if_held(fifo)) is not None:
        readable([reader], seconds)
        os.close(reader)


def _command(job: ForkJob) -> list[str]:
    return ["/bin/sh", str(job.script), str(job.start_marker.parent.relative_to(job.folder))]


def _find_script(job: ForkJob, pid: str) -> psutil.Process | None:
    """Find the job script's process. Its subshells look the same, but are not session leaders."""
    pids = [int(pid)] if pid.isdigit() else [child.pid for child in processes.of_job(job.job_id)]
    for leader in filter(None, map(partial(processes.session_leader, job.job_id), pids)):
        with suppress(psutil.Error):
            if leader.cmdline()[-2:] == _command(job)[-2:]:  # It may have changed to bash.
                return leader
    return None


def _suspended_marker(job: ForkJob) -> Path:
    return job.folder / "suspended"


def _fifo(job: ForkJob) -> Path:
    return job.folder / "alive"


def _open_if_held(fifo: Path) -> int | None:
    """Return the reading end of a FIFO, or None if no process holds the writing end."""
    try:
        reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        while os.read(reader, 4096):
            pass
    except BlockingIOError:
        return reader
    os.close(reader)
    return None
