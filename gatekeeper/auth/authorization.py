"""Authorization: whether an identity is banned, and which accounts it may use."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from gatekeeper.auth.account_leases import AccountLeases
from gatekeeper.auth.account_pools import AccountPools
from gatekeeper.config.mapping import Caller, Targets
from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import Account, job_account, own_account
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.net.reactor import Reactor, in_thread
from gram.errors import Code, GramError
from gsi.gridmap import GridMap
from gsi.trust import TrustFolder
from rsl.errors import quoted

log = logging.getLogger(__name__)

T = TypeVar("T")

_ACCOUNT_CACHE_SECONDS = 30.0


class Authorizer:
    """The checks of bans and accounts. Each raises `GramError`, which is sent to the caller."""

    def __init__(
        self, reactor: Reactor, settings: Settings, trust: TrustFolder, launcher: LauncherLink
    ) -> None:
        self._trust = trust
        self._reactor, self._settings, self._launcher = reactor, settings, launcher
        read = partial(launcher.read_file, settings)
        self._gridmap = GridMap(settings.grid_mapfile, read)
        self._bans = settings.bans(read)
        self._own_account = own_account()
        self._targets: tuple[object, Targets] | None = None
        self.leases = AccountLeases(settings.state_folder)
        self.pools = AccountPools(reactor, self.leases, launcher, self._look_up)
        self._accounts: dict[tuple[str, int], Account] = {}  # by name and `_accounts_changed_at`
        try:
            self._gridmap.all_accounts()  # Errors in the file are then logged at the start.
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        maps_certificates = any(not entry.issuer for entry in settings.map)
        for name in () if maps_certificates else settings.confined:
            if self._gridmap.has_name(name) or not name[0][0]:  # A token's identity has no label.
                continue
            subject = b"".join(b"/%s=%s" % pair for pair in name).decode(errors="replace")
            log.warning("[confined] names %s, who is not in the grid-mapfile; check it", subject)

    def check_not_banned(self, identity: str) -> None:
        if _look_up_in("ban list", lambda: identity in self._bans):
            raise refusal(f'"{identity}" is banned from this site; ask its admin why')

    async def account_for(
        self, caller: Caller, requested: str | None, *, reserves: bool
    ) -> Account:
        """Return the requested account, or else the first one that the caller is mapped to.

        A caller who has no account in their pool borrows a free one, until `confirm` leases it.
        """
        targets = self.targets_of(caller)
        held, pool = self._held(caller, targets), _pool_in(targets)
        reserved = (
            self.pools.reserved_for(caller.identity, pool, self.all_targets()) if pool else None
        )
        if requested is not None and requested not in (*held, reserved):
            hint = f"use {' or '.join(held)}" if held else "name no account"
            raise refusal(f"you are not mapped to {quoted(requested)} here; {hint}")
        name = requested or next(iter(self._held(caller, targets[:1])), None)
        if name is None:
            if not self._settings.shared:
                raise refusal("you are mapped to a pool, which only a shared site can use")
            known = self.all_targets()
            name = await self.pools.account_for(caller.identity, pool, known, reserves=reserves)
        return await self._usable_account(caller, name)

    async def confirm(self, caller: Caller, account: str) -> None:
        """Lease a borrowed account to its caller, whose job is about to be stored."""
        if account not in self._held(caller, targets := self.targets_of(caller)):
            if not (pool := _pool_in(targets)):
                raise refusal(f"you are no longer mapped to {account}; submit the job again")
            await self.pools.confirm(caller.identity, account, pool, self.all_targets())

    def accounts_of(self, caller: Caller) -> list[str]:
        """Return the accounts that a caller's new jobs can use, with no new lease."""
        return self._held(caller, self.targets_of(caller))

    async def check_may_act_as(self, caller: Caller, account: str) -> None:
        """Check that the owner of a job is still mapped to its account, by any line or entry."""
        caller, listed = caller.for_existing_job(), self._listed(caller)
        matching = [entry.target for entry in self._settings.map if not entry.mismatch(caller)]
        if not listed + matching:
            raise _unmapped(caller, self._settings)
        if account not in self._held(caller, listed + matching):
            hint = "log in with the same groups as for the job, or " if self._settings.map else ""
            raise refusal(f"you are no longer mapped to {account}; {hint}ask the site's admin")
        await self._usable_account(caller, account)

    async def check_rights(self, caller: Caller, account: str | None) -> None:
        """Check the ban list and the mapping again, for work that was allowed earlier."""
        self.check_not_banned(caller.identity)
        if account:
            await self.check_may_act_as(caller, account)

    def site_error(self) -> str:
        """Return why no user at all can log in, or else ""."""
        try:
            self._bans.all()
            self._gridmap.all_accounts()
        except (OSError, SiteError) as error:
            return f"the grid-mapfile or the ban list is unusable: {error}"
        if not self._settings.issuers and not self._trust.has_usable_ca():
            return "no CA is usable, since each has expired or lacks a current CRL"
        return ""

    def targets_of(self, caller: Caller) -> list[str]:
        """Return the accounts and pools that a caller is mapped to. Refuse it if there are none."""
        matching = (entry.target for entry in self._settings.map if not entry.mismatch(caller))
        if not (targets := self._listed(caller) or list(islice(matching, 1))):
            raise _unmapped(caller, self._settings)
        return targets

    def all_targets(self) -> Targets:
        listed = _look_up_in("grid-mapfile", self._gridmap.all_accounts)
        if not self._targets or self._targets[0] is not listed:  # A long file has many accounts.
            self._targets = listed, self._settings.targets_with(self._gridmap)
        return self._targets[1]

    def _listed(self, caller: Caller) -> list[str]:
        if not caller.identity.startswith("/"):
            return []
        return _look_up_in("grid-mapfile", lambda: self._gridmap.accounts(caller.identity))

    def _held(self, caller: Caller, targets: list[str]) -> list[str]:
        """Return the targets, with the caller's leased accounts in place of each pool."""
        accounts = []
        for target in targets:
            if target.startswith("."):
                accounts += self.leases.accounts_of(caller.identity, target[1:], self.all_targets())
            else:
                accounts.append(target)
        return accounts

    async def _usable_account(self, caller: Caller, name: str) -> Account:
        try:
            self.leases.check_open_to(caller.identity, name)
            return await self._look_up(name)
        except OSError as error:
            log.error("cannot look up the account %s: %s", name, error)
            raise GramError(Code.SITE_FAULT, f"the site cannot look up {name}; try later") from None
        except ValueError as error:
            hint = "ask the site's admin to correct the account or the mapping"
            raise refusal(f"you are mapped to {name}, but {error}; {hint}") from None

    async def _look_up(self, name: str) -> Account:
        if not self._settings.shared:
            if name != self._own_account.name:
                raise ValueError(f"this personal site runs jobs only as {self._own_account.name}")
            return self._own_account
        key = name, _accounts_changed_at()
        if account := self._accounts.get(key):
            return account
        # The user database may be a slow server.
        entry = await in_thread(
            self._reactor, partial(job_account, name, self._settings.lowest_uid)
        )
        await self._launcher.check_expiry(name)
        account = self._accounts[key] = Account(name, Path(entry.pw_dir))
        self._reactor.callLater(_ACCOUNT_CACHE_SECONDS, self._accounts.pop, key, None)
        return account


