"""Authentication: every login method is checked here, and gives a `Principal`."""

from weakref import WeakKeyDictionary

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authorization import Authorizer, refusal
from gatekeeper.auth.principal import ALL_RIGHTS, LIMITED_OVER_GRAM, LIMITED_OVER_HTTPS, Principal
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.reactor import Reactor
from gsi.errors import GsiError, UntrustedCa
from gsi.trust import Peer, TrustFolder

_RECHECK_SECONDS = 1.0  # for the certificates of a connection that is kept open


class Authenticator:
    """The check of a caller's login. Certificates must be trusted, and must not be banned."""

    def __init__(self, reactor: Reactor, trust: TrustFolder, authorizer: Authorizer) -> None:
        self._reactor, self._trust, self._authorizer = reactor, trust, authorizer
        self._checked: WeakKeyDictionary[object, tuple[Peer, float]] = WeakKeyDictionary()

    def authenticate(self, connection: SecureConnection, entry: AuditEntry) -> Principal:
        """Return who makes a request. Raise `GramError` if they are unknown or banned."""
        principal = self._by_certificate(connection, entry)
        entry.identity = principal.identity
        self._authorizer.check_not_banned(principal.identity)
        return principal

    def _by_certificate(self, connection: SecureConnection, entry: AuditEntry) -> Principal:
        now = self._reactor.seconds()
        peer, checked_at = self._checked.get(connection, (None, 0))
        if not peer or now - checked_at >= _RECHECK_SECONDS:
            peer = self._verify(connection)
            self._checked[connection] = peer, now
        limited = LIMITED_OVER_HTTPS if connection.is_http else LIMITED_OVER_GRAM
        rights = limited if peer.limited else ALL_RIGHTS
        return Principal(peer.identity, rights, connection, entry, peer)

    def _verify(self, connection: SecureConnection) -> Peer:
        try:
            return connection.verify(self._trust)
        except UntrustedCa as error:
            message = f'the site does not trust your CA "{error.name}"; ask its admin to add it'
            raise refusal(message) from None
        except GsiError as error:
            raise refusal(f"the site refused your proxy: {error}") from None
