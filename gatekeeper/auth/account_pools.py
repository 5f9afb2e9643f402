"""The pools of accounts, from which each identity leases an account of its own."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from twisted.internet.defer import DeferredLock

from gatekeeper.auth.account_leases import AccountLeases
from gatekeeper.config.mapping import Targets
from gatekeeper.launcher.pool_accounts import accounts_in
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.net.reactor import Reactor, in_thread
from gram.errors import Code, GramError, NotSubmitted

log = logging.getLogger(__name__)

_RESERVE_SECONDS = 60.0
_SKIP_SECONDS = 60.0  # how long an account that could not be leased is not examined again


class AccountPools:
    """Leases free accounts. A lease ends only when an admin has emptied its account."""

    def __init__(
        self,
        reactor: Reactor,
        leases: AccountLeases,
        launcher: LauncherLink,
        look_up: Callable[[str], Awaitable[object]],
    ) -> None:
        """`look_up` raises `ValueError` or `OSError` for an account that cannot run jobs."""
        self._reactor, self._leases = reactor, leases
        self._launcher, self._look_up = launcher, look_up
        self._lock = DeferredLock()
        self._reserved: dict[tuple[str, str], tuple[str, float]] = {}  # by identity and pool
        self._skipped_until: dict[str, float] = {}

    def reserved_for(self, identity: str, pool: str, targets: Targets) -> str | None:
        """Return the free account that the identity's recent submission was given, if any."""
        account, until = self._reserved.get((identity, pool), ("", 0))
        is_available = account not in self._leases.all and targets.pool_of(account) == pool
        return account if is_available and self._reactor.seconds() < until else None

    async def account_for(
        self, identity: str, pool: str, targets: Targets, *, reserves: bool
    ) -> str:
        """Return the identity's account, or else a free one, which is not leased until `confirm`.

        So neither a query nor a refused request uses up an account. `reserves` makes others avoid
        the account for a minute. If all are reserved, the oldest reservation gives way.
        """
        async with self._lock:
            if held := self._leases.accounts_of(identity, pool, targets):
                return held[0]
            if account := self.reserved_for(identity, pool, targets):
                return account
            names = await in_thread(self._reactor, partial(accounts_in, pool, targets))
            now = self._reactor.seconds()
            self._reserved = {key: item for key, item in self._reserved.items() if now < item[1]}
            reserved_until = dict(sorted(self._reserved.values()))
            for name in sorted(names, key=lambda name: reserved_until.get(name, 0)):
                if await self._is_free(name):
                    if reserves:
                        self._reserved[identity, pool] = name, now + _RESERVE_SECONDS
                    return name
        log.error("the pool %s has no free account; see gramway admin leases", pool)
        message = f"the site's pool of accounts {pool} has no free account for you; tell its admin"
        raise GramError(Code.NOT_AUTHORIZED, message)

    async def confirm(self, identity: str, account: str, pool: str, targets: Targets) -> None:
        """Lease the account that `account_for` has returned, unless the identity has it already."""
        async with self._lock:
            if account in (held := self._leases.accounts_of(identity, pool, targets)):
                return
            is_free = not held and targets.pool_of(account) == pool and await self._is_free(account)
            # The identity's other requests need the reservation while that check runs.
            self._reserved.pop((identity, pool), None)
            if not is_free:
                message = f"the account {account} was taken in the meantime; submit the job again"
                raise NotSubmitted(Code.NOT_NOW, message)
            await self.lease(account, identity)

    async def lease(self, account: str, identity: str) -> None:
        """Give an account to an identity, with any files that it holds. Raises `GramError`."""
        try:
            self._leases.grant([(account, identity)])
        except OSError as error:
            log.error("cannot save the lease of %s: %s", account, error.strerror)
            message = f"the site cannot record the lease ({error.strerror}); tell its admin"
            raise GramError(Code.SITE_FAULT, message) from None
        log.info("leased %s to %s", account, identity)
        try:
            await self._launcher.mark_as_leased(account)
        except ValueError as error:
            log.warning("%s is not marked as leased, because %s", account, error)

    def free(self, account: str) -> None:
        self._leases.free(account)
        self._skipped_until.pop(account, None)

    async def _is_free(self, name: str) -> bool:
        if name in self._leases.all or self._reactor.seconds() < self._skipped_until.get(name, 0):
            return False
        try:
            await self._look_up(name)
            await self._launcher.check_empty(name)
        except ConnectionError:  # The site is stopping.
            raise
        except (ValueError, OSError) as error:
            log.warning("the pool account %s is not leased, because %s", name, error)
            self._skipped_until[name] = self._reactor.seconds() + _SKIP_SECONDS
            return False
        return name not in self._leases.all  # An admin may have taken it in the meantime.
