"""Delegation: the receiver makes a key and asks, and the giver signs a proxy onto that key."""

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

_OUR_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gramway")])


def make_request(key: PrivateKey) -> bytes:
    request = x509.CertificateSigningRequestBuilder(_OUR_NAME).sign(key, hashes.SHA256())
    return request.public_bytes(Encoding.DER)


def is_ours(request: bytes) -> bool:
    """Whether it comes from a gramway site: the only sign of one before a job is sent."""
    return _OUR_NAME.public_bytes() in request


def answer_request(request: bytes, giver: Credential, *, limited: bool) -> bytes:
    return chain_der((_answer(x509.load_der_x509_csr, request, giver, limited),))


def answer_pem(request: str, giver: Credential, *, limited: bool) -> x509.Certificate:
    return _answer(x509.load_pem_x509_csr, request.encode(), giver, limited)


def _answer(
    load: Callable[[bytes], x509.CertificateSigningRequest],
    request: bytes,
    giver: Credential,
    limited: bool,
) -> x509.Certificate:
    """Only the key is taken from the request."""
    try:
        public_key = load(request).public_key()
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        raise BrokenConnection("the peer's request for a proxy is malformed") from None
    return proxy.sign_proxy(
        giver, public_key, proxy.terms(proxy.LIMITED if limited else proxy.FULL)
    )


def chain_der(chain: Chain) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.DER) for certificate in chain)


def accept_answer(answer: bytes, key: PrivateKey, giver: Peer, trust: TrustFolder) -> Credential:
    """Check that the answer is a valid proxy of the giver on our key.

    At the gatekeeper the answer is one certificate; in a renewal its chain follows it.
    """
    buffer, ders = bytearray(answer), []
    try:
        while der := take_der(buffer):
            ders.append(der)
        certificates = list(pem.load_chain(ders))
    except (ValueError, BrokenConnection):
        raise GsiError("the delegated proxy is malformed; check your client") from None
    delegated = trust.verify(certificates + list(giver.chain) * (len(certificates) == 1))
    if delegated.identity != giver.identity or (giver.limited and not delegated.limited):
        raise GsiError("the delegated proxy is not made from the caller's; check your client")
    return Credential(key, delegated.chain)
