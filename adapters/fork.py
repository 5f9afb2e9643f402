"""Jobs as processes on the site's own host.

The script's standard input is the writing end of a FIFO in the job's folder. That is a lock
which cannot go stale, and an event too: whoever opens the reading end, at any later time,
sees it hang up at the moment that the script ends.
"""

import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from adapters import processes
from adapters.base import Gone, Running, Submission, Unsupported
from gram.description import JobDescription, JobType

_MARK = "GRAMWAY_JOB_ID"


class Fork:
    def check(self, description: JobDescription) -> None:
        if description.job_type not in (JobType.SINGLE, JobType.MULTIPLE):
            complaint = f"{description.job_type} does not run on fork; use single or multiple"
            raise Unsupported("job_type", complaint)
        if (description.host_count or 1) > 1:
            raise Unsupported("host_count", "cannot exceed 1 on fork; use a batch service")
        if description.min_megabytes:
            each = psutil.virtual_memory().total // description.processes >> 20
            if description.min_megabytes > each:
                raise Unsupported("min_memory", f"is more than this host has; give at most {each}")

    def find(self, job: Submission) -> str | None:
        # In this order, because a script that is not alive can no longer make its marker.
        if _is_alive(job) or job.start_marker.exists():
            with suppress(FileNotFoundError):
                return _pid_file(job).read_text() or None
        return None

    def submit(self, job: Submission) -> str:
        with suppress(FileExistsError):
            os.mkfifo(_fifo(job), 0o600)
        with open(_fifo(job), "r+b", buffering=0) as alive, job.script_log.open("ab") as log:
            try:
                script = subprocess.Popen(
                    ["/bin/sh", job.script],
                    stdin=alive,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env={_MARK: str(job.job_id)},
                    start_new_session=True,
                    preexec_fn=partial(_become_script, _pid_file(job)),
                )
            except subprocess.SubprocessError:
                raise OSError(f"cannot write {_pid_file(job)}") from None
        return str(script.pid)

    def observe(self, job: Submission, scheduler_id: str) -> Running | Gone:
        if (ended := _open_if_alive(job)) is None:
            return Gone()
        if _suspension(job).exists():
            return Running(ended, None, is_suspended=True)
        limits = job.description.max_wall_seconds, job.description.max_seconds
        limit = min(filter(None, limits), default=None)
        return Running(ended, limit and _pid_file(job).stat().st_mtime + limit, is_suspended=False)

    def cancel(self, job: Submission, scheduler_id: str, grace_seconds: float) -> None:
        with suppress(psutil.NoSuchProcess):
            script = _script(job, scheduler_id)
            # Stopped, it cannot exit, and so goes on adopting all that would slip away.
            script.send_signal(signal.SIGSTOP)
            processes.end(lambda: script.children(recursive=True), grace_seconds)
            processes.end(lambda: [script], grace_seconds=0)
            return
        with suppress(FileNotFoundError):
            session, start = int(scheduler_id), job.start_marker.stat().st_mtime
            if processes.is_session_from(session, start):
                processes.end(partial(processes.in_session, session), grace_seconds)
        end_all_of(job.job_id, grace_seconds)

    def suspend(self, job: Submission, scheduler_id: str) -> None:
        if not _suspension(job).exists():
            _suspension(job).touch()
        with suppress(psutil.NoSuchProcess):
            processes.freeze(_script(job, scheduler_id))

    def resume(self, job: Submission, scheduler_id: str) -> None:
        with suppress(psutil.NoSuchProcess):
            processes.thaw(_script(job, scheduler_id))
        # Wall time runs from the pid file's time, and stands still during a suspension.
        start = _pid_file(job).stat().st_mtime + time.time() - _suspension(job).stat().st_mtime
        os.utime(_pid_file(job), (start, start))
        _suspension(job).unlink()


def end_all_of(job_id: int, grace_seconds: float) -> None:
    """For when there is no script to hold the tree together."""
    processes.end(lambda: processes.marked(_MARK, str(job_id)), grace_seconds)


def _script(job: Submission, pid: str) -> psutil.Process:
    script = psutil.Process(int(pid))
    # The order matters: if the script lives now, its pid had not been reused just before.
    if not _is_alive(job):
        raise psutil.NoSuchProcess(script.pid)
    return script


def _suspension(job: Submission) -> Path:
    return job.folder / "suspended"


def _fifo(job: Submission) -> Path:
    return job.folder / "alive"


def _pid_file(job: Submission) -> Path:
    return job.folder / "pid"


def _become_script(pid_file: Path) -> None:
    # Before exec this process still holds the manager's lock, so no successor can miss the file.
    pid_file.write_text(str(os.getpid()))
    processes.adopt_orphans()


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
