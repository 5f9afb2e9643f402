"""Hosts in network namespaces of their own, joined by veth and to nothing else."""

import ctypes
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Self

from lab.ours import SYSTEM_PATH


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], env={"PATH": SYSTEM_PATH}, check=True)


class Network(ExitStack):
    """A hub namespace with a bridge. `enter` is a prefix that runs a command in the hub."""

    def __enter__(self) -> Self:
        self._count = 1
        self._hub = self.new_namespace()
        self.enter = entering(self._hub)
        _ip("-n", self._hub, "link", "add", "bridge0", "up", "type", "bridge")
        _ip("-n", self._hub, "address", "add", "10.77.0.1/24", "dev", "bridge0")
        return self

    def new_namespace(self) -> str:
        _ip("netns", "add", name := f"gw-{secrets.token_hex(4)}")
        self.callback(_ip, "netns", "delete", name)
        _ip("-n", name, "link", "set", "lo", "up")
        return name

    def join(self, namespace: str) -> str:
        """Connect a namespace to the bridge, and return its address."""
        self._count += 1
        port, address = f"port{self._count}", f"10.77.0.{self._count}"
        ours = ["link", "add", port, "up", "master", "bridge0", "type", "veth"]
        _ip("-n", self._hub, *ours, "peer", "name", "eth0", "netns", namespace)
        _ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        _ip("-n", namespace, "link", "set", "eth0", "up")
        return address


def entering(namespace: str) -> list[str]:
    return ["nsenter", f"--net=/run/netns/{namespace}"]


@contextmanager
def inside(namespace: str) -> Iterator[None]:
    """Move this thread into a namespace. Sockets and children made there stay there."""
    with open("/proc/thread-self/ns/net") as ours, open(f"/run/netns/{namespace}") as theirs:
        _enter(theirs)
        try:
            yield
        finally:
            _enter(ours)


def _enter(namespace: IO[str]) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
