"""Functions that find, suspend and kill a job's processes, even if those fork or ignore signals.

Each process is marked with the job's id, as its soft limit on file locks. Linux has not enforced
that limit since 2.4, so no program has a reason to change it. Every process inherits the limit,
whatever happens to its parent and its environment, and one system call reads it.
"""

import fcntl
import json
import math
import os
import re
import resource
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from adapters.descriptors import readable
from common import linux

VARIABLE = "GRAMWAY_JOB_ID"  # the mark that is used if the limit on file locks is already set

_NO_MARK = resource.RLIM_INFINITY
_TURN_SECONDS = 3.0  # the longest wait for a turn to scan
_END = b"\nend"  # A scan that lacks this was cut short by a full disk.
_RESCAN_SECONDS = 0.5  # an ordinary user gets no event when a process is created
_KILL_SECONDS = 30.0  # after this, a process is stuck in the kernel and will die when it can

# Each process's id, and the id of its session if that whole session belongs to the job.
_Members = list[tuple[int, int | None]]
Finder = Callable[[], Iterable[psutil.Process]]


@contextmanager
def mark_children(job_id: int) -> Iterator[None]:
    """Mark the processes that are started in this block. Each must start its own session."""
    before = linux.lock_limit()
    linux.set_lock_limit(job_id if _can_mark() else before)
    try:
        yield
    finally:
        linux.set_lock_limit(before)


def of_job(job_id: int, jobs_folder: Path | None = None) -> list[psutil.Process]:
    """Return the processes that have the job's mark, and the others in their sessions.

    The callers that give the same `jobs_folder` at the same time share one scan of all processes.
    """
    processes = []
    for pid, session in _shared_scan(job_id, jobs_folder) if jobs_folder else _scan()[job_id]:
        with suppress(OSError, psutil.Error):
            # Check again with the process object, since the pid may have been reused.
            process = psutil.Process(pid)
            if pid != os.getpid() and (os.getsid(pid) == session or _has_mark(pid, job_id)):
                processes.append(process)
    return processes


def _scan() -> defaultdict[int, _Members]:
    """Return the processes of every job, by the job's id."""
    read_mark = linux.lock_limit if _can_mark() else _variable_of
    sessions = defaultdict[int, dict[int, int]](dict)  # the mark of each process in each session
    for pid in linux.process_ids():
        try:  # `suppress` would double the cost of this loop
            members = sessions[os.getsid(pid)]
            members[pid] = _NO_MARK
            members[pid] = read_mark(pid)
        except (OSError, psutil.Error):
            continue
    jobs = defaultdict[int, _Members](list)
    for leader, marks in sessions.items():
        for mark in set(marks.values()) - {_NO_MARK}:
            if marks.get(leader) == mark or _has_ended(leader):
                jobs[mark] += ((pid, leader) for pid in marks)
            else:  # A session whose leader is alive and unmarked is not the job's.
                jobs[mark] += ((pid, None) for pid in marks if marks[pid] == mark)
    return jobs


def _shared_scan(job_id: int, folder: Path) -> _Members:
    """Return a job's processes from a scan that began after this call, and that others may use.

    Each caller opens a file, and waits for its turn. The first removes the file's name, scans, and
    writes the result there. So all who can read that result had asked before the scan began.
    """
    path = folder / f".scan-{linux.boot_id()}"
    with suppress(OSError, ValueError), ExitStack() as stack:
        stack.callback(os.close, turn := os.open(folder, os.O_RDONLY))
        shared = stack.enter_context(path.open("a+b", buffering=0))
        _await_lock(turn)
        shared.seek(0)
        if not os.fstat(shared.fileno()).st_nlink and (text := shared.read()).endswith(_END):
            # Only this job's line is parsed, since parsing all would cost half as much as a scan.
            _, is_listed, rest = text.partition(b"\n%d " % job_id)
            return json.loads(rest.partition(b"\n")[0]) if is_listed else []
        path.unlink(missing_ok=True)
        jobs = _scan()
        lines = (f"\n{mark} {json.dumps(members)}" for mark, members in jobs.items())
        shared.truncate(0)
        shared.write("".join(lines).encode() + _END)
        return jobs[job_id]
    return _scan()[job_id]


def _await_lock(descriptor: int) -> None:
    """Lock a file, or give up after a time, since its holder may have been stopped."""

    def lock() -> None:
        with suppress(OSError):  # Without the lock, more callers scan for themselves.
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    (waiter := threading.Thread(target=lock, daemon=True)).start()
    waiter.join(_TURN_SECONDS)


def session_leader(job_id: int, pid: int) -> psutil.Process | None:
    """Return the process with this pid, if it belongs to the job and leads a session."""
    with suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        if os.getsid(pid) == pid and _has_mark(pid, job_id):
            return process
    return None


def _can_mark() -> bool:
    """True if the limit that serves as the mark is unused: no admin or outer job has set it."""
    return linux.lock_limit() == resource.RLIM_INFINITY


def _has_ended(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return pid != 0 and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _has_mark(pid: int, job_id: int) -> bool:
    return (linux.lock_limit if _can_mark() else _variable_of)(pid) == job_id


def _variable_of(pid: int) -> int:
    process = psutil.Process(pid)
    text = process.environ().get(VARIABLE, "") if process.uids().real == os.getuid() else ""
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else _NO_MARK


def terminate(find: Finder, grace_seconds: float) -> None:
    """Send TERM to all that `find` returns, and KILL to whatever is left after the grace period."""
    kill_at = time.monotonic() + grace_seconds
    # Processes that start later get no TERM, since they are probably a handler's clean-up.
    alive = _signal(_signal(find(), signal.SIGTERM), signal.SIGCONT)
    while (now := time.monotonic()) < kill_at + _KILL_SECONDS:
        # Each search goes through all of the host's processes, so wait for these first.
        rescan_at = min(kill_at if now < kill_at else math.inf, now + _RESCAN_SECONDS)
        for process in alive:
            _wait_for_exit(process, max(0, rescan_at - time.monotonic()))
        if not (alive := _signal(find(), signal.SIGKILL if time.monotonic() >= kill_at else 0)):
            return


def kill(process: psutil.Process) -> None:
    """Kill a process without sending CONT first, so that a stopped one cannot fork again."""
    if _signal([process], signal.SIGKILL):
        _wait_for_exit(process, _RESCAN_SECONDS)


def suspend(find: Finder) -> None:
    """Send STOP until no new process is found, since each can fork until it is stopped."""
    stopped: set[psutil.Process] = set()
    while running := set(find()) - stopped:
        _signal(running, signal.SIGSTOP)
        stopped |= running


def resume(find: Finder) -> None:
    _signal(find(), signal.SIGCONT)


def _signal(processes: Iterable[psutil.Process], number: int) -> list[psutil.Process]:
    """Send a signal, and return the processes that were alive and could be signalled."""
    reached = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                process.send_signal(number)
                reached.append(process)
    return reached


def _wait_for_exit(process: psutil.Process, seconds: float) -> None:
    descriptor = linux.open_process(process.pid)
    if descriptor is None:
        if _signal([process], 0):
            readable([], min(seconds, 0.05))  # `time.sleep` can fail under libfaketime.
        return
    readable([descriptor], min(seconds, _RESCAN_SECONDS))
    os.close(descriptor)
