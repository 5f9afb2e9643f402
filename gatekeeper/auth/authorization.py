"""Authorization: whether an identity is banned, and which accounts it may use."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from gatekeeper.config.settings import Settings
from gatekeeper.errors import SiteError
from gatekeeper.launcher.accounts import Account, job_account, own_account
from gatekeeper.launcher_link import LauncherLink
from gatekeeper.net.reactor import Reactor, in_thread
from gram.errors import Code, GramError
from gsi.gridmap import BanList, GridMap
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
        self._bans = BanList(settings.ban_list, read)
        self._own_account = own_account()
        self._accounts: dict[tuple[str, int], Account] = {}  # by name and `_accounts_changed_at`
        try:
            self._gridmap.all_accounts()  # Errors in the file are then logged at the start.
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        for name in (name for name in settings.confined if not self._gridmap.has_name(name)):
            subject = b"".join(b"/%s=%s" % pair for pair in name).decode(errors="replace")
            log.warning("[confined] names %s, who is not in the grid-mapfile; check it", subject)

    def check_not_banned(self, identity: str) -> None:
        if _look_up_in("ban list", lambda: identity in self._bans):
            raise refusal(f'"{identity}" is banned from this site; ask its admin why')

    async def account_for(self, identity: str, requested: str | None) -> Account:
        """Return the requested account, or else the first one that the identity is mapped to."""
        mapped = self.accounts_of(identity)
        if requested is not None and requested not in mapped:
            choices = " or ".join(mapped)
            raise refusal(f"you are not mapped to {quoted(requested)} here; use {choices}")
        return await self._usable_account(requested or mapped[0])

    async def check_may_act_as(self, identity: str, account: str) -> None:
        """Check that an identity is still mapped to an account. A mapping can be removed."""
        if account not in self.accounts_of(identity):
            raise refusal(f"you are no longer mapped to {account}; ask the site's admin")
        await self._usable_account(account)

    async def check_rights(self, identity: str, account: str | None) -> None:
        """Check the ban list and the mapping again, for work that was allowed earlier."""
        self.check_not_banned(identity)
        if account:
            await self.check_may_act_as(identity, account)

    def site_error(self) -> str:
        """Return why no user at all can log in, or else ""."""
        try:
            self._bans.all()
            self._gridmap.all_accounts()
        except (OSError, SiteError) as error:
            return f"the grid-mapfile or the ban list is unusable: {error}"
        if not self._trust.has_usable_ca():
            return "no CA is usable, since each has expired or lacks a current CRL"
        return ""

    def accounts_of(self, identity: str) -> list[str]:
        """Return the accounts that an identity is mapped to. Refuse it if there are none."""
        mapped = _look_up_in("grid-mapfile", lambda: self._gridmap.accounts(identity))
        if not mapped:
            raise refusal(
                f'"{identity}" is not in the site\'s grid-mapfile; ask its admin to add you'
            )
        return mapped

    async def _usable_account(self, name: str) -> Account:
        try:
            return await self._look_up(name)
        except OSError as error:
            log.error("cannot look up the account %s: %s", name, error)
            raise GramError(Code.SITE_FAULT, f"the site cannot look up {name}; try later") from None
        except ValueError as error:
            hint = "ask the site's admin to correct the account or the grid-mapfile"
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


def refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, message)
