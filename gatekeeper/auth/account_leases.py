"""The record of which identity holds which account of a pool.

It is a file beside the store, so that restoring an old backup cannot free an account. Only the
gatekeeper changes it while the site is served.
"""

import json
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gatekeeper.config.mapping import Targets
from gatekeeper.errors import SiteError
from gsi.files import write_durably
from gsi.names import Fields, fields

FILE_NAME = "leases.json"
FORMAT = 1


class AccountLease(NamedTuple):
    identity: str  # It is empty while the lease is being ended: nobody may use the account then.
    since: float


class AccountLeases:
    """The leases, by account. A change is on disk before it counts, and raises `OSError`."""

    def __init__(self, state_folder: Path) -> None:
        """Read the leases. Raises `SiteError`."""
        self._path = state_folder / FILE_NAME
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] != FORMAT:
                raise SiteError(f"{self._path} is from another version of gramway; upgrade gramway")
            self._use({name: AccountLease(**lease) for name, lease in stored["leases"].items()})
        except FileNotFoundError:
            self._use({})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise SiteError(f"cannot use {self._path}: {cause}; restore it") from None

    def accounts_of(self, identity: str, pool: str, targets: Targets) -> list[str]:
        """Return an identity's accounts in a pool, even one that a mapping has named since."""
        held = self._by_identity.get(fields(identity), [])
        return [account for account in held if targets.pool_by_name(account) == pool]

    def check_open_to(self, identity: str, account: str) -> None:
        """Raise `ValueError` if an account is leased to someone else, or is being emptied."""
        if account in self.all and account not in self._by_identity.get(fields(identity), []):
            raise ValueError("it is an account of a pool that someone else has leased")

    def grant(self, holders: Iterable[tuple[str, str]]) -> None:
        """Lease each account to its identity."""
        now = time.time()
        self._save(self.all | {account: AccountLease(who, now) for account, who in holders})

    def close(self, account: str) -> None:
        """Take an account from its holder, and let nobody else have it yet."""
        self.grant([(account, "")])

    def free(self, account: str) -> None:
        self._save({name: lease for name, lease in self.all.items() if name != account})

    def _save(self, leases: dict[str, AccountLease]) -> None:
        if leases != self.all:
            entries = {account: lease._asdict() for account, lease in sorted(leases.items())}
            write_durably(self._path, json.dumps({"format": FORMAT, "leases": entries}).encode())
            self._use(leases)

    def _use(self, leases: dict[str, AccountLease]) -> None:
        self.all = leases
        self._by_identity: defaultdict[Fields, list[str]] = defaultdict(list)
        for account, lease in sorted(leases.items()):
            if lease.identity:
                self._by_identity[fields(lease.identity)].append(account)
