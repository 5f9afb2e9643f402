"""The private keys of delegated proxies.

A new RSA key costs more than all the rest of a job. So one proxy serves all the jobs that a caller
submits on the same terms (account, expiry, chain and extensions) within the reuse time. One rule
keeps this safe: a key that a job can read is certified only once. So it cannot gain another
identity, more rights or a longer life.

A caller who delegates again therefore signs the placeholder key, which never leaves this process.
That certificate shows which terms the caller grants this time.
"""

from dataclasses import dataclass

from cryptography import x509
from twisted.internet.defer import DeferredQueue

from gatekeeper.net.reactor import Reactor, in_thread, spawn
from gram.errors import Code, GramError
from gsi import delegation, proxy
from gsi.credential import Credential, PrivateKey, new_key
from gsi.errors import GsiError
from gsi.trust import Peer, TrustFolder

_SPARE_KEYS = 2
_PLACEHOLDER_SECONDS = 3600.0


@dataclass(frozen=True)
class KeyOffer:
    """A key, and the certificate request for it that a client is asked to sign."""

    key: PrivateKey
    request: bytes
    is_placeholder: bool


class ProxyKeys:
    """The source of keys for delegation, and the cache of proxies that jobs may share."""

    def __init__(self, reactor: Reactor, trust: TrustFolder, reuse_seconds: float) -> None:
        self._reactor, self._trust, self.reuse_seconds = reactor, trust, reuse_seconds
        self._spare: DeferredQueue[PrivateKey] = DeferredQueue()
        self._ordered = 0
        self._placeholder: KeyOffer | None = None
        self._placeholder_expiry = 0.0
        self._proxies: dict[x509.Certificate, dict[object, Credential]] = {}
        for _ in range(_SPARE_KEYS):
            self._order_key()

    async def offer(self, caller: Peer | None) -> KeyOffer:
        """Return a key for a caller to sign. No key is made for one who will be refused (None)."""
        # A path length limit may not allow one more proxy below the placeholder's.
        if caller and (
            caller.chain[0] not in self._proxies
            or proxy.remaining_path_length(caller.chain) is not None
        ):
            return await self.new_offer()
        if not self._placeholder or self._reactor.seconds() > self._placeholder_expiry:
            key = await self._take_key()
            self._placeholder = KeyOffer(key, delegation.make_request(key), is_placeholder=True)
            self._placeholder_expiry = self._reactor.seconds() + _PLACEHOLDER_SECONDS
        return self._placeholder

    async def new_offer(self) -> KeyOffer:
        key = await self._take_key()
        return KeyOffer(key, delegation.make_request(key), is_placeholder=False)

    def accept(self, offer: KeyOffer, certificate: bytes, caller: Peer) -> Credential:
        """Check the certificate that a caller has signed for a new key, and return the proxy."""
        try:
            return delegation.accept_proxy(certificate, offer.key, caller, self._trust)
        except GsiError as error:
            raise GramError(Code.RENEWAL_FAILED, f"the delegation failed: {error}") from None

    async def job_proxy(
        self, caller: Peer, account: str, offer: KeyOffer, der: bytes
    ) -> Credential:
        """Return a job's proxy, with exactly the rights and the lifetime of the delegated one.

        `der` is the certificate that the caller has signed. Raises `GsiError`.
        """
        delegated = delegation.accept_proxy(der, offer.key, caller, self._trust)
        extensions = tuple(delegated.certificate.extensions)
        terms = (account, delegated.expires, delegated.chain[1:], extensions)
        if offer.is_placeholder:
            if cached := self._proxies.get(caller.chain[0], {}).get(terms):
                return cached
            key = await self._take_key()
            certificate = proxy.sign_proxy(delegated, key.public_key(), proxy.cert_info())
            delegated = Credential(key, (certificate, *delegated.chain))
        self._cache(caller.chain[0], terms, delegated)
        return delegated

    def _cache(self, caller: x509.Certificate, terms: object, credential: Credential) -> None:
        if not self.reuse_seconds:
            return
        if caller not in self._proxies:
            self._proxies[caller] = {}
            self._reactor.callLater(self.reuse_seconds, self._proxies.pop, caller)
        self._proxies[caller].setdefault(terms, credential)

    async def _take_key(self) -> PrivateKey:
        self._order_key()
        return await self._spare.get()

    def _order_key(self) -> None:
        self._ordered += 1
        if self._ordered == 1:  # Use at most one thread, so that other work is not slowed.
            spawn(self._make_keys())

    async def _make_keys(self) -> None:
        while self._ordered:
            key = await in_thread(self._reactor, new_key)
            self._spare.put(key)
            self._ordered -= 1
