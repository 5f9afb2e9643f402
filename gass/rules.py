"""A site's settings for staging, and which servers they allow."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gass.relay import is_relayed
from gass.storage import TransferError
from gram.locations import CACHE_SCHEME, FILE_SCHEME, USUAL_PORTS, Url
from rsl.errors import quoted

BUILT_IN_SCHEMES = (*USUAL_PORTS, FILE_SCHEME, CACHE_SCHEME)

# Where clouds hand a machine's own credentials to whoever asks.
_METADATA = ("169.254.0.0/16", "fe80::/10", "fd00:ec2::254")

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True, kw_only=True)
class Rules:
    """etc/gramway.toml says what each one means. The checks raise `TransferError`."""

    schemes: Sequence[str] | None = None
    hosts: Sequence[str] | None = None
    denied_hosts: Sequence[str] = _METADATA
    plugins: Mapping[str, str] = field(default_factory=dict)
    transfers_at_once: int = 4
    stall_seconds: float = 60
    retry_seconds: float = 120
    cache_megabytes: int = 2048

    def check_scheme(self, scheme: str) -> None:
        allowed = [*BUILT_IN_SCHEMES, *self.plugins] if self.schemes is None else self.schemes
        if scheme not in allowed:
            cure = f"use {', '.join(allowed)}" if allowed else "ask the site's admin"
            raise TransferError(f"{quoted(scheme)} URLs are not taken here; {cure}")

    def check(self, url: Url, address: str | None = None) -> None:
        """With no `address`, all that can be told without asking DNS."""
        if is_relayed(url):
            return
        self.check_scheme(url.scheme)
        name, found = url.host.lower().rstrip("."), _address_in(address or url.host)
        may_be_listed = not found and url.scheme in USUAL_PORTS
        is_listed = self.hosts is None or any(
            _fits(each, name, found) or (may_be_listed and _is_network(each)) for each in self.hosts
        )
        if not is_listed or any(_fits(each, name, found) for each in self.denied_hosts):
            host = url.host + (f" ({address})" if address not in (None, url.host) else "")
            cure = f"it allows {', '.join(self.hosts)}" if not is_listed and self.hosts else ""
            raise TransferError(
                f"the site does not stage to or from {host}; {cure or 'ask its admin'}"
            )


def _fits(entry: str, name: str, address: _Address | None) -> bool:
    if _is_network(entry):
        return address is not None and address in ipaddress.ip_network(entry)
    return fnmatchcase(name, entry)


def _is_network(entry: str) -> bool:
    try:
        ipaddress.ip_network(entry)
    except ValueError:
        return False
    return True


def _address_in(text: str) -> _Address | None:
    """Where a connection to it would end up."""
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_unspecified:
        return ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return address
