"""The issuers that a site trusts, and the table that maps callers to accounts and pools."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from gsi import tokens
from gsi.names import fields

LOGIN_SCOPES = ("openid", "offline_access", "wlcg.groups", *tokens.COMPUTE_SCOPES)

_CONDITIONS = ("issuer", "subject", "group", "scope", "fqan")
_CAPABILITIES = ("compute.", "storage.", "condor:/", "read:/", "write:/")  # the starts of scopes
_SCOPES_OF_RIGHTS = {*tokens.COMPUTE_SCOPES, "condor:/READ", "condor:/WRITE"}


@dataclass(frozen=True, kw_only=True)
class Issuer:
    """An `[issuers.NAME]` section, whose settings etc/gramway.toml explains."""

    name: str
    url: str
    audience: tuple[str, ...]
    accept_wildcard: bool = True
    client_id: str = ""
    scopes: tuple[str, ...] = LOGIN_SCOPES
    groups_claim: str = ""
    keys_file: Path | None = None
    ca_file: Path | None = None


@dataclass(frozen=True)
class Caller:
    """An identity, with what its token or its proxy has proved about it."""

    identity: str
    groups: tuple[str, ...] = ()
    scopes: tuple[str, ...] = ()
    fqans: tuple[str, ...] = ()
    is_from_grid: bool = False  # Its token is a WLCG token or a SciToken.
    voms_error: str = ""  # why some attributes of its proxy do not count

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        lists = {name: tuple(values[name]) for name in ("groups", "scopes", "fqans")}
        return cls(**{**values, **lists})

    @property
    def has_capability(self) -> bool:
        return has_capability(self.scopes)

    def for_existing_job(self) -> Self:
        """Return the caller with every scope that gives a right.

        A token that may only read must still match an entry that asks for `compute.create`.
        """
        if not self.has_capability:
            return self
        return replace(self, scopes=tuple(sorted({*self.scopes, *_SCOPES_OF_RIGHTS})))


@dataclass(frozen=True, kw_only=True)
class MapEntry:
    """A `[[map]]` entry. It matches a caller who meets every condition that is not empty."""

    issuer: Issuer | None = None  # Without one, the entry is for certificates.
    subject: str = ""
    group: str = ""
    scope: str = ""
    fqan: str = ""
    account: str = ""
    pool: str = ""

    def mismatch(self, caller: Caller) -> str:
        """Return why the entry does not match a caller, or "" if it does."""
        issuer = self.issuer
        if not caller.identity.startswith(f"{issuer.url}," if issuer else "/"):
            return f"it is for tokens of {issuer.name}" if issuer else "it is for certificates"
        identity = tokens.identity_of(issuer.url, self.subject) if issuer else self.subject
        if self.subject and fields(identity) != fields(caller.identity):
            return "it is for another subject"
        held = {"group": caller.groups, "scope": caller.scopes, "fqan": caller.fqans}
        for name, values in held.items():
            if (wanted := getattr(self, name)) and wanted not in values:
                return f"the caller lacks the {name} {wanted}"
        # A VO may give its compute scopes to few members, but it tells every member their groups.
        is_only_member = caller.is_from_grid and not caller.has_capability
        if is_only_member and not (self.subject or self.group or self.scope):
            return "it names only the issuer, and the token has no compute scope"
        return ""

    def covers(self, other: "MapEntry") -> bool:
        """True if each of this entry's conditions is one of the other entry's too."""
        conditions = (getattr(self, name) in ("", getattr(other, name)) for name in _CONDITIONS)
        return all(conditions)

    @property
    def target(self) -> str:
        """The account, or else the pool in the form of a grid-mapfile, such as `.cms`."""
        return self.account or f".{self.pool}"

    def __str__(self) -> str:
        values = {**vars(self), "issuer": self.issuer and self.issuer.name}
        return ", ".join(f"{name} {values[name]}" for name in _CONDITIONS if values[name])


def has_capability(scopes: Iterable[str]) -> bool:
    """True if any scope grants access to computing or to storage."""
    return any(scope.startswith(_CAPABILITIES) for scope in scopes)


@dataclass(frozen=True)
class Targets:
    """All the accounts and the pools that a site's grid-mapfile and table name."""

    accounts: frozenset[str]
    pools: frozenset[str]

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        """Sort names as a grid-mapfile writes them, where a pool has a dot before it."""
        names = frozenset(names)
        pools = {name for name in names if name.startswith(".")}
        return cls(names - pools, frozenset(pool[1:] for pool in pools if pool[1:]))

    def pool_of(self, account: str) -> str:
        """Return the pool that has an account, or "". One that is mapped by name is in none."""
        return "" if account in self.accounts else self.pool_by_name(account)

    def pool_by_name(self, account: str) -> str:
        """Return the pool whose accounts have names like this one's, or "".

        With the pools `na` and `na62`, the account na62001 belongs to the second.
        """
        pools = (pool for pool in self.pools if account.startswith(pool))
        fitting = (pool for pool in pools if re.fullmatch("[0-9]{2,}", account.removeprefix(pool)))
        return max(fitting, key=len, default="")
