"""The ports of job contacts: one for each identity, which presents that identity's own proxy.

Stock clients expect a job contact to be themselves, and JGlobus gives no hint of who it is
before the server must show a certificate. So one port cannot do for all.
"""

import logging
from dataclasses import dataclass
from functools import partial

from gatekeeper.listeners import Handler, Port, serve_on
from gatekeeper.reactor import Reactor
from gatekeeper.settings import Settings
from gatekeeper.store import Store
from gram.errors import Code, GramError
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.listener import listen
from gsi.tls import Session, context_for
from gsi.trust import TrustFolder

log = logging.getLogger(__name__)

_ADMISSION_SECONDS = 600.0  # ample time from choosing a job's port to storing the job


@dataclass
class _Open:
    port: Port
    credential: Credential
    asked_at: float = 0.0


class ContactPorts:
    def __init__(self, reactor: Reactor, site: Settings, trust: TrustFolder, store: Store) -> None:
        self._reactor, self._site, self._trust, self._store = reactor, site, trust, store
        self._open: dict[str, _Open] = {}

    def start(self, handler: Handler) -> None:
        """Listen again on the ports that stored jobs have in their contacts."""
        self._handler = handler
        for identity, (number, credential) in self._store.contact_ports().items():
            try:
                self._listen(
                    identity, self._store.credential(credential), range(number, number + 1)
                )
            except OSError:
                log.error("port %d is taken, so stock clients cannot reach %s", number, identity)

    def port_for(self, identity: str, credential: Credential) -> int:
        """The identity's port, which from now on shows this proxy if it is the better one."""
        if identity not in self._open:
            try:
                self._listen(identity, credential, self._site.job_ports)
            except OSError as error:
                message = f"the site cannot open a port for you ({error.strerror}); tell its admin"
                raise GramError(Code.NO_CONTACT_PORT, message) from None
        entry = self._open[identity]
        entry.asked_at = self._reactor.seconds()
        if credential.expires >= entry.credential.expires or not self._is_valid(entry.credential):
            entry.credential = credential
        return int(entry.port.getHost().port)

    def close_unused(self) -> None:
        for identity in self._open.keys() - self._store.contact_ports().keys():
            if self._open[identity].asked_at < self._reactor.seconds() - _ADMISSION_SECONDS:
                self._open.pop(identity).port.stopListening()

    def _is_valid(self, credential: Credential) -> bool:
        try:
            self._trust.verify(credential.chain)
        except GsiError:
            return False
        return True

    def _listen(self, identity: str, credential: Credential, ports: range | None) -> None:
        listening = listen(self._site.listen, ports)
        port = serve_on(self._reactor, listening, partial(self._session, identity), self._handler)
        self._open[identity] = _Open(port, credential)

    def _session(self, identity: str) -> Session:
        return Session(context_for(self._open[identity].credential), server_name=None)
