"""The gatekeeper's end of its socket to the launcher."""

import socket
from collections import deque
from collections.abc import Callable

from twisted.internet.defer import Deferred

from gatekeeper.launcher_protocol import FORK_MANAGER, READY
from gatekeeper.reactor import Descriptor, Reactor


class LauncherLink(Descriptor):
    """The launcher never speaks, so anything to read means that it has gone or wants us gone."""

    def __init__(self, reactor: Reactor, control: socket.socket, stop: Callable[[], None]) -> None:
        super().__init__(control.fileno(), stop)
        self._reactor, self._control = reactor, control
        self._waiting: deque[tuple[str, Deferred[socket.socket]]] = deque()
        control.setblocking(False)
        reactor.addReader(self)

    def announce_ready(self, contact: str) -> None:
        self._control.send(f"{READY} {contact}".encode())

    async def fork_manager(self, account: str) -> socket.socket:
        """The socket on which a new manager listens. It just closes if none can be had."""
        forked: Deferred[socket.socket] = Deferred()
        self._waiting.append((account, forked))
        if len(self._waiting) == 1:
            self.doWrite()
        return await forked

    def doWrite(self) -> None:
        self._reactor.removeWriter(self)
        while self._waiting:
            account, forked = self._waiting[0]
            try:
                ours = self._request(account)
            except BlockingIOError:  # the launcher is behind
                self._reactor.addWriter(self)
                return
            except OSError as error:
                self._waiting.popleft()
                forked.errback(error)
            else:
                self._waiting.popleft()
                forked.callback(ours)

    def _request(self, account: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                message = f"{FORK_MANAGER} {account}".encode()
                socket.send_fds(self._control, [message], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours
