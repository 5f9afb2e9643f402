"""The pools of accounts, from which each identity leases an account of its own."""

import logging
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from twisted.internet.defer import DeferredLock

from gatekeeper.auth.account_leases import AccountLeases
from gatekeeper.config.mapping import Targets
from gatekeeper.launcher.pool_accounts import accounts_in
from gatekeeper.net.reactor import Reactor, in_thread
from gram.errors import Code, GramError

log = logging.getLogger(__name__)

_SKIP_SECONDS = 60.0  # how long an account that could not be leased is not examined again


class AccountPools:
    """The giver of leases. A lease ends only when an admin has emptied its account."""

    def __init__(
        self,
        reactor: Reactor,
        leases: AccountLeases,
        check_free: Callable[[str, bool], Awaitable[None]],
    ) -> None:
        """`check_free` raises `ValueError` if an account is unusable or holds someone's files.

        Its second argument says whether to mark the account as leased.
        """
        self._reactor, self.leases, self._check_free = reactor, leases, check_free
        self._lock = DeferredLock()
        self._skipped_until: dict[str, float] = {}

    def adopt(self, owners: Iterable[tuple[str, str]], targets: Targets) -> None:
        """Lease each pool account that has jobs but no lease to the owner of those jobs."""
        self.leases.grant(
            (account, identity)
            for account, identity in owners
            if account not in self.leases.all and targets.pool_of(account)
        )

    def leased(self, identity: str, pool: str, targets: Targets) -> list[str]:
        return [name for name in self.leases.accounts_of(identity) if targets.pool_of(name) == pool]

    async def account_for(self, identity: str, pool: str, targets: Targets, *, keeps: bool) -> str:
        """Return the identity's account, or a free one, which it gets only with `keeps`."""
        async with self._lock:
            if held := self.leased(identity, pool, targets):
                return held[0]
            for name in await in_thread(self._reactor, partial(accounts_in, pool, targets)):
                if await self._is_free(name, claims=keeps):
                    if keeps:
                        self._grant(name, identity)
                    return name
        log.error("the pool %s has no free account; see gramway admin leases", pool)
        message = f"the site's pool of accounts {pool} has no free account for you; tell its admin"
        raise GramError(Code.NOT_AUTHORIZED, message)

    def free(self, account: str) -> None:
        self.leases.free(account)
        self._skipped_until.pop(account, None)

    async def _is_free(self, name: str, *, claims: bool) -> bool:
        if name in self.leases.all or self._reactor.seconds() < self._skipped_until.get(name, 0):
            return False
        try:
            await self._check_free(name, claims)
        except ValueError as error:
            log.warning("the pool account %s is not leased, because %s", name, error)
            self._skipped_until[name] = self._reactor.seconds() + _SKIP_SECONDS
            return False
        return name not in self.leases.all  # An admin may have started to empty it.

    def _grant(self, account: str, identity: str) -> None:
        try:
            self.leases.grant([(account, identity)])
        except OSError as error:
            log.error("cannot save the lease of %s: %s", account, error.strerror)
            message = "the site cannot record an account for you; tell its admin"
            raise GramError(Code.SITE_FAULT, message) from None
        log.info("leased %s to %s", account, identity)
