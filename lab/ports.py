"""Free ports for test servers.

A port stays unused from its choice until its server starts, and again while that server restarts.
So each pytest worker has its own ports, and gives each of them out only once.
"""

import os
import random
import socket
from contextlib import suppress

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
# `gramway init` and the schedulers' labs use lower ports, and the kernel gives out higher ones.
_OWN_PORTS = range(26_000, 32_768)[_WORKER::_WORKERS]
_unused_ports = iter(random.sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port() -> int:
    """Return a free port that no other test of this run is given."""
    for port in _unused_ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("this test worker has no free port left")
