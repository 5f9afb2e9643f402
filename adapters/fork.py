"""Jobs as processes on the site's own host.

The script's standard input is the writing end of a FIFO in the job's folder. That is a lock
which cannot go stale, and an event too: whoever opens the reading end, at any later time,
sees it hang up at the moment that the script ends.
"""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from adapters import processes
from adapters.directives import check_asked
from adapters.errors import Unsupported
from gram.resources import Resources

_UNKNOWN_PID = "unknown"
_PATH = "/usr/local/bin:/usr/bin:/bin"
HONOURED = ("queue", "project", "priority", "min_memory")  # it has one queue, and charges nobody


@dataclass(frozen=True)
class Submission:
    job_id: int
    folder: Path
    script: Path
    script_log: Path
    start_marker: Path  # the script makes this first, and does nothing if it is there


@dataclass(frozen=True)
class Running:
    ended: int  # a descriptor that turns readable when the script ends; the caller closes it
    is_suspended: bool


def check(resources: Resources) -> None:
    """Raises `Unsupported`."""
    if (resources.host_count or 1) > 1:
        raise Unsupported("host_count", "cannot exceed 1 on fork; use a batch service")
    check_asked(resources, HONOURED, "fork")
    if resources.min_megabytes:
        each = psutil.virtual_memory().total // resources.processes >> 20
        if resources.min_megabytes > each:
            raise Unsupported("min_memory", f"is more than this host has; give at most {each}")


class Fork:
    """A manager can die between any two calls, so what must be remembered is in the folder."""

    def find(self, job: Submission) -> str | None:
        """The job's id, if a manager that died had started it after all."""
        # In this order, because a script that is not alive can no longer make its marker.
        return _UNKNOWN_PID if _is_alive(job) or job.start_marker.exists() else None

    def submit(self, job: Submission) -> str:
        """Nothing runs between fork and exec, which lets Python spare us a copy of ourselves."""
        with suppress(FileExistsError):
            os.mkfifo(_fifo(job), 0o600)
        with (
            open(_fifo(job), "r+b", buffering=0) as alive,
            job.script_log.open("ab", buffering=0) as log,
            processes.marking(job.job_id),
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
        script.returncode = 0  # or `subprocess` would wait for that pid, long after its reuse
        return str(script.pid)

    def observe(self, job: Submission) -> Running | None:
        """None once the script has ended. Only its exit record can say how it went."""
        if (ended := _open_if_alive(job)) is None:
            return None
        return Running(ended, is_suspended=_suspension(job).exists())

    def cancel(self, job: Submission, scheduler_id: str, grace_seconds: float) -> None:
        """Returns once nothing of the job is running. It may have ended already."""
        find = partial(processes.of_job, job.job_id)
        if script := _script(job, scheduler_id):
            processes.freeze(lambda: [script])  # so that it starts no epilogue
        processes.end(lambda: [each for each in find() if each != script], grace_seconds)
        if script:
            processes.kill(script)

    def suspend(self, job: Submission) -> None:
        _suspension(job).touch()
        processes.freeze(partial(processes.of_job, job.job_id))

    def resume(self, job: Submission) -> None:
        processes.thaw(partial(processes.of_job, job.job_id))
        _suspension(job).unlink()


def end_all_of(job_id: int, grace_seconds: float) -> None:
    processes.end(partial(processes.of_job, job_id), grace_seconds)


def _command(job: Submission) -> list[str]:
    return ["/bin/sh", str(job.script), "."]


def _script(job: Submission, pid: str) -> psutil.Process | None:
    """Its subshells have its command line too, but do not lead its session."""
    pids = [int(pid)] if pid.isdigit() else [each.pid for each in processes.of_job(job.job_id)]
    for leader in filter(None, map(partial(processes.leader_of, job.job_id), pids)):
        with suppress(psutil.Error):
            if leader.cmdline() == _command(job):
                return leader
    return None


def _suspension(job: Submission) -> Path:
    return job.folder / "suspended"


def _fifo(job: Submission) -> Path:
    return job.folder / "alive"


def _is_alive(job: Submission) -> bool:
    if (reader := _open_if_alive(job)) is not None:
        os.close(reader)
    return reader is not None


def _open_if_alive(job: Submission) -> int | None:
    try:
        reader = os.open(_fifo(job), os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return None
    try:
        while os.read(reader, 4096):
            pass
    except BlockingIOError:
        return reader
    os.close(reader)
    return None
