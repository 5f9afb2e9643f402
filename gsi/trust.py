"""Deciding who a chain of certificates belongs to.

OpenSSL builds the chain and checks signatures, dates, proxy names and path lengths. It knows
nothing of proxy policies or signing policies, and its CRL check either stops at the proxy or
demands a CRL of every CA, so those three are applied here.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, pairwise
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from OpenSSL import crypto

from gsi.credential import KEY_BITS, Chain, moment
from gsi.errors import GsiError, UntrustedCa
from gsi.files import FileCache, read_text
from gsi.names import one_line
from gsi.proxy import Kind, kind_of
from gsi.signing_policy import SigningPolicy

MAX_CHAIN_LENGTH = 20

_REFUSED_KINDS = {
    Kind.LEGACY: "legacy proxies are not accepted; run grid-proxy-init without -old",
    Kind.DRAFT: "pre-RFC proxies are not accepted; run grid-proxy-init without -draft",
    Kind.INDEPENDENT: "an independent proxy does not stand for its owner; "
    "run grid-proxy-init without -independent",
    Kind.RESTRICTED: "the proxy carries a policy that cannot be enforced here; "
    "run grid-proxy-init without -policy",
}

# OpenSSL's X509_V_ERR numbers.
_NOT_YET_VALID, _EXPIRED = 9, 10
_NO_TRUSTED_ISSUER = (2, 18, 19, 20, 21)

_MALFORMED = (
    ValueError,
    KeyError,  # cryptography raises these two for odd strings in a name
    TypeError,
    crypto.Error,
    UnsupportedAlgorithm,
    x509.DuplicateExtension,
    x509.InvalidVersion,
    x509.UnsupportedGeneralNameType,
)


@dataclass(frozen=True)
class Peer:
    """A verified chain, without its root."""

    chain: Chain
    end_entity: x509.Certificate
    identity: str
    limited: bool


class TrustFolder:
    """`HASH.0`, `HASH.signing_policy` and `HASH.r0` files. Changes count at once."""

    def __init__(self, path: Path, max_chain_length: int = MAX_CHAIN_LENGTH) -> None:
        if os.pathsep in str(path):
            raise GsiError(f'OpenSSL cannot use {path} because of its ":"; rename the folder')
        self.path = path
        self._max_chain_length = max_chain_length
        self._policies = FileCache(lambda path: SigningPolicy.parse(read_text(path)))
        self._revocations = FileCache(_Revocations)

    @classmethod
    def default(cls) -> Self:
        if named := os.environ.get("X509_CERT_DIR"):
            if not os.path.isdir(named):
                raise GsiError(f"X509_CERT_DIR names {named}, which is not a folder; correct it")
            return cls(Path(named))
        usual = [os.path.expanduser("~/.globus/certificates"), "/etc/grid-security/certificates"]
        for path in filter(os.path.isdir, usual):
            return cls(Path(path))
        raise GsiError(
            f"there are no trusted CAs in {' or '.join(usual)}; set X509_CERT_DIR to their folder"
        )

    def verify(self, presented: Sequence[x509.Certificate | crypto.X509]) -> Peer:
        """Return who the chain belongs to, or raise `GsiError`."""
        if not presented:
            raise GsiError("no certificate was presented; run grid-proxy-init")
        if len(presented) > self._max_chain_length:
            raise GsiError(
                f"the chain has more than {self._max_chain_length} certificates; "
                "run grid-proxy-init on your own certificate"
            )
        try:
            return self._verify([_for_openssl(certificate) for certificate in presented])
        except _MALFORMED:
            raise GsiError("a certificate is malformed; get a new one") from None

    def _verify(self, presented: list[crypto.X509]) -> Peer:
        built = self._build_chain(presented)
        chain = tuple(certificate.to_cryptography() for certificate in built)
        kinds = _accepted_kinds(chain)
        if (Kind.FULL, Kind.LIMITED) in pairwise(kinds):
            raise GsiError("a limited proxy has signed a full one; run grid-proxy-init again")
        for certificate in chain[:-1]:
            _check_strength(certificate)
        owner = kinds.index(Kind.NOT_A_PROXY)
        for index in range(owner, len(chain) - 1):
            stem = f"{built[index + 1].subject_name_hash():08x}"
            self._check_signing_policy(stem, chain[index])
            self._check_revocation(stem, chain[index], chain[index + 1])
        identity = one_line(chain[owner].subject)
        return Peer(chain[:-1] or chain, chain[owner], identity, Kind.LIMITED in kinds)

    def _build_chain(self, presented: list[crypto.X509]) -> list[crypto.X509]:
        store = crypto.X509Store()  # a kept one would never forget a CA that was removed
        store.load_locations(None, self.path)
        store.set_flags(crypto.X509StoreFlags.ALLOW_PROXY_CERTS)
        try:
            return crypto.X509StoreContext(store, presented[0], presented[1:]).get_verified_chain()
        except crypto.X509StoreContextError as error:
            # To OpenSSL an old kind of proxy is merely a bad signature, which helps nobody.
            _accepted_kinds(tuple(certificate.to_cryptography() for certificate in presented))
            raise self._explain(error) from None

    def _explain(self, error: crypto.X509StoreContextError) -> GsiError:
        code, _depth, text = error.errors
        certificate = error.certificate.to_cryptography()
        name = one_line(certificate.subject)
        if code in _NO_TRUSTED_ISSUER:
            return UntrustedCa(one_line(certificate.issuer), self.path)
        if code == _EXPIRED:
            when = moment(certificate.not_valid_after_utc)
            return GsiError(f'the certificate "{name}" expired at {when}; it must be renewed')
        if code == _NOT_YET_VALID:
            when = moment(certificate.not_valid_before_utc)
            return GsiError(f'the certificate "{name}" is not valid until {when}; check the clocks')
        return GsiError(f'the certificate "{name}" is not valid ({text}); get a new one')

    def _check_signing_policy(self, stem: str, certificate: x509.Certificate) -> None:
        path = self.path / f"{stem}.signing_policy"
        ca, subject = one_line(certificate.issuer), one_line(certificate.subject)
        try:
            policy = self._policies.get(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise GsiError(
                f'the signing policy {path.name} of "{ca}" is unusable ({cause}); '
                "install the one that the CA publishes"
            ) from None
        if not policy.allows(ca, subject):
            raise GsiError(
                f'the signing policy {path.name} does not let "{ca}" certify "{subject}"; '
                "get a certificate from a CA that may"
            )

    def _check_revocation(
        self, stem: str, certificate: x509.Certificate, ca: x509.Certificate
    ) -> None:
        for number in count():
            path = self.path / f"{stem}.r{number}"
            try:
                self._revocations.get(path).check(certificate, ca)
            except FileNotFoundError:
                return
            except (OSError, ValueError) as error:
                raise GsiError(
                    f'the revocation list {path.name} of "{one_line(ca.subject)}" is unusable '
                    f"({error}); fetch a new one"
                ) from None


class _Revocations:
    """One CRL. Some are megabytes long, so each is indexed and verified only once."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        load = x509.load_pem_x509_crl if b"-----BEGIN" in data else x509.load_der_x509_crl
        try:
            self._crl = load(data)
        except ValueError:
            raise ValueError("it is not a CRL") from None
        self._serials = {entry.serial_number for entry in self._crl}
        self._signer: x509.Certificate | None = None

    def check(self, certificate: x509.Certificate, ca: x509.Certificate) -> None:
        if self._crl.issuer != ca.subject:
            return  # another CA with the same hash
        if self._signer != ca and not self._crl.is_signature_valid(ca.public_key()):  # type: ignore[arg-type]
            raise ValueError("the CA did not sign it")
        self._signer = ca
        if certificate.serial_number in self._serials:
            name = one_line(certificate.subject)
            raise GsiError(f'the certificate "{name}" has been revoked; get a new one from its CA')
        if (due := self._crl.next_update_utc) and due < datetime.now(UTC):
            raise ValueError(f"it ran out at {moment(due)}")


def _for_openssl(certificate: x509.Certificate | crypto.X509) -> crypto.X509:
    if isinstance(certificate, crypto.X509):
        return certificate
    return crypto.X509.from_cryptography(certificate)


def _accepted_kinds(chain: Chain) -> list[Kind]:
    kinds = [kind_of(certificate) for certificate in chain]
    for kind in kinds:
        if kind in _REFUSED_KINDS:
            raise GsiError(_REFUSED_KINDS[kind])
    return kinds


def _check_strength(certificate: x509.Certificate) -> None:
    key = certificate.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < KEY_BITS:
        weakness = f"has a key of only {key.key_size} bits; get one with {KEY_BITS}"
    elif isinstance(certificate.signature_hash_algorithm, hashes.MD5 | hashes.SHA1):
        weakness = "is signed with MD5 or SHA-1; get one signed with SHA-256"
    else:
        return
    raise GsiError(f'the certificate "{one_line(certificate.subject)}" {weakness}')
