"""Deciding who a chain of certificates belongs to.

OpenSSL builds the chain and checks signatures, dates, proxy names and path lengths. It knows
nothing of proxy policies or signing policies, and its CRL check either stops at the proxy or
demands a CRL of every CA, so those three are applied here.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import crypto

from gsi.credential import KEY_BITS, Chain, moment
from gsi.errors import GsiError, UntrustedCa
from gsi.files import FileCache, read_text
from gsi.names import one_line
from gsi.proxy import Kind, kind_of
from gsi.signing_policy import SigningPolicy

MAX_CHAIN_LENGTH = 20

_MOST_KNOWN, _LONGEST_KNOWN_BYTES = 256, 32 << 10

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


class _Link(NamedTuple):
    """A certificate that a CA has signed."""

    certificate: x509.Certificate
    ca: x509.Certificate
    stem: str  # of the CA's files
    subject: str
    issuer: str


class _Built(NamedTuple):
    peer: Peer
    links: list[_Link]
    starts: datetime
    ends: datetime


class TrustFolder:
    """`HASH.0`, `HASH.signing_policy` and `HASH.r0` files. Changes count at once."""

    def __init__(self, path: Path, max_chain_length: int = MAX_CHAIN_LENGTH) -> None:
        if os.pathsep in str(path):
            raise GsiError(f'OpenSSL cannot use {path} because of its ":"; rename the folder')
        self.path = path
        self._max_chain_length = max_chain_length
        self._policies = FileCache(lambda path: SigningPolicy.parse(read_text(path)))
        self._revocations = FileCache(_Revocations)
        self._authorities = FileCache(
            lambda path: x509.load_pem_x509_certificates(path.read_bytes())
        )
        self._known: dict[tuple[bytes, ...], _Built] = {}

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
            return self._verify(presented)
        except _MALFORMED:
            raise GsiError("a certificate is malformed; get a new one") from None

    def _verify(self, presented: Sequence[x509.Certificate | crypto.X509]) -> Peer:
        """Signatures are checked once. What may change is checked each time."""
        key = tuple(map(_der, presented))
        if not ((built := self._known.get(key)) and self._still_holds(built, key)):
            built = _judged(self._build_chain(list(map(_for_openssl, presented))))
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            if sum(map(len, key)) <= _LONGEST_KNOWN_BYTES:
                self._known[key] = built
        for link in built.links:
            self._check_signing_policy(link)
            self._check_revocation(link.stem, link.certificate, link.ca)
        return built.peer

    def _still_holds(self, built: _Built, presented: tuple[bytes, ...]) -> bool:
        """It is in date, and the folder still has the root and each CA that it had to supply."""
        supplied = [link for link in built.links[:-1] if _der(link.ca) not in presented]
        is_in_date = built.starts <= datetime.now(UTC) < built.ends
        return is_in_date and bool(built.links) and all(map(self._has, supplied + built.links[-1:]))

    def _has(self, link: _Link) -> bool:
        with suppress(OSError, *_MALFORMED):
            return self._authorities.get(self.path / f"{link.stem}.0") == [link.ca]
        return False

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

    def _check_signing_policy(self, link: _Link) -> None:
        path = self.path / f"{link.stem}.signing_policy"
        ca, subject = link.issuer, link.subject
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


def read_crl(path: Path) -> x509.CertificateRevocationList:
    data = path.read_bytes()
    load = x509.load_pem_x509_crl if b"-----BEGIN" in data else x509.load_der_x509_crl
    try:
        return load(data)
    except ValueError:
        raise ValueError("it is not a CRL") from None


class _Revocations:
    """One CRL. Some are megabytes long, so each is indexed and verified only once."""

    def __init__(self, path: Path) -> None:
        self._crl = read_crl(path)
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


def _judged(built: list[crypto.X509]) -> _Built:
    chain = tuple(_parsed(_der(certificate)) for certificate in built)
    kinds = _accepted_kinds(chain)
    if (Kind.FULL, Kind.LIMITED) in pairwise(kinds):
        raise GsiError("a limited proxy has signed a full one; run grid-proxy-init again")
    for certificate in chain[:-1]:
        _check_strength(certificate)
    owner = kinds.index(Kind.NOT_A_PROXY)
    links = [
        _Link(signed, ca, f"{as_built.subject_name_hash():08x}", *_names(signed))
        for (signed, ca), as_built in zip(pairwise(chain[owner:]), built[owner + 1 :], strict=True)
    ]
    peer = Peer(chain[:-1] or chain, chain[owner], _names(chain[owner])[0], Kind.LIMITED in kinds)
    starts = max(certificate.not_valid_before_utc for certificate in chain)
    return _Built(peer, links, starts, min(each.not_valid_after_utc for each in chain))


# A new proxy's chain is old but for its first certificate.
_parsed = lru_cache(maxsize=_MOST_KNOWN)(x509.load_der_x509_certificate)


@lru_cache(maxsize=_MOST_KNOWN)
def _names(certificate: x509.Certificate) -> tuple[str, str]:
    return one_line(certificate.subject), one_line(certificate.issuer)


def _der(certificate: x509.Certificate | crypto.X509) -> bytes:
    if isinstance(certificate, crypto.X509):
        return crypto.dump_certificate(crypto.FILETYPE_ASN1, certificate)
    return certificate.public_bytes(Encoding.DER)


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


@lru_cache(maxsize=_MOST_KNOWN)
def _check_strength(certificate: x509.Certificate) -> None:
    key = certificate.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < KEY_BITS:
        weakness = f"has a key of only {key.key_size} bits; get one with {KEY_BITS}"
    elif isinstance(certificate.signature_hash_algorithm, hashes.MD5 | hashes.SHA1):
        weakness = "is signed with MD5 or SHA-1; get one signed with SHA-256"
    else:
        return
    raise GsiError(f'the certificate "{one_line(certificate.subject)}" {weakness}')
