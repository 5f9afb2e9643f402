"""Proxies that are delegated over HTTPS, ahead of the jobs that will hold them.

Each is on a fresh key, certified once, and serves one certificate's jobs under one account.
"""

import secrets
import ssl
from collections import defaultdict

from cryptography import x509

from gatekeeper.auth.principal import Principal
from gatekeeper.auth.proxy_keys import Keys, Offer
from gatekeeper.net.reactor import Reactor
from gram.errors import Code, GramError
from gsi import delegation, proxy
from gsi.credential import Credential
from gsi.errors import GsiError
from gsi.pem import read_chain
from gsi.trust import Peer, TrustFolder

_OFFER_SECONDS = 300.0
_MAX_OFFERS = 64  # of one identity; beyond that, the oldest lapses

_Holder = tuple[x509.Certificate, str]


class Delegations:
    def __init__(
        self, reactor: Reactor, keys: Keys, trust: TrustFolder, reuse_seconds: float
    ) -> None:
        self._reactor, self._keys, self._trust = reactor, keys, trust
        self._reuse_seconds = reuse_seconds
        self._offers: defaultdict[str, dict[str, Offer]] = defaultdict(dict)
        self._held: dict[_Holder, list[Credential]] = {}

    async def offer(self, principal: Principal) -> tuple[str, str]:
        """Its name, and the request to sign."""
        offer, name = await self._keys.fresh_offer(), secrets.token_hex(16)
        offers = self._offers[principal.identity]
        if len(offers) >= _MAX_OFFERS:
            del offers[next(iter(offers))]
        offers[name] = offer
        self._reactor.callLater(_OFFER_SECONDS, offers.pop, name, None)
        return name, ssl.DER_cert_to_PEM_cert(offer.request).replace(
            "CERTIFICATE", "CERTIFICATE REQUEST"
        )

    def accept(self, principal: Principal, name: str, pem: str) -> Credential:
        if not (offer := self._offers[principal.identity].pop(name, None)):
            raise GramError(
                Code.NO_DELEGATION, "that offer is used up or has lapsed; ask for another"
            )
        try:
            chain = read_chain(pem.encode(errors="replace"))
            return delegation.accept_proxy(
                delegation.chain_der(chain), offer.key, _peer_of(principal), self._trust
            )
        except ValueError:
            raise GramError(Code.RENEWAL_FAILED, "the certificate is not PEM; check it") from None
        except GsiError as error:
            raise GramError(Code.RENEWAL_FAILED, f"the delegation failed: {error}") from None

    def hold(self, principal: Principal, account: str, credential: Credential) -> None:
        holder = _peer_of(principal).chain[0], account
        self._held.setdefault(holder, []).append(credential)
        seconds = min(self._reuse_seconds or _OFFER_SECONDS, credential.seconds_left)
        self._reactor.callLater(max(0, seconds), self._drop, holder, credential)

    def take(self, principal: Principal, account: str, kind: str | None) -> Credential:
        """With no reuse, it serves one request."""
        holder = _peer_of(principal).chain[0], account
        for credential in reversed(self._held.get(holder, [])):
            if kind in (None, kind_of(credential)):
                if not self._reuse_seconds:
                    self._drop(holder, credential)
                return credential
        message = "the site holds no such proxy of yours; delegate one at /v1/delegations"
        raise GramError(Code.NO_DELEGATION, message)

    def _drop(self, holder: _Holder, credential: Credential) -> None:
        if rest := [each for each in self._held.pop(holder, []) if each is not credential]:
            self._held[holder] = rest


def _peer_of(principal: Principal) -> Peer:
    if not principal.peer:
        raise GramError(Code.NO_DELEGATION, "only a user who logs in with a proxy can delegate one")
    return principal.peer


def kind_of(credential: Credential) -> str:
    return "limited" if proxy.is_limited(credential.chain) else "full"
