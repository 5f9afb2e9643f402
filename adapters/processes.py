"""Finding, stopping and ending a job's processes, however they fork, hide or ignore signals.

Each carries the job's id as its soft limit on file locks. Linux has not enforced that limit since
2.4, so nothing has a reason to change it; every process inherits it, whatever becomes of its
parent and its environment; and one system call reads it.
"""

import math
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil

from adapters.descriptors import readable
from common import linux

VARIABLE = "GRAMWAY_JOB_ID"  # the mark, if that limit is in use already

_RESCAN_SECONDS = 0.5  # the birth of a process makes no event that we may listen to
_KILL_SECONDS = 30.0  # beyond this, a process is stuck in the kernel and will die when it can

Finder = Callable[[], Iterable[psutil.Process]]


@contextmanager
def marking(job_id: int) -> Iterator[None]:
    """What is started inside this is the job's. It must start a session of its own."""
    before = linux.lock_limit()
    linux.set_lock_limit(job_id if _can_mark() else before)
    try:
        yield
    finally:
        linux.set_lock_limit(before)


def of_job(job_id: int) -> list[psutil.Process]:
    """Those with its mark, and all others in their sessions, unless a stranger leads one."""
    is_marked = _has_limit if _can_mark() else _has_variable
    sessions, marked, found = {}, set(), []
    for pid in linux.process_ids():
        try:  # `suppress` would double the cost of this loop
            sessions[pid] = os.getsid(pid)
            if is_marked(pid, job_id):
                marked.add(pid)
        except (OSError, psutil.Error):
            continue
    leaders = {sessions[pid] for pid in marked}
    whole = {leader for leader in leaders if leader in marked or _has_ended(leader)}
    for pid, session in sessions.items():
        if (pid in marked or session in whole) and pid != os.getpid():
            with suppress(OSError, psutil.Error):
                # Again, now that we hold the very process and not just its number.
                process = psutil.Process(pid)
                if os.getsid(pid) in whole or is_marked(pid, job_id):
                    found.append(process)
    return found


def leader_of(job_id: int, pid: int) -> psutil.Process | None:
    """That process, if it is the job's and leads a session."""
    with suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        if os.getsid(pid) == pid and (_has_limit if _can_mark() else _has_variable)(pid, job_id):
            return process
    return None


def _can_mark() -> bool:
    """An admin may have set the limit, or we may be part of a job ourselves."""
    return linux.lock_limit() == resource.RLIM_INFINITY


def _has_ended(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return pid != 0 and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def _has_limit(pid: int, job_id: int) -> bool:
    return linux.lock_limit(pid) == job_id


def _has_variable(pid: int, job_id: int) -> bool:
    process = psutil.Process(pid)
    return process.uids().real == os.getuid() and process.environ().get(VARIABLE) == str(job_id)


def end(find: Finder, grace_seconds: float) -> None:
    """TERM all that `find` gives, then KILL what it still gives once the grace is over."""
    kill_at = time.monotonic() + grace_seconds
    # Those born later are spared a TERM: they are most likely a handler's clean-up.
    left = _signal(_signal(find(), signal.SIGTERM), signal.SIGCONT)
    while (now := time.monotonic()) < kill_at + _KILL_SECONDS:
        # Each search goes through all of the host's processes, so first see these out.
        look_again_at = min(kill_at if now < kill_at else math.inf, now + _RESCAN_SECONDS)
        for process in left:
            _await_exit(process, max(0, look_again_at - time.monotonic()))
        if not (left := _signal(find(), signal.SIGKILL if time.monotonic() >= kill_at else 0)):
            return


def kill(process: psutil.Process) -> None:
    """Without waking it: one that is stopped must not get to fork again."""
    if _signal([process], signal.SIGKILL):
        _await_exit(process, _RESCAN_SECONDS)


def freeze(find: Finder) -> None:
    """Any of them may fork until it is stopped, so look until nothing is new."""
    stopped: set[psutil.Process] = set()
    while found := set(find()) - stopped:
        _signal(found, signal.SIGSTOP)
        stopped |= found


def thaw(find: Finder) -> None:
    _signal(find(), signal.SIGCONT)


def _signal(processes: Iterable[psutil.Process], number: int) -> list[psutil.Process]:
    """Returns those that were alive and ours to signal."""
    reached = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                process.send_signal(number)
                reached.append(process)
    return reached


def _await_exit(process: psutil.Process, seconds: float) -> None:
    descriptor = linux.open_process(process.pid)
    if descriptor is None:
        if _signal([process], 0):
            time.sleep(min(seconds, 0.05))
        return
    readable([descriptor], min(seconds, _RESCAN_SECONDS))
    os.close(descriptor)
