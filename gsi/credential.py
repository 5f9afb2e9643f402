"""A private key with its certificates, and the files in which grid users keep them."""

import os
import stat
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from gsi import pem
from gsi.errors import GsiError
from gsi.files import write_private

PrivateKey = rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey
PublicKey = rsa.RSAPublicKey | ec.EllipticCurvePublicKey
Chain = tuple[x509.Certificate, ...]

KEY_BITS = 2048
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True, eq=False)
class Credential:
    """A key and its chain, which starts with the key's own certificate and leads to the CA."""

    key: PrivateKey
    chain: Chain

    def __post_init__(self) -> None:
        if self.key.public_key() != self.certificate.public_key():
            raise GsiError("the key does not belong to the certificate; use a matching pair")

    @property
    def certificate(self) -> x509.Certificate:
        return self.chain[0]

    @property
    def expires(self) -> datetime:
        return min(certificate.not_valid_after_utc for certificate in self.chain)

    @property
    def seconds_left(self) -> float:
        return (self.expires - datetime.now(UTC)).total_seconds()

    @classmethod
    def from_pem(cls, data: bytes, password: bytes | None = None) -> Self:
        """Read certificates and a key, in any order. Raise `ValueError` for other data."""
        try:
            # Validation takes 45 ms. It guards against hostile keys, but this is the user's own.
            key = serialization.load_pem_private_key(
                pem.normalize(data), password, unsafe_skip_rsa_key_validation=True
            )
        except (TypeError, UnsupportedAlgorithm) as error:
            raise ValueError(str(error)) from None
        return cls(usable_key(key), pem.read_chain(data))

    def to_pem(self) -> bytes:
        """Return PEM in the order of a proxy file: certificate, key, the rest of the chain."""
        first, *rest = map(certificate_pem, self.chain)
        return b"".join([first, key_pem(self.key), *rest])

    def save(self, path: Path) -> None:
        write_private(path, self.to_pem())


def new_key(bits: int = KEY_BITS) -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, bits)


def usable_key(key: object) -> PrivateKey:
    if not isinstance(key, PrivateKey):
        raise GsiError("the key is neither RSA nor elliptic-curve; get an RSA certificate")
    return key


def certificate_pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def key_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


def format_utc(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M} UTC"


def default_proxy_path() -> Path:
    return Path(os.environ.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.getuid()}")


def read_public(path: Path) -> bytes:
    """Read a file that holds no secret, such as a certificate."""
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)


def read_secret(path: Path, *, is_proxy: bool = False) -> bytes:
    """Read a file with a private key. Refuse it if another user could have read or written it.

    Root may read another account's long-term key, such as a service's, but never its proxy.
    """
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() and os.geteuid() != 0:
            raise GsiError(f"{path} belongs to another account; use a file of your own")
        if status.st_uid != os.geteuid() and is_proxy:
            raise GsiError(
                f"the proxy {path} belongs to another account (uid {status.st_uid}), so root will "
                "not use it; run the command as that account, without sudo, or set "
                "X509_USER_PROXY to a proxy that root owns"
            )
        data = file.read(MAX_FILE_BYTES)
    # A file with only a certificate was named by mistake, and its mode does not matter.
    is_public = b"BEGIN CERTIFICATE" in data and b"PRIVATE KEY" not in data
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO) and not is_public:
        mode = stat.S_IMODE(status.st_mode)
        raise GsiError(f"{path} is accessible to other users (mode {mode:o}); run chmod 600 {path}")
    return data


def read_proxy(path: Path) -> Credential:
    """Return the proxy in a file, even if it has expired."""
    try:
        return Credential.from_pem(read_secret(path, is_proxy=True))
    except FileNotFoundError:
        raise GsiError(
            f"no proxy found at {path}; run grid-proxy-init, or set X509_USER_PROXY"
        ) from None
    except OSError as error:
        raise GsiError(
            f"cannot read the proxy {path}: {error.strerror}; check X509_USER_PROXY"
        ) from None
    except ValueError:
        raise GsiError(
            f"{path} does not contain a proxy and its key ({pem.ENCODING_HINT}); "
            "run grid-proxy-init to make one"
        ) from None


def current_proxy() -> Credential:
    """Return the user's proxy. Raise `GsiError` if it is missing or has expired."""
    path = default_proxy_path()
    proxy = read_proxy(path)
    if proxy.seconds_left <= 0:
        raise GsiError(
            f"the proxy {path} expired at {format_utc(proxy.expires)}; "
            "run grid-proxy-init to make a new one"
        )
    return proxy
