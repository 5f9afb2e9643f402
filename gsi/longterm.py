"""A user's own certificate and key, in the forms in which CAs and browsers hand them out."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import pkcs12

from gsi.credential import MAX_FILE_BYTES, Credential, read_secret, usable_key
from gsi.errors import GsiError
from gsi.pem import read_chain, tidy


def locate(certificate: str | None, key: str | None) -> tuple[Path, Path]:
    """The files to use: those named, those of the environment, or those in ~/.globus."""
    usual = Path.home() / ".globus"
    if not (named := certificate or os.environ.get("X509_USER_CERT")):
        has_only_bundle = (usual / "usercred.p12").exists() and not (
            usual / "usercert.pem"
        ).exists()
        named = str(usual / ("usercred.p12" if has_only_bundle else "usercert.pem"))
    data = tidy(_read(Path(named), _read_public))
    if not data or (b"PRIVATE KEY-----" in data and not key):
        return Path(named), Path(key or named)
    return Path(named), Path(key or os.environ.get("X509_USER_KEY") or usual / "userkey.pem")


def load(certificate: Path, key: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    """The pass phrase is asked for only if there is one."""
    if certificate == key and not tidy(data := _read(key, read_secret)):
        credential = _from_bundle(data, key, ask_pass_phrase)
    else:
        credential = _from_pem(certificate, key, ask_pass_phrase)
    own, *others = credential.chain
    # Peers have the root, or must not take ours.
    return Credential(credential.key, (own, *(c for c in others if c.issuer != c.subject)))


def _from_pem(certificate: Path, key: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    public, secret = tidy(_read(certificate, _read_public)), tidy(_read(key, read_secret))
    try:
        read_chain(public)
    except ValueError:
        raise GsiError(f"{certificate} is not a PEM certificate; name yours with -cert") from None
    if b"PRIVATE KEY-----" not in secret:
        raise GsiError(f"{key} is not a PEM key; name yours with -key")
    password = ask_pass_phrase() if b"ENCRYPTED" in secret else None
    try:
        return Credential.from_pem(
            public if key == certificate else public + b"\n" + secret, password
        )
    except ValueError:
        if password is None:
            raise GsiError(f"the key in {key} is damaged; restore it from a copy") from None
        raise GsiError(f"that is not the pass phrase of {key}; try again") from None


def _from_bundle(data: bytes, path: Path, ask_pass_phrase: Callable[[], bytes]) -> Credential:
    if not data.startswith(b"\x30"):
        raise GsiError(f"{path} is neither PEM nor PKCS#12; name your certificate with -cert")
    try:
        bundle = _open_bundle(data, None) or _open_bundle(data, ask_pass_phrase())
    except UnsupportedAlgorithm:
        raise GsiError(f"{path} uses a cipher that we lack; convert it with openssl") from None
    if bundle is None:
        raise GsiError(f"that is not the pass phrase of {path}, or it is not PKCS#12; try again")
    if bundle.key is None or bundle.cert is None:
        raise GsiError(f"{path} lacks the key or its certificate; export it again with both")
    chain = tuple(each.certificate for each in (bundle.cert, *bundle.additional_certs))
    return Credential(usable_key(bundle.key), chain)


def _open_bundle(data: bytes, password: bytes | None) -> pkcs12.PKCS12KeyAndCertificates | None:
    # Browsers and Java write BER, about which the user can do nothing.
    with warnings.catch_warnings(action="ignore"):
        try:
            return pkcs12.load_pkcs12(data, password or None)
        except ValueError:
            return None


def _read_public(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_FILE_BYTES)


def _read(path: Path, read: Callable[[Path], bytes]) -> bytes:
    try:
        return read(path)
    except OSError as error:
        raise GsiError(
            f"cannot read {path}: {error.strerror}; name your files with -cert and -key"
        ) from None
