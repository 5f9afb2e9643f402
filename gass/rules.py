"""A site's settings for staging, and which servers they allow."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from gass.errors import TransferError
from gass.relay import is_relayed
from gram.locations import CACHE_SCHEME, DEFAULT_PORTS, FILE_SCHEME, Url
from rsl.errors import quoted

BUILT_IN_SCHEMES = (*DEFAULT_PORTS, FILE_SCHEME, CACHE_SCHEME)

# The metadata services of clouds, which give a machine's credentials to any local caller.
_METADATA = (
    *("169.254.0.0/16", "fe80::/10"),  # link-local addresses, which most clouds use
    "100.100.100.200",  # Alibaba
    "fd00:100::100:200",
    "fd00:ec2::/32",  # Amazon
    "168.63.129.16",  # Azure
    "metadata.google.internal",  # by name too, since a web proxy may be able to resolve it
    "fd20:ce::254",
    "fd00:a9fe:a9fe::1",  # Linode
    "192.0.0.192",  # Oracle
    "fd00:c1::a9fe:a9fe",
    "fd00:42::42",  # Scaleway
    "100.96.0.96",  # Volcengine
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")  # Each ends with the IPv4 address that it reaches.
_WITH_CERTIFICATES = ("https", "gsiftp")

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@dataclass(frozen=True, kw_only=True)
class StagingRules:
    """The `[staging]` settings, which etc/gramway.toml explains. Checks raise `TransferError`."""

    schemes: Sequence[str] | None = None
    hosts: Sequence[str] | None = None
    denied_hosts: Sequence[str] = _METADATA
    own_ports: Sequence[int] = ()
    guards_own_addresses: bool = False  # not a setting; `Settings.staging_for` sets it
    plugins: Mapping[str, str] = field(default_factory=dict)
    transfers_at_once: int = 4
    stall_seconds: float = 60
    retry_seconds: float = 120
    cache_megabytes: int = 2048

    def check_scheme(self, scheme: str) -> None:
        allowed = [*BUILT_IN_SCHEMES, *self.plugins] if self.schemes is None else self.schemes
        if scheme not in allowed:
            hint = f"use {', '.join(allowed)}" if allowed else "ask the site's admin"
            raise TransferError(f"{quoted(scheme)} URLs are not allowed at this site; {hint}")

    def check(self, url: Url, address: str | None = None) -> None:
        """Check a URL against all rules. With no `address`, skip the checks that need DNS."""
        if is_relayed(url):
            return
        self.check_scheme(url.scheme)
        self.check_host(url, address)
        if url.scheme not in _WITH_CERTIFICATES and self.is_for_owner_only(url, address):
            raise own_host_error(url)

    def check_host(self, url: Url, address: str | None = None) -> None:
        """Apply `hosts` and `denied_hosts`. `address` is "" if only a web proxy can find it."""
        configured = set(self.denied_hosts).difference(_METADATA)
        if address == "" and any(map(_is_network, configured)):
            raise TransferError(
                f"the site cannot look up {url.host}, and so cannot tell whether denied_hosts "
                "covers it; check the URL, or ask the site's admin"
            )
        name, ip = url.host.lower().rstrip("."), _address_in(address or url.host)
        may_be_listed = not ip and address is None and url.scheme in DEFAULT_PORTS
        is_listed = self.hosts is None or any(
            _matches(entry, name, ip) or (may_be_listed and _is_network(entry))
            for entry in self.hosts
        )
        if not is_listed or any(_matches(entry, name, ip) for entry in self.denied_hosts):
            host = url.host + (f" ({address})" if address and address != url.host else "")
            hint = f"use {', '.join(self.hosts)}" if not is_listed and self.hosts else ""
            raise TransferError(
                f"the site does not stage to or from {host}; {hint or 'ask its admin'}"
            )

    def is_for_owner_only(self, url: Url, address: str | None) -> bool:
        """True if a server at this address must have the identity of the job's owner.

        If the admin has set `hosts`, that setting alone decides on the site's own addresses.
        """
        is_guarded = (
            self.guards_own_addresses and self.hosts is None and url.scheme in DEFAULT_PORTS
        )
        return is_guarded and url.port not in self.own_ports and is_own(address or url.host)


def own_host_error(url: Url) -> TransferError:
    return TransferError(
        f"{url.host} is the site's own host, where it stages only with a server that has your "
        f"identity; name the file by its path, or ask the admin to add {url.port} to own_ports"
    )


def is_own(text: str) -> bool:
    """Return True if the text is one of this host's addresses."""
    if not (address := _address_in(text)):
        return False
    if address.is_loopback:
        return True
    import psutil  # It is slow to import, and commands that stage nothing do not need it.

    interfaces = psutil.net_if_addrs().values()
    return address in (_address_in(item.address) for items in interfaces for item in items)


def _matches(entry: str, name: str, address: _Address | None) -> bool:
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
    """Return the address that a connection to `text` would reach, or None for a host name."""
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    if address in _NAT64:
        address = ipaddress.ip_address(address.packed[-4:])
    if address.is_unspecified:
        return ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1")
    return address
