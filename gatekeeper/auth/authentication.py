"""Authentication: every login method is checked here, and gives a `Principal`."""

from weakref import WeakKeyDictionary

from gatekeeper.auth.audit import AuditEntry
from gatekeeper.auth.authorization import Authorizer, refusal
from gatekeeper.auth.issuer_keys import FetchedKeys, KeysInFile
from gatekeeper.auth.principal import Principal
from gatekeeper.auth.rights import (
    ALL_RIGHTS,
    LIMITED_OVER_GRAM,
    LIMITED_OVER_HTTPS,
    rights_of_token,
)
from gatekeeper.auth.token_check import UnverifiedToken
from gatekeeper.auth.voms_check import caller_with_proxy
from gatekeeper.config.mapping import Caller
from gatekeeper.config.settings import Settings
from gatekeeper.net.connection import SecureConnection
from gatekeeper.net.reactor import Reactor, spawn
from gram.errors import Code, GramError
from gsi.errors import GsiError, UntrustedCa
from gsi.trust import Peer, TrustFolder

_RECHECK_SECONDS = 1.0  # for the certificates of a connection that is kept open


class NoLogin(GramError):
    """A request to a site that takes tokens has neither a token nor a certificate."""


class Authenticator:
    """The check of a caller's login, which must be trusted and must not be banned."""

    def __init__(
        self, reactor: Reactor, settings: Settings, trust: TrustFolder, authorizer: Authorizer
    ) -> None:
        self._reactor, self._settings = reactor, settings
        self._trust, self._authorizer = trust, authorizer
        self._checked: WeakKeyDictionary[object, tuple[Peer, Caller, float]] = WeakKeyDictionary()
        self.issuer_keys: dict[str, KeysInFile | FetchedKeys] = {}
        for name, issuer in settings.issuers.items():
            if issuer.keys_file:
                self.issuer_keys[name] = KeysInFile(issuer.keys_file)
            else:
                keys = self.issuer_keys[name] = FetchedKeys(reactor, issuer, settings.state_folder)
                spawn(keys.keep_fresh())

    async def authenticate(
        self, connection: SecureConnection, entry: AuditEntry, token: str | None = None
    ) -> Principal:
        """Return who makes a request. Raise `GramError` if they are unknown or banned.

        If there is a token, any certificate is ignored.
        """
        if token is None:
            principal = self._by_certificate(connection, entry)
        else:
            principal = await self._by_token(connection, entry, token)
        entry.identity = principal.identity
        self._authorizer.check_not_banned(principal.identity)
        return principal

    async def _by_token(
        self, connection: SecureConnection, entry: AuditEntry, text: str
    ) -> Principal:
        token = UnverifiedToken.parse(text, self._settings.issuers.values())
        caller = token.verify(await self.issuer_keys[token.issuer.name].keys_for(token.key_id))
        return Principal(caller, rights_of_token(caller), connection, entry)

    def _by_certificate(self, connection: SecureConnection, entry: AuditEntry) -> Principal:
        now, checked = self._reactor.seconds(), self._checked.get(connection)
        if not checked or now - checked[-1] >= _RECHECK_SECONDS:
            peer = self._verify(connection)
            caller = caller_with_proxy(peer, self._settings, self._trust)
            checked = self._checked[connection] = peer, caller, now
        peer, caller, _ = checked
        limited = LIMITED_OVER_HTTPS if connection.is_http else LIMITED_OVER_GRAM
        return Principal(caller, limited if peer.limited else ALL_RIGHTS, connection, entry, peer)

    def _verify(self, connection: SecureConnection) -> Peer:
        if self._settings.issuers and not connection.has_certificate:
            message = "the request has no token and no proxy; run gramway login or grid-proxy-init"
            raise NoLogin(Code.NOT_AUTHORIZED, message)
        try:
            return connection.verify(self._trust)
        except UntrustedCa as error:
            message = f'the site does not trust your CA "{error.name}"; ask its admin to add it'
            raise refusal(message) from None
        except GsiError as error:
            raise refusal(f"the site refused your proxy: {error}") from None
