"""Certificate requests, with which a CA certifies a user without seeing the private key."""

from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.x509.oid import NameOID

from gsi import pem
from gsi.credential import KEY_BITS, new_key, read_public
from gsi.errors import GsiError

_HINT = "have the user make one with gramway request-certificate"


def new_key_and_request(pass_phrase: bytes | None) -> tuple[bytes, bytes]:
    """Return a new key and a request for it, both in PEM."""
    key = new_key()
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gramway user")])
    request = x509.CertificateSigningRequestBuilder(name).sign(key, hashes.SHA256())
    encryption = (
        serialization.BestAvailableEncryption(pass_phrase)
        if pass_phrase
        else serialization.NoEncryption()
    )
    encoding = serialization.Encoding.PEM
    secret = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, encryption)
    return secret, request.public_bytes(encoding)


def requested_key(path: Path) -> rsa.RSAPublicKey:
    """Return the public key of a request in PEM or DER. The rest of the request is ignored."""
    data = read_public(path)
    try:
        text = pem.normalize(data)
        request = x509.load_pem_x509_csr(text) if text else x509.load_der_x509_csr(data)
        key, is_signed = request.public_key(), request.is_signature_valid
    except (ValueError, x509.InvalidVersion, UnsupportedAlgorithm):
        raise GsiError(
            f"{path} is not a certificate request ({pem.ENCODING_HINT}); {_HINT}"
        ) from None
    if text.count(b"REQUEST-----\n") > 2:
        raise GsiError(f"{path} holds several requests; give a file with only this user's request")
    if not isinstance(key, rsa.RSAPublicKey) or key.key_size < KEY_BITS:
        raise GsiError(f"the key in {path} is not an RSA key of {KEY_BITS} bits or more; {_HINT}")
    if not is_signed:
        raise GsiError(f"the signature of {path} is wrong, or uses MD5 or SHA-1; {_HINT}")
    return key
