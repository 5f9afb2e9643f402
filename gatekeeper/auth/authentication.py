"""Authentication: every login method is checked here, and gives a `Principal`."""

from typing import NamedTuple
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

_RECHECK_SECONDS = 1.0  # for the login of a connection that is kept open


class _Login(NamedTuple):
    """The login that was last checked on a connection, and until when it needs no new check."""

    caller: Caller
    until: float
    token: str | None = None
    peer: Peer | None = None


class NoLogin(GramError):
    """A request to a site that takes tokens has neither a token nor a certificate."""


class Authenticator:
    """The check of a caller's login, which must be trusted and must not be banned."""

    def __init__(
        self, reactor: Reactor, settings: Settings, trust: TrustFolder, authorizer: Authorizer
    ) -> None:
        self._reactor, self._settings = reactor, settings
        self._trust, self._authorizer = trust, authorizer
        self._logins: WeakKeyDictionary[object, _Login] = WeakKeyDictionary()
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
        if not (login := self._recent_login(connection, text)):
            token = UnverifiedToken.parse(text, self._settings.issuers.values())
            caller = token.verify(await self.issuer_keys[token.issuer.name].keys_for(token.key_id))
            until = self._reactor.seconds() + min(_RECHECK_SECONDS, token.seconds_left)
            login = self._logins[connection] = _Login(caller, until, token=text)
        return Principal(login.caller, rights_of_token(login.caller), connection, entry)

    def _by_certificate(self, connection: SecureConnection, entry: AuditEntry) -> Principal:
        if not (login := self._recent_login(connection, None)):
            peer = self._verify(connection)
            caller = caller_with_proxy(peer, self._settings, self._trust)
            until = self._reactor.seconds() + _RECHECK_SECONDS
            login = self._logins[connection] = _Login(caller, until, peer=peer)
        limited = LIMITED_OVER_HTTPS if connection.is_http else LIMITED_OVER_GRAM
        rights = limited if login.peer and login.peer.limited else ALL_RIGHTS
        return Principal(login.caller, rights, connection, entry, login.peer)

    def _recent_login(self, connection: SecureConnection, token: str | None) -> _Login | None:
        login = self._logins.get(connection)
        is_current = login and login.token == token and self._reactor.seconds() < login.until
        return login if is_current else None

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
