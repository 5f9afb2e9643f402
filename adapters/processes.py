"""Stopping or ending a tree of processes, however it forks, hides or ignores signals."""

import ctypes
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl

_RESCAN_SECONDS = 0.5  # the birth of a process makes no event that we may listen to
_MOMENTS = 10.0
_KILL_SECONDS = 30.0  # beyond this, a process is stuck in the kernel and will die when it can


def adopt_orphans() -> None:
    """Make this process, across exec, the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def marked(name: str, value: str) -> list[psutil.Process]:
    """Our account's processes that were started with an environment variable."""
    return _ours(lambda process: process.environ().get(name) == value)


def in_session(session: int) -> list[psutil.Process]:
    return _ours(lambda process: os.getsid(process.pid) == session)


def is_session_from(session: int, start: float) -> bool:
    """A session's number can be used again, but not within moments of its first use."""
    with suppress(psutil.Error):
        return any(abs(each.create_time() - start) < _MOMENTS for each in in_session(session))
    return False


def _ours(is_wanted: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.uids().real == os.getuid() and is_wanted(process):
                found.append(process)
    return found


def end(find: Callable[[], Iterable[psutil.Process]], grace_seconds: float) -> None:
    """TERM all that `find` gives, then KILL what it still gives once the grace is over."""
    kill_at = time.monotonic() + grace_seconds
    # Those born later are spared a TERM: they are most likely a handler's clean-up.
    _signal(_signal(find(), signal.SIGTERM), signal.SIGCONT)
    while (now := time.monotonic()) < kill_at + _KILL_SECONDS:
        if not (left := _signal(find(), signal.SIGKILL if now >= kill_at else 0)):
            return
        _await_exit(left[-1], kill_at - now if now < kill_at else _RESCAN_SECONDS)


def freeze(root: psutil.Process) -> None:
    """Stop a tree. Any of it may fork until it is stopped, so look until nothing is new."""
    stopped: set[psutil.Process] = set()
    found = {root}
    while found:
        _signal(found, signal.SIGSTOP)
        stopped |= found
        found = set(root.children(recursive=True)) - stopped


def thaw(root: psutil.Process) -> None:
    _signal([*root.children(recursive=True), root], signal.SIGCONT)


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
    try:
        descriptor = os.pidfd_open(process.pid)
    except ProcessLookupError:
        return
    except OSError:  # Linux before 5.3
        time.sleep(min(seconds, 0.05))
        return
    select.select([descriptor], [], [], min(seconds, _RESCAN_SECONDS))
    os.close(descriptor)