def _pool_in(targets: list[str]) -> str:
    """Return the pool that a caller's jobs use by default, or "" if they use a named account."""
    return targets[0][1:] if targets[0].startswith(".") else ""


def _accounts_changed_at() -> int:
    """Return when a local account was last changed, so that a change bypasses the cache."""
    with suppress(OSError):
        return max(os.stat(path).st_ctime_ns for path in ("/etc/passwd", "/etc/shadow"))
    return 0


def _look_up_in(file_name: str, query: Callable[[], T]) -> T:
    """Run a query on the ban list or the grid-mapfile. If the file is unusable, refuse everyone."""
    try:
        return query()
    except (OSError, SiteError) as error:
        log.error("the %s is unusable: %s", file_name, error)
        message = f"the site's {file_name} is unusable; tell its admin"
        raise GramError(Code.SITE_FAULT, message) from None


def _unmapped(caller: Caller, settings: Settings) -> GramError:
    """Return the refusal of a caller whom nothing maps, with all that the site knows of them."""
    identity, hint = f'"{caller.identity}"', "ask its admin to add you"
    if caller.identity.startswith("/") and all(entry.issuer for entry in settings.map):
        return refusal(f"{identity} is not in the site's grid-mapfile; {hint}")
    groups = quoted(" ".join(caller.groups or caller.fqans))
    what = f"the groups {groups}" if caller.groups or caller.fqans else "no groups"
    what += " and no compute scope" if caller.is_from_grid and not caller.has_capability else ""
    hint = caller.voms_error or f"log in with a group that the site serves, or {hint}"
    return refusal(f"the site maps no account to {identity} with {what}; {hint}")


def refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, message)
