"""The gatekeeper's end of its socket to the launcher."""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from twisted.internet.defer import Deferred

from common import linux
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.protocol import (
    CHECK_EXPIRY,
    FORK_MANAGER,
    MAX_MESSAGE_BYTES,
    OK,
    OPEN,
    OPENABLE,
    READY,
    RELOAD,
)
from gatekeeper.net.reactor import Descriptor, Reactor, in_thread

_ANSWER_SECONDS = 10.0


class LauncherLink(Descriptor):
    """The launcher never speaks, so anything to read means that it has gone or wants us gone."""

    def __init__(self, reactor: Reactor, control: socket.socket, stop: Callable[[], None]) -> None:
        super().__init__(control.fileno(), stop)
        self._reactor, self._control = reactor, control
        self._waiting: deque[tuple[str, Deferred[socket.socket]]] = deque()
        control.setblocking(False)
        reactor.addReader(self)

    def announce_ready(self) -> None:
        self._send_now(READY, [])

    def read_file(self, site: Settings, path: Path) -> bytes:
        """This blocks, but only at the start and when the file has changed."""
        setting = next(name for name in OPENABLE if getattr(site, name) == path)
        with open(self._ask(f"{OPEN} {setting}")[0], "rb") as file:
            return file.read()

    def reload(self) -> None:
        self._ask(RELOAD)

    def _ask(self, message: str) -> list[int]:
        """Gives the descriptors that came with its answer. Raises `SiteError`."""
        ours, theirs = linux.packet_socket_pair()
        with ours:
            with theirs:
                self._send_now(message, [theirs.fileno()])
            ours.settimeout(_ANSWER_SECONDS)
            answer, descriptors, _, _ = socket.recv_fds(ours, MAX_MESSAGE_BYTES, 1)
        if answer != OK:
            raise SiteError(os.fsdecode(answer) or f"the launcher did not {message}")
        return descriptors

    def _send_now(self, message: str, descriptors: list[int]) -> None:
        self._control.settimeout(_ANSWER_SECONDS)
        try:
            socket.send_fds(self._control, [message.encode()], descriptors)
        finally:
            self._control.setblocking(False)

    async def fork_manager(self, account: str) -> socket.socket:
        """The socket on which a new manager listens. It just closes if none can be had."""
        return await self._fork(f"{FORK_MANAGER} {account}")

    async def check_expiry(self, account: str) -> None:
        """Raise `ValueError` with the reason, unless the account is known not to have expired."""
        answer = b""
        with await self._fork(f"{CHECK_EXPIRY} {account}") as child, suppress(TimeoutError):
            child.settimeout(_ANSWER_SECONDS)
            answer = await in_thread(self._reactor, partial(child.recv, MAX_MESSAGE_BYTES))
        if answer != OK:
            raise ValueError(answer.decode() or "the site could not look up that account")

    async def _fork(self, message: str) -> socket.socket:
        forked: Deferred[socket.socket] = Deferred()
        self._waiting.append((message, forked))
        if len(self._waiting) == 1:
            self.doWrite()
        return await forked

    def doWrite(self) -> None:
        self._reactor.removeWriter(self)
        while self._waiting:
            message, forked = self._waiting[0]
            try:
                ours = self._request(message)
            except BlockingIOError:  # the launcher is behind
                self._reactor.addWriter(self)
                return
            except OSError as error:
                self._waiting.popleft()
                forked.errback(error)
            else:
                self._waiting.popleft()
                forked.callback(ours)

    def _request(self, message: str) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [message.encode()], [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        return ours
