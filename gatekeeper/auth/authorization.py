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
    """Its checks raise `GramError`, whose message is sent to the caller."""

    def __init__(
        self, reactor: Reactor, site: Settings, trust: TrustFolder, launcher: LauncherLink
    ) -> None:
        self._trust = trust
        self._reactor, self._site, self._launcher = reactor, site, launcher
        read = partial(launcher.read_file, site)
        self._gridmap, self._bans = GridMap(site.grid_mapfile, read), BanList(site.ban_list, read)
        self._own_account = own_account()
        self._accounts: dict[tuple[str, int], Account] = {}  # by name and `_accounts_changed_at`
        try:
            self._gridmap.all_accounts()  # so that its faults are logged at the start
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        for name in (name for name in site.confined if not self._gridmap.has_name(name)):
            written = b"".join(b"/%s=%s" % pair for pair in name).decode(errors="replace")
            log.warning("[confined] names %s, who is not in the grid-mapfile; check it", written)

    def check_not_banned(self, identity: str) -> None:
        if _consult("ban list", lambda: identity in self._bans):
            raise refusal(f'"{identity}" is banned from this site; ask its admin why')

    async def account_for(self, identity: str, wanted: str | None) -> Account:
        mapped = self.accounts_of(identity)
        if wanted is not None and wanted not in mapped:
            choices = " or ".join(mapped)
            raise refusal(f"you are not mapped to {quoted(wanted)} here; use {choices}")
        return await self._usable(wanted or mapped[0])

    async def check_may_act_as(self, identity: str, account: str) -> None:
        """Owning a job is not enough to act as its account, since rights can be withdrawn."""
        if account not in self.accounts_of(identity):
            raise refusal(f"you are no longer mapped to {account}; ask the site's admin")
        await self._usable(account)

    async def check_rights(self, identity: str, account: str | None) -> None:
        """Check again, for work that was allowed earlier."""
        self.check_not_banned(identity)
        if account:
            await self.check_may_act_as(identity, account)

    def fault(self) -> str:
        """Return why nobody at all can come in, or else ""."""
        try:
            self._bans.all()
            self._gridmap.all_accounts()
        except (OSError, SiteError) as error:
            return f"the grid-mapfile or the ban list is unusable: {error}"
        if not self._trust.has_usable_ca():
            return "no CA is usable, since each has expired or lacks a current CRL"
        return ""

    def accounts_of(self, identity: str) -> list[str]:
        if not (mapped := _consult("grid-mapfile", lambda: self._gridmap.accounts(identity))):
            raise refusal(
                f'"{identity}" is not in the site\'s grid-mapfile; ask its admin to add you'
            )
        return mapped

    async def _usable(self, name: str) -> Account:
        try:
            return await self._look_up(name)
        except OSError as error:
            log.error("cannot look up the account %s: %s", name, error)
            raise GramError(Code.SITE_FAULT, f"the site cannot look up {name}; try later") from None
        except ValueError as error:
            cure = "ask the site's admin to correct the account or the grid-mapfile"
            raise refusal(f"you are mapped to {name}, but {error}; {cure}") from None

    async def _look_up(self, name: str) -> Account:
        if not self._site.shared:
            if name != self._own_account.name:
                raise ValueError(f"this personal site runs jobs only as {self._own_account.name}")
            return self._own_account
        key = name, _accounts_changed_at()
        if account := self._accounts.get(key):
            return account
        # The user database may be a slow server.
        entry = await in_thread(self._reactor, partial(job_account, name, self._site.lowest_uid))
        await self._launcher.check_expiry(name)
        account = self._accounts[key] = Account(name, Path(entry.pw_dir))
        self._reactor.callLater(_ACCOUNT_CACHE_SECONDS, self._accounts.pop, key, None)
        return account


def _accounts_changed_at() -> int:
    """Return when a local account was last changed, so that such a change counts at once."""
    with suppress(OSError):
        return max(os.stat(path).st_ctime_ns for path in ("/etc/passwd", "/etc/shadow"))
    return 0


def _consult(what: str, ask: Callable[[], T]) -> T:
    """A file that cannot be relied on lets nobody in."""
    try:
        return ask()
    except (OSError, SiteError) as error:
        log.error("the %s is unusable: %s", what, error)
        raise GramError(Code.SITE_FAULT, f"the site's {what} is unusable; tell its admin") from None


def refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, message)
