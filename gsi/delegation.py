"""Delegation: the receiver makes a key and sends a request, and the delegator signs a proxy."""

from collections.abc import Callable

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from gsi import pem, proxy
from gsi.credential import Chain, Credential, PrivateKey
from gsi.errors import BrokenConnection, GsiError
from gsi.framing import take_der
from gsi.trust import Peer, TrustFolder

DELEGATE, NO_DELEGATION = b"D", b"0"

_GRAMWAY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gramway")])


def make_request(key: PrivateKey) -> bytes:
    request = x509.CertificateSigningRequestBuilder(_GRAMWAY_NAME).sign(key, hashes.SHA256())
    return request.public_bytes(Encoding.DER)


def is_from_gramway(request: bytes) -> bool:
    """True if a gramway site made the request. Nothing else shows that before a job is sent."""
    return _GRAMWAY_NAME.public_bytes() in request


def sign_der_request(request: bytes, delegator: Credential, *, limited: bool) -> bytes:
    return chain_der((_sign_request(x509.load_der_x509_csr, request, delegator, limited),))


def sign_pem_request(request: str, delegator: Credential, *, limited: bool) -> x509.Certificate:
    return _sign_request(x509.load_pem_x509_csr, request.encode(), delegator, limited)


def _sign_request(
    load: Callable[[bytes], x509.CertificateSigningRequest],
    request: bytes,
    delegator: Credential,
    limited: bool,
) -> x509.Certificate:
    """Sign a proxy for the key in a request. The rest of the request is ignored."""
    try:
        public_key = load(request).public_key()
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        raise BrokenConnection("the peer's request for a proxy is malformed") from None
    return proxy.sign_proxy(
        delegator, public_key, proxy.cert_info(proxy.LIMITED if limited else proxy.FULL)
    )


def chain_der(chain: Chain) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.DER) for certificate in chain)


def accept_proxy(reply: bytes, key: PrivateKey, delegator: Peer, trust: TrustFolder) -> Credential:
    """Return the delegated credential, if the reply is a valid proxy of `delegator` for `key`.

    In a submission the reply is one certificate. In a renewal, its chain follows it.
    """
    buffer, ders = bytearray(reply), []
    try:
        while der := take_der(buffer):
            ders.append(der)
        certificates = list(pem.load_chain(ders))
    except (ValueError, BrokenConnection):
        raise GsiError("the delegated proxy is malformed; check your client") from None
    issuers = delegator.chain if len(certificates) == 1 else ()
    delegated = trust.verify([*certificates, *issuers])
    if delegated.identity != delegator.identity or (delegator.limited and not delegated.limited):
        raise GsiError("the delegated proxy is not made from the caller's proxy; check your client")
    return Credential(key, delegated.chain)
