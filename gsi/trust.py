"""The verification of a certificate chain, which gives the identity of its owner.

OpenSSL builds the chain and checks signatures, dates, proxy names and path lengths. This module
checks proxy policies, signing policies and CRLs. OpenSSL does not know the first two, and its
CRL check either stops at the proxy or requires a CRL from every CA.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding
from OpenSSL import crypto

from common.text import read_text
from gsi import pem
from gsi.credential import KEY_BITS, Chain, format_utc
from gsi.errors import GsiError, OutsideGridTrust, UntrustedCa
from gsi.files import FileCache
from gsi.names import one_line
from gsi.proxy import ProxyKind, kind_of
from gsi.signing_policy import SigningPolicy
from gsi.trust_files import (
    MALFORMED,
    Crl,
    TrustedCa,
    TrustFiles,
    stem_of,
    to_openssl,
    unusable_crl_message,
)

MAX_CHAIN_LENGTH = 20

_MAX_CACHED_CHAINS, _MAX_CACHED_CHAIN_BYTES = 256, 32 << 10

_REFUSED_KINDS = {
    ProxyKind.LEGACY: "legacy proxies are not accepted; run grid-proxy-init without -old",
    ProxyKind.DRAFT: "pre-RFC proxies are not accepted; run grid-proxy-init without -draft",
    ProxyKind.INDEPENDENT: "an independent proxy does not have its owner's identity; "
    "run grid-proxy-init without -independent",
    ProxyKind.RESTRICTED: "the proxy carries a policy that cannot be enforced here; "
    "run grid-proxy-init without -policy",
}

# OpenSSL's X509_V_ERR numbers.
_BAD_SIGNATURE, _NOT_YET_VALID, _EXPIRED = 7, 9, 10
NO_TRUSTED_ISSUER = (2, 18, 19, 20, 21)


class Peer(NamedTuple):
    """A verified peer: its identity, and its chain without the root."""

    chain: Chain
    end_entity: x509.Certificate
    identity: str
    limited: bool


class _Link(NamedTuple):
    """A certificate that a CA has signed."""

    serial: int
    ca: x509.Certificate
    stem: str  # the name of the CA's files, without the suffix
    subject: str
    issuer: str


class _VerifiedChain(NamedTuple):
    """A chain whose signatures have been checked, and the period in which it is valid."""

    peer: Peer
    links: list[_Link]
    starts: datetime
    ends: datetime


class TrustFolder(TrustFiles):
    """A folder of trusted CAs, against which chains are verified. Changes apply at once."""

    def __init__(
        self, path: Path, max_chain_length: int = MAX_CHAIN_LENGTH, *, require_crls: bool = False
    ) -> None:
        if os.pathsep in str(path):
            raise GsiError(f'OpenSSL cannot use {path} because of its ":"; rename the folder')
        super().__init__(path, require_crls=require_crls)
        self._max_chain_length = max_chain_length
        self._policies = FileCache(
            lambda path: SigningPolicy.parse(read_text(path, "surrogateescape"))
        )
        self._cached_chains: dict[tuple[bytes, ...], _VerifiedChain] = {}

    @classmethod
    def default(cls, *, may_be_empty: bool = False) -> Self:
        """Return the user's usual folder. With `may_be_empty`, that need not exist."""
        if folder := os.environ.get("X509_CERT_DIR"):
            if not os.path.isdir(folder):
                raise GsiError(f"X509_CERT_DIR names {folder}, which is not a folder; correct it")
            return cls(Path(folder))
        defaults = [os.path.expanduser("~/.globus/certificates"), "/etc/grid-security/certificates"]
        for path in [*filter(os.path.isdir, defaults), *(defaults if may_be_empty else ())]:
            return cls(Path(path))
        raise GsiError(
            f"no trusted CAs found in {' or '.join(defaults)}; set X509_CERT_DIR to their folder"
        )

    def verify(self, presented: Sequence[x509.Certificate | crypto.X509]) -> Peer:
        """Return the verified owner of the chain, or raise `GsiError`."""
        if not presented:
            raise GsiError("no certificate was presented; run grid-proxy-init")
        if len(presented) > self._max_chain_length:
            raise GsiError(
                f"the chain has more than {self._max_chain_length} certificates; "
                "run grid-proxy-init on your own certificate"
            )
        try:
            return self._verify(presented)
        except MALFORMED:
            raise GsiError("a certificate is malformed; get a new one") from None

    def _verify(self, presented: Sequence[x509.Certificate | crypto.X509]) -> Peer:
        """Verify a chain. Signatures are checked once; what can change is checked every time."""
        key = tuple(map(_der, presented))
        built = self._cached_chains.get(key)
        if not (built and self._is_still_valid(built, key)):
            built = _check_chain(self._build_chain(list(map(to_openssl, presented))))
            if len(self._cached_chains) >= _MAX_CACHED_CHAINS:
                self._cached_chains.clear()
            if sum(map(len, key)) <= _MAX_CACHED_CHAIN_BYTES:
                self._cached_chains[key] = built
        # Report a revocation before a policy's refusal, since a web server that the policy refuses
        # is then checked against the system's CAs. Report an unusable CRL last, or it would
        # block the public servers under the same root.
        crl_errors = [self._check_revocation(link) for link in built.links]
        for link in built.links:
            self._check_signing_policy(link)
        for message in filter(None, crl_errors):
            raise GsiError(message)
        return built.peer

    def _is_still_valid(self, built: _VerifiedChain, presented: tuple[bytes, ...]) -> bool:
        """True if the chain is current, and the folder still has its root and the CAs it added."""
        supplied = [link for link in built.links[:-1] if _der(link.ca) not in presented]
        is_current = built.starts <= datetime.now(UTC) < built.ends
        needed = supplied + built.links[-1:]
        return (
            is_current and bool(needed) and all(self.has_ca(link.ca, link.stem) for link in needed)
        )

    def _build_chain(self, presented: list[crypto.X509]) -> list[crypto.X509]:
        store = crypto.X509Store()  # A reused store would keep a CA that has been removed.
        store.load_locations(None, self.path)
        try:
            return _chain_in(store, presented)
        except crypto.X509StoreContextError as error:
            failure = error
        chain = tuple(map(load_certificate, presented))
        # OpenSSL reports an old kind of proxy only as a bad signature, so check the kinds first.
        _accepted_kinds(chain)
        if failure.errors[0] in (_BAD_SIGNATURE, *NO_TRUSTED_ISSUER):
            # OpenSSL skips badly formatted files, and tries only one of two CAs with one name.
            store, signers = crypto.X509Store(), self._signers_of(chain)
            for ca in signers:
                store.add_cert(ca.for_openssl)
            try:
                if signers:
                    return _chain_in(store, presented)
            except crypto.X509StoreContextError as error:
                failure = error
        raise self._verification_error(failure)

    def _signers_of(self, chain: Chain) -> list[TrustedCa]:
        """Return the folder's CAs that signed a certificate of the chain, and their issuers."""
        signed, signers, cas = list(chain), [], list(self._readable_cas())
        for certificate in signed:  # The list grows during the loop.
            for ca in cas:
                is_new = ca not in signers and ca.certificate.subject == certificate.issuer
                if is_new and self._is_enabled(ca) and is_issued_by(certificate, ca.certificate):
                    signers.append(ca)
                    signed.append(ca.certificate)
        return signers

    def _verification_error(self, error: crypto.X509StoreContextError) -> GsiError:
        code, _depth, text = error.errors
        certificate = load_certificate(error.certificate)
        name = one_line(certificate.subject)
        if code in NO_TRUSTED_ISSUER:
            return UntrustedCa(one_line(certificate.issuer), self.path)
        if code == _EXPIRED:
            when = format_utc(certificate.not_valid_after_utc)
            is_trusted_ca = any(ca.certificate == certificate for ca in self._readable_cas())
            kind = OutsideGridTrust if is_trusted_ca else GsiError
            return kind(f'the certificate "{name}" expired at {when}; it must be renewed')
        if code == _NOT_YET_VALID:
            when = format_utc(certificate.not_valid_before_utc)
            return GsiError(f'the certificate "{name}" is not valid until {when}; check the clocks')
        return GsiError(f'the certificate "{name}" is not valid ({text}); get a new one')

    def _check_signing_policy(self, link: _Link) -> None:
        path = self.path / f"{link.stem}.signing_policy"
        ca, subject = link.issuer, link.subject
        try:
            policy = self._policies.get(path)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise OutsideGridTrust(
                f'the signing policy {path.name} of "{ca}" is unusable ({cause}); '
                "install the one that the CA publishes"
            ) from None
        if not policy.allows(ca, subject):
            raise OutsideGridTrust(
                f'the signing policy {path.name} does not let "{ca}" certify "{subject}"; '
                "get a certificate from a CA that may certify this name"
            )

    def _check_revocation(self, link: _Link) -> str | None:
        """Raise `GsiError` if the certificate is revoked. Return any error in its CA's CRLs."""
        try:
            crls = self.crls_of(link.ca, link.stem)
        except GsiError as error:
            return str(error)
        if any(link.serial in crl.serials for crl in [*crls, *self._crls_of_other_keys(link)]):
            raise GsiError(
                f'the certificate "{link.subject}" has been revoked; get a new one from its CA'
            )
        for crl in crls:
            if crl.expires and crl.expires < datetime.now(UTC):
                return unusable_crl_message(
                    crl.path, link.ca, f"it expired at {format_utc(crl.expires)}"
                )
        if self._require_crls and not crls:
            return (
                f'the CA "{link.issuer}" has no revocation list here, and require_crls is set; '
                f"the site's admin must fetch {link.stem}.r0"
            )
        return None

    def _crls_of_other_keys(self, link: _Link) -> Iterator[Crl]:
        """Yield the CRLs of the CA's other keys. After a key rollover, one CRL may cover all."""
        with suppress(OSError, *MALFORMED):
            for other in self._cas_at(link.stem):
                if other != link.ca and other.subject == link.ca.subject:
                    with suppress(GsiError):
                        yield from self.crls_of(other, link.stem)


