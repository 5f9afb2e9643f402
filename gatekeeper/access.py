"""Who may come in, who may submit jobs, and as which account."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from gatekeeper.accounts import Account, job_account, own_account
from gatekeeper.audit import Visit
from gatekeeper.connection import SecureConnection
from gatekeeper.errors import SiteError
from gatekeeper.reactor import Reactor, in_thread
from gatekeeper.settings import Settings
from gram.errors import Code, GramError
from gsi.errors import GsiError, UntrustedCa
from gsi.gridmap import BanList, GridMap, Reader
from gsi.trust import Peer, TrustFolder
from jobmanager.job import Job
from rsl.errors import quoted

log = logging.getLogger(__name__)

T = TypeVar("T")

_ACCOUNT_CACHE_SECONDS = 30.0


class Access:
    """Refusals are `GramError`s, whose words go to the caller."""

    def __init__(self, reactor: Reactor, site: Settings, trust: TrustFolder, read: Reader) -> None:
        self.trust = trust
        self._reactor, self._site = reactor, site
        self._gridmap, self._bans = GridMap(site.grid_mapfile, read), BanList(site.ban_list, read)
        self._accounts = {} if site.shared else {own_account().name: own_account()}
        try:
            self._gridmap.all_accounts()  # so that its faults are logged at the start
        except OSError as error:
            raise SiteError(f"cannot read {error.filename}: {error.strerror}; restore it") from None
        for name in (name for name in site.confined if not self._gridmap.knows(name)):
            written = b"".join(b"/%s=%s" % pair for pair in name).decode(errors="replace")
            log.warning("[confined] names %s, who is not in the grid-mapfile; check it", written)

    def authenticate(self, connection: SecureConnection, visit: Visit) -> Peer:
        try:
            caller = connection.verify(self.trust)
        except UntrustedCa as error:
            message = f'the site does not trust your CA "{error.name}"; ask its admin to add it'
            raise _refusal(message) from None
        except GsiError as error:
            raise _refusal(f"the site refused your proxy: {error}") from None
        visit.identity = caller.identity
        if _consult("ban list", lambda: caller.identity in self._bans):
            raise _refusal(f'"{caller.identity}" is banned from this site; ask its admin why')
        return caller

    async def account_for(self, caller: Peer, wanted: str | None = None) -> Account:
        if caller.limited:
            raise _refusal("a limited proxy cannot submit jobs; run grid-proxy-init for a full one")
        mapped = self.accounts_of(caller)
        if wanted is not None and wanted not in mapped:
            choices = " or ".join(mapped)
            raise _refusal(f"you are not mapped to {quoted(wanted)} here; use {choices}")
        name = wanted or mapped[0]
        try:
            return self._accounts.get(name) or await self._look_up(name)
        except ValueError as error:
            cure = "ask the site's admin to correct the grid-mapfile"
            raise _refusal(f"you are mapped to {name}, but {error}; {cure}") from None

    def check_reach(self, caller: Peer, job: Job) -> None:
        """Owning a job is not enough to use its account's files, since rights can be withdrawn."""
        if job.account not in self.accounts_of(caller):
            raise _refusal(f"you are no longer mapped to {job.account}; ask the site's admin")
        self._site.check_confinement(job)

    def accounts_of(self, caller: Peer) -> list[str]:
        if not (
            mapped := _consult("grid-mapfile", lambda: self._gridmap.accounts(caller.identity))
        ):
            raise _refusal(
                f'"{caller.identity}" is not in the site\'s grid-mapfile; ask its admin to add you'
            )
        return mapped

    async def _look_up(self, name: str) -> Account:
        if not self._site.shared:
            raise ValueError(f"this personal site runs jobs only as {own_account().name}")
        # The user database may be a slow server.
        entry = await in_thread(self._reactor, partial(job_account, name, self._site.lowest_uid))
        account = self._accounts[name] = Account(name, Path(entry.pw_dir))
        self._reactor.callLater(_ACCOUNT_CACHE_SECONDS, self._accounts.pop, name, None)
        return account


def _consult(what: str, ask: Callable[[], T]) -> T:
    """A file that cannot be relied on lets nobody in."""
    try:
        return ask()
    except (OSError, SiteError) as error:
        log.error("the %s is unusable: %s", what, error)
        raise GramError(Code.SITE_FAULT, f"the site's {what} is unusable; tell its admin") from None


def _refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, message)
