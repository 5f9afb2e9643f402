"""The check of a host's certificate against its name, as the user typed it and without DNS."""

import ipaddress
import re
from contextlib import suppress

from cryptography import x509
from cryptography.x509.oid import NameOID

from gsi.errors import GsiError
from gsi.names import fields
from gsi.pem import extensions_of
from gsi.trust import Peer


def check_host(
    peer: Peer, host: str, subject: str | None = None, *, takes_subject: bool = True
) -> None:
    """Raise `GsiError` unless the peer is `host`, or `subject` (a name or `host@name`) if given."""
    subject = subject if takes_subject else None
    if subject and subject.startswith("/"):
        if fields(subject) != fields(peer.identity):
            raise GsiError(
                f'{host} is "{peer.identity}", not "{subject}"; correct the subject in the contact'
            )
        return
    expected = subject.rpartition("@")[2] if subject else host
    if not is_for_host(peer.end_entity, expected):
        listed = ascii(", ".join(host_names(peer.end_entity)))[1:-1] or peer.identity
        hint = "use such a name"
        if takes_subject and peer.identity.startswith("/"):  # A public CA gives no such identity.
            hint += f', or end the contact with ":{peer.identity}" if you trust it'
        raise GsiError(f"the host's certificate is for {listed}, not {expected}; {hint}")


def is_for_host(certificate: x509.Certificate, host: str) -> bool:
    return any(_matches(name, host) for name in host_names(certificate))


def host_names(certificate: x509.Certificate) -> list[str]:
    """Return the alternative names, and also the common name if none of them is a DNS name."""
    values = (extension.value for extension in extensions_of(certificate))
    lists = (value for value in values if isinstance(value, x509.SubjectAlternativeName))
    alternatives = [name for names in lists for name in names]
    common = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[-1:]
    names = [name.value for name in alternatives if isinstance(name, x509.DNSName)]
    names = names or [str(name.value).rpartition("/")[2] for name in common]
    return names + [str(name.value) for name in alternatives if isinstance(name, x509.IPAddress)]


def _matches(name: str, host: str) -> bool:
    with suppress(ValueError):
        return name == str(ipaddress.ip_address(host))
    name, host = name.lower().rstrip("."), host.lower().rstrip(".")
    if wildcard := re.fullmatch(r"([^.*]*)\*(\.[^.*]+\.[^*]+)", name):
        return bool(re.fullmatch(f"{re.escape(wildcard[1])}[^.]*{re.escape(wildcard[2])}", host))
    return name == host
