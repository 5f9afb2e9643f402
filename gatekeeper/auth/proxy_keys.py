"""The keys that delegated proxies live on.

A new RSA key costs more than all the rest of a job, so one proxy serves all the jobs that a
caller submits on the same terms within the reuse time. The rule that keeps this safe: a key
that a job can read is certified once, and never again. So it cannot gain another identity,
more rights or a longer life.

A caller who delegates again therefore signs onto the stand-in key, which never leaves this
process. That shows which terms they grant this time.
"""

from dataclasses import dataclass

from cryptography import x509
from twisted.internet.defer import DeferredQueue

from gatekeeper.net.reactor import Reactor, in_thread, spawn
from gsi import delegation, proxy
from gsi.credential import Credential, PrivateKey, new_key
from gsi.trust import Peer

_SPARE_KEYS = 2
_STAND_IN_SECONDS = 3600.0


@dataclass(frozen=True)
class Offer:
    key: PrivateKey
    request: bytes
    is_stand_in: bool


class Keys:
    def __init__(self, reactor: Reactor, reuse_seconds: float) -> None:
        self._reactor, self._reuse_seconds = reactor, reuse_seconds
        self._spare: DeferredQueue[PrivateKey] = DeferredQueue()
        self._wanted = 0
        self._stand_in: Offer | None = None
        self._stand_in_until = 0.0
        self._proxies: dict[x509.Certificate, dict[object, Credential]] = {}
        for _ in range(_SPARE_KEYS):
            self._order_key()

    async def offer(self, caller: Peer | None) -> Offer:
        """A key for a caller to delegate to. One who will be refused (None) costs no key."""
        # Under a path length, there may be no room for a proxy below the stand-in.
        if caller and (
            caller.chain[0] not in self._proxies
            or proxy.remaining_path_length(caller.chain) is not None
        ):
            return await self.fresh_offer()
        if not self._stand_in or self._reactor.seconds() > self._stand_in_until:
            key = await self._take_key()
            self._stand_in = Offer(key, delegation.make_request(key), is_stand_in=True)
            self._stand_in_until = self._reactor.seconds() + _STAND_IN_SECONDS
        return self._stand_in

    async def fresh_offer(self) -> Offer:
        key = await self._take_key()
        return Offer(key, delegation.make_request(key), is_stand_in=False)

    async def job_proxy(
        self, caller: Peer, account: str, offer: Offer, delegated: Credential
    ) -> Credential:
        """A credential for a job, with exactly the rights and the life of the delegated one."""
        extensions = tuple(delegated.certificate.extensions)
        terms = (account, delegated.expires, delegated.chain[1:], extensions)
        if offer.is_stand_in:
            if known := self._proxies.get(caller.chain[0], {}).get(terms):
                return known
            key = await self._take_key()
            certificate = proxy.sign_proxy(delegated, key.public_key(), proxy.cert_info())
            delegated = Credential(key, (certificate, *delegated.chain))
        self._remember(caller.chain[0], terms, delegated)
        return delegated

    def _remember(self, caller: x509.Certificate, terms: object, credential: Credential) -> None:
        if not self._reuse_seconds:
            return
        if caller not in self._proxies:
            self._proxies[caller] = {}
            self._reactor.callLater(self._reuse_seconds, self._proxies.pop, caller)
        self._proxies[caller].setdefault(terms, credential)

    async def _take_key(self) -> PrivateKey:
        self._order_key()
        return await self._spare.get()

    def _order_key(self) -> None:
        self._wanted += 1
        if self._wanted == 1:  # one thread at most, so that keys cannot crowd out other work
            spawn(self._make_keys())

    async def _make_keys(self) -> None:
        while self._wanted:
            key = await in_thread(self._reactor, new_key)
            self._spare.put(key)
            self._wanted -= 1