def is_issued_by(certificate: x509.Certificate, ca: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca)
    except (InvalidSignature, *MALFORMED):
        return False
    return True


def _chain_in(store: crypto.X509Store, presented: list[crypto.X509]) -> list[crypto.X509]:
    store.set_flags(crypto.X509StoreFlags.ALLOW_PROXY_CERTS)
    return crypto.X509StoreContext(store, presented[0], presented[1:]).get_verified_chain()


def _check_chain(built: list[crypto.X509]) -> _VerifiedChain:
    """Check the proxy kinds and the key strengths in a chain that OpenSSL has built."""
    chain = tuple(map(load_certificate, built))
    kinds = _accepted_kinds(chain)
    if (ProxyKind.FULL, ProxyKind.LIMITED) in pairwise(kinds):
        raise GsiError("a limited proxy has signed a full one; run grid-proxy-init again")
    for certificate in chain[:-1]:
        _check_strength(certificate)
    owner = kinds.index(ProxyKind.NOT_A_PROXY)
    links = [
        _Link(signed.get_serial_number(), load_certificate(ca), stem_of(ca), *_names(certificate))
        for certificate, (signed, ca) in zip(chain[owner:-1], pairwise(built[owner:]), strict=True)
    ]
    peer = Peer(
        chain[:-1] or chain, chain[owner], _names(chain[owner])[0], ProxyKind.LIMITED in kinds
    )
    starts = max(certificate.not_valid_before_utc for certificate in chain)
    ends = min(certificate.not_valid_after_utc for certificate in chain)
    return _VerifiedChain(peer, links, starts, ends)


