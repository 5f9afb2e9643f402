"""A user's long-term certificate and key, in the formats that CAs and browsers export."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import pkcs12

from gsi.credential import Credential, read_public, read_secret, usable_key
from gsi.errors import GsiError
from gsi.pem import ENCODING_HINT, normalize, read_chain


def locate(certificate: str | None, key: str | None) -> tuple[Path, Path]:
    """Return the certificate and key files: from the arguments, the environment or ~/.globus."""
    folder = Path.home() / ".globus"
    named = certificate or os.environ.get("X509_USER_CERT")
    if not named:
        bundle, pem_file = folder / "usercred.p12", folder / "usercert.pem"
        named = str(bundle if bundle.exists() and not pem_file.exists() else pem_file)
    data = normalize(_read(Path(named), read_public))
    if not data or (b"PRIVATE KEY-----" in data and not key):
        return Path(named), Path(key or named)
    return Path(named), Path(key or os.environ.get("X509_USER_KEY") or folder / "userkey.pem")


def load(certificate: Path, key: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    """Load a credential from PEM or PKCS#12. Ask for a pass phrase only if the key has one."""
    data = _read(key, read_secret) if certificate == key else None
    if data is not None and not normalize(data):
        credential = _from_bundle(data, key, ask_pass_phrase)
    else:
        credential = _from_pem(certificate, key, ask_pass_phrase)
    own, *others = credential.chain
    # Leave out the root. A peer either has it already, or must not accept it from here.
    return Credential(credential.key, (own, *(ca for ca in others if ca.issuer != ca.subject)))


def _from_pem(certificate: Path, key: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    public, secret = normalize(_read(certificate, read_public)), normalize(_read(key, read_secret))
    try:
        read_chain(public)
    except ValueError:
        raise GsiError(
            f"{certificate} is not a PEM certificate ({ENCODING_HINT}); name yours with -cert"
        ) from None
    if b"PRIVATE KEY-----" not in secret:
        raise GsiError(f"{key} is not a PEM key ({ENCODING_HINT}); name yours with -key")
    password = ask_pass_phrase() if b"ENCRYPTED" in secret else None
    try:
        return Credential.from_pem(
            public if key == certificate else public + b"\n" + secret, password
        )
    except ValueError:
        if password is None:
            raise GsiError(f"the key in {key} is damaged; restore it from a copy") from None
        raise GsiError(f"wrong pass phrase for {key}; try again") from None


def _from_bundle(data: bytes, path: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    if not data.startswith(b"\x30"):
        raise GsiError(
            f"{path} is neither PEM nor PKCS#12 ({ENCODING_HINT}); name your certificate with -cert"
        )
    try:
        bundle = _open_bundle(data, None) or _open_bundle(data, ask_pass_phrase())
    except UnsupportedAlgorithm:
        raise GsiError(f"{path} uses an unsupported cipher; convert it with openssl") from None
    if bundle is None:
        raise GsiError(f"wrong pass phrase for {path}, or the file is not PKCS#12; try again")
    if bundle.key is None or bundle.cert is None:
        raise GsiError(f"{path} lacks the key or its certificate; export it again with both")
    chain = tuple(entry.certificate for entry in (bundle.cert, *bundle.additional_certs))
    return Credential(usable_key(bundle.key), chain)


def _open_bundle(data: bytes, password: bytes | None) -> pkcs12.PKCS12KeyAndCertificates | None:
    # Browsers and Java write BER. The user cannot change that, so hide the warning about it.
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        return pkcs12.load_pkcs12(data, password or None)
    return None


def _read(path: Path, read: Callable[[Path], bytes]) -> bytes:
    try:
        return read(path)
    except OSError as error:
        raise GsiError(
            f"cannot read {path}: {error.strerror}; name your files with -cert and -key"
        ) from None
