"""Proxies that are delegated over HTTPS, before the jobs that will use them are submitted.

Each proxy has a new key that is certified only once. It is used only for jobs that are submitted
with the same certificate and under the same account.
"""

import secrets
import ssl
from collections import defaultdict

from cryptography import x509

from gatekeeper.auth.principal import Principal
from gatekeeper.auth.proxy_keys import KeyOffer, ProxyKeys
from gatekeeper.net.reactor import Reactor
from gram.errors import Code, GramError
from gsi import delegation, proxy
from gsi.credential import Credential
from gsi.pem import read_chain
from gsi.trust import Peer

_OFFER_SECONDS = 300.0
_MAX_OFFERS = 64  # for each identity; one more replaces the oldest

_Owner = tuple[x509.Certificate, str]  # the caller's certificate, and the account


class Delegations:
    """The keys that wait for a client's signature, and the signed proxies that wait for jobs."""

    def __init__(self, reactor: Reactor, keys: ProxyKeys) -> None:
        self._reactor, self._keys = reactor, keys
        self._offers: defaultdict[str, dict[str, KeyOffer]] = defaultdict(dict)
        self._held: dict[_Owner, list[Credential]] = {}

    async def offer(self, principal: Principal) -> tuple[str, str]:
        """Offer a new key. Return the offer's name, and the certificate request as PEM."""
        _peer_of(principal)  # No key is made for a caller who could not sign it.
        offer, name = await self._keys.new_offer(), secrets.token_hex(16)
        offers = self._offers[principal.identity]
        if len(offers) >= _MAX_OFFERS:
            del offers[next(iter(offers))]
        offers[name] = offer
        self._reactor.callLater(_OFFER_SECONDS, offers.pop, name, None)
        pem = ssl.DER_cert_to_PEM_cert(offer.request)
        return name, pem.replace("CERTIFICATE", "CERTIFICATE REQUEST")

    def accept(self, principal: Principal, name: str, pem: str) -> Credential:
        """Return the proxy that a client has signed for an offer. An offer is used only once."""
        offer = self._offers[principal.identity].pop(name, None)
        if not offer:
            message = "the delegation offer has been used or has expired; request another"
            raise GramError(Code.NO_DELEGATION, message)
        try:
            chain = delegation.chain_der(read_chain(pem.encode(errors="replace")))
            return self._keys.accept(offer, chain, _peer_of(principal))
        except ValueError:
            raise GramError(Code.RENEWAL_FAILED, "the certificate is not PEM; check it") from None

    def hold(self, principal: Principal, account: str, credential: Credential) -> None:
        """Keep a proxy for the principal's next submissions."""
        owner = _peer_of(principal).chain[0], account
        self._held.setdefault(owner, []).append(credential)
        seconds = min(self._keys.reuse_seconds or _OFFER_SECONDS, credential.seconds_left)
        self._reactor.callLater(max(0, seconds), self._drop, owner, credential)

    def take(self, principal: Principal, account: str, kind: str | None) -> Credential:
        """Return the newest proxy of this kind. If reuse is off, it serves only this request."""
        owner = _peer_of(principal).chain[0], account
        for credential in reversed(self._held.get(owner, [])):
            if kind in (None, kind_of(credential)):
                if not self._keys.reuse_seconds:
                    self._drop(owner, credential)
                return credential
        message = "no delegated proxy of yours was found; delegate one at /v1/delegations"
        raise GramError(Code.NO_DELEGATION, message)

    def _drop(self, owner: _Owner, credential: Credential) -> None:
        if rest := [held for held in self._held.pop(owner, []) if held is not credential]:
            self._held[owner] = rest


def _peer_of(principal: Principal) -> Peer:
    if not principal.peer:
        raise GramError(Code.NO_DELEGATION, "only a user who logs in with a proxy can delegate one")
    return principal.peer


def kind_of(credential: Credential) -> str:
    return "limited" if proxy.is_limited(credential.chain) else "full"