@lru_cache(maxsize=_MAX_CACHED_CHAINS)
def _names(certificate: x509.Certificate) -> tuple[str, str]:
    subject = one_line(certificate.subject)
    # A name with a NUL could imitate the way in which OpenSSL prints another name's BMPString.
    if any(isinstance(part.value, str) and "\0" in part.value for part in certificate.subject):
        raise GsiError(f'the name "{subject}" holds a NUL character; get a certificate without one')
    return subject, one_line(certificate.issuer)


def load_certificate(certificate: crypto.X509) -> x509.Certificate:
    return pem.load(_der(certificate))


def _der(certificate: x509.Certificate | crypto.X509) -> bytes:
    if isinstance(certificate, crypto.X509):
        return crypto.dump_certificate(crypto.FILETYPE_ASN1, certificate)
    return certificate.public_bytes(Encoding.DER)


def _accepted_kinds(chain: Chain) -> list[ProxyKind]:
    kinds = [kind_of(certificate) for certificate in chain]
    for kind in kinds:
        if kind in _REFUSED_KINDS:
            raise GsiError(_REFUSED_KINDS[kind])
    return kinds


@lru_cache(maxsize=_MAX_CACHED_CHAINS)
def _check_strength(certificate: x509.Certificate) -> None:
    key = certificate.public_key()
    if isinstance(key, rsa.RSAPublicKey) and key.key_size < KEY_BITS:
        weakness = f"has a key of only {key.key_size} bits; get one with {KEY_BITS}"
    elif isinstance(certificate.signature_hash_algorithm, hashes.MD5 | hashes.SHA1):
        weakness = "is signed with MD5 or SHA-1; get one signed with SHA-256"
    else:
        return
    raise GsiError(f'the certificate "{one_line(certificate.subject)}" {weakness}')
