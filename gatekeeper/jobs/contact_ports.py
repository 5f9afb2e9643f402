"""The ports of job contacts: one for each identity, which presents that identity's own proxy.

Stock clients expect a job contact to be themselves, and JGlobus gives no hint of who it is
before the server must show a certificate. So one port cannot do for all.
"""

import logging
import math
import socket
from contextlib import suppress
from dataclasses import dataclass

from gatekeeper.config.settings import Settings
from gatekeeper.net.listeners import Handler, Listeners, Port
from gatekeeper.net.reactor import Reactor, pause, spawn
from gatekeeper.store.store import Store
from gram.errors import Code, GramError
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.listener import listen
from gsi.tls import TlsSession, context_for
from gsi.trust import TrustFolder

log = logging.getLogger(__name__)

_ADMISSION_SECONDS = 600.0  # ample time from choosing a job's port to storing the job
_RECLAIM_TRIES = 120  # one each second: longer than a closed connection holds on to its port


@dataclass
class _Open:
    number: int
    credential: Credential
    port: Port | None = None
    asked_at: float = -math.inf


class ContactPorts:
    def __init__(
        self,
        reactor: Reactor,
        site: Settings,
        trust: TrustFolder,
        store: Store,
        listeners: Listeners,
    ) -> None:
        self._reactor, self._site, self._trust = reactor, site, trust
        self._store, self._listeners = store, listeners
        self._open: dict[str, _Open] = {}

    def start(self, handler: Handler) -> None:
        """Listen again on the ports that stored jobs have in their contacts."""
        self._handler = handler
        for identity, (number, credential) in self._store.contact_ports().items():
            self._open[identity] = _Open(number, self._store.credential(credential))
            spawn(self._reclaim(identity, self._open[identity]))

    async def _reclaim(self, identity: str, entry: _Open) -> None:
        for _ in range(_RECLAIM_TRIES):
            with suppress(OSError):
                self._serve(entry, listen(self._site.listen, range(entry.number, entry.number + 1)))
                return
            await pause(self._reactor, 1)
        log.error(
            "port %d is taken, so stock clients cannot reach %s's jobs", entry.number, identity
        )
        del self._open[identity]

    def port_for(self, identity: str, credential: Credential) -> int:
        """The identity's port, which from now on shows this proxy if it is the better one."""
        if identity not in self._open:
            try:
                listening = listen(self._site.listen, self._site.job_ports)
            except OSError as error:
                message = f"the site cannot open a port for you ({error.strerror}); tell its admin"
                raise GramError(Code.NO_CONTACT_PORT, message) from None
            self._open[identity] = _Open(listening.getsockname()[1], credential)
            self._serve(self._open[identity], listening)
        entry = self._open[identity]
        entry.asked_at = self._reactor.seconds()
        if credential.expires >= entry.credential.expires or not self._is_valid(entry.credential):
            entry.credential = credential
        return entry.number

    def close_unused(self) -> None:
        for identity in self._open.keys() - self._store.contact_ports().keys():
            entry = self._open[identity]
            if entry.port and entry.asked_at < self._reactor.seconds() - _ADMISSION_SECONDS:
                entry.port.stopListening()
                del self._open[identity]

    def _is_valid(self, credential: Credential) -> bool:
        try:
            self._trust.verify(credential.chain)
        except GsiError:
            return False
        return True

    def _serve(self, entry: _Open, listening: socket.socket) -> None:
        def new_session() -> TlsSession:
            return TlsSession(context_for(entry.credential), server_name=None)

        entry.port = self._listeners.serve(listening, new_session, self._handler)
