"""The ports of job contacts: one for each identity, which presents that identity's own proxy.

Stock clients expect a job contact to have the user's own identity. JGlobus does not say who the
user is before the server must show its certificate. So identities cannot share a port.
"""

import logging
import math
import socket
from contextlib import suppress
from dataclasses import dataclass, field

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

_ADMISSION_SECONDS = 600.0  # more than the time from choosing a job's port to storing the job
_REOPEN_TRIES = 120  # one each second, which outlasts a closed connection's TIME_WAIT


@dataclass
class _ContactPort:
    number: int
    credential: Credential
    port: Port | None = None
    requested_at: float = -math.inf


@dataclass
class ContactPorts:
    """The open contact ports, by identity."""

    _reactor: Reactor
    _settings: Settings
    _trust: TrustFolder
    _store: Store
    _listeners: Listeners
    _open: dict[str, _ContactPort] = field(default_factory=dict)

    def start(self, handler: Handler) -> None:
        """Listen again on the ports that stored jobs have in their contacts."""
        self._handler = handler
        for identity, (number, credential) in self._store.contact_ports().items():
            self._open[identity] = _ContactPort(number, self._store.credential(credential))
            spawn(self._reopen(identity, self._open[identity]))

    async def _reopen(self, identity: str, entry: _ContactPort) -> None:
        ports = range(entry.number, entry.number + 1)
        for _ in range(_REOPEN_TRIES):
            with suppress(OSError):
                self._serve(entry, listen(self._settings.listen, ports))
                return
            await pause(self._reactor, 1)
        log.error(
            "port %d is taken, so stock clients cannot reach %s's jobs", entry.number, identity
        )
        del self._open[identity]

    def port_for(self, identity: str, credential: Credential) -> int:
        """Return an identity's port, which presents this proxy unless its own lasts longer."""
        if identity not in self._open:
            try:
                listening = listen(self._settings.listen, self._settings.job_ports)
            except OSError as error:
                message = f"the site cannot open a port for you ({error.strerror}); tell its admin"
                raise GramError(Code.NO_CONTACT_PORT, message) from None
            self._open[identity] = _ContactPort(listening.getsockname()[1], credential)
            self._serve(self._open[identity], listening)
        entry = self._open[identity]
        entry.requested_at = self._reactor.seconds()
        if credential.expires >= entry.credential.expires or not self._is_valid(entry.credential):
            entry.credential = credential
        return entry.number

    def close_unused(self) -> None:
        """Close the ports of identities that have no jobs left."""
        for identity in self._open.keys() - self._store.contact_ports().keys():
            entry = self._open[identity]
            if entry.port and entry.requested_at < self._reactor.seconds() - _ADMISSION_SECONDS:
                entry.port.stopListening()
                del self._open[identity]

    def _is_valid(self, credential: Credential) -> bool:
        try:
            self._trust.verify(credential.chain)
        except GsiError:
            return False
        return True

    def _serve(self, entry: _ContactPort, listening: socket.socket) -> None:
        def new_session() -> TlsSession:
            return TlsSession(context_for(entry.credential), server_name=None)

        entry.port = self._listeners.serve(listening, new_session, self._handler)
