"""The gatekeeper process, which accepts requests and stores jobs.

Started by: the launcher, with a socket to it as standard input.
Runs as:    `gramway` on a shared site, and otherwise the user who started the site.
Owns:       the ports, the timers and the store.
If killed:  job managers exit, jobs keep running, and the launcher starts another.

This is the only module that touches Twisted's global reactor.
"""

import fcntl
import gc
import logging
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.internet import reactor as global_reactor
from twisted.internet.error import ReactorNotRunning
from twisted.logger import STDLibLogObserver, globalLogBeginner

from adapters import descriptors
from gatekeeper import assembly
from gatekeeper.errors import SiteError
from gatekeeper.launcher import served
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.logs import log_to_stderr
from gatekeeper.net.reactor import Reactor
from gatekeeper.store import store_file
from gatekeeper.store.store import Store
from gsi.errors import GsiError

_YOUNG_OBJECTS = 10_000


def main(reactor: Reactor, folder: Path) -> int:
    reactor.seconds = time.monotonic  # Setting the system clock must not move any timer.
    log_to_stderr()
    logging.getLogger("twisted").setLevel(logging.WARNING)
    observer: Any = STDLibLogObserver()
    globalLogBeginner.beginLoggingTo([observer], redirectStandardIO=False)
    descriptors.raise_open_file_limit()  # Each running job holds one descriptor.

    def stop() -> None:
        reactor.removeReader(launcher)
        with suppress(ReactorNotRunning):
            reactor.stop()

    launcher = LauncherLink(reactor, socket.socket(fileno=os.dup(sys.stdin.fileno())), stop)
    settings = None
    try:
        settings = served.load(folder)
        log_to_stderr(settings.log_format)
        store = _open_store(reactor, settings.state_folder)
        assembly.start(reactor, settings, store, launcher)
    except (SiteError, GsiError, OSError) as error:
        if settings and settings.log_format == "json":
            logging.getLogger(__name__).error("%s", error)
        else:
            print(f"gramway: {error}", file=sys.stderr)
        return 1
    gc.freeze()  # Otherwise each full garbage collection would scan all loaded modules.
    gc.set_threshold(_YOUNG_OBJECTS)
    reactor.run()
    store.maintenance.close()
    return 0


def _open_store(reactor: Reactor, folder: Path) -> Store:
    """Lock and open the store, or create it at a new site.

    The lock file is created after the first store, so it also shows that a store must exist.
    """
    if store_file.has_been_served(folder):
        _lock_state_folder(folder)
        store_file.check_present(folder)
        (folder / store_file.SPARE_NAME).unlink(missing_ok=True)
        return Store(reactor, folder)
    store = Store(reactor, folder)
    _lock_state_folder(folder)
    return store


def _lock_state_folder(folder: Path) -> None:
    """Wait for the lock, and hold it until this process exits.

    An earlier gatekeeper whose launcher was killed needs a moment to exit.
    """
    lock = os.open(folder / store_file.LOCK_NAME, os.O_RDWR | os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)


# Exit at once, as in a crash. Unfinished coroutines must not clean up with a closed store.
os._exit(main(global_reactor, Path(sys.argv[1])))
