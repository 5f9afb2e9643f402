"""The gatekeeper's end of its socket to the launcher."""

import os
import signal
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
from gatekeeper.launcher import protocol
from gatekeeper.net.reactor import Descriptor, Reactor, in_thread
from gsi.errors import BrokenConnection

_REPLY_SECONDS = 10.0


class LauncherLink(Descriptor):
    """The socket on which the gatekeeper sends requests to the launcher.

    The launcher never writes to it. So if it turns readable, the launcher has exited or wants
    the gatekeeper to stop.
    """

    def __init__(self, reactor: Reactor, control: socket.socket, stop: Callable[[], None]) -> None:
        super().__init__(control.fileno(), stop)
        self._reactor, self._control = reactor, control
        self._waiting: deque[tuple[str, Deferred[socket.socket]]] = deque()
        control.setblocking(False)
        reactor.addReader(self)

    def stop_site(self) -> None:
        """Have the launcher stop the site. This works only on a personal site."""
        os.kill(os.getppid(), signal.SIGTERM)

    def announce_ready(self) -> None:
        self._send_now(protocol.READY, [])

    def read_file(self, settings: Settings, path: Path) -> bytes:
        """Have the launcher open a file, and return the file's content.

        This blocks, but is called only at the start and when the file has changed.
        """
        setting = next(name for name in protocol.OPENABLE if getattr(settings, name) == path)
        with open(self._request_now(f"{protocol.OPEN} {setting}")[0], "rb") as file:
            return file.read()

    def reload(self) -> None:
        self._request_now(protocol.RELOAD)

    def _request_now(self, message: str) -> list[int]:
        """Send a request, and return the descriptors of its reply. Raises `SiteError`."""
        own_end, other_end = linux.packet_socket_pair()
        with own_end:
            with other_end:
                self._send_now(message, [other_end.fileno()])
            own_end.settimeout(_REPLY_SECONDS)
            reply, descriptors, _, _ = socket.recv_fds(own_end, protocol.MAX_MESSAGE_BYTES, 1)
        if reply != protocol.OK:
            raise SiteError(os.fsdecode(reply) or f'the launcher did not reply to "{message}"')
        return descriptors

    def _send_now(self, message: str, descriptors: list[int]) -> None:
        self._control.settimeout(_REPLY_SECONDS)
        try:
            socket.send_fds(self._control, [message.encode()], descriptors)
        finally:
            self._control.setblocking(False)

    async def fork_manager(self, account: str) -> socket.socket:
        """Return the socket to a new manager. The socket is closed if no manager can start."""
        return await self._request_child(f"{protocol.FORK_MANAGER} {account}")

    async def check_expiry(self, account: str) -> None:
        """Raise `ValueError` with the reason, unless the account is known not to have expired."""
        await self._check_account(f"{protocol.CHECK_EXPIRY} {account}")

    async def check_empty(self, account: str) -> None:
        """Raise `ValueError` with the reason, unless the account is known to hold no files."""
        await self._check_account(f"{protocol.CHECK_EMPTY} {account}")

    async def mark_as_leased(self, account: str) -> None:
        await self._check_account(f"{protocol.MARK_AS_LEASED} {account}")

    async def _check_account(self, message: str) -> None:
        reply, child = b"", await self._request_child(message)
        with child, suppress(TimeoutError):
            child.settimeout(_REPLY_SECONDS)
            reply = await in_thread(self._reactor, partial(child.recv, protocol.MAX_MESSAGE_BYTES))
        if reply != protocol.OK:
            raise ValueError(reply.decode() or "the site could not look up the account")

    async def _request_child(self, message: str) -> socket.socket:
        forked: Deferred[socket.socket] = Deferred()
        self._waiting.append((message, forked))
        if len(self._waiting) == 1:
            self.doWrite()
        return await forked

    def doWrite(self) -> None:
        self._reactor.removeWriter(self)
        while self._waiting:
            message, forked = self._waiting.popleft()
            try:
                own_end = self._send_with_socket(message)
            except BlockingIOError:  # The launcher has not read the earlier requests yet.
                self._waiting.appendleft((message, forked))
                self._reactor.addWriter(self)
                return
            except ConnectionError:  # The site is stopping, so its client should try again.
                forked.errback(BrokenConnection("the launcher has exited"))
            except OSError as error:
                forked.errback(error)
            else:
                forked.callback(own_end)

    def _send_with_socket(self, message: str) -> socket.socket:
        """Send one end of a new socket pair with a request, and return the other end."""
        own_end, other_end = socket.socketpair()
        with other_end:
            try:
                socket.send_fds(self._control, [message.encode()], [other_end.fileno()])
            except OSError:
                own_end.close()
                raise
        return own_end
