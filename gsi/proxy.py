"""RFC 3820 proxy certificates: their kinds, and the signing of new ones."""

import enum
import secrets
from collections.abc import Container
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import NameOID

from gsi.credential import KEY_BITS, Chain, Credential, new_key
from gsi.errors import GsiError
from gsi.pem import extensions_of, read_chain

PROXY_CERT_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
DRAFT_PROXY_CERT_INFO = x509.ObjectIdentifier("1.3.6.1.4.1.3536.1.222")

FULL = x509.ObjectIdentifier("1.3.6.1.5.5.7.21.1")
INDEPENDENT = x509.ObjectIdentifier("1.3.6.1.5.5.7.21.2")
_VOMS = x509.ObjectIdentifier("1.3.6.1.4.1.8005.100.100.5")
LIMITED = x509.ObjectIdentifier("1.3.6.1.4.1.3536.1.1.1.9")

CLOCK_SKEW = timedelta(minutes=5)

# The uses of a key. RFC 3820 forbids non-repudiation and signing as a CA to a proxy.
_PROXY_USES = ("digital_signature", "key_encipherment", "data_encipherment", "key_agreement")
_OTHER_USES = ("content_commitment", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only")


class ProxyKind(enum.Enum):
    """The kinds of certificate. The values are the texts that `grid-proxy-info -type` prints."""

    NOT_A_PROXY = "end entity credential"
    FULL = "RFC 3820 compliant impersonation proxy"
    LIMITED = "RFC 3820 compliant limited proxy"
    INDEPENDENT = "RFC 3820 compliant independent proxy"
    RESTRICTED = "RFC 3820 compliant restricted proxy"
    DRAFT = "Proxy draft (pre-RFC) compliant proxy"
    LEGACY = "legacy globus proxy"


_KINDS = {FULL: ProxyKind.FULL, LIMITED: ProxyKind.LIMITED, INDEPENDENT: ProxyKind.INDEPENDENT}


@asn1.sequence
class ProxyPolicy:
    language: x509.ObjectIdentifier
    text: bytes | None


@asn1.sequence
class ProxyCertInfo:
    """The proxyCertInfo extension."""

    path_length: int | None
    policy: ProxyPolicy


def cert_info(
    language: x509.ObjectIdentifier = FULL,
    *,
    path_length: int | None = None,
    text: bytes | None = None,
) -> ProxyCertInfo:
    return ProxyCertInfo(path_length=path_length, policy=ProxyPolicy(language=language, text=text))


def cert_info_of(certificate: x509.Certificate) -> ProxyCertInfo | None:
    for extension in extensions_of(certificate):
        if extension.oid == PROXY_CERT_INFO:
            return asn1.decode_der(ProxyCertInfo, extension.value.public_bytes())
    return None


@lru_cache(maxsize=256)
def kind_of(certificate: x509.Certificate) -> ProxyKind:
    if info := cert_info_of(certificate):
        return _KINDS.get(info.policy.language, ProxyKind.RESTRICTED)
    if any(extension.oid == DRAFT_PROXY_CERT_INFO for extension in extensions_of(certificate)):
        return ProxyKind.DRAFT
    subject = list(certificate.subject)
    if subject[:-1] == list(certificate.issuer) and subject[-1].value in ("proxy", "limited proxy"):
        return ProxyKind.LEGACY
    return ProxyKind.NOT_A_PROXY


def is_proxy_file(data: bytes) -> bool:
    """Return True if a file's first certificate is a proxy, of any kind and age."""
    try:
        return kind_of(read_chain(data)[0]) is not ProxyKind.NOT_A_PROXY
    except (ValueError, GsiError):
        return False


def identity_of(chain: Chain) -> x509.Name:
    """Return the identity of a chain. An independent or restricted proxy is its own identity."""
    for certificate in chain:
        if kind_of(certificate) in (
            ProxyKind.NOT_A_PROXY,
            ProxyKind.INDEPENDENT,
            ProxyKind.RESTRICTED,
        ):
            return certificate.subject
    return chain[-1].issuer


@lru_cache(maxsize=256)  # A command that follows many jobs asks after each event.
def voms_extension(chain: Chain) -> bytes | None:
    """Return the VOMS attributes of the newest proxy that has any, as DER for `gsi.voms`."""
    extensions = (item for link in chain for item in extensions_of(link))
    return next((item.value.public_bytes() for item in extensions if item.oid == _VOMS), None)


def is_limited(chain: Chain) -> bool:
    return any(kind_of(certificate) is ProxyKind.LIMITED for certificate in chain)


def remaining_path_length(chain: Chain) -> int | None:
    """Return how many more levels of proxies the chain allows, or None if there is no limit."""
    allowed = [
        info.path_length - below
        for below, info in enumerate(map(cert_info_of, chain))
        if info and info.path_length is not None
    ]
    return min(allowed, default=None)


def sign_proxy(
    issuer: Credential,
    public_key: CertificatePublicKeyTypes,
    info: ProxyCertInfo,
    lifetime: timedelta | None = None,
) -> x509.Certificate:
    """Sign a proxy of `issuer`. The proxy never lasts longer or has more rights than `issuer`."""
    if remaining_path_length(issuer.chain) == 0:
        raise GsiError(
            "your proxy's path length forbids making another from it; "
            "run grid-proxy-init without -path-length"
        )
    if info.policy.language == FULL and is_limited(issuer.chain):
        info = cert_info(LIMITED, path_length=info.path_length)
    now = datetime.now(UTC)
    serial = secrets.randbits(31) + 1
    number = x509.RelativeDistinguishedName([x509.NameAttribute(NameOID.COMMON_NAME, str(serial))])
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject,
        subject_name=x509.Name([*issuer.certificate.subject.rdns, number]),
        public_key=public_key,
        serial_number=serial,
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + lifetime
        if lifetime is not None and lifetime < issuer.expires - now
        else issuer.expires,
    ).add_extension(x509.UnrecognizedExtension(PROXY_CERT_INFO, asn1.encode_der(info)), True)
    # JGlobus rejects a proxy that lacks the usages of its issuer.
    for extension in extensions_of(issuer.certificate):
        if isinstance(extension.value, x509.KeyUsage):
            uses = [use for use in _PROXY_USES if getattr(extension.value, use)]
            builder = builder.add_extension(key_usage(uses), extension.critical)
        elif isinstance(extension.value, x509.ExtendedKeyUsage):
            builder = builder.add_extension(extension.value, extension.critical)
    return builder.sign(issuer.key, hashes.SHA256())


def key_usage(allowed: Container[str]) -> x509.KeyUsage:
    """Return the extension that allows only the named uses of a key."""
    return x509.KeyUsage(**{use: use in allowed for use in (*_PROXY_USES, *_OTHER_USES)})


def make_proxy(
    issuer: Credential,
    lifetime: timedelta = timedelta(hours=12),
    info: ProxyCertInfo | None = None,
    bits: int = KEY_BITS,
) -> Credential:
    key = new_key(bits)
    certificate = sign_proxy(issuer, key.public_key(), info or cert_info(), lifetime)
    return Credential(key, (certificate, *issuer.chain))
