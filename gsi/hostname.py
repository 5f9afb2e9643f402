"""Is this the host that the user meant? The name counts as typed: DNS has no say."""

import ipaddress
import re

from cryptography import x509
from cryptography.x509.oid import NameOID

from gsi.errors import GsiError
from gsi.names import fields
from gsi.pem import extensions_of
from gsi.trust import Peer


def check_host(peer: Peer, host: str, subject: str | None = None) -> None:
    """Raise unless the peer is `host`, or else the `subject` (a name or `host@name`) if given."""
    if subject and subject.startswith("/"):
        if fields(subject) != fields(peer.identity):
            raise GsiError(
                f'{host} is "{peer.identity}", not "{subject}"; correct the subject in the contact'
            )
        return
    wanted = subject.rpartition("@")[2] if subject else host
    if not is_for_host(peer.end_entity, wanted):
        listed = ascii(", ".join(host_names(peer.end_entity)))[1:-1] or peer.identity
        raise GsiError(
            f"the host's certificate is for {listed}, not {wanted}; use such a name, "
            f'or end the contact with ":{peer.identity}" if you trust it'
        )


def is_for_host(certificate: x509.Certificate, host: str) -> bool:
    return any(_matches(name, host) for name in host_names(certificate))


def host_names(certificate: x509.Certificate) -> list[str]:
    """The alternative names and, only if none is a DNS name, the common name."""
    extensions = (extension.value for extension in extensions_of(certificate))
    others = [
        n for each in extensions if isinstance(each, x509.SubjectAlternativeName) for n in each
    ]
    common = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[-1:]
    names = [name.value for name in others if isinstance(name, x509.DNSName)]
    names = names or [str(name.value).rpartition("/")[2] for name in common]
    return names + [str(name.value) for name in others if isinstance(name, x509.IPAddress)]


def _matches(name: str, host: str) -> bool:
    try:
        return name == str(ipaddress.ip_address(host))
    except ValueError:
        pass
    name, host = name.lower().rstrip("."), host.lower().rstrip(".")
    if wild := re.fullmatch(r"([^.*]*)\*(\.[^.*]+\.[^*]+)", name):
        return bool(re.fullmatch(f"{re.escape(wild[1])}[^.]*{re.escape(wild[2])}", host))
    return name == host
