"""The requests in progress, which are aborted if their caller loses the right to them."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gatekeeper.auth.authorization import Authorizer
from gatekeeper.config.mapping import Caller
from gatekeeper.net.connection import Connection
from gatekeeper.net.reactor import Reactor, pause, spawn
from gram.errors import GramError

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0


class OpenRequests:
    """The connections that have a request in progress. Their rights are checked every second."""

    def __init__(self, reactor: Reactor, authorizer: Authorizer) -> None:
        self._reactor, self._authorizer = reactor, authorizer
        self._connections: defaultdict[tuple[Caller, str | None], list[Connection]] = defaultdict(
            list
        )
        self._is_watching = False

    @contextmanager
    def watch(self, connection: Connection, caller: Caller, account: str | None) -> Iterator[None]:
        """Abort the connection if the caller is banned, or may no longer act as the account."""
        key = caller, account
        self._connections[key].append(connection)  # The jobs of a batch share one connection.
        if not self._is_watching:
            self._is_watching = True
            spawn(self._keep_checking())
        try:
            yield
        finally:
            self._connections[key].remove(connection)
            if not self._connections[key]:
                del self._connections[key]

    async def _keep_checking(self) -> None:
        try:
            while self._connections:
                await pause(self._reactor, _CHECK_SECONDS)
                for caller, account in list(self._connections):
                    await self._check(caller, account)
        finally:
            self._is_watching = False

    async def _check(self, caller: Caller, account: str | None) -> None:
        try:
            await self._authorizer.check_rights(caller, account)
        except GramError as error:
            for connection in list(self._connections.get((caller, account), ())):
                if not connection.is_lost:
                    log.info("aborting an open request of %s: %s", caller.identity, error)
                    connection.abort()
