"""Every call that only Linux has. A port to another system starts with this file."""

import os
import resource
import select
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

_RLIMIT_LOCKS = 10  # Python has no name for it


@cache
def boot_id() -> str:
    """Return a text that differs after each boot of this host."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return ""


def boot_time() -> float:
    """Return the time of the boot by the system clock. It moves when that clock is set."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def process_ids() -> Iterable[int]:
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def lock_limit(pid: int = 0) -> int:
    """Return the soft limit on file locks of a process of this user, by default this one."""
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except PermissionError:
        os.kill(pid, 0)  # If this is allowed, the process has the same owner, and a changed group.
        with open(f"/proc/{pid}/limits") as limits:
            soft = "".join(line.split()[3] for line in limits if line.startswith("Max file locks"))
        return int(soft) if soft.isdigit() else resource.RLIM_INFINITY


def set_lock_limit(soft: int) -> None:
    resource.setrlimit(_RLIMIT_LOCKS, (soft, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def open_process(pid: int) -> int | None:
    """Return a descriptor that becomes readable when a process exits, or None if there is none.

    Linux before 5.3 has no such descriptors, nor has a Python that was built for it, as conda's is.
    """
    with suppress(OSError, AttributeError):
        return os.pidfd_open(pid)
    return None


def set_process_name(name: str) -> None:
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name)


def set_ids(uid: int, gid: int) -> None:
    """Set the real, effective and saved ids, so that the process cannot change back."""
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def count_descriptors() -> int:
    return len(os.listdir("/proc/self/fd")) - 1  # The listing itself has one open.


def descriptor_path(descriptor: int) -> str:
    """Return a short path to an open file or folder, which fits in the address of a socket."""
    return f"/proc/self/fd/{descriptor}"


def open_path(path: Path) -> int:
    """Return a descriptor that only names a file or folder, and so needs no right to read it."""
    return os.open(path, os.O_PATH)


def nonblocking_pipe() -> tuple[int, int]:
    return os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)


def packet_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets that keep message boundaries."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def is_closed_by_peer(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


def acknowledge_at_once(connection: socket.socket) -> None:
    """Turn off delayed ACKs, each of which costs 40 ms with a peer that uses Nagle's algorithm."""
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def reserve_space(descriptor: int, size: int) -> None:
    os.posix_fallocate(descriptor, 0, size)


class FolderWatch:
    """An inotify instance, which becomes readable when a file in one of its folders is written."""

    def __init__(self) -> None:
        import inotify_simple  # It is slow to import, and only job managers need it.

        self._inotify = inotify_simple.INotify()
        self._mask = inotify_simple.flags.MODIFY | inotify_simple.flags.MOVED_TO
        self._watches: list[int] = []

    def watch_only(self, folders: Iterable[Path]) -> None:
        while self._watches:
            with suppress(OSError):  # The watch has gone with its folder.
                self._inotify.rm_watch(self._watches.pop())
        self._watches.extend(self._inotify.add_watch(folder, self._mask) for folder in folders)

    def fileno(self) -> int:
        return int(self._inotify.fileno())

    def discard_events(self) -> None:
        self._inotify.read(timeout=0)
