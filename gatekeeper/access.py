"""Who may submit jobs, and as which account."""

import logging

from gatekeeper.accounts import Account, own_account
from gatekeeper.connection import SecureConnection
from gatekeeper.errors import SiteError
from gram.errors import Code, GramError
from gsi.errors import GsiError, UntrustedCa
from gsi.gridmap import GridMap
from gsi.trust import Peer, TrustFolder
from rsl.errors import quoted

log = logging.getLogger(__name__)


class Access:
    """Refusals are `GramError`s, whose words go to the caller."""

    def __init__(self, trust: TrustFolder, gridmap: GridMap) -> None:
        self.trust, self._gridmap = trust, gridmap
        self._account = own_account()
        try:
            gridmap.accounts("")  # so that its faults are logged at the start
        except OSError as error:
            raise SiteError(f"cannot read {gridmap.path}: {error.strerror}; restore it") from None

    def authenticate(self, connection: SecureConnection) -> Peer:
        try:
            return connection.verify(self.trust)
        except UntrustedCa as error:
            message = f'the site does not trust your CA "{error.name}"; ask its admin to add it'
        except GsiError as error:
            message = f"the site refused your proxy: {error}"
        raise GramError(Code.NOT_AUTHORIZED, message)

    def account_for(self, caller: Peer, wanted: str | None = None) -> Account:
        if caller.limited:
            raise _refusal("a limited proxy cannot submit jobs; run grid-proxy-init for a full one")
        try:
            mapped = self._gridmap.accounts(caller.identity)
        except OSError as error:
            log.error("cannot read %s: %s", self._gridmap.path, error.strerror)
            raise GramError(
                Code.SITE_FAULT, "the site cannot read its grid-mapfile; tell its admin"
            ) from None
        if not mapped:
            raise _refusal(
                f'"{caller.identity}" is not in the site\'s grid-mapfile; ask its admin to add you'
            )
        if wanted is not None and wanted not in mapped:
            raise _refusal(
                f"you are not mapped to {quoted(wanted)} here; use {' or '.join(mapped)}"
            )
        if (wanted or mapped[0]) != self._account.name:
            raise _refusal(
                f"you are mapped to {wanted or mapped[0]}, but this personal site runs jobs only "
                f"as {self._account.name}; ask its admin to correct the grid-mapfile"
            )
        return self._account


def _refusal(message: str) -> GramError:
    return GramError(Code.NOT_AUTHORIZED, message)
